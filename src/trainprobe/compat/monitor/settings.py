"""The configuration files of TrainerMon and TrainerMonitorV2, checked before the training."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainprobe.compat.config_section import Section, read_json_object
from trainprobe.compat.monitor.anomalies import RULES, TURBULENCE, Rule
from trainprobe.compat.monitor.requests import EVERYTHING, OPS, Names, Request, Schedule
from trainprobe.formats.msprobe.monitor_folders import stamp_seconds
from trainprobe.schema import history
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path

_SCHEDULE = "start_step step_interval collect_times step_count_per_record format".split()
_KEYS = (
    "targets xy_distribution all_xy forward_only backward_only wg_distribution monitor_mbs_grad "
    "mv_distribution param_distribution recording_l2_features l2_targets sa_order ur_distribution "
    "mg_direction cc_distribution ops eps ndigits module_ranks dynamic_on print_struct stack_info "
    "squash_name append_output alert"
).split()
_V2_KEYS = "framework output_dir rank stop_step patch_optimizer_step monitors".split()
_V2_OPS = ("min", "max", "mean", "norm", "nans")
# Each monitor of V2: its measures, and the kinds of its rows.
V2_MONITORS: dict[str, tuple[Names, Names]] = {
    "module": ((), (history.ACTIVATION, history.ACTIVATION_GRADIENT)),
    "weight_grad": (("gradients",), (history.GRADIENT,)),
    "optimizer": (("moments",), history.MOMENTS),
    "param": (("weights_before", "weights"), (history.WEIGHT_BEFORE, history.WEIGHT)),
    "cc": (("collectives",), (history.COLLECTIVE,)),
}
_CODE_LINE = re.compile(r"(?:.*[/\\])?(.+?)[\[:](\d+)\]?")


@dataclass(frozen=True)
class Collectives:
    places: Names  # as `train.py:23`; none stands for all
    with_inputs: bool
    only_lists: bool


@dataclass(frozen=True)
class Settings:
    request: Request
    schedule: Schedule
    ops: Names
    format: str
    digits: int
    with_activations: Names  # the modules that `reload_xy` switches on
    with_gradients: bool
    with_updates: bool
    collectives: Collectives
    is_on: bool
    prints_structure: bool
    continues: Names
    rules: tuple[Rule, ...]
    keeps_anomalies: bool


@dataclass(frozen=True)
class SettingsV2:
    request: Request
    schedule: Schedule
    folder: Path
    ops: dict[str, Names]  # of each monitor that is on
    collectives: Collectives
    follows_optimizer: bool


def config_file(given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise TrainprobeError(f"the configuration must be a JSON file's path, not {given!r}.")
    return user_path(given).absolute()


def read_settings(path: Path) -> Settings:
    top = Section(read_json_object(path), str(path))
    top.warn_of_unknown_keys([*_KEYS, *_SCHEDULE], {"monitors": "to TrainerMonitorV2"})
    ops, cc = _read_ops(top, ("norm",)), top.section("cc_distribution")
    cc.warn_of_unknown_keys(("enable", "cc_codeline", "cc_pre_hook", "cc_log_only"), {})
    form = top.choice("format", ("csv", "tensorboard", "api"))
    with_updates = top.flag("ur_distribution", False)
    if with_updates and form != "tensorboard":
        top.warn("ur_distribution", "its histograms need the format tensorboard, and are left out.")
    if not top.flag("squash_name", True):
        top.warn("squash_name", "it has no effect: names are whole paths, without wrappers.")
    continues = top.texts("append_output")
    if continues and (len(continues) != 2 or None in map(stamp_seconds, continues)):
        top.refuse("append_output", 'give two time stamps: ["Dec03_21-34-40", "Dec03_21-34-41"].')
    alert = top.section("alert")
    alert.warn_of_unknown_keys(("rules", "dump"), {})
    modules = top.names("targets") if not top.flag("all_xy", False) else ()
    settings = Settings(
        request=_read_request(top, ops, modules or EVERYTHING, cc.flag("enable", False)),
        schedule=_read_schedule(top, "module_ranks"),
        ops=ops,
        format=form,
        digits=top.at_least("ndigits", 0, 6),
        with_activations=modules or EVERYTHING,
        with_gradients=top.flag("wg_distribution", False),
        with_updates=with_updates and form == "tensorboard",
        collectives=_read_collectives(cc),
        is_on=top.flag("dynamic_on", False),
        prints_structure=top.flag("print_struct", False),
        continues=continues,
        rules=tuple(_read_rule(each, ops) for each in alert.sections("rules")),
        keeps_anomalies=alert.flag("dump", False),
    )
    request = settings.request
    modules = request.forward + request.backward + request.linear + request.attention
    has_work = request.measures or modules or request.earlier_moments or settings.with_updates
    if not (has_work or settings.prints_structure or "dynamic_on" in top):
        top.warn("wg_distribution", "nothing is switched on. Set it, or another such key, to true.")
    return settings


def _read_request(top: Section, ops: Names, modules: Names, with_collectives: bool) -> Request:
    def on(key: str) -> bool:
        return top.flag(key, False)

    if on("forward_only") and on("backward_only"):
        top.refuse("forward_only", "it excludes backward_only. Keep one.")
    measures = {"collectives"} if with_collectives else set()
    for key, names in (
        ("wg_distribution", ("local_gradients", "gradients")),
        ("param_distribution", ("weights_before", "weights")),
        ("mg_direction", ("gradients", "agreement")),
    ):
        measures.update(names * on(key))
    features = top.section("l2_targets")
    features.warn_of_unknown_keys(("attention_hook", "linear_hook"), {})
    linear = (features.texts("linear_hook") or EVERYTHING) * ("linear_hook" in features)
    attention = features.texts("attention_hook")
    if on("recording_l2_features") and not (linear or attention):
        top.warn("l2_targets", "it names no module. Give a linear_hook or an attention_hook.")
    order = ",".join(top.texts("sa_order")).lower() or "s,b,h,d"
    if order not in ("s,b,h,d", "b,s,h,d"):
        top.refuse("sa_order", f"give s,b,h,d or b,s,h,d, not {order!r}.")
    eps = top.number("eps", 1e-8)
    return Request(
        measures=frozenset(measures),
        targets=top.names("targets"),
        forward=modules * (on("xy_distribution") and not on("backward_only")),
        backward=modules * (on("xy_distribution") and not on("forward_only")),
        linear=linear * on("recording_l2_features"),
        attention=attention * on("recording_l2_features"),
        is_batch_first=order.startswith("b"),
        with_stacks=on("stack_info"),
        earlier_moments=on("mv_distribution"),
        each_micro_batch=on("monitor_mbs_grad"),
        counts_nans="nans" in ops,
        eps=dict.fromkeys(history.KINDS * ("zeros" in ops), eps),
    )


def _read_ops(section: Section, default: Names) -> Names:
    given = tuple(dict.fromkeys(text.lower() for text in section.texts("ops")))
    Section(dict.fromkeys(given), section.place("ops"), "").warn_of_unknown_keys(OPS, {})
    return tuple(op for op in given if op in OPS) or default


def _read_schedule(top: Section, ranks: str, with_stop: bool = False) -> Schedule:
    start = top.at_least("start_step", 0, 0)
    return Schedule(
        ranks=top.numbers(ranks),
        start=start,
        stop=top.at_least("stop_step", start + 1, 0) if with_stop and "stop_step" in top else None,
        interval=top.at_least("step_interval", 1, 1),
        times=top.at_least("collect_times", 0, 100_000_000),
        per_file=top.at_least("step_count_per_record", 1, 1),
    )


def _read_collectives(section: Section) -> Collectives:
    places = []
    for text in section.texts("cc_codeline"):
        if not (match := _CODE_LINE.fullmatch(text)):
            section.refuse("cc_codeline", f"give a file and line like train.py[23], not {text!r}.")
        places.append(f"{match[1]}:{match[2]}")
    flags = (section.flag(key, False) for key in ("cc_pre_hook", "cc_log_only"))
    return Collectives(tuple(places), *flags)


def _read_rule(section: Section, ops: Names) -> Rule:
    section.warn_of_unknown_keys(("rule_name", "args"), {"threshold": 'inside "args": {...}'})
    if "rule_name" not in section:
        section.refuse("rule_name", f"it is missing. Give {' or '.join(RULES)}.")
    name, arguments = section.choice("rule_name", RULES), section.section("args")
    arguments.warn_of_unknown_keys(("threshold",), {})
    if name == TURBULENCE and "threshold" not in arguments:
        arguments.refuse("threshold", "it is missing. Give a share, such as 0.5.")
    if name == TURBULENCE and not {"norm", "mean"} & set(ops):
        section.warn("rule_name", f"{name} never fires, since ops has neither norm nor mean.")
    return Rule(name, arguments.number("threshold", 0) if "threshold" in arguments else None)


def read_settings_v2(path: Path, framework: str | None) -> SettingsV2:
    values = read_json_object(path)
    top = Section(values | ({"framework": framework} if framework else {}), str(path))
    top.warn_of_unknown_keys([*_V2_KEYS, *_SCHEDULE], {"targets": "inside monitors.module"})
    top.choice("framework", ("pytorch", "pt", "torch", "mindspore", "ms"))  # the model tells
    top.choice("format", ("csv",))
    monitors = top.section("monitors")
    monitors.warn_of_unknown_keys(V2_MONITORS, {})
    ops, measures, eps = {}, set[str](), dict[str, float]()
    own_keys = {"module": ["targets"], "cc": ["cc_codeline", "cc_pre_hook", "cc_log_only"]}
    for name, (own, kinds) in V2_MONITORS.items():
        section = monitors.section(name)
        section.warn_of_unknown_keys(["enabled", "ops", "eps", *own_keys.get(name, ())], {})
        if section.flag("enabled", name in monitors):
            ops[name] = _read_ops(section, _V2_OPS)
            measures.update(own)
            eps |= dict.fromkeys(kinds * ("zeros" in ops[name]), section.number("eps", 1e-8))
    if not ops:
        top.warn("monitors", 'none is enabled. Add one, as in "weight_grad": {"enabled": true}.')
    parts = tuple(f"*{part}*" for part in monitors.section("module").names("targets"))
    modules = (parts or EVERYTHING) * ("module" in ops)
    counts_nans = any("nans" in each for each in ops.values())
    return SettingsV2(
        Request(
            frozenset(measures),
            (),
            modules,
            modules,
            inputs_first=True,
            counts_nans=counts_nans,
            eps=eps,
        ),
        _read_schedule(top, "rank", with_stop=True),
        top.path("output_dir") or Path.cwd(),
        ops,
        _read_collectives(monitors.section("cc")),
        top.flag("patch_optimizer_step", True),
    )
