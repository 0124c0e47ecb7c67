"""Whatever writes: nothing is writable by all, and no planted link is followed."""

import json
import os
import shutil
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from accidents.training import train

import trainprobe
from support.captures import gpu_job
from support.dumping import Net, batch, debugging, dump
from support.monitored import EVERYTHING, monitored, trainer, written
from trainprobe import TrainprobeError, compat
from trainprobe.cli.main import main
from trainprobe.compat.pytorch import seeding
from trainprobe.store.atomic import atomic_output, write_text
from trainprobe.store.job_warnings import is_first_to_warn
from trainprobe.workers.isolated import Worker

RULES = {"rules": [{"rule_name": "AnomalyNan", "args": {"threshold": 0}}], "dump": True}
# Each runs in an empty folder, and `..` holds the inputs.
COMMANDS = [
    "compare ../run ../run --html page.html --csv a.csv --xlsx a.xlsx",
    "nan ../run --html page.html",
    "ranks ../run --html page.html",
    "show ../run --tensor 3 -o tensor.npy --html page.html",
    "view ../run --html new/page.html",
    "check ../run --include tanh -o . --csv calls.csv",
    "repro ../run --call 16 --no-shrink --overwrite -o script.py",
    "export ../run -o run.parquet",
    "trend ../history --sqlite trend.db --html page.html",
    "diff-config ../run ../run --html page.html",
    "diff-weights ../weights.pt ../weights.pt --html page.html --csv pairs.csv",
    "profile ../captures -o . --html page.html",
    "msprobe compare -tp ../dump -gp ../dump -o . --xlsx",
    "msprobe compare -tp ../dump/step0 -gp ../dump/step0 -o . -da",
    "msprobe nan_analyze -i ../dump -o .",
    "msprobe graph -tp ../dump -o .",
    "msprobe parse -d ../dump -t npy -o .",
    "msprobe run_ut -api_info ../dump -config ../relu.json -o .",
    "msprobe op_generate -i ../script.json -o .",
    "msprobe config_check -d -o pack.zip",
    "msprobe config_check -c ../run ../run -o .",
    "msprobe config_check -c ../weights.pt ../weights.pt -o .",
    "msprobe data2db --data ../monitored --db .",
]
EXPORTS = ["export ../run --format msprobe -o new/dump", "export ../dump --format msprobe -o dump"]


def record_with_dump(out):
    with trainprobe.record(None, out, tensors=True, overwrite=True):
        dump(out, "tensor", "L0")
    is_first_to_warn(out, "a warning")


def monitor_with_alert(out):
    model, optimizer, step = trainer()
    options = {"csv_log": True, "tensorboard": True, "record_on_alert": 1, "overwrite": True}
    with trainprobe.monitor(model, optimizer, out, **options):
        step()
        model.last.bias.data.fill_(torch.nan)
        step(3)


def check_apis(out):
    with debugging(out, "acc_check", "L1", white_list=["relu"]) as debugger:
        debugger.start()
        torch.relu(batch())
        debugger.stop()


def probe_gradients(out):
    model, _, step = trainer()
    with debugging(out, "grad_probe") as debugger:
        debugger.monitor(model)
        step()
    compat.GradComparator.compare_distributed(out.parent / "probed", out.parent / "probed", out)


def monitor_v2(out):
    config = {"output_dir": str(out), "monitors": {"weight_grad": {}}}
    (model, optimizer, step), path = trainer(), written(out.parent / "v2.json", config)
    (monitor := compat.TrainerMonitorV2(path)).start(model, optimizer)
    step()
    monitor.stop()


def save_values(out):
    compat.SingleSave(out).save_ex({"x": batch()}, 0)
    compat.SingleSave.save_config({})
    compat.SingleComparator.compare(out.parent / "saved", out.parent / "saved", out)


def list_draws(out):
    try:
        compat.random_save(out)
        torch.rand(1)
    finally:
        seeding._draws.log = None
        seeding._draws.follow()


