"""trl's trainers, Lightning, transformers' own generation, and a pretrained model."""

import pytest
import torch

import trainprobe
from trainprobe import callbacks

hf = pytest.importorskip("transformers", reason="needs transformers")
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::FutureWarning")]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The capital of France is",
    "Gradient descent works by taking small steps in the",
    "def fib(n):",
    "Rain fell on the harbour all morning, and the boats stayed in, as they do.",
]


@pytest.fixture(scope="module")
def tokenizer():
    return hf.AutoTokenizer.from_pretrained(NAME, padding_side="left")


@pytest.fixture(scope="module")
def pretrained():
    return hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).eval()


def small(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.15, **sizes
    )
    return hf.LlamaForCausalLM(config)


def shift_decoding(model, layer):
    def shift(_, args, kwargs):
        if (hidden := kwargs["hidden_states"]).shape[1] == 1:
            kwargs["position_embeddings"] = model.model.rotary_emb(
                hidden, kwargs["position_ids"] + 1
            )
        return args, kwargs

    return model.model.layers[layer].self_attn.register_forward_pre_hook(shift, with_kwargs=True)


@pytest.mark.parametrize("is_faulty", [False, True])
@torch.no_grad()
def test_generation_against_one_forward_in_bf16(tmp_path, tokenizer, pretrained, is_faulty):
    batch, hook = (
        tokenizer(TEXTS, return_tensors="pt", padding=True),
        shift_decoding(pretrained, 11),
    )
    if not is_faulty:
        hook.remove()
    with trainprobe.record(pretrained, tmp_path / "generation", per_token=True):
        tokens = pretrained.generate(**batch, max_new_tokens=6, do_sample=False)
    hook.remove()
    with trainprobe.record(pretrained, tmp_path / "forward", per_token=True):
        for row, mask in zip(tokens, batch.attention_mask, strict=True):
            pretrained(row[None, (mask == 0).sum() :])
    verdict = trainprobe.compare(tmp_path / "forward", tmp_path / "generation")
    assert verdict.passed != is_faulty, verdict
    assert not is_faulty or verdict.culprit.module == "model.layers.11.self_attn"


@torch.no_grad()
def test_continuous_batching_with_a_paged_cache(tmp_path, tokenizer):
    model, config = small(tokenizer).eval(), hf.GenerationConfig(max_new_tokens=6, eos_token_id=-1)
    paging = hf.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=8)
    with trainprobe.record(model, tmp_path / "paged", per_token=True):
        results = model.generate_batch(tokenizer(TEXTS).input_ids, config, paging)
    with trainprobe.record(model, tmp_path / "forward", per_token=True):
        for each in results.values():
            model(torch.tensor([each.prompt_ids + each.generated_tokens]))
    verdict = trainprobe.compare(tmp_path / "forward", tmp_path / "paged")
    assert verdict.passed, verdict


@pytest.fixture
def train(tmp_path, tokenizer):
    trl = pytest.importorskip("trl", reason="needs trl")
    from datasets import Dataset

    def run(kind, name, model=None, checkpoint=None, **settings):
        quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "bf16": False}
        usual = {"use_cpu": True, "max_steps": 1, "save_strategy": "no", **quiet}
        config = getattr(trl, f"{kind}Config")(str(tmp_path / "output"), **usual | settings)
        more = {"reward_funcs": lambda completions, **_: [float(len(x)) for x in completions]}
        getattr(trl, f"{kind}Trainer")(
            model or small(tokenizer),
            args=config,
            train_dataset=Dataset.from_dict({"text" if kind == "SFT" else "prompt": TEXTS}),
            processing_class=tokenizer,
            callbacks=[callbacks.huggingface("record", tmp_path / name, per_token=True)],
            **more if kind == "GRPO" else {},
        ).train(checkpoint)
        return tmp_path / name

    return run


def test_sft_with_packing(train):
    plain = train("SFT", "plain", per_device_train_batch_size=4)
    packed = train("SFT", "packed", per_device_train_batch_size=4, packing=True, max_length=32)
    verdict = trainprobe.compare(plain, packed)
    assert verdict.passed, verdict
    wrapped = train("SFT", "wrapped", packing=True, packing_strategy="wrapped", max_length=256)
    assert "after a document's boundary" in trainprobe.compare(plain, wrapped).culprit.reason


def test_sft_resumed(train, tmp_path):
    settings = {"per_device_train_batch_size": 1, "max_steps": 4}
    whole = train("SFT", "whole", save_strategy="steps", save_steps=2, **settings)
    resumed = train("SFT", "resumed", None, str(tmp_path / "output/checkpoint-2"), **settings)
    verdict = trainprobe.compare(whole, resumed)
    assert verdict.status == "identical" and "its first step's number" in str(verdict)


def test_grpo(train, tokenizer):
    settings = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 6}
    verdict = trainprobe.compare(train("GRPO", "healthy", max_steps=2, **settings))
    assert verdict.passed, verdict
    shift_decoding(model := small(tokenizer), 1)
    culprit = trainprobe.compare(train("GRPO", "faulty", model, **settings)).culprit
    assert culprit.module == "model.layers.1.self_attn" and "only decoded" in culprit.reason


def test_lightning_resumed(tmp_path):
    lightning = pytest.importorskip("lightning", reason="needs Lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 2)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    data = torch.utils.data.DataLoader(torch.randn(4, 4), 2)
    for name, start in ("whole", None), ("resumed", tmp_path / "epoch=0-step=2.ckpt"):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1)
        own = [saving, callbacks.lightning("record", tmp_path / name)]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        lightning.Trainer(max_epochs=2, callbacks=own, **quiet).fit(Task(), data, ckpt_path=start)
    verdict = trainprobe.compare(tmp_path / "whole", tmp_path / "resumed")
    assert verdict.status == "identical" and "at step 2 " in str(verdict)
