"""Applying the strategy's options to a module: which parts are parallelized, in what precision."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics import Metric, MetricCollection

from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed import rng, state
from backendmap.distributed.device_mesh import control_group
from backendmap.distributed.parallel_dims import ParallelDims, check_degree
from backendmap.model import module_state, traversal
from backendmap.model.topology import parallel_dims
from backendmap.optim.precision import get_precision
from backendmap.parallel import parallelize
from backendmap.parallel.loss.head import has_loss_parallel
from backendmap.parallel.pipeline.pipeline import get_pipeline
from backendmap.parallel.pipeline.schedules import check_schedule

_AXES = ("tp", "cp", "dp", "ep", "pp")
_REPLICA = ("pp", "cp", "tp")
_MIXED = {"bf16-mixed": "bf16-mixed", "16-mixed": "fp16-mixed"}
_CASTS = ("HalfPrecision", "DoublePrecision")


class Parallelization:
    """The keywords of `parallelize`, for the modules that one strategy sets up."""

    def __init__(self, options: dict[str, Any]) -> None:
        inspect.signature(parallelize).bind(None, **options)
        self._options = {key: value for key, value in options.items() if value is not None}
        for axis in _AXES:
            check_degree(axis, self._options.get(axis, 1))
        self._dims: ParallelDims | None = None
        self._cast: str | None = None

    def take_precision(self, plugin: Any, plain_class: type) -> Any:
        """Return the plugin to use in place of Lightning's: a model autocasts and scales itself."""
        kind, name = type(plugin).__name__, plugin.precision
        if kind not in ("Precision", "MixedPrecision", *_CASTS):
            raise NotImplementedError(
                f"BackendMapStrategy cannot use the precision plugin {kind}. Pass precision= as "
                '"32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true" or "64-true".'
            )
        own = self._options.get("precision")
        if own and name != "32-true" and own != _MIXED.get(name):
            raise ValueError(
                f"Lightning has precision={name!r}, and the strategy {own!r}. Pass only one."
            )
        if name not in _MIXED:
            self._cast = name if kind in _CASTS else None
            return plugin
        self._options["precision"] = _MIXED[name]
        plain = plain_class()
        plain.precision = name
        return plain

    def get_dims(self) -> ParallelDims:
        """Return the layout, which is fixed from now on. ``dp`` takes the ranks that are left."""
        if self._dims is None:
            pp, tp, cp = (self._options.get(axis, 1) for axis in ("pp", "tp", "cp"))
            dp = self._options.get("dp", max(1, state.world_size() // (pp * tp * cp)))
            if (ranks := pp * tp * cp * dp) != state.world_size():
                raise ValueError(
                    f"{f'pp={pp}, ' * (pp > 1)}tp={tp}, cp={cp} and dp={dp} need {ranks} ranks, "
                    f"and there are {state.world_size()}. Pass devices= for that many, or other "
                    "sizes."
                )
            sizes = {"pp": pp, "tp": tp, "cp": cp, "dp": dp, "ep": self._options.get("ep", 1)}
            self._dims = ParallelDims(NATIVE_BACKEND, sizes, state.rank(), state.device())
        return self._dims

    def adopt(self, module: nn.Module) -> bool:
        """Take the layout of a module that is parallelized already. Returns whether it is."""
        if not any(module_state.get_dims(each) for _, each in traversal.named_modules(module)):
            return False
        dims, precision = parallel_dims(module), get_precision(module)
        found: dict[str, Any] = {axis: dims.size(axis) for axis in _AXES}
        found |= {"precision": precision or "32-true", "dp_replicate": dims._dp_replicate}
        states = filter(None, map(module_state.get_state, module.modules()))
        found["sequence_parallel"] = any(each.sequence for each in states)
        # On one rank the option changes nothing.
        found |= {"loss_parallel": has_loss_parallel(module)} if dims.size() > 1 else {}
        if (pipeline := get_pipeline(module)) is not None and "schedule" in self._options:
            self._options["schedule"] = check_schedule(self._options["schedule"])
            found["schedule"] = pipeline.schedule
        for key, value in found.items():
            if self._options.get(key, value) != value:
                raise ValueError(
                    f"{key}={self._options[key]!r} cannot be honoured: the model is parallelized "
                    f"already, with {key}={value!r}. Pass it to parallelize() or from_pretrained()."
                )
        if precision and self._cast:
            raise ValueError(
                f"precision={self._cast!r} would cast the master weights of a model that is "
                f"parallelized with precision={precision!r}. Pass only one."
            )
        if self._dims is not None and any(self._dims.size(axis) != found[axis] for axis in _AXES):
            raise ValueError(
                f"The model has {dims}, but the strategy has already used {self._dims}. Set the "
                "model up first, or give the strategy the same sizes."
            )
        self._dims = dims
        return True

    def apply(self, module: nn.Module) -> nn.Module:
        """Collective: parallelize a module, or the models inside it, unless that has been done."""
        if not self.adopt(module):
            sizes: dict[str, Any] = {axis: self.get_dims().size(axis) for axis in _AXES}
            names = _find_models(module)
            if len(names) > 1 and self._options.keys() & {"plan", "example_inputs"}:
                raise ValueError(
                    f"plan= and example_inputs= describe one model, and there are {names}. Call "
                    "parallelize() on each of them in configure_model()."
                )
            for name in names:
                model = parallelize(module.get_submodule(name), **self._options | sizes)
                if name:
                    module.set_submodule(name, model)
                else:
                    module = model
        dims = self.get_dims()
        if dims.size(*_REPLICA) > 1:
            # A model does this at its first call, but its inputs may be random already.
            group = control_group(dims.group(*_REPLICA), dims.ranks(*_REPLICA))
            rng.broadcast_rng_state(group, dims.device)
        return module


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward not in (nn.Module.forward, LightningModule.forward)


def _find_models(module: nn.Module) -> list[str]:
    """Return the names of the outermost modules that are models, not merely holders of some."""
    if isinstance(module, Metric | MetricCollection) or next(module.parameters(), None) is None:
        return []
    if _has_forward(module) and not isinstance(module, LightningModule):
        return [""]
    names = [
        f"{child_name}.{name}".rstrip(".")
        for child_name, child in module.named_children()
        for name in _find_models(child)
    ]
    ids = [id(param) for name in names for param in module.get_submodule(name).parameters()]
    has_own = next(module.parameters(recurse=False), None) is not None
    is_tied = len(set(ids)) < len(ids)
    return [""] if is_tied or (_has_forward(module) and (has_own or len(names) > 1)) else names


def move_to_device(module: nn.Module, device: torch.device) -> None:
    """Move a module, unless it has no values yet."""
    if not any(param.is_meta for param in module.parameters()):
        module.to(device)
