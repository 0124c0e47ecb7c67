"""Follows a Python program that a script has started, through whatever shells and launchers."""

import atexit
import os
import sys
import threading
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

from trainprobe.capture import ranks
from trainprobe.capture.patching import wrap
from trainprobe.capture.script_hooks import after_import
from trainprobe.launching import endings, ray_workers
from trainprobe.launching.commands import LAUNCHERS, Ticket, training_in
from trainprobe.launching.ownership import Ownership, Standing, group_of_ranks
from trainprobe.launching.seeding import seed_on_import
from trainprobe.launching.workers import Following

_NOT_FOLLOWED = ("trainprobe", "msprobe", "loky")


def arrive(text: str) -> None:
    """Is called by `startup/sitecustomize.py`. Most programs never import a framework."""
    ticket, is_ray = Ticket.decode(text), ray_workers.is_worker()
    job, shared = ticket.job, ticket.shared
    if shared and not shared.is_dir():
        if not ticket.mark:  # a daemon, such as tmux or Ray's, has outlived the script
            return
        shared = None
    if shared and ticket.mark:
        with suppress(OSError):
            (shared / ticket.mark).touch()
    if _is_not_followed():
        return
    if job.import_first:
        sys.path.insert(0, job.import_first)
    undo = ExitStack()  # its hooks stay until the program ends
    following = Following(job, Ownership(shared), undo, _seed_now(ticket, undo), True, is_ray)
    if not (process := following.process):
        return
    # Lightning's ranks run the script from its first line, and learn their rank from the group.
    process.waits_for_group = _is_local_rank() and ranks.from_variables(job.framework) == (0, 1)
    process.begin(partial(_identify, ticket))
    if is_ray:
        ray_workers.follow_worker(process, undo)
    else:
        process.on_claim = cache(partial(endings.Writing, shared))
        _end_at_exit(following, process.ownership, undo)


def _end_at_exit(following: Following, ownership: Ownership, undo: ExitStack) -> None:
    exits: list[SystemExit] = []
    undo.enter_context(wrap(sys, "exit", partial(_around_exit, exits)))
    undo.enter_context(wrap(type(exit), "__call__", partial(_around_exit, exits)))

    @atexit.register  # the first, so it runs last
    def end() -> None:
        following.end(getattr(sys, "last_value", None) or (exits.pop() if exits else None))
        ownership.remove()


def _is_not_followed() -> bool:
    """Commands of trainprobe's, and multiprocessing's workers, which are followed otherwise."""
    program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    if sys.argv[0] == "-c":
        return program.startswith("from multiprocessing.")
    return os.path.basename(program).partition(".")[0] in _NOT_FOLLOWED and program[-3:] != ".py"


def _is_local_rank() -> bool:
    return "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def _seed_now(ticket: Ticket, undo: ExitStack) -> int | None:
    """A library's program, such as pip or a daemon, is seeded only if it imports the framework."""
    seed, framework = ticket.job.seed, ticket.job.framework
    if seed is None:
        return None
    if "LOCAL_RANK" in os.environ or ranks.from_variables(framework) != ticket.inherited:
        return seed
    if (name := training_in(sys.orig_argv)) and not LAUNCHERS.fullmatch(name):
        return seed + ticket.seed_offset
    undo.enter_context(after_import(framework.name, lambda _: seed_on_import(seed, undo)))
    return None


def _identify(ticket: Ticket) -> tuple[str, Standing]:
    own = ticket.job.framework.backend().rank_and_world_size()
    if own != ticket.inherited and own[1] > 1:
        return group_of_ranks(own[1]), Standing.RANK
    return f"program {os.getpid()}", Standing.HELPER


def _around_exit(exits: list[SystemExit], original: Any, args: Any, kwargs: Any) -> Any:
    """Python does not tell an exit handler the exit code."""
    try:
        return original(*args, **kwargs)
    except SystemExit as raised:
        if threading.current_thread() is threading.main_thread():
            exits[:] = [raised]
        raise
