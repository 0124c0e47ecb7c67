"""Records the edges of compiled code, and says what could not be seen inside it."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from trainprobe.capture.nested import Flattened, storable_text
from trainprobe.capture.torch.compile_gate import Region
from trainprobe.capture.torch.context import Context, flattened
from trainprobe.capture.torch.interception import Interception
from trainprobe.capture.torch.modules import ModuleRecorder
from trainprobe.capture.torch.optimizers import OptimizerHooks
from trainprobe.capture.torch_base import private, private_compiler
from trainprobe.schema.records import INSIDE_COMPILED, Note

_MOST_NAMES = 4


class CompiledCalls:
    def __init__(
        self,
        context: Context,
        modules: ModuleRecorder,
        optimizers: OptimizerHooks,
        interception: Interception | None,
    ) -> None:
        self._context, self._recording = context, context.recording
        self._modules, self._optimizers, self._interception = modules, optimizers, interception
        self._names: dict[str, None] = {}
        self._taps, self._tapped = ExitStack(), False
        self._depth = 0  # module calls that were open when the compiled code began
        self._gradients: list[Any] = []
        if self._recording.options.inside_compiled and private_compiler.compiler_is_loaded():
            torch.compiler.reset()  # what was compiled without taps would be used again

    def enter_compiled(self, region: Region) -> None:
        if self._recording.live or self._recording.updated:
            self._context.guarded(self._enter, region)
        if self._recording.options.inside_compiled:
            # Also in steps that are not recorded: one graph serves them all.
            try:
                self._install_taps(region)
            except Exception as error:
                with self._context.journal.lock:
                    self._recording.fail(error)
        if self._interception is not None:
            self._taps.enter_context(self._interception.paused())

    def leave_compiled(self, region: Region, result: Any) -> None:
        self._taps.close()
        self._context.guarded(self._leave, region, result)

    def notes(self) -> list[Note]:
        if not self._names:
            return []
        names = list(self._names)
        listed = ", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")
        text = "the modules and operators inside were not seen, only inputs, outputs and weights"
        if self._tapped:
            text = (
                "the operators inside were not seen, and recording the modules inside "
                "(inside_compiled) may have changed what is fused"
            )
        return [Note("compiled", storable_text(f"{listed} ran under torch.compile: {text}"))]

    def _enter(self, region: Region) -> None:
        context, recording, scopes = self._context, self._recording, self._recording.scopes
        if region.module is not None:
            self._modules.enter(region.module, region.args, region.frame, compiled=True)
        elif not scopes and private.graph_task() == -1:
            self._modules.enter_unseen(region.models, region.frame)
        self._depth = len(scopes)
        if not recording.live:
            return
        if scopes:
            scopes[-1].compiled = True
        if self._interception is not None:
            self._interception.operators.link_compiled_nodes(compiled=False)
        self._gradients = [_gradient_state(optimizer) for optimizer in region.optimizers]
        entry = context.models.find(region.module) if region.module is not None else None
        name = type(region.module).__name__ if region.module is not None else f"{region.name}()"
        if entry is not None:
            name = private.without_compiled_wrapper(entry.path) or "the model"
        self._names[name] = None
        is_inside = recording.options.inside_compiled
        context.journal.note(
            "compiled",
            INSIDE_COMPILED if is_inside else "some of this step ran under torch.compile",
        )

    def _leave(self, region: Region, result: Any) -> None:
        recording, values = self._recording, self._context.values
        while len(recording.scopes) > self._depth:  # an exception came between two taps
            recording.scopes.pop().release()
        is_module = bool(recording.scopes) and recording.scopes[-1].owner is region.module
        if recording.live:
            results = [x for x in flattened(out=result).tensors if isinstance(x, torch.Tensor)]
            for tensor in (*region.tensors, *results):
                values.distrust(tensor)  # fused kernels write past the dispatcher
            for tensor in () if is_module else results:
                values.unrecorded(tensor, in_place=False)
            if self._interception is not None:
                self._interception.operators.link_compiled_nodes(compiled=True)
        if is_module and region.module is not None:
            self._modules.leave(region.module, result)
        before, self._gradients = self._gradients, []
        for optimizer in region.optimizers:
            # Gradients that were made, clipped or zeroed in there are not those of the update.
            self._optimizers.after_unseen_update(optimizer, _gradient_state(optimizer) in before)

    def _install_taps(self, region: Region) -> None:
        from trainprobe.capture.torch import taps  # registers an operator

        scopes = self._recording.scopes
        roots = region.models if region.module is None else [region.module]
        entered = [region.module, *(scope.owner for scope in scopes)]
        inner = [
            module
            for root in roots
            for module in root.modules()
            if not (private.is_compiled_wrapper(module) or any(module is m for m in entered))
        ]

        def receive(module: nn.Module, leaves: Flattened, entering: bool) -> None:
            if self._recording.live:
                self._tapped = True
                self._context.guarded(self._modules.tap, module, leaves, entering, region.frame)

        self._taps.enter_context(taps.tapped(inner, receive, self))

    def receive_gradient(self, module: nn.Module, name: str, entering: bool, gradient: Any) -> None:
        if self._recording.live:
            self._context.guarded(self._modules.tap_gradient, module, name, entering, gradient)


def _gradient_state(optimizer: torch.optim.Optimizer) -> list[tuple[int, int]]:
    gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
    return [(id(each), private.version(each)) for each in gradients if each is not None]
