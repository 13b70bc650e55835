"""Reading users' JSON and TOML config files, within limits of size and nesting."""

from __future__ import annotations

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from backendmap.core import parse_limit
from backendmap.core.messages import format_choices
from backendmap.core.paths import AnyPath, RemotePath

MAX_NESTING = 32
# About a second, and 100 MB.
_MAX_TOML_STEPS = 25_000_000


def read_config(
    path: AnyPath, language: str, parse: Callable[[str], Any], max_mib: int
) -> dict[str, Any]:
    """Return the table that ``parse`` makes of a file, or raise a ValueError that names it."""
    if isinstance(path, RemotePath):
        size = path.stat().st_size
        data = path.read_bytes((max_mib << 20) + 1) if 0 < size <= max_mib << 20 else b""
    else:
        with path.open("rb") as file:
            # A pipe has no size, and read() allocates all that it is asked for.
            size = os.fstat(file.fileno()).st_size
            data = b"" if size > max_mib << 20 else file.read((size or max_mib << 20) + 1)
    if max(size, len(data)) > max_mib << 20:
        raise ValueError(f"{path} is over {max_mib} MiB, which is too large for a config.")
    parse_limit.check_json(path, data)
    too_deep = ValueError(f"{path} is nested more than {MAX_NESTING} levels deep.")
    try:
        # json's detection of UTF-8, UTF-16 and byte order marks suits any text starting in ASCII.
        text = data.decode(json.detect_encoding(data))
        table = parse(text)
    except RecursionError:
        raise too_deep from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not valid {language}: {error}. Save it as UTF-8.") from error
    except ValueError as error:
        raise ValueError(
            f"{path} is not valid {language}: {_describe_parse_error(error, text)}."
        ) from error
    if not isinstance(table, dict):
        raise ValueError(f"{path} must hold a {language} object, found {type(table).__name__}.")
    level: list[Any] = [table]
    for _ in range(MAX_NESTING):
        values = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for value in chain.from_iterable(values) if isinstance(value, dict | list)]
    if level:
        raise too_deep
    return table


def _describe_parse_error(error: ValueError, text: str) -> str:
    """Return a parser's message and the text at its location, invisible characters escaped."""
    if not text.strip():
        return "it is empty"
    location = re.search(r"line (\d+),? column (\d+)(\)| \(char \d+\))$", str(error))
    if location is None:
        return str(error)
    line, column = _get_line(text, int(location[1])), int(location[2])
    return f"{error}, near {line[max(column - 20, 0) : column + 20]!a}"


def _get_line(text: str, number: int) -> str:
    # Splitting the text would make an object of each line.
    return next(islice(re.finditer("^.*", text, re.MULTILINE), number - 1, None))[0]


def walk_table(table: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Yield each value in a table that is no table or list, with the nearest key above it."""
    stack = list(table.items())
    while stack:
        key, value = stack.pop()
        if isinstance(value, dict):
            stack += value.items()
        elif isinstance(value, list):
            stack += ((key, item) for item in value)
        else:
            yield key, value


def as_integer(value: Any) -> Any:
    """Return 2 for 2.0, which some programs write for a count. Other values stay as they are."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def normalize_key(typed: Any, known: Collection[str]) -> Any:
    """Return the one known name that differs only in case and outer spaces, or else ``typed``."""
    return next(iter(normalize_keys({typed: None}, known)))


def normalize_keys(table: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return a table with ``normalize_key`` applied to its keys; raise if two then collide."""
    if all(key in known for key in table):
        return dict(table)
    counts = Counter(name.lower() for name in set(known))
    spellings = {name.lower(): name for name in known if counts[name.lower()] == 1}
    found = {}
    for typed, value in table.items():
        if (key := spellings.get(str(typed).strip().lower(), typed)) in found:
            raise ValueError(f"The key {key!r} comes twice, in two spellings. Remove one.")
        found[key] = value
    return found


def normalize_known_keys(table: Mapping[str, Any], known: list[str]) -> dict[str, Any]:
    """Return a table with its keys spelled as in ``known``; raise for an unknown key."""
    found = normalize_keys(table, known)
    for key in found:
        if key not in known:
            raise ValueError(f"Unknown key {key!r:.80}. {format_choices(key, known)}")
    return found


def parse_toml(text: str) -> Any:
    """Parse TOML, unless its keys could be long enough to make that slow."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    # For each part of each key, the parser goes through the parts before it. A key is on one line.
    longest = max(line.count(".") for line in text.split("\n"))
    if longest * (text.count(".") + text.count("=")) > _MAX_TOML_STEPS:
        raise ValueError(
            f"a line has {longest:,} dots. Nest no key more than {MAX_NESTING} levels deep, and "
            "split any other such line"
        )
    return tomllib.loads(text)


def parse_json(text: str) -> Any:
    """Parse JSON, but refuse a duplicate key, whose last value would silently win."""
    return json.loads(text, object_pairs_hook=_dict_without_duplicates)


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.200} comes twice in one object; remove one")
    return table
