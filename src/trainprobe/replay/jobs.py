"""What the command and its worker processes say to each other."""

from msgspec import Struct

from trainprobe.schema.records import Check

PERTURBATIONS = ("precision", "noise", "bit", "swap", "repeat", "cpu")


class Settings(Struct, frozen=True):
    run: str
    device: str = ""  # empty: the one that was recorded
    perturb: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    folder: str = ""  # where the inputs of failures are kept
    script: str = ""  # write a reproducer there, instead of only checking
    shrink: bool = True


class Job(Struct, frozen=True, order=True):
    step: int
    call: int
    rank: int


class Reply(Struct, frozen=True, omit_defaults=True):
    job: Job
    check: Check
    inputs: str = ""  # saved or generated; for stored evidence, real
    device: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()  # of a reproducer's inputs
