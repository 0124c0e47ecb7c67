"""A step that is held in columns alone must read, and compare, like one held in records."""

import numpy as np
import pytest
from verdicts.pairs import PAIRS, unpack, verdict

from trainprobe.numerics import fingerprint_tables as tables
from trainprobe.numerics.distance import relative_distance
from trainprobe.numerics.fingerprint import decode, is_plain, norm_and_range
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.numerics.statistics import from_statistics
from trainprobe.schema.columns import Lazy, columns_of
from trainprobe.schema.records import Value
from trainprobe.store import reader


@pytest.mark.parametrize("archive", sorted(PAIRS.glob("*.zip"))[::4], ids=lambda each: each.stem)
def test_columns_alone_give_the_same_records_and_verdict(archive, tmp_path, monkeypatch):
    pair = unpack(archive, tmp_path)
    files = sorted(pair.glob("*/*.trainprobe"))

    def steps():
        processes = map(reader.StoredProcess, files)
        return [each.step(number) for each in processes for number in each.step_numbers]

    as_records, expected = steps(), verdict(pair)
    monkeypatch.setattr(reader, "_LARGE_STEP", 0)
    for step, lazy in zip(as_records, steps(), strict=True):
        assert isinstance(lazy.calls, Lazy)
        assert (list(lazy.calls), lazy.values[:]) == (step.calls, step.values)
    assert verdict(pair) == expected


@pytest.mark.parametrize("seed", range(5))
def test_tables_of_fingerprints_agree_with_single_ones(seed):
    chance, stored = np.random.default_rng(seed), []
    for size in chance.integers(1, 200, 100):
        x = chance.standard_normal(size) * 10.0 ** chance.integers(-20, 5)
        y = x * (1 + chance.standard_normal(size) * 10.0 ** chance.integers(-9, 1))
        x[0] = chance.choice([x[0]] * 7 + [np.nan, -np.inf, -1e9])
        if chance.random() < 0.2:
            stored += [
                from_statistics(z.min(), z.max(), z.mean(), np.linalg.norm(z)) for z in (x, y)
            ]
        else:
            stored += [fingerprint_array(x), fingerprint_array(y)]
    columns = columns_of([], [Value(0, each) for each in stored])
    plain = tables.are_plain(columns)
    assert plain.tolist() == list(map(is_plain, stored)) and not plain.all()
    lefts = np.flatnonzero(plain[::2] & plain[1::2]) * 2
    errors, _ = tables.relative_distances(*(tables.table_of(columns, lefts + n) for n in (0, 1)))
    for left, error in zip(lefts, errors, strict=True):
        x, y = decode(stored[left]), decode(stored[left + 1])
        assert error == pytest.approx(relative_distance(x, y), rel=1e-9) or x.hash == y.hash
    for each in stored:
        found = decode(each)
        known = found.body_norm, found.minimum, found.maximum
        assert norm_and_range(each) == (known if found.minimum == found.minimum else (0, 0, 0))
