"""A ``cp_plan``: where a sequence is split, and where it is gathered."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from backendmap.core import config_files
from backendmap.model.integration import get_integrations

TOKENWISE = "tokenwise"
GATHERED = "gathered"


def _check_integer(name: str, value: object, minimum: int | None, *, optional: bool = True) -> None:
    if value is None and optional:
        return
    if type(value) is not int or (minimum is not None and value < minimum):
        wanted = "an integer" if minimum is None else f"an integer, {minimum} or more"
        raise ValueError(f"Expected {name} as {wanted}, found {value!r:.40}.")


def _check_dims(name: str, dim: int, expected_dims: int | None) -> None:
    _check_integer(name, dim, None, optional=False)
    _check_integer("expected_dims", expected_dims, 1)
    if expected_dims is not None and not -expected_dims <= dim < expected_dims:
        raise ValueError(f"{name}={dim} is not one of expected_dims={expected_dims} dimensions.")


@dataclass(frozen=True)
class ParamId:
    """Names an argument of ``forward``, whether it is passed by position or by keyword.

    For a `CPInput` with ``split_output``, it names an output instead.

    Attributes:
        name: the argument's name, or the output's field or key.
        index: the position of the argument, not counting ``self``, or of the output.

    Raises:
        ValueError: both are None, ``name`` is not an identifier, or ``index`` is not an integer
            of 0 or more.
    """

    name: str | None = None
    index: int | None = None

    def __post_init__(self) -> None:
        if self.name is None and self.index is None:
            raise ValueError("A ParamId needs a name, an index or both.")
        if self.name is not None and not (isinstance(self.name, str) and self.name.isidentifier()):
            raise ValueError(
                f"Expected an argument's name, found {self.name!r:.40}. Pass an index as index=."
            )
        _check_integer("index", self.index, 0)


@dataclass(frozen=True)
class CPInput:
    """An entry of a ``cp_plan`` that shards a tensor along its sequence dimension.

    Attributes:
        split_dim: the dimension to shard, which may be negative.
        expected_dims: how many dimensions the tensor must have. None accepts any number.
        split_output: whether the tensor is an output of the module, not an input.
        optional: whether to leave the tensor unsharded, as diffusers does, if it does not have
            ``expected_dims`` dimensions. Otherwise that is an error.

    Raises:
        ValueError: a field has the wrong type, ``expected_dims`` is less than 1, or ``split_dim``
            is out of range for it.
    """

    split_dim: int
    expected_dims: int | None = None
    split_output: bool = False
    optional: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _check_dims("split_dim", self.split_dim, self.expected_dims)
        for name in ("split_output", "optional"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"Expected {name} as true or false, found {value!r:.40}.")


@dataclass(frozen=True)
class CPOutput:
    """An entry of a ``cp_plan`` that gathers an output along its sequence dimension.

    Attributes:
        gather_dim: the dimension to gather, which may be negative.
        expected_dims: how many dimensions the output must have. None accepts any number.

    Raises:
        ValueError: a field is not an integer, ``expected_dims`` is less than 1, or ``gather_dim``
            is out of range for it.
    """

    gather_dim: int
    expected_dims: int | None = None

    def __post_init__(self) -> None:
        _check_dims("gather_dim", self.gather_dim, self.expected_dims)


Splits = dict[ParamId, CPInput | list[CPInput | None]]
Gathers = list[CPOutput | None]
CPPlan = dict[str, Splits | Gathers | str]


def parse_cp_plan(plan: object) -> CPPlan:
    """Check a ``cp_plan``, and convert any entries from diffusers' classes to ours."""
    if not isinstance(plan, Mapping):
        raise TypeError(f"Expected the cp_plan as a dict, found {type(plan).__name__}.")
    found = {}
    for pattern, entry in plan.items():
        if not isinstance(pattern, str):
            raise TypeError(f"Expected the names of modules in the cp_plan, found {pattern!r:.40}.")
        if any("*" in step and step != "*" for step in pattern.split(".")):
            raise ValueError(
                f"cp_plan[{pattern!r:.80}]: * stands for one entire segment of a name."
            )
        try:
            found[pattern] = _parse_entry(entry)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cp_plan[{pattern!r:.80}]: {error}") from None
    return found


def is_cp_plan(table: Mapping[Any, Any]) -> bool:
    """Whether a bare table is a ``cp_plan``, not a ``tp_plan``."""
    values = (v for e in table.values() for v in (e.values() if isinstance(e, Mapping) else [e]))
    items = (i for value in values for i in (value if isinstance(value, list | tuple) else [value]))
    return any(isinstance(_convert_spec(item), CPInput | CPOutput) for item in items)


