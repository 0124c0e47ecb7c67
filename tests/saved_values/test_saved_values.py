import csv
import json
import random

import numpy as np
import openpyxl
import pytest
import torch

import trainprobe
from support.checks import command
from support.paths import SHARED_SAMPLES
from trainprobe.cli.main import main
from trainprobe.compat import SingleComparator, SingleSave

SAMPLE = SHARED_SAMPLES / "msprobe" / "26.2.0" / "single_save"
needs_sample = pytest.mark.skipif(not SAMPLE.is_dir(), reason="needs the samples in ../shared")


def single_save(folder, steps):
    SingleSave(folder)
    for micro_steps in steps:
        for values in micro_steps:
            SingleSave.save(values)
        SingleSave.step()
    return folder


def recorded(folder, steps):
    with trainprobe.record(None, folder) as run:
        for micro_steps in steps:
            for values in micro_steps:
                for key, value in values.items():
                    run.save(key, value)
            run.step()
    return folder


def rollouts():
    torch.manual_seed(0)

    def one():
        tokens, log_probs = torch.randint(50_000, (3, 8)), -torch.rand(3, 8)
        extra = {"reward": 0.5, "prompt_ids": [[1, 2, 3], [4, 5]]}
        return {"responses": tokens, "log_probs": log_probs, "batch": extra}

    return [[one(), one()] for _ in range(3)]


@pytest.mark.parametrize("keep", [single_save, recorded])
def test_the_first_differing_token(tmp_path, capsys, keep):
    reference, steps = single_save(tmp_path / "a", rollouts()), rollouts()
    assert command(capsys, "compare", reference, keep(tmp_path / "b", steps))[0] == 0
    steps[1][1]["responses"][2, 5:] += 1
    steps[1][0]["log_probs"] -= 0.5
    steps[2][0]["responses"][0, 0] += 1
    suspect, table = keep(tmp_path / "c", steps), f"--parquet={tmp_path}/all.parquet"
    code, answer = command(capsys, "compare", reference, suspect, table)
    found = [answer["culprit"][key] for key in ("op", "step", "rank", "micro_step", "first")]
    assert (code, found) == (1, ["responses", 1, 0, 1, [2, 5]])
    steps[0][0]["batch"]["prompt_ids"][1] = [4, 6, 7]
    main(["compare", str(reference), str(keep(tmp_path / "d", steps))])
    assert "prompt_ids.1: the first differing token, position 1, is 6" in capsys.readouterr().out


@pytest.mark.parametrize("keep", [single_save, recorded])
@pytest.mark.parametrize("values", [(0.5, 0.505), ("yes", "yet"), ([1, 2], [1, 2, 3])])
def test_plain_values(tmp_path, capsys, keep, values):
    a, b = (keep(tmp_path / str(i), [[{"x": x}]]) for i, x in enumerate(values))
    assert [command(capsys, "compare", a, other, "--saved-values")[0] for other in (a, b)] == [0, 1]


