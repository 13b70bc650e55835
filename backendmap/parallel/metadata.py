"""Plans as data, and the table of those that belong to a class."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from backendmap.core import documents
from backendmap.core.discovery import choices
from backendmap.core.paths import is_lazy_export, path_of, peek
from backendmap.parallel.tensor import styles

FORMAT = 1
MAX_FILE_MIB = 4

_TABLES = ["tp_plan", "replicated"]
# The last is what `backendmap plan --json` adds.
_KEYS = ["format", *_TABLES, "costs"]


@dataclass(frozen=True)
class TransformerMetadata:
    """How a model is split. docs/plans.md lists the styles.

    Attributes:
        cp_plan: for context parallelism, which ``parallelize`` does not apply yet.
        tp_plan: patterns of module names to styles.
        replicated: patterns to the reason why ``infer_plan`` left those layers whole.
    """

    cp_plan: dict[str, Any] = field(default_factory=dict)
    tp_plan: dict[str, Any] = field(default_factory=dict)
    replicated: dict[str, str] = field(default_factory=dict, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        styles.parsed(self.tp_plan)
        if not isinstance(self.replicated, Mapping) or not all(
            isinstance(text, str) for pair in self.replicated.items() for text in pair
        ):
            raise ValueError('Expected "replicated" to map patterns to reasons, both as text.')

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, with one line for each pattern."""
        if self.cp_plan:
            raise NotImplementedError("A cp_plan cannot be saved yet. Save a plan without one.")
        tables = (f'"{key}": {_lines(getattr(self, key))}' for key in _TABLES)
        text = ",\n  ".join([f'"format": {FORMAT}', *tables])
        Path(path).expanduser().write_text(f"{{\n  {text}\n}}\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> TransformerMetadata:
        """Read what ``save`` wrote, or a JSON object that is just a ``tp_plan``."""
        file = Path(path).expanduser()
        table = documents.read(file, "JSON", documents.parse_json, MAX_FILE_MIB)
        try:
            return _from_table(table)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{file}: {error}") from None


def _from_table(table: Mapping[str, Any]) -> TransformerMetadata:
    named = {str(key).strip().lower(): value for key, value in table.items()}
    if named.keys().isdisjoint(["format", "tp_plan"]):
        return TransformerMetadata(tp_plan=dict(table))
    if str(named.get("format", FORMAT)).strip().removesuffix(".0") != str(FORMAT):
        raise ValueError(
            f"The plan has format {named['format']!r:.40}, and this backendmap reads "
            f"{FORMAT}. Upgrade backendmap if a later one wrote it."
        )
    if len(named) < len(table):
        raise ValueError("Two keys differ only in case or spaces. Remove one.")
    for key in named:
        if key not in _KEYS:
            raise ValueError(f"Unknown key {key!r:.80}. {choices(key, _KEYS)}")
    if "tp_plan" not in named:
        raise ValueError('"tp_plan" is missing. Add it.')
    return TransformerMetadata(tp_plan=named["tp_plan"], replicated=named.get("replicated", {}))


def _lines(table: Mapping[str, Any]) -> str:
    rows = (f"\n    {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    return f"{{{','.join(rows)}\n  }}" if table else "{}"


class TransformerRegistry:
    """The plans that ``parallelize`` and ``verify`` take when they are given none."""

    _plans: ClassVar[dict[type | str, TransformerMetadata]] = {}

    @classmethod
    def register(cls, model_class: type | str, metadata: TransformerMetadata) -> None:
        """Give a class a plan, in place of any earlier one. A dotted name is not imported."""
        if not isinstance(metadata, TransformerMetadata):
            raise TypeError(
                f"Expected a TransformerMetadata, found {type(metadata).__name__}. "
                "Wrap a dict as TransformerMetadata(tp_plan=...)."
            )
        key = model_class if isinstance(model_class, type) else path_of(model_class)
        cls._plans.pop(key, None)
        cls._plans[key] = metadata

    @classmethod
    def get(cls, model_class: type | str) -> TransformerMetadata:
        """Return the plan of a class, or of its nearest base that has one."""
        found = cls._find(model_class)
        if found is None:
            raise ValueError(
                f"{path_of(model_class)} is not registered. Register a plan for it with "
                "TransformerRegistry.register(), or derive one with infer_plan()."
            )
        return found

    @classmethod
    def _find(cls, model_class: type | str) -> TransformerMetadata | None:
        if not isinstance(model_class, type):
            path = path_of(model_class)
            imported = peek(path)
            return cls._find(imported) if isinstance(imported, type) else cls._plans.get(path)
        for base in model_class.__mro__:
            for key, metadata in reversed(cls._plans.items()):
                if key is base or (isinstance(key, str) and _names(key, base)):
                    return metadata
        return None


def _names(path: str, cls: type) -> bool:
    return path == path_of(cls) or peek(path) is cls or is_lazy_export(path, cls)


def given(plan: object, model_class: type) -> TransformerMetadata | None:
    """Return the plan that an argument stands for; None if it is to be inferred."""
    if plan is None:
        registered = TransformerRegistry._find(model_class)
        return registered if registered and registered.tp_plan else None
    if isinstance(plan, TransformerMetadata):
        if plan.cp_plan and not plan.tp_plan:
            raise ValueError(
                "The plan has a cp_plan, its first argument, and no tp_plan. "
                "Write TransformerMetadata(tp_plan=...)."
            )
        return plan
    if isinstance(plan, Mapping):
        return _from_table(plan)
    if isinstance(plan, str | os.PathLike):
        return TransformerMetadata.load(plan)
    raise TypeError(
        "Expected the plan as a TransformerMetadata, a dict of patterns to styles or the path of "
        f"a JSON file, found {type(plan).__name__}."
    )
