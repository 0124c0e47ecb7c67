"""Launch scripts, YAML and JSON."""

import json
from pathlib import Path

import pytest

from trainprobe.analysis.config.launch_scripts import script_settings
from trainprobe.store.redaction import redact_text

MEGATRON = """#!/bin/bash
# It's a launch script; --lr 5 is a comment
export NVIDIA_TF32_OVERRIDE=0
LR=${LR:-1e-4}
MODEL="
    --num-layers 2 \\
    --hidden-size 16
"
TRAINING=(
    --micro-batch-size 4  # it's small (for now)
    --clip-grad 1.0
)
echo python --lr 7
CUDA_VISIBLE_DEVICES=0 python -u train.py $MODEL "${TRAINING[@]}" \\
    --lr $LR --bf16 --betas 0.9 0.95 --shift -1 --save out/a 2>&1 | tee -a log
"""
SECRET = "s3cr3t-Value"
WITH_SECRETS = {
    "launch.sh": f"""
        export WANDB_API_KEY="{SECRET}1"
        T={SECRET}2
        wandb login {SECRET}3
        wandb login --relogin {SECRET}a; docker login -u me -p {SECRET}b
        echo {SECRET}c | docker login --password-stdin
        curl -s -u me:{SECRET}d -H "Authorization: Basic {SECRET}e" https://example.invalid
        sshpass -p {SECRET}f ssh host; mysql -uroot -p{SECRET}g
        export OBS_AK={SECRET}h OBS_SK={SECRET}i GH_PAT={SECRET}j
        aws configure set aws_secret_access_key {SECRET}k
        python load.py --db postgres://me:a/{SECRET}l@host/db --password a\\ {SECRET}m
        curl -H "Authorization: Bearer {SECRET}4" https://example.invalid
        python train.py --hf-token $T --password={SECRET}5 --api_key \\
            {SECRET}6 --data s3://user:{SECRET}7@bucket/x?token={SECRET}8 hub.token={SECRET}9
    """,
    "train.py": f"""
        token = "{SECRET}1"
        os.environ["HF_TOKEN"] = '{SECRET}2'
        os.environ.setdefault("AWS_SECRET_ACCESS_KEY", "{SECRET}3")
        parser.add_argument("--api-key", default="{SECRET}4")
        login("{SECRET}5")
        connect(user="me", password="{SECRET}6", options={{"apiKey": "{SECRET}7"}})
        api_key: str = "{SECRET}8"
    """,
    "config.yaml": f"""
        hub_token: {SECRET}1
        credentials:
          user: {SECRET}2
        private_key: |
          {SECRET}3
        urls: ["https://me:{SECRET}4@example.invalid"]
    """,
    "config.json": json.dumps({"db": {"dbPassword": f"{SECRET}1"}, "secrets": [f"{SECRET}2"]}),
}


def test_shell_script_is_read_without_running_it():
    assert script_settings(MEGATRON, "a.sh") == {
        **{"num-layers": "2", "hidden-size": "16", "micro-batch-size": "4"},
        **{"clip-grad": "1.0", "lr": "1e-4", "bf16": "true", "betas": "0.9 0.95", "shift": "-1"},
        **{"save": "out/a", "NVIDIA_TF32_OVERRIDE": "0", "CUDA_VISIBLE_DEVICES": "0"},
    }


def test_scripts_that_differ_in_comments_and_output_folders_pass(diff):
    Path("a.sh").write_text(MEGATRON)
    other = MEGATRON.replace("out/a", "out/b").replace("It's", "This is")
    Path("b.sh").write_bytes(other.replace("\n", "\r\n").encode("utf-16"))
    assert diff("a.sh", "b.sh").status == "pass"
    Path("b.sh").write_text(MEGATRON.replace("1e-4", "2e-4"))
    expected = {("hyperparameters", "lr"): "error", ("scripts", "a.sh:4"): "warning"}
    assert diff("a.sh", "b.sh").found == expected


