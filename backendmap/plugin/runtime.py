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

from backendmap.core.discovery import get_backend
from backendmap.distributed import interface, state
from backendmap.distributed.process_group import Group
from backendmap.model import traversal
from backendmap.plugin import hooks


class Runtime(interface.Runtime):
    """How a backend's ranks start, and how a model gets onto it and off. Override what differs.

    As it stands, it starts torch.distributed, and converts a model by having the backend's
    implementations remake its linears, embeddings and norms.

    Attributes:
        backend: the backend's name.
        interchangeable: the backend's classes that are called like torch's layer of their kind,
            and compute the same. Only these convert back.
    """

    interchangeable: tuple[type, ...] = ()

    def choose_device(self, requested: str | None) -> str:
        return requested or ("cuda" if torch.cuda.is_available() else "cpu")

    def start(self, device: torch.device, timeout: timedelta, **options: Any) -> None:
        refuse_options(options)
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
        return Group.of(dist.group.WORLD) if dist.is_initialized() else None

    def check_adopt(self, model: nn.Module, **options: Any) -> None:
        from backendmap.plugin.module_swap import ConvertOptions

        ConvertOptions.of(self.backend, model, options)

    def adopt(self, model: nn.Module, **options: Any) -> nn.Module:
        from backendmap.plugin import module_swap
        from backendmap.plugin.module_swap import ConvertOptions

        module_swap.swap_layers(
            model, ConvertOptions.of(self.backend, model, options), self.world()
        )
        return model

    def check_release(self, name: str, module: nn.Module) -> None:
        from backendmap.plugin.module_swap import is_layer_of

        if is_layer_of(self.backend, module) and type(module) not in self.interchangeable:
            raise NotImplementedError(
                f"{name or 'The model'} is a {type(module).__name__}, which torch's layer cannot "
                "stand in for. Load full_state_dict(model) into a plain model."
            )

    def release(self, module: nn.Module) -> None:
        """Make one module plain, in place. Hooks from the framework or this class's file go too."""
        packages = (*get_backend(self.backend)._packages, type(self).__module__)
        hooks.remove_hooks(module, tuple(f"{name}." for name in packages))
        if type(module) in self.interchangeable:
            from backendmap.plugin import module_swap

            module_swap.restore_layer(module)

    def prepare(self, model: nn.Module) -> dict[int, tuple[Group, ...]]:
        copies = {}
        for slot in traversal.parameter_refs(model):
            keeper, piece = slot.kept()
            if keeper == self.backend and piece is not None and piece.axes:
                copies[id(slot.raw)] = groups = self.copies(slot.layer, slot.name)
                reach = prod(group.size for group in (*piece.axes, *groups))
                if reach != state.world_size():
                    raise NotImplementedError(
                        f"Backend {self.backend!r} accounts for {slot.path} on {reach} of "
                        f"{state.world_size()} ranks. Its Runtime.copies must name the groups "
                        "that hold the copies."
                    )
        return copies

    def copies(self, layer: nn.Module, name: str) -> tuple[Group, ...]:
        """Return the groups that hold copies of this rank's piece of a split parameter.

        Its gradient is averaged over them. Along the piece's own axes that is up to the layer.
        """
        return ()


def refuse_options(options: dict[str, Any]) -> None:
    if options:
        raise TypeError(f"This backend takes no options, found {', '.join(options)}.")


def _stop() -> None:
    # NCCL would wait for the other ranks, which do not know that this one has raised.
    if dist.is_initialized() and not (hasattr(sys, "last_value") and dist.get_backend() == "nccl"):
        dist.destroy_process_group()
