"""The outermost call of a model, whose inputs, outputs and gradients are whole on every rank."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd import Variable

from backendmap.layers import tree
from backendmap.parallel import calls, patterns
from backendmap.parallel.context import nests, part
from backendmap.parallel.context.team import Call, Team
from backendmap.parallel.tensor import edges
from backendmap.runtime import exchange
from backendmap.training import gradients


class Boundary:
    def __init__(self, model: nn.Module, team: Team) -> None:
        self._model, self._team = model, team
        self._averaged_in = -1

    @calls.untraced
    def before(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self._team.call
        if call is not None and name != call.name and patterns.is_within(name, call.name):
            return None
        self._team.call = Call(name, torch.is_grad_enabled())
        return nests.mapped(self._entered, (args, kwargs))

    @calls.untraced
    def after(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        call = self._team.call
        if call is None or call.name != name:
            return None
        self._team.call = None
        kept = set(map(id, call.kept))
        output = nests.mapped(lambda t: t if id(t) in kept else part.gathered(t), output)
        if call.seen and self._team.grid.replicas == 1:
            for tensor in calls.results_in(output):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(self._begin_backward)
        return output

    def _entered(self, tensor: torch.Tensor) -> torch.Tensor:
        return edges.cross(tensor, torch.clone, self._mean) if tensor.requires_grad else tensor

    def _mean(self, gradient: torch.Tensor) -> torch.Tensor:
        group = self._team.group
        return exchange.summed(part.plain(gradient) / group.size, group)

    def _begin_backward(self, _: object) -> None:
        if self._averaged_in != (task := torch._C._current_graph_task_id()):
            self._averaged_in = task
            Variable._execution_engine.queue_callback(partial(average, self._model, self._team))


def average(model: nn.Module, team: Team) -> None:
    """Collective: finish the gradients that no backend averages, so that any optimizer works."""
    slots = tree.untied(tree.parameters(model))
    whole = [slot.raw for slot in slots if slot.raw.requires_grad and not slot.kept_here()[1]]
    if whole:
        with torch.no_grad():
            gradients.average(whole, (team.group,))
