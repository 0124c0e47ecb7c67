"""Is run by each Python that a script starts under `trainprobe run`, whatever its version.

It restores the variables and sys.path, runs the sitecustomize that it hides, and then follows the
program. `commands.py` has set the variables.
"""

import os
import sys

here = os.path.dirname(__file__)


def follow(ticket):  # type: ignore[no-untyped-def]
    """With the parent's trainprobe: this Python may have another, or none."""
    from importlib import machinery, util

    try:
        root = os.path.dirname(os.path.dirname(os.path.dirname(here)))
        spec = machinery.PathFinder.find_spec("trainprobe", [root])
        if spec and spec.loader and "trainprobe" not in sys.modules:
            sys.modules["trainprobe"] = util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["trainprobe"])
        from trainprobe.launching.programs import arrive

        arrive(ticket)
    except Exception as error:
        sys.stderr.write("trainprobe: this process is not recorded: " + repr(error) + "\n")


ticket = os.environ.pop("TRAINPROBE_PARENT", "")
paths = os.environ.pop("PYTHONPATH", "")
paths = paths.replace(os.path.join(here, os.curdir), "").replace(here + os.pathsep, "")
place = sys.path.index(here) if here in sys.path else 0
sys.path[:] = [path for path in sys.path if path != here]
if paths:
    os.environ["PYTHONPATH"] = paths
    # A shell has added to what was empty, and Python takes an empty entry for the directory.
    if "" in paths.split(os.pathsep) and os.getcwd() not in sys.path:
        sys.path.insert(place, os.getcwd())
own = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to
try:
    __import__("sitecustomize")  # if there is none, Python passes over the error
finally:
    if ticket and sys.version_info >= (3, 10):
        follow(ticket)
