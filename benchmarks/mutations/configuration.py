"""All that decides one training."""

from dataclasses import dataclass

PRECISIONS = ("fp32", "bf16", "fp16", "autocast-bf16", "autocast-fp16")


@dataclass(frozen=True)
class Configuration:
    architecture: str
    seed: int
    optimizer: str
    dropout: float
    clip: bool
    steps: int
    average: bool = False  # whether a moving average of the weights is kept
    schedule: bool = False
    ranks: int = 1
    kernel: str = ""  # the custom operator that one module calls

    # The reference leaves the rest as it is.
    device: str = "cpu"
    precision: str = "fp32"
    attention: str = "sdpa"
    checkpointing: bool = False
    implementation: str = ""  # of torch's optimizer: "foreach" or "fused"
    masters: bool = False  # whether the optimizer updates fp32 copies of 16-bit weights
    rewrites: tuple[str, ...] = ()
    fault: str = ""
    first_step: int = 0  # of the fault
