"""Keeping Lightning's own strategies off a parallelized model, without importing Lightning.

They would save one rank's shards as the model, and count each rank as a replica. They call no
method of the model that could refuse, so the methods by which they take it are wrapped.
"""

from __future__ import annotations

from functools import cache, wraps
from typing import Any

from torch import nn

from backendmap.core.imports import get_if_imported, isinstance_by_name
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import module_state, traversal
from backendmap.model.integration import Integration
from backendmap.model.registration import RegistrationHook

_STRATEGY = "backendmap.integrations.lightning.strategy.BackendMapStrategy"
# The second of the Trainer's runs after ``configure_model``.
_TRAINER, _FABRIC = ("connect", "setup_precision_plugin"), ("setup", "setup_module")
_METHODS = {
    "lightning.pytorch.strategies.strategy.Strategy": _TRAINER,
    "pytorch_lightning.strategies.strategy.Strategy": _TRAINER,
    "lightning.fabric.fabric.Fabric": _FABRIC,
    "lightning_fabric.fabric.Fabric": _FABRIC,
}


class LightningIntegration(Integration):
    """Makes Lightning's own strategies name the one that can run a parallelized model."""

    def after_parallelize(self, model: nn.Module, dims: ParallelDims) -> None:
        _guard_imported_classes()
        # Lightning may be imported later, before the model is put in a LightningModule.
        module_state.track(model, RegistrationHook(_guard_imported_classes))


def _guard_imported_classes(*_: object) -> None:
    for path, names in _METHODS.items():
        if isinstance(cls := get_if_imported(path), type):
            for name in names:
                _guard_method(cls, name)


@cache
def _guard_method(cls: type, name: str) -> None:
    method = getattr(cls, name)

    @wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        strategy = getattr(self, "strategy", self)
        if not isinstance_by_name(strategy, _STRATEGY):
            for model in [*args, *kwargs.values()][:1] or [strategy.model]:
                _check_not_sharded(strategy, model)
        return method(self, *args, **kwargs)

    setattr(cls, name, guarded)


def _check_not_sharded(strategy: object, model: object) -> None:
    for name, module in traversal.named_modules(model) if isinstance(model, nn.Module) else ():
        if (dims := module_state.get_dims(module)) and dims.size() > 1:
            raise ValueError(
                f"Lightning's {type(strategy).__name__} cannot run {name or 'this model'}, which "
                f"is parallelized with {dims}. Use `from backendmap.integrations.lightning import "
                "BackendMapStrategy`, and pass strategy=BackendMapStrategy() to the Trainer or "
                "Fabric of the package `lightning`."
            )
