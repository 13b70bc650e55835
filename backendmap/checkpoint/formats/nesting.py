"""The nested state dict that people give to torch's distributed checkpoint, and its parts."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from backendmap.checkpoint.contents import COUNTERS, Contents, OptimizerState
from backendmap.checkpoint.values import MAX_DEPTH
from backendmap.files.stored import Stored

_MODEL_KEYS = ("model", "module", "model_state_dict", "state_dict")


def nested(leaves: dict[tuple[Any, ...], Any]) -> dict[str, Any]:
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


def _tables(table: dict[Any, Any]) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yield each dict in a nest as its holder and key, the outermost first."""
    pending = [table]
    for holder in pending:
        for key, value in holder.items():
            if isinstance(value, dict):
                yield holder, key
                pending.append(value)


def _pruned(value: Any) -> Any:
    if not isinstance(value, dict) or not value:
        return value
    kept = {key: _pruned(item) for key, item in value.items()}
    return {key: item for key, item in kept.items() if not (isinstance(item, dict) and not item)}


def contents_of(path: Path, form: str, state: dict[str, Any]) -> Contents[Stored]:
    """Take the weights and one optimizer out of a nest. All the rest is the extra state."""
    named = (h.pop(k) for h, k in _tables(state) if k in _MODEL_KEYS and _has_weights(h[k]))
    model = next(named, None)
    if model is None:
        model = {key: state.pop(key) for key in list(state) if _is_weight(key, state[key])}
    weights = {name: value for name, value in model.items() if isinstance(value, Stored)}
    contents = Contents(path, form, weights)
    contents.modules = {name: value for name, value in model.items() if name not in weights}
    for holder, key in _tables(state):
        if (found := _optimizer(holder[key], weights)) is not None:
            contents.optimizer = found
            del holder[key]
            break
    rest = _pruned(state)
    contents.extra = rest["extra"] if rest.keys() == {"extra"} else rest or None
    return contents


def _is_weight(name: str, value: Any) -> bool:
    return isinstance(value, Stored) or name.endswith("_extra_state")


def _has_weights(table: dict[Any, Any]) -> bool:
    return all(isinstance(name, str) and _is_weight(name, item) for name, item in table.items())


def _optimizer(table: dict[Any, Any], weights: dict[str, Stored]) -> OptimizerState[Stored] | None:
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
    found: OptimizerState[Stored] = OptimizerState(None, groups)
    for name, own in state.items():
        for key, value in own.items():
            alike = isinstance(value, Stored) and value.shape == weights[name].shape
            is_elementwise = alike and not (key in COUNTERS and not value.shape)
            home = found.elements if is_elementwise else found.others
            home.setdefault(name, {})[key] = value
    return found


def state_of(contents: Contents[Stored]) -> dict[str, Any]:
    """Return the weights alone as they are, and with anything else under "model"."""
    model = contents.named() | contents.modules
    rest = {} if contents.extra is None else {"extra": contents.extra}
    if trained := contents.optimizer:
        names = dict.fromkeys([*trained.elements, *trained.others])
        state = {n: trained.others.get(n, {}) | trained.elements.get(n, {}) for n in names}
        rest["optimizer"] = {"state": state, "param_groups": trained.groups}
    return {"model": model, **rest} if rest else model
