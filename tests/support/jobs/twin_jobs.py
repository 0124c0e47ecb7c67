"""Records the same jobs with the native recorder and with its twin."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch.distributed as dist
from twins import recorder

from support.jobs import collective_jobs, layout_jobs

LAYOUTS = ("manual", "ddp", "fsdp", "dtensor", "megatron", "pipeline")

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    collective_jobs.time = SimpleNamespace(time=lambda: 0.0, time_ns=lambda: 7)  # it sends the time
    for name in "native", "python":
        # A group of its own, since a backend counts the collectives.
        rendezvous = (folder / f"rendezvous-{name}").as_uri()
        dist.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
        with recorder(name, same_routes=True):
            collective_jobs.record(folder / name, "collectives", collective_jobs.every_kind)
            for layout in LAYOUTS:
                layout_jobs.record(folder / name / layout, layout)
        dist.destroy_process_group()
