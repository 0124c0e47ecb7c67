import gzip
import json
import random
import sqlite3
from contextlib import closing

import pytest
from readers.profiles import databases
from readers.running import run

from support.captures import EPOCH_US, command, gpu_job, kernel_rows, profile, span
from trainprobe.formats.profiles import trace_stream
from trainprobe.formats.profiles.csv_files import CsvFile
from trainprobe.schema.errors import TrainprobeError


def trace_text(count, name="gemm"):
    events = [span("kernel", name, 10 * index, 4, inner=[{"a": 1}, {}]) for index in range(count)]
    return json.dumps({"traceEvents": events, "distributedInfo": {"rank": 5}})


@pytest.mark.parametrize("chunk", [37, 211, 4096])
def test_chunks_may_end_anywhere(chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_stream, "_CHUNK", chunk)
    (tmp_path / "t.json").write_text(trace_text(200, 'a"},{"ph"]\u4e2d'))
    data = profile(tmp_path / "t.json")
    (rank,) = data["ranks"]
    assert (rank["rank"], rank["total"]["computing_us"], data["warnings"]) == (5, 800, [])


def test_a_truncated_trace_gives_its_whole_events(tmp_path):
    text = trace_text(6)
    for end in range(text.index("}}") + 2, text.rindex("]"), 7):
        (tmp_path / "t.json").write_text(text[:end])
        data = profile(tmp_path / "t.json")
        assert data["ranks"][0]["total"]["computing_us"] == 4 * text[:end].count("]}}")
        assert "cut short" in data["warnings"][0]


def test_a_truncated_gzip_gives_its_whole_events(tmp_path):
    packed = gzip.compress(trace_text(5000).encode())
    (tmp_path / "t.json.gz").write_bytes(packed[: len(packed) // 2])
    data = profile(tmp_path)
    assert 8000 < data["ranks"][0]["total"]["computing_us"] < 12000
    assert "cut short" in data["warnings"][0]


def test_times_keep_their_nanoseconds(tmp_path):
    task = {"ph": "X", "name": "Add", "pid": 3, "tid": 1, "args": {"Task Type": "AI_CORE"}}
    events = [task | {"ts": f"{EPOCH_US}.{n}", "dur": 0.002} for n in ("001", "008")]
    (tmp_path / "trace_view.json").write_text(json.dumps(events))
    assert profile(tmp_path)["ranks"][0]["total"]["free_us"] == 0.005


@pytest.mark.heavy(but={"seed": [0]})
@pytest.mark.parametrize("seed", range(5))
def test_flipped_bytes_never_give_a_traceback(seed, tmp_path):
    draw, job = random.Random(seed), gpu_job(tmp_path / "job", ranks=1)
    table = "\n".join(map(",".join, kernel_rows())).encode()
    for name, data in ("t.json", next(job.iterdir()).read_bytes()), ("kernel_details.csv", table):
        for _ in range(25):
            damaged = bytearray(data)
            for _ in range(draw.randint(1, 12)):
                damaged[draw.randrange(len(data))] = draw.choice(b'{}[]",:-e9.\0\xff\n')
            (tmp_path / name).write_bytes(damaged)
            words = "profile", tmp_path / name, "--out", tmp_path / "out"
            assert run(list(map(str, words)))[0] in (0, 2, 3)


def test_a_bracket_amid_the_events_is_noticed(tmp_path):
    (tmp_path / "t.json").write_text(trace_text(6).replace("}}, {", "}}] {", 1))
    assert "damaged" in profile(tmp_path / "t.json")["warnings"][0]


def test_a_wrong_checksum_is_noticed(tmp_path):
    packed = gzip.compress(trace_text(6).encode(), compresslevel=0)
    (tmp_path / "t.json.gz").write_bytes(packed.replace(b'"dur": 4', b'"dur": 1'))
    assert "damaged" in profile(tmp_path)["warnings"][0]


@pytest.mark.parametrize("last", ["b,9,1", 'b,9,1000,"2,3\nc,2000,5,4,5\n'])
def test_a_row_that_breaks_off_after_its_times_is_reported(last, tmp_path):
    table = f"Name,Start Time(us),Duration(us),Shapes,Stream ID\na,1,4\n{last}"
    (tmp_path / "kernel_details.csv").write_text(table)
    data = profile(tmp_path)
    assert (data["ranks"][0]["total"]["span_us"], "row 3" in data["warnings"][0]) == (4, True)


def test_a_table_that_lacks_a_column_is_reported(tmp_path):
    databases(tmp_path, 4, faulty=False)
    assert not profile(tmp_path)["warnings"]
    with closing(sqlite3.connect(tmp_path / "ascend_pytorch_profiler_0.db")) as database:
        database.execute("ALTER TABLE COMMUNICATION_OP RENAME endNs TO other")
    assert "endNs" in profile(tmp_path)["warnings"][0]


def test_a_capture_counts_once_however_many_links_lead_to_it(tmp_path):
    gpu_job(tmp_path / "job", ranks=2)
    (tmp_path / "latest").symlink_to("job")
    (tmp_path / "job" / "up").symlink_to("..")
    data = profile(tmp_path)
    assert (len(data["ranks"]), data["warnings"]) == (2, [])


def test_one_unreadable_rank_leaves_the_others(tmp_path):
    for rank, text in enumerate(["\n".join(map(",".join, kernel_rows())), "a,b\n1,2"]):
        (tmp_path / f"rank{rank}").mkdir()
        (tmp_path / f"rank{rank}" / "kernel_details.csv").write_text(text)
    data = profile(tmp_path)
    assert len(data["ranks"]) == 1
    assert "rank1" in data["warnings"][0] and "has no column" in data["warnings"][0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"hello", "is not a capture"),
        (lambda: b'{"a": [1, 2]}', "is not a capture"),
    ],
)
def test_refusals(content, words, tmp_path):
    (tmp_path / "file.json").write_bytes(content())
    code, text = command(tmp_path / "file.json")
    assert (code, words in text, "file.json" in text) == (2, True, True)


