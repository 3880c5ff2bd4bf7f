"""From any tensor to the contiguous memory and the element type that the collectives take."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._error import Error

_NAMES = "float16 bfloat16 float32 float64 uint8 uint16 uint32 uint64 int8 int16 int32 int64"
NUMBERS: dict[torch.dtype, str] = {getattr(torch, name): name for name in _NAMES.split()}


def unsupported(what: str) -> Error:
    return Error("Unimplemented", f"the rondel backend does not support {what}")


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds just its values, in order."""
    if not tensor.is_cpu:
        raise unsupported(f"tensors on {tensor.device}")
    if tensor.layout is not torch.strided:
        raise unsupported(f"tensors with the layout {tensor.layout}")
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def plain(tensor: Tensor) -> Tensor:
    """The tensor itself, or else a copy that `put_back` returns to it."""
    return tensor if is_plain(tensor) else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def put_back(tensor: Tensor, values: Tensor) -> None:
    if values is not tensor:
        # The tensor may be a leaf that needs a gradient, or one that was made in inference mode.
        with torch.inference_mode():
            tensor.copy_(values.view(tensor.shape))


def joined(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """The elements of all the tensors, in a row."""
    return torch.cat([plain(tensor).detach().view(-1) for tensor in tensors]) if tensors else like.new_empty(0)


def deal(values: Tensor, tensors: Sequence[Tensor]) -> None:
    """The reverse of `joined`."""
    if tensors:
        for tensor, part in zip(tensors, values.split([tensor.numel() for tensor in tensors])):
            put_back(tensor, part)


def common_type(first: Tensor, *others: Tensor) -> str:
    """The name of the tensors' type. Those that are not plain numbers travel as bytes."""
    for other in others:
        if other.dtype is not first.dtype:
            raise Error("InvalidArgument", f"the tensors of one call must have one type, not {first.dtype} and {other.dtype}")
    return NUMBERS.get(first.dtype, "uint8")
