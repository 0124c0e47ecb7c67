"""Text that a training is given reaches no file and no report. Every secret here is made up."""

import base64
import json
import re
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from torch import nn

import trainprobe
from support.dumping import debugging
from trainprobe.cli.main import main
from trainprobe.compat import dump_writer
from trainprobe.store import config as configs
from trainprobe.store import writer
from trainprobe.workers.isolated import Worker

MARK = "swordfish"
TEXT = f"the patient has {MARK}"


@torch.library.custom_op("leaks::scaled", mutates_args=())
def scaled(x: torch.Tensor, how: str) -> torch.Tensor:
    if how.endswith("!"):
        raise ValueError(f"cannot read {how}")
    return x * len(how)


def scaled_by(text, x):
    return x * sum(map(ord, text or "1"))


class Tagger(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.greeting = TEXT

    def forward(self, x, text=None, mode="mean", **others):
        return nn.functional.gelu(scaled_by(text, super().forward(x)), approximate="tanh")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tagger = Tagger()

    def forward(self, x, text):
        others = {"auth": ("me", MARK), "raw": TEXT.encode(), "by_text": {TEXT: x}}
        return self.tagger(x, text=text, password="swordfish", mode="mean", **others)


def step(text=TEXT):
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD([{"params": model.parameters(), "token": MARK, "about": TEXT}], 0.1)

    def run():
        model(torch.ones(2, 4), text).sum().backward()
        optimizer.step()

    return model, run


def train(folder, text=TEXT, **options):
    model, run = step(text)
    with trainprobe.record(model, folder, **options):
        run()


def dump(folder, text=TEXT):
    model, run = step(text)
    with debugging(Path(folder), "statistics", "mix") as debugger:
        debugger.start(model)
        run()
        debugger.stop()


@contextmanager
def in_plain_text():
    """Files are written as release 0.1 wrote them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer._Redactor, "__call__", lambda self, record, step: record)
        patch.setattr(configs, "redact_config", lambda config: config)
        patch.setattr(dump_writer, "may_hold_text", lambda text: False)
        patch.setattr(dump_writer, "redact_line", lambda line: line)
        yield


def contents(path):
    """With the compressed parts of a page."""
    files = [path] if (path := Path(path)).is_file() else filter(Path.is_file, path.rglob("*"))
    raw = b"".join(file.read_bytes() for file in files)
    for part in re.findall(rb'application/gzip"[^>]*>([^<]+)', raw):
        raw += zlib.decompress(base64.b64decode(part), 31)
    assert raw
    return raw.decode("latin-1")


def holds_text(text):
    return MARK in text or MARK.encode().hex() in text


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_holds_options_and_no_text():
    train("run")
    assert not holds_text(contents("run"))
    assert "mean" in contents("run/rank0.trainprobe") and "tanh" in contents("run/rank0.trainprobe")


def test_outputs_of_a_run_in_plain_text_hold_neither_text_nor_digests(capsys):
    with in_plain_text():
        train("old")
        train("other", f"another {MARK}")
    assert holds_text(contents("old"))
    for line in (
        "compare old other --html out/a.html --csv out/a.csv",
        "compare old other --json",
        "show old --html out/b.html --module *",
        *(f"show old --call {call} --json" for call in range(8)),
        "export old -o out/b.csv",
        "diff-config old other --html out/c.html",
    ):
        assert main(line.split()) != 2
    shown = contents("out") + capsys.readouterr().out
    assert "<hidden>" in shown and "<hidden:" not in shown and not holds_text(shown)
    assert main("export old --format msprobe -o dump".split()) == 0
    assert not holds_text(contents("dump"))


def test_hidden_text_is_still_compared():
    with in_plain_text():
        train("old")
    train("same")
    train("other", f"the patient had {MARK}")
    assert trainprobe.compare("old", "same").status == "identical"
    assert main(["diff-config", "old", "same"]) == 0
    for reference in "old", "same":
        verdict = trainprobe.compare(reference, "other")
        assert verdict.status == "diverged" and verdict.culprit.kind == "setting"
        assert "text is other text here" in str(verdict)


def test_a_batch_is_taken_over_under_a_key_that_is_text():
    for name, value, options in ("a", 1, {"save_start": True}), ("b", 2, {"start_from": "a"}):
        model, _ = step()
        with trainprobe.record(model.tagger, name, **options):
            model.tagger(torch.ones(4), by_text={TEXT: (given := torch.full((2,), value))})
    assert given.tolist() == [1, 1]


def test_dumps_hide_text_and_compare_with_plain_ones(capsys):
    with in_plain_text():
        dump("old")
    dump("new")
    dump("other", f"another {MARK}")
    assert holds_text(contents("old")) and not holds_text(contents("new"))
    assert trainprobe.compare("old", "new").culprit is None
    assert "is other text here" in str(trainprobe.compare("old", "other"))
    assert main("msprobe compare -tp other -gp old -o results".split()) == 0
    assert "<hidden " in contents("results") and not holds_text(contents("results"))
    assert main("export old --format msprobe -o copy".split()) == 0
    assert not holds_text(contents("copy"))
    copied, new = (next(Path(name).rglob("dump.json")).read_text() for name in ("copy", "new"))
    assert json.loads(copied) == json.loads(new)


def test_an_operator_is_not_replayed_without_its_text(monkeypatch, capsys):
    monkeypatch.setattr(Worker, "ask", lambda self, request: self._start()(request)[0])
    for name, options in ("run", {}), ("checked", {"check": True}):
        with trainprobe.record(None, name, tensors=True, **options), torch.no_grad():
            x = torch.linspace(0, 1, 8)
            nn.functional.gelu(scaled(x, TEXT) + scaled(x, "mean"), approximate="tanh")

    def results(run):
        main(["check", run, "--csv", "calls.csv", "--include", "scaled,gelu"])
        return re.findall(r'"(passed|unchecked)"', Path("calls.csv").read_text())

    assert sorted(results("run")) == ["passed", "passed", "unchecked"]
    assert "it takes text that the run hides" in capsys.readouterr().out
    assert results("checked") == ["passed"] * 3


def test_an_exception_does_not_repeat_hidden_text(capsys):
    def fail(folder):
        with trainprobe.record(None, folder), suppress(ValueError):
            scaled(torch.ones(2), f"{TEXT}!")

    fail("new")
    with in_plain_text():
        fail("old")
    assert holds_text(contents("old")) and not holds_text(contents("new"))
    main(["show", "old", "--step", "0"])
    assert "ValueError: <hidden>" in capsys.readouterr().out


def test_saved_text_is_compared_by_position_and_not_shown(capsys):
    for name, text in ("a", TEXT), ("b", TEXT.replace("has", "had")):
        with trainprobe.record(None, name) as run:
            run.save("answer", text)
    assert main("compare a b --saved-values --html out/a.html".split()) == 1
    assert main("show a --call 0 --html out/b.html".split()) == 0
    assert main("export a -o out/a.csv".split()) == 0
    printed = capsys.readouterr().out
    assert "element [14]" in printed and not holds_text(printed + contents("out"))
