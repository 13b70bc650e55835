"""Configs and bundles: pydantic models that are validated on creation, and load from files."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    SerializeAsAny,
    ValidationError,
    field_validator,
    model_validator,
)

from backendmap.core import config_files
from backendmap.core.messages import format_choices
from backendmap.core.paths import expand_home

MAX_FILE_MIB = 1

_LANGUAGES = {
    ".json": ("JSON", config_files.parse_json),
    ".toml": ("TOML", config_files.parse_toml),
}
_ERRORS_SHOWN = 5
_UNION_MEMBER = re.compile(r"(list|tuple|dict|literal|function-\w+)\[.*\]|constrained-\w+")

StrictModelT = TypeVar("StrictModelT", bound="StrictModel")


def _set_fail_fast(schema: Any) -> None:
    """Make each container in a schema stop at its first bad item. Each error takes a kilobyte."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "set", "frozenset", "dict"):
            schema["fail_fast"] = True
        # A default value is the user's data, and no schema.
        schema = [schema["schema"]] if schema.get("type") == "default" else list(schema.values())
    for inner in schema if isinstance(schema, list | tuple) else ():
        _set_fail_fast(inner)


class StrictModel(BaseModel):
    """A pydantic model that refuses unknown keys, validates assignments and loads from a file."""

    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, arbitrary_types_allowed=True, defer_build=True
    )

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler, /) -> Any:
        schema = handler(source)
        _set_fail_fast(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        """Ignore case and spaces in keys. Refuse unknown keys as pydantic does, with a hint."""
        fields = cls.model_fields
        aliased = any(field.validation_alias for field in fields.values())
        if aliased or cls.model_config["extra"] != "forbid" or not isinstance(data, dict):
            return data
        data = config_files.normalize_keys(data, fields)
        unknown = [key for key in data if key not in fields]
        if unknown and cls is ModuleConfig:
            raise ValueError(
                f"Unknown key {_format_keys(unknown)}, because the config's class is not given. "
                "Name it, as in ConfigBundle[LinearConfig]."
            )
        if unknown:
            raise ValueError(
                f"Unknown key {_format_keys(unknown)}. {format_choices(unknown[0], list(fields))}"
            )
        return data

    @classmethod
    def load(cls: type[StrictModelT], path: str | os.PathLike[str]) -> StrictModelT:
        """Read an instance of this class from a ``.json`` or ``.toml`` file.

        Args:
            path: the file, of at most 1 MiB, in UTF-8 or UTF-16.

        Returns:
            The validated instance.

        Raises:
            ValueError: the file has another suffix, is malformed, too large or nested too deeply,
                or has an unknown, missing or invalid key. The message names each such key.
            OSError: the file cannot be read.
        """
        file = expand_home(path)
        if file.suffix.lower() not in _LANGUAGES:
            raise ValueError(f"Expected a file that ends in .json or .toml, found {str(file)!r}.")
        language, parse = _LANGUAGES[file.suffix.lower()]
        return validate_config(
            cls, config_files.read_config(file, language, parse, MAX_FILE_MIB), str(file)
        )


class ModuleConfig(StrictModel):
    """Base class of configs, which describe a module independently of its implementation.

    Subclasses add the fields. A field may be a ``ConfigBundle[...]``, so that one file describes
    several modules. An unknown key or an invalid value raises pydantic's ``ValidationError``,
    which is a ``ValueError``.
    """


ConfigT = TypeVar("ConfigT", bound=ModuleConfig)


class ConfigBundle(StrictModel, Generic[ConfigT]):
    """A config, with the name and the options of the implementation to build it with.

    ``ConfigBundle[SomeConfig]`` also takes the config as a dict, and so loads from a file.

    Attributes:
        name: an implementation's name, a backend's name for its best implementation, or "auto".
        config: the ``ModuleConfig`` that describes the module.
        implementation_config: options that are specific to the implementation.

    Raises:
        ValueError: a field is unknown, missing or invalid.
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
    """Return an uninitialised bundle. Pickles refer to this function by name."""
    cls = origin[parameters] if parameters else origin
    return cls.__new__(cls)


def validate_config(cls: type[StrictModelT], data: Mapping[str, Any], where: str) -> StrictModelT:
    """Return ``data`` as a ``cls``, or raise a ValueError with one line for each error."""
    try:
        return cls.model_validate(dict(data))
    except ValidationError as error:
        found = _deepest_errors(error.errors(include_url=False))
        lines = [_format_error(**item) for item in found[:_ERRORS_SHOWN]]
        if len(found) > _ERRORS_SHOWN:
            lines.append(f"and {len(found) - _ERRORS_SHOWN} more.")
        raise ValueError("\n".join(f"{where}: {item}" for item in lines)) from None


def _deepest_errors(errors: list[Any]) -> list[Any]:
    """Keep the most deeply nested errors: pydantic reports one for each member of a union."""
    for error in errors:
        error["loc"] = tuple(
            step for step in error["loc"] if not _UNION_MEMBER.fullmatch(str(step))
        )
    prefixes = {error["loc"][:end] for error in errors for end in range(1, len(error["loc"]))}
    return [error for error in errors if error["loc"] not in prefixes]


def _format_error(
    *, type: str, loc: tuple[object, ...], msg: str, input: object, **_: object
) -> str:
    key = ".".join(_short_repr(str(step))[1:-1] for step in loc)
    if type == "missing":
        return f"{key} is missing. Add it."
    text = msg.removeprefix("Value error, ") if type == "value_error" else None
    return f"{key}{': ' if key else ''}{text or f'{msg}, found {_short_repr(input)}.'}"


def _format_keys(keys: list[object]) -> str:
    more = " and others" if len(keys) > _ERRORS_SHOWN else ""
    return ", ".join(map(_short_repr, keys[:_ERRORS_SHOWN])) + more


def _short_repr(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:76]}...{text[-1]}"
