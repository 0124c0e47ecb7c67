"""Damages a file: its bytes, or its structure so that the container stays valid."""

import csv
import gzip
import io
import json
import pickle
import pickletools
import re
import sqlite3
import zipfile
import zlib
from contextlib import closing, suppress

from readers import cann

_NUMBERS = (0, -1, 1, 7, 255, 2**31, 2**32 - 1, 2**47, 2**62, 2**63 - 1, 2**63, -(2**63), 10**30)
_FLOATS = (0.5, -0.0, 1e-320, 1e18, 1e308, -1e308, float("inf"), float("nan"))
_TEXTS = ("", " ", "-1", "N/A", "1e999999999", "nan", "\ud800", "\0", "\u00b2", "../a", "a." * 200)
_VALUES = (*_NUMBERS, *_FLOATS, *_TEXTS, None, True, [], {}, [[]], [None, 1], {"a": {}})
_ROUNDS = (1, 1, 2, 4, 8)
_MARKS = b'{}[]()",:;-+e9.\\/*&%#=\0\xff\x80\n\r\t '
_WORD = re.compile(rb'-?\d+(?:\.\d+)?|[A-Za-z_]+|"[^"\n]*"')


def damage(path, draw):
    """Returns whether anyone who knows the format could see the damage."""
    whole = path.read_bytes()
    if whole.startswith(b"SQLite") and draw.random() < 0.7:
        for _ in range(draw.choice(_ROUNDS)):
            _in_database(path, draw)
        return False
    data = _damaged(whole, draw)
    path.write_bytes(data)
    return data != whole and _is_evident(path.name, whole, data)


def _damaged(data, draw):
    keeps_form = draw.random() < 0.65
    for _ in range(draw.choice(_ROUNDS)):
        data = _changed(data, draw, keeps_form)
    return data


def _changed(data, draw, keeps_form):
    for change in (_in_gzip, _in_zip, _in_header, _in_message, _in_json, _in_pickle) * keeps_form:
        with suppress(Exception):  # the file is not, or no longer, of that form
            return change(data, draw)
    is_text = b"\0" not in data and (keeps_form or draw.random() < 0.3)
    return (_in_text if is_text else _in_bytes)(data, draw)


def _in_bytes(data, draw):
    at, length = draw.randrange(len(data) + 1), draw.choice((1, 1, 2, 4, 8, 30, 512))
    start = draw.randrange(len(data) + 1)
    number = (draw.choice(_NUMBERS) % 2**64).to_bytes(8, "little")[:length]
    flipped = bytes(byte ^ 1 << draw.randrange(8) for byte in data[at : at + 1])
    put = draw.choice(
        (flipped, bytes([draw.choice(_MARKS)]), number, bytes(length), data[start : start + length])
    )
    before, rest = data[:at], data[at + len(put) :]
    inserted, removed = before + put + data[at:], before + data[at + length :]
    zeroed = before.ljust(len(data), b"\0")  # as a crash leaves it on some file systems
    return draw.choice((*[before + put + rest] * 5, inserted, removed, before, before, zeroed))


def _in_text(data, draw):
    words, lines = list(_WORD.finditer(data)), data.splitlines(keepends=True)
    if words and draw.random() < 0.7:
        word, value = draw.choice(words), str(draw.choice(_VALUES))
        put = draw.choice((value.encode(errors="surrogatepass"), draw.choice(words)[0]))
        return data[: word.start()] + put + data[word.end() :]
    if lines:
        at = draw.randrange(len(lines))
        lines[at : at + draw.randrange(3)] = draw.choices(lines, k=draw.randrange(3))
    return b"".join(lines)


def _in_gzip(data, draw):
    if not data:  # it would decompress to itself, without end
        raise ValueError("no gzip")
    return gzip.compress(_damaged(gzip.decompress(data), draw), 1, mtime=0)


def _in_zip(data, draw):
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w") as new:
        names = old.namelist()
        chosen = draw.choice(names + [name for name in names if name.endswith(".pkl")] * 20)
        method = draw.choice((zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED))
        for name in names:
            content = _damaged(old.read(name), draw) if name == chosen else old.read(name)
            new.writestr(zipfile.ZipInfo(name), content, method)
    return out.getvalue()


