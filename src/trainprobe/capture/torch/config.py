"""Takes a PyTorch process's configuration. It draws no random number and starts no device."""

import ctypes
import platform
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainprobe.capture.config import files, host, keeper
from trainprobe.capture.nested import Flattened, storable_text
from trainprobe.capture.torch import settings
from trainprobe.capture.torch.context import flattened
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.capture.torch_base.unwrapping import dtype_name, has_data, unwrap
from trainprobe.schema.config import VERSION, Configuration, Sample, Settings
from trainprobe.store.config import write_snapshot

_ACCELERATORS = ("cuda", "npu", "xpu")


def save_snapshot(
    folder: Path,
    models: Sequence[nn.Module],
    optimizers: Sequence[Any],
    batch: Any,
    paths: Sequence[Path],
) -> None:
    """The configuration with weights, a batch and files. A failure is raised."""
    with private.unobserved():
        config = take_config(folder, "a snapshot", models, optimizers)
        if models:
            config.weights = weight_samples(models, 0)
        if batch is not None:
            config.batches = batch_samples(flattened(batch=batch), 0)
    for path in paths:
        files.add_file(config, path)
    write_snapshot(folder, settings.rank_and_world_size()[0], config)


@contextmanager
def never_raising() -> Iterator[None]:
    """Nor does a recording see the operators that run inside."""
    try:
        with private.unobserved():
            yield
    except Exception as error:
        keeper.warn_not_kept(error)


class Keeper(keeper.ConfigKeeper):
    def _take(self, moment: str, models: Sequence[Any], in_forward: bool) -> Configuration:
        return take_config(self._folder, moment, models, (), self._directory, in_forward)

    def _optimizer(self, optimizer: Any, index: int) -> Settings:
        return _optimizer(optimizer, index)

    def _unobserved(self) -> AbstractContextManager[object]:
        return private.unobserved()


def take_config(
    output: Path,
    moment: str,
    models: Iterable[nn.Module],
    optimizers: Sequence[Any],
    directory: Path | None = None,
    in_forward: bool = False,
) -> Configuration:
    """All but weights and batches. A part that fails is listed as a gap."""
    config = Configuration(
        version=VERSION, moment=moment, world_size=settings.rank_and_world_size()[1]
    )
    parts: dict[str, Callable[[], object]] = {
        "packages": lambda: host.packages() | {"torch": str(torch.__version__)},
        "devices": _devices,
        "environment": host.environment,
        "switches": lambda: settings.switches() | (settings.autocast() if in_forward else {}),
        "seeds": lambda: host.seeds() | {n: str(g.initial_seed()) for n, g in _generators()},
        "random_states": lambda: host.random_states() | _random_states(),
        "model": lambda: _model(models),
        "optimizers": lambda: _optimizers(optimizers),
    }
    keeper.fill(config, parts)
    with files.noting_failure(config, "arguments"):
        files.add_program(config, output.absolute(), directory or files.working_directory())
        files.add_megatron_arguments(config)
    return config


def weight_samples(models: Sequence[nn.Module], call: int) -> list[Sample]:
    named = (
        (f"{index}:{name}" if index else name, weight)
        for index, model in enumerate(models)
        for name, weight in model.named_parameters(remove_duplicate=False)
    )
    return _samples(named, call)


def batch_samples(leaves: Flattened, call: int) -> list[Sample]:
    return _samples(zip(leaves.names, leaves.tensors, strict=True), call)


def _samples(named: Iterable[tuple[str, Any]], call: int) -> list[Sample]:
    samples = []
    for name, given in named:
        is_tensor = isinstance(given, torch.Tensor)
        tensor, form = unwrap(given if is_tensor else torch.tensor(given.copy(), device="cpu"))
        fingerprint = b""  # counted as not checked
        if has_data(form) and not nn.parameter.is_lazy(given):
            with suppress(ValueError, RuntimeError):  # FSDP has freed its memory
                fingerprint = fingerprint_host(tensor.detach().cpu())
        shape, dtype = tuple(tensor.shape), dtype_name(tensor.dtype)
        samples.append(Sample(call, storable_text(name), fingerprint, shape, dtype))
    return samples


def _started_accelerators() -> Iterator[tuple[str, Any]]:
    for name in _ACCELERATORS:
        module: Any = getattr(torch, name, None)
        if hasattr(module, "is_initialized") and module.is_initialized():
            yield name, module


def _devices() -> Settings:
    found = {
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": str(torch.get_num_threads()),
        "accelerator": "none",
    }
    for name, module in _started_accelerators():
        found["accelerator"] = f"{name}: {module.get_device_name(module.current_device())}"
    for name in "cuda", "hip":
        if version := getattr(torch.version, name, None):
            found[name] = str(version)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found["backend"] = str(torch.distributed.get_backend())
    return found


def _generators() -> Iterator[tuple[str, torch.Generator]]:
    yield "torch", torch.default_generator
    for name, module in _started_accelerators():
        for generator in getattr(module, "default_generators", ())[module.current_device() :][:1]:
            yield f"torch.{name}", generator


def _random_states() -> Settings:
    # Through the address: .numpy() fails inside torch.func's transforms.
    states = ((name, generator.get_state()) for name, generator in _generators())
    return {name: host.digest(ctypes.string_at(s.data_ptr(), s.numel())) for name, s in states}


def _model(models: Iterable[nn.Module]) -> Settings | None:
    weights = {id(w): w for model in models for w in model.parameters()}.values()
    sizes: Counter[str] = Counter()
    for weight in weights:
        if not nn.parameter.is_lazy(weight):
            sizes[f"{dtype_name(weight.dtype)} parameters"] += weight.numel()
            sizes["frozen parameters"] += 0 if weight.requires_grad else weight.numel()
    return {name: f"{size:,}" for name, size in sizes.items()} or None


def _optimizers(optimizers: Sequence[Any]) -> Settings | None:
    each = (_optimizer(one, index) for index, one in enumerate(optimizers[: keeper.MAX_OPTIMIZERS]))
    return {name: value for found in each for name, value in found.items()} or None


def _optimizer(optimizer: Any, index: int) -> Settings:
    groups = list(getattr(optimizer, "param_groups", ()))
    return keeper.optimizer_settings(optimizer, index, groups, _texts)


def _texts(group: dict[Any, Any]) -> Iterator[tuple[object, str]]:
    for key, value in group.items():
        text = str(len(value)) if key == "params" else _plain(value)
        if text is not None and key != "param_names":
            yield key, text


def _plain(value: Any) -> str | None:
    """None for an object, whose text may hold its address."""
    if isinstance(value, torch.Tensor):
        return str(value.item()) if value.numel() == 1 and not value.is_meta else None
    if isinstance(value, list | tuple):
        return " ".join(_plain(item) or "?" for item in value[:16])
    return str(value) if value is None or isinstance(value, int | float | str) else None
