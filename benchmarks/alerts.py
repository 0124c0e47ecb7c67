"""Whether the monitor is silent on healthy trainings, and ranks planted faults first.

    python benchmarks/alerts.py [--models A,B] [--seed N] [--steps 500] [--keep DIR]

Each model trains with warm-up and cosine decay: once healthy, once in bf16 beside it, and once
for each fault, which is planted in a seeded module at a seeded step.
"""

import argparse
import math
import random
import tempfile
from pathlib import Path

import torch
import transformers
from torch.nn.functional import cross_entropy

import trainprobe
from trainprobe.analysis.trend.survey import survey
from trainprobe.formats.histories import open_history
from trainprobe.report import trend

TEXT = torch.tensor(list(Path(argparse.__file__).read_bytes())).clamp(max=127)
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 64}


def text(draw: torch.Generator) -> torch.Tensor:
    """Python source, in batches of varying length."""
    length = int(torch.randint(16, 33, (), generator=draw))
    return TEXT[torch.randint(len(TEXT) - 32, (8, 1), generator=draw) + torch.arange(length)]


def next_token(model, draw):
    return model(input_ids=(tokens := text(draw)), labels=tokens).loss


def masked_token(model, draw):
    tokens = text(draw)
    hidden = torch.rand(tokens.shape, generator=draw) < 0.15
    return model(tokens.masked_fill(hidden, 0), labels=tokens.masked_fill(~hidden, -100)).loss


def picture(model, draw):
    """Ten patterns in noise, which the model learns to tell almost perfectly."""
    patterns = torch.randn(10, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(10, (16,), generator=draw)
    pictures = patterns[labels] + 1.5 * torch.randn(16, 3, 16, 16, generator=draw)
    return cross_entropy(model(pictures).logits.float(), labels)


def adam(model):
    return torch.optim.AdamW(model.parameters(), 3e-3)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, 0.9)


def stock(name, head, **options):
    config = getattr(transformers, f"{name}Config")(**options)
    return lambda: getattr(transformers, name + head)(config)


def models() -> dict:
    """Each with its loss, its optimizer, and whether it clips."""
    words, pictures = {"vocab_size": 128, **SIZES}, {"num_labels": 10, "image_size": 16}
    stages = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 10}
    experts = {"num_key_value_heads": 2, "num_local_experts": 4}
    classifies = "ForImageClassification"
    return {
        "llama": (stock("Llama", "ForCausalLM", **words), next_token, adam, True),
        "bert": (stock("Bert", "ForMaskedLM", **words), masked_token, adam, False),
        "resnet": (stock("ResNet", classifies, embedding_size=8, **stages), picture, sgd, False),
        "vit": (stock("ViT", classifies, patch_size=4, **SIZES, **pictures), picture, adam, True),
        "mixtral": (stock("Mixtral", "ForCausalLM", **words, **experts), next_token, adam, True),
    }


def train(recipe, folder, seed, steps, until, fault=None, in_bf16=False):
    """Returns the step and module of the fault."""
    build, loss_of, optimize, clips = recipe
    torch.manual_seed(seed)
    model, draw, chance = build().train(), torch.Generator().manual_seed(seed), random.Random(seed)
    optimizer = optimize(model)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    chance.seed(f"{seed} {fault}")
    layers = torch.nn.Linear, torch.nn.Conv2d
    name, module = chance.choice([m for m in model.named_modules() if isinstance(m[1], layers)])
    when = chance.randrange(steps // 25, steps // 3)
    with trainprobe.monitor(model, optimizer, folder, alerts=False, overwrite=True) as run:
        for step in range(until or when + 30):
            if (fault, step) == ("frozen", when):
                module.requires_grad_(False)
            if fault is math.nan and step == when:  # in backward: clipping would spread it
                module.weight.register_hook(lambda gradient: gradient * math.nan)
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=in_bf16):
                loss = loss_of(model, draw)
            loss.backward()
            run.log("loss", loss)
            if isinstance(fault, int) and step == when:
                module.weight.grad.mul_(fault)
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    return when, name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="llama,bert,resnet")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models.split(","):
            folder, recipe = (options.keep or Path(scratch)) / name, models()[name]
            runs = []
            for in_bf16 in False, True:
                own = folder / ("bf16" if in_bf16 else "fp32")
                train(recipe, own, options.seed, options.steps, options.steps, None, in_bf16)
                runs.append(open_history(own))
            pair = trend.of_runs(runs)
            alerts = [incident.cause for run in runs for incident in survey(run).incidents]
            print(f"{name}: healthy runs raise {alerts or 'no alert'}")
            print(f"  bf16 starts {pair['distances'][0][1]:.2g} from fp32: {pair['status']}")
            for fault in 10, 100, math.nan, "frozen":
                planted = train(recipe, folder / str(fault), options.seed, options.steps, 0, fault)
                found = survey(open_history(folder / str(fault))).incidents
                first = found and (found[0].cause.step, found[0].cause.key.name.rpartition(".")[0])
                print(
                    f"  {fault} at {planted}: {'first' if first == planted else first or 'missed'}"
                )


if __name__ == "__main__":
    main()
