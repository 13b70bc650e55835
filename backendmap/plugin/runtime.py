"""The runtime that backends derive from: torch.distributed, and one layer swapped for another.

Swapping is imported on first use. It needs pydantic, which starting and describing do not.
"""

from __future__ import annotations

import atexit
import importlib
import sys
from datetime import timedelta
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from backendmap._compat import nn as nn_compat
from backendmap.core.discovery import get_backend
from backendmap.distributed import state
from backendmap.distributed.device_mesh import torch_mesh
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import Group
from backendmap.layout.mesh import Mesh
from backendmap.model import module_state, traversal


class Runtime:
    """How a backend's ranks start, and how a model gets onto it and off. Override what differs.

    As it stands, it starts torch.distributed, and converts a model by having the backend's
    implementations remake its linears, embeddings and norms.

    Attributes:
        backend: the backend's name.
        interchangeable: the backend's classes that are called like torch's layer of their kind,
            and compute the same. Only these convert back.
        elementwise_optimizers: the framework's own optimizers that treat each element alone.
        supports_parallelize: whether `parallelize` may put a model on this backend. If so, it
            calls `check_parallelize`, `new_groups` and `apply_data_parallel`, in that order.
    """

    backend: str
    interchangeable: tuple[type, ...] = ()
    elementwise_optimizers: tuple[type, ...] = ()
    supports_parallelize: bool = False

    def choose_device(self, requested: str | None) -> str:
        """Return "cpu" or "cuda", or raise if the request cannot be met on this machine."""
        return requested or ("cuda" if torch.cuda.is_available() else "cpu")

    def start(self, device: torch.device, timeout: timedelta, **options: Any) -> None:
        """Collective: join the ranks that the environment variables of torchrun describe."""
        if options:
            raise TypeError(f"This backend takes no options, found {', '.join(options)}.")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if dist.is_initialized():
            return
        # Its default arguments name the world. Imported later, as DTensor would have it, they
        # keep gloo's threads alive while Python shuts down, which can abort the process.
        importlib.import_module("torch.distributed.nn.functional")
        store, rank, size = state.rendezvous(timeout)
        engine = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(engine, store=store, rank=rank, world_size=size, timeout=timeout)
        atexit.register(_stop)

    def world(self) -> Group | None:
        """Return all ranks, or None if the framework is not started, by us or by the user."""
        return Group.of(dist.group.WORLD) if dist.is_initialized() else None

    def check_adopt(self, model: nn.Module, **options: Any) -> None:
        """Raise if ``adopt`` would fail or change what the model computes."""
        from backendmap.plugin.module_swap import ConvertOptions

        ConvertOptions.of(self.backend, model, options)

    def adopt(self, model: nn.Module, **options: Any) -> nn.Module:
        """Collective: put the plain parts of a model on this backend, in place."""
        from backendmap.plugin import module_swap
        from backendmap.plugin.module_swap import ConvertOptions

        module_swap.swap_layers(
            model, ConvertOptions.of(self.backend, model, options), self.world()
        )
        return model

    def check_release(self, name: str, module: nn.Module) -> None:
        """Raise if ``release`` cannot make this module plain."""
        from backendmap.plugin.module_swap import is_layer_of

        if is_layer_of(self.backend, module) and type(module) not in self.interchangeable:
            raise NotImplementedError(
                f"{name or 'The model'} is a {type(module).__name__}, which torch's layer cannot "
                "stand in for. Load full_state_dict(model) into a plain model."
            )

    def release(self, module: nn.Module) -> None:
        """Make one module plain, in place. Hooks from the framework or this class's file go too."""
        packages = (*get_backend(self.backend)._packages, type(self).__module__)
        nn_compat.remove_hooks(module, tuple(f"{name}." for name in packages))
        if type(module) in self.interchangeable:
            from backendmap.plugin import module_swap

            module_swap.restore_layer(module)

    def prepare(self, model: nn.Module) -> dict[int, tuple[Group, ...]]:
        """Make the framework average gradients instead of summing them. Called before every step.

        Returns:
            By the id of each parameter that the framework manages, the groups over which its
            gradient still needs an all-reduce. Any other parameter is replicated on all ranks.
        """
        copies = {}
        for ref in traversal.parameter_refs(model):
            keeper, piece = ref.backend_and_piece()
            if keeper == self.backend and piece is not None and piece.axes:
                copies[id(ref.raw)] = groups = self.copies(ref.layer, ref.name)
                reach = prod(group.size for group in (*piece.axes, *groups))
                dims = module_state.get_dims(ref.layer)
                if dims is not None and dims.group("tp") not in (*piece.axes, *groups):
                    # Each tensor-parallel rank has computed the same gradient.
                    reach *= dims.size("tp")
                if reach != state.world_size():
                    raise NotImplementedError(
                        f"Backend {self.backend!r} accounts for {ref.path} on {reach} of "
                        f"{state.world_size()} ranks. Its Runtime.copies must name the groups "
                        "that hold the copies."
                    )
        return copies

    def copies(self, layer: nn.Module, name: str) -> tuple[Group, ...]:
        """Return the groups that hold copies of this rank's piece of a split parameter.

        Its gradient is averaged over them. Along the piece's own axes that is up to the layer.
        """
        return ()

    def expose(self, model: nn.Module) -> None:
        """Give each parameter the elements that an optimizer should update, if it hides them.

        Called before an optimizer is made, and before each step.
        """

    def finish_backward(self, model: nn.Module) -> None:
        """Collective: make each ``.grad`` safe to read. Called before clipping and each step."""

    def finish_step(self, model: nn.Module) -> None:
        """Let the framework see the updated parameters. Called after each step."""

    def check_edit(self, model: nn.Module) -> None:
        """Raise if the model's layers cannot gain, lose or freeze parameters, as adapters need."""

    def finish_edit(self, model: nn.Module) -> None:
        """Collective. Called after parameters are added, removed or frozen.

        New parameters are unsharded ``nn.Parameter`` objects.
        """

    def tensor_parallel_size(self, model: nn.Module) -> int:
        """Return how many neighbouring ranks this backend's layers need to get the same batch.

        `parallel_dims` asks this about a model that `parallelize` has not seen. The default
        answers 1 for weights that are replicated or sharded flat, as ZeRO shards them.

        Raises:
            NotImplementedError: a weight is sharded in another way.
        """
        for ref in traversal.parameter_refs(model):
            backend, piece = ref.backend_and_piece()
            is_sharded = piece is not None and any(group.size > 1 for group in piece.axes)
            if backend == self.backend and piece is not None and is_sharded and not piece.flat:
                raise NotImplementedError(
                    f"Backend {self.backend!r} shards {ref.path}, and does not say whether its "
                    "ranks need the same batch. Its Runtime must define tensor_parallel_size()."
                )
        return 1

    def check_parallelize(self, model: nn.Module, dims: ParallelDims) -> None:
        """Raise if `parallelize` cannot run the model with these sizes. Must not communicate."""

    def new_groups(self, dims: ParallelDims) -> dict[tuple[str, ...], Group]:
        """Collective: return the groups that the framework and backendmap must share.

        Returns:
            This rank's group for each tuple of axes, such as ``("tp",)``. The default has that
            one and ``("dp", "cp")``, from a ``DeviceMesh``. backendmap makes any other itself.
        """
        shape = dims.size("dp", "cp"), dims.size("tp")
        mesh = torch_mesh(Mesh(shape, range(dims.size()), ("dp", "tp")))
        return {
            ("tp",): Group.of(mesh.get_group("tp"), dims.device),
            ("dp", "cp"): Group.of(mesh.get_group("dp"), dims.device),
        }

    def apply_data_parallel(self, model: nn.Module, dims: ParallelDims) -> nn.Module:
        """Collective: put a tensor-parallel model on this backend, over the axes "dp" and "cp".

        During a layer's call, ``layer.weight`` must give this rank's tensor-parallel shard, and
        the layer must keep the ``forward`` that it has now. The default calls `adopt`.

        Returns:
            The model, or a wrapper around it.
        """
        return self.adopt(model)


def _stop() -> None:
    # NCCL would wait for the other ranks, which do not know that this one has raised.
    if dist.is_initialized() and not (hasattr(sys, "last_value") and dist.get_backend() == "nccl"):
        dist.destroy_process_group()
