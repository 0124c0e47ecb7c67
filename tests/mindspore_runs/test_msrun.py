"""`trainprobe run` under msrun, with two processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trainprobe
from trainprobe.store.reader import open_run

# msrun's processes listen on addresses of their own choice, so they get a network with only lo.
# Its scheduler often misses that a worker has left, so the workers alone are waited for.
MSRUN = """
import fcntl, os, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # bring it up
from mindspore.parallel.cluster.run import main
main()
os.wait(), os.wait(), os._exit(0)
"""
CLUSTER = "--worker_num=2 --local_worker_num=2 --master_addr=127.0.0.1".split()


@pytest.mark.heavy
def test_an_unedited_script_is_recorded_on_two_ranks(tmp_path):
    pytest.importorskip("mindspore", reason="needs MindSpore: install the mindspore extra")
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs `unshare --net`, to keep msrun off the network")
    script, command = Path(__file__).with_name("two_ranks.py"), Path(sys.executable).parent
    record = [command / "trainprobe", "run", "-o", "run", "--seed", "0", script, "poisoned"]
    done = subprocess.run(
        [*unshare, sys.executable, "-c", MSRUN, *CLUSTER, *record],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{command}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    logs = "".join(path.read_text() for path in sorted(tmp_path.glob("worker_*.log")))
    assert done.returncode == 0 and logs.count("has ended") == 2, logs + done.stderr
    assert "trainprobe:" not in logs

    run = open_run(tmp_path / "run")
    assert [run.processes[rank].step_numbers for rank in (0, 1)] == [[0, 1], [0, 1]]
    steps = [run.step(rank, 0) for rank in (0, 1)]
    patterns = ["all_reduce", "all_reduce", "all_gather", "broadcast", "all_reduce"]
    assert [[each.pattern for each in step.transfers] for step in steps] == [patterns] * 2
    received = [[s.values[t.received[0]].fingerprint for t in s.transfers] for s in steps]
    assert received[0] == received[1] and all(received[0])
    culprit = trainprobe.find_nonfinite(tmp_path / "run").culprit
    assert (culprit.rank, culprit.file) == (1, str(script))
