"""The runtime of the ``bmt`` backend."""

from __future__ import annotations

import os
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import bmtrain as bmt
import numpy
import torch
from torch import nn

from backendmap import ParallelDims
from backendmap.backends.bmt import (
    communicator,
    convert,
    cpu_emulation,
    gradients,
    optimizers,
    rendezvous,
    topology,
    units,
)
from backendmap.model.module_state import get_dims, is_in_sharded_model
from backendmap.plugin import Group, Runtime


class BMTrainRuntime(Runtime):
    """Starts BMTrain, on CUDA and NCCL or on request on CPUs, and converts and trains models."""

    elementwise_optimizers = optimizers.CLASSES
    supports_parallelize = _has_units = True

    def choose_device(self, requested: str | None) -> str:
        if requested not in (None, "cpu", "cuda") or (requested != "cpu" and torch.version.hip):
            found = "AMD's" if requested in (None, "cuda") else f"{requested!r} devices"
            raise RuntimeError(
                f'BMTrain is built for NVIDIA\'s GPUs, not for {found}. Use the backend "hf" with '
                'parallelize(dp=...), or pass device="cpu".'
            )
        return requested or "cuda"

    def start(self, device: torch.device, timeout: timedelta, **options: Any) -> None:
        tp_size, seed = options.pop("tp_size", None), options.pop("seed", None)
        if options:
            raise TypeError(f"BMTrain takes tp_size and seed, found {', '.join(options)}.")
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        if tp_size is not None and (not isinstance(tp_size, int) or tp_size < 1 or ranks % tp_size):
            raise ValueError(f"Expected a tp_size that divides {ranks} ranks, found {tp_size!r}.")
        if bmt.config["initialized"]:
            if device != communicator.device() or tp_size not in (None, bmt.config["tp_size"]):
                raise RuntimeError(
                    f"BMTrain already runs on {communicator.device()} with tp_size="
                    f"{bmt.config['tp_size']}. Leave out your own init_distributed()."
                )
            return
        patches: dict[str, Any] = {"print_dict": lambda *_: None}  # Each rank's start-up banner.
        if device.type == "cpu":
            cpu_emulation.enable(timeout)
        else:
            torch.cuda.set_device(device)
            # BMTrain's own defaults.
            os.environ.setdefault("MASTER_ADDR", "localhost")
            os.environ.setdefault("MASTER_PORT", "10010" if ranks > 1 else "0")
            patches["dist"], _ = rendezvous.make_rendezvous(timeout)
        with _patch_init(patches), _preserve_rng_state(device) if seed is None else nullcontext():
            bmt.init_distributed(tp_size=tp_size or 1, seed=seed or 0)
        optimizers.install()

    def world(self) -> Group | None:
        return communicator.get_communicator("comm") if "comm" in bmt.config else None

    def check_adopt(self, model: nn.Module, **options: Any) -> None:
        if options.keys() - {"blocks"} or not isinstance(options.get("blocks", True), bool):
            raise TypeError(f"BMTrain takes blocks=True or blocks=False, found {options}.")
        convert.check_convertible(model)

    def adopt(self, model: nn.Module, **options: Any) -> nn.Module:
        optimizers.install()
        dims = get_dims(model)
        with topology.hybrid_sharding(dims._dp_replicate if dims else 1):
            return convert.from_native(model, blocks=options.get("blocks", True))

    def check_release(self, name: str, module: nn.Module) -> None:
        convert.check_restorable(name, module)

    def release(self, module: nn.Module) -> None:
        gradients.remove_backward_guards(module)
        convert.to_native(module)

    def prepare(self, model: nn.Module) -> dict[int, tuple[Group, ...]]:
        optimizers.install()
        return gradients.configure_grad_sync(model)

    def finish_backward(self, model: nn.Module) -> None:
        gradients.finish_backward(model, has_units=is_in_sharded_model(model))

    def finish_step(self, model: nn.Module) -> None:
        gradients.finish_step(model)

    def finish_edit(self, model: nn.Module) -> None:
        gradients.after_params_change(model)

    def tensor_parallel_size(self, model: nn.Module) -> int:
        return gradients.tensor_parallel_size(model)

    def check_parallelize(self, model: nn.Module, dims: ParallelDims) -> None:
        topology.check_tp_size(dims.size("tp"))

    def new_groups(self, dims: ParallelDims) -> dict[tuple[str, ...], Group]:
        tp, dp = topology.get_tp_and_dp_groups(dims.size("tp"))
        return {("tp",): tp, ("dp", "cp"): dp}

    def apply_data_parallel(self, model: nn.Module, dims: ParallelDims) -> nn.Module:
        # BMTrain cannot hold meta tensors. convert() shards the model once it is materialised.
        return model if any(p.is_meta for p in model.parameters()) else self.adopt(model)

    def _make_units(self, model: nn.Module) -> Sequence[Any]:
        return units.make_units(model)


@contextmanager
def _preserve_rng_state(device: torch.device) -> Iterator[None]:
    """Undo BMTrain's seeding, so that a script draws the same numbers on every backend."""
    states = random.getstate(), numpy.random.get_state()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield
    random.setstate(states[0])
    numpy.random.set_state(states[1])


@contextmanager
def _patch_init(patches: dict[str, Any]) -> Iterator[None]:
    """Replace globals of ``bmtrain.init`` while it starts."""
    names = vars(sys.modules["bmtrain.init"])
    originals = {name: names[name] for name in patches}
    names.update(patches)
    try:
        with warnings.catch_warnings():
            # torch says these once, about BMTrain's code, and the user can do nothing about them.
            warnings.filterwarnings("ignore", r"The torch\.cuda\.\*DtypeTensor constructors")
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")
            yield
    finally:
        names.update(originals)
