"""Calls in flight."""

from __future__ import annotations

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._error import Error
from ._holders import answer_probe
from ._line import Line, Turn
from ._tensors import put_back, unsupported


def _late(timeout: timedelta | None) -> Error:
    return Error("DeadlineExceeded", f"the call has not ended within the wait's {timeout}; it goes on")


class Collective(dist.Work):
    """A collective that waits for its turn, runs, or has ended."""

    def __init__(self, line: Line, call: Callable[..., None], args: tuple[Any, ...], result: list[Tensor]) -> None:
        super().__init__()
        self._line = line
        self._call = call
        self._args = args
        self._result = result
        self._error: Exception | None = None
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._signals: list[torch.futures.Future[None]] = []
        line.calls_in_flight.add(self)
        line.add(Turn(self._run))

    def _run(self) -> None:
        try:
            self._call(*self._args)
        except Exception as error:  # noqa: BLE001  (Whoever waits gets it.)
            self._error = error
        self._args = ()
        self._line.calls_in_flight.remove(self)
        with self._lock:
            self._ended.set()
        while self._signals:
            self._signals.pop(0).set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._ended.is_set():
            self._line.catch_up(self._ended.is_set)
        if not self._ended.wait(timeout.total_seconds() if timeout else None):
            raise _late(timeout)
        self.result()
        return True

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        answer_probe(self)
        # C++ callers, such as DistributedDataParallel, see a future's error only if a callback raised it.
        signal: torch.futures.Future[None] = torch.futures.Future()
        future = signal.then(lambda _: self.result())
        is_in_backward_pass = torch._C._current_graph_task_id() != -1
        with self._lock:
            has_ended = self._ended.is_set()
            if not has_ended and not is_in_backward_pass:
                self._signals.append(signal)
        if has_ended:
            signal.set_result(None)
        elif is_in_backward_pass:
            self._line.add(Turn(lambda: signal.set_result(None), holds_the_line=True))
        return future

    def result(self) -> list[Tensor]:
        if self._error:
            raise self._error
        return self._result

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error


class Message(dist.Work):
    """A send or a recv. A recv into a view gets its values when it is seen to have ended."""

    def __init__(self, transfer: _native.Transfer, tensor: Tensor, values: Tensor) -> None:
        super().__init__()
        self._transfer, self._tensor, self._values = transfer, tensor, values
        self._peer: int | None = None

    def _has_ended(self, timeout: timedelta | None) -> bool:
        if self._peer is None:
            self._peer = self._transfer.wait(timeout)
            if self._peer is not None:
                put_back(self._tensor, self._values)
        return self._peer is not None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._has_ended(timeout or None):
            raise _late(timeout)
        return True

    def exception(self) -> Exception | None:
        try:
            self._has_ended(timedelta())
        except Error as error:
            return error
        return None

    def is_completed(self) -> bool:
        return self.exception() is not None or self._peer is not None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return [self._tensor]

    def source_rank(self) -> int:
        self.wait()
        assert self._peer is not None
        return self._peer

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        answer_probe(self)
        raise unsupported("get_future on a send or a recv")
