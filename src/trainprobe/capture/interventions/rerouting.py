"""Decides which operators `widen` and `on_cpu` apply to, in forward and in backward."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from trainprobe.capture.interventions import recomputing
from trainprobe.capture.selection import PatternSet, operator_names
from trainprobe.capture.torch.node_links import NodeLinks
from trainprobe.capture.torch.operator_traits import OperatorTraits
from trainprobe.capture.torch_base import private
from trainprobe.schema.records import NONE

_REMEMBERED_OPERATORS = 500_000
# These depend on how their operands are stored, which a copy does not keep.
_BY_STORAGE = ("as_strided", "nextafter", "view_copy", "aten.set", "record_stream", "pin_")
# Their forward hands backward a workspace that only the same kernel and dtype can read.
_WITH_WORKSPACE = ("_rnn", "cudnn_batch_norm", "miopen_batch_norm")


class Treatment(NamedTuple):
    owner: int = NONE  # the widened module around the operator
    widened: bool = False
    on_cpu: bool = False


UNTREATED = Treatment()


class _Operator(NamedTuple):
    traits: OperatorTraits
    computes: bool
    is_random: bool
    widened: bool
    on_cpu: bool


class Rerouting(private.TorchDispatchMode):
    supports_higher_order_operators = True
    stays_lowest = True  # the recorder above it sees the model's own operators and dtypes

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return not private.hide_from_compiler(cls.__torch_dispatch__)

    def __init__(
        self,
        widen: PatternSet,
        on_cpu: PatternSet,
        in_module: Callable[[], Treatment | None],
        warn: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._widen, self._on_cpu, self._in_module, self._warn = widen, on_cpu, in_module, warn
        self._operators: dict[int, _Operator] = {}
        self._copies, self._links = recomputing.WideCopies(), NodeLinks(threading.get_ident())
        self._linked = 0
        self.moved = self.paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = recomputing.tensors_in(args, *kwargs.values())
        if any(tensor.dtype.is_complex for tensor in tensors):
            with private.lazy_conjugates_resolved():
                return self._dispatch(func, args, kwargs, tensors)
        return self._dispatch(func, args, kwargs, tensors)

    def link_new_nodes(self, treatment: Treatment) -> None:
        """The autograd nodes made since the last call get `treatment` in backward."""
        number = private.next_sequence_number()
        index = self._links.index_here(torch.is_grad_enabled(), number)
        if index and number > index.next_number:
            index.add(number, NONE, treatment.owner, treatment.widened, treatment.on_cpu)
            self._linked += 1
            if self._linked % _REMEMBERED_OPERATORS == 0:
                self._links.forward.next_step()

    def _dispatch(
        self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> Any:
        if self.paused or private.in_compiled_node():
            return private.entry_point(func)(*args, **kwargs)
        operator = self._operators.get(id(func)) or self._learn(func)
        treatment = self._in_module() or self._of_forward_call()
        if operator.widened or operator.on_cpu:
            widened, on_cpu = treatment.widened | operator.widened, treatment.on_cpu
            treatment = Treatment(treatment.owner, widened, on_cpu | operator.on_cpu)
        self.link_new_nodes(treatment)
        if treatment == UNTREATED or not self._can_reroute(operator, args, kwargs, tensors):
            return private.entry_point(func)(*args, **kwargs)
        traits = operator.traits
        on_cpu = treatment.on_cpu and recomputing.device_of(args, kwargs).type != "cpu"
        wide, call = treatment.widened and recomputing.higher_precision_dtype(args, kwargs), None
        try:
            if wide:
                owner = None if treatment.owner == NONE else treatment.owner
                given = args, kwargs
                call = recomputing.WideCall(traits, given, wide, self._copies, owner, on_cpu)
        except Exception as error:
            self._left_alone("widen", traits, _first_line(error))
        result = self._run(traits, args, kwargs, on_cpu)
        try:
            if call is not None:
                call.overwrite(result)
        except Exception as error:
            self._left_alone("widen", traits, _first_line(error))
        return result

    def _run(self, traits: OperatorTraits, args: Any, kwargs: dict[str, Any], on_cpu: bool) -> Any:
        if on_cpu:
            try:
                result = recomputing.run_on_cpu(traits, args, kwargs)
            except Exception as error:
                self._left_alone("on_cpu", traits, _first_line(error))
            else:
                self.moved = True
                return result
        return traits.run(*args, **kwargs)

    def _can_reroute(
        self, operator: _Operator, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> bool:
        traits = operator.traits
        if not operator.computes or any(t.is_meta or private.is_fake(t) for t in tensors):
            return False
        if any(t.layout != torch.strided or t.is_nested or t.is_quantized for t in tensors):
            self._left_alone("what-if", traits, "its tensors are not dense")
            return False
        if any(word in traits.name for word in _WITH_WORKSPACE):
            self._left_alone("what-if", traits, "its backward needs the same kernel's workspace")
            return False
        if "attention" not in traits.name:
            return not operator.is_random
        if traits.named(args, kwargs).get("dropout_p"):
            self._left_alone("what-if", traits, "it draws random numbers (see dropout=False)")
            return False
        return True

    def _of_forward_call(self) -> Treatment:
        node = None if private.graph_task() == -1 else self._links.running_node()
        found = None if node is None else self._links.find(node, torch.is_grad_enabled())
        if found is None:
            return UNTREATED
        return Treatment(found.module, bool(found.place), bool(found.in_window))

    def _learn(self, func: Any) -> _Operator:
        traits, tags = OperatorTraits(func), getattr(func, "tags", ())
        names = operator_names(traits.name, traits.overload)
        passive = traits.silent or traits.is_view or traits.allocates or traits.is_collective
        passive |= torch.Tag.inplace_view in tags or private.schema(func) is None
        passive |= traits.name.startswith("aten.") and any(w in traits.name for w in _BY_STORAGE)
        is_random = torch.Tag.nondeterministic_seeded in tags
        matches = self._widen.matches(names), self._on_cpu.matches(names)
        operator = self._operators[id(func)] = _Operator(traits, not passive, is_random, *matches)
        return operator

    def _left_alone(self, option: str, traits: OperatorTraits, reason: str) -> None:
        self._warn(f"{option}: {traits.name} ran unchanged: {reason}")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0][:160] or type(error).__name__
