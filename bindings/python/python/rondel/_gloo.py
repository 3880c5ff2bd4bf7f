"""Making "gloo" mean rondel. It is outside `rondel.torch`, since torch loads it in the middle of its own import."""

import functools
import os
from typing import Any

# Launchers such as Lightning's start the other ranks as children, and all ranks must agree.
_INHERITED = "RONDEL_REPLACE_GLOO"


@functools.cache
def replace_gloo() -> None:
    """From here on, a new group that names "gloo" uses rondel for CPU tensors. So do those of child processes."""
    import torch
    from torch.distributed import distributed_c10d as c10d

    parse = c10d.BackendConfig.__init__
    has_accelerator = torch.accelerator.is_available()

    def parse_and_replace(config: Any, backend: str) -> None:
        parse(config, backend)
        by_device = config.device_backend_map
        if by_device.get("cpu") != "gloo":
            return
        # Gloo stays for the tensors of other devices, if there can be any.
        if not has_accelerator:
            for device in [device for device, name in by_device.items() if name == "gloo" and device != "cpu"]:
                del by_device[device]
        by_device["cpu"] = "rondel"
        c10d.Backend._ensure_backend_registered("rondel")

    c10d.BackendConfig.__init__ = parse_and_replace  # type: ignore[method-assign, assignment]
    if not has_accelerator:
        # A group's default backend must be one that it has.
        c10d.Backend._ensure_backend_registered("gloo")
        c10d.Backend.backend_type_map["gloo"] = c10d.ProcessGroup.BackendType.CUSTOM
    os.environ[_INHERITED] = "1"


def replace_gloo_if_inherited() -> None:
    """torch calls this when it is imported."""
    if os.environ.get(_INHERITED) == "1":
        replace_gloo()
