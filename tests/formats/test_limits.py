"""Inputs past the limits of docs/limits.md, all in one process that has little memory."""

import gzip
import io
import json
import os
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing

import pytest
import torch
from readers import dumps, profiles

from trainprobe.formats.checkpoints.opening import open_checkpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and sparse files")

# The limit on CPU time only ends a hang.
CAPPED = """
import json, re, resource, sys
from readers.running import run

def size(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

resource.setrlimit(resource.RLIMIT_DATA, (size("VmData") + (500 << 20), -1))
resource.setrlimit(resource.RLIMIT_CPU, (120, -1))
for words in json.load(sys.stdin):
    print(json.dumps(run(words)), flush=True)
"""
TERABYTE = 1 << 40
EVENTS = b'{"traceEvents":['
DUMP = b'{"task": "statistics", "data": {'
DOUBLING = b"K\x01q\x00" + b"h\x00\x86q\x00" * 60  # a pair of pairs of pairs
KERNEL = "Add.add.1.2.1700000000000000"
HEADER = b"Name,Start Time(us),Duration(us)\n"
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def zipped(name, content, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method, compresslevel=9) as archive:
        archive.writestr(name, content)
    return out.getvalue()


def pickled(instructions):
    return zipped("a/data.pkl", b"\x80\x02" + instructions + b".")


def saved(value, **options):
    torch.save(value, out := io.BytesIO(), **options)
    return out.getvalue()


