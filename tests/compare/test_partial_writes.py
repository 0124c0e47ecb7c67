"""Code that writes to a slice of a weight after the update."""

import pytest
import torch

from support.toy import assert_blames, assert_healthy, compare


def after_the_update(write):
    def backward(loss, optimizer):
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            write(optimizer.param_groups[0]["params"][0], loss)

    return backward


WRITES = {
    "zeroed": lambda weight, loss: weight.data[0].zero_(),
    "scaled": lambda weight, loss: weight[:8].mul_(1.3),
    "computed": lambda weight, loss: weight[3].copy_(weight[4] * loss),
}


@pytest.mark.parametrize("precision", ["fp32", "amp-bf16"])
@pytest.mark.parametrize("write", WRITES)
def test_it_is_a_fault_only_if_one_run_does_it(tmp_path, write, precision):
    backward = after_the_update(WRITES[write])
    assert_healthy(compare(tmp_path / "both", {"precision": precision}, backward=backward))
    verdict = compare(tmp_path / "one", {"precision": precision, "backward": backward})
    assert verdict.culprit and verdict.culprit.step <= 1, str(verdict)
    if verdict.culprit.step:
        assert_blames(verdict, "embed", "parameter", "weights", step=1)


@pytest.mark.parametrize("precision", ["fp64", "amp-bf16"])
def test_weights_that_are_updated_through_one_flat_buffer(tmp_path, precision):
    def flat_adam(parameters):
        weights = list(parameters)
        flat = torch.nn.Parameter(torch.cat([each.detach().flatten() for each in weights]))
        for each, part in zip(weights, flat.data.split([w.numel() for w in weights]), strict=True):
            each.data = part.view_as(each)
        optimizer = torch.optim.Adam([flat], 1e-3)
        optimizer.weights = weights
        return optimizer

    def backward(loss, optimizer):
        gradients = torch.autograd.grad(loss, optimizer.weights)
        optimizer.param_groups[0]["params"][0].grad = torch.cat([g.flatten() for g in gradients])
        optimizer.step()

    suspect = {"precision": precision}
    assert_healthy(compare(tmp_path, suspect, steps=3, optimizer=flat_adam, backward=backward))
