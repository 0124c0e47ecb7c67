"""The sketch of a row, the choice of tokens, and stored rows that cannot be."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from support.decoder import recorded, whole
from trainprobe.capture.token_batches import KEPT_TOKENS, TokenChoice
from trainprobe.capture.torch.row_sketches import RowSketcher
from trainprobe.numerics import scan
from trainprobe.numerics.rows import fit_of, mixed, sketch_array
from trainprobe.schema.records import StepPart
from trainprobe.store.frames import DamageError
from trainprobe.store.reader import open_run
from trainprobe.store.row_soundness import check_rows


def as_array(sketch):
    stored = sketch if isinstance(sketch, bytes) else sketch.numpy().tobytes()
    return np.frombuffer(stored, "<f4").reshape(-1, 16)


def test_the_hash_is_the_one_that_the_format_defines():
    def defined(number):
        x = number + 1
        for _ in range(2):
            x = x * 0x9E3779B97F4A7C15 % 2**64
            x ^= x >> 32
        return x % 2**32

    numbers = [0, 1, 50_256, 2**40]
    assert mixed(np.array(numbers)).tolist() == list(map(defined, numbers))


@pytest.mark.parametrize("kernel", [scan.KERNELS[0], "plain"])
@pytest.mark.parametrize("seed", range(12))
def test_every_way_to_sketch_gives_the_same(seed, kernel, monkeypatch):
    monkeypatch.setattr(scan, "KERNEL", kernel)
    chance = np.random.default_rng(seed)
    width, dtype = (
        int(chance.integers(1, 200)),
        [torch.float32, torch.bfloat16, torch.half][seed % 3],
    )
    shape = [(3, 5, width), (5, 3, width), (15, width), (3, 2, 5, width)][seed % 4]
    tensor, fit = torch.tensor(chance.normal(size=shape)).to(dtype), fit_of(shape, 3, 5, False)
    tensor[..., 0] = -torch.inf if dtype == torch.half else torch.finfo(dtype).min
    expected, kept = (
        as_array(sketch_array(tensor.float().numpy(), fit)),
        np.array([1, 7, 14], "<i4"),
    )
    for chosen, rows in (None, expected), (kept.tobytes(), expected[kept]):
        found = as_array(RowSketcher().sketch(tensor, fit, chosen))
        np.testing.assert_allclose(found, rows, atol=1e-4)
        assert abs(found).max() < 100


def test_sketches_estimate_distances():
    rows = np.random.default_rng(0).normal(size=(1, 400, 512))
    sketches = as_array(sketch_array(rows, fit_of(rows.shape, 1, 400, False)))
    ratios = np.linalg.norm(sketches, axis=1) / np.linalg.norm(rows[0], axis=1)
    assert abs(np.median(ratios) - 1) < 0.05 and ratios.min() > 0.4 and ratios.max() < 1.7


def test_runs_that_batch_otherwise_keep_many_of_the_same_tokens():
    keys = mixed(np.random.default_rng(0).zipf(1.2, 200_000) % 50_000)
    at_once, choice, one_by_one = TokenChoice().choose(keys, None), TokenChoice(), []
    for part in np.split(np.arange(len(keys)), 2_000):
        chosen = choice.choose(keys[part], None)
        one_by_one += list(part if chosen is None else part[chosen])
    assert len(at_once) == KEPT_TOKENS and len(one_by_one) < 9 * KEPT_TOKENS
    assert len(set(at_once) & set(one_by_one)) > KEPT_TOKENS / 2


@pytest.mark.parametrize(
    ("of_tokens", "of_rows"),
    [
        ({"rows": 9}, {}),
        ({"module": 999}, {}),
        ({"padding": b"\0"}, {}),
        ({"kept": np.array([999], "<i4").tobytes()}, {}),
        ({}, {"call": 10**6}),
        ({}, {"tokens": 1}),
        ({}, {"same": 0}),
        ({}, {"sketch": bytes(64)}),
        ({}, {"fit": 7}),
    ],
)
def test_rows_that_do_not_fit_are_damage(tmp_path, of_tokens, of_rows):
    step = open_run(recorded(tmp_path, whole)).step(0, 0)
    (tokens,), rows, step.tokens, step.rows = step.tokens, step.rows, [], []
    check_rows(StepPart(tokens=[tokens], rows=rows), step, len(step.calls))
    part = StepPart(tokens=[replace(tokens, **of_tokens)], rows=[replace(rows[0], **of_rows)])
    with pytest.raises(DamageError):
        check_rows(part, step, len(step.calls))