def rollout_and_training(folder, dtype):
    """Decoding with a cache, at right and at wrong positions, and one pass over the whole text."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=200, num_hidden_layers=1, initializer_range=0.1, **sizes
    )
    model, tokens = transformers.LlamaForCausalLM(config).to(dtype), torch.randint(200, (4, 10))

    def chosen(logits):
        return logits.float().log_softmax(-1).gather(-1, tokens[:, 4:, None])[..., 0]

    def decoded(offset):
        outputs = [model(tokens[:, :4], use_cache=True)]
        for at in range(4, 9):
            given = {"past_key_values": outputs[-1].past_key_values}
            outputs.append(
                model(tokens[:, [at]], position_ids=torch.tensor([[at + offset]]), **given)
            )
        return chosen(torch.stack([each.logits[:, -1] for each in outputs], 1))

    with torch.no_grad(), trainprobe.record(model, folder) as run:
        values = {"rollout_log_probs": decoded(0), "shifted_log_probs": decoded(1)}
        model.set_attn_implementation("eager")
        logits = model(tokens).logits[:, 3:-1]
        values |= {"log_probs": chosen(logits), "hot_log_probs": chosen(logits / 0.7)}
        values["mask"] = torch.ones(4, 6)
        values["mask"][0, 4:] = values["rollout_log_probs"][0, 4:] = 0
        for key, value in values.items():
            run.save(key, value)
    return values


@pytest.mark.heavy(but={"dtype": [torch.bfloat16]})
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rollout_against_training(tmp_path, capsys, dtype):
    values = rollout_and_training(tmp_path, dtype)

    def gap(key, *more):
        pair = f"--pair={key}=rollout_log_probs"
        return command(capsys, "compare", tmp_path, tmp_path, pair, *more)

    code, answer = gap("log_probs", "--mask=mask")
    exact = (values["log_probs"] - values["rollout_log_probs"])[values["mask"] > 0].abs().mean()
    assert (code, answer["status"]) == (0, "rounding")
    assert answer["values"][0]["gap"]["mean_abs"] == pytest.approx(exact.item(), rel=1e-5)
    assert gap("hot_log_probs", "--mask=mask")[0] == gap("log_probs")[0] == 1
    assert gap("shifted_log_probs", "--mask=mask")[0] == 1
    assert gap("log_probs", "--mask=mask", "--max-gap=1e-9")[0] == 1
    assert "Choose from" in gap("logprobs")[1]["error"]


@pytest.mark.parametrize("keep", [single_save, recorded])
def test_gap_of_unknown_precision_passes_only_if_it_is_accepted(tmp_path, capsys, keep):
    chances = -torch.rand(4, 12, generator=torch.Generator().manual_seed(0)) - 1
    run = keep(tmp_path / "run", [[{"log_probs": chances, "old_log_probs": chances + 0.006}]])
    arguments = "compare", run, run, "--pair=log_probs=old_log_probs"
    assert command(capsys, *arguments)[0] == 3
    assert command(capsys, *arguments, "--max-gap=0.05")[0] == 0


@pytest.mark.parametrize(
    ("key", "change", "status"),
    [
        ("advantages", lambda x: x.bfloat16(), "rounding"),
        ("advantages", lambda x: x * (1 + 2e-7), "rounding"),
        ("advantages", lambda x: x * 1.001, "diverged"),
        ("advantages", lambda x: x.bfloat16().index_fill(0, torch.tensor(7), -2), "diverged"),
        ("advantages", lambda x: x[:-1], "diverged"),
        ("log_prob", lambda x: x.bfloat16(), "rounding"),
        ("log_prob", lambda x: x - 0.01, "inconclusive"),
        ("log_prob", lambda x: x - 0.2, "diverged"),
        ("log_prob", lambda x: x.index_fill(0, torch.tensor(7), -5), "diverged"),
        ("log_prob", lambda x: x.index_fill(0, torch.tensor(7), torch.nan), "diverged"),
    ],
)
def test_numbers(tmp_path, capsys, key, change, status):
    x = -torch.rand(100_000, generator=torch.Generator().manual_seed(0))
    a, b = (
        single_save(tmp_path / "a", [[{key: x}]]),
        single_save(tmp_path / "b", [[{key: change(x)}]]),
    )
    assert command(capsys, "compare", a, b)[1]["status"] == status
    assert SingleComparator.compare(a, b, tmp_path / "out").status == status


def test_what_is_missing_or_damaged_does_not_pass(tmp_path, capsys):
    a = single_save(tmp_path / "a", rollouts())
    answer = command(capsys, "compare", a, single_save(tmp_path / "b", rollouts()[:2]))[1]
    assert answer["status"] == "inconclusive" and "step 2" in answer["gaps"][0]
    a, b = (single_save(tmp_path / side, [[{"x": [torch.ones(2)] * 2}]]) for side in "cd")
    chance = random.Random(0)
    for file in sorted(b.rglob("x.*"))[1:]:
        whole = file.read_bytes()
        for attempt in range(30):
            damaged, is_cut = bytearray(whole), attempt % 5 == 0
            damaged[chance.randrange(len(whole))] = chance.randrange(256)
            file.write_bytes(whole[: chance.randrange(len(whole))] if is_cut else damaged)
            assert command(capsys, "compare", a, b)[0] in ((3,) if is_cut else (0, 1, 3))
        file.write_bytes(whole)
    next(b.rglob("x.1.npy")).unlink()
    assert command(capsys, "compare", b, b)[0] == 3


def test_saving_leaves_the_training_alone(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    x, state = torch.ones(3, requires_grad=True), torch.get_rng_state()
    loop = []
    loop.append(loop)
    saver = SingleSave(folder := tmp_path / "a" / "b")
    saver.save_ex({"../../../up": x, "actor/loss": {"../k": x.sum()}}, micro_batch=2)
    saver.save_ex({"plain": np.arange(3)})
    assert x.grad is None and torch.equal(state, torch.get_rng_state())
    assert all(folder in file.parents for file in tmp_path.rglob("*.npy"))
    report = SingleComparator.compare(folder, folder, tmp_path / "out")
    assert [(v.key, v.item, v.rank, v.micro_step) for v in report.values] == [
        ("plain", "", 3, 0), ("../../../up", "", 3, 2), ("actor/loss", "../k", 3, 2),
    ]  # fmt: skip
    assert len(list((tmp_path / "out").iterdir())) == 3
    for bad in {"meta": torch.ones(1, device="meta")}, {"loop": loop}, {"x" * 300: x}, [x]:
        with pytest.warns(UserWarning, match="did not save"):
            saver.save(bad)
    assert command(capsys, "compare", folder, folder)[0] == 3


@needs_sample
def test_msprobes_sheets(tmp_path):
    report = SingleComparator.compare(SAMPLE / "golden", SAMPLE / "changed", tmp_path)
    assert report.to_dict()["culprit"]["first"] == [1, 2]
    for key in "response", "log_prob":
        header, *rows = openpyxl.load_workbook(tmp_path / f"{key}.xlsx").active.values
        text = (SAMPLE / "expected" / f"{key}.csv").read_text("utf-8")
        names, *expected = csv.reader(text.splitlines())
        assert list(header) == names
        for ours, theirs in zip(rows, expected, strict=True):
            assert list(ours) == [x if "[" in x else pytest.approx(float(x)) for x in theirs]


@needs_sample
def test_msprobes_folder(tmp_path):
    tokens = torch.arange(8.0).view(2, 4)
    log_prob = -(tokens + 1) / 8
    first = [{"response": tokens, "log_prob": log_prob}, {"log_prob": log_prob.bfloat16()}]
    single_save(tmp_path, [first, [{"response": [tokens, tokens + 1]}]])
    SingleSave.save_config({"lr": 0.1})

    def contents(folder):
        def read(file):
            if file.suffix == ".npy":
                return file.read_bytes()
            # msprobe's norm of a bfloat16 tensor is rounded to that type.
            return json.loads(file.read_text(), parse_float=lambda text: round(float(text), 2))

        return {file.relative_to(folder): read(file) for file in folder.rglob("*.*")}

    assert contents(tmp_path) == contents(SAMPLE / "golden")


def test_odd_values_give_a_verdict(tmp_path, capsys):
    chance, numbers = random.Random(0), np.random.default_rng(0)

    @np.errstate(all="ignore")
    def odd(shape):
        x = numbers.normal(size=shape) * chance.choice([0, 1, 1e300, np.inf, np.nan])
        return np.asarray(x).astype(chance.choice(["f8", "f2", "c8", "?", "i8", "u1"]))

    shapes = [(), (0,), (2, 0), (1,), (1, 3), (3,), (2, 3), (2, 4), (2, 2, 2)]
    left = [chance.choice(shapes) for _ in range(40)]
    right = [chance.choice([shape, chance.choice(shapes)]) for shape in left]
    for side, listed in ("a", left), ("b", right):
        values = {key: [odd(shape) for shape in listed] for key in ("ids", "logp", "x")}
        single_save(tmp_path / side, [[values]])
    assert command(capsys, "compare", tmp_path / "a", tmp_path / "b")[0] == 1
    assert SingleComparator.compare(tmp_path / "a", tmp_path / "b", tmp_path).status == "diverged"


@pytest.mark.filterwarnings("ignore:.*left out a")
@pytest.mark.parametrize("keep", [single_save, recorded])
@pytest.mark.parametrize(
    ("a", "b", "code"),
    [
        ([None, 1.5], [None, 1.5], 0),
        ([None, 1.5], [1.5, None], 3),
        ([None, 1.5], [None, 2.5], 1),
        (object(), object(), 3),
    ],
)
def test_lists_with_gaps_and_unknown_objects(keep, a, b, code, tmp_path, capsys):
    sides = (keep(tmp_path / name, [[{"x": x, "y": 1}]]) for name, x in (("a", a), ("b", b)))
    assert command(capsys, "compare", *sides, "--saved-values")[0] == code


def test_tokens_beside_log_probabilities_and_nan_on_both_sides(tmp_path, capsys):
    ids, broken = torch.arange(500), torch.full((3,), torch.nan)
    sides = (
        single_save(tmp_path / name, [[{"logprob_token_ids": x, "advantages": broken}]])
        for name, x in (("a", ids), ("b", ids + (ids == 3)))
    )
    code, answer = command(capsys, "compare", *sides)
    assert (code, answer["culprit"]["first"]) == (1, [3])
    assert answer["notes"] == ["both sides have NaN in advantages, from step 0"]


def test_one_wrong_sequence_among_many(tmp_path, capsys):
    torch.manual_seed(0)
    model = torch.nn.Embedding(50, 50).bfloat16()
    tokens = torch.randint(50, (64, 32))
    with torch.no_grad(), trainprobe.record(model, tmp_path) as run:
        chances = model(tokens).float().log_softmax(-1)[..., 0]
        run.save("log_probs", chances)
        run.save("old_log_probs", chances - 0.4 * (torch.arange(64) == 5)[:, None])
        run.save("no_log_probs", chances * torch.nan)
    pairs = "--pair=log_probs=old_log_probs", "--pair=no_log_probs=no_log_probs"
    assert [command(capsys, "compare", tmp_path, tmp_path, each)[0] for each in pairs] == [1, 3]
