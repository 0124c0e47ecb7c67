import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from support.captures import SAMPLES, encoded, needs_samples, profile, write_slices
from trainprobe.formats.profiles.memory_records import SIZE, decode_records, to_epoch


def query(path, text):
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        return database.execute(text).fetchall()


@needs_samples
@pytest.mark.parametrize("seed", range(4))
def test_real_rows_cut_anywhere_give_the_vendors_pairs(seed, tmp_path):
    source = sorted(SAMPLES.glob("ascend/torch-db-*/*/*/ascend_pytorch_profiler_*.db"))[seed]
    rows = query(
        source,
        "SELECT operatorName, addr, iif(s.value LIKE '%alloc%', size, -size), timestampNs, "
        "totalAllocate, totalReserve FROM NPU_OP_MEM JOIN STRING_IDS s ON s.id = type",
    )
    fields = "operator", "address", "size", "count", "allocated", "reserved"
    data = encoded(**dict(zip(fields, zip(*rows, strict=True), strict=True)))
    random, strings = np.random.default_rng(seed), dict(query(source, "SELECT * FROM STRING_IDS"))
    names = "".join(f"{row[0]}:{strings[row[0]]}\n" for row in rows).encode()
    write_slices(tmp_path / "PROF_1", data, random.integers(1, len(data), 12))
    write_slices(tmp_path / "PROF_1", names, random.integers(1, len(names), 3), kind="hash_dic")
    report = profile(tmp_path / "PROF_1", "--out", tmp_path / "out")
    peak = report["ranks"][0]["memory"]["peaks"]["GE"]
    assert (peak["allocated_bytes"], peak["reserved_bytes"]) == (76_611_584, 78_381_056)
    ours = query(
        tmp_path / "out" / "task_memory.db",
        "SELECT 'cann::' || name, size, allocation_time, release_time FROM NpuOpMem",
    )
    theirs = query(
        source,
        "SELECT s.value, size, allocationTime, releaseTime FROM OP_MEMORY "
        "JOIN STRING_IDS s ON s.id = name",
    )
    assert (len(rows), len(ours)) == (114, 57)
    assert {row[1:] for row in ours} <= {row[1:] for row in theirs}
    assert all(len(row[0]) > len("cann::") for row in ours)


@pytest.mark.parametrize("seed", range(60))
def test_damage_loses_only_the_records_it_touches(seed, tmp_path):
    random = np.random.default_rng(seed)
    count = int(random.choice([3, 40, 9000]))
    data = encoded(size=np.arange(1, count + 1), count=np.arange(count))
    head, tail = (int(n) for n in random.integers(0, SIZE, 2))
    at = SIZE * int(random.integers(1, count))
    noise = bytes(512) if seed % 3 == 0 else random.bytes(int(random.integers(0, 700)))
    damaged = (data[:at] + noise + data[at:])[head : len(data) + len(noise) - tail]
    cuts = random.integers(0, len(damaged), 11)
    records, lost = decode_records(write_slices(tmp_path, damaged, cuts, "aging", first=5))
    assert records["size"].tolist() == list(range(1 + bool(head), count + 1 - bool(tail)))
    assert lost == len(damaged) - SIZE * len(records)


def test_a_record_that_lost_its_end_is_dropped(tmp_path):
    data = encoded(size=[1, 2, 3, 4])
    records, lost = decode_records(write_slices(tmp_path, data[: SIZE + 30] + data[2 * SIZE :]))
    assert (records["size"].tolist(), lost) == ([1, 3, 4], 30)


def test_two_streams_are_merged_by_time_and_paired(tmp_path):
    folder, large = tmp_path / "PROF_1", 2**64 - 5
    write_slices(folder, encoded(size=[8, 4], count=[10, 30], address=[large, 2], operator=large))
    write_slices(
        folder, b"x" + encoded(size=[-8], count=20, address=large, operator=large), [9], "aging"
    )
    write_slices(folder, f"{large}:Default/a::b\n".encode(), kind="hash_dic")
    assert "1 bytes" in profile(folder, "--out", tmp_path / "out")["warnings"][0]
    database = tmp_path / "out" / "task_memory.db"
    assert query(database, "SELECT * FROM NpuOpMem") == [
        (str(large), 8, 10, 20, 10, 0, 0, 0, 0, "NPU:0", "Default/a::b"),
        (str(large), 4, 30, 0, 0, 0, 0, 0, 0, "NPU:0", "Default/a::b"),
    ]
    assert query(database, "SELECT addr, size FROM NpuOpMemRaw")[1] == (str(large), -8)
    assert query(database, "SELECT timestamp FROM NpuOpMemRec") == [(10,), (20,), (30,)]


def test_counts_become_epoch_times(tmp_path):
    (tmp_path / "info.json").write_text(json.dumps({"CPU": [{"Frequency": "100.000000"}]}))
    (tmp_path / "host_start.log").write_text("[Host]\nclock_monotonic_raw: 5000\ncntvct: 70\n")
    start = {"collectionTimeBegin": "1700000000000001", "clockMonotonicRaw": "4000"}
    (tmp_path / "start_info").write_text(json.dumps(start))
    assert to_epoch(np.array([73]), tmp_path).tolist() == [1_700_000_000_000_001_000 + 1030]
