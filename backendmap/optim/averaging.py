"""Averaging gradients in the backward pass itself, so that any optimizer works."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle

from backendmap.distributed.group import Group
from backendmap.optim import gradients


class InBackward:
    """Collective, at the end of each backward pass that reaches one of the weights."""

    def __init__(self, groups: tuple[Group, ...]) -> None:
        self._groups = groups
        self._hooked: list[tuple[torch.Tensor, RemovableHandle]] = []
        self._queued_in = -1

    def watch(self, given: Iterable[torch.Tensor]) -> None:
        """Average these weights' gradients from now on, and no others."""
        weights = list(given)
        if list(map(id, weights)) != [id(weight) for weight, _ in self._hooked]:
            self.remove()
            for weight in weights:
                with gradients.thawed(weight):
                    hook = weight.register_post_accumulate_grad_hook(self._queue)
                self._hooked.append((weight, hook))

    def remove(self) -> None:
        while self._hooked:
            self._hooked.pop()[1].remove()

    def _queue(self, _: torch.Tensor) -> None:
        if self._queued_in != (task := torch._C._current_graph_task_id()):
            self._queued_in = task
            Variable._execution_engine.queue_callback(self._average)

    def _average(self) -> None:
        with torch.no_grad():
            gradients.average([w for w, _ in self._hooked if w.requires_grad], self._groups)