def saved(folder, rows, separator=",", encoding="utf-8", before=""):
    text = before + "".join(separator.join(row) + "\r\n" for row in rows)
    (folder / "kernel_details.csv").write_bytes(text.encode(encoding))
    return folder


def test_tables_as_spreadsheets_save_them(tmp_path):
    rows = kernel_rows()
    clean = profile(saved(tmp_path, rows))
    commas = [[cell.replace(".", ",") for cell in row] for row in rows]
    assert clean["ranks"][0]["total"]["computing_us"] == 11005.511
    assert profile(saved(tmp_path, rows, encoding="utf-8-sig", before="sep=,\r\n")) == clean
    assert profile(saved(tmp_path, commas, ";", "gbk")) == clean
    assert profile(saved(tmp_path, commas, ";", before="Name, date\r\n;;\r\n")) == clean
    assert profile(saved(tmp_path, [[c.strip() for c in r] for r in rows], "\t", "utf-16")) == clean
    assert profile(saved(tmp_path, [row[::-1] for row in rows] + [[""] * 6])) == clean


@pytest.mark.parametrize("rounded", ["{:.5E}".format, lambda time: str(round(int(time), -1))])
def test_timestamps_that_lost_digits_are_refused(rounded, tmp_path):
    header, *rows = kernel_rows()
    rows = [[*row[:4], rounded(float(row[4])), row[5]] for row in rows]
    code, text = command(saved(tmp_path, [header, *rows]))
    assert (code, "have lost digits" in text) == (2, True)


@pytest.mark.parametrize("times", [{"dur": 1}, {"ts": None, "dur": 1}, {"ts": 5, "dur": None}])
def test_an_event_without_a_time_is_left_out(times, tmp_path):
    events = [{"ph": "X", "cat": "kernel", "name": "a"} | times, span("kernel", "b", 9000, 4)]
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": events}))
    data = profile(tmp_path)
    assert (data["ranks"][0]["total"]["span_us"], "damaged" in data["warnings"][0]) == (4, True)


def test_a_row_without_a_time_is_reported(tmp_path):
    rows = kernel_rows()
    rows[2][4], rows[3][5] = "", "N/A"
    assert "no time for 2 of its kernels" in profile(saved(tmp_path, rows))["warnings"][0]


def test_a_point_beside_decimal_commas_is_not_guessed(tmp_path):
    (path := tmp_path / "a.csv").write_text("Name;Time\na;4.000\nb;2,5\n")
    table = CsvFile(path, {"time": ["Time"]}, 1)
    with pytest.raises(TrainprobeError, match=r"row 2 has '4\.000'"):
        [table.number(row["time"]) for row in table]
