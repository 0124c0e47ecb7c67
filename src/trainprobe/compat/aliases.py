"""The modules that a script gets when it imports msprobe under `trainprobe run`."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from trainprobe import compat
from trainprobe.compat import mindspore
from trainprobe.schema.errors import TrainprobeError

_IN_ACL_GRAPHS = ("acl_save", "acl_stat", "acl_tensor_save", "get_acl_stat_dict")
_FOR_TORCHAIR = ("set_fx_dump_config", "set_ge_dump_config")
# Scripts import these beside names that they do use, so only using them is refused.
_REFUSED = {
    "PtdbgDispatch": "is not available. Use the task acc_check, or `trainprobe run --check`",
    **dict.fromkeys(
        ("save", "save_grad", "step"),
        "writes from inside a graph, which needs Ascend. Use level L2, or PrecisionDebugger.save",
    ),
    "PrecisionChecker": "is not available. Compare an eager run with a compiled one that is "
    "recorded with `trainprobe run --inside-compiled`",
    "AclGraphDumper": "dumps from inside a captured graph, which needs msprobe's own Ascend "
    "kernels. Run the model eagerly with PrecisionDebugger, as `vllm serve --enforce-eager` does",
    **dict.fromkeys(
        _IN_ACL_GRAPHS,
        "works inside a captured graph, which needs msprobe's own Ascend kernels. Run the model "
        "eagerly, and call PrecisionDebugger.save at level debug",
    ),
    "set_ge_dump_config": "is not available. Set `dump_config.enable_dump` and "
    "`dump_config.dump_path` on torchair's CompilerConfig yourself; trainprobe reads that dump",
    "set_fx_dump_config": 'is not available. Set `debug.data_dump.type = "npy"` on torchair\'s '
    "CompilerConfig yourself, or run the model eagerly with PrecisionDebugger",
}
# Run with `-m`, which needs a module's own code.
_PROGRAMS = {"msprobe.core.monitor.anomaly_processor": "monitor/anomaly_processor.py"}
_MODULES = {
    "msprobe": ["GradComparator"],
    "msprobe.core": ["SingleSave", "SingleComparator"],
    "msprobe.core.config_check": ["ConfigChecker"],
    "msprobe.core.monitor": [],
    "msprobe.core.monitor.csv2db": ["csv2db", "CSV2DBConfig"],
    "msprobe.core.monitor_v2": [],
    "msprobe.core.monitor_v2.trainer": ["TrainerMonitorV2"],
    "msprobe.mindspore": [*mindspore.__all__, "save", "save_grad", "step"],
    "msprobe.pytorch": [
        *("PrecisionDebugger", "TrainerMon", "compare", "compare_distributed"),
        *("module_dump", "module_dump_end", "random_save", "seed_all"),
        *("AclGraphDumper", "acl_save", *_FOR_TORCHAIR),
    ],
    "msprobe.pytorch.aclgraph_dump": [*_IN_ACL_GRAPHS],
    "msprobe.pytorch.aclgraph_dumper": ["AclGraphDumper"],
    "msprobe.pytorch.compile_accuracy_checker": [],
    "msprobe.pytorch.compile_accuracy_checker.precision_checker": ["PrecisionChecker"],
    "msprobe.pytorch.monitor": [],
    "msprobe.pytorch.monitor.csv2tb": ["csv2tensorboard_by_step"],
    "msprobe.pytorch.online_dispatch": ["PtdbgDispatch"],
    "msprobe.pytorch.torchair_dump": [*_FOR_TORCHAIR],
}


class _AbsentModuleError(TrainprobeError, ModuleNotFoundError):
    """Also an ImportError, for scripts that try one framework and then another."""


class _Refused:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TrainprobeError(f"{self._name} {_REFUSED[self._name]}. See docs/msprobe.md.")

    def __getattr__(self, method: str) -> "_Refused":
        if method.startswith("_"):
            raise AttributeError(method)
        return self


class _Aliases(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in _MODULES:
            return ModuleSpec(fullname, self, is_package=True)
        if fullname in _PROGRAMS:
            file = Path(compat.__file__).parent / _PROGRAMS[fullname]
            return spec_from_file_location(fullname, file)
        if fullname.startswith("msprobe."):
            raise _AbsentModuleError(
                f"{fullname} is not among the names of msprobe that trainprobe provides. "
                "docs/msprobe.md lists them."
            )
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = _MODULES[module.__name__]
        home = mindspore if module.__name__ == "msprobe.mindspore" else compat

        def find(name: str) -> Any:
            if name in names:
                return _Refused(name) if name in _REFUSED else getattr(home, name)
            if f"{module.__name__}.{name}" in _MODULES:
                return importlib.import_module(f"{module.__name__}.{name}")
            raise AttributeError(f"trainprobe's {module.__name__} has no {name!r}")

        vars(module).update(__all__=names, __getattr__=find)


def take_over() -> None:
    """Called while `import msprobe` runs, which returns what it then finds in `sys.modules`."""
    sys.meta_path.insert(0, _Aliases())
    sys.modules.pop("msprobe", None)
    importlib.import_module("msprobe")
