"""Builds the native recorder for the installed PyTorch, checks it in a child, and keeps it."""

import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch

from trainprobe.capture.options import parse_choice
from trainprobe.capture.user_cache import exclusive, user_cache
from trainprobe.schema.errors import say

FOLDER, SWITCH = "TRAINPROBE_BUILDS", "TRAINPROBE_RECORDER"
# Other ranks may be waiting in a collective, which NCCL gives up after ten minutes.
BUILD_SECONDS, CHECK_SECONDS = 300.0, 120.0
# An accident can look like a fault, so a failed build is tried again on the next day.
FAILURE_SECONDS = 24 * 3600.0

_SOURCES, _MODULE = Path(__file__).parent, "trainprobe_native"
_CHECK = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from trainprobe.capture.torch.native_check import main; main(sys.argv[1])"
)


class UnavailableError(Exception):
    """Why there is no native recorder, and the remedy."""


def is_wanted() -> bool:
    return (
        parse_choice(SWITCH, os.environ.get(SWITCH) or "native", ("native", "python")) == "native"
    )


def library(insist: bool = False) -> Path:
    """A build that has passed its check. `insist` tries again what has failed, even unlocked."""
    folder, compiler = _folder(), find_compiler()
    # A cluster's nodes often lack the compiler that its login node has built with.
    stem = f"recorder-{_installation()}-{_digest(_version(compiler)) if compiler else '*'}"
    if found := _intact(folder, stem):
        return found
    if not compiler:
        raise UnavailableError("no C++ compiler was found. Install g++ or clang++, or set CXX")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with exclusive(folder / f"{stem}.lock", BUILD_SECONDS + CHECK_SECONDS) as is_locked:
            if found := _intact(folder, stem):
                return found
            if not (is_locked or insist):
                raise UnavailableError(
                    f"{folder} could not be locked, so each rank would build it. "
                    "Run `trainprobe selftest` once"
                )
            return _build_once(compiler, folder, stem, insist)
    except OSError as error:
        raise UnavailableError(
            f"it cannot be built in {folder} ({error.strerror or error}). "
            f"Set {FOLDER} to a folder that you can write to"
        ) from None


@functools.cache
def loaded() -> ModuleType:
    return load(library())


def load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)  # type: ignore[union-attr]
        module.register_kernels()
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(f"it could not be loaded ({error})") from None
    return module


def find_compiler() -> list[str]:
    given = os.environ.get("CXX")
    commands = [shlex.split(given)] if given else [["c++"], ["g++"], ["clang++"]]
    return next((each for each in commands if each and shutil.which(each[0])), [])


def command(compiler: Sequence[str], output: Path) -> list[str]:
    package, paths = Path(torch.__file__).parent, sysconfig.get_paths()
    includes = package / "include", paths["include"], paths["platinclude"]
    return [
        *compiler,
        *("-std=c++20", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-fno-plt", "-pthread"),
        "-DNDEBUG",  # or PyTorch's headers would lay out some classes otherwise than its libraries
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-DMODULE_NAME={_MODULE}",
        *(word for folder in includes for word in ("-isystem", str(folder))),
        str(_SOURCES / "recorder.cpp"),
        *(f"-L{package / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
        *("-o", str(output)),
    ]


def _folder() -> Path:
    given = os.environ.get(FOLDER)
    folder = Path(given).expanduser().absolute() if given else user_cache()
    if os.name != "posix":
        raise UnavailableError("it needs Linux or macOS")
    if folder is None:
        raise UnavailableError(f"this user has no home. Set {FOLDER} to a folder to build it in")
    return folder


def _digest(facts: object) -> str:
    data = facts if isinstance(facts, bytes) else ascii(facts).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def _installation() -> str:
    sources = sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])
    pytorch = str(torch.__version__), torch.version.git_version, torch.compiled_with_cxx11_abi()
    system = sys.version, sysconfig.get_config_var("SOABI"), platform.libc_ver()
    return _digest([pytorch, system, [_digest(file.read_bytes()) for file in sources]])


def _version(compiler: Sequence[str]) -> object:
    with suppress(OSError, subprocess.SubprocessError):
        return compiler[1:], _run([*compiler, "--version"], 30.0)[1]
    return compiler


def _intact(folder: Path, stem: str) -> Path | None:
    """The name ends with the contents' digest: loading a file that was cut short would crash."""
    with suppress(OSError):
        for path in sorted(folder.glob(f"{stem}-*.so")):
            if path.stem.endswith(_digest(path.read_bytes())):
                return path
    return None


def _build_once(compiler: Sequence[str], folder: Path, stem: str, insist: bool) -> Path:
    log = folder / f"{stem}.log"
    if insist or not log.exists() or log.stat().st_mtime < time.time() - FAILURE_SECONDS:
        with tempfile.TemporaryDirectory(prefix="building-", dir=folder) as scratch:
            built = Path(scratch, "recorder.so")
            say(
                f"building the native recorder for torch {torch.__version__}. "
                "This takes about a minute, once."
            )
            if not (failure := _build_and_check(compiler, built)):
                log.unlink(missing_ok=True)
                return built.replace(folder / f"{stem}-{_digest(built.read_bytes())}.so")
        log.write_text(failure, "utf-8")
    cause = log.read_text("utf-8", "replace").partition("\n")[0]
    raise UnavailableError(f"{cause}. See {log}; `trainprobe selftest` tries again")


def _build_and_check(compiler: Sequence[str], built: Path) -> str:
    """Empty if it has passed. Otherwise the first line says what has failed."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return "this program has no Python interpreter to check it with"
    check = [sys.executable, "-c", _CHECK, str(built), *map(str, sys.path)]
    for stage, words, seconds in (
        ("its build", command(compiler, built), BUILD_SECONDS),
        ("its check", check, CHECK_SECONDS),
    ):
        try:
            code, output = _run(words, seconds)
        except subprocess.TimeoutExpired:
            return f"{stage} took over {seconds:.0f} seconds"
        # A script that ignores SIGCHLD hides all exit codes, so the check has to say so too.
        if code or not built.exists() or (words is check and "check passed" not in output):
            return f"{stage} failed\n{shlex.join(words)}\nexit code {code}\n{output}"
    return ""


def _run(words: Sequence[str], seconds: float) -> tuple[int, str]:
    with subprocess.Popen(
        words,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # The training may need all of its devices' memory.
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
        start_new_session=True,  # so that the compiler's own children can be ended with it
    ) as child:
        try:
            output = child.communicate(timeout=seconds)[0]
        except BaseException:
            with suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
            raise
    return child.returncode, output.decode(errors="replace")