FUNCTIONS = {
    "record": record_with_dump,
    "monitor": monitor_with_alert,
    "save_setup": lambda out: trainprobe.save_setup(out, Net()),
    "acc_check": check_apis,
    "TrainerMon": lambda out: monitored(out, 2, alert=RULES, print_struct=True, **EVERYTHING),
    "TrainerMonitorV2": monitor_v2,
    "grad_probe": probe_gradients,
    "csv2tensorboard": lambda out: compat.csv2tensorboard_by_step(
        out.parent / "monitored", output_dirpath=out
    ),
    "SingleSave": save_values,
    "random_save": list_draws,
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    train("tensors", root / "run", 1)
    train("monitor", root / "history")
    dump(root / "dump", "tensor", "L1", list=["relu"])
    monitored(root / "monitored", wg_distribution=True)
    gpu_job(root / "captures", 2)
    torch.save(Net().state_dict(), root / "weights.pt")
    written(root / "relu.json", {"white_list": ["relu"]})
    written(root / "script.json", {"dump_json_path": "../dump", "api_name": "Functional.relu.0"})
    compat.SingleSave(root / "saved").save({"x": batch()})
    model, _, step = trainer()
    with debugging(root / "probed", "grad_probe") as debugger:
        debugger.monitor(model)
        step()
    return root


@pytest.fixture
def out(inputs, tmp_path, monkeypatch):
    """Replays run in this process, which has imported PyTorch already."""
    monkeypatch.setattr(Worker, "ask", lambda self, request: self._start()(request)[0])
    (folder := inputs / tmp_path.name).mkdir()
    monkeypatch.chdir(folder)
    before = os.umask(0)
    yield folder
    os.umask(before)


def state_of(folder):
    found = {path: path.stat() for path in folder.rglob("*")}
    return {path: (each.st_mtime_ns, each.st_mode, each.st_ino) for path, each in found.items()}


@contextmanager
def moved_behind_links(paths, elsewhere):
    elsewhere.mkdir()
    for number, path in enumerate(paths):
        path.symlink_to(shutil.move(path, elsewhere / str(number)))
    before = state_of(elsewhere)
    yield
    assert state_of(elsewhere) == before
    for path in filter(Path.is_symlink, paths):  # a name with a time is not used again
        path.unlink()


def assert_writes_safely(write, out, elsewhere, again=True):
    def own_paths():
        return [path for path in out.rglob("*") if path.name not in ("config.json", "new")]

    write()
    assert any(path.is_file() for path in own_paths())
    modes = {path: path.stat().st_mode for path in out.rglob("*") if path.name != "config.json"}
    assert [path for path, mode in modes.items() if mode & stat.S_IWOTH] == []
    assert not list(out.rglob("*.partial"))
    depths = {len(path.parts) for path in own_paths() if path.is_dir()}
    for depth in [None, *sorted(depths, reverse=True)] * again:
        is_chosen = Path.is_file if depth is None else Path.is_dir
        paths = [p for p in own_paths() if is_chosen(p) and depth in (None, len(p.parts))]
        with moved_behind_links(paths, elsewhere / str(depth)):
            write()


@pytest.mark.parametrize("command", COMMANDS + EXPORTS)
def test_command(out, tmp_path, command, capsys):
    def write():
        assert main(command.split()) != 2, capsys.readouterr().err

    # These refuse a place that is taken.
    assert_writes_safely(write, out, tmp_path, command not in EXPORTS and "op_gen" not in command)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.filterwarnings("ignore::trainprobe.TrainprobeWarning")
def test_function(out, tmp_path, name):
    assert_writes_safely(lambda: FUNCTIONS[name](out), out, tmp_path)


def test_failure_leaves_the_earlier_file(tmp_path):
    path = write_text(tmp_path / "table.csv", "earlier")
    with pytest.raises(KeyboardInterrupt), atomic_output(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


def test_private_file_stays_private(tmp_path):
    (path := tmp_path / "page.html").touch(0o600)
    assert stat.S_IMODE(write_text(path, "new").stat().st_mode) == 0o600


def test_link_at_the_scratch_name_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "urandom", bytes)
    victim = write_text(tmp_path / "victim", "kept")
    (tmp_path / f".page.html.{'0' * 12}.partial").symlink_to(victim)
    with pytest.raises(TrainprobeError, match="cannot write"):
        write_text(tmp_path / "page.html", "new")
    assert victim.read_text() == "kept"


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_only_a_plain_file_is_replaced(tmp_path, make):
    make(tmp_path / "taken")
    with pytest.raises(TrainprobeError, match="Give a file's name"):
        write_text(tmp_path / "taken", "new")
    assert not (tmp_path / "taken").is_file()


def test_failed_export_leaves_no_steps(inputs, tmp_path):
    run = shutil.copytree(inputs / "run", tmp_path / "run")
    shutil.rmtree(run / "rank0.tensors")
    export = ["export", str(run), "--format", "msprobe", "-o", str(tmp_path / "dump")]
    assert (main(export), list((tmp_path / "dump").iterdir())) == (2, [])
    export[1] = str(inputs / "run")
    assert main(export) == 0
    folder = json.loads((tmp_path / "dump/step0/rank0/dump.json").read_text())["dump_data_dir"]
    assert any(Path(folder).iterdir())
