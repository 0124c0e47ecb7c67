"""Records `per_token`: the tokens of each model call, and their rows at modules' edges."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from trainprobe.capture import token_batches as batches
from trainprobe.capture.device.streams import is_capturing
from trainprobe.capture.recording import Scope
from trainprobe.capture.torch import token_inputs as inputs
from trainprobe.capture.torch.context import Choosing, Context, flattened
from trainprobe.capture.torch.module_hooks import After, Before
from trainprobe.capture.torch.row_sketches import RowSketcher, margins
from trainprobe.capture.torch.token_inputs import is_readable, on_host
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import dtype_name
from trainprobe.numerics.rows import Fit, fit_of, mixed
from trainprobe.schema.records import FITS, LOOSE, MARGINS, NONE, ROW_SKETCH, Rows, Tokens

_TENSOR, _is_tracing = torch.Tensor, private.is_tracing
_Form = tuple[Fit | None, str, int]  # with the dtype's name and the width


@dataclass(eq=False)
class _Batch:
    """The tokens that the modules now being called work on."""

    record: Tokens
    index: int
    of_samples: bool
    given: weakref.ref[torch.Tensor]
    kept: bytes | None  # None: all
    opener: int  # the outermost module
    owners: list[Scope]  # whose results are sketched for all tokens
    forms: dict[tuple[torch.Size, torch.dtype], _Form] = field(default_factory=dict)


class RowRecorder:
    def __init__(self, context: Context) -> None:
        self._context, self._recording = context, context.recording
        self._sketcher, self._choice = RowSketcher(), batches.TokenChoice()
        self._batch: _Batch | None = None
        # These wait until the model returns, so that a device is waited for once.
        self._batches: list[_Batch] = []
        self._rows: list[Rows] = []
        self._on_devices: list[tuple[int, torch.Tensor]] = []
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], int, Rows, int]] = {}
        self._batch_count = self._handed_over = 0
        context.on_choice.append(self._on_choice)

    def with_entry(self, before: Before) -> Before:
        scopes = self._recording.scopes

        def hook(module: nn.Module, args: Any, frame: FrameType) -> None:
            before(module, args, frame)
            if scopes and (scope := scopes[-1]).frame is frame:
                self._run(self._enter, scope, args, private.keyword_arguments(frame))

        return hook

    def with_exit(self, after: After) -> After:
        scopes = self._recording.scopes

        def hook(module: nn.Module, args: Any, result: Any, frame: FrameType) -> None:
            scope = scopes[-1] if scopes and scopes[-1].owner is module else None
            after(module, args, result, frame)
            # It may end after the module's own hooks. A model's end is told by its recorder.
            if scope is not None and scope.owner is None and scopes:
                self._run(self._leave, scope, result, None)

        return hook

    def after(self, scope: Scope, result: Any) -> None:
        if scope.owner is None:
            self._run(self._leave, scope, result, None)

    def next_step(self) -> None:
        self._hand_over()
        self._batch, self._choice = None, batches.TokenChoice()
        self._batch_count = self._handed_over = 0

    def _run(self, action: Callable[[Scope, Any, Any], None], scope: Scope, a: Any, b: Any) -> None:
        """As `Context.guarded`, which would take as long as a small tensor's sketch."""
        recording = self._recording
        if recording.live and recording.in_window and not (scope.in_backward or _is_tracing()):
            try:
                action(scope, a, b)
            except Exception as error:
                with recording.journal.lock:
                    recording.fail(error)

    def _enter(self, scope: Scope, args: Any, kwargs: dict[str, Any]) -> None:
        if len(self._recording.scopes) == 1:
            self._enter_model(scope, inputs.named_tensors(scope.owner, args, kwargs))
        elif kwargs and self._batch is not None:
            self._enter_part(scope, self._batch, kwargs)
        if self._batch is not None and scope.recorded:
            for each in (*args, *kwargs.values()) if kwargs else args:
                if type(each) is _TENSOR and each.dtype.is_floating_point:
                    self._add(scope.call, 0, each, self._batch, False)
                    break

    def _enter_model(self, scope: Scope, tensors: dict[str, torch.Tensor]) -> None:
        entries, batch = self._context.models.by_index, self._batch
        name, own = batches.contents_name(tensors), entries[scope.module]
        if batch is not None and own.model == entries[batch.opener].model:
            # A script may call a model's parts one after another.
            has_ids = name is not None and tensors[name].dtype in inputs.ID_DTYPES
            is_part = own.parent != NONE and scope.module != batch.opener
            if is_part and not (has_ids and _has_parts(scope.owner)):
                batch.owners = [scope]
                return
        self._batch = None if name is None else self._open(scope, name, tensors, scope.module)

    def _enter_part(self, scope: Scope, batch: _Batch, kwargs: dict[str, Any]) -> None:
        """A decoder has tokens of its own, and a model may make the positions itself."""
        if (ids := kwargs.get("input_ids")) is not None:
            if inputs.is_view_of_all(ids, batch.given()):
                batch.owners.append(scope)
            elif is_readable(ids) and _has_parts(scope.owner):
                tensors = {name: each for name, each in kwargs.items() if is_readable(each)}
                if opened := self._open(scope, "input_ids", tensors, batch.opener):
                    self._batch = batch = opened
        record = batch.record
        if not (record.positions or batch.of_samples) and batch in self._batches[-1:]:
            if is_readable(given := kwargs.get("position_ids")):
                with private.unobserved():
                    found = inputs.positions_of(given, record.rows, record.columns)
                batch.record = replace(record, positions=found)

    def _open(
        self, scope: Scope, name: str, tensors: dict[str, torch.Tensor], opener: int
    ) -> _Batch | None:
        given, is_trained = tensors[name], torch.is_grad_enabled()
        if not given.ndim or not given.numel() or given.is_complex() or is_capturing(given.device):
            return None
        are_ids = given.dtype in inputs.ID_DTYPES and given.ndim <= 2
        of_samples = not (are_ids or inputs.are_embedded(scope.owner, name, given))
        samples = 1 if of_samples and inputs.is_one_sample(scope.owner, given) else len(given)
        rows, columns = (samples, 1) if of_samples else (1, *given.shape[:2])[-2:]
        with private.unobserved():
            ids = on_host(given).reshape(rows, columns) if are_ids else None
            if ids is not None:
                keys = mixed(ids.reshape(-1))
                contents = keys.astype("<u4").tobytes()
            else:
                fit = Fit(FITS, (0,) if of_samples else (0, 1), rows * columns)
                sketch = self._sketcher.sketch(given, fit, None)
                contents = sketch if isinstance(sketch, bytes) else on_host(sketch).tobytes()
                keys = batches.keys_of_sketches(
                    np.frombuffer(contents, "<f4").reshape(-1, ROW_SKETCH)
                )
            layout = (
                (None, b"") if of_samples else inputs.layout_of(name, tensors, ids, rows, columns)
            )
        padding, positions = layout
        chosen = self._choice.choose(keys, None if padding is None else padding.reshape(-1))
        kept = None if chosen is None else chosen.astype("<i4").tobytes()
        record = Tokens(
            *(scope.call, scope.module, rows, columns),
            0 if are_ids else given.numel() // len(keys),
            *(contents, is_trained, positions),
            b"" if padding is None else padding.tobytes(),
            kept,
        )
        self._batches.append(
            _Batch(record, self._batch_count, of_samples, weakref.ref(given), kept, opener, [scope])
        )
        self._batch_count += 1
        self._known.clear()
        return self._batches[-1]

    def _leave(self, scope: Scope, result: Any, _: None) -> None:
        batch, is_root = self._batch, not self._recording.scopes
        if batch is not None and scope.recorded and not scope.compiled:
            call = self._recording.journal.call_count - 1
            is_result = is_root or scope in batch.owners
            if type(result) is _TENSOR:
                self._add(call, 0, result, batch, is_result)
            else:
                for slot, each in enumerate(_results(result, is_root)):
                    self._add(call, slot, each, batch, is_result)
        if is_root:
            self._hand_over()

    def _add(self, call: int, slot: int, tensor: Any, batch: _Batch, is_result: bool) -> None:
        version, rows, kept = private.version_of(tensor), self._rows, batch.kept
        known = self._known.get(id(tensor))
        if known and known[0]() is tensor and known[1] == version != NONE:
            if kept is None or not is_result:
                rows.append(replace(known[2], call=call, slot=slot, sketch=b"", same=known[3]))
                return
        if not is_readable(tensor):
            return
        if (form := batch.forms.get(key := (tensor.shape, tensor.dtype))) is None:
            form = batch.forms[key] = _form_of(tensor, batch)
        fit, dtype, width = form
        if fit is None:
            return
        if is_result or (fit.kind == LOOSE and fit.count <= batches.MOST_LOOSE_ROWS):
            kept = None
        elif fit.kind == LOOSE:
            kept = batches.kept_in_the_last_columns(batch.record, tuple(tensor.shape))
        if kept == b"":
            return
        if not isinstance(sketch := self._sketcher.sketch(tensor, fit, kept), bytes):
            self._on_devices.append((len(rows), sketch))
            sketch = b""
        record = Rows(call, slot, batch.index, dtype, width, fit.count, fit.kind, sketch)
        self._known[id(tensor)] = (
            weakref.ref(tensor),
            version,
            record,
            self._handed_over + len(rows),
        )
        rows.append(record)

    def _on_choice(self, choosing: Choosing) -> None:
        if self._recording.scopes and choosing.is_selected and self._context.on_own_thread():
            self._run(self._add_margins, self._recording.scopes[-1], choosing, self._batch)

    def _add_margins(self, scope: Scope, choosing: Choosing, batch: _Batch | None) -> None:
        scores, arguments = choosing.scores, choosing.signature.arguments
        if batch is None or batch.kept == b"" or not is_readable(scores) or scores.ndim < 2:
            return
        fit, dtype, _ = _form_of(scores, batch)
        width, chosen = scores.shape[-1], arguments.get("k", 1)
        is_last = arguments.get("dim") in (-1, scores.ndim - 1)
        if fit is None or fit.kind == LOOSE or not (is_last and 0 < chosen < width):
            return
        with private.unobserved():
            rows = self._sketcher.rows(scores, fit, batch.kept)
            rows = rows if arguments.get("largest", True) else -rows
            least = margins(rows.reshape(-1, width), chosen).reshape(len(rows), -1).amin(1)
        self._on_devices.append((len(self._rows), least))
        call = self._recording.journal.call_count
        self._rows.append(Rows(call, MARGINS, batch.index, dtype, width, fit.count, FITS))

    def _hand_over(self) -> None:
        rows, waiting, tokens = self._rows, self._on_devices, [x.record for x in self._batches]
        self._rows, self._on_devices, self._batches = [], [], []
        self._handed_over += len(rows)
        self._known.clear()
        if waiting:
            with private.unobserved():
                flat = [each.reshape(-1).to(waiting[0][1].device) for _, each in waiting]
                data, start = on_host(torch.cat(flat)).astype("<f4").tobytes(), 0
            for index, each in waiting:
                end = start + 4 * each.numel()
                rows[index], start = replace(rows[index], sketch=data[start:end]), end
        with self._recording.journal.lock:
            self._recording.journal.add_rows(tokens, rows)


def _has_parts(module: Any) -> bool:
    return any(private.own_children(module))


def _form_of(tensor: torch.Tensor, batch: _Batch) -> _Form:
    tokens, fit = batch.record, None
    if tensor.is_floating_point():
        fit = fit_of(tuple(tensor.shape), tokens.rows, tokens.columns, batch.of_samples)
    return fit, dtype_name(tensor.dtype), tensor.numel() // fit.count if fit else 0


def _results(result: Any, is_root: bool) -> list[torch.Tensor]:
    """The first, and a second of its shape, as a residual is. Of a model, any two, and two
    more matrices, such as embeddings after their similarities."""
    is_flat = type(result) is tuple and result and type(result[0]) is _TENSOR
    found = [
        each
        for each in (result if is_flat else flattened(out=result).tensors)
        if is_readable(each) and each.is_floating_point() and each.ndim
    ]
    if is_root:
        return found[:2] + [each for each in found[2:4] if each.ndim == 2]
    return [each for each in found[:2] if each.shape == found[0].shape]
