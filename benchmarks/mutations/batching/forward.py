"""Sorts of pairs that need no backward pass."""

import torch
from torch.nn import functional as F

from mutations.batching import faults, models
from mutations.batching.case import Case
from mutations.batching.engine import Engine


def _named(*functions) -> dict:
    return {each.__name__: each for each in functions}


PADDING = _named(
    faults.lost_mask, faults.leak_between_rows, faults.other_scale, faults.skipped_channels
)
PACKING = _named(faults.lost_mask, faults.leak_along_the_row, faults.other_scale)
DECODING = _named(
    faults.shifted_position,
    faults.stale_cache,
    faults.other_scale,
    faults.lost_mask,
    faults.skipped_channels,
)
SAMPLES = _named(faults.leak_between_rows, faults.skipped_channels)
ENGINES = ["shifted position", "other scale", "other activation", "swapped halves", "old weights"]


def _whole(case: Case, run: str, model, sequences: list[torch.Tensor]) -> None:
    batch = models.padded(sequences)
    with case.record(model, run, per_token=True):
        case.results[run] = model(**batch).logits[batch["attention_mask"] > 0]


@torch.no_grad()
def padding(case: Case, run: str) -> None:
    model, sequences = case.model(run), models.sequences(6, case.generator())
    if run == "reference":
        return _whole(case, run, model, sequences)
    case.plant(run, model, PADDING)
    order, found = case.chance("order").sample(range(6), 6), {}
    side, size = case.pick("side", ["left", "right"]), case.pick("rows", [2, 3, 6])
    with case.record(model, run, per_token=True):
        for rows in (order[start : start + size] for start in range(0, 6, size)):
            batch = models.padded([sequences[i] for i in rows], side, case.pick("more", [1, 5]))
            logits = model(**batch).logits
            found |= {
                i: logits[row][batch["attention_mask"][row] > 0] for row, i in enumerate(rows)
            }
    case.results[run] = torch.cat([found[i] for i in range(6)])


@torch.no_grad()
def packing(case: Case, run: str) -> None:
    model, sequences = case.model(run), models.sequences(6, case.generator())
    if run == "reference":
        return _whole(case, run, model, sequences)
    case.plant(run, model, PACKING)
    size, found = case.pick("documents", [2, 3, 6]), []
    with case.record(model, run, per_token=True):
        for start in range(0, 6, size):
            batch = models.packed(sequences[start : start + size])
            found.append(model(**batch, use_cache=False).logits[0])
    case.results[run] = torch.cat(found)


@torch.no_grad()
def decoding(case: Case, run: str) -> None:
    """The prompts in one call or in chunks, then a token at a time."""
    model, sequences, new = case.model(run), models.sequences(4, case.generator()), 5
    if run == "reference":
        _whole(case, run, model, sequences)
        ends = torch.tensor(list(map(len, sequences))).cumsum(0)
        case.results[run] = case.results[run][(ends[:, None] + torch.arange(-new, 0)).flatten()]
        return
    case.plant(run, model, DECODING, lambda hidden: hidden.shape[1] == 1)
    batch, cache, found = models.padded(sequences, "left"), None, []
    width, chunk = batch["input_ids"].shape[1], case.pick("chunk", [6, 99])
    starts = [*range(0, width - new - 1, chunk), *range(width - new, width)]
    with case.record(model, run, per_token=True):
        for start, end in zip(starts, [*starts[1:], width], strict=True):
            own = {name: each[:, start:end] for name, each in batch.items()}
            own["attention_mask"] = batch["attention_mask"][:, :end]
            output = model(**own, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache = output.past_key_values
            found.append(output.logits)
    case.results[run] = torch.cat(found[-new:], 1).flatten(0, 1)


@torch.no_grad()
def samples(case: Case, run: str) -> None:
    model, images = case.model(run), torch.randn(12, 3, 32, 32, generator=case.generator())
    case.plant(run, model, SAMPLES)
    order, size = torch.arange(12), 12
    if run != "reference":
        order, size = torch.randperm(12, generator=case.generator()), case.pick("rows", [3, 5, 12])
    with case.record(model, run, per_token=True):
        found = [model(each.to(case.dtype(run))).logits for each in images[order].split(size)]
    case.results[run] = torch.cat(found)[order.argsort()]


def engines(case: Case, run: str) -> None:
    """One run holds both: the engine samples, and the model is given what it has sampled."""
    if run == "reference":
        return
    model, chance = case.model("reference"), case.chance(case.fault)
    engine = Engine(model).to(case.dtype(run))
    if run == "faulty":
        _plant_in_the_engine(case, engine, chance.randrange(len(engine.stages)))
    prompts = models.sequences(4, case.generator())
    torch.manual_seed(case.seed)
    with case.record([model, engine], run, per_token=True):
        sequences = engine.serve(prompts, 6, case.pick("budget", [7, 16, 200]))
        model(**models.padded(sequences))


def _plant_in_the_engine(case: Case, engine: Engine, number: int) -> None:
    stage, path = engine.stages[number], f"stages.{number}"
    case.modules = [f"{path}.mixer" if case.fault in ENGINES[:2] else f"{path}.ffn"]
    if case.fault == "shifted position":
        stage.mixer.shift = 1
    elif case.fault == "other scale":
        stage.mixer.scaling *= 0.5
    elif case.fault == "other activation":
        stage.ffn.activation = F.relu
    elif case.fault == "swapped halves":
        stage.ffn.wide.weight.data = stage.ffn.wide.weight.data.flip(0)
    else:
        case.modules, case.kinds = [], ["weights"]
        for weight in engine.parameters():
            weight.data += 1e-3 * torch.randn_like(weight).sign()
