"""Changes what frames hold and gives them valid checksums, as a faulty writer would."""

import json
import math
import shutil
import struct

import msgspec

from accidents import commands
from trainprobe.store import frames, layout
from trainprobe.store.frames import FrameType
from trainprobe.store.reader import open_run

_NUMBERS = (-2, -1, 0, 1, 2, 3, 5, 9, 64, 65, 2**22, 2**31, 2**40, 2**63 - 1, 2**64 - 1, -(2**63))
_FLOATS = (math.nan, math.inf, -math.inf, 0.0, -1.0, 1e308, 5e-324)
_TEXTS = ("", "0", ".", "[", "a" * 5000, "float32", "int64", "bool", "complex64", "aten.mm", "send")
_OTHERS = (None, True, "x", 1.5, 7, b"", [], {}, [[]], {"tensor": 99}, {"symbol": []}, {1: 2})


def split(path):
    """The preamble, and each frame's type, step and payload."""
    with path.open("rb") as file:
        start = file.read(frames.PREAMBLE.size)
        listed = list(frames.scan(file, len(start), path.stat().st_size))
        return start, [[each.type, each.step, frames.read(file, each)] for each in listed]


def join(path, start, listed):
    path.write_bytes(start + b"".join(frames.pack(kind, raw, step) for kind, step, raw in listed))


def mutate_file(path, random):
    """Returns what was done."""
    start, listed = split(path)
    kind = random.choice([1, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 4])
    frame = random.choice([each for each in listed if each[0] == kind] or listed)
    if random.random() < 0.06:
        done = _reorder(listed, listed.index(frame), random)
    elif path.suffix == ".monitor" and frame[0] == FrameType.STEP:
        frame[2], done = _changed_bytes(frame[2], random), "bytes of a step"
    else:
        document = msgspec.msgpack.decode(frame[2])
        done = mutate_tree(document, random)
        frame[2] = msgspec.msgpack.encode(document)
    join(path, start, listed)
    return f"{path.name}, frame {frame[0]}: {done}"


def mutate_tree(node, random):
    """Each level chooses evenly, so that rare kinds of records are hit as often as calls."""
    path, peers = [], []
    while True:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        if not keys:
            return "nothing"
        path.append(key := random.choice(keys))
        child = node[key]
        if not (isinstance(child, dict | list) and child and random.random() < 0.9):
            break
        peers, node = (node if isinstance(node, list) else []), child
    same_field = [p[key] for p in peers if isinstance(p, list) and key in range(len(p))]
    if same_field and random.random() < 0.35:
        node[key] = random.choice(same_field)  # plausible, and so the hardest to tell
    else:
        node[key] = _changed(child, path, random)
    return f"{path}: {child!r:.50} -> {node[key]!r:.50}"


def _changed(old, path, random):
    if random.random() < 0.1:
        return random.choice([*_OTHERS, nested(random.choice([20, 200, 450]))])
    if isinstance(old, bool):
        return not old
    if isinstance(old, int):
        own = [index for index in path if isinstance(index, int)][:1]  # which makes a cycle
        near = [each for each in (old - 1, old + 1, *own) if -(2**63) <= each < 2**64]
        return random.choice(near if random.random() < 0.5 else _NUMBERS)
    if isinstance(old, float):
        return random.choice(_FLOATS)
    if isinstance(old, str):
        return random.choice(_TEXTS)
    if isinstance(old, bytes):
        return _changed_bytes(old, random)
    if isinstance(old, list):
        longer = [[*old, random.choice(_NUMBERS)], old * 2, old[:3] * 70]
        return random.choice([[], old[1:], old[:-1], old[::-1], *longer])
    if isinstance(old, dict) and old:
        return {key: value for key, value in old.items() if random.random() < 0.7}
    return random.choice(_OTHERS)


def _changed_bytes(old, random):
    at, choice = (
        random.randrange(min(len(old), random.choice([12, 60, 10**6])) + 1),
        random.random(),
    )
    if choice < 0.25:
        return random.choice([old[:at], old[:-4], old + bytes(4), old + bytes(24)])
    if choice < 0.5:
        new = random.randbytes(1)
    else:
        numbers = ("<d", random.choice(_FLOATS)), ("<f", math.nan), ("<q", -1), ("<q", 0)
        at, new = at // 4 * 4, struct.pack(*random.choice([*numbers, numbers[0], numbers[0]]))
    return (old[:at] + new + old[at + len(new) :])[: len(old)]


def nested(depth):
    node = []
    for _ in range(depth):
        node = [node]
    return node


def _reorder(listed, at, random):
    choice = random.choice(["dropped", "repeated", "moved", "renumbered"])
    if choice == "renumbered":
        listed[at][1] = random.choice([-1, 1, 7, 2**63 - 1, -(2**63)])
    else:
        frame = listed[at] if choice == "repeated" else listed.pop(at)
        if choice != "dropped":
            listed.insert(random.randrange(len(listed) + 1), frame)
    return choice


def mutate_config(path, random):
    document = json.loads(path.read_bytes())
    done = mutate_tree(document, random)
    path.write_text(json.dumps(document, default=bytes.hex))
    return f"{path.name}: {done}"


def _is_refused(folder):
    try:
        processes = open_run(folder).processes.values()
        for process in processes:
            for number in process.step_numbers:
                process.step(number)
        return any(process.problem for process in processes)
    except Exception:  # the commands will show what it was
        return True


def fuzz(findings, pairs, scratch, random, count):
    """Each pair is a reference, and a run or history of which one copy after another is changed."""
    copy = scratch / "mutated"
    for number in range(count):
        reference, original = pairs[number % len(pairs)]
        for folder in copy, scratch / "dump":
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(original, copy)
        histories, configs = (
            sorted(copy.glob("*.monitor")),
            list(layout.config_files(copy).values()),
        )
        if configs and random.random() < 0.04:
            done = mutate_config(random.choice(configs), random)
        else:
            done = mutate_file(
                random.choice(histories or list(layout.rank_files(copy).values())), random
            )
        asked = (commands.on_history if histories else commands.on_run)(reference, copy, scratch)
        # What the store has refused reaches no analysis, so two commands do for it.
        asked = random.sample(asked, 2) if not histories and _is_refused(copy) else asked
        findings.cases += 1
        findings.ask(asked, f"{original.name}/{done}")
