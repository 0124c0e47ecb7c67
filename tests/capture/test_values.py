import dataclasses
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import trainprobe
from support.runs import calls, find, stats, steps_of
from trainprobe.schema.records import Kind

pytestmark = pytest.mark.filterwarnings(
    "error::trainprobe.TrainprobeWarning", "ignore:.*(beta state|prototype|experimental|deprecated)"
)
BASE = torch.tensor([[1.0, 0.0, 2.0], [4.0, 0.5, 8.0]])
TYPES = """float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz
    float8_e5m2fnuz float8_e8m0fnu int8 uint8 int16 uint16 int32 uint32 int64 uint64 bool
    complex32 complex64 complex128""".split()
TENSORS = {
    **{
        name: lambda name=name: BASE.to(getattr(torch, name))
        for name in TYPES
        if hasattr(torch, name)
    },
    "0-d": lambda: torch.tensor(3.5),
    "empty": lambda: torch.ones(0, 3),
    "transposed": lambda: BASE.T,
    "strided": lambda: BASE[:, ::2],
    "expanded": lambda: BASE[0].expand(4, 3),
    "conjugate": lambda: torch.complex(BASE, BASE).conj(),
    "negated": lambda: torch.complex(BASE, BASE).conj().imag,
    "sparse": BASE.to_sparse,
    "compressed": BASE.to_sparse_csr,
    "mkldnn": BASE.to_mkldnn,
    "quantized": lambda: torch.quantize_per_tensor(BASE, 0.5, 0, torch.qint8),
    "wrapper": lambda: TwoTensor(BASE.clone(), BASE.clone()),
    "parameter": lambda: nn.Parameter(BASE.clone()),
    "large half": lambda: torch.full((300,), 60000.0, dtype=torch.float16),
}


def elements(tensor):
    tensor = getattr(tensor, "a", tensor).detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    wide = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return wide.resolve_conj().resolve_neg().numpy()


def record_everywhere(folder, value):
    """The step, and `value` as a module's argument, a saved value and a copy's two sides."""
    model = nn.Identity()
    with trainprobe.record(model, folder, tensors=True) as run:
        model(value)
        run.save("value", value)
        if isinstance(value, torch.Tensor):
            value.clone()
    (step,) = steps_of(folder)
    found = calls(step, kind=Kind.ENTER) + calls(step, kind=Kind.SAVED)
    found += calls(step, "aten.clone")[-1:]
    assert len(found) == 2 + isinstance(value, torch.Tensor)
    return step, [value for call in found for value in call.inputs + call.outputs]


@pytest.mark.parametrize("name", TENSORS)
def test_tensor_has_right_statistics_and_reads_back(tmp_path, name):
    tensor = TENSORS[name]()
    step, values = record_everywhere(tmp_path, tensor)
    expected = elements(tensor)
    reals = expected.reshape(-1).copy().view(np.float64)
    for value in values:
        assert step.spec(value).shape == tensor.shape
        assert step.spec(value).dtype == str(tensor.dtype).removeprefix("torch.")
        np.testing.assert_array_equal(step.tensor(value).astype(expected.dtype), expected)
        found = stats(step, value)
        assert found.norm == pytest.approx(np.linalg.norm(reals))
        assert found.zeros == np.sum(reals == 0)
        if reals.size:
            assert (found.minimum, found.maximum) == (reals.min(), reals.max())
            assert found.mean == pytest.approx(reals.mean())


@pytest.mark.parametrize("make", [torch.from_numpy, np.asarray, lambda a: a[::-1]])
@pytest.mark.parametrize("numbers", [[2**62 + 1, -3], [1 + 2**-50, -1e300]])
def test_wide_values_lose_nothing(tmp_path, make, numbers):
    step, values = record_everywhere(tmp_path, make(np.array(numbers)))
    for value in values:
        assert [stats(step, value).maximum, stats(step, value).minimum] == numbers
        assert sorted(step.tensor(value).tolist()) == sorted(numbers)


