"""Leaves out what a trainer saves beside the model.

A model may call a module `scheduler` or a parameter `momentum`, so a name alone is never enough.
"""

import re

from trainprobe.formats.checkpoints.stored import Checkpoint
from trainprobe.schema.dtypes import is_discrete

# The first part of a name.
_OPTIMIZER = re.compile(r"optim(izer)?s?(_state(s|_dict)?)?")
_SCHEDULER = re.compile(r"(lr_|opt_param_)?schedulers?(_state_dict)?")
_RANDOM = re.compile(
    r"\w*rng(_states?|_tracker_states)?|random_states?|(np|numpy|python|torch|cuda)_(random_)?state"
)
_TRAINER = re.compile(r"loops|callbacks|rerun_state_machine(_state)?")
_MOMENT = re.compile(r"moment[s12]|adam_[mv]")  # MindSpore puts a weight's name after it

_OF_OPTIMIZER = re.compile(r"\.(state|param_groups|param_state|distributed)\.|exp_avg|fp32_")
_OF_SCHEDULER = re.compile(r"\.(base_lrs|_last_lr|last_epoch|_step_count|lr_lambdas)(\.|$)")
_STEP = re.compile(r"(cur_|global_)?(epoch|step)(_num)?|(current|last_overflow)_iterator_step")
_FIGURE = re.compile(
    r"lr|learning_rate|loss(_scale)?|scale_sense|momentum|beta[12]_power"
    r"|(best|last|train|val|valid|eval|test)_\w*(loss|acc\d?|accuracy|metric|score)|best_\w+"
)
_CONTAINER = re.compile(r"^((module|model|state_dict|model_state_dict)\.)+")


def leave_out_training_state(checkpoint: Checkpoint) -> None:
    state = _State(checkpoint)
    labels = {name: state.label(name) for name in (*checkpoint.weights, *checkpoint.unreadable)}
    for name, label in labels.items():
        if label:
            checkpoint.weights.pop(name, None)
            checkpoint.unreadable.pop(name, None)
    checkpoint.left_out = list(
        dict.fromkeys(filter(None, [*checkpoint.left_out, *labels.values()]))
    )


class _State:
    def __init__(self, checkpoint: Checkpoint) -> None:
        weights = self._weights = checkpoint.weights
        names = [*weights, *checkpoint.others]
        self._optimizers = tuple(
            {
                name.partition("param_groups")[0] + part
                for name in checkpoint.others
                if "param_groups" in name
                for part in ("state.", "param_groups.")
            }
        )
        self._schedulers = {name.partition(".")[0] for name in names if _OF_SCHEDULER.search(name)}
        doubtful = {name for name in weights if _is_named_like_state(name.partition(".")[0])}
        self._known = {_CONTAINER.sub("", name) for name in weights if name not in doubtful}
        modules = {name.partition(".")[0] for name in doubtful if self._is_of_a_module(name)}
        self._sections = checkpoint.sections - modules
        # A bare state dictionary holds nothing but the model's own tensors.
        has_counter = checkpoint.format == "MindSpore" and any(
            _STEP.fullmatch(name) or name == "learning_rate" for name in weights
        )
        self._is_of_trainer = has_counter or any(
            name.partition(".")[0] in checkpoint.sections for name in weights
        )

    def label(self, name: str) -> str | None:
        """What the report calls the state that it belongs to. None for a weight."""
        first, weight = name.partition(".")[0], self._weights.get(name)
        is_float = weight is not None and not is_discrete(weight.dtype)
        if name.endswith("._extra_state"):  # Transformer Engine pickles its scaling into bytes
            return None if is_float else "_extra_state"
        if name.startswith(self._optimizers):
            return next(prefix for prefix in self._optimizers if name.startswith(prefix))[:-1]
        is_section, is_scalar = first in self._sections, weight is None or weight.size == 1
        is_state = (
            (_OPTIMIZER.fullmatch(first) and (is_section or _OF_OPTIMIZER.search(name)))
            or (_SCHEDULER.fullmatch(first) and first in self._schedulers)
            or (_RANDOM.fullmatch(first) and not is_float)
            or (_TRAINER.fullmatch(first) and is_section)
            or (_MOMENT.fullmatch(first) and self._repeats_a_weight(name))
            or (_STEP.fullmatch(name) and is_scalar and (self._is_of_trainer or not is_float))
            or (_FIGURE.fullmatch(name) and is_scalar and self._is_of_trainer)
        )
        return first if is_state else None

    def _repeats_a_weight(self, name: str) -> bool:
        parts = name.split(".")
        return any(".".join(parts[at:]) in self._known for at in range(1, len(parts)))

    def _is_of_a_module(self, name: str) -> bool:
        ends_like_one = name.endswith((".weight", ".bias")) and "state" not in name
        return ends_like_one and not self._repeats_a_weight(name)


def _is_named_like_state(first: str) -> bool:
    return any(each.fullmatch(first) for each in (_OPTIMIZER, _TRAINER, _MOMENT))
