"""Modules as msprobe's monitors see them: every tensor, and a module's own share of a gradient."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from trainprobe.capture.monitor.sampling import MOST_CALLS
from trainprobe.capture.selection import PatternSet
from trainprobe.capture.torch.context import flattened
from trainprobe.capture.torch.module_hooks import ModuleHooks
from trainprobe.capture.torch.monitor import health
from trainprobe.capture.torch.monitor.names import named_modules
from trainprobe.capture.torch.monitor.sampler import Sampler, is_shard, local_part
from trainprobe.capture.torch_base import private
from trainprobe.compat.dumping.stacks import Stacks
from trainprobe.compat.monitor.adapters import Chosen, PlaceRows
from trainprobe.compat.monitor.requests import Request
from trainprobe.compat.pytorch import gradients, internals
from trainprobe.compat.pytorch.seen_nodes import SeenNodes
from trainprobe.schema.errors import warn
from trainprobe.schema.history import ACTIVATION, ACTIVATION_GRADIENT, WEIGHT_BEFORE, Key

LINEAR, ATTENTION = "linear", "attention"
_MOST_TENSORS = 16
Sides = dict[Key, torch.Tensor]


class _Module(NamedTuple):
    path: str
    module: nn.Module  # keeps its identity from being reused
    uses: frozenset[str]  # fields of Chosen


class _Call(NamedTuple):
    turn: int
    inputs: list[Key]
    sources: dict[int, gradients.Source]  # of the inputs that need a gradient
    first_node: int


class ModuleSides:
    def __init__(self, sampler: Sampler, place: PlaceRows) -> None:
        """`place` puts rows next in the step's order, whether they have been measured or not."""
        self.sampler, self.place, self._undo = sampler, place, ExitStack()
        self.stacks: dict[str, str] = {}
        self._modules: dict[int, _Module] = {}
        self._calls: dict[int, list[_Call | None]] = {}
        self._turns: Counter[Any] = Counter()
        self._nodes, self._epoch, self._request = SeenNodes(), 0, Request()
        self._warned: set[str] = set()

    def look(self, models: Sequence[nn.Module], chosen: Chosen, request: Request) -> None:
        tests = {use: PatternSet(use, names) for use, names in chosen._asdict().items() if names}
        for path, module in named_modules(models) if tests else ():
            if uses := frozenset(use for use, test in tests.items() if test.matches([path])):
                self._modules[id(module)] = _Module(path, module, uses)
        self._request = request
        if self._modules:
            self._undo.enter_context(ModuleHooks(self._before, self._after, after_errors=True))

    def remove(self) -> None:
        self._undo.close()
        self._nodes.next_step()
        self._modules, self._calls, self._turns, self._epoch = {}, {}, Counter(), self._epoch + 1

    def hook(self, action: Callable[..., None], *first: Any) -> Callable[..., None]:
        """It changes no gradient, and falls silent when its step is over."""
        epoch = self._epoch

        def hook(*args: Any) -> None:
            if not torch.compiler.is_compiling() and self._epoch == epoch:
                self.sampler.guarded(action, *first, *args)

        return torch.utils.hooks.unserializable_hook(hook)  # type: ignore[no-any-return]

    def _before(self, module: nn.Module, args: Any, frame: FrameType) -> None:
        if (known := self._modules.get(id(module))) is None:
            return
        self._calls.setdefault(id(module), []).append(None)
        is_repeat, path = private.graph_task() != -1, known.path
        # Evaluation is left out, and a pass that checkpointing repeats counts once.
        if torch.is_grad_enabled() and not (is_repeat and self._turns[path, "forward"]):
            turn = self._turns[path]
            self._turns.update([path] if is_repeat else [path, (path, "forward")])
            if turn < MOST_CALLS:
                self.sampler.guarded(self._enter, known, turn, args, frame)

    def _enter(self, known: _Module, turn: int, args: Any, caller: Any) -> None:
        inputs = _sides(known.path, "input", turn, (args, private.keyword_arguments(caller)))
        for key, tensor in inputs.items() if "forward" in known.uses else ():
            self.sampler.tensor(key, tensor)
        if "linear" in known.uses and not turn:
            self._measure_linear(known)
        if "attention" in known.uses:
            self._measure_attention(known.path, turn, list(inputs.values()))
        if self._request.with_stacks and known.path not in self.stacks:
            self.stacks[known.path] = "\n".join(Stacks().capture(caller)[0])
        sources = {
            slot: gradients.source_of(tensor)
            for slot, tensor in enumerate(inputs.values())
            if "backward" in known.uses and tensor.requires_grad
        }
        call = _Call(turn, list(inputs), sources, private.next_sequence_number())
        self._calls[id(known.module)][-1] = call

    def _after(self, module: nn.Module, args: Any, output: Any, frame: FrameType) -> None:
        if self._calls.get(id(module)):
            if (call := self._calls[id(module)].pop()) is not None:
                self.sampler.guarded(self._leave, self._modules[id(module)], call, output)

    def _leave(self, known: _Module, call: _Call, output: Any) -> None:
        outputs = _sides(known.path, "output", call.turn, output)
        if "forward" in known.uses:
            for key, tensor in outputs.items():
                self.sampler.tensor(key, tensor)
            self.place([*call.inputs * (not self._request.inputs_first), *outputs])
        if "backward" in known.uses:
            _Backward(self, call, outputs, self._nodes)

    def _measure_linear(self, known: _Module) -> None:
        weight = dict(private.own_tensors(known.module, False)).get("weight")
        is_asked = self._request.linear != ("*",) or "linear" in type(known.module).__name__.lower()
        if not is_asked:
            return
        part = None if weight is None or is_shard(weight) else local_part(weight)
        if part is None or part.dim() < 2 or not part.is_floating_point():
            self._warn_once(f"linear_hook: {known.path} has no whole weight matrix, so no row")
        else:
            self._add(Key(WEIGHT_BEFORE, f"{known.path}.{LINEAR}"), health.spectrum, part)

    def _measure_attention(self, path: str, turn: int, inputs: list[torch.Tensor]) -> None:
        parts = [part for part in map(local_part, inputs[:2]) if part is not None]
        if len(parts) < 2 or any(x.dim() != 4 or x.shape[3] != parts[0].shape[3] for x in parts):
            self._warn_once(f"attention_hook: {path} takes no 4-d query and key first, so no row")
            return
        order = (0, 2, 1, 3) if self._request.is_batch_first else (1, 2, 0, 3)
        query, key = (part.permute(order)[:1, :1] for part in parts)
        name = Key(ACTIVATION, f"{path}.{ATTENTION}", turn)
        self._add(name, health.of_attention, query, key, None, True, None)

    def _add(self, key: Key, measure: Callable[..., Any], *args: Any) -> None:
        self.sampler.numbers(key, measure, *args)
        self.place([key])

    def _warn_once(self, text: str) -> None:
        if (hook := text.partition(":")[0]) not in self._warned:
            self._warned.add(hook)
            warn(text)


