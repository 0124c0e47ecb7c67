"""Finds the hyperparameters that stored shell scripts give to a training."""

import re
from functools import lru_cache
from itertools import pairwise

from msgspec.structs import replace

from trainprobe.formats.arguments import is_setting, parse_arguments
from trainprobe.formats.shell import Script, split_words
from trainprobe.schema.config import (
    CREDENTIAL,
    REDACTED,
    Configuration,
    Settings,
    file_name_of,
    is_shell_script,
)
from trainprobe.schema.setting_names import VARIABLES
from trainprobe.store.redaction import redact_config
from trainprobe.store.redaction.credentials import is_credential

_LONGEST_NAME = 1000  # of a program: matching takes quadratic time
_PROGRAM = re.compile(
    r"(.*/)?(python[\d.]*|torchrun|msrun|deepspeed|accelerate|mpirun|srun|swift|llamafactory-cli"
    r"|horovodrun|mpiexec|[^=]+\.py)"
)
# Common words, and unknown variables, start a training only as a command's first word.
_COMMAND = re.compile(r"(.*/)?(\S*[-_]train|tune|axolotl|litgpt|yolo|bash|sh|\S+\.sh)|\$\S+")
# A shell would take the brackets of what was redacted for redirections.
_STAND_IN = re.compile(r"<(redacted|credential|hidden:[0-9a-f]*)>")
_MASKED, _UNMASKED = "\ue000\\1\ue001", str.maketrans("\ue000\ue001", "<>")
_REDACTED_VARIABLE = re.compile(rf"(?<![\w.-])(\w{{1,100}})(?:=|:[-=]){REDACTED}")
# `wandb login KEY` is redacted to the end of the command, and so is a host or queue of that name.
_SWALLOWED = re.compile(rf"(?:\bssh|\s-[\w-]{{1,100}})[ =]login {REDACTED}")


def with_script_settings(config: Configuration) -> Configuration:
    """Returns the configuration with each shell script's hyperparameters under the script's source.

    Those that release 0.1.0 stored are replaced, so that both sides are parsed in one way. They
    stay only where its redaction has broken the script's syntax.
    """
    scripts = {name: text for name, text in (config.scripts or {}).items() if is_shell_script(name)}
    if not scripts:
        return config
    sources, gaps = dict(config.hyperparameters or {}), list(config.gaps)
    unfilled = list(sources)
    for name, text in scripts.items():
        source = next((x for x in unfilled if file_name_of(x) == file_name_of(name)), name)
        unfilled = [each for each in unfilled if each != source]
        if not (sources.get(source) and REDACTED in text and _parsed(text, name).has_errors):
            sources[source] = script_settings(text, name)
        if _SWALLOWED.search(text):
            gaps.append(f"what follows `login` in {name} was taken for a credential, and not kept")
    return redact_config(replace(config, hyperparameters=sources, gaps=gaps))


def script_settings(text: str, name: str) -> Settings:
    """Returns the arguments of the commands that start a training, and the listed variables."""
    script, settings = _parsed(text, name), Settings()
    for words in script.commands:
        for key, value in parse_arguments(_training_arguments(words)).items():
            # Another command of the script has it too.
            settings[key if settings.get(key, value) == value else f"{key} (again)"] = value
    settings |= {key: value for key, value in script.variables.items() if key in VARIABLES}
    return {key.translate(_UNMASKED): value.translate(_UNMASKED) for key, value in settings.items()}


@lru_cache(16)  # each rank has the same script
def _parsed(text: str, name: str) -> Script:
    def known(match: re.Match[str]) -> str:
        """A variable's value must still count as a credential under a flag of any name."""
        return match[0].replace(REDACTED, CREDENTIAL) if is_credential(match[1]) else match[0]

    return Script(_STAND_IN.sub(_MASKED, _REDACTED_VARIABLE.sub(known, text)), name)


def _training_arguments(words: list[str]) -> list[str]:
    """Empty unless the command starts a training."""
    if not words or words[0] in ("echo", "cp", "cat", "which", "pip"):
        return []
    for at, (shell, flag) in enumerate(pairwise(words[:-1])):
        if shell.rpartition("/")[2] in ("bash", "sh") and flag in ("-c", "-lc"):
            words = [*words[:at], *split_words(words[at + 2])]
            break
    names = [word[-_LONGEST_NAME:] for word in words]
    start = next((i for i, name in enumerate(names) if _PROGRAM.fullmatch(name)), None)
    if start is None:
        has_settings = any(map(is_setting, words))
        start = 1 if has_settings and _COMMAND.fullmatch(names[0]) else len(words)
    return [word for word in words[start:] if not _is_program(word)]


def _is_program(word: str) -> bool:
    is_launcher = bool(_PROGRAM.fullmatch(word[-_LONGEST_NAME:])) and not word.endswith(".py")
    return is_launcher or word in ("launch", "-u")  # accelerate launch, python -u
