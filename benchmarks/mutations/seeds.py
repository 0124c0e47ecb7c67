"""Turns a seed into three recorded runs (reference, healthy, faulty) and their label."""

import random
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from mutations import results
from mutations.architectures import GROUPS
from mutations.configuration import PRECISIONS, Configuration
from mutations.faults import FAULTS, Fault
from mutations.job import NoPlace
from mutations.ranks import RANKS, Trainer
from mutations.rewrites import REWRITES, rewrite
from mutations.training import prepare

SHARE_WITH_RANKS = 1 / 12


def record_seed(
    trainer: Trainer, seed: int, folder: Path, names: list[str], steps: int, depth: str, device: str
) -> dict:
    names = [name for group in names for name in GROUPS.get(group, [group])]
    chance = random.Random(seed)
    ranks = RANKS if chance.random() < SHARE_WITH_RANKS else 1
    faults = [fault for fault in FAULTS.values() if fault.needs.get("ranks", [1]) == [ranks]]

    def record(config: Configuration, name: str):
        shutil.rmtree(folder / name, ignore_errors=True)
        return trainer.record(config, folder / name, depth=depth, random_on_cpu=device != "cpu")

    redrawn = []
    for fault in chance.sample(faults, len(faults)):
        try:
            reference, healthy, faulty = draw(seed, names[seed % len(names)], steps, device, fault)
            wrong, blame = record(faulty, "faulty")
        except NoPlace:
            continue
        right, _ = record(healthy, "healthy")
        if not results.differ(right, wrong) or _only_rounds_otherwise(trainer, faulty, fault):
            redrawn.append(fault.name)
            continue
        size, where = results.size(
            record(reference, "reference")[0], right, wrong, faulty.precision
        )
        return asdict(faulty) | asdict(blame) | {"size": size, "where": where, "redrawn": redrawn}
    raise NoPlace(f"no fault changes the training of seed {seed}")


def draw(
    seed: int, architecture: str, steps: int, device: str, fault: Fault
) -> tuple[Configuration, Configuration, Configuration]:
    """The reference and the healthy and faulty suspects, set up as the fault needs."""
    chance = random.Random(f"{seed} {fault.name} configuration")

    def choose(name: str, usual):
        return chance.choice(fault.needs.get(name, usual))

    optimizer = choose("optimizer", ["adamw", "sgd"])
    masters = choose("masters", [True] if steps >= 5 else [False, False, True])
    # Adam's epsilon is zero in fp16, so nobody trains that way without master weights.
    possible = [p for p in PRECISIONS if p != "fp16" or optimizer == "sgd" or masters]
    precision = choose("precision", possible)
    narrow = precision in ("bf16", "fp16")
    reference = Configuration(
        architecture,
        seed,
        optimizer,
        choose("dropout", [0.0, 0.1]),
        choose("clip", [False, True]),
        steps,
        average=choose("average", [False, False, False, True]),
        schedule=choose("schedule", [False, False, True]),
        ranks=choose("ranks", [1]),
        kernel=choose("kernel", [""]),
    )
    implementation = chance.choice(["", "", "foreach", "fused"])
    if (optimizer, implementation) == ("sgd", "fused") and narrow:
        # Not healthy: PyTorch 2.13's fused SGD on CPU leaves 16-bit weights as they were.
        implementation = "foreach"
    healthy = replace(
        reference,
        device=device,
        precision=precision,
        attention=chance.choice(["sdpa", "eager"]),
        checkpointing=chance.random() < 0.25,
        implementation=implementation,
        masters=masters and narrow,
    )
    healthy = replace(healthy, rewrites=_draw_rewrites(healthy, choose("rewrite", [""]), chance))
    first_steps = range(steps)[fault.steps]
    if not first_steps:
        raise NoPlace
    faulty = replace(healthy, fault=fault.name, first_step=chance.choice(first_steps))
    return reference, healthy, faulty


def _draw_rewrites(config: Configuration, needed: str, chance: random.Random) -> tuple[str, ...]:
    count = max(chance.randrange(4), bool(needed))
    names = chance.sample(list(REWRITES), len(REWRITES))
    if config.ranks > 1 and chance.random() < 0.5:
        # Few seeds have ranks, so these would hardly ever be drawn.
        names.sort(key=lambda name: not name.startswith("reduce_"))
    names.sort(key=lambda name: name != needed)
    job, chosen = prepare(config) if count else None, []
    for name in names:
        if len(chosen) == count:
            break
        try:
            rewrite(job, name)
        except NoPlace:
            continue
        chosen.append(name)
    return tuple(chosen)


def _only_rounds_otherwise(trainer: Trainer, faulty: Configuration, fault: Fault) -> bool:
    """A shift before a norm changes nothing, yet in 16 bits it moves every result a little."""
    if faulty.precision == "fp32" or not fault.may_cancel:
        return False
    plain = replace(faulty, precision="fp32", masters=False)
    wrong, _ = trainer.record(plain, None)
    right, _ = trainer.record(replace(plain, fault=""), None)
    return not results.differ(right, wrong)