def _sides(path: str, side: str, turn: int, value: Any) -> Sides:
    leaves = flattened(value=value).tensors
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)][:_MOST_TENSORS]
    ends = (f"_{number}" * (len(tensors) > 1) for number in range(len(tensors)))
    keys = (Key(ACTIVATION, f"{path}.{side}{end}", turn) for end in ends)
    return dict(zip(keys, tensors, strict=True))


class _Backward:
    """Lives in the hooks of one call. It holds no node and no activation."""

    def __init__(self, owner: ModuleSides, call: _Call, outputs: Sides, seen: SeenNodes) -> None:
        self._owner, self._is_open, self._edges = owner, False, 0
        self._keys = [key._replace(kind=ACTIVATION_GRADIENT) for key in (*call.inputs, *outputs)]
        self._shapes = {slot: source.tensor.shape for slot, source in call.sources.items()}
        self._sums: dict[int, torch.Tensor] = {}
        self._arrived: set[int] = set()
        targets = gradients.slots_by_edge(call.sources.items())
        results = dict(enumerate(outputs.values(), len(call.inputs)))
        results = {slot: x for slot, x in results.items() if x.grad_fn is not None}
        for slot, output in results.items():
            self._shapes[slot] = output.shape
            handed_on = targets.get((id(output.grad_fn), output.output_nr), [])
            self._edges += bool(handed_on)
            seen.looked_at(output.grad_fn)
            for tensor in output, gradients.new_base(output, call.first_node):
                if tensor is not None and tensor.grad_fn is not None:
                    arrive = owner.hook(self._arrive, slot, tensor.output_nr, handed_on)
                    tensor.grad_fn.register_prehook(arrive)
        nodes = [output.grad_fn for output in results.values()]
        for node, position, slots in gradients.edges_to(nodes, targets, call.first_node, seen):
            self._edges += 1
            node.register_hook(owner.hook(self._leave, position, slots))
        self._awaited = self._edges or len(results)

    def _arrive(self, slot: int, number: int, handed_on: list[int], takes: Any) -> None:
        if slot in self._arrived:  # through a view and its base, or in a second backward pass
            return
        if not self._arrived:
            self._is_open = True
            internals.after_backward(self._owner.hook(self._close))
        self._arrived.add(slot)
        if (gradient := takes[number]) is not None:
            self._owner.sampler.tensor(self._keys[slot], self._shaped(gradient, slot))
        if handed_on or not self._edges:
            self._add(handed_on, gradient)

    def _leave(self, position: int, slots: list[int], gives: Any, takes: Any) -> None:
        self._add(slots, gives[position])

    def _add(self, slots: list[int], gradient: torch.Tensor | None) -> None:
        if not self._is_open:
            return
        self._awaited -= 1
        for slot in slots if gradient is not None else ():
            share = self._shaped(gradient, slot)
            if slot in self._sums:
                share = self._sums[slot] + share
            elif self._awaited:
                share = share.clone()  # autograd adds the next one in place
            self._sums[slot] = share
        if not self._awaited:
            self._close()

    def _shaped(self, gradient: Any, slot: int) -> Any:
        shape = self._shapes[slot]
        return gradient if gradient.shape == shape else gradient.reshape(shape)

    def _close(self) -> None:
        if self._is_open:
            self._is_open, sums, self._sums = False, self._sums, {}
            for slot, share in sums.items():
                self._owner.sampler.tensor(self._keys[slot], share)
            self._owner.place(self._keys)
