"""`diff-config` passes only where all that differs was judged harmless."""

import json
import sys
from pathlib import Path

import pytest
import torch

from trainprobe import save_setup

KEYS = "madeUp01" * 3, "madeUp02" * 3


@pytest.fixture
def exit_code(diff):
    def run(kind, a, b):
        Path(f"a.{kind}").write_text(a)
        Path(f"b.{kind}").write_text(b)
        return diff(f"a.{kind}", f"b.{kind}").code

    return run


@pytest.mark.parametrize(
    ("name", "a", "b"),
    [
        ("monitor_key", "val_loss", "val_acc"),
        ("response_token", "a", "A"),
        ("user_token", "<|user|>", "<user>"),
        ("caption_key", "txt", "json"),
        ("secret_size", 100, 200),
        ("system_prompt", "Be brief.", "Be brief!"),
        ("revision", "0123456789abcdef0123", "0123456789abcdef0124"),
        ("delimiter", ",", "("),
        ("model", "meta-llama/Llama-3-8B", "Qwen/Qwen3-8B"),
        ("model_name_or_path", "/models/llama", "/models/qwen"),
    ],
)
def test_another_value_is_an_error(exit_code, name, a, b):
    assert exit_code("json", *(json.dumps({"lr": 1, name: x}) for x in (a, b))) == 1
    assert exit_code("json", *(json.dumps({"lr": 1, name: a}) for _ in "ab")) == 0


@pytest.mark.parametrize(
    ("kind", "a", "b"),
    [
        ("yaml", "lr: 1", "batch: 3"),
        ("yaml", "output_dir: a", "port: 3"),
        ("yaml", "lr: 1", "lr: 1\nfreeze_encoder: true"),
        ("yaml", "data: a.jsonl", "data: b.jsonl"),
        ("yaml", "lr: 1", "lr: auto"),
        ("sh", "python t.py --lr 1", "python t.py --lr $RATE"),
        ("sh", "python t.py --lr 1", "python u.py --lr 1"),
        ("sh", "source a.env\npython t.py --lr 1", "source b.env\npython t.py --lr 1"),
        ("sh", "export SCALE=1\npython t.py --lr 1", "export SCALE=2\npython t.py --lr 1"),
        ("py", "lr = 1", "lr = 2"),
        ("py", 'ask("be very brief")', 'ask("be very long")'),
        ("py", 'f(api_key="a", lr=1)', 'f(api_key="b", lr=2)'),
    ],
)
def test_a_difference_that_cannot_be_judged_is_inconclusive(exit_code, kind, a, b):
    assert exit_code(kind, a, b) == 3


@pytest.mark.parametrize(
    ("kind", "template"),
    [
        (
            "yaml",
            "lr: 1\noutput_dir: out/{n}\nrun_name: run{n}\nhub_token: t{n}\nservice_key: {key}",
        ),
        ("yaml", "lr: 1\ndb: postgres://me:pw{n}@host/db\nenv:\n- name: API_KEY\n  value: v{n}"),
        (
            "sh",
            "export HF_TOKEN={key}\nTAGGED=try{n}\nDIR=out/$TAGGED\nmkdir -p $DIR\n"
            "torchrun --master_port 2950{n} t.py --lr 1 --save $DIR --password pw{n} "
            "wandb.name=run{n} 2>&1 | tee logs/{n}.txt",
        ),
        (
            "py",
            '"""Try number {n}."""\nos.environ["MASTER_PORT"] = "2950{n}"\nlogin(token="{key}")\n'
            'with record(model, "runs/{n}"):\n    train(output_dir="out/{n}", lr=1)',
        ),
    ],
)
def test_reruns_with_other_folders_names_ports_and_credentials_pass(exit_code, kind, template):
    assert exit_code(kind, *(template.format(n=n, key=key) for n, key in enumerate(KEYS))) == 0


def test_other_paths_pass_where_weights_and_batches_agree(diff, monkeypatch):
    model = torch.nn.Linear(2, 2)
    for name in "ab":
        monkeypatch.setattr(sys, "argv", ["train.py", "--data", f"/{name}/train.bin"])
        save_setup(name, model, batch=torch.ones(2))
        save_setup(f"{name} without a batch", model)
    assert diff().code == 0
    assert diff("a without a batch", "b without a batch").code == 3


def test_what_one_side_lacks_rules_out_a_pass(diff):
    model = torch.nn.Linear(2, 2)
    save_setup("a", model, batch=torch.ones(2))
    save_setup("b", model)
    result = diff()
    assert (result.code, result.gaps) == (3, ["only A has its batches"])


@pytest.mark.parametrize(("name", "code"), [("monitor_key", 3), ("hf_token", 0)])
def test_a_value_that_an_earlier_release_dropped(diff, name, code):
    old = {"version": 1, "hyperparameters": {"c.yaml": {"lr": "1", name: "<redacted>"}}}
    Path("rank0.setup.json").write_text(json.dumps(old))
    Path("c.yaml").write_text(f"lr: 1\n{name}: val_loss")
    assert diff("rank0.setup.json", "rank0.setup.json").code == code
    assert diff("rank0.setup.json", "c.yaml").code == code
