"""How torch.distributed comes to make a backend."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ._backend import Backend
from ._holders import see_through_holders


class _Group(dist.ProcessGroup):
    """A group that has no other backend than ours. Its calls are torch's own, but a plain one would call itself "custom"."""

    def __init__(self, plain: dist.ProcessGroup, backend: Backend) -> None:
        super().__init__(plain.get_group_store(), backend.rank(), backend.size())
        self.bound_device_id = plain.bound_device_id
        self._backend = backend
        self._set_default_backend(self.BackendType.CUSTOM)
        self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, backend)

    def getBackendName(self) -> str:
        return "rondel"


class _ReconfigurableGroup(_Group):
    """A plain group reads its rank and size from fields of its backend, which Python cannot change."""

    def getRank(self) -> int:
        return self._backend.rank()

    def getSize(self) -> int:
        return self._backend.size()


def _create(options: Any, _: object) -> Backend | dist.ProcessGroup:
    backend = Backend(options.store, options.group_rank, options.group_size, options.timeout)
    # A group that can be reconfigured gets its members then, so that a rank which is restarted waits for nobody here.
    if not options.enable_reconfigure:
        backend.join()
    # A group is named after its backend for an accelerator, if it has one. To debug, torch must wrap the backend itself.
    plain = options.process_group
    if plain.name() != "custom":
        return backend
    if options.enable_reconfigure:
        return _ReconfigurableGroup(plain, backend)
    return backend if dist.get_debug_level() == dist.DebugLevel.DETAIL else _Group(plain, backend)


def register() -> None:
    """Registers the backend. The import has done so already; torch's entry point for backends calls this."""
    see_through_holders()
    dist.Backend.register_backend("rondel", _create, extended_api=True, devices=["cpu"])
