"""The configuration of one process, and how two of them differ. See docs/configuration.md."""

import re
from pathlib import PurePosixPath

from msgspec import Struct

VERSION = 1
FIRST_CALLS = 3  # of the model, whose batches belong to the configuration
PASS, WARNING, ERROR, UNCHECKED = "pass", "warning", "error", "unchecked"
INCONCLUSIVE = "inconclusive"
# Stand-ins for values that are not kept.
REDACTED, OWN_FOLDER, KEPT_FILE = "<redacted>", "<the run's folder>", "<a file that is kept>"
CREDENTIAL = "<credential>"  # known by its shape or its neighbour; REDACTED is known by its name
POSITIONAL = "argument "  # and its number: the name of an argument without a flag

# Configurations that are kept and compared only as lines of text.
TEXT_SUFFIXES = (".py", ".ini", ".cfg", ".conf", ".gin", ".jsonnet")

Settings = dict[str, str]


def file_name_of(source: str) -> str:
    """Removes the ` (2)` that tells two files of one name apart."""
    return re.sub(r" \(\d+\)$", "", source)


def is_shell_script(name: str) -> bool:
    """For a key of `Configuration.scripts`."""
    return PurePosixPath(file_name_of(name)).suffix.lower() not in TEXT_SUFFIXES


class Sample(Struct, frozen=True, omit_defaults=True):
    """One weight, or one tensor of a batch."""

    call: int  # how many calls of the model came before
    name: str
    fingerprint: bytes
    shape: tuple[int, ...] | None = None  # msprobe keeps neither this nor the dtype
    dtype: str = ""


class Draws(Struct, frozen=True):
    """The calls of one random function from one place."""

    count: int
    stack: tuple[str, ...] = ()


class Configuration(Struct, kw_only=True, omit_defaults=True):
    """A part that is None was not kept, which is not the same as being empty."""

    version: int
    world_size: int = 0
    moment: str = ""  # the states of generators can be compared only at the same one
    packages: Settings | None = None
    devices: Settings | None = None
    environment: Settings | None = None
    switches: Settings | None = None
    seeds: Settings | None = None
    random_states: Settings | None = None
    random_calls: dict[str, list[Draws]] | None = None
    random_calls_of: str = ""  # what they were counted among
    hyperparameters: dict[str, Settings] | None = None  # by source; an earlier one overrides
    scripts: dict[str, str] | None = None  # a shell script's own source above is stored empty
    model: Settings | None = None
    optimizers: Settings | None = None
    weights: list[Sample] | None = None
    batches: list[Sample] | None = None
    gaps: list[str] = []  # what should have been kept, and could not be


class Difference(Struct, frozen=True, kw_only=True):
    topic: str
    level: str
    name: str
    a: str | None  # None: that side does not have it
    b: str | None
    name_in_b: str = ""  # where an alias was paired
    source: str = ""
    remark: str = ""
    ranks: tuple[int, ...] = ()
    is_judged: bool = True  # False: whether it changes the training could not be checked


class ConfigOutcome(Struct, frozen=True, kw_only=True):
    status: str  # pass, warning, error or inconclusive
    topics: dict[str, str]  # each one's level, or "unchecked"
    differences: tuple[Difference, ...] = ()
    gaps: tuple[str, ...] = ()  # what could not be checked; each one rules out a pass
    notes: tuple[str, ...] = ()
