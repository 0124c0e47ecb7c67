"""Compares two set-ups rank by rank, and says once what several ranks have in common."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from trainprobe.analysis.completeness import spans
from trainprobe.analysis.setups import samples, topics
from trainprobe.analysis.setups.hyperparameters import hyperparameter_differences, passed_over
from trainprobe.schema.setup import (
    ERROR,
    PASS,
    UNCHECKED,
    WARNING,
    Difference,
    Sample,
    Setup,
    SetupOutcome,
)

# Causes come before what they cause.
TOPICS = (
    *("seeds", "switches", "hyperparameters", "optimizers", "environment", "packages", "devices"),
    *("model", "scripts", "random calls", "weights", "batches"),
)
_TABLES = ("seeds", "switches", "optimizers", "environment", "packages", "devices", "model")


class _Rank:
    def __init__(self, a: Setup, b: Setup) -> None:
        self._a, self._b = a, b
        self.found: list[Difference] = []
        self.checked: set[str] = set()
        self.gaps = [f"{side}: {gap}" for side, setup in (("A", a), ("B", b)) for gap in setup.gaps]
        self.notes: list[str] = []
        for topic in _TABLES:
            left, right = getattr(a, topic), getattr(b, topic)
            if left is not None and right is not None:
                self._add(topic, topics.table_differences(topic, left, right))
        sources = [*(a.hyperparameters or {}).values(), *(b.hyperparameters or {}).values()]
        if a.hyperparameters and b.hyperparameters and any(sources):
            found = hyperparameter_differences(a.hyperparameters, b.hyperparameters)
            self._add("hyperparameters", found)
            self.notes += passed_over(a.hyperparameters, b.hyperparameters)
        if a.scripts and b.scripts:
            self._add("scripts", topics.script_differences(a.scripts, b.scripts))
        is_alike = a.random_calls_of == b.random_calls_of
        if a.random_calls is not None and b.random_calls is not None and is_alike:
            self._add(
                "random calls", topics.random_call_differences(a.random_calls, b.random_calls)
            )
        if a.world_size and b.world_size and a.world_size != b.world_size:
            sizes = ({"ranks": str(setup.world_size)} for setup in (a, b))
            self._add("devices", topics.table_differences("devices", *sizes))
            self.gaps.append("with another number of ranks, each holds other weights and batches")
        else:
            # Later weights have been trained, and differ for any reason.
            first = ([s for s in setup.weights or () if not s.call] for setup in (a, b))
            self._samples("weights", *first)
            self._samples("batches", a.batches or (), b.batches or ())
        if a.moment == b.moment:
            self._random_states()

    def _add(self, topic: str, found: Iterable[Difference]) -> None:
        self.checked.add(topic)
        self.found += found

    def _samples(self, topic: str, a: Sequence[Sample], b: Sequence[Sample]) -> None:
        pairs, alone = samples.pair_samples(a, b)
        verdicts = [(pair[0], samples.judge(*pair)) for pair in pairs]
        if judged := [(sample, *verdict) for sample, verdict in verdicts if verdict]:
            self._add(topic, samples.sample_differences(topic, judged))
        if unknown := [sample.name for sample, verdict in verdicts if not verdict]:
            self.gaps.append(f"{topic}: no values were kept of {samples.listed(unknown, 'tensor')}")
        if alone and judged:
            name, remark = samples.listed(alone, "tensor"), "only one side has them"
            found = Difference(topic=topic, level=WARNING, name=name, a=None, b=None, remark=remark)
            self.found.append(found)
        elif alone:
            self.gaps.append(f"{topic}: the two sides have no name in common")

    def _random_states(self) -> None:
        a, b = self._a.random_states or {}, self._b.random_states or {}
        seeds_a, seeds_b = self._a.seeds or {}, self._b.seeds or {}
        topics_found = {difference.topic for difference in self.found}
        for name in (name for name in a if a[name] != b.get(name, a[name])):
            known = name in seeds_a and name in seeds_b
            if known and seeds_a[name] != seeds_b[name]:
                continue
            # Most scripts neither seed Python's and NumPy's generators nor depend on them.
            if known or ("seeds" not in topics_found and topics_found & {"weights", "batches"}):
                cause = "equal seeds, but other draws" if known else "another seed, or none"
                remark = f"its state differs: {cause}"
                self.found.append(
                    Difference(
                        topic="seeds", level=WARNING, name=name, a=None, b=None, remark=remark
                    )
                )
            else:
                self.notes.append(
                    f"{name}'s generator is in another state, as when it is not seeded; "
                    "that matters only if the training draws from it"
                )


def compare_setups(a: Mapping[int, Setup], b: Mapping[int, Setup]) -> SetupOutcome:
    ranks = {rank: _Rank(a[rank], b[rank]) for rank in sorted(a.keys() & b.keys())}
    where: dict[Difference, list[int]] = {}
    for rank, result in ranks.items():
        for difference in result.found:
            where.setdefault(difference, []).append(rank)
    differences = [replace(difference, ranks=tuple(on)) for difference, on in where.items()]
    differences.sort(key=lambda each: (each.level != ERROR, TOPICS.index(each.topic)))
    gaps = list(_missing_ranks(a, b))
    levels = {}
    for topic in TOPICS:
        missing = [rank for rank, result in ranks.items() if topic not in result.checked]
        worst = next((each.level for each in differences if each.topic == topic), None)
        levels[topic] = worst or (UNCHECKED if missing or not ranks else PASS)
        if 0 < len(missing) < len(ranks):
            gaps.append(f"{topic} of rank {spans(missing)}")
    gaps += dict.fromkeys(gap for result in ranks.values() for gap in result.gaps)
    status = next((s for s in (ERROR, WARNING, PASS) if s in levels.values()), "inconclusive")
    notes = dict.fromkeys(note for result in ranks.values() for note in result.notes)
    return SetupOutcome(
        status=status,
        topics=levels,
        differences=tuple(differences),
        gaps=tuple(gaps),
        notes=tuple(notes),
    )


def _missing_ranks(a: Mapping[int, Setup], b: Mapping[int, Setup]) -> Iterator[str]:
    for side, own, other in ("A", a, b), ("B", b, a):
        if not own:
            yield f"{side} holds no set-up"
        elif other and (alone := own.keys() - other.keys()):
            yield f"only {side} has rank {spans(alone)}"
