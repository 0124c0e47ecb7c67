"""Sorts of pairs that train: accumulation, resuming and lockstep."""

import copy

import torch
from torch.nn import functional as F

from mutations.batching import faults, models
from mutations.batching.case import Case, NoPlace

ACCUMULATION = ["no division", "division twice", "mean of means", "padding counted"]
RESUMING = {
    "optimizer": "lost state",
    "schedule": "setting",
    "scaler": "lost state",
    "random state": "random state",
    "position in the data": "input data",
    "one weight": "weights",
}
LOCKSTEP = {each.__name__: each for each in (faults.other_scale, faults.skipped_channels)}


def _losses(model, sequences: list[torch.Tensor], more: int = 0) -> tuple[torch.Tensor, int, int]:
    """Their sum, and the numbers of real tokens and of all."""
    batch = models.padded(sequences, more=more)
    labels = batch["input_ids"][:, 1:]
    logits = model(**batch).logits[:, :-1].float()
    total = F.cross_entropy(logits.mT, labels, ignore_index=models.PAD, reduction="sum")
    return total, int((labels != models.PAD).sum()), labels.numel()


def _gradients(model) -> torch.Tensor:
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def accumulation(case: Case, run: str) -> None:
    """Without per_token."""
    model, generator = case.model(run).train(), case.generator()
    optimizer = getattr(torch.optim, case.pick("optimizer", ["SGD", "AdamW"]))(
        model.parameters(), 1e-3
    )
    fault, count = case.fault * (run == "faulty"), 1
    if run != "reference":
        count, case.kinds = case.pick("micro-batches", [2, 4]), ["accumulation", "constant factor"]
    with case.record(model, run):
        for step in range(2):
            sequences = sorted(models.sequences(8, generator), key=len)
            tokens = sum(len(each) - 1 for each in sequences)
            for start in range(0, 8, 8 // count):
                total, real, slots = _losses(model, sequences[start : start + 8 // count], 3)
                divisor = {"no division": real, "division twice": tokens * count}
                divisor |= {"mean of means": real * count, "padding counted": slots * count}
                (total / divisor.get(fault, tokens)).backward()
            if not step:
                case.results[run] = _gradients(model)
            if case.pick("clipped", [True, False]):
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


class _Training:
    def __init__(self, case: Case) -> None:
        self.case, self.is_low = case, case.precision == "bf16"
        self.model = models.build(case.architecture, case.seed, dropout=0.1).train()
        kind = case.pick("optimizer", ["AdamW", "SGD"])
        self.optimizer = getattr(torch.optim, kind)(
            self.model.parameters(), 1e-3, **{"momentum": 0.9} if kind == "SGD" else {}
        )
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda s: (s + 1) / 10)
        self.scaler = torch.amp.GradScaler("cpu", 256.0, growth_interval=2)

    def parts(self) -> dict:
        return {name: getattr(self, name) for name in ("model", "optimizer", "schedule", "scaler")}

    def step(self, number: int) -> None:
        sequences = models.sequences(
            3, torch.Generator().manual_seed(self.case.seed * 100 + number)
        )
        with torch.autocast("cpu", enabled=self.is_low):
            total, real, _ = _losses(self.model, sequences)
        self.scaler.scale(total / real).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        self.optimizer.zero_grad()


def resuming(case: Case, run: str) -> None:
    training, at, fault = _Training(case), case.pick("at", [2, 3]), case.fault * (run == "faulty")
    path = case.folder / "checkpoint.pt"
    if run == "reference":
        with case.record(training.model, run):
            for number in range(at + 2):
                if number == at:
                    states = {name: each.state_dict() for name, each in training.parts().items()}
                    torch.save(copy.deepcopy(states) | {"random": torch.get_rng_state()}, path)
                training.step(number)
        return
    states, case.kinds = torch.load(path), [RESUMING[case.fault]]
    if fault == "random state" and not any(getattr(m, "p", 0) for m in training.model.modules()):
        raise NoPlace
    if fault == "one weight":
        name = case.chance("weight").choice(
            [name for name, _ in training.model.named_parameters()][2:]
        )
        states["model"][name] = training.model.state_dict()[name] + 1e-3
    for name, part in training.parts().items():
        if name != fault:
            part.load_state_dict(states[name])
    training.optimizer.param_groups[0]["lr"] = states["optimizer"]["param_groups"][0]["lr"]
    if fault != "random state":
        torch.set_rng_state(states["random"])
    start = 0 if fault == "position in the data" else at
    with case.record(training.model, run, first_step=case.pick("first_step", [0, at])):
        for number in range(start, start + 2):
            training.step(number)


def lockstep(case: Case, run: str) -> None:
    """A policy samples and is trained on its samples. The fault begins in the third step."""
    model, generator = models.build(case.architecture, case.seed), case.generator()
    optimizer, state = torch.optim.AdamW(model.parameters(), 3e-3), {"is_late": False}
    case.plant(run, model, LOCKSTEP, lambda hidden: state["is_late"])
    options = (
        {"save_lockstep": 1} if run == "reference" else {"lockstep": case.folder / "reference"}
    )
    is_low = case.precision == "bf16" and run != "reference"
    torch.manual_seed(case.seed + (run != "reference"))
    with case.record(model, run, **options):
        for step in range(3):
            state["is_late"], ids = step == 2, torch.randint(3, 200, (4, 8), generator=generator)
            with torch.autocast("cpu", enabled=is_low, cache_enabled=False):
                for _ in range(2):
                    with torch.no_grad():
                        chances = model(ids).logits[:, -1].float().softmax(-1)
                    ids = torch.cat([ids, torch.multinomial(chances, 1)], 1)
                logits = model(ids).logits[:, :-1].float()
            rewards = (ids[:, -1:] % 7 - 2.5) / 3
            (F.cross_entropy(logits.mT, ids[:, 1:], reduction="none") * rewards).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    case.results[run] = logits.detach()
