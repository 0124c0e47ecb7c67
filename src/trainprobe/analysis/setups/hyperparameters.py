"""Pairs hyperparameters, whatever each trainer calls them, and weighs their differences."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

from trainprobe.schema.setting_names import VARIABLES, is_bookkeeping, words_of
from trainprobe.schema.setup import (
    ERROR,
    KEPT_FILE,
    OWN_FOLDER,
    POSITIONAL,
    WARNING,
    Difference,
    Settings,
)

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
    a: dict[str, Settings], b: dict[str, Settings]
) -> Iterator[Difference]:
    left, right = _merged(a), _merged(b)
    pairs: list[tuple[Setting | None, Setting | None]] = []
    for key in words_of, _meaning, _last_name:
        pairs += _take_pairs(left, right, key)
    pairs += [(setting, None) for setting in left] + [(None, setting) for setting in right]
    for one, other in pairs:
        known = one or other
        if known and (level := _level(one, other)):
            yield Difference(
                topic="hyperparameters",
                level=level,
                name=known.name,
                a=one.value if one else None,
                b=other.value if other else None,
                name_in_b=other.name if other and other.name != known.name else "",
                source=known.source,
            )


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


def _level(a: Setting | None, b: Setting | None) -> str:
    if a is None or b is None:
        return WARNING  # the other side's default may be the same
    values = canonical(a.value), canonical(b.value)
    if values[0] == values[1] or set(values) in ({("true",), (1,)}, {("false",), (0,)}):
        return ""
    if a.name in VARIABLES:
        return ERROR if VARIABLES[a.name] else WARNING
    if all(isinstance(word, Decimal) for value in values for word in value):
        return ERROR
    # Another machine keeps the same data elsewhere, and a script's variable may be unknown.
    is_place = _NAMES_A_PATH.search(words_of(a.name)) or a.name.startswith(POSITIONAL)
    unsure = any(_PATH.search(x.value) or "$" in x.value or x.value == "auto" for x in (a, b))
    return WARNING if is_place or unsure else ERROR
