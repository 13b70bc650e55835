"""Reading users' JSON and TOML config files, within limits of size and nesting."""

from __future__ import annotations

import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from backendmap.core.messages import format_choices

MAX_NESTING = 32


def read_config(
    path: Path, language: str, parse: Callable[[str], Any], max_mib: int
) -> dict[str, Any]:
    """Return the table that ``parse`` makes of a file, or raise a ValueError that names it."""
    with path.open("rb") as file:
        data = file.read((max_mib << 20) + 1)
    if len(data) > max_mib << 20:
        raise ValueError(f"{path} is over {max_mib} MiB, which is too large for a config.")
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
    if any(depth > MAX_NESTING and _is_container(value) for depth, _, value in walk_table(table)):
        raise too_deep
    return table


def _describe_parse_error(error: ValueError, text: str) -> str:
    """Return a parser's message and the text at its location, invisible characters escaped."""
    if not text.strip():
        return "it is empty"
    location = re.search(r"line (\d+),? column (\d+)(\)| \(char \d+\))$", str(error))
    if location is None:
        return str(error)
    line, column = text.split("\n")[int(location[1]) - 1], int(location[2])
    return f"{error}, near {line[max(column - 20, 0) : column + 20]!a}"


def walk_table(table: dict[str, Any]) -> Iterator[tuple[int, str | int, object]]:
    """Yield the depth, key and value of everything in a table, whose own depth is 1."""
    stack: list[tuple[int, Any]] = [(1, table)]
    while stack:
        depth, container = stack.pop()
        for key, value in (
            container.items() if isinstance(container, dict) else enumerate(container)
        ):
            yield depth + 1, key, value
            if _is_container(value):
                stack.append((depth + 1, value))


def _is_container(value: object) -> bool:
    return isinstance(value, dict | list)


def normalize_key(typed: Any, known: Collection[str]) -> Any:
    """Return the one known name that differs only in case and outer spaces, or else ``typed``."""
    matches = {name for name in known if name.lower() == str(typed).strip().lower()}
    return matches.pop() if len(matches) == 1 else typed


def normalize_keys(table: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return a table with ``normalize_key`` applied to its keys; raise if two then collide."""
    found = {}
    for typed, value in table.items():
        if (key := typed if typed in known else normalize_key(typed, known)) in found:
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
    """Parse TOML. A key with too many dots raises a RecursionError, as deep nesting does."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    # The parser takes quadratic time over one dotted key.
    if any(line.partition("=")[0].count(".") > 1000 for line in text.splitlines()):
        raise RecursionError
    return tomllib.loads(text)


def parse_json(text: str) -> Any:
    """Parse JSON, but refuse a duplicate key, whose last value would silently win."""
    return json.loads(text, object_pairs_hook=_dict_without_duplicates)


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} comes twice in one object; remove one")
    return table
