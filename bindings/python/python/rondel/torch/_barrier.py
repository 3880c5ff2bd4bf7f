"""A barrier that names every rank which has not come. Programs and PyTorch's tests match on the phrases of its errors."""

from __future__ import annotations

import contextlib
import time
from datetime import timedelta

import torch

from .. import _native
from .._error import Error

# torch's own tags have 32 bits.
_TAG = 1 << 32


def monitored_barrier(group: _native.Group, rank: int, size: int, timeout: timedelta, wait_all_ranks: bool) -> None:
    """Rank 0 waits for the others for `timeout`. They wait for it as long as for any call."""
    nothing = torch.empty(0, device="cpu")
    if rank > 0:
        try:
            group.send(nothing, 0, _TAG).wait(None)
            group.recv(nothing, 0, _TAG).wait(None)
        except Error as error:
            reached = f"Rank {rank} successfully reached monitoredBarrier"
            failed = "received errors while waiting for send/recv from rank 0"
            raise Error(error.code, f"{reached}, but {failed}: {error.message}") from None
        return

    if absent := _absent(group, size, timeout):
        cause = _accusation(absent, timeout, wait_all_ranks)
        group.abort(cause)
        raise Error("DeadlineExceeded", cause)
    for release in [group.send(nothing, other, _TAG) for other in range(1, size)]:
        release.wait(None)


def _absent(group: _native.Group, size: int, timeout: timedelta) -> list[int]:
    deadline = time.monotonic() + timeout.total_seconds()
    absent = set(range(1, size))
    arrivals = {other: group.recv(torch.empty(0, device="cpu"), other, _TAG, timeout) for other in absent}
    for arrival in arrivals.values():
        with contextlib.suppress(Error):
            absent.discard(arrival.wait(timedelta(seconds=max(deadline - time.monotonic(), 0))))
    return sorted(absent)


def _accusation(absent: list[int], timeout: timedelta, wait_all_ranks: bool) -> str:
    within = f"monitoredBarrier in {timeout / timedelta(milliseconds=1):.0f} ms"
    first, *others = map(str, absent)
    if not timeout:
        return f"Rank 0 timed out in {within}, before the ranks {absent} had come"
    if wait_all_ranks:
        return f"Ranks {', '.join([first, *others])} failed to pass {within}"
    return f"Rank {first} failed to pass {within}" + "".join(f", as did rank {other}" for other in others)
