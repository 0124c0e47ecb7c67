"""msprobe's config.json, of versions 8 and 26, checked before the training starts."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainprobe.capture.options import Spans
from trainprobe.compat.config_section import Section, read_json_object
from trainprobe.schema.errors import TrainprobeError

VERSION_VARIABLE = "TRAINPROBE_MSPROBE_VERSION"
# Each pert_mode, and its name among the perturbations of `trainprobe check`.
PERTURBATIONS = {
    "improve_precision": "precision",
    "add_noise": "noise",
    "bit_noise": "bit",
    "change_value": "swap",
    "no_change": "repeat",
    "to_cpu": "cpu",
}
_DUMPING = "scope list data_mode summary_mode slice request_id"
_CHECKING = "white_list black_list error_data_path"
_TASK_KEYS = {
    "statistics": f"{_DUMPING} tensor_list device".split(),
    "tensor": f"{_DUMPING} file_format bench_path diff_nums".split(),
    "structure": "scope list".split(),
    "overflow_check": "scope list overflow_nums check_mode".split(),
    "free_benchmark": "scope list fuzz_device pert_mode handler_type fuzz_level fuzz_stage "
    "if_preheat preheat_step max_sample".split(),
    "run_ut": _CHECKING.split(),
    "acc_check": _CHECKING.split(),
    "exception_dump": "scope list".split(),
    "grad_probe": "grad_level param_list bounds".split(),
}
_REFUSED_TASKS = {
    "nan_check": "nan_check reads an overflow register through Ascend's runtime. "
    "Use overflow_check, which looks at the values.",
}
_TASKS = (*_TASK_KEYS, *_REFUSED_TASKS)
_TOP_KEYS = (
    "task dump_path rank step level async_dump precision enable_dataloader extra_info dump_enable "
    "risk_level custom_op_namespaces load"
).split()
_DEVICES = ("host", "device")
_DATA_MODES = ("all", "forward", "backward", "input", "output")


@dataclass(frozen=True)
class Slice:
    dim: int
    begin: int
    end: int | None
    size: int | None  # only where the dimension has this length


@dataclass(frozen=True)
class Load:
    path: Path
    modules: tuple[str, ...]
    steps: Spans
    ranks: Spans
    dump_after_load: bool


@dataclass
class Config:
    task: str
    dump_path: Path
    level: str
    steps: Spans
    ranks: Spans
    framework: str = "pytorch"
    version: int = 26  # whose folder names and entry names are written
    async_dump: bool = False
    precision: str = "low"
    enable_dataloader: bool = False
    extra_info: bool = True
    dump_enable: bool | None = None  # None: the file is not read again
    risk_level: str = "FOCUS"
    custom_op_namespaces: tuple[str, ...] = ()
    load: Load | None = None
    scope: tuple[str, ...] = ()
    listed: tuple[str, ...] = ()
    tensor_list: tuple[str, ...] = ()
    directions: set[str] = field(default_factory=lambda: {"forward", "backward"})
    sides: set[str] = field(default_factory=lambda: {"input", "output"})
    summary_mode: str = "statistics"
    slices: tuple[Slice, ...] = ()
    request_id: str = ""
    bench_path: Path | None = None
    diff_nums: int = 1
    overflow_nums: int = 1
    white_list: tuple[str, ...] = ()
    black_list: tuple[str, ...] = ()
    error_data_path: Path = Path()
    pert_mode: str = "improve_precision"
    fixes: bool = False
    fuzz_stage: str = "forward"
    grad_level: str = "L1"
    param_list: tuple[str, ...] = ()
    bounds: tuple[float, ...] = (-1, 0, 1)

    @property
    def checks_operators(self) -> bool:
        return self.task in ("run_ut", "acc_check", "free_benchmark")

    @property
    def dumps_kernels(self) -> bool:
        """Whether MindSpore's own kernel dump takes the place of dump.json."""
        return self.framework == "mindspore" and self.records_operators

    @property
    def records_operators(self) -> bool:
        """Whether a trainprobe run takes the place of dump.json."""
        return self.checks_operators or self.level == "L2" or self.task == "exception_dump"


