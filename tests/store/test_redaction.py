"""What is hidden, and what stays readable. Every secret here is made up."""

import hashlib

import pytest

from trainprobe.schema.config import Configuration
from trainprobe.schema.hidden import is_hidden
from trainprobe.schema.records import Kind, Signature
from trainprobe.store.redaction import (
    redact_config,
    redact_line,
    redact_message,
    redact_signature,
)
from trainprobe.store.redaction.digests import hide
from trainprobe.store.redaction.scalars import redact_path, redact_scalar, redact_scalars
from trainprobe.store.redaction.source import redact_source

OPTIONS = """
    mean tanh none nearest-exact flash_attention_2 gelu_new bshd,bthd->bhst ...ij,...jk->...ik
    cuda:0 BSND NC1HWC0 float8_e4m3fn BF16 Float32 AdamW ReduceLROnPlateau linalg.inv L 0
    torch.FloatTensor hccl_world_group
""".split()
KEY = "hf_" + "madeUp01" * 4


@pytest.mark.parametrize("word", [*OPTIONS, "", "b (h d) -> b h d", "b c -> b c n"])
def test_options_stay_readable(word):
    assert redact_scalar("mode", word) == word


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("args[1]", "the patient has diabetes"),
        ("args[1]", "\u75c5\u4eba\u6709\u7cd6\u5c3f\u75c5"),
        ("args[1]", KEY),
        ("args[1]", "aZ3kQ9xP1mB7"),
        ("args[1]", "0123456789abcdef0123"),
        ("args[1]", "Tr0ub4dor"),
        ("args[1]", "correct-horse-battery-staple"),
        ("args[1]", "cats -> dogs"),
        ("source", "/data/patients/smith.png"),
        ("owner", "jo@example.invalid"),
        ("record", "123-45-6789"),
        ("args[1][2]", "diabetes"),
        ("text", "diabetes"),
        ("batch.userPrompt", "hello"),
        ("password", "hunter"),
        ("password", 123456),
        ("auth[1]", "hunter"),
        ("param_groups[0].token", "abc"),
    ],
)
def test_other_text_is_hidden_once(path, value):
    hidden = redact_scalar(path, value)
    assert is_hidden(hidden) and redact_scalar(path, hidden) == hidden


def test_a_value_is_judged_by_the_name_beside_it():
    found = redact_scalars({"env.name": "API_KEY", "env.value": "abc", "fill.value": "abc"})
    assert is_hidden(found["env.value"]) and found["fill.value"] == "abc"


def test_an_equation_without_a_result_stays_for_einsum_alone():
    assert redact_scalar("equation", "ij, jk", "aten.einsum") == "ij, jk"
    assert is_hidden(redact_scalar("args[1]", "ij, jk"))


def test_digests_are_part_of_the_format():
    text = hashlib.blake2b(b"two words", salt=b"trainprobe text", digest_size=8).hexdigest()
    assert hide("two words") == f"<hidden:{text}>"
    slow = hashlib.pbkdf2_hmac("sha256", b"hunter", b"trainprobe text", 100_000).hex()
    assert redact_scalar("password", "hunter") == f"<hidden:{slow[:16]}>"


def test_keys_that_are_text_are_hidden():
    for path in "args[0].input_ids", "out.loss/train[2]", "x.3", "x.(0, 1)", "x.layer1.conv1x1":
        assert redact_path(path) == path
    for key in "He is ill. Yes", KEY, "jo.smith@example.invalid", "/data/smith.png":
        hidden = redact_path(f"args[0].{key}[3]")
        assert hidden == f"args[0].{hide(key)}[3]" == redact_path(hidden)


def test_saved_text_is_kept_apart_unless_it_is_a_credential():
    given = {"my notes.answer": "two words", "my notes.api_key": "abc", "my notes.other": KEY}
    stored = redact_signature(Signature(Kind.SAVED, "my notes", arguments=given))
    assert stored.arguments.keys() == given.keys()
    assert all(map(is_hidden, stored.arguments.values()))
    assert stored.saved_text == {"my notes.answer": "two words"}
    assert redact_signature(stored) == stored


