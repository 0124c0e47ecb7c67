"""The rules for each part of a configuration that is a table of names and values."""

import re
from collections.abc import Callable, Iterator

from trainprobe.analysis.config.hyperparameters import canonical
from trainprobe.schema.config import (
    CREDENTIAL,
    ERROR,
    REDACTED,
    WARNING,
    Difference,
    Draws,
    Settings,
)
from trainprobe.schema.setting_names import VARIABLES

# Their releases change kernels, defaults or the order of data.
_NUMERIC_PACKAGES = re.compile(
    r"torch(-npu|vision|audio|ao|titan)?|numpy|triton|transformers|tokenizers|datasets|accelerate"
    r"|peft|trl|deepspeed|megatron(-core|-lm)?|mindspeed(-\w+)?|mindspore|mindformers|apex|timm"
    r"|flash-attn|transformer-engine|xformers|bitsandbytes|(pytorch-)?lightning|vllm|sglang|verl"
    r"|diffusers|liger-kernel|nvidia-(cublas|cudnn|nccl)(-cu\d+)?"
)
_OFF_UNLESS_SET = re.compile(r"_(DETERMINISTIC|LAUNCH_BLOCKING|DISABLE|DISABLED|CUBLAS_OVERRIDE)$")
_DECISIVE_SWITCHES = re.compile(r"TF32|HF32|precision|dtype|autocast|determ|in matmul")
# These choose an optimizer's kernel, and not its formula.
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable", "params", "groups")
# A generator that nobody seeded takes 53 or 64 random bits; people choose smaller numbers.
_DRAWN_SEED = 2**32

Level = Callable[[str, str | None, str | None], str]


def table_differences(topic: str, a: Settings, b: Settings) -> Iterator[Difference]:
    level_of = _LEVELS[topic]
    for name in a | b:
        left, right = a.get(name), b.get(name)
        if left != right and (level := level_of(name, left, right)):
            unseeded = topic == "seeds" and (_is_drawn(left) or _is_drawn(right))
            remark = (
                "the seed is so large that it was probably chosen at random, not set"
                if unseeded
                else ""
            )
            yield Difference(
                topic=topic,
                level=level,
                name=name,
                a=left,
                b=right,
                remark=remark,
                is_judged=level == ERROR or _is_judged(topic, name),
            )


def _is_judged(topic: str, name: str) -> bool:
    """Of a warning. Other counts of parameters may be another model, or only other shards."""
    return topic != "model" and (topic != "optimizers" or name.endswith(_KERNEL_CHOICES))


def _package(name: str, a: str | None, b: str | None) -> str:
    if a is None or b is None:
        return WARNING if _NUMERIC_PACKAGES.fullmatch(name) else ""
    same_release = a.partition("+")[0] == b.partition("+")[0]  # such as +cpu and +cu128
    return ERROR if _NUMERIC_PACKAGES.fullmatch(name) and not same_release else WARNING


def _variable(name: str, a: str | None, b: str | None) -> str:
    default = "0" if _OFF_UNLESS_SET.search(name) else ""
    if name not in VARIABLES or _as_switch(a or default) == _as_switch(b or default):
        return ""
    return ERROR if VARIABLES[name] else WARNING


def _as_switch(value: str) -> tuple[object, ...]:
    switches: dict[object, int] = {"true": 1, "false": 0}
    return tuple(switches.get(word, word) for word in canonical(value))


def _switch(name: str, a: str | None, b: str | None) -> str:
    if a is None or b is None:
        return ""  # another release, or another moment
    return ERROR if _DECISIVE_SWITCHES.search(name) else WARNING


def _is_drawn(seed: str | None) -> bool:
    return seed is not None and seed.isdecimal() and (len(seed) > 20 or int(seed) >= _DRAWN_SEED)


def _seed(name: str, a: str | None, b: str | None) -> str:
    if a is None or b is None:
        return ""
    # Unseeded twice is harmless if nothing is drawn. Weights and batches show whether it is.
    return WARNING if _is_drawn(a) and _is_drawn(b) else ERROR


def _optimizer(name: str, a: str | None, b: str | None) -> str:
    if a is not None and b is not None and canonical(a) == canonical(b):
        return ""
    if {a, b} & {REDACTED, CREDENTIAL}:
        return ""
    is_formula = None not in (a, b) and not name.endswith(_KERNEL_CHOICES)
    return ERROR if is_formula else WARNING


_LEVELS: dict[str, Level] = {
    "packages": _package,
    "devices": lambda name, a, b: WARNING,
    "environment": _variable,
    "switches": _switch,
    "seeds": _seed,
    "model": lambda name, a, b: WARNING,  # sharding changes the counts, and weights say more
    "optimizers": _optimizer,
}


def draw_counts(calls: dict[str, list[Draws]]) -> dict[str, int]:
    return {name: sum(place.count for place in places) for name, places in calls.items()}


def random_call_differences(
    a: dict[str, list[Draws]], b: dict[str, list[Draws]]
) -> Iterator[Difference]:
    """Devices draw the same dropout with other operators, so none is an error."""
    left, right = draw_counts(a), draw_counts(b)
    for name in left | right:
        here, there = (f"{counts.get(name, 0):,} calls" for counts in (left, right))
        if here != there:
            yield Difference(topic="random calls", level=WARNING, name=name, a=here, b=there)
