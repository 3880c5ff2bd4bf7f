"""Importing this makes "rondel" a backend of torch.distributed for CPU tensors: `dist.init_process_group("rondel")`."""

import torch

# Before this, Python cannot implement a backend.
_OLDEST = "2.14"
if torch.__version__ < _OLDEST + ".0.dev0":
    raise ImportError(f"rondel.torch needs PyTorch {_OLDEST} or later, and this is {torch.__version__}")

from .._gloo import replace_gloo
from ._registration import register

__all__ = ["register", "replace_gloo"]

register()
