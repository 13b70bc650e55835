"""What a call of a layer has done, as JSON, so that later stages can replay it without the layer.

That is its output, what it has put in the lists, dicts and attributes that it can reach, and the
random numbers that it has drawn. A tensor is described by its shape, and named by its path.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import version
from backendmap._compat.dispatch import no_torch_function
from backendmap.checkpoint.serialization import dtype_name
from backendmap.core.imports import ABSENT
from backendmap.distributed import rng
from backendmap.distributed.process_group import to_bytes
from backendmap.model import containers
from backendmap.model.integration import get_integrations
from backendmap.parallel.pipeline import shards

# The paths of a record's tensors begin with one of these.
OUTPUT, INPUT, ATTRIBUTE, COLLECTED = "output", "input", "attribute", "collected"

Json = Any
# Takes a tensor's path, and its shape, dtype and device.
MakeTensor = Callable[[str, list[int], torch.dtype, torch.device], torch.Tensor]
# The attributes that a layer sets or extends: by the relative name of a submodule, their names.
Attributes = Mapping[str, set[str]]

_SCALARS = (bool, int, float, str, type(None))
_MAX_DEPTH = 8
# Those that `sys.modules` may not lead to, such as a class inside a function.
_classes: dict[str, type] = {}


def _get_items(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, MutableMapping):
        return dict(value)
    # A config may be a dataclass, and is no data of a call.
    return None if hasattr(type(value), "to_json_string") else containers.get_items(value)


def walk(value: Any, path: str, depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Yield a value, and all that is nested in it, each with its path."""
    yield path, value
    if depth and not isinstance(value, (torch.Tensor, *_SCALARS)):
        for key, item in (_get_items(value) or {}).items():
            yield from walk(item, f"{path}.{key}", depth - 1)


def name_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all that is nested in a call's arguments, by path."""
    given = (*enumerate(args), *kwargs.items())
    return {path: item for key, value in given for path, item in walk(value, f"{INPUT}.{key}")}


def get_version(value: Any) -> int:
    """Return how often a tensor has been changed in place; 0 for any other value."""
    with no_torch_function():
        return version(value) if isinstance(value, torch.Tensor) and not value.is_inference() else 0


class Encoder:
    """Describes values as JSON. One of the ``inputs`` that has not changed is only named.

    Attributes:
        tensors: the tensors that have been described, by path.
    """

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        named = reversed(list(inputs.items()))
        self._inputs = {id(value): (path, value, get_version(value)) for path, value in named}

    def encode(self, value: Any, path: str) -> Json:
        if isinstance(value, _SCALARS):
            return value
        given, _, at_start = self._inputs.get(id(value), ("", None, -1))
        if at_start == get_version(value) and not isinstance(value, tuple):
            return {"input": given}
        if isinstance(value, torch.Tensor):
            self.tensors[path] = value
            with no_torch_function():
                return {"tensor": [shards.full_shape(value), dtype_name(value.dtype), value.is_cpu]}
        items = _get_items(value)
        if items is None or not all(isinstance(key, _SCALARS) for key in items):
            return {"opaque": type(value).__name__}
        _classes[name := f"{type(value).__module__}:{type(value).__qualname__}"] = type(value)
        encoded = [[key, self.encode(item, f"{path}.{key}")] for key, item in items.items()]
        return {"class": name, "items": encoded}


