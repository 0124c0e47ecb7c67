import itertools
import random

import numpy as np
import pytest

from trainprobe.formats.mapping import read_mapping
from trainprobe.formats.parallel import read_layout
from trainprobe.numerics import cuts
from trainprobe.numerics.fingerprint import decode, merge
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.parallel import ParallelLayout

TEXT = "# 并行\ntensor: 2\nPP: '4'\norder: tp-cp-ep-pp-dp\nshards:\n  '*.up.weight': 0\n"
STORED = {"tensor": 2, "pipeline": 4, "order": ["tensor", "pipeline", "data"]}


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "gbk")),
        TEXT.replace("\n", "\r\n").replace(": ", "\uff1a ").encode(),
        b'{"TP": 2.0, "pp": 4, "order": ["tp", "pp"], "shards": {"*.up.weight": "0"}}',
    ],
)
def test_as_people_save_it(tmp_path, content):
    (tmp_path / "layout").write_bytes(content)
    assert read_layout(tmp_path / "layout").for_header() == {**STORED, "shards": {"*.up.weight": 0}}


def test_as_people_type_it():
    assert read_layout("TP=2, pp = 4\uff0corder=tp,pp").for_header() == STORED


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("tensr=2", "Did you mean tensor"),
        ("tp=2,tensor=2", "given twice"),
        ("tp=two", "whole number"),
        ("tp=0", "from 1"),
        ("order=tp-tp", "each axis once"),
        ({"shards": 3}, "patterns"),
        ("no-such-file.yaml", "cannot read"),
    ],
)
def test_mistakes_are_named(given, words):
    with pytest.raises(TrainprobeError, match=words):
        read_layout(given)


def test_ranks_are_placed_as_megatron_places_them():
    layout = read_layout("tp=2,pp=4")
    assert layout.line("tensor", 5, 16) == (4, 5)
    assert layout.line("data", 5, 16) == (5, 7)
    assert layout.line("pipeline", 5, 16) == (1, 5, 9, 13)
    with pytest.raises(TrainprobeError, match="not the job's 12 ranks"):
        layout.sizes(12)


@pytest.mark.parametrize("seed", range(20))
def test_shards_add_up_to_the_whole(seed):
    chance = random.Random(seed)
    data, tensor, count, stride = (chance.randint(1, 3) for _ in range(4))
    layout = ParallelLayout(tensor + 1, data, micro_batches=count, batch_dim=seed % 2)
    shape = [5, 5, (tensor + 1) * stride * chance.randint(1, 9)]
    shape[layout.batch_dim] = data * count * 2
    whole = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    activations, weights = [], []
    for rank in range(data * (tensor + 1)):
        seat = cuts.seat_in(layout.lines(rank, data * (tensor + 1)), rank, layout)
        columns = np.split(whole, tensor + 1, -1)[seat.tensor[0]]
        rows = np.split(columns, data, layout.batch_dim)[seat.data[0]]
        for number, own in enumerate(np.split(rows, count, layout.batch_dim)):
            boxes = cuts.activation_boxes(own.shape, True, seat, number)
            activations += [(own, box) for box in boxes if box.cut == "dim 2 micro"]
        fused = [
            np.split(each, tensor + 1, -1)[seat.tensor[0]] for each in np.split(whole, stride, -1)
        ]
        own = np.concatenate(fused, -1)
        boxes = cuts.weight_boxes(cuts.entire("", own.shape), seat, "", -1, stride)
        weights += [(own[box.within], box) for box in boxes if seat.data[0] == 0]
    for shards in activations, weights:
        parts = [(decode(fingerprint_array(a, b.offset, b.whole)), a.size) for a, b in shards]
        assert merge(parts).hash == decode(fingerprint_array(whole)).hash


def test_comments_in_json(tmp_path):
    (tmp_path / "layout").write_text('{\n  // sizes: of the small job\n  "tp": 2\n}')
    assert read_layout(tmp_path / "layout").tensor == 2


def test_a_forgotten_name_is_not_the_root(tmp_path):
    (tmp_path / "map").write_text('model: ""\n')
    assert read_mapping(tmp_path / "map").entries == {"model": ""}
    (tmp_path / "map").write_text("a: b\nhead:\n")
    with pytest.raises(TrainprobeError, match="line 2"):
        read_mapping(tmp_path / "map")


def test_context_and_expert_lines():
    lines = read_layout("tp=2,cp=2,ep=2,order=tp-cp-ep-dp-pp").lines(3, 8)
    assert (lines.tensor, lines.context, lines.data) == ((2, 3), (1, 3), (3, 7))
    assert (lines.batch, lines.expert, lines.expert_data) == ((1, 3, 5, 7), (1, 3), (3, 7))
    with pytest.raises(TrainprobeError, match="expert 3 does not divide"):
        read_layout("ep=3").sizes(8)


@pytest.mark.parametrize("seed", range(40))
def test_flat_pieces_of_tensor_shards_tile_their_weight(seed):
    chance = np.random.default_rng(seed)
    shape = list(chance.integers(1, 5, chance.integers(1, 4)))
    dim, ranks, stride = (int(chance.integers(*r)) for r in ((0, len(shape)), (2, 4), (1, 3)))
    shape[dim] *= ranks * stride
    whole = np.arange(np.prod(shape)).reshape(shape)
    seen = np.full_like(whole, -1)
    for rank in range(ranks):
        own = np.concatenate(np.split(whole, ranks * stride, dim)[rank::ranks], dim)
        ends = [0, *sorted(chance.integers(0, own.size + 1, 2).tolist()), own.size]
        for first, end in itertools.pairwise(ends):
            for run in cuts.run_boxes(own.shape, first, end - first):
                piece = own.ravel()[run.offset :][: np.prod(run.shape)].reshape(run.shape)
                for box in cuts.weight_boxes(run, cuts.Seat(tensor=(rank, ranks)), "", dim, stride):
                    place = cuts.subscript(box.start, box.shape)
                    assert (seen[place] == -1).all()
                    seen[place] = piece[box.within]
    assert (seen == whole).all()
