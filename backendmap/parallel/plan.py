"""Plans as data, and the table of those that belong to a class."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from backendmap.core import config_files
from backendmap.core.imports import (
    get_if_imported,
    is_lazy_export,
    isinstance_by_name,
    qualified_name,
)
from backendmap.model import traversal
from backendmap.model.integration import get_integrations
from backendmap.parallel.context import plan as context
from backendmap.parallel.context.plan import cp_plan_from_json, cp_plan_to_json
from backendmap.parallel.tensor import schema

# A plan without a cp_plan is written in the first, which every release reads.
FORMATS = (1, 2)
MAX_FILE_MIB = 4

# The last is what `backendmap plan --json` adds.
_KEYS = ["format", "cp_plan", "tp_plan", "replicated", "costs"]


@dataclass(frozen=True)
class TransformerMetadata:
    """How a model is split. docs/plans.md lists the styles.

    Attributes:
        cp_plan: patterns of module names to what is split or gathered there.
        tp_plan: patterns of module names to styles.
        replicated: patterns to the reason why ``infer_plan`` left those layers whole.
    """

    cp_plan: dict[str, Any] = field(default_factory=dict)
    tp_plan: dict[str, Any] = field(default_factory=dict)
    replicated: dict[str, str] = field(default_factory=dict, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "cp_plan", context.parse_cp_plan(self.cp_plan or {}))
        schema.parse_tp_plan(self.tp_plan)
        if not isinstance(self.replicated, Mapping) or not all(
            isinstance(text, str) for pair in self.replicated.items() for text in pair
        ):
            raise ValueError('Expected "replicated" to map patterns to reasons, both as text.')

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, with one line for each pattern."""
        text = ",\n  ".join(
            f'"{key}": {_lines(value)}' for key, value in plan_to_json(self).items()
        )
        Path(path).expanduser().write_text(f"{{\n  {text}\n}}\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> TransformerMetadata:
        """Read what ``save`` wrote, or a JSON object that is just a ``tp_plan``."""
        file = Path(path).expanduser()
        table = config_files.read_config(file, "JSON", config_files.parse_json, MAX_FILE_MIB)
        try:
            return _from_table(table)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{file}: {error}") from None


ParallelPlan = TransformerMetadata


def plan_to_json(plan: TransformerMetadata) -> dict[str, Any]:
    """Return what the file holds."""
    of_sequence = {"cp_plan": cp_plan_to_json(plan.cp_plan)} if plan.cp_plan else {}
    of_weights = {"tp_plan": plan.tp_plan, "replicated": plan.replicated}
    return {"format": FORMATS[bool(plan.cp_plan)], **of_sequence, **of_weights}


def _from_table(table: Mapping[str, Any]) -> TransformerMetadata:
    if context.is_cp_plan(table):
        return TransformerMetadata(cp_plan=dict(table))
    named = config_files.normalize_keys(table, _KEYS)
    if named.keys().isdisjoint(["format", "tp_plan", "cp_plan"]):
        return TransformerMetadata(tp_plan=dict(table))
    number = str(named.get("format", 1)).strip().removesuffix(".0")
    if number not in map(str, FORMATS):
        hint = "Upgrade backendmap if a later one wrote it" if number.isdigit() else "Give a number"
        raise ValueError(
            f"The plan has format {named['format']!r:.40}, and this backendmap reads up to "
            f"{FORMATS[-1]}. {hint}."
        )
    named = config_files.normalize_known_keys(table, _KEYS)
    if named.keys().isdisjoint(["tp_plan", "cp_plan"]):
        raise ValueError('"tp_plan" is missing. Add it, or a "cp_plan".')
    of_sequence = named.get("cp_plan", {})
    if not (isinstance(of_sequence, Mapping) and context.is_cp_plan(of_sequence)):
        of_sequence = cp_plan_from_json(of_sequence)
    return TransformerMetadata(
        dict(of_sequence), named.get("tp_plan", {}), replicated=named.get("replicated", {})
    )


def _lines(table: Mapping[str, Any] | int) -> str:
    if isinstance(table, int):
        return str(table)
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
        key = model_class if isinstance(model_class, type) else qualified_name(model_class)
        cls._plans.pop(key, None)
        cls._plans[key] = metadata

    @classmethod
    def get(cls, model_class: type | str) -> TransformerMetadata:
        """Return the plan of a class, or of its nearest base that has one."""
        found = cls._find(model_class)
        if found is None:
            raise ValueError(
                f"{qualified_name(model_class)} is not registered. Register a plan for it with "
                "TransformerRegistry.register(), or derive one with infer_plan()."
            )
        return found

    @classmethod
    def _find(cls, model_class: type | str) -> TransformerMetadata | None:
        plans = [*_builtin_plans().items(), *cls._plans.items()]
        if not isinstance(model_class, type):
            path = qualified_name(model_class)
            imported = get_if_imported(path)
            return cls._find(imported) if isinstance(imported, type) else dict(plans).get(path)
        for base in model_class.__mro__:
            for key, metadata in reversed(plans):
                if key is base or (isinstance(key, str) and _names(key, base)):
                    return metadata
        return None


@cache
def _builtin_plans() -> dict[str, TransformerMetadata]:
    found = (each.registered_cp_plans().items() for each in get_integrations())
    return {path: TransformerMetadata(plan) for plans in found for path, plan in plans}


def _names(path: str, cls: type) -> bool:
    return path == qualified_name(cls) or get_if_imported(path) is cls or is_lazy_export(path, cls)


def as_plan(plan: object) -> TransformerMetadata | None:
    """Return the plan that an argument stands for."""
    if plan is None or isinstance(plan, TransformerMetadata):
        return plan
    if isinstance(plan, Mapping):
        return _from_table(plan)
    if isinstance(plan, str | os.PathLike):
        return TransformerMetadata.load(plan)
    raise TypeError(
        "Expected the plan as a TransformerMetadata, a dict of patterns to styles or the path of "
        f"a JSON file, found {type(plan).__name__}."
    )


def get_tp_plan(plan: object, model_class: type) -> TransformerMetadata | None:
    """Return the plan whose ``tp_plan`` counts; None if that is to be inferred."""
    found = as_plan(plan)
    if found is not None and (found.tp_plan or not found.cp_plan):
        return found
    registered = TransformerRegistry._find(model_class)
    return registered if registered and registered.tp_plan else None


def get_cp_plan(plan: object, model: nn.Module) -> context.CPPlan:
    """Return the ``cp_plan`` that counts, or raise if there is none."""
    model = traversal.unwrap(model)
    for found in (as_plan(plan), TransformerRegistry._find(type(model))):
        if found is not None and found.cp_plan:
            return found.cp_plan
    defaults = (
        p.cp_plan for path, p in _builtin_plans().items() if isinstance_by_name(model, path)
    )
    derived = (each.default_cp_plan(model) for each in get_integrations())
    own = (
        next(defaults, None)
        or getattr(model, "_cp_plan", None)
        or next(filter(None, derived), None)
    )
    if not own:
        raise ValueError(
            f"{type(model).__name__} has no cp_plan. Pass plan=TransformerMetadata(cp_plan=...), "
            "which says where its sequence is split."
        )
    return context.parse_cp_plan(own)
