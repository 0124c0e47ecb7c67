"""Pairs hyperparameters, whatever each trainer calls them, and weighs their differences."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from pathlib import PurePosixPath
from typing import NamedTuple

from trainprobe.analysis.config.redacted import is_not_kept
from trainprobe.schema.config import (
    ERROR,
    KEPT_FILE,
    OWN_FOLDER,
    POSITIONAL,
    WARNING,
    Difference,
    Settings,
)
from trainprobe.schema.setting_names import VARIABLES, is_bookkeeping, words_of

# Megatron, Hugging Face, DeepSpeed, Lightning, MindFormers and verl. A line is one meaning.
_ALIASES = """
    lr learning_rate base_lr max_lr peak_lr
    min_lr lr_end eta_min min_learning_rate
    weight_decay wd
    adam_beta1 beta1
    adam_beta2 beta2
    adam_eps adam_epsilon
    clip_grad max_grad_norm gradient_clipping gradient_clip_val grad_clip clip_grad_norm
    micro_batch_size per_device_train_batch_size train_micro_batch_size_per_gpu mbs batch_size bs
    global_batch_size train_batch_size gbs
    gradient_accumulation_steps accumulate_grad_batches grad_accum grad_accum_steps grad_acc_steps
    train_iters max_steps total_steps num_training_steps total_training_steps max_iters
    epochs num_train_epochs max_epochs num_epochs n_epochs total_epochs
    lr_warmup_iters warmup_steps warmup_num_steps num_warmup_steps warmup_iters lr_warmup_steps
    lr_warmup_fraction warmup_ratio lr_warmup_steps_ratio
    lr_decay_style lr_scheduler_type lr_schedule
    seq_length max_seq_length max_seq_len seq_len cutoff_len block_size
    seed random_seed manual_seed seed_everything
    optimizer optim optimizer_type
    hidden_size d_model n_embd hidden_dim
    num_layers num_hidden_layers n_layer n_layers
    num_attention_heads n_head n_heads num_heads
    num_query_groups num_key_value_heads n_kv_heads
    ffn_hidden_size intermediate_size d_ff
    hidden_dropout hidden_dropout_prob resid_pdrop
    attention_dropout attention_probs_dropout_prob attn_pdrop
    norm_epsilon layernorm_epsilon layer_norm_eps layer_norm_epsilon rms_norm_eps
    rotary_base rope_theta
    init_method_std initializer_range
    tensor_model_parallel_size tensor_parallel_size tp_size tp
    pipeline_model_parallel_size pipeline_parallel_size pipeline_stage pp_size pp
    context_parallel_size cp_size cp
    expert_model_parallel_size expert_parallel_size ep_size ep
    bf16 bf16_enabled
    fp16 fp16_enabled
    nproc_per_node num_processes num_gpus local_worker_num
