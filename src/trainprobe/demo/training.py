"""Trains the demo's model twice: in fp32, and in bf16 with one wrong scale."""

from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from trainprobe.api.recording import record
from trainprobe.demo.model import HEADS, LENGTH, VOCABULARY, WIDTH, Transformer
from trainprobe.store.files import make_folder

STORY = (
    "Training a 4-block transformer twice, for 3 steps. The reference runs in fp32. The suspect\n"
    "runs in bf16, so nearly every tensor differs, and one of its blocks has a bug."
)
_SCALE = (WIDTH // HEADS) ** -0.5


def record_both(folder: Path, overwrite: bool) -> tuple[Path, Path]:
    reference, suspect = (make_folder(folder, name) for name in ("reference", "suspect"))
    _train(reference, [_SCALE] * 4, in_bf16=False, overwrite=overwrite)
    _train(suspect, [_SCALE, 1.5 * _SCALE, _SCALE, _SCALE], in_bf16=True, overwrite=overwrite)
    return reference, suspect


def _train(folder: Path, scales: list[float], in_bf16: bool, overwrite: bool) -> None:
    torch.manual_seed(0)
    model, batches = Transformer(scales), torch.randint(VOCABULARY, (3, 4, LENGTH + 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with record(model, folder, overwrite=overwrite):
        for batch in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
                logits = model(batch[:, :-1])
            loss = cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
