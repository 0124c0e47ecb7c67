"""msprobe's csv2tensorboard_by_step."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainprobe.compat.monitor import sources
from trainprobe.compat.monitor.outputs import summary_writer
from trainprobe.compat.monitor.sources import TARGET, PathLike
from trainprobe.store.files import output_folder


def csv2tensorboard_by_step(
    monitor_path: PathLike,
    time_start: str | None = None,
    time_end: str | None = None,
    process_num: int = 1,
    data_type_list: Sequence[str] | None = None,
    output_dirpath: PathLike | None = None,
) -> Path:
    """Write a monitor's CSV files as curves, into `rank<R>/<kind>/`, and return the folder."""
    folder = sources.given_or_stamped(output_dirpath, "csv2tensorboard_by_step")
    writers: dict[str, Any] = {}
    with ExitStack() as undo:
        rank = None
        for table in sources.monitor_tables(monitor_path, time_start, time_end, data_type_list):
            if table.rank != rank:  # each writer holds a file and a thread
                undo.close()
                rank, writers = table.rank, {}
            if table.kind not in writers:
                own = output_folder(folder, f"rank{rank}", re.sub(r"\W", "_", table.kind)[:100])
                writers[table.kind] = undo.enter_context(summary_writer(own))
            names = table.statistics
            columns = (table.rows[name].tolist() for name in ("step", *TARGET, *names))
            for step, name, stage, micro, *values in zip(*columns, strict=True):
                tag = f"vp{stage}:{name}" + f":micro{micro}" * table.has_micro_steps
                for op, value in zip(names, values, strict=True):
                    writers[table.kind].add_scalar(f"{tag}/{op}", value, step)
    return folder
