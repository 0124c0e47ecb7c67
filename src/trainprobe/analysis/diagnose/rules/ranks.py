"""What data-parallel ranks should do differently, and what all ranks should do together."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trainprobe.analysis.diagnose.rule import JOB_RULES, Finding, Harm, Refuted, rule
from trainprobe.analysis.diagnose.rules.clipping import treatments
from trainprobe.analysis.diagnose.rules.repetition import batch_of, digest_of_batch, draws_of
from trainprobe.analysis.diagnose.training_step import TrainingStep
from trainprobe.analysis.graph import phases
from trainprobe.analysis.graph.gradient_treatment import Act, as_reduced
from trainprobe.analysis.ranks.sets import mask_of, named
from trainprobe.schema.records import NONE

_MOST_DRAWS = 8


class RankStep(NamedTuple):
    """The little of one rank's step that is held against the others."""

    replicas: frozenset[int]  # ranks that it sums gradients with, and exchanges no activation with
    has_peers: bool
    batch: tuple[int, ...]
    batch_call: int
    draws: dict[bytes, int]
    is_librarys_loop: bool
    own_clip: int  # a call that clips by the norm of this rank's gradients alone
    norm_before: bytes  # a hash of the norms that it clips by
    weights: tuple[bytes, ...]  # hashes of those that it updates
    # By a weight, its hash and that of its gradient from backward: what the update reads, where.
    finished: dict[bytes, tuple[bytes, int]]


def summary_of(step: TrainingStep) -> RankStep:
    graph, summing, exchanging = step.graph, set[int](), set[int]()
    inputs = graph.inherited_marks(step.marks(value for _, value in batch_of(step)))
    consumed = graph.ancestor_marks(step.marks(each.gradient for each in step.trained))
    for each in graph.step.transfers:
        ranks, call = graph.step.tables.groups[each.group].ranks, graph.calls[each.call]
        is_activation = any(inputs[x] and step.from_trained[x] for x in each.sent)
        is_in_pass = any(step.feeds_loss[x] for x in each.received) and is_activation
        if is_in_pass or each.pattern in ("send", "recv"):
            exchanging.update(ranks if each.peer == NONE else [each.peer])
        elif "reduce" in each.pattern and call.phase >= phases.BACKWARD:
            is_gradient = any(consumed[x] and graph.elements[x].size > 1 for x in each.received)
            summing.update(ranks if is_gradient else ())
    found = treatments(step)
    own = [x.call for x in found if x.act == Act.CLIP and x.looks != x.call and not x.collectives]
    own = [call for call in own if not any(x.act == Act.REDUCE and x.call > call for x in found)]
    draws = [(h, x) for x, h in draws_of(step) if graph.calls[x].module != NONE][:_MOST_DRAWS]
    return RankStep(
        frozenset(summing - exchanging - {graph.step.rank}),
        bool(graph.step.transfers),
        digest_of_batch(step),
        next((entry for entry, _ in batch_of(step)), NONE),
        dict(draws),
        any(map(step.is_in_a_library, step.backward_calls)),
        next(iter(own), NONE),
        b"".join(
            graph.hashes[v] for x in found if x.call in own for v in graph.calls[x.looks].outputs
        ),
        tuple(graph.hashes[weight.value] for weight in step.trained),
        dict(_finished(step)),
    )


def _finished(step: TrainingStep) -> Iterator[tuple[bytes, tuple[bytes, int]]]:
    graph = step.graph
    for weight in step.trained:
        start = as_reduced(graph, weight.gradient)
        sizes = {graph.elements[x].size for x in (weight.value, weight.gradient, start)}
        if len(sizes) == 1 and (found := step.contents(start)) and found.minimum < found.maximum:
            key = (
                weight.name.encode() + graph.hashes[weight.value] + found.hash.to_bytes(8, "little")
            )
            yield key, (graph.hashes[weight.gradient], weight.listing)


Ranks = Mapping[int, RankStep]
JobResults = Iterator[tuple[int, Finding | Refuted]]


@rule(
    Harm.LEARNS_WORSE,
    "Give each rank its own part of the data, as a DistributedSampler does.",
    among=JOB_RULES,
)
def same_data_on_ranks(ranks: Ranks) -> JobResults:
    """Data-parallel ranks train on the same batch."""
    for rank, own in ranks.items():
        if own.batch and (peers := own.replicas & ranks.keys()):
            if alike := [each for each in peers if ranks[each].batch == own.batch]:
                reason = f"trains on the same batch as data-parallel {named(mask_of(alike))}"
                yield rank, Finding(own.batch_call, reason, key="any")
                return
            yield rank, Refuted("any")


@rule(Harm.LEARNS_WORSE, "Give each rank a seed of its own, such as seed + rank.", among=JOB_RULES)
def same_dropout_on_ranks(ranks: Ranks) -> JobResults:
    """Data-parallel ranks draw the same dropout masks."""
    for rank, own in ranks.items():
        for digest, call in own.draws.items():
            if alike := [x for x in own.replicas & ranks.keys() if digest in ranks[x].draws]:
                reason = f"draws the same random numbers as {named(mask_of(alike))}"
                # The trainers of transformers, Lightning and Megatron seed all ranks alike.
                yield rank, Finding(call, reason, may_be_meant=own.is_librarys_loop, key="any")
                return


@rule(
    Harm.LEARNS_WORSE,
    "Sum the squared norms over all shards' ranks, as FSDP's clip_grad_norm_ does.",
    among=JOB_RULES,
)
def clipped_by_one_shard(ranks: Ranks) -> JobResults:
    """Each rank clips its part of the gradients by that part's own norm."""
    clipping = {rank: own for rank, own in ranks.items() if own.own_clip != NONE and own.has_peers}
    for rank, own in list(clipping.items())[:1]:
        others = [x for x, each in clipping.items() if each.norm_before != own.norm_before]
        if others and all(clipping[x].weights == own.weights for x in others):
            yield rank, Refuted("any")  # replicas, whose missing reduction `ranks` finds
        elif others:
            reason = (
                f"clips by the norm of this rank's gradients alone, which is not that on "
                f"{named(mask_of(others))}"
            )
            yield rank, Finding(own.own_clip, reason, key="any")


@rule(
    Harm.LEARNS_NOTHING,  # so it precedes what `ranks` finds of its effect
    "Scale and clip a replicated weight's gradient in the same way on every rank.",
    among=JOB_RULES,
)
def gradient_changed_on_some_ranks(ranks: Ranks) -> JobResults:
    """Backward gives replicas the same gradient, and their updates read different ones."""
    firsts: dict[bytes, tuple[int, bytes]] = {}
    for rank, own in ranks.items():
        for key, (digest, listing) in own.finished.items():
            other, theirs = firsts.setdefault(key, (rank, digest))
            if theirs != digest:
                reason = (
                    f"backward gives it the same gradient as on rank {other}, and the update reads "
                    "another, so the replicas drift apart"
                )
                yield rank, Finding(listing, reason, key="any")
                return