def test_aliases_pair_across_trainers(diff):
    Path("a.sh").write_text("torchrun --lr 1e-4 --clip-grad 1 --bf16 --micro-batch-size 4 -- ")
    Path("b.yaml").write_text(
        "base: &base {learning_rate: 0.5, max_grad_norm: 0.5}\n"
        "bf16: {enabled: yes}\nper_device_train_batch_size: 4\noutput_dir: b\n"
    )
    result = diff("a.sh", "b.yaml")
    names = {(d["name"], d["name_in_b"], d["level"]) for d in result.differences}
    assert names == {
        ("lr", "base.learning_rate", "error"),
        ("clip-grad", "base.max_grad_norm", "error"),
    }


def test_yaml_equals_json_with_merges_and_other_spellings(diff):
    Path("a.yaml").write_text("x: &x {lr: 1e-4, on: true}\ny: {<<: *x, lr: 3}\nbetas: [0.9, 0.95]")
    content = {"x": {"lr": 0.0001, "on": True}, "y": {"lr": 3.0, "on": True}, "betas": [0.9, 0.95]}
    Path("b.json").write_text(json.dumps(content))
    assert diff("a.yaml", "b.json").status == "pass"


@pytest.mark.parametrize("name", WITH_SECRETS)
def test_secrets_are_not_kept(command, name):
    Path(name).write_text(WITH_SECRETS[name])
    assert command("diff-config", "--save", "a", name).code == 0
    kept = Path("a/rank0.setup.json").read_text()
    assert SECRET not in kept and "<redacted>" in kept


def test_a_language_model_s_tokens_are_no_secrets():
    text = "--max-tokens 5 --tokenizer gpt2 --eos_token x --pad_token_id 0 --json-key text"
    text += " --d_key 64 --url http://host:80/a@b; bash --login -c x"
    assert redact_text(text) == text
    assert redact_text("--password 123456") == "--password <redacted>"


@pytest.mark.parametrize(
    "script",
    [
        "fairseq-train data --lr 6",
        "bash node.sh --lr 6",
        "$LAUNCH ./train --lr 6",
        "tune run finetune lr=6",
        'CMD="torchrun train.py \\\n --lr 6"\nsrun --wait=60 bash -c "$CMD"',
        ': "${LR:=6}"\npython train.py --lr $LR',
        "for s in 1 2; do python train.py > log --lr 6 2>&1 & done",
        "case $X in a) A=5;; *) A=6;; esac\nf() { local B=$A; torchrun x.py --lr=$B; }",
        "sbatch <<EOF\n#!/bin/bash\npython train.py --lr 6\nEOF",
        "cat <<EOF > a.txt\nit's\nEOF\nA='--x 1'\nA+=' --lr 6'\npython train.py $A",
        "export HF_TOKEN=<redacted> ~/.token)\npython train.py --key <hidden:12ab> --lr 6",
        "readonly A=2\ndeclare -x B=9\nC=$(( ($A + B) / 3 ))\npython train.py --lr $((C * 2))",
    ],
)
def test_other_ways_to_launch(script):
    assert script_settings(script, "a.sh")["lr"] == "6"


@pytest.mark.parametrize("expression", ["1/0", "9**9**9", "N+1", "f(1)"])
def test_other_arithmetic_stays_as_it_is(expression):
    found = script_settings(f"python train.py --lr $(({expression}))", "a.sh")
    assert found["lr"] == f"$(({expression}))"


THROUGH_VARIABLES = """export HF_TOKEN=$(cat ~/.token) WANDB_API_KEY=s3cr3t-1
A=s3cr3t-2
B=$A
P="Think step by step"
ARGS=(--lr 1 --password $B)
MORE="--hub-token s3cr3t-3 --x $WANDB_API_KEY"
python train.py "${ARGS[@]}" "a private remark here" $MORE --y ${API_KEY:-s3cr3t-4} --system "$P"
"""


