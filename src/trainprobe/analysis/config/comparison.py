"""Compares two configurations rank by rank, and says once what several ranks have in common."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from trainprobe.analysis.config import samples, topics
from trainprobe.analysis.config.hyperparameters import (
    have_a_name_in_common,
    hyperparameter_differences,
    paired_settings,
    passed_over,
)
from trainprobe.analysis.config.launch_scripts import with_script_settings
from trainprobe.analysis.config.redacted import Kept, credential_notes, lost_values, redacted_lines
from trainprobe.analysis.config.scripts import code_lines, script_differences
from trainprobe.analysis.graph.completeness import spans
from trainprobe.schema.config import (
    ERROR,
    INCONCLUSIVE,
    PASS,
    UNCHECKED,
    WARNING,
    ConfigOutcome,
    Configuration,
    Difference,
    Sample,
)

# Causes come before what they cause.
TOPICS = (
    *("seeds", "switches", "hyperparameters", "optimizers", "environment", "packages", "devices"),
    *("model", "scripts", "random calls", "weights", "batches"),
)
_TABLES = ("seeds", "switches", "optimizers", "environment", "packages", "devices", "model")
# Those in which a difference can be an error.
_DECISIVE = (*TOPICS[:6], "weights", "batches")
_UNJUDGED = {
    "hyperparameters": "the default, the file or the variable behind a value is not known",
    "optimizers": "only one side has a setting",
    "model": "the parameter counts differ, so the models may differ",
    "scripts": "the code differs, which may change the training",
    "weights": "only one side has some",
    "batches": "only one side has some",
}


class _Rank:
    def __init__(self, a: Configuration, b: Configuration) -> None:
        self._a, self._b = a, b = with_script_settings(a), with_script_settings(b)
        self.found: list[Difference] = []
        self.checked: set[str] = set()
        self.gaps = [
            f"{side}: {gap}" for side, config in (("A", a), ("B", b)) for gap in config.gaps
        ]
        self.notes: list[str] = []
        for topic in _TABLES:
            left, right = getattr(a, topic), getattr(b, topic)
            if left is not None and right is not None:
                self._add(topic, topics.table_differences(topic, left, right))
        is_alike = a.random_calls_of == b.random_calls_of
        if a.random_calls is not None and b.random_calls is not None and is_alike:
            self._add(
                "random calls", topics.random_call_differences(a.random_calls, b.random_calls)
            )
        if a.world_size and b.world_size and a.world_size != b.world_size:
            sizes = ({"ranks": str(config.world_size)} for config in (a, b))
            self._add("devices", topics.table_differences("devices", *sizes))
            self.gaps.append("with another number of ranks, each holds other weights and batches")
        else:
            # Later weights have been trained, and differ for any reason.
            first = ([s for s in config.weights or () if not s.call] for config in (a, b))
            self._samples("weights", *first)
            self._samples("batches", a.batches or (), b.batches or ())
        self._hyperparameters()
        if a.scripts and b.scripts:
            self._add("scripts", script_differences(a.scripts, b.scripts))
        if a.moment == b.moment:
            self._random_states()
        self.gaps += self._unchecked()

    def _hyperparameters(self) -> None:
        a, b = self._a.hyperparameters or {}, self._b.hyperparameters or {}
        if a and b:
            is_same_start = self._agrees_in("weights") and self._agrees_in("batches")
            found = list(hyperparameter_differences(a, b, is_same_start))
            if found or have_a_name_in_common(a, b):
                self._add("hyperparameters", found)
            self.notes += [*passed_over(a, b), *credential_notes([*a.values(), *b.values()])]

    def _agrees_in(self, topic: str) -> bool:
        found = (each for each in self.found if each.topic == topic)
        return topic in self.checked and all(x.level != ERROR and x.is_judged for x in found)

    def _unchecked(self) -> Iterator[str]:
        """All that either side holds, that may change the training, and that was not judged."""
        a, b = self._a, self._b
        for topic in TOPICS:
            names = [x.name for x in self.found if x.topic == topic and not x.is_judged]
            if names and not (topic == "model" and self._agrees_in("weights")):
                yield f"{topic}: {_UNJUDGED[topic]} ({samples.first_of(names)})"
        for side, own, other in ("A", a, b), ("B", b, a):
            alone = [t for t in _DECISIVE if _holds(own, t) and getattr(other, t) is None]
            if alone and not other.gaps:  # which say why
                yield f"only {side} has its {', '.join(alone)}"
        yield from lost_values(self._kept_values())

    def _kept_values(self) -> Iterator[Kept]:
        a, b = self._a, self._b
        for pair in paired_settings(a.hyperparameters or {}, b.hyperparameters or {}):
            for one, twin in pair, pair[::-1]:
                if one:
                    yield Kept(one.name, one.name, one.value, twin.value if twin else None)
        for own, other in (a, b), (b, a):
            for name, value in (own.optimizers or {}).items():
                yield Kept(name, name, value, (other.optimizers or {}).get(name))
            for name, text in own.scripts.items() if own.scripts and other.scripts else ():
                lines = ((f"{name}:{x.number}", x.counted) for x in code_lines(name, text))
                yield from redacted_lines(lines, (other.scripts or {}).values())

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
            self.found.append(replace(found, is_judged=False))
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


def compare_configs(
    a: Mapping[int, Configuration], b: Mapping[int, Configuration]
) -> ConfigOutcome:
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
    notes = dict.fromkeys(note for result in ranks.values() for note in result.notes)
    return ConfigOutcome(
        status=_status(set(levels.values()), gaps),
        topics=levels,
        differences=tuple(differences),
        gaps=tuple(gaps),
        notes=tuple(notes),
    )


def _status(levels: set[str], gaps: Sequence[str]) -> str:
    """The one place that decides on a pass."""
    if ERROR in levels:
        return ERROR
    if gaps or levels == {UNCHECKED}:
        return INCONCLUSIVE
    return WARNING if WARNING in levels else PASS


def _holds(config: Configuration, topic: str) -> bool:
    held = getattr(config, topic)
    return any(held.values()) if held and topic == "hyperparameters" else bool(held)


def _missing_ranks(a: Mapping[int, Configuration], b: Mapping[int, Configuration]) -> Iterator[str]:
    for side, own, other in ("A", a, b), ("B", b, a):
        if not own:
            yield f"{side} holds no configuration"
        elif other and (alone := own.keys() - other.keys()):
            yield f"only {side} has rank {spans(alone)}"