class Opaque:
    """Stands for an object that cannot be sent to another stage."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A {vars(self).get('_name')} from a layer of another pipeline stage has no {name} "
            "here. Have layers return tensors, in tuples, lists, dicts or dataclasses."
        )


def decode(
    data: Json, path: str, inputs: Mapping[str, Any], make: MakeTensor, device: torch.device
) -> Any:
    """Return the value that an `Encoder` has described."""
    if not isinstance(data, dict):
        return data
    if "input" in data:
        return inputs[data["input"]]
    if "tensor" in data:
        shape, dtype, is_cpu = data["tensor"]
        return make(path, shape, getattr(torch, dtype), torch.device("cpu") if is_cpu else device)
    if "opaque" in data or (cls := _find_class(data["class"])) is None:
        return Opaque(data.get("opaque") or data["class"])
    items = {
        key: decode(item, f"{path}.{key}", inputs, make, device) for key, item in data["items"]
    }
    if issubclass(cls, tuple | list):
        return cls._make(items.values()) if hasattr(cls, "_make") else cls(list(items.values()))
    if issubclass(cls, MutableMapping):
        result = cls(**(items if is_dataclass(cls) else {}))
        for key in items.keys() - result.keys():
            result[key] = items[key]
        return result
    result = cls.__new__(cls)
    for key, item in items.items():
        object.__setattr__(result, key, item)
    return result


def _find_class(name: str) -> Any:
    module, _, qualname = name.partition(":")
    found = _classes.get(name) or getattr(sys.modules.get(module), qualname, None)
    kinds = (tuple, list, MutableMapping, SimpleNamespace)
    is_data = isinstance(found, type) and (issubclass(found, kinds) or is_dataclass(found))
    return found if is_data else None


def _find_mutables(
    layer: nn.Module, inputs: Mapping[str, Any], attributes: Attributes
) -> dict[str, tuple[Any, set[str] | None]]:
    """Return the lists and mappings that a call may change, each with the keys to look at."""
    given = dict(inputs)
    for integration in get_integrations():
        given |= {f"{COLLECTED}.{k}": v for k, v in integration.collected_outputs().items()}
    found: dict[str, tuple[Any, set[str] | None]] = {}
    for relative, names in attributes.items():
        state = vars(layer.get_submodule(relative))
        found[path := f"{ATTRIBUTE}.{relative}"] = state, names
        given |= {f"{path}.{name}": state.get(name) for name in sorted(names)}
    seen = set()
    for path, value in given.items():
        if isinstance(value, SimpleNamespace) or (is_dataclass(value) and _get_items(value)):
            value = getattr(value, "__dict__", None)
        if isinstance(value, list | MutableMapping) and id(value) not in seen:
            seen.add(id(value))
            found[path] = value, None
    return found


def _copy_items(mutable: Any, keys: set[str] | None) -> Any:
    if isinstance(mutable, list):
        return list(mutable)
    return dict(mutable) if keys is None else {key: mutable[key] for key in keys & mutable.keys()}


class Recorder:
    """Watches one call of a layer, from just before it."""

    def __init__(
        self,
        layer: nn.Module,
        inputs: Mapping[str, Any],
        attributes: Attributes,
        device: torch.device,
    ) -> None:
        self._encoder, self._device = Encoder(inputs), device
        self._mutables = [
            (path, mutable, keys, _copy_items(mutable, keys))
            for path, (mutable, keys) in _find_mutables(layer, inputs, attributes).items()
        ]
        with no_torch_function():
            self._rng = rng.get_rng_states(device)

    def finish(self, output: Any) -> tuple[Json, dict[str, torch.Tensor]]:
        """Return the record of the call, and its tensors by path."""
        encode, changes = self._encoder.encode, []
        record = {"output": encode(output, OUTPUT)}
        for path, mutable, keys, before in self._mutables:
            after = _copy_items(mutable, keys)
            if isinstance(after, list):
                pairs = enumerate(zip(before, after, strict=False))
                kept = next((i for i, (a, b) in pairs if a is not b), min(len(before), len(after)))
                removed, added = list(range(len(before) - kept)), dict(enumerate(after[kept:]))
            else:
                removed = [key for key in before if key not in after]
                added = {k: v for k, v in after.items() if before.get(k, ABSENT) is not v}
            if (removed or added) and all(isinstance(key, _SCALARS) for key in (*removed, *added)):
                items = [[key, encode(value, f"{path}.{key}")] for key, value in added.items()]
                changes.append([path, removed, items])
        drawn = _find_drawn(self._rng, self._device)
        return record | {"changes": changes, "rng": drawn}, self._encoder.tensors


def replay(
    record: Json,
    layer: nn.Module,
    inputs: Mapping[str, Any],
    attributes: Attributes,
    make: MakeTensor,
    device: torch.device,
    undo: ExitStack,
) -> Any:
    """Do what the recorded call has done, and return its output.

    Args:
        undo: gets what restores the layer's attributes, since another stage here may run it.
    """
    output = decode(record["output"], OUTPUT, inputs, make, device)
    mutables = _find_mutables(layer, inputs, attributes) if record["changes"] else {}
    for path, removed, items in record["changes"]:
        mutable, _ = mutables[path]
        added = {key: decode(item, f"{path}.{key}", inputs, make, device) for key, item in items}
        if isinstance(mutable, list):
            if path.startswith(ATTRIBUTE):
                undo.callback(_remove_added, mutable, list(added.values()))
            mutable[len(mutable) - len(removed) :] = added.values()
            continue
        if path.startswith(ATTRIBUTE):
            before = {key: mutable.get(key, ABSENT) for key in (*removed, *added)}
            undo.callback(_update, mutable, before)
        _update(mutable, dict.fromkeys(removed, ABSENT) | added)
    if record["rng"]:
        _set_rng_states(record["rng"], device)
    return output


def _remove_added(mutable: list[Any], added: list[Any]) -> None:
    mutable[:] = [item for item in mutable if not any(item is each for each in added)]


def _update(mutable: Any, values: dict[Any, Any]) -> None:
    for key, value in values.items():
        if value is ABSENT:
            mutable.pop(key, None)
        else:
            mutable[key] = value


def _find_drawn(before: dict[str, Any], device: torch.device) -> dict[str, Json]:
    """Return the states of the generators that have drawn numbers since."""
    drawn: dict[str, Json] = {}
    with no_torch_function():
        for name, state in rng.get_rng_states(device).items():
            if not torch.is_tensor(state):
                drawn |= {} if state == before.get(name) else {name: state}
            elif not torch.equal(state, before[name]):
                drawn[name] = to_bytes(state).hex()
    return drawn


def _set_rng_states(drawn: dict[str, Json], device: torch.device) -> None:
    states = rng.get_rng_states(device)
    for name, state in drawn.items():
        if isinstance(state, str):
            states[name] = torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
        else:
            states[name] = tuple(tuple(x) if isinstance(x, list) else x for x in state)
    rng.set_rng_states(states, device)