def npy(shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header


def safetensors(shape, name="a"):
    header = json.dumps({name: {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}}).encode()
    return len(header).to_bytes(8, "little") + header + b"\0"


def shared_lists():
    nested = list(range(1000))
    for _ in range(40):
        nested = [nested, nested]
    return nested


def sparse(start=b""):
    def write(path):
        path.write_bytes(start)
        os.truncate(path, TERABYTE)

    return write


def equal_keys(path):
    with closing(sqlite3.connect(path)) as database, database:
        for name in "TASK", "COMMUNICATION_TASK_INFO":
            database.execute(f"CREATE TABLE {name} ({profiles.TABLES[name]})")
            database.executemany(f"INSERT INTO {name} (globalTaskId) VALUES (1)", [()] * 20_000)
        database.execute("UPDATE TASK SET startNs = 1, endNs = 2")


def loops(path):
    path.mkdir()
    for number in range(60):
        (path / f"rank_{number}").symlink_to(".")


def kernel_dump(line):
    def write(path):
        dumps.kernel_statistics(path, 2, False)
        (ir,) = path.rglob("*.ir")
        ir.write_text(ir.read_text().replace("  Return", f"{line}\n  Return"))

    return write


def kernel(header):
    return len(header).to_bytes(8, "little") + header


def events(count):
    kernel = {"ph": "X", "cat": "kernel", "name": "a", "ts": 1, "dur": 1}
    return json.dumps([kernel | {"pid": n} for n in range(count)]).encode()


WEIGHTS, TENSOR, CONFIG = "diff-weights {0} {0}", "nan {0}", "diff-config {0} {0}"
MAPPING = "diff-weights {0.parent}/a {0.parent}/a --mapping {0}"
PROFILE, TREND = "profile {0} --workers 1", "trend {0.parent}"
OLD_START = saved(0, _use_new_zipfile_serialization=False).rsplit(b"\x80\x02K\x00.")[0]
# A file's name, its bytes or what writes it, the command, and words of the refusal or an exit code.
CASES = {
    "gzip bomb": ("t.json", gzip.compress(EVENTS + b" " * (1 << 20)) * 999, PROFILE, "expands"),
    "endless event": ("t.json", EVENTS + b'{"name":"' + b"x" * (17 << 20), PROFILE, "an event of"),
    "deep event": ("t.json", EVENTS + b'{"args":' + b"[" * 100_000, PROFILE, 3),
    "only damaged events": ("t.json", EVENTS + b'{"ph":?},' * 100_000 + b"{}]}", PROFILE, 3),
    "a device for each kernel": ("t.json", events(300), PROFILE, "over 256 devices"),
    "endless line": ("kernel_details.csv", sparse(HEADER), PROFILE, "a line has over"),
    "huge exponent": ("a.csv", HEADER + b"a,1,1e99999999999", PROFILE, "not a usable number"),
    "huge time": (
        "communication.json",
        b'{"a": {"Communication Time Info": {"Start Timestamp(us)": 1e999990}}}',
        PROFILE,
        "out of range",
    ),
    "huge communication file": ("communication.json", sparse(), PROFILE, "larger than"),
    "join on equal keys": ("a.db", equal_keys, PROFILE, "keys repeat"),
    "loops among captures": ("captures", loops, PROFILE, "holds no capture"),
    "loops among dumps": ("dump", loops, TENSOR, "dump"),
    "pickle bomb": ("a.pt", pickled(b"]" * (16 << 20)), WEIGHTS, "times the file"),
    "bzip2": ("a.pt", zipped("a/data.pkl", b"N.", zipfile.ZIP_BZIP2), WEIGHTS, "deflate"),
    "shared tuples": ("a.pt", pickled(b"}" + DOUBLING + b"Ns"), WEIGHTS, "repeats its entries"),
    "shared lists": ("a.pt", saved(shared_lists()), WEIGHTS, "entries repeat"),
    "copied lists": (
        "a.pt",
        pickled(b"cx\ny\nq\0(" + b"N" * 50_000 + b"tq\1" + b"h\0h\1R" * 50_000),
        WEIGHTS,
        "repeats its entries",
    ),
    "deep tuples": ("a.pt", pickled(b"})" + b"\x85" * 10**6 + b"Ns"), WEIGHTS, "levels of tuples"),
    "deep lists": ("a.pt", pickled(b"]" * 9999 + b"a" * 9998), WEIGHTS, "200 deep"),
    "far memo": ("a.pt", pickled(b"Nr\xff\xff\xff\x7f"), WEIGHTS, "holds no weights"),
    "long bytearray": ("a.pt", pickled(b"\x96\0\0\0\0\4\0\0\0"), WEIGHTS, "cut short"),
    "long text": ("a.pt", OLD_START + b"\x8e\0\0\0\0\4\0\0\0", WEIGHTS, "cut short"),
    "strides": ("a.pt", saved(torch.ones(1).expand(1 << 29)), TENSOR, "repeats its elements"),
    "many strides": ("a.pt", saved([torch.ones(1).expand(1 << 27)] * 9), WEIGHTS, "repeat elem"),
    "huge .npy": ("a.npy", npy((1 << 40, 1 << 20)), TENSOR, "cannot read"),
    "huge shape": ("a", safetensors([1 << 40] * 30), WEIGHTS, "does not fit"),
    "many axes": ("a", safetensors([1] * 33), WEIGHTS, "shape in it"),
    "long name": ("a", safetensors([1], "a." * 9999), WEIGHTS, "4,096 characters"),
    "huge header": ("a", sparse(b"\xff" * 4 + b"\0\0\0\0{"), WEIGHTS, "header is larger"),
    "huge index": ("a.index.json", sparse(), WEIGHTS, "larger than"),
    "huge .metadata": (".metadata", sparse(), WEIGHTS, "larger than"),
    "huge field": ("a.ckpt", b"\n" + b"\xff" * 8 + b"\x7f\n", WEIGHTS, "cut short"),
    "blank dump": ("dump.json", DUMP + b" " * (1 << 20) + b"?", TENSOR, 3),
    "zeros after an entry": ("dump.json", sparse(DUMP + b'"a": {},'), TENSOR, 3),
    "zeros in an entry": ("dump.json", sparse(DUMP + b'"a": {'), TENSOR, 3),
    "endless key": ("dump.json", DUMP + b'"' + b"\\n" * (4 << 20), TENSOR, 3),
    "deep entry": ("dump.json", DUMP + b'"a":' + b"[" * 100_000, TENSOR, 3),
    "long path": (
        "dump.json",
        DUMP + b'"a": {"input_kwargs": {"%b": [%b1]}}}}' % (b"k" * 10**6, b"1," * 10**5),
        TENSOR,
        3,
    ),
    "far rank": ("dump", lambda path: dumps.dump(path, 1, True, 9_999_999), TENSOR, 1),
    "long frame": ("dump", kernel_dump("# In file " + "a:1/" * 10**5 + "?"), TENSOR, 0),
    "long scope": ("dump", kernel_dump(f"# Fullname with scope: ({'-a' * 10**5})"), TENSOR, 0),
    "huge kernel header": (KERNEL, sparse(b"\xff" * 5 + bytes(3)), TENSOR, "up to 4 MiB"),
    "many inputs": (KERNEL, kernel(b"\x22\0" * 20_000), TENSOR, "over 10,000 inputs"),
    "huge kernel input": (
        KERNEL,
        kernel(b"\x22\x07\x28" + b"\xff" * 5 + b"\1"),
        TENSOR,
        "cut short",
    ),
    "many tiled axes": (KERNEL, kernel(b"\x22\x44\x1a\x42" + b"\x08\1" * 33), TENSOR, "32 axes"),
    "huge monitor file": ("actv_0-1.csv", sparse(), TREND, "larger than"),
    "pack bomb": ("a.zip", zipped("env", b" " * (16 << 20)), CONFIG, "expands to over"),
    "aliases in settings": ("a.yaml", ALIASES.encode(), CONFIG, "50,000 values"),
    "deep settings": ("a.json", b'{"a":' + b"[" * 100_000, CONFIG, 2),
    "many comments": ("a.py", b"a" + b" #" * 100_000 + b"'", CONFIG, 0),
    "aliases in a mapping": ("m.yaml", ALIASES.encode(), MAPPING, "aliases"),
    "deep mapping": ("m.yaml", b"[" * 100_000, MAPPING, "nesting"),
    "huge mapping": ("m.yaml", sparse(), MAPPING, "larger than"),
}
for name, command in {
    "a.pt.trace.json": "profile {0.parent} --workers 1",
    "kernel_details.csv": PROFILE,
    "a.db": PROFILE,
    "communication.json": PROFILE,
    "model.safetensors": "diff-weights {0.parent} {0.parent}",
    "a.npy": "nan {0.parent}",
    "actv_0-1.csv": TREND,
    "statistic.csv": "nan {0.parent}",
    KERNEL: "nan {0.parent}",
    "m.yaml": MAPPING,
}.items():
    CASES[f"a pipe as {name}"] = name, os.mkfifo, command, "not a plain file"


def test_limits(tmp_path):
    commands = []
    for number, (name, content, command, _) in enumerate(CASES.values()):
        (path := tmp_path / str(number) / name).parent.mkdir()
        content(path) if callable(content) else path.write_bytes(content)
        commands.append([word.format(path) for word in command.split()])
    child = subprocess.run(
        [sys.executable, "-c", CAPPED],
        input=json.dumps(commands),
        capture_output=True,
        text=True,
        timeout=600,
    )
    answers = list(map(json.loads, child.stdout.splitlines()))
    wrong = {
        case: (code, message)
        for (case, (*_, expected)), (code, message) in zip(CASES.items(), answers, strict=False)
        if not (code == 2 and expected in message if type(expected) is str else code == expected)
    }
    assert not child.returncode, (list(CASES)[len(answers) :][:1], child.stderr)
    assert not wrong
    for (code, message), words in zip(answers, commands, strict=True):
        assert code != 2 or words[-1 if "--mapping" in words else 1] in message


def test_large_but_honest_pickles_are_read(tmp_path):
    shared = {"weight": torch.ones(1).expand(64, 64)}
    torch.save({"order": [0] * 600_000, "a": shared, "b": shared}, tmp_path / "a.pt")
    assert list(open_checkpoint(tmp_path / "a.pt").weights) == ["a.weight", "b.weight"]
