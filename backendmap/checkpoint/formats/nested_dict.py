"""Nested state dicts, as passed to ``torch.save`` and torch.distributed.checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.serialization import MAX_DEPTH
from backendmap.checkpoint.state import COUNTERS, Checkpoint, OptimizerState
from backendmap.core.errors import CheckpointError
from backendmap.core.paths import AnyPath
from backendmap.model.state_dict import EXTRA_STATE

_MODEL_KEYS = ("model", "module", "model_state_dict", "state_dict")


def unflatten(leaves: dict[tuple[Any, ...], Any]) -> dict[str, Any]:
    """Undo torch's flattening of a state dict. An integer in a path is a list index."""
    root: dict[Any, Any] = {}
    for path, value in leaves.items():
        if len(path) > MAX_DEPTH:
            raise ValueError("its values are nested too deeply")
        table = root
        for step in path[:-1]:
            table = table.setdefault(step, _Level())
        table[path[-1]] = value
    return {key: _restore_lists(value) for key, value in root.items()}


class _Level(dict[Any, Any]):
    """A dict that ``unflatten`` creates, as opposed to one that was stored as a single value."""


def _restore_lists(value: Any) -> Any:
    if not isinstance(value, _Level):
        return value
    if set(value) == set(range(len(value))):
        return [_restore_lists(value[index]) for index in range(len(value))]
    return {key: _restore_lists(item) for key, item in value.items()}


def _walk_dicts(table: dict[Any, Any]) -> Iterator[tuple[tuple[str, ...], dict[Any, Any], Any]]:
    """Yield the path, parent and key of each nested dict, the outermost first."""
    pending: list[tuple[tuple[str, ...], dict[Any, Any]]] = [((), table)]
    for path, parent in pending:
        for key, value in parent.items():
            # An optimizer's state has tensors by name too.
            is_state = key == "state" and "param_groups" in parent
            if isinstance(value, dict) and not (is_state or is_extra_state(str(key))):
                yield (*path, str(key)), parent, key
                pending.append(((*path, str(key)), value))


def _drop_empty_dicts(value: Any) -> Any:
    if not isinstance(value, dict) or not value:
        return value
    kept = {key: _drop_empty_dicts(item) for key, item in value.items()}
    return {key: item for key, item in kept.items() if not (isinstance(item, dict) and not item)}


def from_state_dict(
    path: AnyPath, source_format: str, state: dict[str, Any], key: str | None
) -> Checkpoint[LazyTensor]:
    """Extract the weights and one optimizer from a nested state dict. The rest is ``extra``."""
    checkpoint: Checkpoint[LazyTensor] = Checkpoint(path, source_format, {})
    for name, value in pop_model_state(checkpoint, state, key).items():
        (checkpoint.modules if is_extra_state(name) else checkpoint.weights)[name] = value
    for _, parent, child_key in _walk_dicts(state):
        if (optimizer_state := _parse_optimizer(parent[child_key], checkpoint.weights)) is not None:
            checkpoint.optimizer = optimizer_state
            del parent[child_key]
            break
    rest = _restore_int_keys(_drop_empty_dicts(state))
    checkpoint.extra = rest["extra"] if rest.keys() == {"extra"} else rest or None
    return checkpoint


def pop_model_state(
    checkpoint: Checkpoint[LazyTensor], state: Any, key: str | None
) -> dict[str, Any]:
    """Remove the model's state dict from a nested one, and return it. Raise if it is ambiguous."""
    state = state if isinstance(state, dict) else {}
    top = [name for name, value in state.items() if _is_weight(name, value)]
    state_dicts = {path: (h, k) for path, h, k in _walk_dicts(state) if _has_weights(h[k])}
    candidates = [()] * bool(top) + list(state_dicts)
    if key is not None:
        paths = [path for path in candidates if ".".join(path) == key.strip().strip(".")]
    elif named := [path for path in state_dicts if path[-1] in _MODEL_KEYS]:
        paths = [path for path in named if len(path) == len(named[0])]
    else:
        # A step or a loss beside the weights is one number.
        paths = (
            candidates
            if any(getattr(state[name], "shape", 0) for name in top)
            else list(state_dicts)
        )
    if len(paths := paths or candidates * (key is None)) != 1:
        listed = ", ".join(f"{'.'.join(path) or '.'!r:.60}" for path in candidates[:10])
        raise CheckpointError(
            f"{checkpoint.path} has tensors by name under {listed}. Choose the model's with "
            "`backendmap convert --key`."
            if candidates
            else f"{checkpoint.path} holds no state dict: names with a tensor each. "
            "Save the model's."
        )
    if not paths[0]:
        return {name: state.pop(name) for name in top}
    checkpoint.remarks.append(f"The weights are those under {'.'.join(paths[0])!r:.60}.")
    parent, child_key = state_dicts[paths[0]]
    return parent.pop(child_key)


def _parse_key(text: Any) -> Any:
    return (
        int(text) if isinstance(text, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text
    )


def _restore_int_keys(value: Any) -> Any:
    """Turn keys of digits back into integers, such as a scheduler's milestones.

    torch stores every key as a string.
    """
    if isinstance(value, list):
        return list(map(_restore_int_keys, value))
    if type(value) is not dict:
        return value
    return {_parse_key(key): _restore_int_keys(item) for key, item in value.items()}


def round_trips(value: Any) -> bool:
    """Whether a nested value has the same dicts and keys when read back from torch's files."""
    if isinstance(value, dict):
        return bool(value) and all(
            _parse_key(str(k)) == k and round_trips(v) for k, v in value.items()
        )
    return not isinstance(value, list) or all(map(round_trips, value))


def is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == EXTRA_STATE


def _is_weight(name: Any, value: Any) -> bool:
    return isinstance(name, str) and (isinstance(value, LazyTensor) or is_extra_state(name))


def _has_weights(table: dict[Any, Any]) -> bool:
    return bool(table) and all(_is_weight(name, item) for name, item in table.items())


def _parse_optimizer(
    table: dict[Any, Any], weights: dict[str, LazyTensor]
) -> OptimizerState[LazyTensor] | None:
    """Return the optimizer state in ``table``, or None unless it is keyed by parameter name.

    Only such a state, as ``get_state_dict`` returns it, can be resharded.
    """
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
    if not all(
        name in weights and isinstance(param_state, dict) for name, param_state in state.items()
    ):
        return None
    optimizer_state: OptimizerState[LazyTensor] = OptimizerState(None, groups)
    for name, param_state in state.items():
        for key, value in param_state.items():
            same_shape = isinstance(value, LazyTensor) and value.shape == weights[name].shape
            is_elementwise = same_shape and not (key in COUNTERS and not value.shape)
            destination = optimizer_state.elements if is_elementwise else optimizer_state.others
            destination.setdefault(name, {})[key] = value
    return optimizer_state


def to_state_dict(checkpoint: Checkpoint[LazyTensor]) -> dict[str, Any]:
    """Return the model's state dict: flat if there is nothing else, or else under "model"."""
    model = checkpoint.weights_with_aliases() | checkpoint.modules
    rest = {} if checkpoint.extra is None else {"extra": checkpoint.extra}
    if optimizer_state := checkpoint.optimizer:
        names = dict.fromkeys([*optimizer_state.elements, *optimizer_state.others])
        state = {
            n: optimizer_state.others.get(n, {}) | optimizer_state.elements.get(n, {})
            for n in names
        }
        rest["optimizer"] = {"state": state, "param_groups": optimizer_state.groups}
    return {"model": model, **rest} if rest else model
