"""`trainprobe run --profile`, on real processes."""

import io
import json
import re
import textwrap
from itertools import pairwise

import pytest
import torch

from support.processes import python, torchrun, warm
from trainprobe.capture.profiling import trace_file
from trainprobe.formats.profiles.sources import find_sources

pytestmark = warm

START = """\
import gc, os, sys, torch
from torch import nn
from torch.profiler import record_function

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))

    def forward(self, x):
        return self.blocks(x)

def batches(count):
    for number in range(count):
        with record_function(f"load {number}"):
            batch = torch.randn(2, 4)
        yield number, batch

def train(count, each=lambda number: None):
    for number, batch in batches(count):
        each(number)
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

torch.manual_seed(0)
model = Net()
optimizer = torch.optim.Adam(model.parameters())
"""
END = "\nprint([each.tolist() for each in model.parameters()])\n"
RUN = "-m", "trainprobe", "run", "--profile", "-o", "out"


@pytest.fixture
def run(tmp_path):
    def run(body, *options, check=True, start=START):
        (tmp_path / "train.py").write_text(start + textwrap.dedent(body) + END)
        return python(*RUN, *options, "train.py", cwd=tmp_path, check=check)

    return run


def read(folder, name="rank0.pt.trace.json"):
    return json.loads((folder / "out" / name).read_text())


def events(trace, kind, prefix=""):
    found = (e for e in trace["traceEvents"] if e.get("cat") == kind)
    return sorted((e for e in found if e["name"].startswith(prefix)), key=lambda e: e["ts"])


def end(event):
    return event["ts"] + event["dur"]


def steps_of(trace, prefixes=("load", "Optimizer.step")):
    """The annotations in each step. None lies across a step's edge."""
    marks = events(trace, "user_annotation", "ProfilerStep#")
    inner = events(trace, "user_annotation", prefixes)
    for edge in (at for mark in marks for at in (mark["ts"], end(mark))):
        assert not any(each["ts"] < edge < end(each) for each in inner)
    return {
        int(mark["name"].partition("#")[2]): [
            re.sub(r".*#|\.step", "", e["name"]) for e in inner if mark["ts"] <= e["ts"] < end(mark)
        ]
        for mark in marks
    }


def warnings_of(done):
    return re.findall(r"TrainprobeWarning: trainprobe: (.*)", done.stderr)


def files_in(folder):
    return sorted(path.name for path in (folder / "out").iterdir())


def test_the_trace_has_steps_lines_and_paths_and_the_training_is_the_same(run, tmp_path):
    done = run("""
        def each(number):
            gc.collect(0)
            with record_function('to "https://me:hunter2@example.com"'):
                pass
        callbacks = list(gc.callbacks)
        train(10, each)
        assert gc.callbacks == callbacks and sys.getprofile() is None
    """)
    assert done.stdout == python("train.py", cwd=tmp_path).stdout
    assert done.stderr.endswith(f"steps 5-7. Read it with: trainprobe profile {tmp_path}/out\n")
    assert not warnings_of(done) and files_in(tmp_path) == ["rank0.pt.trace.json"]
    trace = read(tmp_path)
    assert steps_of(trace) == {step: [f"load {step}", "Adam"] for step in (5, 6, 7)}
    for before, after in pairwise(events(trace, "user_annotation", "ProfilerStep#")):
        assert not [e for e in events(trace, "cpu_op") if end(before) < e["ts"] < after["ts"]]
    assert len(trace["trainprobe"]["plain_step_us"]) == 2
    assert trace["trainprobe"]["modules"] == {
        **{"Net_0": "Net", "Sequential_0": "blocks", "Dropout_0": "blocks.1"},
        **{"Linear_0": "blocks.0", "Linear_1": "blocks.2"},
    }
    line = START.splitlines().index("        return self.blocks(x)") + 1
    lines = events(trace, "source_line", f"train.py({line}): forward")
    spans = [[e[key] for key in ("pid", "tid", "ts", "dur")] for e in lines]
    for call in events(trace, "python_function", "nn.Module: Sequential_0"):
        assert [call[key] for key in ("pid", "tid", "ts", "dur")] in spans
    assert not events(trace, "source_line", ("torch", "trainprobe", "contextlib", "<"))
    frames = events(trace, "python_function")
    assert not [e["name"] for e in frames if e["name"].startswith("trainprobe/")]
    ids = {e["args"].get("Python id") for e in frames}
    assert {e["args"].get("Python parent id") for e in frames} <= {*ids, None}
    assert "hunter2" not in json.dumps(trace) and events(trace, "cpu_instant_event", "[memory]")
    if "record_python_gc_info" in torch._C._profiler._ExperimentalConfig.__init__.__doc__:
        assert events(trace, "python_function", "Python GC")


