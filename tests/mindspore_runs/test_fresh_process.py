"""In a new process, where no earlier call has met MindSpore's one-time fault under NumPy 2."""

from importlib.util import find_spec

import pytest

import trainprobe
from support.processes import python
from trainprobe.store.history import open_stored_history

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not find_spec("mindspore"), reason="needs MindSpore"),
]
SCRIPT = """
import contextlib, sys
import mindspore as ms, numpy as np, trainprobe

with eval(sys.argv[1]):
    ms.set_device("CPU")  # refused once a kernel has run
    ms._c_expression.disable_multi_thread()
    net = ms.nn.Dense(4, 8, weight_init="ones", bias_init="zeros")
    optimizer = ms.nn.SGD(net.trainable_params(), 0.1)
    step = ms.value_and_grad(net, None, optimizer.parameters)
    for _ in range(2):
        optimizer(step(ms.Tensor(np.ones((3, 4), "float32")))[1])
print(net.weight.asnumpy().tolist())
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fresh")
    (folder / "train.py").write_text(SCRIPT)
    alone = python("train.py", "contextlib.nullcontext()", cwd=folder).stdout

    def as_alone(*arguments):
        done = python(*arguments, cwd=folder)
        assert done.stdout == alone
        assert "NumPy" not in done.stderr and "Numpy" not in done.stderr
        assert "trainprobe" not in done.stderr
        return folder

    return as_alone


@pytest.mark.parametrize("options", ["", "check=True, tensors=True"])
def test_a_recording(run, options):
    folder = run("train.py", f"trainprobe.record(None, 'run', overwrite=True, {options})")
    assert trainprobe.find_nonfinite(folder / "run").status == "clean"


def test_a_monitor(run):
    options = "-o", "long", "--monitor", "--measures", "default,activations,signs,spectrum,moments"
    folder = run("-m", "trainprobe", "run", *options, "train.py", "contextlib.nullcontext()")
    (rank,) = open_stored_history(folder / "long").ranks.values()
    assert (rank.steps.tolist(), rank.problems) == ([0, 1], [])


def test_the_size_of_a_checkpoint(tmp_path):
    script = """
import mindspore as ms
from trainprobe.capture.disk import JobDisk, Spans
from trainprobe.capture.frameworks import MINDSPORE
net, sizes = ms.nn.Dense(4, 8), JobDisk(None, MINDSPORE, 1, Spans(), Spans())
optimizer = ms.nn.Adam(net.trainable_params())
sizes.measure(lambda: [net], [optimizer])
print(*sizes.checkpoint)
sizes.measure_process()
print(*sizes.checkpoint)
"""
    for line in python("-c", script, cwd=tmp_path).stdout.splitlines():
        weights, state, _ = map(int, line.split())
        assert (weights, state) == (160, pytest.approx(320, abs=32))  # with its counters
