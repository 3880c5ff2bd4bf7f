"""Reaching a work of ours behind the holder in which torch hands it to the caller.

Before PyTorch 2.16, a holder passes on only `wait` and `get_future`. So it would never be seen to have completed, and a
`recv` from any rank could not say from which.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_HIDDEN = ("is_completed", "is_success", "exception", "result", "source_rank", "_source_rank")


class _Probe(threading.local):
    """While it is a list, a work that is asked for its future puts itself there instead."""

    found: list[dist.Work] | None = None


_probe = _Probe()


def answer_probe(work: dist.Work) -> None:
    if _probe.found is not None:
        _probe.found.append(work)
        raise LookupError


def _behind(holder: dist.Work) -> dist.Work | None:
    found: list[dist.Work] = []
    _probe.found = found
    try:
        with contextlib.suppress(LookupError, RuntimeError):
            holder.get_future()
    finally:
        _probe.found = None
    return found[0] if found else None


def _passing_on(name: str) -> Callable[..., Any]:
    original = getattr(dist.Work, name)

    def method(holder: dist.Work) -> Any:
        work = _behind(holder) if type(holder) is dist.Work else None
        return original(holder) if work is None else getattr(work, name)()

    return method


@functools.cache
def see_through_holders() -> None:
    if torch.__version__ < "2.16.0.dev0":
        for name in _HIDDEN:
            setattr(dist.Work, name, _passing_on(name))
