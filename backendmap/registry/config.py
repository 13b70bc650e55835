"""Configs and bundles: data that is checked when it is made, and loads from a file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializeAsAny,
    ValidationError,
    field_validator,
    model_validator,
)

from backendmap.core import config_files
from backendmap.core.messages import format_choices

MAX_FILE_MIB = 1

_LANGUAGES = {
    ".json": ("JSON", config_files.parse_json),
    ".toml": ("TOML", config_files.parse_toml),
}
_FAULTS_SHOWN = 5
_MEMBER = re.compile(r"(list|tuple|dict|literal|function-\w+)\[.*\]|constrained-\w+")

StrictModelT = TypeVar("StrictModelT", bound="StrictModel")


class StrictModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, arbitrary_types_allowed=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, data: Any) -> Any:
        """Forgive case and spaces. Refuse other keys as pydantic would, but with a hint."""
        fields = cls.model_fields
        aliased = any(field.validation_alias for field in fields.values())
        if aliased or cls.model_config["extra"] != "forbid" or not isinstance(data, dict):
            return data
        data = config_files.normalize_keys(data, fields)
        unknown = [key for key in data if key not in fields]
        if unknown and cls is ModuleConfig:
            raise ValueError(
                f"Unknown key {_listed(unknown)}, because the config's class is not given. "
                "Name it, as in ConfigBundle[LinearConfig]."
            )
        if unknown:
            raise ValueError(
                f"Unknown key {_listed(unknown)}. {format_choices(unknown[0], list(fields))}"
            )
        return data

    @classmethod
    def load(cls: type[StrictModelT], path: str | os.PathLike[str]) -> StrictModelT:
        """Read one from a ``.json`` or ``.toml`` file. A ValueError names each faulty key."""
        file = Path(path).expanduser()
        if file.suffix.lower() not in _LANGUAGES:
            raise ValueError(f"Expected a file that ends in .json or .toml, found {str(file)!r}.")
        language, parse = _LANGUAGES[file.suffix.lower()]
        return validate_config(
            cls, config_files.read_config(file, language, parse, MAX_FILE_MIB), str(file)
        )


class ModuleConfig(StrictModel):
    """What a module should be, whichever implementation makes it. Subclasses add the fields.

    A field may be a ``ConfigBundle[...]``, so that one file describes several modules.
    """


ConfigT = TypeVar("ConfigT", bound=ModuleConfig)


class ConfigBundle(StrictModel, Generic[ConfigT]):
    """A config, and the implementation to make of it.

    ``ConfigBundle[SomeConfig]`` also takes the config as a dict, and so loads from a file.

    Attributes:
        name: an implementation's, a backend's for its best one, or "auto".
        implementation_config: options that only that implementation knows.
    """

    name: str
    config: SerializeAsAny[ConfigT]
    implementation_config: dict[str, Any] = Field(default_factory=dict)

    def __init__(self, /, *values: Any, **named: Any) -> None:
        fields = list(type(self).model_fields)
        if len(values) > len(fields):
            raise TypeError(f"Expected {', '.join(fields)}, found {len(values)} arguments.")
        super().__init__(**dict(zip(fields, values, strict=False)), **named)

    @field_validator("name")
    @classmethod
    def _strip(cls, name: str) -> str:
        return name.strip()

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle could not find a class such as ConfigBundle[LinearConfig] by its name.
        generic = self.__pydantic_generic_metadata__
        return _blank, (generic["origin"] or type(self), generic["args"]), self.__getstate__()


def _blank(origin: Any, parameters: tuple[type, ...]) -> Any:
    cls = origin[parameters] if parameters else origin
    return cls.__new__(cls)


def validate_config(cls: type[StrictModelT], data: Mapping[str, Any], where: str) -> StrictModelT:
    """Return ``data`` as a ``cls``, or raise a ValueError of one line for each fault."""
    try:
        return cls.model_validate(dict(data))
    except ValidationError as error:
        found = _nearest(error.errors(include_url=False))
        faults = [_fault(**fault) for fault in found[:_FAULTS_SHOWN]]
        if len(found) > _FAULTS_SHOWN:
            faults.append(f"and {len(found) - _FAULTS_SHOWN} more.")
        raise ValueError("\n".join(f"{where}: {fault}" for fault in faults)) from None


def _nearest(faults: list[Any]) -> list[Any]:
    """pydantic blames each member of a union, by its type. Keep those that came furthest."""
    for fault in faults:
        fault["loc"] = tuple(step for step in fault["loc"] if not _MEMBER.fullmatch(str(step)))
    passed = {fault["loc"][:end] for fault in faults for end in range(1, len(fault["loc"]))}
    return [fault for fault in faults if fault["loc"] not in passed]


def _fault(*, type: str, loc: tuple[object, ...], msg: str, input: object, **_: object) -> str:
    key = ".".join(_shown(str(step))[1:-1] for step in loc)
    if type == "missing":
        return f"{key} is missing. Add it."
    text = msg.removeprefix("Value error, ") if type == "value_error" else None
    return f"{key}{': ' if key else ''}{text or f'{msg}, found {_shown(input)}.'}"


def _listed(keys: list[object]) -> str:
    more = " and others" if len(keys) > _FAULTS_SHOWN else ""
    return ", ".join(map(_shown, keys[:_FAULTS_SHOWN])) + more


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:76]}...{text[-1]}"
