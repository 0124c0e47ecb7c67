import pytest
import torch

from trainprobe.operators import Op, Role, lookup, short_name
from trainprobe.operators.families.vendors import VENDORS
from trainprobe.operators.mindspore import gradient_of, operator_of
from trainprobe.operators.table import TABLE, Table
from trainprobe.schema.records import COLLECTIVE


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([Op("add sub"), Op("sub")], "operator sub twice"),
        ([Op("add", dumped="plus"), Op("sub", dumped="plus")], "dumped name plus twice"),
        ([Op("add", mindspore="A B: self"), Op("sub", mindspore="B: self")], "kernel B twice"),
        ([Op("add sub", backward_of="A: grad_output")], "backward of A twice"),
    ],
)
def test_a_name_that_is_claimed_twice_is_an_error(entries, message):
    with pytest.raises(ValueError, match=message):
        Table(entries)


def test_every_entry_names_an_operator_that_exists():
    """A misspelt name would silently leave its operator with the defaults."""
    spaces = torch.ops.aten, torch.ops._c10d_functional, torch.Tensor
    unknown = {
        name
        for name, op in TABLE.ops.items()
        if not any(hasattr(space, name + end) for space in spaces for end in ("", "_"))
        and not op.traits & COLLECTIVE
        and not any(name in each.name.split() for each in VENDORS)
    }
    only_in_dumps = {"astype", "getitem", "npu"}
    only_in_newer_pytorch = {"_fused_rms_norm", "_fused_rms_norm_backward", "_grouped_mm"}
    assert unknown <= only_in_dumps | only_in_newer_pytorch | {"_wrap_tensor_autograd"}


def test_an_unknown_operator_has_only_the_roles_that_its_name_shows():
    assert lookup("frobnicate") == Op("frobnicate")
    assert lookup("npu_fusion_attention").roles == Role.ATTENTION
    assert lookup("empty_with_format").roles == Role.ALLOCATES


def test_every_spelling_of_an_operator_leads_to_its_entry():
    names = "aten.add", "aten.add_", "aten._foreach_add_", operator_of("AssignAdd").name
    assert {lookup(short_name(name)) for name in names} == {TABLE.ops["add"]}


def test_an_entry_describes_mindspores_kernels():
    copy = operator_of("InplaceCopy")
    assert (copy.name, copy.written, copy.unread) == ("aten.copy_", {"self"}, {"self"})
    assert operator_of("GeLU").implied == {"approximate": "tanh"}
    assert operator_of("AllReduce").name == "c10d.all_reduce"
    assert gradient_of("Softmax") == (
        "aten._softmax_backward_data",
        "grad_output",
        {"output": "out"},
    )
