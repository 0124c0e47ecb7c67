"""Starts Python, and real jobs under torchrun with nothing that listens beyond loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from trainprobe.capture.native.build import find_compiler

FRESH_PYTHON = sys.executable
# For files whose processes, and the product's workers, need not import PyTorch for themselves.
warm = pytest.mark.usefixtures("warm_python")


def python(*arguments, cwd=None, check=True, variables=None, fresh=False):
    """`fresh` starts a real interpreter, also in a file that is marked `warm`."""
    command = [FRESH_PYTHON if fresh else sys.executable, *map(str, arguments)]
    environment = os.environ | (variables or {})
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=240
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def torchrun(ranks, folder, *program, check=True, variables=None):
    # torchrun's own TCP store would listen on every interface, so it and the ranks meet in files.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    variables = {"GLOO_SOCKET_IFNAME": loopback, **(variables or {})}
    variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    variables["PYTHON_EXEC"] = sys.executable
    return python(
        *("-m", "torch.distributed.run", "--nproc-per-node", ranks, "--local-addr", "127.0.0.1"),
        *("--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file"),
        *("--rdzv-endpoint", folder / "torchrun", *program),
        variables=variables,
        check=check,
    )


needs_fsdp = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="needs a newer PyTorch for FSDP2 on a CPU"
)
needs_compiler = pytest.mark.skipif(not find_compiler(), reason="needs a C++ compiler")
