"""Forms a group through torch's store: rank 0 listens, and leaves its address and a secret there.

A launcher's store outlives a group, and even a process that dies halfway through this. So no rank trusts a key that it finds.
Rank 0 opens a *round* under a random name. Each other rank applies to the latest round with a random name of its own, and takes
only an answer to that name.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from .. import _native
from .._error import Error

_ROUND = "rondel/round"
_LONGEST_PAUSE_S = 0.05


def join(store: dist.Store, rank: int, size: int, timeout: timedelta) -> _native.Group:
    if size == 1:
        return _native.Join(0, 1, "127.0.0.1:0", "", timeout).connect()
    if rank > 0:
        address, token = _apply(store, rank, timeout)
        return _native.Join(rank, size, address, token, timeout).connect()

    names, networks = zip(*_gather(store, size, timeout), strict=True)
    host = "127.0.0.1" if set(networks) == {_network()} else _public_host(store)
    token = secrets.token_hex(16)
    first = _native.Join(0, size, f"{host}:0", token, timeout)
    answer = f"{host}:{first.listen()} {token}"
    for name in names:
        store.set(f"rondel/{name}", answer)
    return first.connect()


def _attempts(timeout: timedelta) -> Iterator[None]:
    """The store's own waits cannot watch two keys, and cannot be interrupted."""
    deadline = time.monotonic() + timeout.total_seconds()
    pause = 0.0005
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE_S)


def _apply(store: dist.Store, rank: int, timeout: timedelta) -> list[str]:
    """Rank 0's address and secret."""
    name = secrets.token_hex(16)
    applied_to = None
    for _ in _attempts(timeout):
        if applied_to and store.check([f"rondel/{name}"]):
            return store.get(f"rondel/{name}").decode().split()
        if (applied_to or store.check([_ROUND])) and (latest := store.get(_ROUND).decode()) != applied_to:
            store.set(f"rondel/{latest}/{rank}", f"{name} {_network()}")
            applied_to = latest
    raise Error("DeadlineExceeded", f"rank {rank} timed out after {timeout} waiting for rank 0 to gather its group")


def _gather(store: dist.Store, size: int, timeout: timedelta) -> list[list[str]]:
    """Each other rank's name and network."""
    name = secrets.token_hex(16)
    store.set(_ROUND, name)
    keys = {rank: f"rondel/{name}/{rank}" for rank in range(1, size)}
    for _ in _attempts(timeout):
        if store.check(list(keys.values())):
            return [store.get(key).decode().split(" ", 1) for key in keys.values()]
    absent = [rank for rank, key in keys.items() if not store.check([key])]
    raise Error("DeadlineExceeded", f"rank 0 timed out after {timeout} waiting for the ranks {absent} to join its group")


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
