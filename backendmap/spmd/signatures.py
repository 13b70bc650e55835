"""The DTensor types in a function's annotations, and the values that each stands for."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin
from weakref import WeakKeyDictionary

import torch

from backendmap._compat import pytree
from backendmap.layout.dtensor import DTensorType


@dataclass(frozen=True)
class Each:
    """Every item of a list or tuple, or every value of a dict."""

    item: Pattern


@dataclass(frozen=True)
class Maybe:
    value: Pattern


Pattern = DTensorType | Each | Maybe | tuple["Pattern", ...] | dict[Any, "Pattern"] | None
"""None stands for a value that has no DTensor type."""

Visit = Callable[[str, DTensorType | None, Any], Any]
RESULT = "return"

_locals: WeakKeyDictionary[Callable[..., Any], dict[str, Any]] = WeakKeyDictionary()


def pattern_of(annotation: Any) -> Pattern:
    if isinstance(annotation, DTensorType):
        return annotation
    if isinstance(annotation, dict):
        return {key: pattern_of(item) for key, item in annotation.items()}
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, list | tuple):
        origin, arguments = tuple, tuple(annotation)
    parts = [pattern_of(argument) for argument in arguments]
    found = [part for part in parts if part is not None]
    if not found or origin is Callable:
        return None
    if origin is Annotated:
        return found[-1]
    if origin in (Union, UnionType) and len(parts) == 2 and type(None) in arguments:
        return Maybe(found[0])
    if origin is tuple and arguments[-1] is not ...:
        return tuple(parts)
    if origin in (tuple, list, Sequence, dict, Mapping):
        return Each(found[-1])
    raise TypeError(
        f"Cannot check the annotation {annotation}. A DTensor type may stand alone, in Annotated, "
        "in a tuple, list or dict, or beside None."
    )


def types_in(pattern: Pattern) -> Iterator[DTensorType]:
    if isinstance(pattern, DTensorType):
        yield pattern
    elif isinstance(pattern, tuple):
        for part in pattern:
            yield from types_in(part)
    elif pattern is not None:
        yield from types_in(
            tuple((pattern if isinstance(pattern, dict) else vars(pattern)).values())
        )


def walk(where: str, pattern: Pattern, value: Any, visit: Visit) -> Any:
    """Return ``value`` with what ``visit`` gives for each tensor in it and each typed place."""
    if isinstance(pattern, Maybe):
        return None if value is None else walk(where, pattern.value, value, visit)
    if isinstance(pattern, DTensorType) or (pattern is None and isinstance(value, torch.Tensor)):
        return visit(where, pattern, value)
    if pattern is None:
        paths, structure = pytree.tree_flatten_with_path(value)
        old = [leaf for _, leaf in paths]
        new = [
            visit(where + pytree.keystr(path), None, leaf)
            if isinstance(leaf, torch.Tensor)
            else leaf
            for path, leaf in paths
        ]
        return value if _same(old, new) else pytree.tree_unflatten(new, structure)
    if isinstance(pattern, Each) and isinstance(value, Mapping):
        pattern = dict.fromkeys(value, pattern.item)
    if isinstance(pattern, dict):
        if not (isinstance(value, Mapping) and pattern.keys() <= value.keys()):
            raise TypeError(f"{where}: expected a dict with the keys {list(pattern)}. Add them.")
        items = {k: walk(f"{where}[{k!r}]", pattern.get(k), v, visit) for k, v in value.items()}
        return value if _same(list(value.values()), list(items.values())) else items
    count = len(value) if isinstance(value, list | tuple) else None
    parts = (pattern.item,) * (count or 0) if isinstance(pattern, Each) else pattern
    if count != len(parts):
        wanted = "a list, tuple or dict" if isinstance(pattern, Each) else f"{len(parts)} values"
        found = type(value).__name__ if count is None else count
        raise TypeError(
            f"{where}: expected {wanted}, found {found}. Correct it, or change the annotation."
        )
    new = [walk(f"{where}[{i}]", parts[i], item, visit) for i, item in enumerate(value)]
    return value if _same(value, new) else getattr(value, "_make", type(value))(new)


def _same(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(old, new, strict=True))


def remember_locals(function: Callable[..., Any], frame: FrameType | None) -> None:
    """Keep the local names that postponed annotations use, while their frames still exist."""
    function = inspect.unwrap(function)
    texts = (a for a in getattr(function, "__annotations__", {}).values() if isinstance(a, str))
    wanted = set(re.findall(r"\w+", " ".join(texts)))
    found: dict[str, Any] = {}
    while wanted and frame is not None and frame.f_globals is function.__globals__:
        if frame.f_locals is not frame.f_globals:
            found = {k: v for k, v in frame.f_locals.items() if k in wanted} | found
        frame = frame.f_back
    if found:
        _locals[function] = found | _locals.get(function, {})


def patterns_of(function: Callable[..., Any], signature: inspect.Signature) -> dict[str, Pattern]:
    """Return the pattern of each parameter, and under RESULT that of the result."""
    patterns = {RESULT: pattern_of(_resolve(function, signature.return_annotation))}
    for name, parameter in signature.parameters.items():
        pattern = pattern_of(_resolve(function, parameter.annotation))
        if pattern is not None and parameter.default is None:
            pattern = Maybe(pattern)
        elif pattern is not None and parameter.kind.name.startswith("VAR_"):
            pattern = Each(pattern)
        patterns[name] = pattern
    return patterns


def _resolve(function: Any, annotation: Any) -> Any:
    """Return what an annotation in the function's own source means, if Python postponed it."""
    if not isinstance(annotation, str):
        return annotation
    while hasattr(function, "func") or hasattr(function, "__func__"):
        function = getattr(function, "func", None) or function.__func__
    function = inspect.unwrap(function if inspect.isfunction(function) else function.__call__)
    # One at a time: another annotation may name what only a type checker imports.
    holder = type("Holder", (), {"__annotations__": {"it": annotation}})
    names = getattr(function, "__globals__", {}), _locals.get(function, {})
    try:
        meaning = inspect.get_annotations(holder, globals=names[0], locals=names[1], eval_str=True)
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        if "(" not in annotation:
            if "TYPE_CHECKING" not in names[0]:
                warnings.warn(f"The annotation {annotation} is not checked: {error}.", stacklevel=2)
            return None
        raise TypeError(
            f"Cannot resolve the annotation {annotation} of {function.__qualname__}: {error}. "
            'Define its names at the top of the module, or refer to a mesh as "mesh[0]".'
        ) from error
    return None if meaning["it"] == annotation else _resolve(function, meaning["it"])