def test_a_stored_script_hides_what_variables_carry_and_is_still_compared(command, diff):
    scripts = {
        "a": THROUGH_VARIABLES,
        "same": THROUGH_VARIABLES.replace("s3cr3t-", "another-"),
        "other": THROUGH_VARIABLES.replace("--lr 1", "--lr 2").replace("Think", "Go"),
    }
    for folder, script in scripts.items():
        Path("run.sh").write_text(script)
        assert command("diff-config", "--save", folder, "run.sh").code == 0
    kept = Path("a/rank0.setup.json").read_text()
    assert not any(word in kept for word in ("s3cr3t", "step by", "private"))
    assert json.loads(kept)["hyperparameters"] == {"run.sh": {}}
    assert diff("a", "same").status == "pass"
    errors = {name for (_, name), level in diff("a", "other").found.items() if level == "error"}
    assert errors == {"lr", "system"}


@pytest.mark.parametrize(
    ("stored", "script"),
    [
        ("python t.py --token <redacted> --lr 1", "python t.py --token s3cr3t-1 --lr 1"),
        ("A=(--token <redacted>\npython t.py $A --lr 1", "A=(--token $T)\npython t.py $A --lr 1"),
    ],
)
def test_a_script_that_release_0_1_0_stored_compares_with_a_new_one(diff, stored, script):
    stored, script = (text.replace("--token", "--hf-token") for text in (stored, script))
    parsed = {"a.sh": {"hf-token": "<redacted>", "lr": "1"}}
    old = {"version": 1, "hyperparameters": parsed, "scripts": {"a.sh": stored}}
    Path("rank0.setup.json").write_text(json.dumps(old))
    Path("a.sh").write_text(script)
    assert diff("rank0.setup.json", "a.sh").status == "pass"
    Path("a.sh").write_text(script.replace("--lr 1", "--lr 2"))
    assert diff("rank0.setup.json", "a.sh").found["hyperparameters", "lr"] == "error"


@pytest.mark.parametrize("script", ["python t.py --lr $((N+)) # N", "ssh login python t.py --lr N"])
def test_what_was_not_parsed_or_not_kept_does_not_pass(diff, script):
    for name in "12":
        Path(f"{name}.sh").write_text(script.replace("N", name))
    assert diff("1.sh", "2.sh").code in (1, 3)


def test_values_that_look_like_paths_labels_or_secrets(diff):
    values = {
        "_target_": ("torch.optim.AdamW", "torch.optim.SGD"),
        "dtype": ("torch.bfloat16", "torch.float16"),
        "rank": (8, 16),
        "d_key": (64, 32),
        "prompt": ("Think step by step", "think step by step"),
        "data": ("a.jsonl", "b.jsonl"),
        "optimizer": ("AdamW", "adamw"),
        "name": ("resnet50", "resnet101"),
    }
    for side, name in enumerate(("a.json", "b.json")):
        Path(name).write_text(json.dumps({key: pair[side] for key, pair in values.items()}))
    result = diff("a.json", "b.json")
    found = {name: level for (_, name), level in result.found.items()}
    assert found == dict.fromkeys(list(values)[:5], "error") | {"data": "warning"}
    assert "resnet101" in result.notes[0]


LAUGHS = "a0: &a0 [x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "a: [1", "line"),
        ("a.yaml", "- 1", "no names"),
        ("a.yaml", LAUGHS, "more than"),
        ("a.json", "[" * 100_000, "a.json"),
        ("a.sh", "A=x\n" + "A=$A$A\n" * 60, "expand"),
        ("a.sh", "python " + "${A:-" * 5000 + "}" * 5000, "nested"),
        ("a.sh", "A=(" * 60_000, "syntax errors"),
        ("a.sh", "x" * 1_000_001, "larger"),
        ("a.sh", "\n", "is empty"),
        ("a.zip", "x", "damaged"),
        ("a.txt", "x", "holds no configuration"),
        ("rank0.setup.json", '{"version": 9}', "version 9"),
        ("rank0.setup.json", '{"version": 1, "seeds": 3}', "damaged"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_input_is_refused(command, name, content, message):
    Path(name).write_text(content)
    done = command("diff-config", name, name)
    assert done.code == 2 and message in done.err and name in done.err


def test_empty_files_do_not_pass(diff):
    Path("a.yaml").write_text("")
    assert diff("a.yaml", "a.yaml").code == 2
