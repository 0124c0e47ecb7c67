"""Whether `trend` is silent on healthy pairs of runs, and names the step of a planted fault.

    python benchmarks/trend_pairs.py [--models A,B] [--seed N] [--steps 150] [--keep DIR]

Each model trains in several ways that differ only by rounding, and is compared with its fp32
run. Each fault begins at a seeded step of an exact twin, of a run that rounds otherwise, and of
one in bf16. With --keep, runs that the folder already holds are not trained again.
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import alerts
import torch
import transformers
from torch import nn

import trainprobe
from trainprobe.formats.histories import open_history
from trainprobe.report import trend


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(128, 24), nn.GRU(24, 32, batch_first=True)
        self.head = nn.Linear(32, 128)

    def forward(self, input_ids, labels):
        logits = self.head(self.gru(self.embed(input_ids))[0])[:, :-1].float()
        return SimpleNamespace(loss=nn.functional.cross_entropy(logits.mT, labels[:, 1:]))


class Classifier(nn.Sequential):
    def forward(self, pictures):
        return SimpleNamespace(logits=super().forward(pictures.to(self[-1].weight.dtype)))


def convolutions():
    """A bias before BatchNorm has a gradient of pure rounding, which Adam turns into steps."""
    first = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU()
    second = nn.Conv2d(8, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.1)
    return Classifier(*first, *second, nn.Flatten(), nn.Linear(144, 10))


def perceptron():
    hidden = nn.Linear(768, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()
    return Classifier(nn.Flatten(), *hidden, nn.Linear(32, 10))


def models():
    return alerts.models() | {
        "gru": (Recurrent, alerts.next_token, alerts.adam, True),
        "convolutions": (convolutions, alerts.picture, alerts.adam, False),
        "perceptron": (perceptron, alerts.picture, alerts.sgd, False),
    }


# The first of each pair is the reference. A word after a space adds to the way of training.
HEALTHY = [
    *(("fp32", way) for way in ("twin", "twin every", "threads", "fused", "fused later")),
    *(("fp32", way) for way in ("nudged", "nudged every", "bf16", "bf16 every", "fp16")),
    *(("bf16", way) for way in ("fp32", "bf16 nudged", "bf16 fused later")),
]
FAULTS = (
    *("lr", "beta", "update 1.01", "update 2", "decay", "clip", "output"),
    *("negated", "tripled", "batches", "state"),
)


def plant(fault, model, module, optimizer, draw):
    """From now on. All but the first two leave the optimizer's settings as they seem."""
    group = optimizer.param_groups[0]

    def scale_rate(factor):
        return lambda *_: group.update(lr=group["lr"] * factor)

    def decay(*_):
        for parameter in model.parameters():
            parameter.data.mul_(1 - 1e-4)

    if fault == "lr":
        model.register_forward_pre_hook(scale_rate(1.01))
    elif fault == "beta":
        group.update({"betas": (0.9, 0.99)} if "betas" in group else {"momentum": 0.89})
    elif fault.startswith("update"):  # after the monitor's own hook
        optimizer.register_step_pre_hook(scale_rate(float(fault.split()[1])))
    elif fault == "decay":
        optimizer.register_step_pre_hook(decay)
    elif fault == "output":
        module.register_forward_hook(lambda module, inputs, output: 1.5 * output)
    elif fault in ("negated", "tripled"):
        module.weight.register_hook(lambda gradient: gradient * (3 if fault == "tripled" else -1))
    elif fault == "batches":
        draw.manual_seed(12345)
    elif fault == "state":
        optimizer.state.clear()


def train(recipe, folder, seed, steps, way, fault=None):
    """Returns the step of the fault."""
    chance = random.Random(f"{seed} {fault}")
    when = chance.randrange(steps // 15, steps // 2)
    if folder.exists():
        return when
    build, loss_of, optimize, clips = recipe
    torch.set_num_threads(2 if way == "threads" else 1)
    torch.manual_seed(seed)
    model, draw = build().train(), torch.Generator().manual_seed(seed)
    if "nudged" in way:
        for parameter in model.parameters():
            parameter.data.mul_(1 + 2.0**-23)
    optimizer = optimize(model)
    if seed % 2:
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    else:
        schedule = transformers.get_constant_schedule(optimizer)
    module = chance.choice([m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)])
    dtype = torch.float16 if way == "fp16" else torch.bfloat16
    scaler = torch.amp.GradScaler("cpu", 2.0**10, enabled=way == "fp16")
    with trainprobe.monitor(model, optimizer, folder, alerts=False, every=1 + 9 * ("every" in way)):
        for step in range(when + 10 if fault else steps):
            if "fused" in way and step == steps // 4 * ("later" in way):
                optimizer.param_groups[0]["fused"] = True
            if fault and step == when:
                plant(fault, model, module, optimizer, draw)
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled="16" in way):
                loss = loss_of(model, draw)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if fault == "clip" and step >= when:
                norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
                nn.utils.clip_grad_norm_(model.parameters(), 0.9 * norm)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
    return when


def outcome(data, when):
    if data["culprit"]:
        delay = data["culprit"]["step"] - when
        return "at its step" if delay == 0 else "later" if delay > 0 else "too early"
    return "not compared" if data["not_compared_from"] is not None else "missed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(models()))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    totals: dict[str, Counter[str]] = {}

    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models.split(","):
            home = (options.keep or Path(scratch)) / f"{name}-{options.seed}"

            def run(way, fault=None, name=name, home=home):
                folder = home / (f"{way}, {fault}" if fault else way)
                when = train(models()[name], folder, options.seed, options.steps, way, fault)
                return open_history(folder), when

            for pair in HEALTHY:
                data = trend.of_runs([run(way)[0] for way in pair])
                totals.setdefault(" against ".join(pair[::-1]), Counter())[data["status"]] += 1
                if data["status"] == "diverged":
                    print(f"{name}, {pair}: {trend.headline(data['culprit'])}")
            for way in "twin", "nudged", "bf16":
                for fault in FAULTS:
                    suspect, when = run(way, fault)
                    found = outcome(trend.of_runs([run("fp32")[0], suspect]), when)
                    totals.setdefault(f"faults in {way}", Counter())[found] += 1
                    if found != "at its step":
                        print(f"{name}, {fault} in {way} at step {when}: {found}")
    for label, counts in totals.items():
        print(f"{label}: {', '.join(f'{count} {word}' for word, count in counts.most_common())}")


if __name__ == "__main__":
    main()
