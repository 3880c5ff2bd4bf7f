"""Calls in flight, and the thread that runs a group's asynchronous collectives in order."""

from __future__ import annotations

import collections
import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._error import Error
from ._tensors import put_back, unsupported


def _late(timeout: timedelta | None) -> Error:
    return Error("DeadlineExceeded", f"the call has not ended within the wait's {timeout}; it goes on")


class Collective(dist.Work):
    """A collective that waits for its turn, runs, or has ended."""

    def __init__(self, call: Callable[..., None], args: tuple[Any, ...], result: list[Tensor]) -> None:
        super().__init__()
        self._call, self._args, self._result = call, args, result
        self._error: Exception | None = None
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._signals: list[torch.futures.Future[None]] = []

    def run(self) -> None:
        try:
            self._call(*self._args)
        except Exception as error:  # noqa: BLE001  (Whoever waits gets it.)
            self._error = error
        self._args = ()

    def end(self) -> None:
        with self._lock:
            self._ended.set()
        while self._signals:
            self._signals.pop(0).set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._ended.wait(timeout.total_seconds() if timeout else None):
            raise _late(timeout)
        self.result()
        return True

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        # C++ callers, such as DistributedDataParallel, see a future's error only if a callback raised it.
        signal: torch.futures.Future[None] = torch.futures.Future()
        future = signal.then(lambda _: self.result())
        with self._lock:
            if not self._ended.is_set():
                self._signals.append(signal)
                return future
        signal.set_result(None)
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


class Line:
    """A group's collectives in the order of their calls. Its thread starts with the first that is asynchronous."""

    def __init__(self) -> None:
        # A call stays here until the callbacks of its future have run.
        self.unfinished: collections.deque[Collective] = collections.deque()
        self._queue: queue.SimpleQueue[Collective | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="rondel-calls", daemon=True)
        self._lock = threading.RLock()
        self._is_closed = False

    def add(self, call: Collective) -> None:
        # A future's callback may make a call and wait for it, as PowerSGD's does.
        if threading.current_thread() is not self._thread:
            with self._lock:
                if not self._is_closed:
                    if self._thread.ident is None:
                        self._thread.start()
                    self.unfinished.append(call)
                    return self._queue.put(call)
        call.run()
        call.end()

    def close(self) -> None:
        """Waits for the calls that have been added."""
        with self._lock:
            self._is_closed = True
            self._queue.put(None)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while call := self._queue.get():
            call.run()
            call.end()
            self.unfinished.popleft()
            del call  # It holds tensors.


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
        raise unsupported("get_future on a send or a recv")
