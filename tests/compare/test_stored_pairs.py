"""The comparison on stored pairs of runs. `python -m verdicts` keeps them."""

import json
from dataclasses import replace

import pytest
from verdicts.pairs import EXPECTED, PAIRS, opened, summary, unpack, verdict
from verdicts.switches import switched_off, switches

from trainprobe.analysis.compare import step
from trainprobe.analysis.compare.rows import COMPARISON_COLUMNS, ComparisonTables
from trainprobe.api.verdicts import compare_runs
from trainprobe.viewer.comparison import compared
from trainprobe.viewer.marks import STATES

VERDICTS, NEEDS = json.loads(EXPECTED.read_text()).values()
NAMES = sorted(archive.stem for archive in PAIRS.glob("*.zip"))
COLUMN = {name: index for index, name in enumerate(COMPARISON_COLUMNS)}
GROUPS = list(STATES.values())


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    return lambda name: (
        folder / name if (folder / name).exists() else unpack(PAIRS / f"{name}.zip", folder)
    )


@pytest.mark.parametrize("name", NAMES)
def test_verdict_table_and_page_have_the_same_causes_in_every_step(pair, name):
    runs, options = opened(pair(name))
    in_table = {}

    def add_row(row):
        calls = in_table.setdefault((row[COLUMN["rank"]], row[COLUMN["step"]]), set())
        calls.update([row[COLUMN["call"]]] * (row[COLUMN["result"]] == "cause"))

    tables = ComparisonTables([add_row])
    found, page = compared(*runs, replace(options, receive=tables.add_step))
    tables.add_culprits((found.culprit, *found.further))
    assert summary(found) == VERDICTS[name]
    for at, calls in in_table.items():
        states = page.open(*at).marks[0].state
        assert {call for call, state in enumerate(states) if GROUPS[state] == "cause"} == calls
    named = {(c["rank"], c["step"], c["call"]) for c in page.index["culprits"] if c["call"] >= 0}
    assert all(call in in_table[rank, number] for rank, number, call in named)
    assert found.culprit or not any(in_table.values())
    if named:
        assert not any(calls for at, calls in in_table.items() if at[1] < found.culprit.step)


@pytest.mark.parametrize("name", NAMES)
def test_the_short_way_gives_the_verdict_of_the_long_one(pair, name, monkeypatch):
    short_way, agreed = step._same_calls_that_agree, []
    monkeypatch.setattr(
        step,
        "_same_calls_that_agree",
        lambda *given: agreed.append(short_way(*given)) or agreed[-1],
    )
    runs, options = opened(pair(name))
    short = compare_runs(*runs, options).outcome
    assert summary(short) == VERDICTS[name]
    if any(agreed):
        monkeypatch.setattr(step, "_same_calls_that_agree", lambda *_: None)
        long = compare_runs(*runs, options).outcome
        assert (long.gaps, long.notes, long.coverage) == (short.gaps, short.notes, short.coverage)
        assert long.largest_error == pytest.approx(short.largest_error)


@pytest.mark.parametrize("switch", switches())
def test_some_verdict_needs(pair, switch):
    assert switch in NEEDS, "see 'A detector or an excuse' in docs/extending.md"
    name, factor = NEEDS[switch]
    with switched_off(switch, factor):
        assert verdict(pair(name)) != VERDICTS[name]
