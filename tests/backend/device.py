"""Giving this process a device. Run as a script, it is an RPC device on a loopback port."""

import ctypes
import os
import socket
import subprocess
import sys
import threading
import time
from ctypes import c_char_p, c_size_t, c_void_p

from llamaprefix.engine.upstream import ggml

CPU = 0  # ggml's type of device


def attach(library):
    """RPC's device is the one at LLAMAPREFIX_RPC, or else a child that ends with this process."""
    assert ggml("ggml_backend_load", c_void_p, c_char_p, part="ggml")(library.encode())
    if "rpc" not in library.rpartition("/")[2]:
        return
    endpoint = os.environ.get("LLAMAPREFIX_RPC")
    if endpoint is None:
        child, endpoint = start(library)
        os.dup(child.stdin.fileno())  # it ends when this closes, after every model has been freed
        child.stdin.close()
        child.returncode = 0  # nobody waits for it
    add = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
        ("ggml_backend_rpc_add_server", ctypes.CDLL(library))
    )
    ggml("ggml_backend_register", None, c_void_p, part="ggml")(add(endpoint.encode()))


def start(library: str) -> tuple[subprocess.Popen[bytes], str]:
    """The device's process and its endpoint. It serves one client at a time."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    endpoint = "{}:{}".format(*address)
    child = subprocess.Popen(
        [sys.executable, __file__, library, endpoint],
        env=os.environ | {"LLAMAPREFIX_BACKEND": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while child.poll() is None:
        with socket.socket() as knock:
            if knock.connect_ex(address) == 0:
                return child, endpoint
        time.sleep(0.02)
    raise RuntimeError("the RPC device did not start")


def _serve(library, endpoint):
    cpu = c_void_p(ggml("ggml_backend_dev_by_type", c_void_p, ctypes.c_int, part="ggml")(CPU))
    serve = ctypes.CFUNCTYPE(None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)(
        ("ggml_backend_rpc_start_server", ctypes.CDLL(library))
    )
    arguments = endpoint.encode(), None, 1, 1, ctypes.byref(cpu)
    threading.Thread(target=serve, args=arguments, daemon=True).start()
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
