"""The nested state dict that people give to torch's ways of saving, and its parts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.serialization import MAX_DEPTH
from backendmap.checkpoint.state import COUNTERS, Checkpoint, OptimizerState
from backendmap.core.errors import CheckpointError
from backendmap.model.state_dict import EXTRA_STATE

_MODEL_KEYS = ("model", "module", "model_state_dict", "state_dict")


def unflatten(leaves: dict[tuple[Any, ...], Any]) -> dict[str, Any]:
    """Undo torch's flattening. A whole number in a path is a position in a list."""
    root: dict[Any, Any] = {}
    for path, value in leaves.items():
        if len(path) > MAX_DEPTH:
            raise ValueError("its values are nested too deeply")
        table = root
        for step in path[:-1]:
            table = table.setdefault(step, _Inner())
        table[path[-1]] = value
    return {key: _with_lists(value) for key, value in root.items()}


class _Inner(dict[Any, Any]):
    """A level of the nest, as against a dict that was stored whole."""


def _with_lists(value: Any) -> Any:
    if not isinstance(value, _Inner):
        return value
    if set(value) == set(range(len(value))):
        return [_with_lists(value[at]) for at in range(len(value))]
    return {key: _with_lists(item) for key, item in value.items()}


def _tables(table: dict[Any, Any]) -> Iterator[tuple[tuple[str, ...], dict[Any, Any], Any]]:
    """Yield each dict in a nest as its path, holder and key, the outermost first."""
    pending: list[tuple[tuple[str, ...], dict[Any, Any]]] = [((), table)]
    for path, holder in pending:
        for key, value in holder.items():
            # An optimizer's state has tensors by name too.
            is_state = key == "state" and "param_groups" in holder
            if isinstance(value, dict) and not (is_state or is_extra_state(str(key))):
                yield (*path, str(key)), holder, key
                pending.append(((*path, str(key)), value))


def _pruned(value: Any) -> Any:
    if not isinstance(value, dict) or not value:
        return value
    kept = {key: _pruned(item) for key, item in value.items()}
    return {key: item for key, item in kept.items() if not (isinstance(item, dict) and not item)}


def from_state_dict(
    path: Path, form: str, state: dict[str, Any], key: str | None
) -> Checkpoint[LazyTensor]:
    """Take the weights and one optimizer out of a nest. All the rest is the extra state."""
    contents: Checkpoint[LazyTensor] = Checkpoint(path, form, {})
    for name, value in pop_model_state(contents, state, key).items():
        (contents.modules if is_extra_state(name) else contents.weights)[name] = value
    for _, holder, own in _tables(state):
        if (found := _optimizer(holder[own], contents.weights)) is not None:
            contents.optimizer = found
            del holder[own]
            break
    rest = _numbered(_pruned(state))
    contents.extra = rest["extra"] if rest.keys() == {"extra"} else rest or None
    return contents


def pop_model_state(
    contents: Checkpoint[LazyTensor], state: Any, key: str | None
) -> dict[str, Any]:
    """Remove the model's state dict from a nest, and return it. Raise if several could be it."""
    state = state if isinstance(state, dict) else {}
    top = [name for name, value in state.items() if _is_weight(name, value)]
    found = {path: (h, k) for path, h, k in _tables(state) if _has_weights(h[k])}
    every = [()] * bool(top) + list(found)
    if key is not None:
        paths = [path for path in every if ".".join(path) == key.strip().strip(".")]
    elif named := [path for path in found if path[-1] in _MODEL_KEYS]:
        paths = [path for path in named if len(path) == len(named[0])]
    else:
        # A step or a loss beside the weights is one number.
        paths = every if any(getattr(state[name], "shape", 0) for name in top) else list(found)
    if len(paths := paths or every * (key is None)) != 1:
        listed = ", ".join(f"{'.'.join(path) or '.'!r:.60}" for path in every[:10])
        raise CheckpointError(
            f"{contents.path} has tensors by name under {listed}. Choose the model's with "
            "`backendmap convert --key`."
            if every
            else f"{contents.path} holds no state dict: names with a tensor each. Save the model's."
        )
    if not paths[0]:
        return {name: state.pop(name) for name in top}
    contents.remarks.append(f"The weights are those under {'.'.join(paths[0])!r:.60}.")
    holder, own = found[paths[0]]
    return holder.pop(own)


def _key_of(text: Any) -> Any:
    return (
        int(text) if isinstance(text, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text
    )


def _numbered(value: Any) -> Any:
    """torch stores each key as text. Digits were a number, such as a scheduler's milestone."""
    if isinstance(value, list):
        return list(map(_numbered, value))
    if type(value) is not dict:
        return value
    return {_key_of(key): _numbered(item) for key, item in value.items()}


def round_trips(value: Any) -> bool:
    """Whether a plain value has the same dicts and keys when it is read back from torch's files."""
    if isinstance(value, dict):
        return bool(value) and all(
            _key_of(str(k)) == k and round_trips(v) for k, v in value.items()
        )
    return not isinstance(value, list) or all(map(round_trips, value))


def is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == EXTRA_STATE


def _is_weight(name: Any, value: Any) -> bool:
    return isinstance(name, str) and (isinstance(value, LazyTensor) or is_extra_state(name))


def _has_weights(table: dict[Any, Any]) -> bool:
    return bool(table) and all(_is_weight(name, item) for name, item in table.items())


def _optimizer(
    table: dict[Any, Any], weights: dict[str, LazyTensor]
) -> OptimizerState[LazyTensor] | None:
    """Only a state by the weights' names, as ``get_state_dict`` gives it, can be resharded."""
    groups, state = table.get("param_groups"), table.get("state", {})
    if (
        not isinstance(groups, list)
        or not isinstance(state, dict)
        or table.keys() - {"param_groups", "state"}
    ):
        return None
    for group in groups:
        names = group.get("params") if isinstance(group, dict) else None
        if not isinstance(names, list) or not all(
            isinstance(n, str) and n in weights for n in names
        ):
            return None
    if not all(name in weights and isinstance(own, dict) for name, own in state.items()):
        return None
    found: OptimizerState[LazyTensor] = OptimizerState(None, groups)
    for name, own in state.items():
        for key, value in own.items():
            alike = isinstance(value, LazyTensor) and value.shape == weights[name].shape
            is_elementwise = alike and not (key in COUNTERS and not value.shape)
            home = found.elements if is_elementwise else found.others
            home.setdefault(name, {})[key] = value
    return found


def to_state_dict(contents: Checkpoint[LazyTensor]) -> dict[str, Any]:
    """Return the weights alone as they are, and with anything else under "model"."""
    model = contents.named() | contents.modules
    rest = {} if contents.extra is None else {"extra": contents.extra}
    if trained := contents.optimizer:
        names = dict.fromkeys([*trained.elements, *trained.others])
        state = {n: trained.others.get(n, {}) | trained.elements.get(n, {}) for n in names}
        rest["optimizer"] = {"state": state, "param_groups": trained.groups}
    return {"model": model, **rest} if rest else model