def test_nonfinite_elements_are_counted(tmp_path):
    step, values = record_everywhere(tmp_path, torch.tensor([math.nan, math.inf, -math.inf, 2]))
    for found in (stats(step, value) for value in values):
        assert (found.nan, found.posinf, found.neginf, found.norm) == (1, 1, 1, 2)


@pytest.mark.parametrize("form", ["meta", "fake"])
def test_tensor_without_data_keeps_its_shape(tmp_path, form):
    fake = torch._subclasses.FakeTensorMode().from_tensor(BASE)
    step, values = record_everywhere(tmp_path, BASE.to("meta") if form == "meta" else fake)
    for value in values:
        assert (step.spec(value).form, step.spec(value).shape) == (form, (2, 3))
        assert (step.values[value].fingerprint, step.tensor(value)) == (b"", None)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensor_is_seen_as_its_elements(tmp_path, layout):
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=layout)
    step, values = record_everywhere(tmp_path, nested)
    assert [stats(step, value).norm for value in values] == [3] * 4


def test_lazy_sign_is_not_confused_with_the_same_memory(tmp_path):
    z = torch.complex(BASE, BASE)
    with trainprobe.record(None, tmp_path):
        z.imag.sum(), z.conj().imag.sum()
    (step,) = steps_of(tmp_path)
    assert [stats(step, c.inputs[0]).mean > 0 for c in calls(step, "aten.sum")] == [True, False]


def test_containers_are_taken_apart(tmp_path):
    @dataclasses.dataclass
    class Batch:
        ids: torch.Tensor
        note: str

    value = {"batch": Batch(BASE, "caf\xe9\udc80"), 3: [np.float32(0.5), 2**70, 1j, None, b"a"]}
    value["again"] = value
    step, values = record_everywhere(tmp_path, value)
    signature = step.signature(find(step, kind=Kind.SAVED)[0])
    assert signature.inputs == ("value.batch.ids",)
    assert signature.arguments | signature.saved_text == {
        "value.batch.note": "caf\xe9\\udc80",
        "value.3[0]": 0.5,
        "value.3[1]": {"integer": hex(2**70)},
        "value.3[2]": {"complex": [0.0, 1.0]},
        "value.3[3]": None,
        "value.3[4]": {"bytes": "61"},
        "value.again": {"cycle": "value"},
    }
    assert [step.tensor(value).tolist() for value in values] == [BASE.tolist()] * 2


def test_endless_nesting_is_cut_and_noted(tmp_path):
    value = []
    for _ in range(5000):
        value = [value]
    step, _ = record_everywhere(tmp_path, value)
    assert [note.topic for note in step.notes] == ["unseen"] * 2


def test_scalars_that_compare_equal_stay_apart(tmp_path):
    scalars = [1, 1.0, True, 0.0, -0.0, math.nan]
    with trainprobe.record(None, tmp_path) as run:
        for scalar in scalars:
            run.save("s", scalar)
            BASE * scalar
    (step,) = steps_of(tmp_path)
    for name, kind, argument in ("s", Kind.SAVED, "s"), ("aten.mul", Kind.OPERATOR, "other"):
        found = [step.signature(i).arguments[argument] for i in find(step, name, kind)]
        assert repr(found) == repr(scalars)


@pytest.mark.parametrize("depth", ["operators", "modules", "structure"])
def test_save_keeps_the_value_of_the_moment_and_its_gradient(tmp_path, depth):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with trainprobe.record(None, tmp_path, depth=depth) as run:
        y = x * 2
        run.save("y", {"at": y})
        y.mul_(5).sum().backward()
    (step,) = steps_of(tmp_path)
    assert step.tensor(calls(step, "y", Kind.SAVED)[0].inputs[0]).tolist() == [2, 4]
    assert step.tensor(calls(step, "y.at", Kind.SAVED_GRADIENT)[0].inputs[0]).tolist() == [5, 5]