def read_config(
    path: Path | None, overrides: Mapping[str, Any], framework: str = "pytorch"
) -> Config:
    """`overrides` are PrecisionDebugger's arguments, which outrank the file."""
    values = read_json_object(path) if path else {"dump_path": "./dump_path"}
    given = {key: value for key, value in overrides.items() if value is not None}
    sources = [str(path)] * bool(path) + ["PrecisionDebugger's arguments"] * bool(given)
    top = Section({**values, **given}, " with ".join(sources))
    task = top.choice("task", _TASKS)
    if task in _REFUSED_TASKS:
        top.refuse("task", _REFUSED_TASKS[task])
    top.warn_of_unknown_keys(
        [*_TOP_KEYS, *_TASKS], dict.fromkeys(_TASK_KEYS[task], f'inside "{task}": {{...}}')
    )
    if framework == "mindspore":
        _refuse_for_mindspore(top, task)
    config = _read_top(top, task)
    config.framework = framework
    other_name = {"run_ut": "acc_check", "acc_check": "run_ut"}.get(task, task)
    options = top.section(task if task in top else other_name)
    elsewhere = {key: f"to the task {name}" for name, keys in _TASK_KEYS.items() for key in keys}
    elsewhere.update(dict.fromkeys(_TOP_KEYS, "at the top level"))
    options.warn_of_unknown_keys(_TASK_KEYS[task], elsewhere)
    options = options.only(_TASK_KEYS[task])
    _read_selection(options, config)
    _read_values(options, config)
    _read_checks(options, config)
    config.grad_level = options.choice("grad_level", ("L1", "L0", "L2"))
    config.param_list = options.texts("param_list")
    config.bounds = options.rising_numbers("bounds") or config.bounds
    _check_combination(top, config)
    if config.dumps_kernels:
        _warn_of_options_for_kernels(top, options, config)
    elif config.records_operators:
        _warn_of_options_for_entries(options, config)
    return config


def _refuse_for_mindspore(top: Section, task: str) -> None:
    if task in ("run_ut", "acc_check", "free_benchmark"):
        top.refuse("task", f"{task} checks only PyTorch's APIs here. Use statistics or tensor.")
    if "load" in top and "path" in top.section("load"):
        top.refuse("load", "only PyTorch's modules can load their inputs. Leave the key out.")
    if top.flag("enable_dataloader", False):
        top.refuse(
            "enable_dataloader", "it follows PyTorch's loader. Use the callback MsprobeStep."
        )


def _read_top(top: Section, task: str) -> Config:
    dump_path = top.path("dump_path")
    if dump_path is None:
        top.refuse("dump_path", 'it is missing. Name a folder, as in "dump_path": "./dump".')
    level = top.choice("level", ("L1", "L0", "mix", "L2", "debug"))
    level = "L1" if task == "grad_probe" else level  # it has a level of its own
    config = Config(task, dump_path, level, top.numbers("step"), top.numbers("rank"))
    config.async_dump = top.flag("async_dump", False)
    config.precision = top.choice("precision", ("low", "high"))
    config.enable_dataloader = top.flag("enable_dataloader", False)
    config.extra_info = top.flag("extra_info", True)
    config.dump_enable = top.flag("dump_enable", True) if "dump_enable" in top else None
    config.custom_op_namespaces = top.texts("custom_op_namespaces")
    only_in_8 = task in ("overflow_check", "free_benchmark", "run_ut") or "enable_dataloader" in top
    config.version = chosen_version(8 if only_in_8 else 26)
    config.risk_level = top.choice("risk_level", ("FOCUS", "ALL", "CORE"))
    if config.version == 8 and "risk_level" not in top:
        config.risk_level = "ALL"
    config.load = _read_load(top.section("load"))
    return config


def chosen_version(default: int) -> int:
    given = os.environ.get(VERSION_VARIABLE, "").strip().partition(".")[0]
    if given not in ("", "8", "26"):
        raise TrainprobeError(f"{VERSION_VARIABLE} is {given!r}. Set it to 8 or 26.")
    return int(given or default)


def _read_load(load: Section) -> Load | None:
    load.warn_of_unknown_keys(("path", "modules", "step", "rank", "dump_after_load"), {})
    path, modules = load.path("path"), load.texts("modules")
    if path is None and not modules:
        return None
    if path is None or not path.is_dir():
        load.refuse("path", f"there is no folder {path or ''}. Name an earlier tensor dump.")
    for name in modules or ("",):
        if not re.fullmatch(r"Module\..+\.forward\.\d+", name):
            load.refuse("modules", f"give names like Module.fc.Linear.forward.0, not {name!r}.")
    steps, ranks = load.numbers("step"), load.numbers("rank")
    return Load(path, modules, steps, ranks, load.flag("dump_after_load", False))


def _read_selection(options: Section, config: Config) -> None:
    config.scope, config.listed = options.texts("scope"), options.texts("list")
    config.tensor_list = options.texts("tensor_list")
    if len(config.scope) == 1:
        config.scope *= 2
    if len(config.scope) > 2:
        options.refuse("scope", "give two entry names, the first to record and the last.")
    for key, patterns in ("list", config.listed), ("tensor_list", config.tensor_list):
        for pattern in patterns:
            try:
                compile_pattern(pattern)
            except re.error as error:
                options.refuse(key, f"{pattern!r} is no regular expression ({error}). Mend it.")
    modes = options.choices("data_mode", _DATA_MODES)
    if "all" not in modes:
        config.directions = config.directions & modes or config.directions
        config.sides = config.sides & modes or config.sides


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """An item of `list`: a substring, or `name-regex(...)`."""
    expression = re.fullmatch(r"name-regex\((.*)\)", pattern)
    return re.compile(expression[1] if expression else re.escape(pattern))


