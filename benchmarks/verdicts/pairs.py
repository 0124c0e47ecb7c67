"""A pair of runs as one small archive, without any path or third-party line of source."""

import hashlib
import io
import json
import re
import zipfile
from pathlib import Path

import msgspec

from trainprobe.analysis.compare.job import Options
from trainprobe.api.verdicts import compare_runs, comparison_options
from trainprobe.formats.runs import open_run
from trainprobe.schema.records import Tables
from trainprobe.store import frames
from trainprobe.store.frames import FrameType
from trainprobe.workers.executor import Executor

PAIRS = Path(__file__).parents[2] / "tests" / "compare" / "pairs"
EXPECTED = PAIRS / "expected.json"
_FOLDERS = re.compile(r"(?<![\w.])/(?:[\w.+@-]+/)+")
# A line of source in a dump's stack or in MindSpore's IR.
_SOURCE = re.compile(r'(?<=, \\n )(?:[^"\\]|\\.)+|(?<=[\d)]/).+(?=/$)', re.MULTILINE)
_TEXT = (".json", ".csv", ".ir")


def store(archive: Path, runs: list[Path], steps: int | None = None, mapping=None) -> None:
    """`runs` are the reference, the suspect and any noise runs. Later `steps` are left out."""
    names = ["reference", "suspect", *(f"noise{n}" for n in range(len(runs) - 2))]
    with zipfile.ZipFile(archive, "w") as stored:

        def write(name, data):
            stored.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_LZMA)

        for name, run in zip(names, runs, strict=True):
            is_recorded = any(run.glob("rank*.trainprobe"))
            for file in sorted(each for each in run.rglob("*") if each.is_file()):
                data = file.read_bytes()
                if file.suffix == ".trainprobe":
                    data = _without_paths(data, steps)
                elif file.suffix == ".pb" or (is_recorded and file.suffix != ".safetensors"):
                    continue  # no stage reads it
                elif file.suffix in _TEXT:
                    text = _SOURCE.sub(lambda line: _digest(line[0]), data.decode())
                    data = _FOLDERS.sub("", text).encode()
                write(f"{name}/{file.relative_to(run)}", data)
        if mapping:
            write("mapping.json", json.dumps(mapping))


def _without_paths(data: bytes, steps: int | None) -> bytes:
    file, kept = io.BytesIO(data), [data[: frames.PREAMBLE.size]]
    for frame in list(frames.scan(file, frames.PREAMBLE.size, len(data))):
        if frame.type == FrameType.STEP and steps is not None and frame.step >= steps:
            continue
        payload = frames.read(file, frame)
        if frame.type == FrameType.TABLES:
            tables = msgspec.msgpack.decode(payload, type=Tables)
            tables.places = list(map(_without_foreign_source, tables.places))
            payload = msgspec.msgpack.encode(tables)
        payload = msgspec.msgpack.encode(_shortened(msgspec.msgpack.decode(payload)))
        kept.append(frames.pack(frame.type, payload, frame.step))
    return b"".join(kept)


def _without_foreign_source(frame):
    return msgspec.structs.replace(frame, text=_digest(frame.text)) if frame.installed else frame


def _digest(line: str) -> str:
    """Alignment asks only whether two lines are equal."""
    return f"line_{hashlib.sha256(line.encode()).hexdigest()[:8]}"


def _shortened(value):
    if isinstance(value, dict):
        return {key: _shortened(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


def unpack(archive: Path, folder: Path) -> Path:
    with zipfile.ZipFile(archive) as stored:
        stored.extractall(folder / archive.stem)
    return folder / archive.stem


def opened(pair: Path) -> tuple[tuple, Options]:
    runs = open_run(pair / "reference"), open_run(pair / "suspect")
    mapping = pair / "mapping.json"
    mapping = json.loads(mapping.read_text()) if mapping.exists() else None
    options = comparison_options(runs, sorted(pair.glob("noise*")), mapping)
    options.executor = Executor(1)
    return runs, options


def verdict(pair: Path) -> list[str]:
    runs, options = opened(pair)
    return summary(compare_runs(*runs, options).outcome)


def summary(outcome) -> list[str]:
    """The status and each culprit: all that a user acts on, without the wording."""
    culprits = filter(None, (outcome.culprit, *outcome.further))
    return [
        outcome.status,
        *(
            f"{c.kind}: {c.op} in {c.module or 'the root'}, {c.phase} of step {c.step}, "
            f"call {c.call} of rank {c.rank}"
            for c in culprits
        ),
    ]