def _in_header(data, draw):
    """Of safetensors and .npy, with its length put right."""
    start, width = (8, 2) if data.startswith(b"\x93NUMPY") else (0, 8)
    end = start + width + int.from_bytes(data[start : start + width], "little")
    if data[start + width : start + width + 1] != b"{" or end > len(data):
        raise ValueError("no header")
    header = _damaged(data[start + width : end], draw)
    return data[:start] + len(header).to_bytes(width, "little") + header + data[end:]


def _in_message(data, draw):
    """Of a CANN dump: one number becomes another, with all lengths put right."""
    end = 8 + int.from_bytes(data[:8], "little")
    if data[8:13] != b"\n\x032.0":
        raise ValueError("no message")
    message = cann.dump_data().FromString(data[8:end])
    item = draw.choice([*message.input, *message.output])
    number = draw.choice((*_NUMBERS, *range(56))) % 2**64
    name = draw.choice(("data_type", "format", "size", "sub_format", "shape", "original_shape"))
    if name.endswith("shape"):
        dims = getattr(item, name).dim
        at = draw.randrange(len(dims) + 1)
        dims[at : at + draw.randrange(2)] = [number] * draw.randrange(2)
    else:
        setattr(item, name, number if name == "size" else (number + 2**31) % 2**32 - 2**31)
    header = message.SerializeToString()
    return len(header).to_bytes(8, "little") + header + data[end:]


def _in_json(data, draw):
    root, places = [json.loads(data)], []
    waiting = [root]
    for holder in waiting:
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            waiting += [holder[key]] * isinstance(holder[key], dict | list)
    (holder, key), (other, its) = draw.choice(places), draw.choice(places)
    copy, choice = json.loads(json.dumps(other[its])), draw.random()
    if choice < 0.75 or holder is root:
        holder[key] = draw.choice(_VALUES) if choice < 0.6 else copy
    elif choice < 0.9 or isinstance(holder, list):
        del holder[key]
    else:
        holder[_in_text(key.encode(), draw).decode(errors="surrogateescape")] = holder.pop(key)
    return json.dumps(root[0], indent=draw.choice((None, 1))).encode()


def _in_pickle(data, draw):
    """One instruction gives way to another, or to a value. Frames are left out."""
    if not data.startswith(b"\x80"):
        raise ValueError("no pickle")
    file, steps = io.BytesIO(data), []
    while data[file.tell() : file.tell() + 2] in (b"\x80\x02", b"\x80\x04"):
        steps += [(step.name, at) for step, _, at in pickletools.genops(file)]
    ends = [at for _, at in steps[1:]] + [file.tell()]
    pieces = [data[a:b] for (name, a), b in zip(steps, ends, strict=True) if name != "FRAME"]
    value = pickletools.optimize(pickle.dumps(draw.choice(_VALUES), 2))[2:-1]
    at = draw.randrange(len(pieces) + 1)
    pieces[at : at + 1] = [draw.choice((value, value, b"", *draw.choices(pieces or [b""], k=2)))]
    return b"".join(pieces) + data[file.tell() :]


def _in_database(path, draw):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        (table,) = draw.choice(tables.fetchall())
        column = draw.choice(database.execute(f"PRAGMA table_info({table})").fetchall())[1]
        value = draw.choice((None, b"a", "", "a", "1", *_FLOATS, *_NUMBERS[:10]))
        update = f'UPDATE {table} SET "{column}" = ?1 WHERE rowid % {draw.randint(1, 3)} = 0'
        rename = f'ALTER TABLE {table} RENAME "{column}" TO "other {column}"'
        change = draw.choice((*[update] * 8, rename, f"DROP TABLE {table}"))
        with suppress(sqlite3.IntegrityError):
            database.execute(change, [value] * (change is update))


def _is_evident(name, whole, data):
    try:
        if name.endswith(".gz"):
            whole, data = gzip.decompress(whole), gzip.decompress(data)
        if name.endswith((".json", ".json.gz")):
            json.loads(data.decode(errors="replace"), strict=False)
            return False
        if name.endswith(".csv"):  # a whole row that is gone leaves no trace
            lines = io.StringIO(data.decode(errors="replace").replace("\0", ""), newline="")
            rows = list(filter(None, csv.reader(lines))) or [[]]
            return whole.startswith(data.rstrip(b"\0")) and len(rows[-1]) < len(rows[0])
    except (ValueError, EOFError, OSError, RecursionError, zlib.error, csv.Error):
        return True
    return b"\0" in whole and whole.startswith(data)
