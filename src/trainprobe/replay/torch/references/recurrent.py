"""The pointwise halves of LSTM and GRU cells, which PyTorch fuses on an accelerator, and the whole
LSTM layer that it fuses on the CPU.

Each cell's forward returns a workspace of activations, side by side, from which its backward works.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _sigmoid_slope(y: Tensor) -> Tensor:
    return y * (1 - y)


def _tanh_slope(y: Tensor) -> Tensor:
    return 1 - y.square()


def lstm_cell(
    *,
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, -1)
    admit, keep, emit = (gates[index].sigmoid() for index in (0, 1, 3))
    candidate = gates[2].tanh()
    cy = keep * cx + admit * candidate
    return emit * cy.tanh(), cy, torch.cat([admit, keep, candidate, emit], -1)


def lstm_cell_backward(
    *,
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    cx: Tensor,
    cy: Tensor,
    workspace: Tensor,
    has_bias: bool,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    if grad_hy is None and grad_cy is None:
        return None, None, None
    admit, keep, candidate, emit = workspace.chunk(4, -1)
    d_hy = torch.zeros_like(cy) if grad_hy is None else grad_hy
    squashed = cy.tanh()
    d_cy = d_hy * emit * _tanh_slope(squashed)
    if grad_cy is not None:
        d_cy = d_cy + grad_cy
    d_gates = torch.cat(
        [
            d_cy * candidate * _sigmoid_slope(admit),
            d_cy * cx * _sigmoid_slope(keep),
            d_cy * admit * _tanh_slope(candidate),
            d_hy * squashed * _sigmoid_slope(emit),
        ],
        -1,
    )
    return d_gates, d_cy * keep, d_gates.sum(0) if has_bias else None


def _lstm_steps(
    x: Tensor, weights: Sequence[Tensor], h: Tensor, c: Tensor, reverse: bool, has_biases: bool
) -> Iterator[tuple[int, tuple[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]]:
    """Each time, with the state before it and the cell's results. `x` is always time-major."""
    bias = weights[2] + weights[3] if has_biases else None
    h, c = h.reshape(x.shape[1], -1), c.reshape(x.shape[1], -1)
    for time in range(len(x))[:: -1 if reverse else 1]:
        after = lstm_cell(
            input_gates=x[time] @ weights[0].T, hidden_gates=h @ weights[1].T, cx=c, input_bias=bias
        )
        yield time, (h, c), after
        h, c = after[:2]


def lstm_layer(
    *, input: Tensor, hx_: Tensor, cx_: Tensor, reverse: bool, has_biases: bool, **rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    weights = [rest[f"weight{index}"] for index in range(4)]
    out = input.new_zeros(*input.shape[:2], hx_.shape[-1])
    h, c = hx_, cx_
    for time, _, after in _lstm_steps(input, weights, hx_, cx_, reverse, has_biases):
        h, c = after[:2]
        out[time] = h
    return out, h, c


def lstm_layer_backward(
    *,
    input: Tensor,
    hx_: Tensor,
    cx_tmp: Tensor,
    grad_output: Tensor | None,
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    reverse: bool,
    has_biases: bool,
    **rest: Any,
) -> tuple[Tensor | None, ...]:
    """The activations are recomputed, since the workspace has oneDNN's own layout."""
    weights = [rest[f"weight{index}"] for index in range(1, 5)]
    steps = list(_lstm_steps(input, weights, hx_, cx_tmp, reverse, has_biases))
    d_input, d_ih, d_hh = map(torch.zeros_like, (input, *weights[:2]))
    d_bias = input.new_zeros(len(d_ih))
    d_h, d_c = (
        (torch.zeros_like(hx_) if grad is None else grad).reshape(input.shape[1], -1)
        for grad in (grad_hy, grad_cy)
    )
    for time, (h, c), (_, cy, workspace) in reversed(steps):
        d_h = d_h if grad_output is None else d_h + grad_output[time]
        d_gates, d_cx, _ = lstm_cell_backward(
            grad_hy=d_h, grad_cy=d_c, cx=c, cy=cy, workspace=workspace, has_bias=False
        )
        assert d_gates is not None and d_cx is not None
        d_input[time], d_h, d_c = d_gates @ weights[0], d_gates @ weights[1], d_cx
        d_ih += d_gates.T @ input[time]
        d_hh += d_gates.T @ h
        d_bias += d_gates.sum(0)
    return d_input, d_ih, d_hh, *[d_bias if has_biases else None] * 2, d_h, d_c


def gru_cell(
    *,
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    fresh = _biased(input_gates, input_bias).chunk(3, -1)
    recalled = _biased(hidden_gates, hidden_bias).chunk(3, -1)
    reset = (fresh[0] + recalled[0]).sigmoid()
    keep = (fresh[1] + recalled[1]).sigmoid()
    candidate = (fresh[2] + reset * recalled[2]).tanh()
    hy = keep * hx + (1 - keep) * candidate
    return hy, torch.cat([reset, keep, candidate, hx, recalled[2]], -1)


def gru_cell_backward(
    *, grad_hy: Tensor, workspace: Tensor, has_bias: bool, **_: Any
) -> tuple[Tensor | None, ...]:
    reset, keep, candidate, hx, recalled = workspace.chunk(5, -1)
    d_candidate = grad_hy * (1 - keep) * _tanh_slope(candidate)
    d_reset = d_candidate * recalled * _sigmoid_slope(reset)
    d_keep = grad_hy * (hx - candidate) * _sigmoid_slope(keep)
    d_input = torch.cat([d_reset, d_keep, d_candidate], -1)
    d_hidden = torch.cat([d_reset, d_keep, d_candidate * reset], -1)
    d_biases = (d_input.sum(0), d_hidden.sum(0)) if has_bias else (None, None)
    return d_input, d_hidden, grad_hy * keep, *d_biases


REFERENCES: dict[str, Callable[..., Any]] = {
    "aten._thnn_fused_lstm_cell": lstm_cell,
    "aten._thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "aten._thnn_fused_gru_cell": gru_cell,
    "aten._thnn_fused_gru_cell_backward": gru_cell_backward,
    "aten.mkldnn_rnn_layer": lstm_layer,
    "aten.mkldnn_rnn_layer_backward": lstm_layer_backward,
}
