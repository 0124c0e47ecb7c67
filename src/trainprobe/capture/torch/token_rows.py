"""Records `per_token`: the tokens of each model call, and their rows at modules' edges."""

import inspect
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeGuard

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import nn

from trainprobe.capture import token_batches as batches
from trainprobe.capture.device.streams import is_capturing
from trainprobe.capture.recording import Scope
from trainprobe.capture.token_batches import Fit
from trainprobe.capture.torch.context import Choosing, Context, flattened
from trainprobe.capture.torch.module_hooks import After, Before
from trainprobe.capture.torch.row_sketches import RowSketcher, as_rows, margins
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import dtype_name
from trainprobe.schema.records import FITS, LOOSE, MARGINS, NONE, Rows, Tokens

_IDS = (torch.int64, torch.int32)


@dataclass
class _Batch:
    """The tokens that the modules now being called work on."""

    record: Tokens
    index: int
    of_samples: bool
    given: weakref.ref[torch.Tensor]
    kept: torch.Tensor | None  # None: all
    opener: int  # the outermost module
    owners: list[Scope] = field(default_factory=list)  # whose results are sketched for all tokens


class RowRecorder:
    def __init__(self, context: Context) -> None:
        self._context, self._recording = context, context.recording
        self._sketcher, self._choice = RowSketcher(), batches.TokenChoice()
        self._batch: _Batch | None = None
        self._batches: list[_Batch] = []  # these and the rows wait until the model returns
        self._rows: list[tuple[Rows, torch.Tensor | None]] = []
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], int, int]] = {}
        self._batch_count = self._row_count = 0
        context.on_choice.append(self._on_choice)

    def with_entry(self, before: Before) -> Before:
        scopes, guarded = self._recording.scopes, self._context.guarded

        def hook(module: nn.Module, args: Any, frame: FrameType) -> None:
            before(module, args, frame)
            if scopes and scopes[-1].owner is module and self._wants(scopes[-1]):
                guarded(self._enter, scopes[-1], args, private.keyword_arguments(frame))

        return hook

    def with_exit(self, after: After) -> After:
        scopes = self._recording.scopes

        def hook(module: nn.Module, args: Any, result: Any, frame: FrameType) -> None:
            scope = scopes[-1] if scopes and scopes[-1].owner is module else None
            after(module, args, result, frame)
            if scope is not None:
                self.after(scope, result)

        return hook

    def after(self, scope: Scope, result: Any) -> None:
        if scope.owner is None and self._wants(scope):  # or it ends after the module's own hooks
            self._context.guarded(self._leave, scope, result)

    def next_step(self) -> None:
        self._hand_over()
        self._batch, self._choice = None, batches.TokenChoice()
        self._batch_count = self._row_count = 0

    def _wants(self, scope: Scope) -> bool:
        recording = self._recording
        is_wanted = recording.live and recording.in_window and not scope.in_backward
        return is_wanted and self._context.on_own_thread()

    def _enter(self, scope: Scope, args: Any, kwargs: dict[str, Any]) -> None:
        if len(self._recording.scopes) == 1:
            self._enter_model(scope, _named(scope.owner, args, kwargs))
        elif self._batch is not None and kwargs:
            self._enter_part(scope, self._batch, kwargs)
        if self._batch is not None and scope.recorded:
            for each in (*args, *kwargs.values()) if kwargs else args:
                if _is_readable(each) and each.is_floating_point():
                    self._add(scope.call, 0, each, self._batch)
                    break

    def _enter_model(self, scope: Scope, tensors: dict[str, torch.Tensor]) -> None:
        entries, batch = self._context.models.by_index, self._batch
        name, own = batches.contents_name(tensors), entries[scope.module]
        if batch is not None and own.model == entries[batch.opener].model:
            # A script may call a model's parts one after another.
            has_ids = name is not None and tensors[name].dtype in _IDS
            is_part = own.parent != NONE and scope.module != batch.opener
            if is_part and not (has_ids and _has_parts(scope.owner)):
                batch.owners = [scope]
                return
        self._batch = None if name is None else self._open(scope, name, tensors, scope.module)

    def _enter_part(self, scope: Scope, batch: _Batch, kwargs: dict[str, Any]) -> None:
        """A decoder has tokens of its own, and a model may make the positions itself."""
        ids = kwargs.get("input_ids")
        if _is_readable(ids) and ids is not batch.given() and _has_parts(scope.owner):
            tensors = {name: each for name, each in kwargs.items() if _is_readable(each)}
            if opened := self._open(scope, "input_ids", tensors, batch.opener):
                opened.owners += self._recording.scopes[:1]
                self._batch = batch = opened
        elif ids is not None and ids is batch.given():
            batch.owners.append(scope)
        is_waiting = bool(self._batches) and self._batches[-1] is batch
        if not batch.record.positions and is_waiting and not batch.of_samples:
            if _is_readable(given := kwargs.get("position_ids")):
                with private.unobserved():
                    found = _positions(given, batch.record.rows, batch.record.columns)
                batch.record = replace(batch.record, positions=found)

    def _open(
        self, scope: Scope, name: str, tensors: dict[str, torch.Tensor], opener: int
    ) -> _Batch | None:
        given = tensors[name]
        if not given.ndim or not given.numel() or given.is_complex() or is_capturing(given.device):
            return None
        is_trained = torch.is_grad_enabled()
        are_ids = given.dtype in _IDS and given.ndim <= 2
        of_samples = not (are_ids or _are_embedded(scope.owner, name, given))
        rows, columns = (
            (len(given), 1) if of_samples else (1, *given.shape[:2])[given.ndim > 1 :][:2]
        )
        with private.unobserved():
            ids = _on_host(given).reshape(rows, columns) if are_ids else None
            if ids is not None:
                keys = batches.mixed(ids.reshape(-1))
                contents = keys.astype("<u4").tobytes()
            else:
                fit = Fit(FITS, (0,) if of_samples else (0, 1), rows * columns)
                sketch = _on_host(self._sketcher.sketch(given, fit, None))
                keys, contents = batches.keys_of_sketches(sketch), sketch.astype("<f4").tobytes()
            padding, positions = (
                (None, b"") if of_samples else _layout(name, tensors, ids, rows, columns)
            )
            is_real = np.ones(len(keys), bool) if padding is None else ~padding.reshape(-1)
            kept = self._choice.choose(keys, is_real)
            is_all = len(kept) == len(keys)
            chosen = None if is_all else torch.from_numpy(kept).long().to(given.device)
        record = Tokens(
            *(scope.call, scope.module, rows, columns),
            0 if are_ids else given.numel() // len(keys),
            *(contents, is_trained, positions),
            b"" if padding is None else padding.tobytes(),
            b"" if is_all else kept.astype("<i4").tobytes(),
        )
        batch = _Batch(
            record, self._batch_count, of_samples, weakref.ref(given), chosen, opener, [scope]
        )
        self._batch_count += 1
        self._batches.append(batch)
        self._known.clear()
        return batch

    def _leave(self, scope: Scope, result: Any) -> None:
        batch, is_root = self._batch, not self._recording.scopes
        if batch is not None and scope.recorded:
            call = self._context.journal.call_count - 1
            is_result = is_root or any(each is scope for each in batch.owners)
            for slot, each in enumerate(_results(result, is_root)):
                self._add(call, slot, each, batch, is_result)
        if is_root:
            self._hand_over()

    def _add(
        self, call: int, slot: int, tensor: torch.Tensor, batch: _Batch, is_result: bool = False
    ) -> None:
        tokens = batch.record
        fit = batches.fit(tuple(tensor.shape), tokens.rows, tokens.columns, batch.of_samples)
        if fit is None:
            return
        kept = None if is_result or fit.kind == LOOSE else batch.kept
        if fit.kind == LOOSE and fit.count > batches.MOST_LOOSE_ROWS and not is_result:
            if (kept := _kept_in_the_last_columns(batch, tensor)) is None:
                return
        if kept is not None and not len(kept):
            return
        width, dtype = tensor.numel() // fit.count, dtype_name(tensor.dtype)
        version, known = private.version_of(tensor), self._known.get(id(tensor))
        is_known = known is not None and known[0]() is tensor and known[1] == version != NONE
        if known and is_known and not (is_result and batch.kept is not None):
            rows = Rows(call, slot, batch.index, dtype, width, fit.count, fit.kind, b"", known[2])
            self._rows.append((rows, None))
        else:
            with private.unobserved():
                sketch = self._sketcher.sketch(tensor, fit, kept, is_result)
            self._known[id(tensor)] = weakref.ref(tensor), version, self._row_count
            self._rows.append(
                (Rows(call, slot, batch.index, dtype, width, fit.count, fit.kind), sketch)
            )
        self._row_count += 1

    def _on_choice(self, choosing: Choosing) -> None:
        batch, scores, scopes = self._batch, choosing.scores, self._recording.scopes
        arguments = choosing.signature.arguments
        if batch is None or not (scopes and choosing.is_selected and self._wants(scopes[-1])):
            return
        if not (_is_readable(scores) and scores.is_floating_point() and scores.ndim > 1):
            return
        tokens, chosen = batch.record, arguments.get("k", 1)
        fit = batches.fit(tuple(scores.shape), tokens.rows, tokens.columns, batch.of_samples)
        if fit is None or fit.kind == LOOSE or (batch.kept is not None and not len(batch.kept)):
            return
        width = scores.shape[-1]
        if arguments.get("dim") not in (-1, scores.ndim - 1) or not 0 < chosen < width:
            return
        with private.unobserved():
            rows = as_rows(scores, fit, batch.kept)
            rows = rows if arguments.get("largest", True) else -rows
            least = margins(rows.reshape(-1, width), chosen).reshape(len(rows), -1).amin(1)
        call, dtype = self._context.journal.call_count, dtype_name(scores.dtype)
        self._rows.append((Rows(call, MARGINS, batch.index, dtype, width, fit.count, FITS), least))
        self._row_count += 1

    def _hand_over(self) -> None:
        """One copy to the host for a whole model call."""
        waiting, tokens = self._rows, [each.record for each in self._batches]
        self._rows, self._batches = [], []
        self._known.clear()
        sketches = [sketch for _, sketch in waiting if sketch is not None]
        data, start, rows = b"", 0, []
        if sketches:
            with private.unobserved():
                flat = [each.reshape(-1).to(sketches[0].device) for each in sketches]
                data = _on_host(torch.cat(flat)).astype("<f4").tobytes()
        for record, sketch in waiting:
            end = start if sketch is None else start + 4 * sketch.numel()
            rows.append(replace(record, sketch=data[start:end]))
            start = end
        self._context.journal.add_rows(tokens, rows)


