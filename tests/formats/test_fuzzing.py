"""A short campaign of benchmarks/fuzz_readers.py, which states the properties."""

import fuzz_readers
import pytest
from readers import dumps
from readers.running import run
from readers.streams import disagreements


@pytest.mark.parametrize("kind", fuzz_readers.FUZZED)
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 20), marks=pytest.mark.heavy)])
def test_damage_breaks_no_promise(kind, seeds, tmp_path):
    assert not list(fuzz_readers.campaign(kind, tmp_path, seeds))


def test_streams_agree_with_json_loads(tmp_path):
    assert not list(disagreements(tmp_path, range(100)))


def test_entries_after_a_stray_brace_rule_out_a_pass(tmp_path):
    dumps.dump(tmp_path, 2, faulty=True)
    path, last = tmp_path / "step0/rank0/dump.json", ',\n  "Functional.linear.0.backward"'
    path.write_text(path.read_text().replace(last, "}" + last))
    assert run(["nan", str(tmp_path)])[0] == 3
