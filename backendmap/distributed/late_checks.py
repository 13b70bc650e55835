"""Checks that the device computes, and that the host reads once they have arrived."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

# Takes a tensor's values as lists, and returns the error that they show, if any.
Judge = Callable[[Any], Exception | None]


class LateChecks:
    """A queue of small tensors on their way to the host, each with the function that judges it."""

    def __init__(self) -> None:
        self._queue: deque[tuple[torch.Tensor, torch.Event, Judge]] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return LateChecks, ()  # An event cannot be copied.

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, values: torch.Tensor, judge: Judge) -> None:
        """Start to copy a tensor from an accelerator, without waiting for it."""
        copied, event = values.to("cpu", non_blocking=True), torch.Event(values.device)
        event.record(torch.accelerator.current_stream(values.device))
        self._queue.append((copied, event, judge))

    def find_error(self, *, wait: bool) -> Exception | None:
        """Judge those that have arrived, and return the first error. That drops all others.

        Args:
            wait: first wait for all of them, but not for the work that was queued after them.
        """
        if wait and self._queue and not (last := self._queue[-1][1]).query():
            last.synchronize()
        while self._queue and (wait or self._queue[0][1].query()):
            values, event, judge = self._queue.popleft()
            if not event.query():  # It was on another stream than the last.
                event.synchronize()
            if (error := judge(values.tolist())) is not None:
                self.clear()
                return error
        return None

    def clear(self) -> None:
        self._queue.clear()
