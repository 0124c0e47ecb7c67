"""What an analysis concludes."""

from enum import Enum

from msgspec import Struct


class Cause(str, Enum):
    INPUT = "input data"
    WEIGHTS = "weights"
    SETTING = "setting"
    CODE = "other code"
    PRECISION = "lower precision"
    LAYOUT = "layout"
    FACTOR = "constant factor"
    RANDOM = "random state"
    ALIASING = "aliasing"
    REQUIRES_GRAD = "requires_grad"
    ACCUMULATION = "accumulation"
    OPERATOR = "operator"
    UNRECORDED = "unrecorded code"
    COLLECTIVE = "communication"
    REPLICA = "replicas differ"
    RAISED = "exception"
    NAN = "nan"
    OVERFLOW = "overflow"
    STALE = "stale value"
    REPEATED = "repeated update"
    BROADCAST = "broadcast"
    LOST_STATE = "lost state"
    MISSING_COLLECTIVE = "missing collective"
    EQUAL_SEEDS = "equal seeds"
    UPDATE_RULE = "update rule"
    LOST_UPDATES = "lost updates"
    SATURATION = "saturation"
    LOSS_SCALING = "loss scaling"
    CLIPPING = "clipping"
    BATCHING = "batching"


class Culprit(Struct, frozen=True, kw_only=True):
    """The call at which a run went wrong.

    Attributes:
        module: Its path in `named_modules()`, or "" for the root and outside any module.
        phase: "input", "parameter", "forward", "backward" or "optimizer".
        op: The operator.
        file: Your code or a library's, but not the framework's own. For backward, the forward call
            that caused it, or a backward that you wrote.
        line: The line in that file.
        step: The step, from 0.
        rank: The rank, from 0.
        reason: What happened.
        kind: The kind of cause, as in docs/compare.md, or the rule of docs/diagnose.md.
        source: The text of the line.
        stack: Each frame as "file:line in function", the innermost first.
        model: Which one, when several were recorded.
        call: Its number within the step, for `trainprobe show --call`, or -1.
        error_in: The relative L2 error that came in.
        error_out: The one that went out.
        bound: The one that rounding explains.
        precision: The lowest-precision dtype that `bound` allows for.
        details: Further lines of evidence.
        advice: What to do next.
        save_with: The options of `trainprobe run` that save the tensors around it.
        repeats: How many further modules have the same cause on the same line.
    """

    module: str
    phase: str
    op: str
    file: str | None
    line: int | None
    step: int
    rank: int
    reason: str
    kind: str
    source: str = ""
    stack: tuple[str, ...] = ()
    model: int = 0
    call: int = -1
    error_in: float | None = None
    error_out: float | None = None
    bound: float | None = None
    precision: str = ""
    details: tuple[str, ...] = ()
    advice: str = ""
    save_with: str = ""
    repeats: int = 0


class Coverage(Struct, kw_only=True):
    """Calls are counted in the suspect. Views and copies are not counted."""

    steps: int = 0
    calls: int = 0
    compared: int = 0
    covered: int = 0  # no counterpart, but the values after them were compared
    unjudged: int = 0  # compared, but their inputs were too far apart to blame or clear them
    boundaries: int = 0  # modules' inputs, outputs and gradients, compared where batches differ
    agree_before: int = 0
    follow: int = 0
    replicas: int = 0  # weights and gradients that were compared with other ranks'

    def add(self, other: "Coverage") -> None:
        """That of another rank, whose steps are the same ones."""
        self.steps = max(self.steps, other.steps)
        self.calls += other.calls
        self.compared += other.compared
        self.covered += other.covered
        self.unjudged += other.unjudged
        self.boundaries += other.boundaries


class Outcome(Struct, frozen=True, kw_only=True):
    status: str
    question: str = "compare"
    culprit: Culprit | None = None
    further: tuple[Culprit, ...] = ()  # independent of the first
    gaps: tuple[str, ...] = ()  # what could not be checked; each one rules out a pass
    notes: tuple[str, ...] = ()
    coverage: Coverage
    largest_error: float | None = None  # among the models' outputs
    applied: tuple[str, ...] = ()  # the rules of `diagnose`
    unapplied: dict[str, str] = {}  # the others, each with the reason
