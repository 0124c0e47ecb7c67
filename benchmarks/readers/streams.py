"""Holds the streaming JSON readers against `json.loads`, with chunks that end anywhere."""

import json
import random
from unittest import mock

from trainprobe.formats.msprobe import entries, unparsed
from trainprobe.formats.profiles import trace_stream

_PIECES = (
    '"',
    "\\",
    "},{",
    '},\n {"',
    "]",
    ",\n  ",
    '"ph":',
    "\u4e2d",
    "\U0001f600",
    "a",
    " ",
    "\t",
)
_SCALARS = (0, -12, 10**25, 1.5, -2.5e-7, 1e22, True, False, None)


def _text(draw):
    return "".join(draw.choices(_PIECES, k=draw.randrange(5)))


def _value(draw, depth, scalars):
    kind, count = draw.randrange(4 if depth else 2), draw.randrange(4)
    if kind < 2:
        return _text(draw) if kind else draw.choice(scalars)
    inner = [_value(draw, depth - 1, scalars) for _ in range(count)]
    return inner if kind == 2 else {_text(draw): each for each in inner}


def _written(content, draw):
    separators = draw.choice(((",", ":"), (", ", ": "), (" , ", " : ")))
    indent, is_ascii = draw.choice((None, 0, 1, 4, "\t")), draw.random() < 0.5
    text = json.dumps(content, indent=indent, separators=separators, ensure_ascii=is_ascii)
    return text.replace("\n", draw.choice(("\n", "\n", "\r\n"))) + draw.choice(("", "\n"))


def _dump_agrees(path, draw):
    scalars = _SCALARS + (float("nan"), -float("inf")) * (draw.random() < 0.3)
    data = {f"{_text(draw)}{n}": _value(draw, 3, scalars) for n in range(draw.randrange(12))}
    parts = [("task", "a"), ("data", data), *((f"k{n}", _value(draw, 1, scalars)) for n in (0, 1))]
    text = _written(dict(draw.sample(parts, len(parts))), draw)
    path.write_bytes(text.encode(draw.choice(("utf-8", "utf-8", "utf-8-sig", "utf-16"))))
    sizes = {"_CHUNK": draw.choice((1, 2, 3, 7, 50, 999)), "_BATCH": draw.choice((1, 40, 9999))}
    with mock.patch.multiple(entries, **sizes):
        reader = entries.JsonEntries(path, "data", outlines=draw.random() < 0.5)
        found = {"data": {key: unparsed.parsed(value) for key, value in reader}, **reader.header}
    expected = {"data": None} | json.loads(text)
    return not reader.problem and json.dumps(found) == json.dumps(expected)


def _trace_agrees(path, draw):
    epoch, events = draw.choice((0, 1_736_408_883_973_810)), []
    for n in range(draw.randrange(12)):
        event = {"ph": "X", "name": _text(draw), "ts": epoch + n + draw.choice((0, 0.5)), "dur": n}
        events.append(event | {"args": {"a": _value(draw, 3, _SCALARS)}})
    rank = {"rank": draw.randrange(9), "groups": [{"a": 1}, {"b": [2]}]}
    parts = draw.sample([("traceEvents", events), ("distributedInfo", rank), ("b", [{}, {}])], 3)
    is_bare = draw.random() < 0.3
    text = _written(events if is_bare else dict(parts), draw)
    path.write_bytes(text.encode(draw.choice(("utf-8", "utf-8-sig"))))
    sizes = {"_CHUNK": draw.choice((1, 2, 3, 7, 50, 300, 9999)), "_WINDOW": draw.choice((1, 99))}
    with mock.patch.multiple(trace_stream, **sizes):
        stream = trace_stream.TraceStream(path)
        rows = [row for batch in stream for row in zip(*batch, strict=True)]
    found = [(e.name, start, end - start, json.loads(bytes(e.args))) for e, start, end in rows]
    loaded = json.loads(text) if is_bare else json.loads(text)["traceEvents"]
    expected = [(e["name"], int(2 * e["ts"]) * 500, 1000 * e["dur"], e["args"]) for e in loaded]
    information = None if is_bare else rank
    return (found, stream.warnings, stream.key("distributedInfo")) == (expected, [], information)


def disagreements(folder, seeds):
    for seed in seeds:
        for name, agrees in ("dump.json", _dump_agrees), ("trace.json", _trace_agrees):
            if not agrees(folder / name, random.Random(seed)):
                yield seed, name, f"the reader of {name} and json.loads disagree"