"""
_MEANINGS = {name: line.split()[0] for line in _ALIASES.splitlines() for name in line.split()}
_WORDS = {
    word: line.split()[0]
    for line in ("true yes on", "false no off", "null none ~")
    for word in line.split()
}
# Not any ending: `torch.optim.SGD` and `torch.float16` are no files.
_PATH = re.compile(
    r"(?i)[/\\]|\.(jsonl?|ya?ml|toml|txt|[ct]sv|parquet|arrow|np[yz]|h5|hdf5|pkl|pth?|bin|idx|ckpt"
    r"|safetensors|model|mindrecord|tfrecord|lmdb|db|tar|gz|zst|zip|log|py|sh)$"
)
_NAMES_A_PATH = re.compile(r"(^|_)(dir|path|file|folder|root|url|load|resume|checkpoint|ckpt)$")
_NAMES_A_MODEL = re.compile(
    r"(^|_)(model|tokenizer|backbone|pretrained)(_name|_id)?(_or_path|_path)?$|(^|_)repo_id$"
)
# Case and brackets count in these.
_NAMES_EXACT_TEXT = re.compile(r"(^|_)(token|key|sep|separator|delimiter|prefix|suffix)$")


class Setting(NamedTuple):
    name: str
    value: str
    source: str


def canonical(value: str) -> tuple[object, ...]:
    """`1e-4` equals `0.0001`, `True` equals `yes`, and `[1, 2]` equals `1 2`."""
    words = re.findall(r"[^\s,()\[\]'\"]+", value)
    # `AdamW` is `adamw`, but a prompt's case counts.
    return tuple(_canonical_word(w.lower() if len(words) == 1 else w) for w in words) or ("null",)


def _canonical_word(word: str) -> object:
    try:
        number = Decimal(word)
    except InvalidOperation:
        return _WORDS.get(word.lower(), word)
    return number if number.is_finite() else word.lower()


def hyperparameter_differences(
    a: dict[str, Settings], b: dict[str, Settings], is_same_start: bool
) -> Iterator[Difference]:
    """`is_same_start`: the first weights and batches were compared, and agree."""
    for one, other in paired_settings(a, b):
        known = one or other
        given = [setting for setting in (one, other) if setting]
        is_dropped = any(is_not_kept(setting.name, setting.value) for setting in given)
        if not known or is_dropped or (one and other and _are_equal(one, other)):
            continue
        # Another machine keeps the same model and data elsewhere.
        is_moved = is_same_start and all(map(_is_path, given))
        level = _level(one, other) if one and other and not is_moved else WARNING
        yield Difference(
            topic="hyperparameters",
            level=level,
            name=known.name,
            a=one.value if one else None,
            b=other.value if other else None,
            name_in_b=other.name if other and other.name != known.name else "",
            source=known.source,
            is_judged=level == ERROR or is_moved or VARIABLES.get(known.name) is False,
        )


def have_a_name_in_common(a: dict[str, Settings], b: dict[str, Settings]) -> bool:
    left, right = ({words_of(name) for each in x.values() for name in each} for x in (a, b))
    return bool(left & right) or any(one and other for one, other in paired_settings(a, b))


def paired_settings(
    a: dict[str, Settings], b: dict[str, Settings]
) -> list[tuple[Setting | None, Setting | None]]:
    left, right = _merged(a), _merged(b)
    pairs: list[tuple[Setting | None, Setting | None]] = []
    for key in words_of, _meaning, _last_name:
        pairs += _take_pairs(left, right, key)
    return pairs + [(setting, None) for setting in left] + [(None, setting) for setting in right]


def passed_over(a: dict[str, Settings], b: dict[str, Settings]) -> Iterator[str]:
    """A bare `name` is mostly the run's, but may be the model's."""
    left, right = ({k: v for each in side.values() for k, v in each.items()} for side in (a, b))
    if "name" in left.keys() & right.keys() and left["name"] != right["name"]:
        yield f"name is {left['name']} in A and {right['name']} in B, and was taken for a label"


def _merged(sources: dict[str, Settings]) -> list[Setting]:
    """A name that a later source repeats with another value is compared as well."""
    merged: dict[str, Setting] = {}
    for source, settings in sources.items():
        for name, value in settings.items():
            if is_bookkeeping(name) or value in (OWN_FOLDER, KEPT_FILE):
                continue
            while (known := merged.get(words_of(name))) and known.value != value:
                name += " (again)"
            merged.setdefault(words_of(name), Setting(name, value, source))
    return list(merged.values())


def _take_pairs(
    left: list[Setting], right: list[Setting], key: Callable[[str], str]
) -> list[tuple[Setting, Setting]]:
    """Removes them from the lists. Where a key is ambiguous, nothing is paired."""
    sides: dict[str, tuple[list[Setting], list[Setting]]] = defaultdict(lambda: ([], []))
    for side, settings in enumerate((left, right)):
        for setting in settings:
            sides[key(setting.name)][side].append(setting)
    pairs = [(x[0], y[0]) for name, (x, y) in sides.items() if name and len(x) == len(y) == 1]
    for side, settings in enumerate((left, right)):
        paired = {pair[side] for pair in pairs}
        settings[:] = [setting for setting in settings if setting not in paired]
    return pairs


def _meaning(name: str) -> str:
    parts = name.split(".")
    return _MEANINGS.get(words_of("_".join(parts[-2:]))) or _MEANINGS.get(words_of(parts[-1]), "")


def _last_name(name: str) -> str:
    """One word, such as `type` or `enabled`, says too little without its parents."""
    last = words_of(name.rpartition(".")[2])
    return last if "_" in last else ""


def _are_equal(a: Setting, b: Setting) -> bool:
    if _NAMES_EXACT_TEXT.search(words_of(a.name)) and a.value.lower() not in (*_WORDS, ""):
        return a.value.strip("\"'") == b.value.strip("\"'")
    values = canonical(a.value), canonical(b.value)
    return values[0] == values[1] or set(values) in ({("true",), (1,)}, {("false",), (0,)})


def _is_path(setting: Setting) -> bool:
    """A number may be a fraction, and `auto` is a choice."""
    if re.fullmatch(r"[\d./]+|true|false|auto", setting.value, re.IGNORECASE):
        return False
    return bool(_NAMES_A_PATH.search(words_of(setting.name)) or _PATH.search(setting.value))


def _level(a: Setting, b: Setting) -> str:
    """Of two that differ. A warning: they may still come to the same."""
    if a.name in VARIABLES:
        return ERROR if VARIABLES[a.name] else WARNING
    if all(isinstance(word, Decimal) for x in (a, b) for word in canonical(x.value)):
        return ERROR
    if any("$" in x.value or x.value == "auto" for x in (a, b)):
        return WARNING
    if _NAMES_A_MODEL.search(words_of(a.name)):
        ends = {PurePosixPath(x.value).name.lower() for x in (a, b)}
        return ERROR if len(ends) > 1 else WARNING
    return WARNING if _is_path(a) or _is_path(b) or a.name.startswith(POSITIONAL) else ERROR
