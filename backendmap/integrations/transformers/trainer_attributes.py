"""Giving all stages of a pipeline what ``compute_loss`` has kept on the last stage's trainer.

TRL's trainers and users' subclasses collect their metrics in attributes, for rank 0 to log.
"""

from __future__ import annotations

import inspect
import json
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import CodeType
from typing import Any

import numpy
import torch
from torch import nn

from backendmap.checkpoint import serialization
from backendmap.distributed import collectives
from backendmap.integrations.transformers.trainer_loss import is_library
from backendmap.parallel.pipeline import shards
from backendmap.parallel.pipeline.pipeline import Pipeline

# A larger tensor is no metric, and stays on the stage that uses it.
_MAX_NUMEL = 1024
# The only key of a dict that stands for a tensor on the rank's device.
_ON_DEVICE = "$on_device"


def encode_attributes(trainer: Any) -> dict[str, str]:
    """Return the trainer's attributes that ``compute_loss`` names, if they are plain values."""
    found = {}
    cls: Any = type(trainer)
    for name in sorted(_find_names(cls) & vars(trainer).keys()):
        with suppress(TypeError, ValueError):
            found[name] = _encode(vars(trainer)[name], is_strict=True)
    return found


def copy_from_last_stage(
    trainer: Any, pipeline: Pipeline, before: dict[str, str], results: Any
) -> Any:
    """Collective: set the attributes that the last stage has changed, and return its results."""
    sent, dims = {}, pipeline.dims
    if pipeline.has_last_stage:
        changed = dict(encode_attributes(trainer).items() - before.items())
        try:
            sent = {"attributes": changed, "results": _encode(results, is_strict=False)}
        except (TypeError, ValueError) as error:
            sent = {"error": str(error).partition(". ")[0]}
    by_stage = collectives.all_gather_bytes(json.dumps(sent).encode(), dims._control_group("pp"))
    found = json.loads(by_stage[pipeline.ranks[-1]])
    if "error" in found:
        raise TypeError(
            "With pp, log() in compute_loss takes only numbers, text, tensors and containers of "
            f"them, and {found['error']}. Convert it, or log it from a callback."
        )
    for name, text in () if pipeline.has_last_stage else found["attributes"].items():
        setattr(trainer, name, _decode(text, vars(trainer).get(name), dims.device))
    return _decode(found["results"], None, dims.device)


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


def _encode(value: Any, is_strict: bool) -> str:
    """Return a value as JSON. Raise a TypeError for an object; if strict, also for a weight."""
    return json.dumps(serialization.encode(_to_plain(value, is_strict), "the value at "))


def _decode(text: str, own: Any, device: torch.device) -> Any:
    return _restore(serialization.decode(json.loads(text), {}), own, device)


def _to_plain(value: Any, is_strict: bool) -> Any:
    """Return a value with built-in containers and numbers, and with its tensors on the host."""
    if isinstance(value, torch.Tensor):
        if is_strict and (isinstance(value, nn.Parameter) or value.numel() > _MAX_NUMEL):
            raise TypeError(type(value).__name__)
        on_host = shards.full_tensor(value.detach()).cpu()
        return on_host if value.is_cpu else {_ON_DEVICE: on_host}
    if isinstance(value, numpy.generic):
        return value.item()
    if isinstance(value, dict):
        return {_to_plain(k, is_strict): _to_plain(item, is_strict) for k, item in value.items()}
    if isinstance(value, list | deque | tuple):
        items = [_to_plain(item, is_strict) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value


def _restore(value: Any, own: Any, device: torch.device) -> Any:
    """Undo `_to_plain`. The containers of this rank's ``own`` value are filled in place."""
    if isinstance(value, dict) and _ON_DEVICE in value:
        return value[_ON_DEVICE].to(device)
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
