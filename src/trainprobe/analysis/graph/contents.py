"""What a run holds, as plain data for `trainprobe show`."""

import fnmatch
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.graph.completeness import gaps_of, spans, what_if_notes
from trainprobe.analysis.graph.culprits import call_name
from trainprobe.analysis.graph.dataflow import Catalogue, Graph
from trainprobe.analysis.graph.kinds import LISTINGS
from trainprobe.numerics.statistics import has_sketch
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import FAILED, NONE, RECOMPUTED, Kind, Phase
from trainprobe.schema.run import Process, Run, spellings

Data = dict[str, Any]
_FIRST_CALLS = 40
_FIRST_ELEMENTS = 32


def open_step(run: Run, rank: int | None, step: int | None) -> Graph:
    process = _process(run, rank)
    numbers = process.step_numbers
    if not numbers or (step is not None and step not in numbers):
        has = f"It has step {spans(numbers)}." if numbers else "Nothing was recorded."
        raise TrainprobeError(f"{run.path} has no step{'' if step is None else f' {step}'}. {has}")
    return Graph(process.step(numbers[0] if step is None else step), Catalogue())


def overview(run: Run, rank: int | None, step: int | None) -> Data:
    process = _process(run, rank)
    data: Data = {
        "path": str(run.path),
        "ranks": sorted(run.processes),
        "rank": process.header.rank,
        "steps": process.step_numbers,
        "versions": process.header.versions,
        "options": process.header.options,
        "notes": what_if_notes(process.header.options) + [note.text for note in process.notes],
    }
    if process.step_numbers or step is not None:
        graph = open_step(run, rank, step)
        operators = [
            c for c, r in zip(graph.calls, graph.ops, strict=True) if r.kind == Kind.OPERATOR
        ]
        data["step"] = graph.step.number
        data["operators"] = dict(Counter(call.phase.label for call in operators))
        data["saved_tensors"] = len(graph.step.tensors)
        data["saved_values"] = [
            {"call": index, "name": call_name(graph, index)}
            for index, op in enumerate(graph.ops)
            if op.kind in (Kind.SAVED, Kind.SAVED_GRADIENT)
        ]
        data["tree"] = _tree(graph)
        if graph.step.is_dump and not data["tree"]:  # its operators are all that it has to show
            data["calls"] = [_call(graph, i) for i in graph.by_kind[Kind.OPERATOR][:_FIRST_CALLS]]
        data["notes"] += [
            note.text if note.call == NONE else f"call {note.call}: {note.text}"
            for note in graph.step.notes
        ]
    data["notes"] = list(dict.fromkeys(data["notes"]))
    data["problems"] = gaps_of(run, "the run")
    data["complete"] = not (run.problems or any(p.problem for p in run.processes.values()))
    return data


def calls_in(graph: Graph, pattern: str) -> Data:
    modules, inside = graph.step.tables.modules, {NONE: pattern in ("*", "")}
    for index, module in enumerate(modules):
        matches = (fnmatch.fnmatchcase(path, pattern) for path in spellings(module.path))
        inside[index] = inside[module.parent] or any(matches)
    chosen = [index for index, call in enumerate(graph.calls) if inside[call.module]]
    if not chosen:
        raise TrainprobeError(
            f"no call in step {graph.step.number} is in a module like {pattern!r}. "
            "Leave out --module to see the tree."
        )
    return {"step": graph.step.number, "calls": [_call(graph, index) for index in chosen]}


def one_call(graph: Graph, index: int) -> Data:
    if not 0 <= index < len(graph.calls):
        raise TrainprobeError(
            f"step {graph.step.number} has calls 0 to {len(graph.calls) - 1}, not {index}."
        )
    call, signature = graph.calls[index], graph.ops[index].signature
    return {
        **_call(graph, index),
        "step": graph.step.number,
        "arguments": {
            name: value
            for name, value in signature.arguments.items()
            if not (isinstance(value, dict) and "tensor" in value)
        },
        "inputs": [
            {"name": name, "requires_grad": slot in signature.requires_grad, **_value(graph, value)}
            for slot, (name, value) in enumerate(zip(signature.inputs, call.inputs, strict=True))
        ],
        "outputs": [
            {"name": name, **_value(graph, value)}
            for name, value in zip(signature.outputs, call.outputs, strict=True)
        ],
        "forward": None if call.forward == NONE else call.forward,
        "error": next((note.text for note in graph.step.notes if note.call == index), None),
        "stack": [
            {"file": place.file, "line": place.line, "function": place.function, "text": place.text}
            for place in graph.step.stack(index)
        ],
    }


