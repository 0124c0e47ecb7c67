"""Tells the ranks of one job from those of another, without communicating."""

import hashlib
import os
import re

from msgspec.structs import astuple, replace

from trainprobe.schema.records import Header

# Every rank must be given the same value of each, or the job could not meet.
_SHARED = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "MS_SCHED_PORT")
# A launcher's count of the processes that it started at once, and its names for that start.
_STARTS = {
    "SLURM_STEP_NUM_TASKS": ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    "OMPI_COMM_WORLD_SIZE": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
}
_ATTEMPT = re.compile(r".*attempt_\d+")


class StoredHeader(Header, frozen=True):
    job: str = ""  # equal in all ranks of a job; empty if its launcher gives no sign


def of_this_job(header: Header) -> StoredHeader:
    return replace(StoredHeader(*astuple(header)), job=this_job(header.world_size))


def this_job(world_size: int) -> str:
    signs = [os.environ.get(name, "") for name in _SHARED]
    # Jobs that follow one another use the same port, but torchrun gives each start its own folder.
    attempt = _ATTEMPT.match(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if attempt and os.environ.get("GROUP_WORLD_SIZE") == "1":
        signs.append(attempt[0])
    # Only a start of all ranks, or of all nodes' torchruns, has one name on every rank.
    whole = str(world_size), os.environ.get("GROUP_WORLD_SIZE", "")
    for count, names in _STARTS.items():
        if os.environ.get(count, "?") in whole and "SLURM_HET_SIZE" not in os.environ:
            signs += [os.environ.get(name, "") for name in names]
    return hashlib.sha256(ascii(signs).encode()).hexdigest()[:16] if any(signs) else ""
