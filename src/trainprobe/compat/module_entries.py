"""Turns one step of a run into msprobe's entries of level L0."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from trainprobe.compat import summaries
from trainprobe.compat.dump_writer import DumpWriter, frame_text, tensor_file_name
from trainprobe.compat.run_gradients import InputSlot, RunGradients
from trainprobe.schema.records import NONE, RECOMPUTED, Kind, Phase
from trainprobe.schema.run import Step

_PART = re.compile(r"\[(\d+)\]|\.?([^.\[]+)")


def write_step(step: Step, folder: Path, home: Path, version: int) -> Counter[str]:
    """`folder` will be moved to `home`. Returns how many entries of each kind it has written."""
    task = "tensor" if step.tensors else "statistics"
    writer = DumpWriter(folder, task, "L0", bool(step.tensors), extra_info=True, home=home)
    with closing(writer):
        entries = _Entries(step, writer, version)
        entries.write()
        writer.finish("" if step.end else "the recorded step was cut short")
    return entries.written


class _Entries:
    def __init__(self, step: Step, writer: DumpWriter, version: int) -> None:
        self._step, self._writer, self._version = step, writer, version
        self._numbered = len({module.model for module in step.tables.modules}) > 1
        self._names: dict[int, tuple[str, int]] = {}  # each ENTER call's stem and number
        self._counts: Counter[str] = Counter()
        self.written: Counter[str] = Counter()

    def write(self) -> None:
        step = self._step
        weights: dict[int, dict[str, int]] = defaultdict(dict)  # by module and name: the call
        gradients: dict[int, dict[str, int]] = defaultdict(dict)
        ended: list[int] = []
        for index, call in enumerate(step.calls):
            signature = step.signature(index)
            if call.module == NONE or not step.tables.modules[call.module].path:
                continue
            if signature.kind == Kind.PARAMETER and call.phase == Phase.PARAMETER:
                weights[call.module][signature.name] = index
            elif signature.kind == Kind.GRADIENT:
                gradients[call.module][signature.name] = index
            elif signature.kind == Kind.ENTER:
                self._enter(index)
            elif signature.kind == Kind.EXIT and call.scope in self._names:
                self._forward(call.scope, index, weights[call.module])
                ended.append(index)
        found = RunGradients(step)
        # Backward leaves the calls in the opposite order to that in which forward entered them.
        ended.sort(key=lambda leave: -step.calls[leave].scope)
        last = {step.calls[leave].module: leave for leave in ended}
        for leave in ended:
            module = step.calls[leave].module
            if last[module] == leave and module in gradients:
                self._parameter_gradients(module, gradients.pop(module))
            self._backward(step.calls[leave].scope, leave, found)
        for module, calls in gradients.items():  # their owners read them, as in attention
            self._parameter_gradients(module, calls)

    def _parameter_gradients(self, module: int, calls: dict[str, int]) -> None:
        name = f"{self._stem(module)}.parameters_grad" + ".0" * (self._version != 8)
        fields = {key: [self._tensor(index, 0, f"{name}.{key}")] for key, index in calls.items()}
        self._writer.add(name, fields)

    def _backward(self, enter: int, leave: int, found: RunGradients) -> None:
        step = self._step
        results, inputs = step.calls[leave].inputs, step.calls[enter].inputs
        paths = step.signature(enter).inputs
        sides: dict[str, list[InputSlot | None]] = {
            "input": [found.whole(results[slot]) for slot in step.signature(leave).requires_grad],
            "output": [
                found.share(inputs[slot], enter, leave)
                for slot in step.signature(enter).requires_grad
                if paths[slot].startswith("args[")
            ],
        }
        if any(sides["input"]) and not step.calls[enter].flags & RECOMPUTED:
            name, parent = self._name(enter, "backward"), step.calls[enter].scope
            fields = {
                side: [
                    at and self._tensor(*at, f"{name}.{side}.{n}") for n, at in enumerate(places)
                ]
                for side, places in sides.items()
            }
            self._writer.add(name, fields)
            self._writer.parents[name] = self._name(parent, "backward") or None
            self.written["backward"] += 1

    def _name(self, enter: int, direction: str) -> str:
        """Empty for a model itself, which has no entry."""
        stem, number = self._names.get(enter, ("", 0))
        return stem and f"{stem}.{direction}.{number}"

    def _stem(self, index: int) -> str:
        module = self._step.tables.modules[index]
        prefix = f"Module.{module.model}" if self._numbered else "Module"
        return f"{prefix}.{module.path}.{module.class_name}"

    def _enter(self, index: int) -> None:
        call = self._step.calls[index]
        stem = self._stem(call.module)
        self._names[index] = stem, self._counts[stem]
        name = self._name(index, "forward")
        self._counts[stem] += 1
        self._writer.parents[name] = self._name(call.scope, "forward") or None
        places = self._step.stack(index)
        frames = (frame_text(p.file, p.line, p.function, p.text) for p in places)
        self._writer.add_stack(name, tuple(frames))

    def _forward(self, enter: int, leave: int, weights: dict[str, int]) -> None:
        name = self._name(enter, "forward")
        keywords = self._arguments(enter, "args", f"{name}.input")
        positional = keywords.pop("args", [])
        result = self._arguments(leave, "out", f"{name}.output").get("out", [None])
        fields = {
            "input_args": positional,
            "input_kwargs": keywords,
            "output": result,
            "parameters": {
                key: self._tensor(index, 0, f"{name}.parameters.{key}")
                for key, index in weights.items()
            },
        }
        is_recomputed = bool(self._step.calls[enter].flags & RECOMPUTED)
        if is_recomputed or self._version == 8:
            fields["is_recompute"] = is_recomputed
        self._writer.add(name, fields)
        self.written["forward"] += 1

    def _arguments(self, call: int, positional: str, item: str) -> dict[str, Any]:
        """A run keeps nested values as leaves with paths, such as `args[0].mask`."""
        signature, leaves = self._step.signature(call), []
        for slot, path in enumerate(signature.inputs):
            keys = _keys(path, positional)
            named = [item, *map(str, keys[keys[0] == positional :])]
            leaves.append((keys, self._tensor(call, slot, ".".join(named))))
        for path, value in signature.arguments.items():
            if not path.startswith("self."):
                leaves.append((_keys(path, positional), _scalar(value)))
        nested: dict[str, Any] = _nested(leaves) if leaves else {}
        return nested

    def _tensor(self, call: int, slot: int, item: str) -> dict[str, Any]:
        step = self._step
        value = step.calls[call].inputs[slot]
        spec, fingerprint = step.spec(value), step.values[value].fingerprint
        if spec.dtype.startswith("complex"):
            fingerprint = b""  # it is of real and imaginary parts, and msprobe's of the modulus
        described = {
            "type": "torch.Tensor",
            "dtype": f"torch.{spec.dtype}",
            "shape": list(spec.shape),
            **summaries.statistics(fingerprint, spec.dtype, spec.shape, "low", self._version),
            "requires_grad": slot in step.signature(call).requires_grad,
        }
        if (array := step.tensor(value)) is not None:
            described["md5"] = summaries.crc32(array)
            described["data_name"] = name = tensor_file_name(item)
            self._save(array, self._writer.tensor_folder / name)
        return described

    def _save(self, array: Any, path: Path) -> None:
        from trainprobe.capture.frameworks import TORCH

        TORCH.require()  # msprobe reads a PyTorch dump's tensors only as .pt files
        from trainprobe.capture.torch_base.unwrapping import from_host
        from trainprobe.compat.pt_files import save_tensor

        save_tensor(from_host(array), path)


def _keys(path: str, positional: str) -> list[int | str]:
    keys: list[int | str] = [int(index) if index else key for index, key in _PART.findall(path)]
    if keys[:1] == [positional] and not (keys[1:] and isinstance(keys[1], int)):
        keys.insert(1, 0)  # one result is a list of one
    return keys or [path]


def _nested(leaves: Iterable[tuple[list[int | str], Any]]) -> Any:
    groups: dict[int | str, list[tuple[list[int | str], Any]]] = defaultdict(list)
    for keys, value in leaves:
        if not keys:
            return value
        groups[keys[0]].append((keys[1:], value))
    indices = [key for key in groups if isinstance(key, int)]
    if len(indices) == len(groups) and max(indices) < 1 << 16:
        return [_nested(groups[n]) if n in groups else [] for n in range(max(indices) + 1)]
    return {str(key): _nested(group) for key, group in groups.items()}


def _scalar(value: Any) -> Any:
    if isinstance(value, bool | int | float | str):
        return {"type": type(value).__name__, "value": value}
    if isinstance(value, dict) and "slice" in value:
        return {"type": "slice", "value": value["slice"]}
    return {} if isinstance(value, dict) and "symbol" in value else None
