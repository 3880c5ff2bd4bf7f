"""The collectives on torch's tensors. Each blocks, without the GIL."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from .._error import Error
from ._tensors import NUMBERS, common_type, deal, is_plain, joined, plain, put_back, unsupported

_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_LOGICAL = {"SUM": "MAX", "MAX": "MAX", "PRODUCT": "MIN", "MIN": "MIN"}
_COMPLEX = {torch.complex32: "float16", torch.complex64: "float32", torch.complex128: "float64"}

# Up to this many bytes for each rank, one exchange and a copy beat a broadcast from each rank.
_SMALL = 64 << 10


def _arithmetic(dtype: torch.dtype, op: str) -> tuple[str, str]:
    """The type and the op in which a reduction is computed."""
    if name := NUMBERS.get(dtype):
        return name, op
    if dtype is torch.bool and op in _LOGICAL:
        return "uint8", _LOGICAL[op]
    if dtype in _COMPLEX and op in ("SUM", "AVG"):
        return _COMPLEX[dtype], op
    raise unsupported(f"ReduceOp.{op} on {dtype}")


class Calls:
    def __init__(self, group: _native.Group, rank: int, size: int) -> None:
        self._group, self._rank, self._size = group, rank, size

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        if tensor.is_sparse:
            return self._all_reduce_sparse(tensor, op)
        if op in _BITWISE:
            return put_back(tensor, self._bitwise(tensor, op))
        if (dtype := NUMBERS.get(tensor.dtype)) and is_plain(tensor):
            return self._group.all_reduce(tensor, dtype, op)
        values = plain(tensor)
        self._group.all_reduce(values, *_arithmetic(tensor.dtype, op))
        put_back(tensor, values)

    def reduce(self, tensor: Tensor, op: str, root: int) -> None:
        if op in _BITWISE:
            values = self._bitwise(tensor, op)
        else:
            values = plain(tensor)
            self._group.reduce(values, *_arithmetic(tensor.dtype, op), root)
        if self._rank == root:
            put_back(tensor, values)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        values = plain(tensor)
        self._group.broadcast(values, common_type(tensor), root)
        if self._rank != root:
            put_back(tensor, values)

    def all_gather(self, output: Tensor, mine: Tensor) -> None:
        values = plain(output)
        self._group.all_gather(plain(mine), values, common_type(mine, output))
        put_back(output, values)

    def all_gather_list(self, outputs: Sequence[Tensor], mine: Tensor) -> None:
        """The ranks' tensors may differ in size."""
        self._check_list("all_gather", outputs, mine, must_match=outputs[self._rank : self._rank + 1])
        if mine.nbytes <= _SMALL and all(output.numel() == mine.numel() for output in outputs):
            values = mine.new_empty(self._size * mine.numel())
            self.all_gather(values, mine)
            return deal(values, outputs)
        put_back(outputs[self._rank], plain(mine))
        for root, output in enumerate(outputs):
            self.broadcast(output, root)

    def reduce_scatter(self, output: Tensor, whole: Tensor, op: str) -> None:
        common_type(output, whole)
        if op in _BITWISE:
            return put_back(output, self._bitwise(whole, op).view(self._size, output.numel())[self._rank])
        values = plain(output)
        self._group.reduce_scatter(plain(whole), values, *_arithmetic(output.dtype, op))
        put_back(output, values)

    def reduce_scatter_list(self, output: Tensor, parts: Sequence[Tensor], op: str) -> None:
        """The ranks' parts may differ in size."""
        self._check_list("reduce_scatter", parts, output, must_match=parts[self._rank : self._rank + 1])
        if all(part.numel() == output.numel() for part in parts):
            return self.reduce_scatter(output, joined(parts, output), op)
        put_back(output, plain(parts[self._rank]))
        for root, part in enumerate(parts):
            self.reduce(output if root == self._rank else part, op, root)

    def all_to_all(self, output: Tensor, whole: Tensor, received: Sequence[int], sent: Sequence[int]) -> None:
        """The splits count rows. None at all stands for equal ones."""
        values, parts = plain(output), (self._split(whole, sent), self._split(output, received))
        self._group.all_to_all(plain(whole), values, common_type(whole, output), parts)
        put_back(output, values)

    def all_to_all_list(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        for tensors in (inputs, outputs):
            self._check_list("all_to_all", tensors, *inputs[:1], must_match=())
        sent, received = ([tensor.numel() for tensor in tensors] for tensors in (inputs, outputs))
        values = inputs[0].new_empty(sum(received))
        self.all_to_all(values, joined(inputs, values), received, sent)
        deal(values, outputs)

    def gather(self, output: Tensor, mine: Tensor, root: int) -> None:
        """Only the root's output is used."""
        values = plain(output) if self._rank == root else mine.new_empty(0)
        self._group.gather(plain(mine), values, common_type(mine, values), root)
        if self._rank == root:
            put_back(output, values)

    def gather_list(self, outputs: Sequence[Tensor], mine: Tensor, root: int) -> None:
        if self._rank == root:
            self._check_list("gather", outputs, mine, must_match=outputs)
        values = mine.new_empty(len(outputs) * mine.numel())
        self.gather(values, mine, root)
        deal(values, outputs)

    def scatter_list(self, output: Tensor, parts: Sequence[Tensor], root: int) -> None:
        if self._rank == root:
            self._check_list("scatter", parts, output, must_match=parts)
        values = plain(output)
        self._group.scatter(joined(parts, output), values, common_type(output), root)
        put_back(output, values)

    def _all_reduce_sparse(self, tensor: Tensor, op: str) -> None:
        """Each rank adds up all ranks' entries, in rank order."""
        if op not in ("SUM", "AVG"):
            raise unsupported(f"ReduceOp.{op} on sparse tensors")
        mine = tensor.detach().coalesce()
        layouts = torch.empty(self._size, 2 + mine.dim(), dtype=torch.int64, device="cpu")
        self.all_gather(layouts, layouts.new_tensor([mine._nnz(), mine.sparse_dim(), *mine.shape]))
        if (layouts[:, 1:] != layouts[0, 1:]).any():
            found = layouts[:, 1:].tolist()
            raise Error("InvalidArgument", f"all_reduce: the ranks' sparse dimensions and shapes differ: {found}")

        counts = layouts[:, 0].tolist()
        indices, values = (self._gather_rows(rows, counts) for rows in (mine.indices().t(), mine.values()))
        total = torch.sparse_coo_tensor(indices.t(), values, mine.shape, check_invariants=False).coalesce()
        with torch.no_grad():
            tensor.copy_(total / self._size if op == "AVG" else total)

    def _gather_rows(self, mine: Tensor, counts: list[int]) -> Tensor:
        rows = mine.new_empty(sum(counts), *mine.shape[1:])
        self.all_gather_list(rows.split(counts), mine)
        return rows

    def _bitwise(self, tensor: Tensor, op: str) -> Tensor:
        """These ops are rare and their tensors small, so each rank folds all ranks' values."""
        if tensor.is_floating_point() or tensor.is_complex():
            raise unsupported(f"ReduceOp.{op} on {tensor.dtype}")
        rows = tensor.new_empty(self._size, tensor.numel())
        self.all_gather(rows, tensor)
        return functools.reduce(_BITWISE[op], rows)

    def _split(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """The bytes in each rank's part."""
        rows = tensor.shape[0] if tensor.dim() else 1
        counts = splits or [rows // self._size] * self._size
        if len(counts) != self._size or sum(counts) != rows or min(counts) < 0:
            raise Error("InvalidArgument", f"all_to_all: {rows} rows do not split among {self._size} ranks as {counts}")
        return [count * math.prod(tensor.shape[1:]) * tensor.element_size() for count in counts]

    def _check_list(self, call: str, tensors: Sequence[Tensor], *single: Tensor, must_match: Sequence[Tensor]) -> None:
        """A list has a tensor for each rank, of the single tensor's type. Some must have its size too."""
        if len(tensors) != self._size:
            raise Error("InvalidArgument", f"{call} needs a tensor for each of {self._size} ranks, not {len(tensors)}")
        common_type(*single, *tensors)
        for tensor in must_match:
            if tensor.numel() != single[0].numel():
                raise Error("InvalidArgument", f"{call}: the shapes {[*tensor.shape]} and {[*single[0].shape]} do not match")
