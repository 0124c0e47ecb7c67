"""The answer is the same in this process, in a pool, and on a cluster that loses a worker."""

import os
import signal
import socket
import threading
import time

import many_ranks
import pytest

import trainprobe
from support.checks import command


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    reference, suspect, faulty = many_ranks.generate(tmp_path_factory.mktemp("many"), 48, 400)
    verdict = trainprobe.compare(reference, suspect, workers=1)
    assert (verdict.culprit.rank, verdict.further) == (faulty, ())
    return reference, suspect, verdict.to_dict()


def test_local_processes(pair, capsys):
    reference, suspect, expected = pair
    assert trainprobe.compare(reference, suspect, workers=2).to_dict() == expected
    assert trainprobe.find_nonfinite(suspect, workers=2).status == "clean"
    assert command(capsys, "ranks", reference, "--workers", 2)[0] == 0


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
def test_cluster_that_loses_a_worker(pair, capsys):
    distributed = pytest.importorskip("distributed", reason="needs the extra trainprobe[dask]")
    reference, suspect, expected = pair
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, worker_dashboard_address="127.0.0.1:0", **loopback
    ) as cluster:
        victim, done_when_killed = cluster.workers[0].pid, []

        def finished():
            prefixes = list(cluster.scheduler.task_prefixes.values())
            return sum(prefix.state_counts["memory"] for prefix in prefixes)

        def kill_midway():
            deadline = time.monotonic() + 120
            while finished() < 10 and time.monotonic() < deadline:
                time.sleep(0.005)
            os.kill(victim, signal.SIGKILL)
            done_when_killed.append(finished())

        killer = threading.Thread(target=kill_midway)
        killer.start()
        address = cluster.scheduler_address
        found = command(capsys, "compare", reference, suspect, "--scheduler", address)
        killer.join()
    assert 10 <= done_when_killed[0] < 48
    assert found == (1, expected)


def test_scheduler_that_does_not_answer(pair, monkeypatch):
    pytest.importorskip("distributed", reason="needs the extra trainprobe[dask]")
    monkeypatch.setattr("trainprobe.workers.executor._CONNECT_SECONDS", 0.5)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(trainprobe.TrainprobeError, match="cannot reach a Dask scheduler"):
            trainprobe.compare(*pair[:2], scheduler=address)
