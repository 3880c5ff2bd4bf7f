"""Forms a group through torch's store: rank 0 listens, and leaves its address and a secret there."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from .. import _native


def join(store: dist.Store, rank: int, size: int, timeout: timedelta) -> _native.Group:
    if size == 1:
        return _native.Join(0, 1, "127.0.0.1:0", "", timeout).connect()
    # A launcher's store outlives a group, and the next group of that name must not read this one's keys.
    prefix = f"rondel/{(store.add('rondel/joins', 1) - 1) // size}"
    if rank > 0:
        store.set(f"{prefix}/network/{rank}", _network())
        address, token = store.get(f"{prefix}/coordinator").decode().split()
        return _native.Join(rank, size, address, token, timeout).connect()

    is_local = {store.get(f"{prefix}/network/{other}").decode() for other in range(1, size)} == {_network()}
    host, token = "127.0.0.1" if is_local else _public_host(store), secrets.token_hex(16)
    first = _native.Join(0, size, f"{host}:0", token, timeout)
    store.set(f"{prefix}/coordinator", f"{host}:{first.listen()} {token}")
    return first.connect()


def _network() -> str:
    """Equal for processes that share a loopback interface."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()


def _public_host(store: dist.Store) -> str:
    """Where other hosts reach this one: at the address from which it reaches the store, or else by its name."""
    host = os.environ.get("RONDEL_ADDR")
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not host and isinstance(store, dist.TCPStore):
        with contextlib.suppress(OSError):
            family, kind, _, _, address = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # It only picks a route.
                host = probe.getsockname()[0]
        if host and (host.startswith("127.") or host == "::1"):
            host = None if store.host == "localhost" or store.host == host else store.host
    host = host or socket.gethostname()
    return f"[{host}]" if ":" in host and not host.startswith("[") else host
