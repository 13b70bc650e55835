"""A ``cp_plan`` as JSON. docs/plans.md has the format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from backendmap.core import documents
from backendmap.parallel.context.plan import CPInput, CPOutput, ParamId, Plan


def written(plan: Plan) -> dict[str, Any]:
    return {pattern: _written(entry) for pattern, entry in plan.items()}


def _written(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list):
        return list(map(_written, value))
    if isinstance(value, dict):
        specs = (
            ({"each": _written(s)} if isinstance(s, list) else _written(s)) for s in value.values()
        )
        return {"split": [_written(key) | spec for key, spec in zip(value, specs, strict=True)]}
    pairs = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: own for field, own in pairs if own is not field.default}


def read(table: object) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise ValueError(f'Expected "cp_plan" as an object, found {type(table).__name__}.')
    found = {}
    for pattern, entry in table.items():
        if pattern.strip() in found:
            raise ValueError(f"cp_plan has {pattern.strip()!r:.80} twice. Remove one.")
        try:
            found[pattern.strip()] = _entry(entry)
        except ValueError as error:
            raise ValueError(f"cp_plan[{pattern!r:.80}]: {error}") from None
    return found


def _entry(entry: Any) -> Any:
    if isinstance(entry, str):
        return entry
    if isinstance(entry, list):
        return _each(CPOutput, entry)
    splits = {}
    for row in _list(_keys(entry, ["split"]).get("split")):
        given = _keys(row, ["name", "index", "each", *_names(CPInput)])
        name = given.pop("name", None)
        key = ParamId(name.strip() if isinstance(name, str) else name, given.pop("index", None))
        if key in splits:
            raise ValueError(f"{key} comes twice. Remove one.")
        if "each" in given:
            splits[key] = _each(CPInput, _keys(given, ["each"])["each"])
        else:
            splits[key] = _made(CPInput, given)
    return splits


def _names(cls: type) -> list[str]:
    return [field.name for field in fields(cls)]


def _list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"Expected a list, found {value!r:.40}.")
    return value


def _each(cls: type, rows: object) -> list[Any]:
    return [None if row is None else _made(cls, row) for row in _list(rows)]


def _made(cls: type, row: object) -> Any:
    given = _keys(row, _names(cls))
    for field in fields(cls):
        if field.default is MISSING and field.name not in given:
            raise ValueError(f'"{field.name}" is missing. Add it.')
    return cls(**given)


def _keys(row: object, known: list[str]) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise ValueError(f"Expected an object, found {row!r:.40}.")
    return documents.fields(row, known)
