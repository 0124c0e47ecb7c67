"""Starts Python, and real jobs under torchrun with nothing that listens beyond loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch


def python(*arguments, cwd=None, check=True, variables=None):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | (variables or {})
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=240
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def torchrun(ranks, folder, *program, check=True):
    # torchrun's own TCP store would listen on every interface, so it and the ranks meet in files.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    variables = {"GLOO_SOCKET_IFNAME": loopback, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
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
