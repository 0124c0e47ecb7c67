"""The fields of an entry in the operator table."""

from collections.abc import Callable
from enum import Flag, auto

from msgspec import Struct

from trainprobe.numerics.operands import Computation

Rule = Callable[[Computation], tuple[float, float]]

# The standards of an operator check. docs/check.md gives their limits and reasons.
EXACT, ULP, THRESHOLD = "exact", "ULP", "threshold"
WIDE_SUM, GENERAL = "wide sum", "general"
NARROW_SUM = "narrow sum"  # stock kernels add in the result's own dtype, often atomically

# Why no operator check can apply.
BY_BITS = "its result depends on the dtype's bits or range"
BY_LAYOUT = "its result depends on the memory layout"
NOT_UNIQUE = "its result is not unique"


class Role(Flag):
    """What recorders and analyses ask of an operator."""

    NONE = 0

    # For comparisons
    COPY = auto()  # hands on its input's values, so it is never paired and never counted
    ALLOCATES = auto()  # `empty` and its relatives
    MATRIX_PRODUCT = auto()
    CONVOLUTION = auto()
    ATTENTION = auto()
    ACTIVATION = auto()
    PERIODIC = auto()
    COMMUTATIVE = auto()
    DATA_SHAPED = auto()  # the shape of its result may depend on its inputs' values
    STEEP = auto()  # its slope depends on single elements, of which a dump may know nothing
    SUM = auto()  # its terms may cancel
    LINEAR_AT_ANY_ERROR = auto()  # its rule also holds past `LINEAR_LIMIT`
    EXTREMUM = auto()  # its gradient goes to the elements that equal its result
    RANKS = auto()  # it returns values and their indices, and equal values in any order

    # For explaining a NaN or Inf
    SOFTMAX = auto()
    DIVIDES = auto()  # by its last input
    LOGARITHM = auto()
    POWER = auto()  # a negative input may give NaN

    # For diagnosing one run
    EMBEDS = auto()  # it may look up token ids in a table
    PICKS_LABEL = auto()  # it may take from each row of scores the entry of its label
    TAKES_LOGITS = auto()  # it applies a softmax or a sigmoid to its first input
    GIVES_PROBABILITIES = auto()
    TAKES_LOG_PROBABILITIES = auto()
    LOSS = auto()  # it holds a prediction against a target
    NO_GRADIENT = auto()  # its derivative is zero
    RECURRENT = auto()

    # For recording and reading: what PyTorch's schema, or a dump, does not say
    UNINITIALISED = auto()  # its result holds garbage
    MAKES_BUFFER = auto()  # kernels that bypass the dispatcher may write into its result
    PARTLY_WRITTEN = auto()  # some of its result may be uninitialised
    OVERWRITES = auto()  # in place, it does not read its first argument
    UNDECLARED_VIEW = auto()
    VIEW_IN_DUMPS = auto()  # msprobe dumps this function, which only hands on its input

    # For operator checks
    NO_ARITHMETIC = auto()  # it has nothing to get wrong
    LAST_WRITE_WINS = auto()  # it may write one element twice, in any order
    CHOOSES = auto()  # it returns indices, and ties may fall either way
    COMPARES = auto()  # it casts a scalar argument to its tensor's dtype


SQUASHES = Role.TAKES_LOGITS | Role.GIVES_PROBABILITIES


class Op(Struct, frozen=True):
    """One operator. In `families`, `name` may list several of which the same is known.

    `mindspore` lists kernels as `Kernel Other: arguments > results`, separated by `;`. Arguments
    are in the kernel's order, under PyTorch's names. `name=word` is implied by the kernel, `name!`
    is updated, `name~` overwritten and `name?` not read. A result `_` may be uninitialised.

    `backward_of` lists the MindSpore kernels whose backward this is, where a dispatch mode misses
    it, as `Kernel: gradient tensors`. The tensors are the forward call's: `name` or `name=theirs`.
    """

    name: str  # as `short_name` gives it
    rule: Rule | None = None  # for comparing two runs; without one, a generic rule applies
    check: str = ""  # the standard of an operator check; without one, its tags decide
    roles: Role = Role.NONE
    exemption: str = ""  # from operator checks
    unique: tuple[str, ...] = ()  # the only results to check, if others have a free sign or order
    asks_for_others: str = ""  # an argument without which those others are empty
    opaque: tuple[int, ...] = ()  # results that are scratch space, partly uninitialised
    changed_gradient: str = ""  # under any dispatch mode, this argument's gradient rounds otherwise
    renamed: str = ""  # a vendor's arguments as its rule knows them, as `gamma=weight`
    dumped: str = ""  # its other names in msprobe's dumps, such as Ascend's functions
    mindspore: str = ""
    backward_of: str = ""
    traits: int = 0  # of its MindSpore kernels, which have no tags. Its family sets them.