def test_optimizers_accumulated_batches_and_skipped_updates_share_a_step(run, tmp_path):
    body = """
        other = torch.optim.SGD(model.blocks[2].parameters())
        optimizer = torch.optim.Adam(model.blocks[0].parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        scaler = torch.amp.GradScaler("cpu")
        for number, batch in batches(16):
            factor = float("inf") if number in (0, 6) else 1.0
            scaler.scale(model(batch).sum() * factor).backward()
            if number % 2:
                scaler.step(optimizer), scaler.step(other), scaler.update(), model.zero_grad()
    """
    run(body, "--steps", "2-3,5")
    first, second = (read(tmp_path, name) for name in files_in(tmp_path))
    assert steps_of(first) == {2: ["load 4", "load 5", "Adam", "SGD"], 3: ["load 6", "load 7"]}
    assert steps_of(second) == {5: ["load 10", "load 11", "Adam", "SGD"]}
    assert len({(each.rank, each.worker) for each in find_sources(tmp_path / "out")}) == 1


@pytest.mark.heavy
def test_an_optimizer_that_is_made_anew_in_each_step(run, tmp_path):
    body = """
        for number, batch in batches(5):
            model(batch).sum().backward()
            torch.optim.SGD(model.parameters()).step()
    """
    run(body, "--steps", "2-3")
    assert steps_of(read(tmp_path)) == {2: ["load 2", "SGD"], 3: ["load 3", "SGD"]}


@pytest.mark.parametrize(
    ("body", "steps", "said"),
    [
        ("train(7)", [5, 6], "profiled steps 5-6."),
        ("train(9, lambda number: 1 / (number - 5))", [5], "profiled step 5."),
        ("train(5)", [], "ended after steps 0-4. Give --steps 2-4"),
        ("train(4)", [], "ended after steps 0-3. Give --steps 2-3"),
        ("model(torch.ones(4))", [], "the whole script is step 0. Give --steps 0"),
    ],
    ids=["ends", "raises", "ends before", "ends in warm-up", "no update"],
)
@pytest.mark.heavy(but={"steps": [[5, 6], [5]]})
def test_a_script_that_ends_early(run, tmp_path, body, steps, said):
    done = run(body, check=False)
    assert said in done.stderr and done.returncode == ("ZeroDivisionError" in done.stderr)
    assert list(steps_of(read(tmp_path))) == steps if steps else not files_in(tmp_path)


def test_inference_is_step_0_and_an_earlier_profile_is_kept(run, tmp_path):
    body = "for _, batch in batches(3): model(batch)"
    run(body, "--steps", "0")
    assert steps_of(read(tmp_path)) == {0: ["load 1", "load 2"]}
    done = run(body, check=False)
    assert done.returncode and "--overwrite" in done.stderr and files_in(tmp_path)
    assert "Give --steps 0" in run(body, "--overwrite").stderr and not files_in(tmp_path)


@pytest.mark.parametrize(
    ("start", "options", "said"),
    [("import mindspore", [], "mindspore.profiler"), (START, ["--steps", "5-"], "a last step")],
    ids=["MindSpore", "no end"],
)
def test_refusals(run, tmp_path, start, options, said):
    done = run("", *options, start=start, check=False)
    assert done.returncode == 2 and said in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("first", [2, 4, 6])
@pytest.mark.heavy(but={"first": [6]})
def test_the_scripts_own_profiler_goes_first(run, tmp_path, first):
    done = run(f"""
        own = torch.profiler.profile(with_stack=True)
        train(9, lambda number: number == {first} and own.start())
        own.stop()
        assert sum(e.name.startswith("Optimizer.step") for e in own.events()) == 9 - {first}
    """)
    [warning] = warnings_of(done)
    assert "a profiler of its own" in warning
    assert list(steps_of(read(tmp_path))) == [5] if first == 6 else not files_in(tmp_path)


