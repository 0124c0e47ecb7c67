"""PyTorch's memory snapshots, as `torch.cuda.memory._dump_snapshot` writes them."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from trainprobe.formats import pickles
from trainprobe.formats.profiles.frames import innermost_own
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.profile import BLOCK, UNKNOWN, USAGE, Capture
from trainprobe.store.files import opened

MAX_SNAPSHOT = 512 << 20
_RESERVES = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_EARLIER, _NO_STACK = "(from before the history)", "(no Python stack, as in backward)"
_ROUNDING = 512  # of the caching allocator; its history has the sizes that were asked for


def is_snapshot(path: Path) -> bool:
    with opened(path) as file:
        start = file.read(64)
    return start.startswith(pickle.PROTO) and b"segments" in start


def read_snapshot(capture: Capture, paths: list[Path]) -> None:
    path, capture.is_ascend = paths[0], False
    if path.stat().st_size > MAX_SNAPSHOT:
        raise TrainprobeError(
            f"{path} has over {MAX_SNAPSHOT >> 20} MB. Record it with a smaller max_entries."
        )
    try:
        with opened(path) as file:
            snapshot = pickles.describe(file, keep_others=False)
        segments, histories = snapshot["segments"], dict(enumerate(snapshot["device_traces"]))
        devices = {int(segment["device"]) for segment in segments}
        rows = []
        for device in sorted(devices | {n for n, history in histories.items() if history}):
            own = [segment for segment in segments if segment["device"] == device]
            rows += _replay(capture, device, own, histories.get(device, []))
        capture.blocks = np.array(rows, BLOCK)
    except pickles.DAMAGE as error:
        raise TrainprobeError(
            f"{path} is not a whole memory snapshot ({error!s:.200}). "
            "Write it again with torch.cuda.memory._dump_snapshot()."
        ) from None
    if not any(histories.values()):
        capture.other_warnings.append(
            "the snapshot has no history, so it shows only the moment when it was taken. "
            "Call torch.cuda.memory._record_memory_history() first"
        )


def _replay(
    capture: Capture, device: int, segments: list[Any], history: list[Any]
) -> list[tuple[int, ...]]:
    """Goes back from the last state, since the history may begin anywhere. Returns the blocks."""

    def source(record: Any, otherwise: str) -> int:
        frames = record.get("frames") or ()
        named = (f"{f['filename']}({f['line']}): {f['name']}" for f in frames)
        return capture.texts(innermost_own(each for each in named if ".py(" in each) or otherwise)

    live = {}  # by address: name, size and end
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                live[address] = source(block, _EARLIER), int(block["size"]), UNKNOWN
            address += block["size"]
    allocated = sum(size for _, size, _ in live.values())
    reserved = sum(int(segment["total_size"]) for segment in segments)
    rows, points, time = list[tuple[int, ...]](), list[tuple[int, ...]](), 0
    for number, event in reversed(list(enumerate(history, 1))):
        # Events of one microsecond keep their order.
        time = min(1000 * int(event.get("time_us", number)), time - 1 if points else 2**62)
        points.append((time, allocated, reserved))
        action, size = event["action"], int(event.get("size", 0))
        reserved -= _RESERVES.get(action, 0) * size
        if action == "free_completed":
            live[event["addr"]] = capture.texts(_EARLIER), (size := size + -size % _ROUNDING), time
            allocated += size
        elif action == "alloc" and event["addr"] in live:
            _, size, end = live.pop(event["addr"])
            rows.append((source(event, _NO_STACK), size, time, end, device))
            allocated -= size
        elif action == "oom":
            capture.other_warnings.append(f"a request for {size:,} bytes ran out of memory")
    first = max(time - 2000, 0)
    name = f"GPU {device}"
    capture.usage[name] = np.array([(first, allocated, reserved), *reversed(points)], USAGE)
    capture.usage_devices[name] = device
    if not history:
        capture.lower_bounds.add(name)
    return rows + [(named, size, UNKNOWN, end, device) for named, size, end in live.values()]
