"""Importing this makes "rondel" a backend of torch.distributed for CPU tensors: `dist.init_process_group("rondel")`."""

import torch.distributed as dist

from ._group import ProcessGroup

__all__ = ["register"]


def register() -> None:
    """Registers the backend. The import has done so already; torch's entry point for backends calls this."""
    dist.Backend.register_backend("rondel", ProcessGroup, devices=["cpu"])


register()
