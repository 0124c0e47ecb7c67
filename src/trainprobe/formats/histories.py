"""Opens what any monitor wrote."""

import os

from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.history import History
from trainprobe.schema.paths import user_path
from trainprobe.store.history import open_stored_history


def open_history(location: str | os.PathLike[str]) -> History:
    path = user_path(location)
    if not path.exists():
        raise TrainprobeError(f"there is no {path}. Check the path.")
    found = open_stored_history(path.parent if path.suffix == ".monitor" else path)
    if found is None:
        from trainprobe.formats.msprobe.monitor_files import open_monitor_files

        found = open_monitor_files(path)
    if found is None:
        raise TrainprobeError(
            f"{path} holds nothing that a monitor wrote. Watch the training with "
            "`trainprobe run --monitor`; for a recorded run, use `trainprobe compare` or `nan`."
        )
    return found
