import pytest
import torch

import trainprobe
from support.long_runs import Stored, loss_of, network, trend
from trainprobe import callbacks

pytestmark = pytest.mark.filterwarnings("error::trainprobe.TrainprobeWarning")


def with_huggingface(folder, *chosen):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    model, data = transformers.GPT2LMHeadModel(config), torch.randint(50, (16, 6))
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, save_strategy="no", **sizes)
    rows = [{"input_ids": row, "labels": row} for row in data]
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=list(chosen)).train()
    return model


def with_lightning(folder, *chosen):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch, index):
            return loss_of(self.network, index)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    sizes = {"max_steps": 3, "accumulate_grad_batches": 2, "accelerator": "cpu"}
    trainer = lightning.Trainer(callbacks=list(chosen), default_root_dir=folder, **quiet, **sizes)
    trainer.fit(model := Task(), torch.utils.data.DataLoader(range(8)))
    return model


@pytest.mark.heavy(but={"needed": ["lightning"]})
@pytest.mark.parametrize(
    ("fit", "callback", "needed"),
    [
        (with_huggingface, callbacks.huggingface, "accelerate"),
        (with_lightning, callbacks.lightning, "lightning"),
    ],
)
def test_real_trainers(fit, callback, needed, tmp_path):
    pytest.importorskip(needed, reason=f"needs {needed}: install the test extra")
    plain = fit(tmp_path)
    watched = fit(tmp_path, callback("monitor", tmp_path / "long", measures="all"))
    recorded = fit(tmp_path, callback("record", tmp_path / "run"))
    for model in watched, recorded:
        assert all(map(torch.equal, plain.parameters(), model.parameters()))
    stored = Stored(tmp_path / "long")
    assert stored.steps == [0, 1, 2]
    assert stored.names("gradient") == dict(plain.named_parameters()).keys()
    assert all(all(stored("micro_gradient", name, 1)) for name in stored.names("gradient"))
    assert trend(tmp_path / "long")["status"] == "healthy"
    verdict = trainprobe.find_nonfinite(tmp_path / "run")
    assert (verdict.status, verdict.to_dict()["coverage"]["steps"]) == ("clean", 3)
    with pytest.raises(trainprobe.TrainprobeError, match="measures"):
        callback("monitor", tmp_path / "long", measures="grads")
