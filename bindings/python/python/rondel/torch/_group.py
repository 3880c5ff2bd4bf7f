"""The process group that torch.distributed calls. Its methods have torch's names and arguments."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist
from torch import Tensor

from ._calls import Calls
from ._join import join
from ._tensors import plain, unsupported
from ._work import Collective, Line, Message

T = TypeVar("T")
Work = Collective | None

_SUM = dist.ReduceOp.SUM
_OPS = {int(op): name for name, op in dist.ReduceOp.RedOpType.__members__.items()}

# torch.distributed's functions always pass options. These are for those who call a group's methods themselves.
_DEFAULTS = SimpleNamespace(asyncOp=True, reduceOp=dist.AllreduceOptions().reduceOp, rootRank=0, timeout=timedelta())


def _op(opts: Any) -> str:
    op = opts.reduceOp
    return "SUM" if op == _SUM else _OPS[op.op.value]  # Each look at an option takes half a microsecond.


def _only(items: list[T]) -> T:
    if not isinstance(items, list) or len(items) != 1:
        raise unsupported("calls with anything but a list of one tensor")
    return items[0]


def _each(call: Callable[..., None], arguments: Iterable[tuple[Any, ...]], *shared: Any) -> None:
    for own in arguments:
        call(*own, *shared)


def _lacks(name: str) -> Callable[..., NoReturn]:
    def method(*args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(name)

    return method


class ProcessGroup(dist.ProcessGroup):
    supports_coalescing = supports_splitting = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(store, rank, size)
        self._native = join(store, rank, size, timeout)
        self._calls, self._line = Calls(self._native, rank, size), Line()
        self._name = self._description = ""
        self._process = os.getpid()
        atexit.register(self._exit)

    def _run(self, opts: Any, result: list[Tensor], call: Callable[..., None], *args: Any) -> Work:
        """A blocking call runs on the caller's thread, unless asynchronous ones are ahead of it."""
        is_async = opts.asyncOp
        if not is_async and not self._line.unfinished:
            call(*args)
            return None
        work = Collective(call, args, result)
        self._line.add(work)
        if is_async:
            return work
        try:
            work.wait()
        finally:
            if not work.is_completed():
                self._native.abort("it was interrupted")
        return None

    def allreduce(self, tensors: list[Tensor], opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, tensors, self._calls.all_reduce, _only(tensors), _op(opts))

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, tensors, _each, self._calls.all_reduce, zip(tensors), _op(opts))

    def reduce(self, tensors: list[Tensor], opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, tensors, self._calls.reduce, _only(tensors), _op(opts), opts.rootRank)

    def broadcast(self, tensors: list[Tensor], opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, tensors, self._calls.broadcast, _only(tensors), opts.rootRank)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, _only(outputs), self._calls.all_gather_list, _only(outputs), _only(inputs))

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _DEFAULTS) -> Work:
        result = [tensor for tensors in outputs for tensor in tensors]
        return self._run(opts, result, _each, self._calls.all_gather_list, zip(zip(*outputs), inputs, strict=True))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, [output], self._calls.all_gather, output, input)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, outputs, _each, self._calls.all_gather, zip(outputs, inputs, strict=True))

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, outputs, self._calls.reduce_scatter_list, _only(outputs), _only(inputs), _op(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, [output], self._calls.reduce_scatter, output, input, _op(opts))

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, outputs, _each, self._calls.reduce_scatter, zip(outputs, inputs, strict=True), _op(opts))

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, outputs, self._calls.all_to_all_list, outputs, inputs)

    def all_to_all_single(self, output: Tensor, input: Tensor, received: list[int], sent: list[int], opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, [output], self._calls.all_to_all, output, input, received, sent)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _DEFAULTS) -> Work:
        tensors = _only(outputs) if outputs else []
        return self._run(opts, tensors, self._calls.gather_list, tensors, _only(inputs), opts.rootRank)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, [output], self._calls.gather, output, input, opts.rootRank)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = _DEFAULTS) -> Work:
        return self._run(opts, outputs, self._calls.scatter_list, _only(outputs), _only(inputs) if inputs else [], opts.rootRank)

    def barrier(self, opts: Any = _DEFAULTS) -> Work:
        timeout = opts.timeout
        return self._run(opts, [], self._native.barrier, timeout if timeout > timedelta() else None)

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Message:
        values = plain(_only(tensors))
        return Message(self._native.send(values, to, tag), values, values)

    def recv(self, tensors: list[Tensor], source: int | None, tag: int) -> Message:
        values = plain(_only(tensors))
        return Message(self._native.recv(values, source, tag), tensors[0], values)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Message:
        return self.recv(tensors, None, tag)

    recvAnysource = recv_anysource
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    monitored_barrier = _lacks("monitored_barrier; its own barrier names an absent rank")
    split_group = splitGroup = _lacks("split_group; use new_group")
    merge_remote_group = mergeRemoteGroup = _lacks("merge_remote_group")
    _start_coalescing = start_coalescing = _lacks("coalescing on a device")
    reconfigure = get_reconfigure_handle = _lacks("reconfigure")
    new_window = _lacks("new_window")

    def set_timeout(self, timeout: timedelta) -> None:
        self._native.set_timeout(timeout)

    def abort(self) -> None:
        self._native.abort("its process group was aborted")

    def shutdown(self) -> None:
        atexit.unregister(self._exit)
        if self._process == os.getpid():
            self._line.close()
            self._native.close()

    def _exit(self) -> None:
        """A program that ends with calls in flight has given up on them."""
        if self._process == os.getpid() and not all(call.is_completed() for call in list(self._line.unfinished)):
            self._native.abort("it exited with calls in flight")
        self.shutdown()

    # torch keeps the rest in a group's backends, and this group is its own.

    def _get_backend(self, device: Any) -> ProcessGroup:
        return self

    def getBackendName(self) -> str:
        return "rondel"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
