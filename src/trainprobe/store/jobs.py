"""Tells the ranks of one job from those of another, without communicating."""

import hashlib
import os
import re

from msgspec.structs import astuple, replace

from trainprobe.schema.records import Header

# Every rank must be given the same value of each, or the job could not meet.
_SHARED = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "MS_SCHED_PORT")
_ATTEMPT = re.compile(r".*attempt_\d+")


class StoredHeader(Header, frozen=True):
    job: str = ""  # equal in all ranks of a job; empty if its launcher gives no sign


def of_this_job(header: Header) -> StoredHeader:
    return replace(StoredHeader(*astuple(header)), job=this_job())


def this_job() -> str:
    signs = [os.environ.get(name, "") for name in _SHARED]
    # Jobs that follow one another use the same port, but torchrun gives each start its own folder.
    attempt = _ATTEMPT.match(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if attempt and os.environ.get("GROUP_WORLD_SIZE") == "1":
        signs.append(attempt[0])
    return hashlib.sha256(ascii(signs).encode()).hexdigest()[:16] if any(signs) else ""