@pytest.mark.parametrize(
    "line",
    [
        'y = F.gelu(x, approximate="tanh")  # it\'s exact enough',
        "out = attend(query=q, key=k, value=v)",
        "key = self.k_proj(x)",
        "token = sorted(xs, key=len)[0]",
        's = torch.einsum("ij, jk", a, b)',
        'y = rearrange(x, "b (h d) -> b h d")',
        'q, k, v = (batch[n] for n in ("query", "key", "value"))',
        'model = load("meta-llama/Llama-3-8B", token=os.environ["HF_TOKEN"])',
        'print(f"{loss.item():.3f}", ", ".join(names), end="\\n")',
        'loss = scores(monitor_key="val_loss", eos_token="<|endoftext|>")',
    ],
)
def test_code_stays_readable(line):
    assert redact_line(line) == line


@pytest.mark.parametrize(
    "line",
    [
        'y = model(x, "the patient has swordfish")',
        "y = model(x, text='swordfish')",
        'y = model(x, f"{name} has swordfish")',
        'y = model(x, """it begins with swordfish',
        'it ends with swordfish""").cuda()',
        'y = model(x, "it was cut at swordfish',
        'y = model(x, "a \\" and swordfish")',
        'y = model(x)  # api_key="swordfish"',
        'y = model(x, password=b"swordfish")',
        'api_key: str | None = "swordfish"',
        'get(url, auth=("me", "swordfish"))',
        'get(url, auth=(user, "swordfish"))',
        'session.auth = HTTPBasicAuth("me", "swordfish")',
        'wandb.login("swordfish")',
        'os.environ["HF_TOKEN"] = "swordfish"',
        'k = os.getenv("API_KEY") or "swordfish"',
        'parser.add_argument("--password", type=str, default="swordfish")',
        'env = [{"name": "API_KEY", "value": "swordfish"}]',
        'Var(name="API_KEY", value="swordfish")',
        'open("s3://me:swordfish@bucket/x")',
    ],
)
def test_text_in_source_is_hidden(line):
    hidden = redact_line(line)
    assert "swordfish" not in hidden and "<hidden:" not in hidden
    assert redact_line(hidden) == hidden


def test_a_script_keeps_its_line_numbers_and_shows_a_change_of_text():
    script = 'a = """one line\nand another"""\nb = 1\n'
    assert redact_source(script).splitlines()[2] == "b = 1"
    assert redact_source(script) != redact_source(script.replace("one", "any"))


def test_messages_keep_what_the_framework_says():
    for message in (
        "RuntimeError: shape '[2, 3]' is invalid for input of size 5",
        "RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'",
        "result type Float can't be cast, and it doesn't fit",
    ):
        assert redact_message(message) == message
    assert redact_message("KeyError: 'he is ill'") == "KeyError: '<hidden>'"


def test_a_set_up_is_redacted_once():
    settings = {
        "env.0.value": "swordfish1",
        "env.0.name": "WANDB_API_KEY",
        "system_prompt": "swordfish2 first",
        "note": "the patient has swordfish3",
        "service_key": "swordfish4",
        "lora.target_modules": "query key value",
        "betas": "0.9 0.95",
    }
    scripts = {
        "a.sh": 'python t.py --note "the patient has swordfish3" auth=(me, swordfish5)\n'
        "cat <<E\n- name: HF_TOKEN\n  value: swordfish6\nE"
    }
    optimizers = {"class": "AdamW8bit", "group 0: about": "for swordfish7", "group 0: lr": "1e-08"}
    config = Configuration(
        version=1, hyperparameters={"a": settings}, scripts=scripts, optimizers=optimizers
    )
    hidden = redact_config(config)
    assert "swordfish" not in repr(hidden) and redact_config(hidden) == hidden
    assert list(hidden.hyperparameters["a"].values())[-2:] == ["query key value", "0.9 0.95"]
    assert (hidden.optimizers["class"], hidden.optimizers["group 0: lr"]) == ("AdamW8bit", "1e-08")
