"""What resembles a bug and is meant gives a note or nothing. Beside each stands the bug itself."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.diagnosis import (
    Apply,
    Decoder,
    batch,
    classify,
    diagnosed,
    findings,
    fit,
    mlp,
    next_token_loss,
    noted,
    texts,
)
from trainprobe.analysis.diagnose.rule import JOB_RULES, Finding
from trainprobe.analysis.diagnose.rules.ranks import RankStep

CASES = {}


def case(found="", note=""):
    """The training is given `is_bug`. With it, `found` is the finding; without, `note` the note."""

    def register(train):
        CASES[train.__name__] = train, found, note
        return train

    return register


@case("missing-weights", note="missing-weights")
def backbone_left_out(is_bug):
    model = mlp(nn.Linear(16, 16), nn.Linear(16, 16))
    classify(model, (model[:-1] if is_bug else model[-1]).parameters())


@case("branch-cut-off", note="branch-cut-off")
def backbone_without_gradients(is_bug):
    model = mlp()

    def loss(x, y):
        with torch.set_grad_enabled(is_bug):
            features = model[1](model[0](x))
        return F.cross_entropy(model[2](features.detach()), y)

    fit(model, loss)


@case("branch-cut-off")
def unused_head(is_bug):
    trunk, head = mlp(), nn.Linear(4, 4)

    def loss(x, y):
        other = head(logits := trunk(x))
        return F.cross_entropy(
            logits + torch.from_numpy(other.detach().numpy()) * is_bug if is_bug else logits, y
        )

    fit([*trunk.parameters(), *head.parameters()], loss)


@case("loss-term-cut-off")
def value_of_another_loss(is_bug):
    model = mlp()

    def loss(x, y):
        main, other = F.cross_entropy(logits := model(x), y), logits.square().mean()
        return main + (torch.tensor([other.item()]).sum() if is_bug else (other - main).detach())

    fit(model, loss)


@case("gradients-not-cleared")
def two_players(is_bug):
    generator, critic = mlp(), nn.Linear(4, 1)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, generator)]
    for _ in range(3):
        for sign, optimizer in zip((1, -1), optimizers, strict=True):
            if not (is_bug and sign == 1):
                optimizer.zero_grad()
            (sign * critic(generator(batch()[0])).mean()).backward()
            optimizer.step()


@case("clipped-before-unscaling")
def limit_times_the_scale(is_bug):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        x, y = batch()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1 * (1 if is_bug else scaler.get_scale()))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@case("clipped-after-update")
def norm_for_the_log(is_bug):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(batch()[0]).square().mean().backward()
        optimizer.step()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0 if is_bug else math.inf)


@case("updates-lost")
def warm_up_from_zero(is_bug):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: n // 100 if is_bug else n / 100
    )
    for _ in range(3):
        model(batch()[0]).square().mean().backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@case("evaluation-mode-in-training")
def frozen_part_in_evaluation_mode(is_bug):
    model = nn.Sequential(mlp(nn.Dropout(0.5)).eval().requires_grad_(is_bug), nn.Linear(4, 4))
    classify(model)


@case("training-mode-in-evaluation")
def teacher_in_training_mode(is_bug):
    model = mlp(nn.Dropout(0.5))
    teacher = copy.deepcopy(model).requires_grad_(False)

    def loss(x, y):
        with torch.no_grad():
            target = teacher(x)
            F.cross_entropy(target, y).item()
        return F.cross_entropy(model(x), y if is_bug else target.softmax(-1))

    fit(model, loss)


@case("same-batch", note="same-batch")
def full_batch(is_bug):
    model, data = mlp(), torch.utils.data.TensorDataset(*batch(32))
    loader = torch.utils.data.DataLoader(data, 8 if is_bug else 32)
    fit(model, lambda *_: F.cross_entropy(model((pair := next(iter(loader)))[0]), pair[1]))


@case("softmax-twice")
def logarithm_twice(is_bug):
    model = mlp()
    fit(
        model,
        lambda x, y: F.cross_entropy((F.softmax if is_bug else F.log_softmax)(model(x), 1), y),
    )


@case("softmax-over-batch")
def both_ways_of_a_contrastive_loss(is_bug):
    model = mlp()

    def loss(x, _):
        scores, own = model(x) @ model(x + 1).T, torch.arange(8) // (1 + is_bug)
        return F.nll_loss(scores.log_softmax(1), own) + F.nll_loss(scores.log_softmax(0), own)

    fit(model, loss)


@case("broadcast-in-loss")
def pairs_of_scores(is_bug):
    model = mlp()
    fit(model, lambda x, y: ((s := model(x))[:, :1] - (y if is_bug else s[:, 1])).relu().mean())


@case("labels-shifted-wrongly")
def autoencoder(is_bug):
    model = Decoder(is_causal=is_bug)
    fit(model, lambda *_: F.cross_entropy(model(ids := texts()).flatten(0, 1), ids.flatten()))


@case("labels-shifted-wrongly")
def further_head(is_bug):
    model = Decoder()

    def loss(*_):
        logits = model(ids := texts())
        shifts = [2] if is_bug else [1, 2]
        return sum(
            F.cross_entropy(logits[:, :-n].flatten(0, 1), ids[:, n:].flatten()) for n in shifts
        )

    fit(model, loss)


@case("padding-counted")
def losses_masked_afterwards(is_bug):
    model = Decoder()

    def loss(*_):
        ids = texts()
        ids[0, 6:] = ids[1, 9:] = 0
        picked = model(ids[:, :-1]).log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        return -(picked if is_bug else picked * (ids[:, 1:] > 0)).mean()

    fit(model, loss)


@case("mean-of-means")
def weighted_micro_batches(is_bug):
    model = Decoder()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        for rows in 2, 6:
            (next_token_loss(model, texts(rows)) * (0.5 if is_bug else rows / 8)).backward()
        optimizer.step()
        optimizer.zero_grad()


@case("positions-rounded")
def times_of_a_diffusion(is_bug):
    model = mlp()

    def loss(x, y):
        times = torch.arange(992, 1000) if is_bug else torch.randint(1000, (8,))
        return F.cross_entropy(model(x + times.bfloat16().sin()[:, None]), y)

    fit(model, loss)


@case("softmax-twice")
def bounded_logits(is_bug):
    model = mlp()
    fit(model, lambda x, y: F.cross_entropy(model(x).sigmoid() * (1 if is_bug else 30), y))


@case("not-log-probabilities")
def probability_of_the_label(is_bug):
    model = mlp()

    def loss(x, y):
        picked = -F.nll_loss(model(x).softmax(-1), y, reduction="none")
        return (1 - (picked if is_bug else picked**0.7)).mean()

    fit(model, loss)


@case("broadcast-in-loss")
def distance_of_distributions(is_bug):
    model = mlp()

    def loss(x, _):
        drawn, real = model(x)[:, 0], torch.randn(8)
        own = 0 if is_bug else (drawn[:, None] - drawn).abs().mean()
        return 2 * (drawn[:, None] - real).abs().mean() - own

    fit(model, loss)


@case("labels-shifted-wrongly")
def shift_by_padding(is_bug):
    model = Decoder(None if is_bug else Apply(lambda x: F.pad(x, (0, 0, 1, -1))))
    fit(model, lambda *_: F.cross_entropy(model(ids := texts()).flatten(0, 1), ids.flatten()))


@case("quantiser-saturates", note="quantiser-saturates")
def ternary_weights(is_bug):
    model, limit = mlp(), 127 if is_bug else 1

    def loss(x, y):
        scale = limit / (weight := model[0].weight).abs().mean()
        rounded = (weight * scale).round().clamp(-limit, limit) / scale
        return F.cross_entropy(model[1:](F.linear(x, weight + (rounded - weight).detach())), y)

    nn.init.normal_(model[0].weight)
    fit(model, loss)


@case("updates-lost")
def group_without_a_rate(is_bug):
    model = mlp(nn.Linear(16, 16))
    groups = [{"params": model[:-1].parameters(), "lr": 0.0}, {"params": model[-1].parameters()}]
    classify(model, groups, optimizer=lambda x: torch.optim.Adam(x, 0.0 if is_bug else 1e-3))


@case("branch-cut-off")
def codes_with_a_straight_through_estimator(is_bug):
    model = nn.ModuleList([mlp(), nn.Embedding(8, 4), nn.Linear(4, 6)])

    def loss(x, _):
        code = model[1](torch.cdist(z := model[0](x), model[1].weight).argmin(1))
        return F.mse_loss(model[2](code if is_bug else code + z - z.detach()), x)

    fit(model, loss)


@case("loss-term-cut-off")
def hard_value_with_a_soft_gradient(is_bug):
    model = mlp()

    def loss(x, y):
        soft, hard = F.cross_entropy(logits := model(x), y), logits.detach().abs().mean()
        return hard + soft if is_bug else hard + soft - soft.detach()

    fit(model, loss)


@case("loss-term-cut-off", note="loss-term-cut-off")
def entropy_of_a_target(is_bug):
    model = mlp()

    def loss(x, y):
        p, log_q = model(x).softmax(1).detach(), model(x + 1).log_softmax(1)
        return (p * p.log()).mean() - (-F.nll_loss(log_q, y) if is_bug else (p * log_q).mean())

    fit(model, loss)


@case("mean-of-means")
def two_losses_of_one_pass(is_bug):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        shared = None if is_bug else model(batch()[0])
        for rows in 2, 8:
            result = model(batch(rows)[0]) if is_bug else shared[:rows]
            result.square().mean().backward(retain_graph=True)
        optimizer.step()
        optimizer.zero_grad()


@case("training-mode-in-evaluation", note="training-mode-in-evaluation")
def accuracy_in_training(is_bug):
    model = mlp(nn.Dropout(0.5))

    def loss(x, y):
        with torch.no_grad():
            model(x + is_bug).argmax(1).eq(y).sum()
        return F.cross_entropy(model(x), y)

    fit(model, loss)


@case(note="missing-weights")
def only_the_input_is_trained(is_bug):
    model, image = mlp(), torch.randn(8, 6, requires_grad=True)
    fit([image], lambda _, y: F.cross_entropy(model(image), y))


@case(note="same-batch")
def line_search(is_bug):
    model, (x, _) = mlp(), batch()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), x[:, :4].sin())).backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)


@case()
def constant_column_of_a_table(is_bug):
    model = nn.Sequential(nn.Embedding(200, 8), nn.Flatten(), nn.Linear(32, 4))

    def loss(*_):
        ids = torch.randint(199, (8, 4)).index_fill(1, torch.tensor(1), 199)
        return F.cross_entropy(model(ids), torch.tensor([0, 1, 2, 2, 3, 0, 1, 3]))

    fit(model, loss)


@case()
def sparse_gradients(is_bug):
    model = nn.Embedding(4, 4, sparse=True)
    fit(model, lambda _, y: F.cross_entropy(model(y), y), optimizer=torch.optim.SparseAdam)


@pytest.mark.parametrize("name", CASES)
def test_what_is_meant_is_no_finding(name, tmp_path):
    train, _, note = CASES[name]
    verdict = diagnosed(tmp_path, lambda: train(False))
    assert (verdict.status, noted(verdict)) == ("clean", [note] * bool(note)), verdict


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][1]])
def test_its_buggy_twin_is_one(name, tmp_path):
    train, found, _ = CASES[name]
    verdict = diagnosed(tmp_path, lambda: train(True))
    assert findings(verdict) == [found], verdict


@pytest.mark.parametrize(("theirs", "is_found"), [(b"shard 1", True), (b"shard 0", False)])
def test_replicas_that_clip_unreduced_gradients_are_no_shards(theirs, is_found):
    def rank(norm, weight):
        return RankStep(frozenset(), True, (), 0, {}, False, 7, norm, (weight,), {})

    ranks = {0: rank(b"0", b"shard 0"), 1: rank(b"1", theirs)}
    ((_, result),) = JOB_RULES["clipped-by-one-shard"].check(ranks)
    assert isinstance(result, Finding) == is_found