def _is_readable(value: Any) -> TypeGuard[torch.Tensor]:
    if type(value) is not torch.Tensor or value.layout is not torch.strided:
        return False
    return not (value.is_meta or value.is_nested or private.is_functorch_wrapper(value))


def _has_parts(module: Any) -> bool:
    return any(private.own_children(module))


def _on_host(tensor: torch.Tensor) -> NDArray[Any]:
    return tensor.detach().cpu().numpy()


def _named(module: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Under the names of `forward`'s parameters."""
    names: list[str] = []
    with suppress(TypeError, ValueError):  # a scripted module has no signature
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    leaves = flattened(**dict(zip(names, args, strict=False)))
    for name, value in ("args", args[len(names) :]), *kwargs.items():
        leaves.add(name, value)
    found = zip(leaves.names, leaves.tensors, strict=True)
    return {name.lower(): each for name, each in found if _is_readable(each)}


def _are_embedded(module: Any, name: str, given: torch.Tensor) -> bool:
    """[batch, tokens, features], as opposed to the channels of a convolution."""
    first = next(module.parameters(), None)
    return given.ndim == 3 and ("embed" in name or first is None or first.ndim < 3)


def _layout(
    name: str,
    tensors: Mapping[str, torch.Tensor],
    ids: NDArray[Any] | None,
    rows: int,
    columns: int,
) -> tuple[NDArray[np.bool_] | None, bytes]:
    """The padding and the positions. A mask also covers the tokens that a cache holds."""
    given = (_positions(tensors[x], rows, columns) for x in batches.companion("pos", name, tensors))
    positions = next(filter(None, given), b"")
    for each in batches.companion("mask", name, tensors):
        mask = tensors[each]
        if mask.ndim == 2 and mask.shape[0] == rows and mask.shape[1] >= columns:
            is_additive = mask.is_floating_point() and bool((mask < 0).any())
            flags = _on_host(mask != 0)
            padding = flags if is_additive else batches.padding_from(each, flags, ids)
            if padding is not None:
                counted = ((~padding).cumsum(1) - 1)[:, -columns:].astype("<i4").tobytes()
                is_cached = mask.shape[1] > columns
                return padding[:, -columns:], positions or (counted if is_cached else b"")
    return None, positions


def _positions(given: torch.Tensor, rows: int, columns: int) -> bytes:
    if given.dtype not in _IDS or given.shape not in ((columns,), (1, columns), (rows, columns)):
        return b""
    return np.broadcast_to(_on_host(given), (rows, columns)).astype("<i4").tobytes()


def _results(result: Any, is_root: bool) -> list[torch.Tensor]:
    """The first, and a second of its shape, as a residual is. Of a model, any two."""
    if type(result) is torch.Tensor:
        return [result] if _is_readable(result) and result.is_floating_point() else []
    found = [
        each
        for each in flattened(out=result).tensors
        if _is_readable(each) and each.is_floating_point() and each.ndim
    ]
    return [each for each in found[:2] if is_root or each.shape == found[0].shape]


def _kept_in_the_last_columns(batch: _Batch, tensor: torch.Tensor) -> torch.Tensor | None:
    """A head may be given only those. Their values will show whether it is so."""
    rows, columns = batch.record.rows, batch.record.columns
    if batch.kept is None or tensor.ndim != 3 or len(tensor) != rows or tensor.shape[1] > columns:
        return None
    with private.unobserved():
        column = batch.kept % columns - (columns - tensor.shape[1])
        return (batch.kept // columns * tensor.shape[1] + column)[column >= 0]
