"""Each shipped reference against stock PyTorch operators, and each backward against autograd."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from support.ascend_schemas import SCHEMAS
from trainprobe.replay.torch.references import SHIPPED, Unsupported, attention

close = partial(torch.testing.assert_close, rtol=1e-10, atol=1e-11)
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
FLASH, EFFICIENT, CUDNN, OVERRIDEABLE = KERNELS = [
    f"aten._scaled_dot_product_{name}"
    for name in (
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[20, 1 << 22], ids=["many-blocks", "one-block"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_ELEMENTS", request.param)


needs_fused_rms_norm = pytest.mark.skipif(
    not hasattr(torch.ops.aten, "_fused_rms_norm"), reason="needs a newer PyTorch"
)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def schema_of(name):
    namespace, operator = name.split(".")
    if namespace == "npu":
        return torch._C.parse_schema(SCHEMAS.get(f"{operator}.out") or SCHEMAS[operator])
    return getattr(torch.ops.aten, operator).default._schema


def call(name, /, **given):
    """Calls a reference with its whole schema, after checking that it runs in narrow types too."""
    schema = schema_of(name)
    arguments = {argument.name: argument.default_value for argument in schema.arguments}
    assert given.keys() <= arguments.keys()
    arguments |= given
    random_state = torch.get_rng_state()
    with torch.no_grad():
        narrow = [
            {
                key: value.to(dtype) if getattr(value, "dtype", None) == torch.float64 else value
                for key, value in arguments.items()
            }
            for dtype in (torch.bfloat16, torch.float16)
        ]
        results = SHIPPED[name](**arguments)
        for copies, dtype in zip(narrow, (torch.bfloat16, torch.float16), strict=True):
            rough = SHIPPED[name](**copies)
            rough, exact = (rough[0], results[0]) if type(rough) is tuple else (rough, results)
            assert rough.dtype == dtype
            assert (rough - exact).norm() <= 0.1 * exact.norm()
    assert torch.equal(random_state, torch.get_rng_state())
    assert not isinstance(results, tuple) or len(results) <= len(schema.returns)
    return results


def gradients(out, *inputs):
    """A random gradient for `out`, and what autograd makes of it."""
    grad = torch.randn_like(out)
    return grad, torch.autograd.grad(out, inputs, grad)


def stock_attention(query, key, value, mask=None, scale=None):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


def window(queries, keys, lowest, highest):
    return torch.ones(queries, keys, dtype=torch.bool).tril(highest).triu(lowest)


def heads(queries=5, keys=7):
    return {
        "query": normal(2, 4, queries, 8),
        "key": normal(2, 2, keys, 8),
        "value": normal(2, 2, keys, 6),
    }


@needs_fused_rms_norm
def test_every_ascend_schema_has_a_reference_and_every_reference_a_schema():
    assert {f"npu.{name.removesuffix('.out')}" for name in SCHEMAS} <= SHIPPED.keys()
    assert all(schema_of(name).name.endswith(name.split(".")[1]) for name in SHIPPED)


def check_fusion_attention(inputs, expected, **options):
    options["head_num"] = 4
    (out,) = call("npu.npu_fusion_attention", **inputs, scale=0.3, **options)
    close(out, expected)
    dy, wanted = gradients(expected, *inputs.values())
    for given in out, None:
        backward = {"dy": dy, "attention_in": given, "scale_value": 0.3}
        close(call("npu.npu_fusion_attention_grad", **inputs, **backward, **options), wanted)


@pytest.mark.parametrize(
    ("layout", "arrange"),
    [
        ("BNSD", lambda x: x),
        ("bsnd", lambda x: x.transpose(1, 2)),
        ("BSH", lambda x: x.transpose(1, 2).flatten(2)),
        ("SBH", lambda x: x.movedim(2, 0).flatten(2)),
    ],
)
def test_fusion_attention_layouts(layout, arrange):
    plain = heads()
    inputs = {name: arrange(x).contiguous() for name, x in plain.items()}
    expected = arrange(stock_attention(**plain, scale=0.3))
    options = {"head_num": 4, "input_layout": layout}
    (out,) = call("npu.npu_fusion_attention", **inputs, scale=0.3, **options)
    close(out, expected)
    dy, wanted = gradients(expected, *plain.values())
    options |= {"dy": dy, "attention_in": out, "scale_value": 0.3}
    close(call("npu.npu_fusion_attention_grad", **inputs, **options), tuple(map(arrange, wanted)))


@pytest.mark.parametrize(
    ("options", "lowest", "highest"),
    [
        ({"sparse_mode": 2, "next_tockens": 0}, -9, 9),
        ({"atten_mask": ~window(5, 7, -2, 1), "pre_tockens": 2, "next_tockens": 1}, -2, 1),
        ({"atten_mask": ~window(5, 7, -2, 1), "pre_tockens": 2**63 - 1}, -2, 1),
        ({"atten_mask": (~window(5, 7, -9, 3)).byte(), "sparse_mode": 1, "next_tockens": 0}, -9, 3),
        ({"atten_mask": TRIANGLE, "sparse_mode": 2, "pre_tockens": 1}, -9, 0),
        ({"atten_mask": TRIANGLE, "sparse_mode": 3}, -9, 2),
        ({"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tockens": 3, "next_tockens": 1}, -1, 3),
    ],
)
def test_fusion_attention_sparse_modes(blocks, options, lowest, highest):
    inputs = heads()
    expected = stock_attention(**inputs, mask=window(5, 7, lowest, highest), scale=0.3)
    check_fusion_attention(inputs, expected, input_layout="BNSD", **options)


@pytest.mark.parametrize("shape", [(2, 4, 5, 7), (2, 4, 1, 7), (1, 4, 5, 7)])
def test_fusion_attention_scales_pse_with_the_scores(blocks, shape):
    inputs, pse = heads(), normal(*shape)
    hidden = torch.rand(2, 1, 5, 7) < 0.4
    hidden[..., 0] = False
    expected = stock_attention(**inputs, mask=torch.where(hidden, -math.inf, 0.3 * pse), scale=0.3)
    check_fusion_attention(inputs, expected, input_layout="BNSD", pse=pse, atten_mask=hidden)


def test_a_sink_acts_as_a_key_whose_value_is_zero():
    inputs, sink = heads(), normal(4)
    key, value = (F.pad(inputs[name], (0, 0, 0, 1)) for name in ("key", "value"))
    bias = F.pad(sink.view(4, 1, 1), (7, 0))
    expected = stock_attention(inputs["query"], key, value, bias, 0.3)
    check_fusion_attention(inputs, expected, input_layout="BNSD", sink=sink)


@pytest.mark.parametrize("mode", [0, 3])
def test_fusion_attention_keeps_packed_sequences_apart(mode):
    inputs = {"query": normal(7, 4, 8), "key": normal(10, 2, 8), "value": normal(10, 2, 6)}
    visible = torch.block_diag(
        *(window(q, k, -9, k - q if mode == 3 else 0) for q, k in [(3, 4), (0, 1), (4, 5)])
    )
    by_head = (x.transpose(0, 1) for x in inputs.values())
    check_fusion_attention(
        inputs,
        stock_attention(*by_head, visible, 0.3).transpose(0, 1),
        input_layout="TND",
        actual_seq_qlen=[3, 3, 7, 0],
        actual_seq_kvlen=[4, 5, 10, 0],
        sparse_mode=mode,
        atten_mask=TRIANGLE if mode == 3 else TRIANGLE[:4, :5],
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"keep_prob": 0.9}, "dropout"),
        ({"input_layout": "NTD"}, "layout NTD"),
        ({"padding_mask": torch.zeros(1)}, "padding_mask"),
        ({"atten_mask": TRIANGLE, "sparse_mode": 6}, "sparse_mode 6"),
        ({"atten_mask": ~TRIANGLE, "sparse_mode": 2}, "above its diagonal"),
        ({"atten_mask": TRIANGLE}, "one entry for each"),
        ({"atten_mask": TRIANGLE[:5, :7], "pre_tockens": 1}, "beyond pre_tockens"),
        ({"atten_mask": torch.ones(5, 7, dtype=torch.bool)}, "every key masked"),
        ({"pse": torch.zeros(1, 4, 3, 7)}, "compressed pse"),
        ({"actual_seq_qlen": [5], "actual_seq_kvlen": [7]}, "only for the layout TND"),
    ],
)
def test_fusion_attention_declines_what_is_not_defined(options, reason):
    with pytest.raises(Unsupported, match=reason):
        call(
            "npu.npu_fusion_attention", **heads(), head_num=4, **{"input_layout": "BNSD"} | options
        )


@pytest.mark.parametrize(("ends", "reason"), [([2, 5], "outside every"), ([4, 2, 6], "cumulative")])
def test_packed_lengths_must_tile_the_tokens(ends, reason):
    inputs = dict.fromkeys(("query", "key", "value"), normal(6, 4, 8))
    lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
    with pytest.raises(Unsupported, match=reason):
        call("npu.npu_fusion_attention", **inputs, head_num=4, input_layout="TND", **lengths)


def kernel_backward(kernel, grad, **arguments):
    arguments["grad_out_" if kernel == EFFICIENT else "grad_out"] = grad
    if kernel in (EFFICIENT, OVERRIDEABLE):
        arguments.setdefault("grad_input_mask", [True, True, True, False])
    return call(f"{kernel}_backward", **{"dropout_p": 0.0, "is_causal": False} | arguments)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("queries", "keys"), [(5, 7), (7, 5)])
@pytest.mark.parametrize(("is_causal", "scale"), [(False, None), (True, 0.2)])
def test_attention_kernels(blocks, kernel, queries, keys, is_causal, scale):
    inputs, options = heads(queries, keys), {"is_causal": is_causal, "scale": scale}
    mask = window(queries, keys, -9, keys - queries if kernel == FLASH else 0)
    expected = stock_attention(**inputs, mask=mask if is_causal else None, scale=scale)
    out = call(kernel, **inputs, **options)[0]
    close(out, expected)
    grad, wanted = gradients(expected, *inputs.values())
    close(kernel_backward(kernel, grad, **inputs, out=out, **options)[:3], wanted)


@pytest.mark.parametrize("kernel", [EFFICIENT, OVERRIDEABLE])
@pytest.mark.parametrize("shape", [(2, 4, 5, 7), (2, 1, 1, 7), (5, 7)])
def test_attention_bias_and_its_gradient(blocks, kernel, shape):
    inputs = heads() | {"attn_bias": normal(*shape)}
    expected = stock_attention(*inputs.values())
    close(call(kernel, **inputs)[0], expected)
    grad, wanted = gradients(expected, *inputs.values())
    mask = [True, False, True, True]
    found = kernel_backward(kernel, grad, **inputs, out=expected, grad_input_mask=mask)
    close(found, (wanted[0], None, *wanted[2:]))


def test_flash_attention_agrees_with_the_cpu_kernel_even_on_a_wrong_saved_output():
    inputs = {name: normal(2, 4, 5, 8) for name in ("query", "key", "value")}
    cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    out, logsumexp = cpu(*inputs.values())
    close(call(FLASH, **inputs), (out, logsumexp))
    grad, rounded = torch.randn_like(out), out.bfloat16().double()
    wanted = cpu_backward(grad, *inputs.values(), rounded, logsumexp, 0.0, False)
    close(kernel_backward(FLASH, grad, **inputs, out=rounded), wanted)


@pytest.mark.parametrize("kernel", KERNELS)
def test_attention_kernels_decline_dropout(kernel):
    with pytest.raises(Unsupported, match="dropout"):
        call(kernel, **heads(), dropout_p=0.1)


@pytest.mark.parametrize("shape", [(8,), (3, 8)])
@needs_fused_rms_norm
def test_rms_norms(shape):
    x, other, gamma = normal(2, 3, 8), normal(2, 3, 8), normal(*shape)
    expected = F.rms_norm(x, shape, gamma, 1e-3)
    rstd = torch.ops.aten._fused_rms_norm(x, shape, gamma, 1e-3)[1]
    dy, wanted = gradients(expected, x, gamma)
    close(call("npu.npu_rms_norm", self=x, gamma=gamma, epsilon=1e-3), (expected, rstd))
    close(call("npu.npu_rms_norm_backward", dy=dy, self=x, gamma=gamma, rstd=rstd), wanted)
    added = call("npu.npu_add_rms_norm", x1=x - other, x2=other, gamma=gamma, epsilon=1e-3)
    close(added, (expected, rstd, x))
    shared = {"input": x, "normalized_shape": shape, "weight": gamma}
    close(call("aten._fused_rms_norm", **shared, eps=1e-3), (expected, rstd))
    shared |= {"grad_out": dy, "rstd": rstd, "output_mask": [True, True]}
    close(call("aten._fused_rms_norm_backward", **shared), wanted)


@pytest.mark.parametrize("magnitude", [1e-3, 1e3])
@needs_fused_rms_norm
def test_rms_norm_without_weight_or_epsilon(magnitude):
    x = normal(3, 8) * magnitude
    expected = F.rms_norm(x, [8], eps=torch.finfo(torch.float32).eps)
    y, rstd = call("aten._fused_rms_norm", input=x, normalized_shape=[8])
    close(y, expected)
    grad, (wanted,) = gradients(expected, x)
    saved = {"input": x, "normalized_shape": [8], "rstd": rstd, "output_mask": [True, True]}
    close(call("aten._fused_rms_norm_backward", grad_out=grad, **saved), (wanted, None))


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_mul(mode):
    x, r1, r2 = normal(2, 5, 3, 8), normal(1, 5, 1, 8), normal(1, 5, 1, 8)
    matrix = torch.zeros(8, 8, dtype=torch.float64)
    for pair in range(4):
        a, b = (pair, pair + 4) if mode == "half" else (2 * pair, 2 * pair + 1)
        matrix[a, b], matrix[b, a] = 1, -1
    expected = x * r1 + x @ matrix * r2
    close(call("npu.npu_rotary_mul", self=x, r1=r1, r2=r2, rotary_mode=mode), expected)
    close(call("npu.npu_rotary_mul", self=x, r1=r1, r2=r2, rotate=matrix), expected)
    grad, wanted = gradients(expected, x, r1, r2)
    backward = partial(call, "npu.npu_rotary_mul_backward", grad=grad, self=x, rotary_mode=mode)
    close(backward(r1=r1, r2=r2), wanted)
    close(backward(r1=r1.detach(), r2=r2.detach()), (wanted[0], None, None))


@pytest.mark.parametrize("dim", [-1, 0])
def test_swiglu(dim):
    x = normal(4, 3, 6)
    gate, signal = x.chunk(2, dim)
    expected = F.silu(gate) * signal
    close(call("npu.npu_swiglu", self=x, dim=dim), expected)
    grad, (wanted,) = gradients(expected, x)
    close(call("npu.npu_swiglu_backward", grad_output=grad, self=x, dim=dim), wanted)


@pytest.mark.parametrize("name", ["npu.fast_gelu", "npu.npu_fast_gelu"])
def test_fast_gelu(name):
    x = normal(50) * 4
    expected = F.silu(1.702 * x) / 1.702
    close(call(name, self=x), expected)
    grad, (wanted,) = gradients(expected, x)
    close(call("npu.npu_fast_gelu_backward", grad=grad, self=x), wanted)


def test_scaled_masked_softmax_spreads_a_fully_masked_row_evenly():
    x, mask = normal(2, 3, 4, 6), torch.rand(2, 1, 4, 6) < 0.4
    mask[0, 0, 1] = True
    expected = F.softmax((x * 0.7).masked_fill(mask, -1e30), -1)
    options = {"mask": mask, "scale": 0.7, "fixed_triu_mask": False}
    close(call("npu.npu_scaled_masked_softmax", x=x, **options), expected)
    grad, (wanted,) = gradients(expected, x)
    close(
        call("npu.npu_scaled_masked_softmax_backward", y_grad=grad, y=expected, **options), wanted
    )


def adam_state(parameter):
    zeros = torch.zeros_like(parameter)
    return {"var": parameter.detach().clone(), "m": zeros, "v": zeros.clone()}


ADAM = {"lr": 0.1, "beta1": 0.8, "beta2": 0.95, "epsilon": 1e-2}


@pytest.mark.parametrize("maximize", [None, True])
def test_apply_adam_w_follows_adamw(maximize):
    parameter = normal(20)
    state = adam_state(parameter)
    optimizer = torch.optim.AdamW([parameter], 0.1, (0.8, 0.95), 1e-2, 0.3, maximize=bool(maximize))
    for done in range(3):
        parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        powers = {"beta1_power": 0.8**done, "beta2_power": 0.95**done}
        options = {"weight_decay": 0.3, "maximize": maximize, "grad": parameter.grad}
        results = call("npu.npu_apply_adam_w", **ADAM, **powers, **options, **state)
        moments = optimizer.state[parameter]
        close(tuple(state.values()), (parameter, moments["exp_avg"], moments["exp_avg_sq"]))
        close(results, tuple(state.values()))


@pytest.mark.parametrize("nesterov", [False, True])
def test_apply_adam_follows_adam_with_an_uncorrected_epsilon(nesterov):
    parameter = normal(20)
    state = adam_state(parameter)
    optimizer = torch.optim.Adam([parameter], 0.1, (0.8, 0.95))
    expected = parameter.detach().clone()
    for step in range(1, 4):
        before, parameter.grad = parameter.detach().clone(), torch.randn_like(parameter)
        optimizer.param_groups[0]["eps"] = 1e-2 / math.sqrt(1 - 0.95**step)
        optimizer.step()
        m = optimizer.state[parameter]["exp_avg"]
        expected += (parameter.detach() - before) * (m.lerp(parameter.grad, 0.2) / m) ** nesterov
        options = {"beta1_power": 0.8**step, "beta2_power": 0.95**step, "use_nesterov": nesterov}
        call("npu.npu_apply_adam", **ADAM, **options, grad=parameter.grad, **state)
        close((state["var"], state["m"]), (expected, m))


ONES = torch.ones(3)
STEP = ADAM | {"beta1_power": 1.0, "beta2_power": 1.0, "grad": ONES}


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("npu_rotary_mul", {"self": ONES, "rotary_mode": "quarter"}, "quarter"),
        ("npu_swiglu", {"self": ONES}, "odd"),
        ("npu_scaled_masked_softmax", {"x": ONES, "fixed_triu_mask": True}, "reserved"),
        ("npu_apply_adam_w", STEP | {"amsgrad": True}, "amsgrad"),
        ("npu_apply_adam_w", STEP, "out= form"),
        ("npu_apply_adam", STEP, "bias correction"),
    ],
)
def test_ascend_operators_decline_what_is_not_defined(name, arguments, reason):
    with pytest.raises(Unsupported, match=reason):
        call(f"npu.{name}", **arguments)


@pytest.mark.parametrize("name", ["aten.cudnn_batch_norm", "aten.miopen_batch_norm"])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(name, training):
    inputs = {"input": normal(4, 3, 5, 2), "weight": normal(3), "bias": normal(3)}
    running = {"running_mean": normal(3).detach(), "running_var": normal(3).detach().exp()}
    stock = [tensor.clone() for tensor in running.values()]
    expected = torch.native_batch_norm(*inputs.values(), *stock, training, 0.2, 1e-3)
    options = {"training": training, "exponential_average_factor": 0.2, "epsilon": 1e-3}
    close(call(name, **inputs, **running, **options), expected if training else expected[:1])
    close(list(running.values()), stock)
    if training:
        grad, wanted = gradients(expected[0], *inputs.values())
        del inputs["bias"]
        for saved in {"save_mean": expected[1], "save_var": expected[2]}, {}:
            close(
                call(f"{name}_backward", **inputs, **saved, grad_output=grad, epsilon=1e-3), wanted
            )


def cell_inputs(cell, x, h):
    gates = {"input_gates": x @ cell.weight_ih.T, "hidden_gates": h @ cell.weight_hh.T}
    return gates | {"input_bias": cell.bias_ih, "hidden_bias": cell.bias_hh}


@pytest.mark.parametrize("bias", [True, False])
def test_lstm_cell(bias):
    cell, x, h, c = torch.nn.LSTMCell(3, 4, bias).double(), normal(2, 3), normal(2, 4), normal(2, 4)
    expected = cell(x, (h, c))
    hy, cy, workspace = call("aten._thnn_fused_lstm_cell", **cell_inputs(cell, x, h), cx=c)
    close((hy, cy), expected)
    grads = {"grad_hy": torch.randn_like(hy), "grad_cy": torch.randn_like(cy)}
    torch.autograd.backward(expected, list(grads.values()))
    saved = {"cx": c, "cy": cy, "workspace": workspace, "has_bias": bias}
    d_gates, d_c, d_bias = call("aten._thnn_fused_lstm_cell_backward_impl", **grads, **saved)
    close((d_gates.T @ x, d_c), (cell.weight_ih.grad, c.grad))
    close(d_bias, cell.bias_ih.grad if bias else None)


@pytest.mark.parametrize("bias", [True, False])
def test_gru_cell(bias):
    cell, x, h = torch.nn.GRUCell(3, 4, bias).double(), normal(2, 3), normal(2, 4)
    expected = cell(x, h)
    hy, workspace = call("aten._thnn_fused_gru_cell", **cell_inputs(cell, x, h), hx=h)
    close(hy, expected)
    grad, wanted = gradients(expected, h, *cell.parameters())
    d_input, d_hidden, d_h, *d_biases = call(
        "aten._thnn_fused_gru_cell_backward", grad_hy=grad, workspace=workspace, has_bias=bias
    )
    close((d_h + d_hidden @ cell.weight_hh, d_input.T @ x, d_hidden.T @ h), wanted[:3])
    close(d_biases, wanted[3:] if bias else [None, None])
