"""Each kind of input: how it is written, and the commands that read it."""

from collections.abc import Callable
from typing import NamedTuple

from readers import cann, checkpoints, dumps, profiles


class Kind(NamedTuple):
    write: Callable  # into a folder: so many items, and whether with a fault
    commands: tuple[str, ...]  # the first finds the fault
    items: str
    usual: int  # items, for measuring


_PROFILE = (
    "profile {bad} --against {good} --threshold 5 --workers 1",
    "profile {bad} --out {out} --workers 1 --json",
)
_WEIGHTS = ("diff-weights {good} {bad}", "diff-weights {bad} {bad} --json")
_COMPARE = "compare {good} {bad} --workers 1"
_DUMP = ("nan {bad} --workers 1", _COMPARE, "show {bad}")
_KERNELS = (*_DUMP, "msprobe parse -d {bad} -t npy -o {out} --overwrite")
_TREND = ("trend {bad}", "trend {good} {bad} --json --sqlite {out}.db")


def _configs(name):
    return (f"diff-config {{good}}/{name} {{bad}}/{name}",)


KINDS = {
    "trace": Kind(profiles.trace, _PROFILE, "kernels", 4000),
    "gzip trace": Kind(profiles.packed_trace, _PROFILE, "kernels", 4000),
    "Ascend trace": Kind(profiles.ascend_trace, _PROFILE, "kernels", 2000),
    "profile tables": Kind(profiles.tables, _PROFILE, "kernels", 3000),
    "profile databases": Kind(profiles.databases, _PROFILE, "kernels", 4000),
    "profile ranks": Kind(profiles.ranks, _PROFILE, "ranks", 100),
    "memory snapshot": Kind(profiles.snapshot, _PROFILE, "events", 4000),
    "memory records": Kind(profiles.memory_records, _PROFILE, "records", 100_000),
    "safetensors": Kind(checkpoints.safetensors, _WEIGHTS, "weights", 2000),
    "renamed weights": Kind(checkpoints.renamed, _WEIGHTS, "weights", 1000),
    "large tensor": Kind(checkpoints.large_tensor, _WEIGHTS, "rows", 4000),
    "torch": Kind(checkpoints.torch_file, _WEIGHTS, "weights", 1000),
    "old torch": Kind(checkpoints.old_torch_file, _WEIGHTS, "weights", 1000),
    "distributed": Kind(checkpoints.distributed, _WEIGHTS, "layers", 500),
    "ZeRO": Kind(checkpoints.zero, _WEIGHTS, "weights", 500),
    "Megatron": Kind(checkpoints.megatron, _WEIGHTS, "weights", 500),
    "ckpt": Kind(checkpoints.mindspore, _WEIGHTS, "weights", 1000),
    "tensor files": Kind(checkpoints.tensor_files, (_COMPARE, "nan {bad}"), "files", 500),
    "dump": Kind(dumps.dump, _DUMP, "layers", 2000),
    "dump ranks": Kind(dumps.dump_ranks, _DUMP, "ranks", 200),
    "kernel files": Kind(dumps.kernel_files, _DUMP, "layers", 150),
    "kernel statistics": Kind(dumps.kernel_statistics, _DUMP, "layers", 500),
    "CANN files": Kind(cann.kernel_files, _KERNELS, "kernels", 500),
    "CANN statistics": Kind(cann.kernel_statistics, _DUMP, "kernels", 500),
    "monitor": Kind(dumps.monitor, _TREND, "steps", 5000),
    "monitor names": Kind(dumps.monitor_names, _TREND, "names", 500),
    "monitor ranks": Kind(dumps.monitor_ranks, _TREND, "ranks", 30),
    "grad_probe": Kind(dumps.gradient_probe, _TREND, "steps", 300),
    "SingleSave": Kind(dumps.single_save, ("compare {good} {bad}",), "steps", 300),
    "pack": Kind(dumps.pack, _configs("pack.zip"), "steps", 2000),
    "YAML": Kind(dumps.hyperparameters, _configs("config.yaml"), "sections", 500),
    "script": Kind(dumps.script, _configs("launch.sh"), "flags", 1000),
    "mapping": Kind(
        dumps.mapping,
        (
            "diff-weights {good}/.weights {good}/.weights --mapping {bad}/names.yaml",
            "compare {good}/.dump {good}/.dump --workers 1 --mapping {bad}/names.yaml",
        ),
        "names",
        500,
    ),
}


def prepare(kind, folder, count):
    """Writes both sides, and returns each command's words."""
    places = {name: folder / name for name in ("good", "bad", "out")}
    for name in "good", "bad":
        places[name].mkdir(parents=True)
        kind.write(places[name], count, name == "bad")
    return [[word.format(**places) for word in line.split()] for line in kind.commands]