def _read_values(options: Section, config: Config) -> None:
    is_list, on_device = (
        options.is_list("summary_mode"),
        options.choice("device", _DEVICES) != "host",
    )
    if is_list and not config.dumps_kernels:
        options.refuse("summary_mode", "a list is for MindSpore graphs. Give statistics or md5.")
    if on_device and config.framework != "mindspore":
        options.refuse("device", "'device' is for MindSpore graphs on Ascend. Leave the key out.")
    if on_device:
        options.warn("device", "statistics are taken on the host, which counts NaN and Inf too.")
    if options.choice("file_format", ("npy", "bin")) != "npy":
        options.refuse("file_format", "'bin' is written by Ascend's runtime. Leave the key out.")
    if (mode := options.choice("check_mode", ("all", "aicore", "atomic"))) != "all":
        options.refuse("check_mode", f"{mode!r} needs Ascend's runtime. Leave the key out.")
    if not is_list:  # a kernel dump gets all the statistics
        config.summary_mode = options.choice("summary_mode", ("statistics", "md5", "xor"))
    config.slices = tuple(map(_read_slice, options.sections("slice")))
    config.request_id = options.text("request_id")
    config.diff_nums = options.limit("diff_nums")
    config.overflow_nums = options.limit("overflow_nums")
    config.bench_path = options.path("bench_path")
    if config.bench_path is not None:
        config.summary_mode = "md5"
        if not config.bench_path.is_dir():
            options.refuse(
                "bench_path", f"there is no folder {config.bench_path}. Name an md5 dump."
            )


def _read_slice(cut: Section) -> Slice:
    cut.warn_of_unknown_keys(("dim", "size", "begin", "end"), {})
    end, size = (cut.integer(key, 0) if key in cut else None for key in ("end", "size"))
    begin = cut.integer("begin", 0)
    if end is not None and 0 <= end <= begin:
        cut.refuse("end", f"{begin} to {end} keeps nothing. Give an end beyond the beginning.")
    return Slice(cut.integer("dim", 0), begin, end, size)


def _read_checks(options: Section, config: Config) -> None:
    config.white_list, config.black_list = options.texts("white_list"), options.texts("black_list")
    config.error_data_path = options.path("error_data_path") or Path.cwd()
    config.pert_mode = options.choice("pert_mode", tuple(PERTURBATIONS))
    config.fixes = options.choice("handler_type", ("check", "fix")) == "fix"
    config.fuzz_stage = options.choice("fuzz_stage", ("forward", "backward"))
    options.choice("fuzz_level", ("L1",))
    if options.choice("fuzz_device", ("npu", "cpu")) == "cpu" and config.pert_mode != "to_cpu":
        options.refuse("fuzz_device", "cpu goes only with the pert_mode to_cpu. Change one.")
    if config.fixes and config.pert_mode not in ("improve_precision", "to_cpu"):
        options.refuse("handler_type", "fix needs the pert_mode improve_precision or to_cpu.")
    if options.flag("if_preheat", False):
        options.warn(
            "if_preheat",
            "no thresholds are learnt, so preheat_step and max_sample have no effect either: "
            "each call is judged by its own conditioning from the first step on.",
        )


def _warn_of_options_for_kernels(top: Section, options: Section, config: Config) -> None:
    if config.task in ("overflow_check", "structure"):
        top.refuse(
            "task",
            "a kernel dump takes statistics, tensor or exception_dump. "
            "Use one of these, and then `trainprobe nan` or `show`.",
        )
    if config.scope:
        options.warn("scope", "it has no effect on a kernel dump. Name kernels in `list`.")
    _warn_of_options_for_entries(options, config)


def _warn_of_options_for_entries(options: Section, config: Config) -> None:
    what = "is MindSpore's kernel dump" if config.dumps_kernels else "records a trainprobe run"
    given = {
        "data_mode": len(config.directions) < 2
        or (len(config.sides) < 2 and not config.dumps_kernels),
        "summary_mode": config.summary_mode != "statistics",
        "slice": config.slices,
        "request_id": config.request_id,
        "tensor_list": config.tensor_list,
        "bench_path": config.bench_path,
    }
    for key in filter(given.get, given):
        options.warn(key, f"it has no effect at level L2, which {what}.")


def _check_combination(top: Section, config: Config) -> None:
    if config.checks_operators and config.level in ("L0", "debug"):
        top.refuse("level", f"the task {config.task} checks APIs. Use L1.")
    if config.level == "debug" and config.task not in ("statistics", "tensor"):
        top.refuse("level", f"debug takes the task statistics or tensor, not {config.task}.")
    if config.task == "structure" and not config.extra_info:
        top.refuse("extra_info", "the task structure writes nothing else. Set it to true.")
