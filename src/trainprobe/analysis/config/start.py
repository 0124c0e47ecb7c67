"""Takes a recorded run's first weights, batches and random calls from its first steps."""

from collections import Counter

from trainprobe.operators.draws import is_draw
from trainprobe.schema.config import FIRST_CALLS, Configuration, Draws, Sample
from trainprobe.schema.records import NONE, Kind, Phase
from trainprobe.schema.run import Process, Step

_WINDOWS = ("scope", "tokens")  # with these, the first call on record is not the first one made
_FILTERS = (*_WINDOWS, "modules", "operators", "phases")


def add_start(config: Configuration, process: Process) -> None:
    """A run that begins later has trained already, so its weights are not configuration."""
    options, numbers = process.header.options, process.step_numbers
    batches: list[Sample] = []
    calls, model = 0, None
    for number in range(FIRST_CALLS):
        if number not in numbers or calls >= FIRST_CALLS:
            break
        step = process.step(number)
        roots = [i for i in range(len(step.calls)) if _enters_a_model(step, i)]
        if not number:
            config.weights = _weights(step) or None
            sees_all = not any(name in options for name in _FILTERS) and step.end is not None
            if sees_all and options.get("depth", "operators") != "modules" and roots:
                config.random_calls = _random_calls(step, roots[0])
                config.random_calls_of = "the operators of step 0"
        if any(name in options for name in _WINDOWS):
            break
        for index in roots:
            model = step.calls[index].module if model is None else model
            # What a second model reads is often computed by the first.
            if step.calls[index].module == model and calls < FIRST_CALLS:
                named = zip(step.signature(index).inputs, step.calls[index].inputs, strict=False)
                batches += [_sample(step, calls, name, value) for name, value in named]
                calls += 1
    config.batches = batches or None


def _enters_a_model(step: Step, index: int) -> bool:
    return step.signature(index).kind == Kind.ENTER and step.is_root_call(index)


def _weights(step: Step) -> list[Sample]:
    samples = []
    for index, call in enumerate(step.calls):
        signature = step.signature(index)
        if (signature.kind, call.phase) == (Kind.PARAMETER, Phase.PARAMETER) and call.inputs:
            name = ".".join(filter(None, (step.module_path(index), signature.name)))
            model = 0 if call.module == NONE else step.tables.modules[call.module].model
            samples.append(_sample(step, 0, f"{model}:{name}" if model else name, call.inputs[0]))
    return samples


def _random_calls(step: Step, first: int) -> dict[str, list[Draws]]:
    signatures = map(step.signature, range(first, len(step.calls)))
    counts = Counter(s.name for s in signatures if is_draw(s))
    return {name: [Draws(count)] for name, count in counts.items()}


def _sample(step: Step, call: int, name: str, value: int) -> Sample:
    spec = step.spec(value)
    return Sample(call, name, step.values[value].fingerprint, spec.shape, spec.dtype)