def _convert_spec(value: Any) -> Any:
    for integration in get_integrations():
        value = integration.convert_cp_spec(value)
    return value


def _parse_entry(entry: Any) -> Splits | Gathers | str:
    if isinstance(entry, str):
        word = entry.strip().lower()
        if word not in (TOKENWISE, GATHERED):
            raise ValueError(
                f'the only words that an entry can be are "{TOKENWISE}" and "{GATHERED}", found '
                f"{entry!r:.40}. For styles of tensor parallelism, write ParallelPlan(tp_plan=...)."
            )
        return word
    if isinstance(entry, Mapping):
        return dict(_parse_split(*pair) for pair in entry.items())
    return _parse_specs(entry if isinstance(entry, list | tuple) else [entry], CPOutput)


def _parse_split(key: Any, value: Any) -> tuple[ParamId, Any]:
    if not isinstance(key, ParamId):
        key = ParamId(key) if isinstance(key, str) else ParamId(index=key)
    if not isinstance(value, list | tuple):
        return key, _parse_specs([value], CPInput)[0]
    specs = _parse_specs(value, CPInput)
    if len({spec.split_output for spec in specs if spec}) > 1:
        raise ValueError("split_output differs within one list. Make it the same.")
    return key, specs


def _parse_specs(values: Any, cls: type) -> list[Any]:
    found = [_convert_spec(value) for value in values]
    wrong = [value for value in found if value is not None and not isinstance(value, cls)]
    if wrong or not any(found):
        raise TypeError(
            f"expected {cls.__name__}, found {(wrong or [values])[0]!r:.80}. An entry is "
            "{ParamId(...): CPInput(...)} to split, or [CPOutput(...)] to gather."
        )
    return found


def splits_output(spec: CPInput | list[CPInput | None]) -> bool:
    """Whether a spec, or a list of them, shards an output of the module and not an input."""
    return any(each and each.split_output for each in (spec if isinstance(spec, list) else [spec]))


def cp_plan_to_json(plan: CPPlan) -> dict[str, Any]:
    return {pattern: _to_json(entry) for pattern, entry in plan.items()}


def _to_json(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list):
        return list(map(_to_json, value))
    if isinstance(value, dict):
        specs = (
            ({"each": _to_json(s)} if isinstance(s, list) else _to_json(s)) for s in value.values()
        )
        return {"split": [_to_json(key) | spec for key, spec in zip(value, specs, strict=True)]}
    pairs = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: own for field, own in pairs if own is not field.default}


def cp_plan_from_json(table: object) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise ValueError(f'Expected "cp_plan" as an object, found {type(table).__name__}.')
    found = {}
    for pattern, entry in table.items():
        if pattern.strip() in found:
            raise ValueError(f"cp_plan has {pattern.strip()!r:.80} twice. Remove one.")
        try:
            found[pattern.strip()] = _entry_from_json(entry)
        except ValueError as error:
            raise ValueError(f"cp_plan[{pattern!r:.80}]: {error}") from None
    return found


def _entry_from_json(entry: Any) -> Any:
    if isinstance(entry, str):
        return entry
    if isinstance(entry, list):
        return _specs_from_json(CPOutput, entry)
    splits = {}
    for row in _require_list(_normalize_keys(entry, ["split"]).get("split")):
        given = _normalize_keys(row, ["name", "index", "each", *_field_names(CPInput)])
        name = given.pop("name", None)
        key = ParamId(name.strip() if isinstance(name, str) else name, given.pop("index", None))
        if key in splits:
            raise ValueError(f"{key} comes twice. Remove one.")
        if "each" in given:
            splits[key] = _specs_from_json(CPInput, _normalize_keys(given, ["each"])["each"])
        else:
            splits[key] = _spec_from_json(CPInput, given)
    return splits


def _field_names(cls: type) -> list[str]:
    return [field.name for field in fields(cls)]


def _require_list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"Expected a list, found {value!r:.40}.")
    return value


def _specs_from_json(cls: type, rows: object) -> list[Any]:
    return [None if row is None else _spec_from_json(cls, row) for row in _require_list(rows)]


def _spec_from_json(cls: type, row: object) -> Any:
    given = _normalize_keys(row, _field_names(cls))
    for item in fields(cls):
        if item.default is MISSING and item.name not in given:
            raise ValueError(f'"{item.name}" is missing. Add it.')
    return cls(**given)


def _normalize_keys(row: object, known: list[str]) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise ValueError(f"Expected an object, found {row!r:.40}.")
    return config_files.normalize_known_keys(row, known)
