"""The order of a group's collectives, and the thread that runs the asynchronous ones.

Calls run in the order in which they were made, as on Gloo. That goes for those that a future's callback makes too.

A backward pass is the exception. There a hook such as PowerSGD's makes calls from the callbacks of one bucket while autograd
starts the next, and which comes first differs between ranks. So such a callback takes its turn where its future was taken,
and its calls run within that turn.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from typing import NamedTuple


class Turn(NamedTuple):
    run: Callable[[], None]
    # Whether the calls that it makes come before those that are waiting.
    holds_the_line: bool = False


class Line:
    """Its thread starts with the first turn."""

    def __init__(self) -> None:
        # Turns that wait or run. If there is none, a call may run on its caller's thread.
        self.unfinished = 0
        # The calls among them that have not ended. Their works keep it.
        self.calls_in_flight: set[object] = set()
        self._waiting: collections.deque[Turn] = collections.deque()
        self._thread = threading.Thread(target=self._serve, name="rondel-calls", daemon=True)
        self._changed = threading.Condition()
        self._is_held = False
        self._is_closed = False

    def add(self, turn: Turn) -> None:
        is_from_a_callback = threading.current_thread() is self._thread
        with self._changed:
            must_wait = not self._is_closed and not (is_from_a_callback and self._is_held)
            if must_wait:
                if self._thread.ident is None:
                    self._thread.start()
                self.unfinished += 1
                self._waiting.append(turn)
                self._changed.notify()
        if not must_wait:
            turn.run()
        elif is_from_a_callback:
            # It may go on to wait for the call's future.
            self.catch_up(lambda: all(waiting is not turn for waiting in self._waiting.copy()))

    def catch_up(self, is_enough: Callable[[], bool]) -> None:
        """A callback that is about to wait runs turns itself, since no other thread would."""
        while threading.current_thread() is self._thread and self._waiting and not is_enough():
            self._run_next()

    def close(self) -> None:
        """Waits for the turns that have been added."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if not self._waiting:
                    return
            self._run_next()

    def _run_next(self) -> None:
        turn = self._waiting.popleft()
        was_held = self._is_held
        self._is_held = turn.holds_the_line
        turn.run()
        self._is_held = was_held
        with self._changed:
            self.unfinished -= 1
