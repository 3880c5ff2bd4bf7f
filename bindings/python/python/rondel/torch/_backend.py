"""The backend that torch.distributed calls. Its methods have torch's names and arguments."""

from __future__ import annotations

import atexit
import os
import secrets
from collections.abc import Callable, Iterable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend as TorchBackend
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from .. import _native
from .._error import Error
from ._barrier import monitored_barrier
from ._calls import Calls
from ._join import join
from ._line import Line
from ._tensors import plain, unsupported
from ._work import Collective, Message

T = TypeVar("T")
Work = Collective | None

_SUM = dist.ReduceOp.SUM
_OPS = {int(op): name for name, op in dist.ReduceOp.RedOpType.__members__.items()}

# torch.distributed's functions always pass options. These are for those who call a backend's methods themselves.
_DEFAULTS = SimpleNamespace(asyncOp=True, reduceOp=dist.AllreduceOptions().reduceOp, rootRank=0, timeout=timedelta())
_BLOCKING = SimpleNamespace(asyncOp=False)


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


def _untraced(kind: type[T]) -> type[T]:
    """Keeps torch.compile out of a class's methods and all that they call. Unlike `torch.compiler.disable`, it slows no call."""
    for method in vars(kind).values():
        if hasattr(method, "__code__"):
            set_code_exec_strategy(method.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return kind


class _Unconfigured:
    """Stands for the links of a backend that has none."""

    def __getattr__(self, name: str) -> Any:
        raise Error("FailedPrecondition", "the group has no members until a reconfigure succeeds")

    def abort(self, cause: str) -> None:
        pass

    def close(self) -> None:
        pass


@_untraced
class Backend(TorchBackend):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store = store
        self._timeout = timeout
        self._handle = f"rondel:{rank:05}:{secrets.token_hex(8)}"
        self._line = Line()
        self._calls_made = 0
        self._process = os.getpid()
        self._use(_Unconfigured(), rank, size)
        atexit.register(self._exit)

    def join(self) -> Self:
        self._use(join(self._store, self._rank, self._size, self._timeout), self._rank, self._size)
        return self

    def _use(self, group: Any, rank: int, size: int) -> None:
        self._native: _native.Group = group
        self._rank = rank
        self._size = size
        self._calls = Calls(group, rank, size)

    def _run(self, opts: Any, result: list[Tensor], call: Callable[..., None], *args: Any) -> Work:
        """A blocking call runs on the caller's thread, unless asynchronous ones are ahead of it."""
        self._calls_made += 1
        is_async = opts.asyncOp
        if not is_async and not self._line.unfinished:
            call(*args)
            return None
        work = Collective(self._line, call, args, result)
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

    allreduce_sparse = allreduce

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

    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: list[int], sent: list[int], opts: Any = _DEFAULTS
    ) -> Work:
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

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        timeout = opts if isinstance(opts, timedelta) else opts.timeout
        timeout = self._timeout if timeout < timedelta() else timeout
        self._run(_BLOCKING, [], monitored_barrier, self._native, self._rank, self._size, timeout, wait_all_ranks)

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Message:
        values = plain(_only(tensors))
        return Message(self._native.send(values, to, tag), values, values)

    def recv(self, tensors: list[Tensor], source: int | None, tag: int) -> Message:
        values = plain(_only(tensors))
        return Message(self._native.recv(values, source, tag), tensors[0], values)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Message:
        return self.recv(tensors, None, tag)

    # New groups.

    supports_splitting = supports_reconfigure = True
    # PyTorch 2.14 recurses for ever on any of these that is left out.
    supports_coalescing = supports_shrinking = supports_time_estimate = supports_window = False

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> Backend | None:
        return self.merge(store, opts, ranks.index(self._rank), len(ranks)) if self._rank in ranks else None

    def merge(self, store: dist.Store, opts: Any, rank: int, size: int) -> Backend:
        return Backend(store, rank, size, opts._timeout).join()

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, opts: Any) -> Collective:
        """The caller names the members, which need not have been in this group. Calls in flight fail."""
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        if handles.count(self._handle) != 1 or len(set(handles)) != len(handles):
            raise Error("InvalidArgument", "reconfigure needs each member's handle once, this rank's among them")
        rank = handles.index(self._handle)
        self._leave("it was reconfigured with calls in flight")
        self._line = Line()
        self._use(_Unconfigured(), rank, len(handles))
        store = dist.PrefixStore(f"reconfigure/{opts.uuid}", self._store)
        self._use(join(store, rank, len(handles), opts.timeout or self._timeout), rank, len(handles))
        return Collective(self._line, self._native.set_timeout, (self._timeout,), [])

    # What torch asks about a backend.

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def getBackendName(self) -> str:
        return "rondel"

    @property
    def options(self) -> TorchBackend.Options:
        return TorchBackend.Options("rondel", self._timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self._calls_made

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._native.set_timeout(timeout)
        self._timeout = timeout

    # The end.

    def abort(self) -> None:
        self._native.abort("its process group was aborted")

    def shutdown(self) -> None:
        atexit.unregister(self._exit)
        self._leave()

    def _exit(self) -> None:
        self._leave("it exited with calls in flight")

    def _leave(self, cause_if_busy: str | None = None) -> None:
        """Calls in flight fail with the cause, or else are awaited. A forked child has none of its own."""
        if self._process != os.getpid():
            return
        if cause_if_busy and self._line.calls_in_flight:
            self._native.abort(cause_if_busy)
        self._line.close()
        self._native.close()
