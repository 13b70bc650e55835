"""An adapter's parameters that came after BMTrain split the model. BMTrain does not reduce them."""

from __future__ import annotations

from typing import NoReturn

import bmtrain as bmt
from torch import nn

from backendmap.model import tree
from backendmap.optim.gradients import thawed

_GUARDS = "_backendmap_latecomers"


def guard(model: nn.Module) -> None:
    """Refuse a backward pass into them, until ``optimizer()`` has taken them on."""
    for _, layer in tree.modules(model):
        release(layer)
        if bmt.world_size() > 1 and _is_split(layer._parameters.get("weight")):
            for parameter in (own for own in layer._parameters.values() if own is not None):
                if parameter.is_floating_point() and not _is_split(parameter):
                    with thawed(parameter):
                        vars(layer).setdefault(_GUARDS, []).append(parameter.register_hook(_refuse))


def release(layer: nn.Module) -> None:
    for hook in vars(layer).pop(_GUARDS, ()):
        hook.remove()


def _is_split(parameter: object) -> bool:
    return isinstance(parameter, bmt.DistributedParameter)


def _refuse(_: object) -> NoReturn:
    raise RuntimeError(
        "An adapter was added after BMTrain split the model, so BMTrain does not reduce its "
        "gradients, and the ranks would drift apart. Make the optimizer with "
        "backendmap.optimizer(), after the adapter and before the first backward pass."
    )
