"""msprobe's `op_generate`: a standalone script for one dumped call."""

import json
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from trainprobe.compat.config_section import Section, read_section
from trainprobe.compat.results.opening import one_dump
from trainprobe.compat.results.precheck.calls import ApiCall, Way, read_calls
from trainprobe.compat.results.precheck.processes import replay_all
from trainprobe.compat.results.reports import Claim, Report
from trainprobe.formats.msprobe.entries import JsonEntries
from trainprobe.formats.msprobe.names import BACKWARD, FORWARD, parse_name
from trainprobe.replay import jobs
from trainprobe.replay.checking import Options
from trainprobe.replay.reproduction import reproduce, script_files
from trainprobe.report.own_files import kind_of_own
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.atomic import JSON_END, write_text
from trainprobe.store.reader import open_run

_KEYS = "dump_json_path api_name extract_api_path propagation data_mode random_seed iter_times"
_FORM = 'Write {"dump_json_path": "...", "api_name": "Functional.softmax.0"}.'
_SOURCE, _EXTRACT = "dump_json_path", "extract_api_path"


def generate_script(config: Path, output: Path, way: Way, timeout: float, claim: Claim) -> Report:
    settings, report = read_section(config, _KEYS.split(), _FORM), Report()
    direction = settings.choice("propagation", (FORWARD, BACKWARD))
    is_real = settings.choice("data_mode", ("random_data", "real_data")) == "real_data"
    seed = settings.between("random_seed", 0, 2**63, 1234)
    tries = settings.between("iter_times", 1, 1000, 1)
    call = _find_call(settings)
    if direction not in call.directions:
        raise TrainprobeError(
            f"{config}: the dump has no backward entry of {call.name}. Set propagation to forward."
        )
    path, tensors = script_files(output / f"{call.file_name}.{direction}.py")
    claim(path, tensors)
    if settings.get(_EXTRACT) and settings.get(_SOURCE):
        report.files.append(_write_extract(call, settings.given_path(_EXTRACT), claim))
    with tempfile.TemporaryDirectory() as scratch:
        way = replace(way, saved_inputs=is_real, keep_all=True)
        keeps = [Path(scratch, str(attempt)) for attempt in range(1 if is_real else tries)]
        requests = [(call, replace(way, seed=seed + n, keep=x)) for n, x in enumerate(keeps)]
        # The script holds one set of inputs: the first that fails, or else the last.
        with closing(replay_all(requests, [way.device], timeout)) as results:
            for folder, replayed in zip(keeps, results, strict=True):
                keep, half = folder, replayed.halves[direction]
                if half.check.result != "passed":
                    break
        if half.job is None or half.check.result == "unchecked":
            reason = half.check.reason or "it runs no operator that computes"
            raise TrainprobeError(f"there is no script for {call.name}.{direction}: {reason}.")
        run = keep / call.file_name
        options = Options(jobs.Settings(str(run), imports=way.imports), timeout=timeout)
        made = reproduce(open_run(run), half.job, options, path, shrink=True)
    outcome = f"It fails: {made['reason']}." if made["fails"] else "It does not fail here."
    inputs = "saved" if is_real else "generated"
    report.lines.append(
        f"{call.name}.{direction} runs {made['op']} on {made['device']}, with {inputs} inputs."
    )
    report.lines.append(outcome)
    report.files += [path, tensors]
    return report


def _find_call(settings: Section) -> ApiCall:
    """From the dump, or else from the file that an earlier command has extracted."""
    if settings.get(_EXTRACT) and not settings.get(_SOURCE):
        return _read_extract(settings.given_path(_EXTRACT))
    dump = one_dump(settings.given_path(_SOURCE))
    settings.require("api_name")
    name = settings.text("api_name").removesuffix(".forward").removesuffix(".backward")
    calls = read_calls(dump)[0]
    call = next((each for each in calls if each.name.casefold() == name.casefold()), None)
    if call is None:
        raise TrainprobeError(
            f"{settings.source}: {dump} has no call {name!r}. Give one such as {calls[0].name}."
        )
    return call


def _write_extract(call: ApiCall, path: Path, claim: Claim) -> Path:
    if path.exists() and any(each.samefile(path) for each in call.dump.parent.glob("*.json")):
        if not kind_of_own(path):
            raise TrainprobeError(f"{_EXTRACT} is the dump, or a file of it. Give another.")
    claim(path)
    entries = {f"{call.name}.{x}": getattr(call, x) for x in call.directions}
    folder = {"real_data_path": str(call.dump.absolute().with_name("dump_tensor_data"))}
    return write_text(path, json.dumps(entries | folder, indent=1) + JSON_END)


def _read_extract(path: Path) -> ApiCall:
    entries = dict(JsonEntries(path))
    names = [name for name, entry in entries.items() if isinstance(entry, dict)]
    forward = next((name for name in names if name.endswith(f".{FORWARD}")), None)
    if forward is None:
        raise TrainprobeError(f"{path} holds no forward call. Give {_SOURCE} and api_name.")
    name = forward.removesuffix(f".{FORWARD}")
    backward = entries[f"{name}.{BACKWARD}"] if f"{name}.{BACKWARD}" in names else None
    folder = entries.get("real_data_path")
    dump = Path(folder).parent / "dump.json" if isinstance(folder, str) else path
    return ApiCall(name, parse_name(forward).name, dump, entries[forward], backward)
