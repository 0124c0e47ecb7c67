"""Entries of `PrecisionDebugger.save`: level debug."""

import functools
from collections.abc import Mapping
from typing import Any

from trainprobe.compat.dumping.dumper import BaseDumper
from trainprobe.compat.dumping.forward_entries import differentiable
from trainprobe.store.redaction.scalars import redact_key

_MAX_DEPTH = 32


class SavedValues:
    def __init__(self, dumper: BaseDumper) -> None:
        self._dumper = dumper
        self._handles: list[Any] = []

    def save(self, value: Any, name: str, save_backward: bool) -> None:
        dumper = self._dumper
        number = dumper.selection.number(name)
        entry = dumper.new_entry(f"{name}.{number}.debug")
        if not dumper.selection.lists(entry.name):
            return
        if "forward" in dumper.config.directions:
            entry.fields = dumper.values.describe(value, entry.name, entry)
            dumper.complete(entry)
        if save_backward and "backward" in dumper.config.directions:
            _Gradients(dumper, f"{name}_grad.{number}.debug", value, self._handles)

    def next_step(self) -> None:
        while self._handles:
            self._handles.pop().remove()


class _Gradients:
    """They are nested like the value, with null where none arrives."""

    def __init__(self, dumper: BaseDumper, name: str, value: Any, handles: list[Any]) -> None:
        self._dumper, self._entry, self._handles = dumper, dumper.new_entry(name), handles
        self._awaited, self._is_written = 0, False
        self._root: list[Any] = [None]
        self._watch(value, name, self._root, 0, 0)

    def _watch(self, value: Any, item: str, holder: Any, key: Any, depth: int) -> None:
        holder[key] = None
        if self._dumper.values.is_tensor(value):
            for tensor in differentiable(self._dumper, value):
                self._awaited += 1
                arrive = functools.partial(self._arrive, item, holder, key)
                self._handles.append(tensor.register_hook(self._dumper.hook(arrive)))
        elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
            holder[key] = {}
            for name, each in value.items():
                name = redact_key(str(name))
                self._watch(each, f"{item}.{name}", holder[key], name, depth + 1)
        elif isinstance(value, list | tuple) and depth < _MAX_DEPTH:
            holder[key] = [None] * len(value)
            for number, each in enumerate(value):
                self._watch(each, f"{item}.{number}", holder[key], number, depth + 1)

    def _arrive(self, item: str, holder: Any, key: Any, gradient: Any) -> None:
        if not self._is_written:
            holder[key] = self._dumper.values.describe(gradient, item, self._entry)
            self._awaited -= 1
            if self._awaited:
                self._dumper.after_backward(self._write)
            else:
                self._write()

    def _write(self) -> None:
        if not self._is_written:
            self._is_written, self._entry.fields = True, self._root[0]
            self._dumper.complete(self._entry)
