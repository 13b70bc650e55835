"""``Runtime``, the base class that starts torch.distributed and converts layer by layer.

``module_swap`` is imported on first use. It needs pydantic, which ``init`` and ``describe`` do not.
"""

from __future__ import annotations

import atexit
import importlib
import sys
from collections.abc import Sequence
from datetime import timedelta
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from backendmap._compat import nn as nn_compat
from backendmap.core.discovery import get_backend
from backendmap.distributed import accelerator, state
from backendmap.distributed.device_mesh import torch_mesh
from backendmap.distributed.exec_order import ShardedUnit
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import Group
from backendmap.distributed.store import call_with_timeout
from backendmap.layout.mesh import Mesh
from backendmap.model import module_state, traversal
from backendmap.model.param_state import ParamState
from backendmap.optim import conversion


class Runtime:
    """How a backend starts its ranks, converts a model and trains it. Override what differs.

    The base class starts torch.distributed, and converts a model by having the backend's
    implementations rebuild its linears, embeddings and norms. `adopt` converts to the backend,
    and `release` converts from it.

    Attributes:
        backend: the backend's name.
        interchangeable: the backend's classes that are called like torch's layer of their kind,
            and compute the same. Only these convert back, and torch's own, which need no entry.
        elementwise_optimizers: the framework's optimizers that update each element independently.
        supports_parallelize: whether `parallelize` may put a model on this backend. If so, it
            calls `check_parallelize`, `new_groups` and `apply_data_parallel`, in that order.
        accepts_empty_weights: whether `adopt` only copies the weights that it shards, whatever
            their values. From a sharded model it then gets placeholders that share one tensor's
            memory, and the shards are filled afterwards, so no rank holds the full model.
    """

    backend: str
    interchangeable: tuple[type, ...] = ()
    elementwise_optimizers: tuple[type, ...] = ()
    supports_parallelize: bool = False
    accepts_empty_weights: bool = False
    # Whether it defines `_make_units`, and so trains under any optimizer that holds its shards.
    _has_units: bool = False

    def choose_device(self, requested: str | None) -> str:
        """Choose the type of device that the ranks run on.

        Args:
            requested: "cpu", an accelerator's type such as "cuda", or None for the default.

        Returns:
            The device type. The default is torch's accelerator, or without one "cpu". An override
            raises if the request cannot be met on this machine.
        """
        return requested or accelerator.accelerator_type() or "cpu"

    def start(self, device: torch.device, timeout: timedelta, **options: Any) -> None:
        """Collective: join the ranks that the environment variables of torchrun describe.

        Args:
            device: this rank's device.
            timeout: how long a collective waits for the other ranks.
            **options: the backend's options from `init`.

        Raises:
            TypeError: an option is unknown. The default takes none.
        """
        if options:
            raise TypeError(f"This backend takes no options, found {', '.join(options)}.")
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        if dist.is_initialized():
            return
        # This module's default arguments capture the world group. Imported later, as DTensor
        # would do, they keep gloo's threads alive while Python exits, which can abort the process.
        importlib.import_module("torch.distributed.nn.functional")
        store, rank, size = state.rendezvous(timeout)
        dist_backend = dist.get_default_backend_for_device(device)
        world = {"store": store, "rank": rank, "world_size": size, "timeout": timeout}
        call_with_timeout(timeout, dist.init_process_group, dist_backend, **world)
        atexit.register(_destroy_process_group)

    def world(self) -> Group | None:
        """Return the group of all ranks.

        Returns:
            The group, or None if neither backendmap nor the user has started the framework.
        """
        return Group.of(dist.group.WORLD) if dist.is_initialized() else None

    def check_adopt(self, model: nn.Module, **options: Any) -> None:
        """Raise if `adopt` would fail or change what the model computes.

        Called before anything changes, while the model is still on its source backend.

        Args:
            model: the model to convert to this backend.
            **options: the options of `convert`.

        Raises:
            TypeError: an option is unknown, or ``implementation_config`` lacks ``implementation``.
            KeyError: ``skip`` matches no module, or ``implementation`` is unknown.
            ValueError: ``implementation_config`` is invalid, a tensor is on the meta device, or a
                layer already on this backend would keep its implementation.
        """
        from backendmap.plugin.module_swap import ConvertOptions

        ConvertOptions.parse(self.backend, model, options)

    def adopt(self, model: nn.Module, **options: Any) -> nn.Module:
        """Collective: convert a model's native layers to this backend, in place.

        Args:
            model: the model, already converted from any other backend.
            **options: the options of `convert`. The default takes ``implementation``,
                ``implementation_config`` and ``skip``.

        Returns:
            The model, or a wrapper around it.
        """
        from backendmap.plugin import module_swap
        from backendmap.plugin.module_swap import ConvertOptions

        module_swap.swap_layers(
            model, ConvertOptions.parse(self.backend, model, options), self.world()
        )
        return model

    def check_release(self, name: str, module: nn.Module) -> None:
        """Raise if `release` cannot convert a module back to native PyTorch.

        Called for each module of the model, before anything changes.

        Args:
            name: the module's logical name, for the error message.
            module: the module, which may belong to any backend.

        Raises:
            NotImplementedError: it is a layer of this backend that is not in `interchangeable`.
        """
        from backendmap.plugin.module_swap import is_layer_of

        if is_layer_of(self.backend, module) and type(module) not in self.interchangeable:
            raise NotImplementedError(
                f"{name or 'The model'} is a {type(module).__name__}, which torch's layer cannot "
                "stand in for. Load full_state_dict(model) into a native model."
            )

    def release(self, module: nn.Module) -> None:
        """Convert one module from this backend back to native PyTorch, in place.

        Called for each module of the model. `convert` has gathered the full tensors beforehand,
        and puts them in afterwards. The default also removes the hooks that are defined by the
        framework or in this class's file.

        Args:
            module: the module, which may belong to any backend.
        """
        packages = (*get_backend(self.backend)._packages, type(self).__module__)
        nn_compat.remove_hooks(module, tuple(f"{name}." for name in packages))
        if type(module) in self.interchangeable:
            from backendmap.plugin import module_swap

            module_swap.restore_layer(module)

    def prepare(self, model: nn.Module) -> dict[int, tuple[Group, ...]]:
        """Set up gradient reduction: make the framework average gradients instead of summing.

        Called when an optimizer is made, and before clipping and each step. Must not communicate.

        Args:
            model: the model that is trained.

        Returns:
            By the id of each parameter that the framework manages, the groups over which its
                gradient still needs an all-reduce. Any other parameter is replicated on all ranks.

        Raises:
            NotImplementedError: a parameter's shards and `copies` do not cover all ranks.
        """
        replica_groups = {}
        for ref in traversal.parameter_refs(model):
            backend, piece = ref.backend_and_piece()
            if backend == self.backend and piece is not None and piece.axes:
                replica_groups[id(ref.raw)] = groups = self.copies(ref.layer, ref.name)
                covered = prod(group.size for group in (*piece.axes, *groups))
                dims = module_state.get_dims(ref.layer)
                if dims is not None and dims.group("tp") not in (*piece.axes, *groups):
                    # Each tensor-parallel rank has computed the same gradient.
                    covered *= dims.size("tp")
                if covered != state.world_size():
                    raise NotImplementedError(
                        f"Backend {self.backend!r} accounts for {ref.path} on {covered} of "
                        f"{state.world_size()} ranks. Its Runtime.copies must name the groups "
                        "that hold the replicas."
                    )
        return replica_groups

    def copies(self, layer: nn.Module, name: str) -> tuple[Group, ...]:
        """Return the replica groups of a sharded parameter: the ranks with the same local shard.

        backendmap averages the gradient over them. Along the piece's own axes, the layer must.

        Args:
            layer: the layer that holds the parameter.
            name: the parameter's name on the layer.

        Returns:
            One group for each axis of replication; none if all ranks hold different shards.
        """
        return ()

    def expose(self, model: nn.Module) -> None:
        """Point each parameter at the local shard that an optimizer should update.

        This is for a framework that keeps the shard elsewhere, as ZeRO-3 does. Called before an
        optimizer is made, before clipping and each step, and for a checkpoint's optimizer state.

        Args:
            model: the model that is trained.
        """

    def finish_backward(self, model: nn.Module) -> None:
        """Collective: make each ``.grad`` safe to read. Called before clipping and each step.

        Args:
            model: the model that is trained.
        """

    def finish_step(self, model: nn.Module) -> None:
        """Tell the framework that the parameters have been updated.

        Called after each step, and once when an optimizer is made.

        Args:
            model: the model that is trained.
        """

    def check_edit(self, model: nn.Module) -> None:
        """Raise if the model's layers cannot gain, lose or freeze parameters, as adapters need.

        Args:
            model: the model that is about to change.
        """

    def finish_edit(self, model: nn.Module) -> None:
        """Collective. Called after parameters are added, removed or frozen.

        Args:
            model: the changed model. New parameters are unsharded ``nn.Parameter`` objects.
        """

    def tensor_parallel_size(self, model: nn.Module) -> int:
        """Return the size of the backend's own tensor parallelism.

        Args:
            model: a model that `parallelize` has not seen, which `parallel_dims` is asked about.

        Returns:
            How many neighbouring ranks need the same batch. The default gives 1 for weights that
                are replicated or sharded flat, as ZeRO shards them.

        Raises:
            NotImplementedError: a weight is sharded in another way.
        """
        for ref in traversal.parameter_refs(model):
            backend, piece = ref.backend_and_piece()
            if backend != self.backend or piece is None or piece.flat:
                continue
            if piece._is_sharded:
                raise NotImplementedError(
                    f"Backend {self.backend!r} shards {ref.path}, and does not say whether its "
                    "ranks need the same batch. Its Runtime must define tensor_parallel_size()."
                )
        return 1

    def check_parallelize(self, model: nn.Module, dims: ParallelDims) -> None:
        """Raise if `parallelize` cannot run the model with these sizes. Must not communicate.

        The default calls `check_adopt`, as the default `apply_data_parallel` calls `adopt`.

        Args:
            model: the model, still unchanged.
            dims: the requested sizes. Their groups do not exist yet.
        """
        if dims.size() > 1:
            self.check_adopt(model)

    def new_groups(self, dims: ParallelDims) -> dict[tuple[str, ...], Group]:
        """Collective: create the groups that the framework and backendmap must share.

        Args:
            dims: the sizes, and this rank's index along each axis.

        Returns:
            This rank's group for each tuple of axes, such as ``("tp",)``. The default has that
                one and ``("dp", "cp")``, from a ``DeviceMesh``. backendmap makes any other itself.
        """
        sizes = {"pp": dims.size("pp")} if dims.size("pp") > 1 else {}
        sizes |= {"dp": dims.size("dp", "cp"), "tp": dims.size("tp")}
        mesh = torch_mesh(Mesh(tuple(sizes.values()), range(dims.size()), tuple(sizes)))
        return {
            ("tp",): Group.of(mesh.get_group("tp"), dims.device),
            ("dp", "cp"): Group.of(mesh.get_group("dp"), dims.device),
        }

    def apply_data_parallel(self, model: nn.Module, dims: ParallelDims) -> nn.Module:
        """Collective: put a tensor-parallel model on this backend, over the axes "dp" and "cp".

        During a layer's call, ``layer.weight`` must give this rank's tensor-parallel shard, and
        the layer must keep the ``forward`` that it has now. The default calls `adopt`.

        Args:
            model: a native model, whose weights are this rank's tensor-parallel shards.
            dims: the model's sizes and groups.

        Returns:
            The model, or a wrapper around it.
        """
        return self.adopt(model)

    def _make_units(self, model: nn.Module) -> Sequence[ShardedUnit]:
        """Return what the backend has just sharded over the replicas, if it reports its gathers."""
        return ()

    def _shard_model(
        self, model: nn.Module, shard: conversion.Shard, recorded: dict[str, ParamState]
    ) -> nn.Module:
        """Collective: call `adopt` or `apply_data_parallel`, and restore what the user had set."""
        return conversion.shard_model(self, shard, recorded, model)


def _destroy_process_group() -> None:
    # NCCL would wait for the other ranks, which do not know that this one has raised.
    if dist.is_initialized() and (dist.get_backend() == "gloo" or not hasattr(sys, "last_value")):
        dist.destroy_process_group()