FAULTS = {
    "full disk": "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))",
    "reserve": "os.environ['TRAINPROBE_DISK_RESERVE'] = '1000TB'",
    "warm-up": "torch.profiler.profile.prepare_trace = lambda self: 1 / 0",
    "start": "torch.profiler.profile.add_metadata_json = lambda *_: 1 / 0",
    "cProfile": "import cProfile; cProfile.Profile().enable()",
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.heavy(but={"fault": ["full disk"]})
def test_a_failure_is_one_warning(run, tmp_path, fault):
    done = run(f"{FAULTS[fault]}\ntrain(12)\nassert not torch.autograd._profiler_enabled()")
    [warning] = warnings_of(done)
    assert warning.startswith("nothing was profiled") and not files_in(tmp_path)


@pytest.mark.heavy
def test_without_the_event_tree_the_trace_is_still_saved(run, tmp_path):
    run("del torch._C._autograd._ProfilerResult.experimental_event_tree\ntrain(8)")
    trace = read(tmp_path)
    assert list(steps_of(trace)) == [5, 6, 7] and not events(trace, "source_line")


@pytest.mark.heavy
@pytest.mark.parametrize("compiled", ["model", "optimizer.step", "iteration"])
def test_nothing_is_compiled_again(run, tmp_path, compiled):
    done = run(f"""
        from torch._dynamo.utils import counters
        def iteration(batch):
            model(batch).sum().backward()
            optimizer.step()
        {compiled} = torch.compile({compiled}, backend="aot_eager")
        for number, batch in batches(10):
            iteration(batch)
            print(counters["stats"]["unique_graphs"], counters["frames"]["total"])
    """)
    assert done.stdout == python("train.py", cwd=tmp_path).stdout
    trace = read(tmp_path)
    assert steps_of(trace, "load") == {step: [f"load {step}"] for step in (5, 6, 7)}


@pytest.mark.heavy
def test_updates_inside_backward_on_another_thread(run, tmp_path):
    run("""
        import threading
        for weight in model.parameters():
            own = torch.optim.SGD([weight])
            weight.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
        def work():
            for number, batch in batches(10):
                model(batch).sum().backward()
        (thread := threading.Thread(target=work)).start()
        thread.join()
    """)
    assert steps_of(read(tmp_path), "Optimizer.step") == {step: ["SGD"] * 4 for step in (5, 6, 7)}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("count", "wait", "steps"), [(7, "thread.join()", [5, 6]), (9, "begun.wait()", [5, 6, 7])]
)
def test_a_thread_or_the_script_ends_amid_the_steps(run, tmp_path, count, wait, steps):
    done = run(f"""
        import threading, time
        begun = threading.Event()
        def each(number):
            if number == 6:
                begun.set(), time.sleep(0.3)
        (thread := threading.Thread(target=train, args=[{count}, each])).start()
        {wait}
    """)
    assert list(steps_of(read(tmp_path))) == steps and "Read it with" in done.stderr


@pytest.mark.heavy
def test_a_loaders_worker_that_forks_amid_the_steps_is_not_profiled(run, tmp_path):
    run("""
        def collate(rows):
            return sys.getprofile() is None and len(gc.callbacks) == count
        count = len(gc.callbacks)
        loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate)
        train(9, lambda number: number == 6 and list(loader) != [True] and 1 / 0)
    """)
    assert list(steps_of(read(tmp_path))) == [5, 6, 7]


RANKS = """
def work(rank, size):
    global model
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/group", None, size, rank)
    model = nn.parallel.DistributedDataParallel(model)
    train(9)
    torch.distributed.destroy_process_group()
"""


