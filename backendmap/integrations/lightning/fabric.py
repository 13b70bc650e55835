"""The strategy as Fabric uses it."""

from __future__ import annotations

from typing import Any

from lightning.fabric.plugins import Precision
from lightning.fabric.strategies import ParallelStrategy
from lightning.fabric.strategies.launchers import _SubprocessScriptLauncher
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from backendmap.checkpoint.io import atomic
from backendmap.checkpoint.loader_state import FINISHED, get_sampler
from backendmap.checkpoint.rank_state import load_rank_state
from backendmap.integrations.lightning import checkpointing, data, metrics, modules
from backendmap.integrations.lightning.ranks import ReplicaStrategy
from backendmap.optim.optimizer import adopt_optimizer, find_model


class FabricStrategy(ReplicaStrategy, ParallelStrategy):
    """Parallelizes each module that Fabric sets up, and saves and loads the user's state."""

    _modules: list[nn.Module]
    _loaders: list[Any]
    _num_nodes: int
    _precision: Any

    def _configure_launcher(self) -> None:
        if self._checkpoint_io is not None:
            raise NotImplementedError(
                "BackendMapStrategy cannot honour a CheckpointIO plugin. Leave it out."
            )
        self._modules, self._loaders, self.num_nodes = [], [], self._num_nodes
        self.precision: Any = self._parallel.take_precision(self.precision, Precision)
        self._place_rank(_SubprocessScriptLauncher)

    def setup_environment(self) -> None:
        self._start_backend()
        metrics.gather_over(self._resolve_group)

    def module_to_device(self, module: nn.Module) -> None:
        modules.move_to_device(module, self.root_device)

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._modules.append(self._parallel.apply(module))
        return self._modules[-1]

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return adopt_optimizer(find_model(optimizer, self._modules), optimizer)

    def process_dataloader(self, dataloader: Any) -> Any:
        data.follow_replicas(dataloader, self.parallel_dims)
        self._loaders.append(data.with_seeded_order(dataloader, self.parallel_dims))
        return self._loaders[-1]

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        objects, loaders, others = _sort_state(state)
        if storage_options is not None or objects.keys() & (filter or {}).keys():
            raise NotImplementedError(
                "BackendMapStrategy cannot honour storage_options, or a filter= for a model or an "
                "optimizer. To save only an adapter, use backendmap.adapters.save()."
            )
        values = self._convert_stateful_objects_in_state(others, filter or {})
        path, token = self.broadcast((path, atomic.unique_token()))
        checkpointing.save(path, token, objects, values, loaders)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: Any = None
    ) -> dict[str, Any]:
        path = self.broadcast(path)
        if isinstance(state, nn.Module):
            checkpointing.load_weights(path, state, strict=strict)
            return {}
        if not isinstance(state, dict) or not state:
            raise NotImplementedError(
                "BackendMapStrategy loads into a dict of objects, as in fabric.load(path, "
                '{"model": model}). To read weights alone, use backendmap.checkpoint.read().'
            )
        values, names = checkpointing.read_values(path)
        objects, loaders, others = _sort_state(state)
        missing = [*(objects.keys() - names.keys()), *(others.keys() - values.keys())]
        if strict and missing:
            raise KeyError(f"{path} has no {min(missing)!r}. Leave it out, or pass strict=False.")
        objects = {key: each for key, each in objects.items() if key in names}
        checkpointing.load(path, names, objects, strict=strict)
        for key in others.keys() & values.keys():
            if hasattr(others[key], "load_state_dict"):
                others[key].load_state_dict(values.pop(key))
            else:
                state[key] = values.pop(key)
        # Training resumes. A model that is loaded alone, to be evaluated, leaves the RNG as it is.
        if loaders or any(isinstance(each, Optimizer) for each in objects.values()):
            load_rank_state(path, nn.ModuleList(self._modules), loaders)
        for loader in (each for each in loaders.values() if each in self._loaders):
            _continue_epochs(loader)
        return values


def _sort_state(state: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """Return the models and optimizers, the data loaders, and all else."""
    objects = {k: v for k, v in state.items() if isinstance(v, nn.Module | Optimizer)}
    loaders = {k: v for k, v in state.items() if isinstance(v, DataLoader)}
    return objects, loaders, {k: v for k, v in state.items() if k not in objects | loaders}


def _continue_epochs(loader: Any) -> None:
    """Fabric gives a sampler the number of its own passes as the epoch. Add the earlier ones."""
    sampler = get_sampler(loader)
    if not hasattr(sampler, "epoch"):
        return
    first = sampler.epoch + loader.state_dict().get(FINISHED, False)
    offset = None

    def set_epoch(passes: int) -> None:
        nonlocal offset
        offset = first - passes if offset is None else offset
        type(sampler).set_epoch(sampler, passes + offset)

    sampler.set_epoch = set_epoch
