"""Lightning's state as checkpoints of backendmap, which hold one model each.

The first model and its optimizers are in the folder itself, with all other values in ``extra``.
Any others are in folders inside it. Those get new names with each save, and count only once the
outer index lists them, so that a kill leaves the earlier checkpoint intact.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from backendmap import checkpoint
from backendmap.checkpoint.io.reader import safe_sibling
from backendmap.core.paths import as_path
from backendmap.distributed import state
from backendmap.distributed.consensus import collective_check
from backendmap.model.state_dict import load_full_state_dict
from backendmap.optim.optimizer import find_model

_PART = re.compile(r"part\d+-[0-9a-f]{16}")
_KEY = "lightning_parts"


class _Part(NamedTuple):
    keys: list[str]
    model: nn.Module
    optimizers: list[Optimizer]


def _param_ids(*optimizers: Optimizer) -> set[int]:
    return {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}


def _split(objects: Mapping[str, Any]) -> list[_Part]:
    modules = {key: each for key, each in objects.items() if isinstance(each, nn.Module)}
    parts = [_Part([key], module, []) for key, module in modules.items()]
    for key, optimizer in objects.items():
        if isinstance(optimizer, Optimizer):
            model = find_model(optimizer, modules.values())
            part = next((part for part in parts if part.model is model), None)
            # A checkpoint holds one state for each parameter.
            if part is None or _param_ids(optimizer) & _param_ids(*part.optimizers):
                parts.append(part := _Part([], model, []))
            part.keys.append(key)
            part.optimizers.append(optimizer)
    return parts or [_Part([], nn.Module(), [])]


def save(
    path: str | os.PathLike[str],
    token: str,
    objects: Mapping[str, Any],
    values: dict[str, Any],
    loaders: Mapping[str, Any] | None = None,
) -> None:
    """Collective: save the models and optimizers in ``objects``. All ranks pass one ``token``."""
    folder, (first, *others) = as_path(path), _split(objects)
    names = dict.fromkeys(first.keys, "")
    for index, part in enumerate(others, 1):
        names |= dict.fromkeys(part.keys, f"part{index}-{token}")
        checkpoint.save(folder / f"part{index}-{token}", part.model, part.optimizers or None)
    extra = values | {_KEY: names}
    checkpoint.save(folder, first.model, first.optimizers or None, extra=extra, loader=loaders)
    for each in folder.iterdir() if state.rank() == 0 else ():
        if _PART.fullmatch(each.name) and each.name not in names.values():
            shutil.rmtree(each, ignore_errors=True)


def read_values(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Collective: return the saved values, and the folder of each model and optimizer."""
    with collective_check(state.world_groups(), "Lightning's load", "Pass the same checkpoint."):
        if as_path(path).is_file():
            raise NotImplementedError(
                f"{path} is a file of another strategy, from which BackendMapStrategy cannot "
                "resume. Load its weights into the model first, with load_from_checkpoint() or "
                "fabric.load_raw()."
            )
        values = checkpoint.read(path).extra
        if not (isinstance(values, dict) and isinstance(values.get(_KEY), dict)):
            raise ValueError(
                f"BackendMapStrategy did not save {path}. Load its weights with "
                "backendmap.checkpoint.load() or fabric.load_raw()."
            )
    return values, values.pop(_KEY)


def load(
    path: str | os.PathLike[str],
    names: Mapping[str, str],
    objects: Mapping[str, Any],
    *,
    strict: bool,
) -> None:
    """Collective: fill the models and optimizers in ``objects``. ``names`` has their folders."""
    index = as_path(path) / "index.json"
    for part in _split(objects) if objects else ():
        # An optimizer's folder has the weights that it trains too.
        name = names[part.keys[-1]]
        folder = safe_sibling(index, name) if name else index.parent
        checkpoint.load(folder, part.model, part.optimizers or None, strict=strict)


def load_weights(path: str | os.PathLike[str], model: nn.Module, *, strict: bool) -> None:
    """Collective: fill a model from a checkpoint's folder, or from a file with a state dict."""
    if not Path(path).is_file():
        checkpoint.load(path, model, strict=strict)
        return
    weights = torch.load(path, map_location="cpu", weights_only=True)
    load_full_state_dict(model, weights, strict=strict)
