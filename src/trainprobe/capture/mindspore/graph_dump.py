"""Sets up the kernel dump that MindSpore's graph mode writes by itself. It imports no framework.

MindSpore reads these settings when it compiles its first graph, and never again.
"""

import atexit
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainprobe.capture import options as parse
from trainprobe.capture.options import Numbers, Patterns, Spans
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.schema.paths import user_path
from trainprobe.store.atomic import write_text
from trainprobe.store.files import make_folder, remove

_KINDS = ("tensors", "statistics", "exceptions")
_VARIABLE, _LAST_ITERATION, _DEVICES = "MINDSPORE_DUMP_CONFIG", 2**32 - 1, 16
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_/-]+")
_SIDES = {"all": 0, "inputs": 1, "outputs": 2}
_STATISTICS = (
    "max",
    "min",
    "avg",
    "l2norm",
    "nan count",
    "positive inf count",
    "negative inf count",
)


@dataclass(frozen=True)
class GraphDump:
    folder: Path
    kind: str
    steps: Spans
    ranks: Spans
    kernels: tuple[str, ...]  # as MindSpore takes them; none means all
    values: str
    overwrite: bool


def chosen_dump(
    folder: str,
    kind: str,
    steps: Numbers = None,
    ranks: Numbers = None,
    modules: Patterns = None,
    operators: Patterns = None,
    values: str = "all",
    overwrite: bool = False,
) -> GraphDump:
    """From the options that a recording has too."""
    lists = parse.parse_patterns("modules", modules), parse.parse_patterns("operators", operators)
    return GraphDump(
        user_path(folder).absolute(),
        parse.parse_choice("graph-dump", kind, _KINDS),
        parse.parse_numbers("steps", steps),
        parse.parse_numbers("ranks", ranks),
        _kernel_patterns(*lists),
        parse.parse_choice("values", values, parse.SIDES),
        overwrite,
    )


def _kernel_patterns(modules: Sequence[str], operators: Sequence[str]) -> tuple[str, ...]:
    """One expression for full names such as `Default/blocks-CellList/0-Block/MatMul-op0`."""
    if not modules and not operators:
        return ()
    scopes = ("".join(f"/{_glob(part)}-[^/]*" for part in path.split(".")) for path in modules)
    inside = f".*({'|'.join(scopes)})(/.*)?" if modules else ".*"
    names = "|".join(map(_glob, operators)) or "[^/]*"
    return (f"name-regex({inside}/({names})-op[0-9]+)",)


def set_up(dump: GraphDump) -> None:
    """For this process and those that it starts. Call it before any graph is compiled."""
    if dump.kind == "statistics" and not _has_ascend():
        raise TrainprobeError(
            "MindSpore cannot dump kernels' statistics without an Ascend device, and would end "
            "the training. Dump tensors."
        )
    if dump.kind == "exceptions" and not _has_ascend():
        warn("MindSpore dumps a failing kernel only on Ascend, and none was found here")
    if os.environ.get(_VARIABLE) and Path(os.environ[_VARIABLE]).parent != dump.folder:
        raise TrainprobeError(f"{_VARIABLE} is set already, and only one dump can run. Unset it.")
    if (rank := _rank(dump)) is None:
        return
    own, config = dump.folder / f"rank_{rank}", dump.folder / f"kernel_dump_{rank}.json"
    if os.path.lexists(own) and not dump.overwrite:
        raise TrainprobeError(
            f"{dump.folder} holds a kernel dump already. Choose another folder, or --overwrite."
        )
    try:
        remove(own)
        make_folder(dump.folder)
        settings = _settings(dump, _plain_path(dump.folder))
        write_text(config, json.dumps(settings, indent=1))
    except OSError as error:
        raise TrainprobeError(
            f"cannot write {dump.folder}: {error.strerror}. Choose a writable folder."
        ) from None
    os.environ[_VARIABLE] = str(config)


@contextmanager
def dumping(dump: GraphDump) -> Iterator[None]:
    set_up(dump)
    yield
    warn_if_empty(dump)


def warn_if_empty(dump: GraphDump) -> None:
    rank = _rank(dump)
    is_awaited = rank is not None and dump.kind != "exceptions"
    if is_awaited and not any(dump.folder.glob(f"rank_{rank}/Net/*/*/*")):
        warn(
            f"no kernel was dumped into {dump.folder}: no graph ran in the chosen steps, no kernel "
            "matched, or a graph was compiled before the dump was set up"
        )


def _plain_path(folder: Path) -> Path:
    """MindSpore ends the training over any other path, even one with a dot or a space."""
    if _PLAIN_PATH.fullmatch(str(folder)):
        return folder
    if not _PLAIN_PATH.fullmatch(tempfile.gettempdir()):
        raise TrainprobeError(
            f"MindSpore cannot dump into {folder}. Use only letters, digits, _ and - in the path."
        )
    link, owner = Path(tempfile.mkdtemp(prefix="trainprobe_")) / "dump", os.getpid()
    link.symlink_to(folder)

    @atexit.register
    def remove_link() -> None:
        if os.getpid() == owner:  # not in a forked worker
            shutil.rmtree(link.parent, ignore_errors=True)

    return link


def _settings(dump: GraphDump, folder: Path) -> dict[str, object]:
    spans = [(low, min(high, _LAST_ITERATION)) for low, high in dump.steps.spans]
    common = {
        "op_debug_mode": 4 if dump.kind == "exceptions" else 0,
        "dump_mode": int(bool(dump.kernels)),
        "path": str(folder),
        "net_name": "Net",
        "iteration": "|".join(f"{low}-{high}" for low, high in spans) or "all",
        "saved_data": "statistic" if dump.kind == "statistics" else "tensor",
        "input_output": _SIDES[dump.values],
        "kernels": list(dump.kernels),
        "support_device": list(range(_DEVICES)),
    }
    if dump.kind == "statistics":
        common["statistic_category"] = list(_STATISTICS)
    return {
        "common_dump_settings": common,
        "e2e_dump_settings": {"enable": True, "trans_flag": True},
    }


def _glob(pattern: str) -> str:
    return re.sub(r"\W", lambda m: {"*": ".*", "?": "[^/]"}.get(m[0], f"\\{m[0]}"), pattern)


def _rank(dump: GraphDump) -> int | None:
    """None for a process that does not dump, such as the scheduler that msrun adds."""
    given = os.environ.get("RANK_ID") or os.environ.get("MS_NODE_ID") or ""
    rank = int(given) if given.isdecimal() else 0
    return rank if rank in dump.ranks and os.environ.get("MS_ROLE") != "MS_SCHED" else None


def _has_ascend() -> bool:
    """Asking MindSpore would import it before the script has set its environment."""
    return os.path.exists("/dev/davinci_manager")