@pytest.mark.heavy
def test_torchrun_with_chosen_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(f"{START}{RANKS}work(int(os.environ['RANK']), 2)")
    done = torchrun(2, tmp_path, *RUN, "--ranks", "1", "train.py")
    assert files_in(tmp_path) == ["rank1.pt.trace.json"] and not warnings_of(done)
    trace = read(tmp_path, "rank1.pt.trace.json")
    assert trace["distributedInfo"]["rank"] == 1 and done.stderr.count("Read it with") == 1
    modules = trace["trainprobe"]["modules"]
    assert modules["Linear_0"] == "blocks.0" and modules["DistributedDataParallel_0"] == "Net"


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.heavy(but={"method": ["fork"]})
def test_ranks_that_the_script_starts(run, tmp_path, method):
    done = run(f"""
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method={method!r})
    """, start=f"{START}def work(rank): train(9)\n")  # fmt: skip
    assert files_in(tmp_path) == ["rank0.pt.trace.json", "rank1.pt.trace.json"]
    assert done.stderr.count("Read it with") == 1 and not warnings_of(done)


# The signatures are torch_npu's. It prints what a real one would collect.
NPU_PROFILER = """
import os, types
from torch.profiler import schedule

ProfilerActivity = types.SimpleNamespace(CPU="CPU", NPU="NPU")
ProfilerLevel = types.SimpleNamespace(Level1="Level1")
AiCMetrics = types.SimpleNamespace(ArithmeticUtilization="Arithmetic")
ExportType = types.SimpleNamespace(Text="text")

def _ExperimentalConfig(profiler_level, aic_metrics, export_type):
    return profiler_level, aic_metrics, export_type

def tensorboard_trace_handler(dir_name=None, worker_name=None):
    return lambda: os.mkdir(f"{dir_name}/{worker_name}_20260101000000000_ascend_pt")

class profile:
    def __init__(self, *, activities, schedule, on_trace_ready, record_shapes, profile_memory,
                 with_stack, with_modules, experimental_config):
        self.schedule, self.ready, self.step_num = schedule, on_trace_ready, 0
        print(*activities, *experimental_config)

    def start(self): pass
    def stop(self): pass
    def add_metadata_json(self, key, value): pass

    def step(self):
        action = self.schedule(self.step_num).name
        if action != "NONE":
            print(action, self.step_num)
        if action == "RECORD_AND_SAVE":
            self.ready()
        self.step_num += 1
"""


def test_torch_npu_has_its_own_profiler(run, tmp_path):
    (package := tmp_path / "torch_npu").mkdir()
    (package / "__init__.py").write_text("from . import npu, profiler")
    (package / "npu.py").write_text("is_initialized = lambda: True")
    (package / "profiler.py").write_text(NPU_PROFILER)
    done = run("import torch_npu\ntrain(5, print)", "--steps", "2-3")
    assert done.stdout.splitlines()[:-1] == [
        *("0", "CPU NPU Level1 Arithmetic text", "1", "WARMUP 1"),
        *("2", "RECORD 2", "3", "RECORD_AND_SAVE 3", "4"),
    ]
    assert "profiled steps 2-3" in done.stderr
    run("", "--overwrite")
    assert not files_in(tmp_path)


def test_a_trace_is_copied_alike_in_pieces_of_any_size(tmp_path, monkeypatch):
    with torch.profiler.profile(with_stack=True) as profiler:
        torch.nn.Linear(2, 2)(torch.ones(2))
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    copies = set()
    for size in 1 << 20, 701:
        monkeypatch.setattr(trace_file, "_PIECE", size)
        trace_file.copy_trace(tmp_path / "trace.json", copy := io.BytesIO(), "a.json", {}, {}, {})
        copies.add(copy.getvalue())
    [copied] = map(json.loads, copies)
    original = json.loads((tmp_path / "trace.json").read_text())
    assert copied == original | {"trainprobe": {}, "traceName": "a.json"}


def test_a_frame_with_a_garbled_name_leaves_valid_json(tmp_path):
    with torch.profiler.profile(with_stack=True) as profiler:
        torch.nn.Linear(2, 2)(torch.ones(2))
    profiler.export_chrome_trace(str(path := tmp_path / "trace.json"))
    path.write_bytes(path.read_bytes().replace(b": forward", b': \xe7"\x01\n\\'))
    trace_file.copy_trace(path, copy := io.BytesIO(), "a.json", {}, {}, {})
    assert events(json.loads(copy.getvalue()), "python_function", "torch/nn/modules/linear.py")
