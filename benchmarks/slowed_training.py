"""A plain training, into which one slowdown can be planted, or planted and mended as advised.

python benchmarks/slowed_training.py [--plant NAME] [--device cuda] [--steps N]
"""

import argparse
import gc
import zlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

# Each is named by the kind of its finding. `hidden` is Python that runs while the device is busy.
ANYWHERE = (
    *("data loader", "python", "garbage collection", "recompilation", "optimizer", "tiny kernels"),
)
ON_A_GPU = (
    *("host sync", "pageable copy", "fp32 matmul", "unaligned shapes", "layout conversion"),
    *("allocation", "cpu operator", "hidden"),
)


class Tokens(Dataset):
    def __init__(self, length: int, effort: int) -> None:
        self.rows, self.effort = torch.randint(1000, (64, length)), effort
        self.blob = self.rows.numpy().tobytes()[:32768] * 4

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> torch.Tensor:
        for _ in range(self.effort):
            zlib.compress(self.blob)
        return self.rows[index % 64]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.down(nn.functional.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1000, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(3)))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(tokens)))


def count_words(amount: int) -> int:
    total = 0
    for number in range(amount):
        total += number * number % 7
    return total


def log_rows(rows: torch.Tensor, one_by_one: bool) -> list[float]:
    largest = rows[:2000, :8].amax(1)
    return [largest[n].item() for n in range(len(largest))] if one_by_one else largest.tolist()


def decayed_sum(rows: torch.Tensor, one_by_one: bool) -> torch.Tensor:
    if not one_by_one:
        return 0.99 ** torch.arange(len(rows) - 1, -1, -1, device=rows.device) @ rows
    state = rows[0]
    for index in range(1, len(rows)):
        state = 0.99 * state + rows[index]
    return state


def scale(x: torch.Tensor, name: str) -> torch.Tensor:
    return x * (1 + len(name) * 1e-9)


def training(plant: str, device: str, is_mended: bool = False) -> Iterator[None]:
    """Yields after each step."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    is_gpu, fault = device != "cpu", "" if is_mended else plant
    width, length, batch = (2048, 1024, 16) if is_gpu else (256, 128, 4)
    model = Model(width, (32000 if is_gpu else 1000) + (fault == "unaligned shapes")).to(device)
    count = (600 if is_gpu else 2000) * (plant == "optimizer")
    spare = [nn.Parameter(torch.ones(4, device=device)) for _ in range(count)]
    for weight in spare:
        weight.grad = torch.ones_like(weight)
    weights = [*model.parameters(), *spare]
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=fault != "optimizer", foreach=False)
    workers = (6 if is_gpu else 1) * (plant == "data loader" and is_mended)
    samples = Tokens(length, (plant == "data loader") * (1 if is_gpu else 2))
    loader = DataLoader(samples, batch, num_workers=workers, pin_memory=is_gpu)
    heap = [[number] for number in range(300_000 * (fault == "garbage collection"))]
    rows = torch.randn(1000 if is_gpu else 9000, 64, device=device)
    table = torch.ones(2**26 if plant == "pageable copy" else 1)
    table = table.pin_memory() if is_gpu and is_mended else table
    square = torch.randn(1200, 1200, device="cpu" if fault == "cpu operator" else device)
    if plant == "layout conversion":
        layout = torch.channels_last if is_mended else torch.contiguous_format
        convolutions = nn.Sequential(*(nn.Conv2d(64, 64, 3, 1, 1, bias=False) for _ in range(8)))
        convolutions.to(device, memory_format=layout)
        images = torch.randn(128, 64, 128, 128, device=device).to(memory_format=layout)
    torch._dynamo.config.recompile_limit = 200
    scaled = torch.compile(scale, backend="aot_eager") if plant == "recompilation" else scale

    for step, tokens in enumerate(loader):
        tokens = tokens.to(device, non_blocking=True)
        if plant == "pageable copy":
            table.to(device, non_blocking=True)
        with torch.autocast(device, torch.bfloat16, enabled=is_gpu and fault != "fp32 matmul"):
            logits = model(tokens).flatten(0, 1)
            loss = nn.functional.cross_entropy(logits, tokens.flatten())
            if plant == "layout conversion":
                loss = loss + convolutions(images).mean()
        loss = scaled(loss, "x" * step * (fault == "recompilation"))
        loss.backward()
        if fault == "hidden":
            count_words(200_000)
        optimizer.step()
        model.zero_grad()
        loss.item()
        if fault == "python":
            count_words(800_000)
        if fault == "garbage collection":
            gc.collect()
        if plant == "host sync":
            log_rows(logits.detach(), not is_mended)
        if plant == "tiny kernels":
            decayed_sum(rows, not is_mended)
        if plant == "cpu operator":
            square @ square
        if fault == "allocation":
            del logits, loss
            torch.cuda.empty_cache()
        yield
    heap.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plant", choices=("", *ANYWHERE, *ON_A_GPU), default="")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=13)
    args = parser.parse_args()
    for _ in zip(range(args.steps), training(args.plant, args.device), strict=False):
        pass


if __name__ == "__main__":
    main()
