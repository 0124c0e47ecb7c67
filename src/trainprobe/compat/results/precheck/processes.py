"""Runs dumped calls in worker processes, which alone import PyTorch."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from trainprobe.compat.results.precheck.calls import ApiCall, Replayed, Way, skipped
from trainprobe.schema.errors import TrainprobeError
from trainprobe.workers.isolated import Lost, Serve, Worker, ask_all

_Request = tuple[ApiCall, Way]


def replay_all(
    requests: Sequence[_Request], devices: Sequence[str], timeout: float
) -> Generator[Replayed, None, None]:
    """Yields the results in order. There is a process for each of `devices`."""
    imports = requests[0][1].imports if requests else ()
    workers = [Worker(partial(_start, each, imports), timeout, len(devices)) for each in devices]
    with closing(ask_all(workers, requests, in_order=True)) as results:
        for (call, _), result in results:
            yield skipped(call, result.reason) if isinstance(result, Lost) else result


def _start(device: str, imports: tuple[str, ...]) -> Serve[_Request, Replayed]:
    try:
        from trainprobe.compat.results.precheck import worker
    except ImportError as error:
        raise TrainprobeError(
            f"running a dump's calls needs PyTorch, which cannot be imported ({error}). "
            "Install it with `pip install torch`."
        ) from None
    worker.prepare(device, imports)
    return lambda request: worker.replay(request[0], replace(request[1], device=device))
