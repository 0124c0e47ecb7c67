"""What records must satisfy before an analysis sees them, whatever their checksums say."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from trainprobe.numerics.fingerprint import BUCKETS
from trainprobe.schema.records import (
    NONE,
    Header,
    Kind,
    Module,
    Share,
    Signature,
    Spec,
    StepPart,
    Tables,
)
from trainprobe.schema.run import Step
from trainprobe.store.frames import DamageError

_MOST_RANKS = 1 << 22
MOST_STEPS = 1 << 62
_MOST_NESTING = 100  # of a scalar argument
_MOST_MODULE_DEPTH = 400  # Python's own limit on recursion lets a model call 330 deep
_MOST_OPEN_CALLS = 10_000
_MOST_DIMENSIONS = 64  # NumPy's limit
_MOST_ELEMENTS = 1 << 63
_SCALARS = frozenset({bool, int, float, str, type(None)})
_OF_ONE_TENSOR = (Kind.PARAMETER, Kind.BUFFER, Kind.GRADIENT, Kind.BOUNDARY_GRADIENT, Kind.STATE)
_FINGERPRINT_HEAD, _FINGERPRINT_TAIL = 52, 24


class _Options(msgspec.Struct):
    """Those that analyses look into."""

    depth: str = ""
    steps: tuple[tuple[int, int], ...] = ()
    ranks: tuple[tuple[int, int], ...] = ()
    modules: tuple[str, ...] = ()
    scope: tuple[str, ...] = ()
    phases: tuple[str, ...] = ()
    widen: tuple[str, ...] = ()
    on_cpu: tuple[str, ...] = ()
    inputs_of: tuple[str, ...] = ()
    layout: dict[str, Any] = {}


def check_header(header: Header) -> None:
    check_rank(header.rank, header.world_size)
    msgspec.convert(header.options, _Options)
    marks_of_dumps = header.options.keys() & {"format", "one_step", "one_rank"}
    if marks_of_dumps or not _are_scalars(header.options.values(), 0):
        raise DamageError("it has impossible options")
    if not math.isfinite(header.started):
        raise DamageError("it has no time")


def check_rank(rank: int, world_size: int) -> None:
    # Both may come from variables that someone has set at will, so they are not compared.
    if not (0 <= rank < _MOST_RANKS and 0 <= world_size <= _MOST_RANKS):
        raise DamageError(f"rank {rank:,} of {world_size:,} is impossible")


def check_tables(tables: Tables, more: Tables) -> None:
    callers = enumerate((place.caller for place in more.places), len(tables.places))
    parents = enumerate((module.parent for module in more.modules), len(tables.modules))
    if not all(NONE <= link < index for index, link in (*callers, *parents)):
        raise DamageError("a table refers to a later entry")
    modules = tables.modules + more.modules if more.modules else []
    if any(_is_too_deep(module, modules) for module in more.modules):
        raise DamageError(f"its modules are nested more than {_MOST_MODULE_DEPTH} deep")
    for group in more.groups:
        if not _are_below(group.ranks, _MOST_RANKS) or len(set(group.ranks)) < len(group.ranks):
            raise DamageError("a group holds an impossible rank")
    if not all(
        is_shape(spec.shape) and len(spec.strides) == len(spec.shape) for spec in more.specs
    ):
        raise DamageError("a tensor has an impossible shape")
    if not all(map(_is_signature, more.signatures)):
        raise DamageError("a call has impossible arguments")
    if not all(_are_scalars(module.settings.values(), 0) for module in more.modules):
        raise DamageError("a module has impossible attributes")


def _is_too_deep(module: Module, modules: list[Module]) -> bool:
    for _ in range(_MOST_MODULE_DEPTH):
        if module.parent == NONE:
            return False
        module = modules[module.parent]
    return True


def is_shape(shape: Sequence[int]) -> bool:
    if len(shape) > _MOST_DIMENSIONS or min(shape, default=0) < 0:
        return False
    return math.prod(filter(None, shape)) < _MOST_ELEMENTS


def _is_signature(signature: Signature) -> bool:
    count = len(signature.inputs)
    return (
        (signature.kind == Kind.OPERATOR or not signature.outputs)
        and (count > 0 or signature.kind not in _OF_ONE_TENSOR)
        and _are_below(signature.requires_grad + signature.written + signature.unread, count)
        and _are_scalars(signature.arguments.values(), count)
        and _are_scalars(signature.saved_text.values(), 0)
    )


def _are_scalars(values: Iterable[Any], slots: int, depth: int = 0) -> bool:
    for value in values:
        if type(value) in _SCALARS:
            continue
        if type(value) is dict and all(type(key) is str for key in value):
            slot = value.get("tensor") if slots and len(value) == 1 else None
            if slot is not None and not (type(slot) is int and 0 <= slot < slots):
                return False
            value = value.values()
        elif type(value) not in (list, tuple):
            return False
        if depth == _MOST_NESTING or not _are_scalars(value, slots, depth + 1):
            return False
    return True


def check_part(step: Step, part: StepPart) -> None:
    """`step` holds the parts before this one."""
    if not (_are_links_sound(step, part) and all(_is_share(s, step, part) for s in part.shares)):
        raise DamageError("a record refers to one that does not exist")


def _are_links_sound(step: Step, part: StepPart) -> bool:
    tables = step.tables
    specs, modules, places = len(tables.specs), len(tables.modules), len(tables.places)
    signatures = tables.signatures
    for index, value in enumerate(part.values, len(step.values)):
        if not (0 <= value.spec < specs and NONE <= value.same < index):
            return False
        if value.sources and not 0 <= min(value.sources) <= max(value.sources) < index:
            return False
    used = [value for value, _ in part.fingerprints] + [saved.value for saved in part.tensors]
    for index, call in enumerate(part.calls, len(step.calls)):
        if not (
            0 <= call.signature < len(signatures)
            and NONE <= call.module < modules
            and NONE <= call.place < places
            and NONE <= call.scope < index
            and NONE <= call.forward < index
            and len(call.inputs) == len(signatures[call.signature].inputs)
            and len(call.outputs) == len(signatures[call.signature].outputs)
        ):
            return False
        used += call.inputs
        used += call.outputs
    used += [value for each in part.transfers for value in (*each.sent, *each.received)]
    used += [share.part for share in part.shares]
    calls = [each.call for kind in (part.checks, part.transfers, part.shares) for each in kind]
    groups = [each.group for each in part.transfers] + [group for _, group in part.replicas]
    return (
        _are_below(used, len(step.values) + len(part.values))
        and _are_below(calls + [c for c, _ in part.replicas], len(step.calls) + len(part.calls))
        and _are_below([*groups, *(part.end.peers if part.end else ())], len(tables.groups))
        and all(NONE <= each.peer < _MOST_RANKS for each in part.transfers)
    )


def _is_share(share: Share, step: Step, part: StepPart) -> bool:
    earlier = len(step.calls)
    call = step.calls[share.call] if share.call < earlier else part.calls[share.call - earlier]
    return (
        0 <= share.slot < len(call.inputs)
        and len(share.whole) == len(share.start)
        and is_shape(share.whole)
        and is_shape(share.start)
    )


def _are_below(indices: Sequence[int], limit: int) -> bool:
    return not indices or 0 <= min(indices) <= max(indices) < limit


def check_nesting(step: Step) -> None:
    if len(step.calls) > _MOST_OPEN_CALLS:
        depths = {NONE: 0}
        for scope in sorted({call.scope for call in step.calls} - {NONE}):
            depths[scope] = depths[step.calls[scope].scope] + 1
        if max(depths.values()) > _MOST_OPEN_CALLS:
            raise DamageError(f"its calls are nested more than {_MOST_OPEN_CALLS:,} deep")


def drop_misfits(step: Step) -> bool:
    """Take from each value the contents that are of another size than its own. True if any was."""
    values, specs = step.values, step.tables.specs
    # A step has few forms, so each is looked at once.
    forms = {(v.spec, len(raw), raw[8:10]) for v in values if (raw := v.fingerprint)}
    views = {(v.spec, values[v.same].spec) for v in values if v.same != NONE}
    forms = {form for form in forms if not _fits(specs[form[0]], *form[1:])}
    views = {(a, b) for a, b in views if math.prod(specs[a].shape) != math.prod(specs[b].shape)}
    for value in values if forms or views else ():
        if value.same != NONE and (value.spec, values[value.same].spec) in views:
            value.same, value.fingerprint = NONE, b""
        if (value.spec, len(value.fingerprint), value.fingerprint[8:10]) in forms:
            value.fingerprint = b""
    return bool(forms or views)


def _fits(spec: Spec, length: int, flags_and_buckets: bytes) -> bool:
    if length < _FINGERPRINT_HEAD:
        return False
    flags, buckets = flags_and_buckets
    tails = _FINGERPRINT_TAIL * (flags & 3).bit_count()
    if flags >> 2 > 2 or buckets > BUCKETS or length != _FINGERPRINT_HEAD + 4 * buckets + tails:
        return False
    reals = math.prod(spec.shape) * (2 if spec.dtype.startswith("complex") else 1)
    # A part has the buckets of its whole.
    return buckets == min(reals, BUCKETS) or spec.form == "part"
