"""``save_state`` and ``load_state``, with a checkpoint for each model and optimizer.

Accelerate still names and rotates the folders, runs the user's hooks, and saves the schedulers and
the registered objects. It is only kept from the models, the optimizers and the data loaders.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from backendmap import checkpoint
from backendmap.checkpoint.rank_state import load_rng_state
from backendmap.integrations.accelerate.data_loader import get_epochs
from backendmap.optim.optimizer import find_model

if TYPE_CHECKING:
    from backendmap.integrations.accelerate.accelerator import Accelerator


@contextmanager
def _hide_prepared(accelerator: Accelerator) -> Iterator[list[tuple[str, nn.Module, Any]]]:
    """Hide the optimizers and the loaders. Yield each checkpoint's name, model and optimizer."""
    optimizers, loaders = accelerator._optimizers, accelerator._dataloaders
    pairs = [(find_model(each, accelerator._models), each.optimizer) for each in optimizers]
    trained = {module for model, _ in pairs for module in model.modules()}
    pairs += [(model, None) for model in accelerator._models if model not in trained]
    accelerator._optimizers, accelerator._dataloaders = [], []
    try:
        yield [(f"backendmap_{index}", *pair) for index, pair in enumerate(pairs)]
    finally:
        accelerator._optimizers, accelerator._dataloaders = optimizers, loaders


def _loader_state(loader: Any) -> dict[str, Any] | None:
    if (epochs := get_epochs(loader)) is None:
        return None
    epochs.epoch = loader.count_epochs()
    state = {"epochs": epochs.state_dict(), "batch_size": epochs.global_batch_size}
    if loader.use_stateful_dataloader:
        state["position"] = loader.state_dict()
    return state


@contextmanager
def intercept_save(accelerator: Accelerator) -> Iterator[None]:
    """Collective: have Accelerate's ``save_state``, in the body, write the checkpoints."""
    extra = {
        "step": accelerator.step,
        "loaders": list(map(_loader_state, accelerator._dataloaders)),
    }

    def save(_: list[nn.Module], weights: list[Any], folder: str) -> None:
        weights.clear()
        for name, model, optimizer in pairs:
            checkpoint.save(Path(folder, name), model, optimizer, extra=extra)

    with _hide_prepared(accelerator) as pairs, accelerator.register_save_state_pre_hook(save):
        accelerator._is_saving_state = True
        try:
            yield
        finally:
            accelerator._is_saving_state = False
    accelerator.wait_for_everyone()


@contextmanager
def intercept_load(accelerator: Accelerator) -> Iterator[None]:
    """Collective: have Accelerate's ``load_state``, in the body, read the checkpoints."""
    loaders = accelerator._dataloaders
    loaded: list[tuple[Path, nn.Module, Any]] = []

    def load(models: list[nn.Module], folder: str) -> None:
        if missing := [name for name, *_ in pairs if not Path(folder, name).is_dir()]:
            raise FileNotFoundError(
                f"{folder} has no {missing[0]}. Name a folder from this class's save_state(), "
                "with the same models and optimizers prepared."
            )
        for name, model, optimizer in pairs:
            path = Path(folder, name)
            loaded.append((path, model, checkpoint.load(path, model, optimizer)))
        models.clear()

    with _hide_prepared(accelerator) as pairs, accelerator.register_load_state_pre_hook(load):
        yield
    for path, model, extra in loaded[:1]:
        accelerator.step = extra["step"]
        for loader, state in zip(loaders, extra["loaders"], strict=False):
            _load_loader_state(loader, state)
        load_rng_state(path, model)


def _load_loader_state(loader: Any, state: dict[str, Any] | None) -> None:
    if (epochs := get_epochs(loader)) is None or state is None:
        return
    epochs.load_state_dict(state["epochs"])
    loader.set_epoch(epochs.epoch)
    if loader.use_stateful_dataloader and "position" in state:
        if state["batch_size"] != epochs.global_batch_size:
            raise ValueError(
                f"A data loader was saved with a global batch of {state['batch_size']}, and now "
                f"has {epochs.global_batch_size}, so it cannot go on where it was. Keep its "
                "batch size times dp the same."
            )
        loader.load_state_dict(state["position"])
