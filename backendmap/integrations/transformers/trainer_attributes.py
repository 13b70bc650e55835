"""Giving all stages of a pipeline what ``compute_loss`` has kept on the last stage's trainer.

TRL's trainers and users' subclasses collect their metrics in attributes, for rank 0 to log.
"""

from __future__ import annotations

import inspect
import pickle
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from numbers import Number
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

from backendmap.distributed import collectives
from backendmap.integrations.transformers.trainer_loss import is_library
from backendmap.parallel.pipeline import shards
from backendmap.parallel.pipeline.pipeline import Pipeline

# A larger tensor is no metric, and stays on the stage that uses it.
_MAX_NUMEL = 1024


class _Tensor(NamedTuple):
    values: Any
    dtype: torch.dtype
    is_on_host: bool


def encode_attributes(trainer: Any) -> dict[str, bytes]:
    """Return the trainer's attributes that ``compute_loss`` names, if they are plain values."""
    found = {}
    cls: Any = type(trainer)
    for name in sorted(_find_names(cls) & vars(trainer).keys()):
        with suppress(TypeError):
            found[name] = pickle.dumps(_to_plain(vars(trainer)[name]))
    return found


def copy_from_last_stage(
    trainer: Any, pipeline: Pipeline, before: dict[str, bytes], results: Any
) -> Any:
    """Collective: set the attributes that the last stage has changed, and return its results."""
    data, dims = b"", pipeline.dims
    if pipeline.has_last_stage:
        changed = dict(encode_attributes(trainer).items() - before.items())
        data = pickle.dumps((changed, _to_plain(results, is_strict=False)))
    data = collectives.all_gather_bytes(data, dims._control_group("pp"))[pipeline.ranks[-1]]
    changed, results = pickle.loads(data)
    for name, value in () if pipeline.has_last_stage else changed.items():
        setattr(trainer, name, _restore(pickle.loads(value), vars(trainer).get(name), dims.device))
    return _restore(results, None, dims.device)


@cache
def _find_names(cls: type) -> set[str]:
    """Return the names in each ``compute_loss`` of a class, and in the user's methods it calls."""
    names, pending = set(), {"compute_loss"}
    while pending:
        names.add(name := pending.pop())
        for base in cls.__mro__:
            function = inspect.unwrap(vars(base).get(name))  # type: ignore[arg-type]
            if inspect.isfunction(function) and (name == "compute_loss" or not is_library(base)):
                pending |= set(_iter_names(function.__code__)) - names
    return names


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)
        elif isinstance(constant, str):  # As for getattr().
            yield constant


def _to_plain(value: Any, *, is_strict: bool = True) -> Any:
    """Return a value without devices and graphs. If strict, raise a TypeError for any object."""
    if isinstance(value, torch.Tensor):
        if is_strict and (isinstance(value, nn.Parameter) or value.numel() > _MAX_NUMEL):
            raise TypeError(type(value).__name__)
        return _Tensor(shards.full_tensor(value.detach()).tolist(), value.dtype, value.is_cpu)
    if isinstance(value, dict):
        return {key: _to_plain(item, is_strict=is_strict) for key, item in value.items()}
    if isinstance(value, list | deque | tuple):
        items = [_to_plain(item, is_strict=is_strict) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if is_strict and not (value is None or isinstance(value, Number | str)):
        raise TypeError(type(value).__name__)
    return value


def _restore(value: Any, own: Any, device: torch.device) -> Any:
    """Undo `_to_plain`. The containers of this rank's ``own`` value are filled in place."""
    if isinstance(value, _Tensor):
        place = "cpu" if value.is_on_host else device
        return torch.tensor(value.values, dtype=value.dtype, device=place)
    if isinstance(value, dict):
        own = own if isinstance(own, dict) else {}
        get = own.__getitem__ if isinstance(own, defaultdict) else own.get
        items = {key: _restore(item, get(key), device) for key, item in value.items()}
        own.clear()
        own.update(items)
        return own
    if isinstance(value, tuple):
        return tuple(_restore(item, None, device) for item in value)
    if isinstance(value, list):
        own = own if isinstance(own, list | deque) else []
        own.clear()
        own.extend(_restore(item, None, device) for item in value)
        return own
    return value
