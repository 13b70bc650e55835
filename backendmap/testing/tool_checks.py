"""Checks of checkpoints and adapters, which a backend gets from its storage and runtime alone."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn import functional

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.distributed.process_group import broadcast_
from backendmap.distributed.state import world_groups
from backendmap.testing.asserts import is_near, lossy_writes, require, require_close
from backendmap.testing.capabilities import check
from backendmap.testing.models import (
    batch,
    can_convert,
    convert_model,
    iter_models,
    loss,
    native_net,
    step,
)
from backendmap.testing.reference import allowed_error, copy_weights, is_quantized

if TYPE_CHECKING:
    from backendmap.testing.suite import Conformance

_TARGETS = ("up", "gate", "down")
_SCALE = 1.5


@contextmanager
def shared_folder() -> Iterator[Path]:
    """Collective: yield a path that is the same on all ranks of one machine, and clear it after."""
    token = torch.tensor(list(os.urandom(8)), device="cpu")
    for group in world_groups():
        broadcast_(token, group)
    path = Path(tempfile.gettempdir(), f"backendmap-{bytes(token.tolist()).hex()}")
    yield path
    bm.average(0.0)
    shutil.rmtree(path, ignore_errors=True)


def _require_state(suite: Conformance, model: nn.Module, state: Any, when: str) -> None:
    for name, value in bm.full_state_dict(model).items():
        error = allowed_error(suite, model, name)
        require(is_near(value, state[name], error), f"{when}, {name} has other values.")


@check("checkpoint")
def a_checkpoint_holds_the_logical_model(suite: Conformance) -> None:
    for label, model, native in iter_models(suite):
        with torch.no_grad():
            model(batch(0))  # It may fill a cache, which the load must invalidate.
        with shared_folder() as folder:
            checkpoint.save(folder, model)
            _require_state(suite, model, checkpoint.read(folder), f"{label}: in its checkpoint")
            for tensor in native.state_dict().values():
                tensor.copy_(torch.randn(tensor.shape))
            checkpoint.save(folder, native)
            with lossy_writes():
                checkpoint.load(folder, model)
        state = {name: value.cpu() for name, value in native.state_dict().items()}
        _require_state(suite, model, state, f"{label}: after a load")
        with torch.no_grad():
            message = f"{label}: after a load it computes with other weights than read() gives."
            expected = copy_weights(model, native)(batch(0))
            require_close(model(batch(0)), expected, suite.tolerance, message)


@check("checkpoint")
def training_resumes_on_and_off_the_backend(suite: Conformance) -> None:
    for label, model, native in () if "training" in suite.lacks else iter_models(suite):
        options: Any = {"lr": 0.1, "momentum": 0.9}
        ours = bm.optimizer(model, torch.optim.SGD, **options)
        theirs = torch.optim.SGD(native.parameters(), **options)
        step(suite, model, ours)
        # Each time, only the side that saves has the momentum.
        for source, target in permutations([(model, ours), (native, theirs)]):
            target[1].state.clear()
            with shared_folder() as folder, lossy_writes():
                checkpoint.save(folder, *source)
                checkpoint.load(folder, *target)
            for name, value in native.state_dict().items():
                if is_quantized(model, name):
                    value.copy_(bm.read(model, name))
            step(suite, model, ours)
            _reference_step(native, theirs)
            for name, value in native.state_dict().items():
                message = f"{label}: after a load, a step gives {name} other values."
                require_close(bm.read(model, name), value, suite.tolerance, message)


def _reference_step(native: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    loss(native, batch(0)).backward()
    optimizer.step()
    optimizer.zero_grad()


def _add_lora(model: nn.Module) -> nn.Module:
    return adapters.add_lora(model, _TARGETS, r=2, alpha=2 * _SCALE, seed=0)


def _iter_lora_models(suite: Conformance) -> Iterator[tuple[str, Any, Any]]:
    for label, model, native in iter_models(suite):
        yield f"{label} with a LoRA", _add_lora(model), native
    if can_convert(suite):
        model = convert_model(suite, _add_lora(native_net(suite)))
        yield "A model converted with its LoRA", model, copy_weights(model, native_net(suite))


def _add_reference_lora(model: nn.Module, native: nn.Module) -> dict[str, torch.Tensor]:
    """Add the same LoRA to the native model with forward hooks, and return its factors."""
    factors: dict[str, torch.Tensor] = {}
    for target in _TARGETS:
        name = f"{target}.lora_B"
        bm.write(model, name, torch.randn(bm.read(model, name).shape) / 4)
        a, b = (bm.read(model, f"{target}.lora_{factor}").requires_grad_() for factor in "AB")
        factors |= {f"{target}.lora_A": a, name: b}

        def hook(_: nn.Module, args: Any, y: torch.Tensor, a: Any = a, b: Any = b) -> torch.Tensor:
            return y + _SCALE * functional.linear(args[0], b @ a)

        native.get_submodule(target).register_forward_hook(hook)
    return factors


def _require_same_steps(
    suite: Conformance, label: str, model: nn.Module, native: nn.Module, trained: dict[str, Any]
) -> None:
    if "training" in suite.lacks:
        return
    frozen = {k: v for k, v in bm.full_state_dict(model).items() if k not in trained}
    ours = bm.optimizer(model, torch.optim.SGD, lr=0.1)
    theirs = torch.optim.SGD(trained.values(), lr=0.1)
    for _ in range(2):
        step(suite, model, ours)
        _reference_step(native, theirs)
    for name, value in trained.items():
        message = f"{label}: after two steps, {name} is not one process's."
        require_close(bm.read(model, name), value, suite.tolerance, message)
    for name, value in frozen.items():
        require_close(bm.read(model, name).cpu(), value, 0, f"{label}: a step moved {name}.")


@torch.no_grad()
def _require_same_output(
    suite: Conformance, model: nn.Module, native: nn.Module, when: str
) -> None:
    message = f"{when}, its output is not the native model's."
    require_close(model(batch(1)), native(batch(1)), suite.tolerance, message)


@check("adapters")
def a_lora_trains_and_merges(suite: Conformance) -> None:
    for label, model, native in _iter_lora_models(suite):
        factors = _add_reference_lora(model, native)
        _require_same_output(suite, model, native, label)
        _require_same_steps(suite, label, model, native, factors)
        with shared_folder() as folder:
            adapters.save(model, folder)
            bm.average(0.0)
            adapters.load(adapters.remove(model), folder)
        _require_same_output(suite, model, native, f"{label}: saved, removed and loaded")
        state = {name: value.cpu() for name, value in native.state_dict().items()}
        for target in _TARGETS:
            a, b = (factors[f"{target}.lora_{factor}"].detach().cpu() for factor in "AB")
            state[f"{target}.weight"] = state[f"{target}.weight"] + _SCALE * b @ a
        with lossy_writes():
            found = bm.full_state_dict(adapters.merge(model))
        require(list(found) == list(state), f"{label}: merged, its names are {list(found)}.")
        for name, value in state.items():
            error = allowed_error(suite, model, name) or suite.tolerance
            require(is_near(found[name], value, error), f"{label}: merged, {name} is wrong.")


@check("adapters")
def bitfit_trains_old_and_new_biases(suite: Conformance) -> None:
    for label, model, native in iter_models(suite):
        before = bm.full_state_dict(model)
        adapters.add_bitfit(model)
        for layer in (native.down, native.head):
            layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_features))
        biases = {n: p.requires_grad_() for n, p in native.named_parameters() if "bias" in n}
        _require_same_steps(suite, f"{label} with BitFit", model, native, biases)
        _require_same_output(suite, model, native, f"{label} with BitFit")
        after = bm.full_state_dict(adapters.remove(model))
        require(list(after) == list(before), f"{label}: without BitFit, it has {list(after)}.")
        for name, value in before.items():
            require_close(after[name], value, 0, f"{label}: without BitFit, {name} has changed.")
