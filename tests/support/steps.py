"""Builds small steps by hand, so that a stage can be tested without a framework."""

import numpy as np

from trainprobe.analysis.compare.rank import RankComparison
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.records import (
    GRAD_ENABLED,
    NONE,
    Call,
    Header,
    Kind,
    Module,
    Origin,
    Phase,
    Signature,
    Spec,
    StepEnd,
    Tables,
    Value,
)
from trainprobe.schema.run import Step, nothing_saved

HEADER = Header(0, 1, "torch", {}, {}, 0.0)


class StepBuilder:
    """One model with one module. Each method adds a call, and returns its result's number."""

    def __init__(self, number=0):
        tables = Tables(modules=[Module(0, "", "", NONE, "Model", {})])
        self.step = Step(number, 0, tables, nothing_saved, end=StepEnd())
        self.arrays, self.scope = [], NONE

    def value(self, array, origin=Origin.EXTERNAL):
        array, specs = np.asarray(array), self.step.tables.specs
        specs.append(Spec(array.dtype.name, array.shape, (0,) * array.ndim, "cpu"))
        self.step.values.append(Value(len(specs) - 1, fingerprint_array(array), origin=origin))
        self.arrays.append(array)
        return len(self.arrays) - 1

    def call(self, signature, phase, inputs, outputs=(), module=0, forward=NONE):
        self.step.tables.signatures.append(signature)
        index = len(self.step.tables.signatures) - 1
        call = Call(index, phase, module, self.scope, NONE, tuple(inputs), outputs, forward)
        self.step.calls.append(call)

    def weight(self, name, array, trained=True):
        value = self.value(array)
        signature = Signature(Kind.PARAMETER, name, inputs=("value",), requires_grad=(0,) * trained)
        self.call(signature, Phase.PARAMETER, [value])
        return value

    def enter(self, array):
        value = self.value(array)
        self.call(Signature(Kind.ENTER, "Model", inputs=("x",)), Phase.INPUT, [value])
        self.scope = len(self.step.calls) - 1
        return value

    def op(self, name, function, *inputs, phase=Phase.FORWARD, traits=GRAD_ENABLED, **arguments):
        names = ("self", "other")[: len(inputs)]
        result = self.value(function(*(self.arrays[each] for each in inputs)), Origin.COMPUTED)
        signature = Signature(Kind.OPERATOR, name, "", arguments, names, ("out",), traits)
        self.call(signature, phase, inputs, (result,), NONE if self.scope == NONE else 0)
        return result

    def leave(self, value):
        self.call(Signature(Kind.EXIT, "Model", inputs=("result",)), Phase.FORWARD, [value])
        self.scope = NONE
        return self

    def gradient(self, name, array):
        signature = Signature(Kind.GRADIENT, name, inputs=("value",))
        self.call(signature, Phase.BACKWARD, [self.value(array)])
        return self


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def report_of(reference, suspect, every_bound=True):
    comparison = RankComparison((HEADER, HEADER), every_bound=every_bound)
    return comparison.add(reference.step, suspect.step)
