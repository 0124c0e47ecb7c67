"""What a file's name says of its kernel, and the operator that the kernel stands for."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from trainprobe.formats.cann.files import is_kernel_file, read_kernel_file
from trainprobe.formats.guards import MAX_NAME
from trainprobe.formats.text import encodable, read_text
from trainprobe.operators import Role, lookup
from trainprobe.operators.table import TABLE
from trainprobe.schema.errors import TrainprobeError

MAPPING = "mapping.csv"  # of names that are too long for a file, and the numbers in their place
UNCONVERTED = ".unconverted"  # stands among converted tensors for a file that could not be read
_MAX_MAPPING = 1 << 30
# Type, name, task, stream (not in old dumps), time, and four more numbers for a kernel's slice.
_NAME = re.compile(
    r"(?P<type>[^.]+)\.(?P<name>[^.]+)\.\d{1,20}(\.(?P<stream>\d{1,20}))?\.(?P<time>\d{1,20})"
    r"((\.\d{1,10}){4})?(?P<ending>\.bin|\.csv|\.(?P<side>in|out)put\.(?P<slot>\d{1,6})"
    r"(\.[\dx]*)?\.(npy|pt))?",
    re.ASCII,
)
_NUMBERED = re.compile(r"[0-9]{8,20}(\.bin|\.csv|\.npy|\.pt)?")
_TIME_DIGITS = 12  # of microseconds. With fewer, `libz.so.1.2.13` would be a kernel.
# The counter in the name of an aclnn function's call, and whether it is a kernel inside that.
_CALL = re.compile(r"(\w+?)_\d+(?:_L(?P<level>[02]))?")
_DECORATION = re.compile(r"^aclnn(Inplace)?|^_L0|(V\d)?D?(_?Ai[Cc](ore|pu)|AICORE|AICPU)?$")


@dataclass(frozen=True)
class Named:
    path: Path
    full_name: str  # also of a file that has a number in its place
    type: str
    name: str
    stream: int
    time: int
    ending: str = ""
    is_output: bool = False  # this and the slot: of a tensor that has been converted
    slot: int = 0

    @property
    def is_converted(self) -> bool:
        return self.ending.endswith((".npy", ".pt"))

    @property
    def is_statistics(self) -> bool:
        return self.ending == ".csv"

    @property
    def is_overflow_report(self) -> bool:
        return self.type == "Opdebug"


def named_files(folder: Path, names: Iterable[str]) -> Iterator[Named]:
    mapping: dict[str, str] | None = None
    for name in names:
        path = folder / name
        if not _NUMBERED.fullmatch(name):
            if found := _parsed(path, name):
                yield found
            continue
        mapping = read_mapping(folder) if mapping is None else mapping
        if found := _parsed(path, mapping.get(name, "")) or by_contents(path, bool(mapping)):
            yield found


def by_contents(path: Path, is_expected: bool = False) -> Named | None:
    """For a file that has been renamed. An expected one counts even if it is damaged."""
    if not (is_kernel_file(path) or (is_expected and not path.suffix)):
        return None
    try:
        header = read_kernel_file(path)
    except TrainprobeError:  # it is reported when its step is read
        return Named(path, path.name, "Kernel", "unnamed", 0, 0)
    return Named(path, path.name, "Kernel", header.name or "unnamed", 0, header.time)


def _parsed(path: Path, name: str) -> Named | None:
    if not (match := _NAME.fullmatch(encodable(name))):
        return None
    found = Named(
        path, match[0], match["type"], match["name"], int(match["stream"] or 0), int(match["time"]),
        match["ending"] or "", match["side"] == "out", int(match["slot"] or 0),
    )  # fmt: skip
    is_certain = len(match["time"]) >= _TIME_DIGITS or found.is_converted
    return found if is_certain or is_kernel_file(path) else None


def read_mapping(folder: Path) -> dict[str, str]:
    if not (folder / MAPPING).is_file():
        return {}
    lines = read_text(folder / MAPPING, _MAX_MAPPING, "replace").splitlines()
    pairs = (line[:MAX_NAME].replace(";", ",").partition(",") for line in lines)
    return {number.strip(' "'): name.strip(' "') for number, _, name in pairs}


def without_counter(kernel_type: str) -> str:
    """Under PyTorch the type is like `aclnnAdd_17_L0`, which another run may number otherwise."""
    match = _CALL.fullmatch(kernel_type)
    return f"{match[1]}_L{match['level'] or 0}" if match and is_aclnn(kernel_type) else kernel_type


def is_aclnn(kernel_type: str) -> bool:
    return kernel_type.startswith(("aclnn", "L2DfxAbscent"))


def operator_of(kernel_type: str, name: str) -> str:
    """PyTorch's name for it, if the table has one. The dump has no attributes, so its rule is
    the generic one all the same."""
    own = name if is_aclnn(kernel_type) and _CALL.fullmatch(kernel_type) else kernel_type
    bare = _DECORATION.sub("", own)
    known = _by_spelling().get(bare.lower(), "")
    # A copy would never be compared, and here it is a kernel that can be wrong.
    return (
        known if known and not lookup(known).roles & (Role.COPY | Role.ALLOCATES) else bare or own
    )


@cache
def _by_spelling() -> dict[str, str]:
    own = {name.replace("_", ""): name for name in TABLE.ops}
    return own | {kernel.lower(): op.name for kernel, (op, _) in TABLE.kernels.items()}
