"""`python loopback.py COMMAND ...` runs it in a network of its own, which has only loopback.

PyTorch's TCP store listens on every interface, and launchers offer no other way to meet.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

NEW_USERS, NEW_NETWORK, SET_FLAGS, UP = 0x10000000, 0x40000000, 0x8914, 1

if __name__ == "__main__":
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None).unshare(NEW_USERS | NEW_NETWORK):
        sys.exit("there are no network namespaces here")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sh22x", b"lo", UP))
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
