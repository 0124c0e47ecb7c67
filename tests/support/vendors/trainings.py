"""Records the runs of tests/devices/test_vendors.py, in the folder that it is given."""

import math
import sys
from pathlib import Path

from support.vendors import ascend
from support.vendors.faults import FACTORS, FAULTS
from support.vendors.models import record
from trainprobe.capture.device.proofs import Proofs

folder = Path(sys.argv[1])
# The host takes the fingerprints, which is three times as fast here.
Proofs.allows = lambda *_: False
record(folder / "checked", "llama", "ascend", steps=1, check=True)
ascend.MASK_SIDE = 32

for (name, dtype, stack), faults in FAULTS.items():
    record(folder / f"{name} {stack}", name, stack, dtype)
    for kernel, result, _ in faults:
        planted = {(kernel, result): FACTORS[name]}
        record(folder / f"{name} {kernel} {result}", name, stack, dtype, 1, planted)
    if name == "llama" and stack != "cuda":
        record(folder / f"no dropout {stack}", "llama with dropout", stack, dtype, 1, dropout=False)
record(folder / "resnet cpu", "resnet", "cpu")
for result in 1, 2:
    planted = {("native_batch_norm_backward", result): FACTORS["resnet"]}
    run = folder / f"resnet native_batch_norm_backward {result}"
    record(run, "resnet", "ascend", steps=1, faults=planted)
record(folder / "resnet again", "resnet", "ascend")
record(folder / "llama again", "llama", "fused ascend", "bfloat16")
planted = {("EngineRMSNorm_backward", 0): math.nan}
record(folder / "nan", "llama", "transformer engine", steps=1, faults=planted)