def one_tensor(graph: Graph, wanted: str) -> Data:
    value = _find_value(graph, wanted)
    data, array = _value(graph, value), graph.step.tensor(value)
    data["step"] = graph.step.number
    data["read_by"] = [index for index, call in enumerate(graph.calls) if value in call.inputs]
    if array is not None:
        first = array.reshape(-1)[:_FIRST_ELEMENTS]
        narrow = first.dtype.name.startswith(("bfloat", "float8"))
        listed = (first.astype(np.float32) if narrow else first).tolist()
        data["first_elements"] = [str(x) if isinstance(x, complex) else x for x in listed]
    return data


def saved_tensor(graph: Graph, value: int) -> NDArray[Any]:
    array = graph.step.tensor(value)
    if array is None:
        raise TrainprobeError(
            f"tensor {value} was not saved, only its fingerprint. "
            "Record with tensors=PATTERN (--tensors)."
        )
    return array


def _process(run: Run, rank: int | None) -> Process:
    if not run.processes:
        raise TrainprobeError(f"{run.path} is empty: {run.problems[0]}. Record it again.")
    if rank is not None and rank not in run.processes:
        raise TrainprobeError(f"{run.path} has no rank {rank}. It has {spans(run.processes)}.")
    return run.processes[min(run.processes) if rank is None else rank]


def _find_value(graph: Graph, wanted: str) -> int:
    if wanted.isdecimal() and len(wanted) < 19 and int(wanted) < len(graph.values):
        return int(wanted)
    for index, (call, op) in enumerate(zip(graph.calls, graph.ops, strict=True)):
        names: list[str] = []
        if op.kind == Kind.SAVED:
            names = list(op.signature.inputs)
        elif op.kind == Kind.SAVED_GRADIENT:
            names = [f"{op.name}.grad"]
        elif op.kind in LISTINGS:
            names = [graph.qualified_name(index) + ".grad" * (op.kind == Kind.GRADIENT)]
        if wanted in names:
            return call.inputs[names.index(wanted)]
    raise TrainprobeError(
        f"step {graph.step.number} has no tensor {wanted!r}. Give a number from --call, a "
        "weight's name (with .grad for its gradient), or a name that run.save() was given."
    )


def _tree(graph: Graph) -> list[Data]:
    """Each module that was called, once, in the order of first calls."""
    rows: dict[int, Data] = {}
    depths = {NONE: -1}
    for index, (call, op) in enumerate(zip(graph.calls, graph.ops, strict=True)):
        if op.kind == Kind.ENTER and call.phase != Phase.BACKWARD:
            depths[index] = depths.get(call.scope, -1) + 1
            path = graph.step.module_path(index)
            new = {"module": path, "class": op.name, "depth": depths[index], "call": index}
            rows.setdefault(call.module, {**new, "calls": 0, "operators": 0})["calls"] += 1
        elif call.module in rows and op.kind == Kind.OPERATOR:
            rows[call.module]["operators"] += 1
        elif call.module in rows and op.kind == Kind.EXIT and call.inputs:
            rows[call.module].setdefault("output", _value(graph, call.inputs[0]))
    return list(rows.values())


def _call(graph: Graph, index: int) -> Data:
    call, stack = graph.calls[index], graph.step.stack(index)
    shown = call.outputs or call.inputs
    return {
        "call": index,
        "op": call_name(graph, index),
        "module": graph.step.module_path(index),
        "phase": call.phase.label,
        "recomputed": bool(call.flags & RECOMPUTED),
        "failed": bool(call.flags & FAILED),
        "file": stack[0].file if stack else None,
        "line": stack[0].line if stack else None,
        "result": _value(graph, shown[0]) if shown else None,
    }


def _value(graph: Graph, value: int) -> Data:
    spec, producer = graph.step.spec(value), graph.producers[value]
    data: Data = {
        "value": value,
        "dtype": spec.dtype,
        "shape": list(spec.shape),
        "strides": list(spec.strides),
        "device": spec.device,
        "form": spec.form,
        "placement": spec.placement,
        "origin": graph.values[value].origin.name.lower(),
        "producer": None if producer == NONE else producer,
        "saved": graph.step.saved(value) is not None,
    }
    if graph.hashes[value]:
        found = graph.fingerprint(value)
        data |= {"min": found.minimum, "max": found.maximum, "mean": found.mean, "norm": found.norm}
        data |= {name: getattr(found, name) for name in ("nan", "posinf", "neginf", "zeros")}
        data["hash"] = f"{found.hash:016x}" if has_sketch(found) or not graph.step.is_dump else None
    return data
