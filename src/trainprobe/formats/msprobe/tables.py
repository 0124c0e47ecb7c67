"""The tables that a dump's steps share: modules, places, specs and signatures."""

import re
from typing import Any

from trainprobe.formats.guards import MAX_NAME
from trainprobe.formats.msprobe.items import Items
from trainprobe.formats.msprobe.tensors import Tensor
from trainprobe.formats.text import encodable
from trainprobe.operators import Role, lookup
from trainprobe.operators.table import TABLE
from trainprobe.schema.records import (
    COLLECTIVE,
    GRAD_ENABLED,
    NONE,
    RANDOM,
    VIEW,
    Kind,
    Module,
    Signature,
    Spec,
    StackFrame,
    Tables,
)
from trainprobe.store.redaction import redact_signature

ROOT = 0

_DOT, _MAX_ANCESTORS = re.compile(r"\."), 64
_FRAME = re.compile(r"File (.*), line (\d{1,9}), in (.*?), \n ?(.*)", re.DOTALL)
_TOOLS = "msprobe|atat|ptdbg_ascend"  # its present name, and its earlier ones
_INSTALLED = re.compile(rf"-packages/(.*/)?(torch|torch_npu|mindspore|trainprobe|{_TOOLS})/")
# Elsewhere a folder of such a name may be the user's own, so what lies in it must fit as well.
_CHECKED_OUT = re.compile(
    rf"(^|/)(({_TOOLS})/((pytorch|mindspore|core)/)?"
    r"((hook_module|dump|data_dump|debugger|common|free_benchmark|functional|mindtorch)/"
    r"|(\w+_)?service\.py|hook_manager\.py|(cell|module)_process[eo]r\.py)"
    r"|torch(_npu)?/(nn/(modules/|parallel/|functional\.py)|autograd/|_tensor\.py|_ops\.py"
    r"|optim/optimizer\.py|utils/(checkpoint|_contextlib)\.py)"
    r"|mindspore/(nn/(cell\.py|layer/|wrap/)|ops/|mint/|common/))"
)
_LAUNCHERS = ("/trainprobe/launcher.py", "/trainprobe/launching/launcher.py", "/runpy.py")
_IN_PLACE_OR_REFLECTED = re.compile(r"[ir](add|sub|mul|truediv|div|pow|matmul|mod|and|or|xor)")
_RANDOM = ("dropout", "rand", "bernoulli", "normal", "uniform", "multinomial")


def _is_of_a_framework(file: str) -> bool:
    """Or of msprobe, whose wrappers lie between the user's line and the call."""
    is_known = file.startswith("<frozen ") or file.endswith(_LAUNCHERS)
    return is_known or bool(_INSTALLED.search(file) or _CHECKED_OUT.search(file))


class DumpTables:
    def __init__(self) -> None:
        self.tables = Tables(modules=[Module(0, "", "", NONE, "", {})])
        self._modules = {"": ROOT}
        self._specs: dict[object, int] = {}
        self._signatures: dict[object, int] = {}
        self._stacks: dict[tuple[Any, ...], int] = {}
        self._frames: dict[tuple[int, str], int] = {}
        self._operators: dict[str, tuple[str, int]] = {}

    def module(self, path: str, class_name: str = "") -> int:
        modules, index = self.tables.modules, self._modules.get(path)
        if index is None:
            index = self._add_module(path, self._parent(path), class_name)
        elif class_name and not modules[index].class_name:
            old = modules[index]
            modules[index] = Module(0, old.path, old.name, old.parent, class_name, {})
        return index

    def _parent(self, path: str) -> int:
        parent = self._modules.get(path.rpartition(".")[0], ROOT)
        if parent == ROOT or path.count(".") > _MAX_ANCESTORS:
            parent = ROOT
            for end in [match.start() for match in _DOT.finditer(path)][:_MAX_ANCESTORS]:
                parent = self._modules.get(path[:end]) or self._add_module(path[:end], parent)
        return parent

    def _add_module(self, path: str, parent: int, class_name: str = "") -> int:
        self._modules[path] = len(self.tables.modules)
        self.tables.modules.append(Module(0, path, path.rpartition(".")[2], parent, class_name, {}))
        return self._modules[path]

    def spec(self, tensor: Tensor) -> int:
        if tensor.spec == NONE:
            specs = self.tables.specs
            tensor.spec = self._specs.setdefault((tensor.dtype, tensor.shape), len(specs))
            if tensor.spec == len(specs):
                specs.append(Spec(tensor.dtype, tensor.shape, (), "unknown"))
        return tensor.spec

    def place(self, frames: list[Any] | None) -> int:
        key = tuple(map(str, frames or ()))
        if key not in self._stacks:
            place = NONE
            for text in reversed(key):
                place = self._frame(place, text)
            self._stacks[key] = place
        return self._stacks[key]

    def _frame(self, caller: int, text: str) -> int:
        if (caller, text) not in self._frames:
            match, index = _FRAME.match(encodable(text[:MAX_NAME])), caller
            if match and not _is_of_a_framework(match[1].replace("\\", "/")):
                index, source = len(self.tables.places), match[4].strip()[:240]
                is_installed = "-packages" in match[1]
                self.tables.places.append(
                    StackFrame(caller, match[1], int(match[2]), match[3], source, is_installed)
                )
            self._frames[caller, text] = index
        return self._frames[caller, text]

    def operator(self, api: str) -> tuple[str, int]:
        """A name that is the same however the function was spelt, and its traits."""
        if api not in self._operators:
            prefix, short = api.partition(".")[0], api.rpartition(".")[2]
            if short.startswith("__"):
                short = short.strip("_")
                short = (
                    short[1:]
                    if _IN_PLACE_OR_REFLECTED.fullmatch(short) and short != "rsub"
                    else short
                )
            short = TABLE.dumped.get(short.rstrip("_"), short.rstrip("_"))
            traits = (
                GRAD_ENABLED
                | VIEW * (Role.VIEW_IN_DUMPS in lookup(short).roles)
                | RANDOM * any(word in short for word in _RANDOM)
            )
            self._operators[api] = (
                f"{prefix}.{short}",
                traits | COLLECTIVE * ("Distributed" in prefix),
            )
        return self._operators[api]

    def signature(
        self,
        kind: Kind,
        name: str,
        inputs: Items,
        outputs: tuple[str, ...] = (),
        traits: int = GRAD_ENABLED,
    ) -> int:
        names, tracked = inputs.names, 0
        for tensor in inputs.tensors:
            tracked += tracked + tensor.requires_grad  # as bits
        key = kind, name, names, outputs, tracked, repr(inputs.scalars) if inputs.scalars else ""
        index = self._signatures.get(key)
        if index is None:
            index = self._signatures[key] = len(self.tables.signatures)
            short = name.partition(".")[2]
            alike = kind == Kind.OPERATOR and (short.endswith("_like") or short.startswith("new_"))
            unread = tuple(range(len(names) if traits & VIEW else alike and bool(names)))
            slots = tuple(i for i, tensor in enumerate(inputs.tensors) if tensor.requires_grad)
            arguments = dict(inputs.scalars)
            new = Signature(kind, name, "", arguments, names, outputs, traits, slots, (), unread)
            self.tables.signatures.append(redact_signature(new))
        return index

    def signature_of_one(self, kind: Kind, name: str, tensor: Tensor) -> int:
        """Of a call that looks at one tensor: a weight or a gradient."""
        key = kind, name, tensor.requires_grad
        index = self._signatures.get(key)
        if index is None:
            index = self._signatures[key] = self.signature(kind, name, Items(("value",), (tensor,)))
        return index
