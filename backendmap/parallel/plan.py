"""Parallel plans as data, their JSON files, and the registry of plans by model class."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

from torch import nn

from backendmap.core import config_files
from backendmap.core.imports import (
    get_if_imported,
    is_lazy_export,
    isinstance_by_name,
    qualified_name,
)
from backendmap.core.messages import point_out_misspelling
from backendmap.core.paths import expand_home
from backendmap.model import traversal
from backendmap.model.integration import get_integrations
from backendmap.parallel.context import plan as context
from backendmap.parallel.context.plan import cp_plan_from_json, cp_plan_to_json
from backendmap.parallel.tensor import schema

# Format 2 has a cp_plan, and format 3 the styles of experts and of MultiheadAttention. A plan is
# written in the lowest that fits it.
FORMATS = (1, 2, 3)
MAX_FILE_MIB = 4

# The last is what `backendmap plan --json` adds.
_KEYS = ["format", "cp_plan", "tp_plan", "replicated", "costs"]


@dataclass(frozen=True)
class TransformerMetadata:
    """How a model is sharded, as data. `ParallelPlan` is another name for this class.

    Attributes:
        cp_plan: maps patterns of module names to the tensors that context parallelism shards or
            gathers there.
        tp_plan: maps patterns of module names to tensor-parallel styles, which
            docs/reference/plans.md lists.
        replicated: maps patterns to the reason why `infer_plan` left those layers replicated.

    Raises:
        ValueError: an entry is malformed, or names an unknown style.
        TypeError: a plan is not a mapping, or a pattern is not a string.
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
        """Write the plan as JSON, with one line for each pattern.

        Args:
            path: the file to write. An existing one is replaced, or kept if the write fails.

        Raises:
            OSError: the file cannot be written.
        """
        text = ",\n  ".join(
            f'"{key}": {_format_table(value)}' for key, value in plan_to_json(self).items()
        )
        from backendmap.checkpoint.io import atomic

        atomic.replace_file(expand_home(path), f"{{\n  {text}\n}}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> TransformerMetadata:
        """Read a plan from a JSON file.

        Args:
            path: a file that `save` wrote, or one that holds just a `tp_plan`.

        Returns:
            The plan.

        Raises:
            ValueError: the file is not a valid plan, is too large or has a newer format.
            OSError: the file cannot be read.
        """
        file = expand_home(path)
        table = config_files.read_config(file, "JSON", config_files.parse_json, MAX_FILE_MIB)
        try:
            return _from_table(table)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{file}: {error}") from None


# An alias, because reprs and pickles show the name under which the class was released.
ParallelPlan = TransformerMetadata


def plan_to_json(plan: ParallelPlan) -> dict[str, Any]:
    """Return the JSON object that a plan's file holds."""
    cp_fields = {"cp_plan": cp_plan_to_json(plan.cp_plan)} if plan.cp_plan else {}
    tp_fields = {"tp_plan": plan.tp_plan, "replicated": plan.replicated}
    is_third = any(schema.has_style(plan.tp_plan, s) for s in (schema.EXPERTS, schema.ATTENTION))
    number = FORMATS[2 if is_third else bool(plan.cp_plan)]
    return {"format": number, **cp_fields, **tp_fields}


def _from_table(table: Mapping[str, Any]) -> ParallelPlan:
    if context.is_cp_plan(table):
        return ParallelPlan(cp_plan=dict(table))
    named = config_files.normalize_keys(table, _KEYS)
    if named.keys().isdisjoint(["format", "tp_plan", "cp_plan"]):
        # A module may have such a name too, but its value is a style.
        sections = (key for key, value in table.items() if not schema.may_be_style(value))
        if hint := point_out_misspelling(["tp_plan", "cp_plan"], sections):
            raise ValueError(f'"tp_plan" and "cp_plan" are missing.{hint}')
        return ParallelPlan(tp_plan=dict(table))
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
    cp_plan = named.get("cp_plan", {})
    if not (isinstance(cp_plan, Mapping) and context.is_cp_plan(cp_plan)):
        cp_plan = cp_plan_from_json(_with_integers(cp_plan))
    return ParallelPlan(
        dict(cp_plan), named.get("tp_plan", {}), replicated=named.get("replicated", {})
    )


def _with_integers(value: Any) -> Any:
    """Return a JSON value with 2 for each 2.0. All numbers in a ``cp_plan`` are integers."""
    if isinstance(value, Mapping):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return config_files.as_integer(value)


def _format_table(table: Mapping[str, Any] | int) -> str:
    if isinstance(table, int):
        return str(table)
    rows = (f"\n    {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    return f"{{{','.join(rows)}\n  }}" if table else "{}"


class TransformerRegistry:
    """The default plans, by model class, that `parallelize` and `verify` use when given none."""

    _plans: ClassVar[dict[type | str, ParallelPlan]] = {}

    @classmethod
    def register(cls, model_class: type | str, metadata: ParallelPlan) -> None:
        """Make a plan the default for a class and its subclasses, in place of any earlier one.

        Args:
            model_class: the class, or its dotted name, which is not imported.
            metadata: the plan.

        Raises:
            TypeError: `metadata` is not a `ParallelPlan`, or `model_class` is not a class or a
                string.
            ValueError: the dotted name is malformed.
        """
        if not isinstance(metadata, ParallelPlan):
            raise TypeError(
                f"Expected a ParallelPlan, found {type(metadata).__name__}. "
                "Wrap a dict as ParallelPlan(tp_plan=...)."
            )
        key = model_class if isinstance(model_class, type) else qualified_name(model_class)
        cls._plans.pop(key, None)
        cls._plans[key] = metadata

    @classmethod
    def get(cls, model_class: type | str) -> ParallelPlan:
        """Return the plan that is registered for a class.

        Args:
            model_class: the class, or its dotted name, which is not imported.

        Returns:
            The plan of the class, or of its nearest base that has one.

        Raises:
            ValueError: no plan is registered for the class or its bases.
            TypeError: `model_class` is not a class or a string.
        """
        found = cls._find(model_class)
        if found is None:
            raise ValueError(
                f"{qualified_name(model_class)} is not registered. Register a plan for it with "
                "TransformerRegistry.register(), or derive one with infer_plan()."
            )
        return found

    @classmethod
    def _find(cls, model_class: type | str) -> ParallelPlan | None:
        plans = [*_builtin_plans().items(), *cls._plans.items()]
        if not isinstance(model_class, type):
            path = qualified_name(model_class)
            imported = get_if_imported(path)
            return cls._find(imported) if isinstance(imported, type) else dict(plans).get(path)
        for base in model_class.__mro__:
            for key, metadata in reversed(plans):
                if key is base or (isinstance(key, str) and _is_path_of(key, base)):
                    return metadata
        return None


@cache
def _builtin_plans() -> dict[str, ParallelPlan]:
    found = (each.registered_cp_plans().items() for each in get_integrations())
    return {path: ParallelPlan(plan) for plans in found for path, plan in plans}


def _is_path_of(path: str, cls: type) -> bool:
    return path == qualified_name(cls) or get_if_imported(path) is cls or is_lazy_export(path, cls)


def as_plan(plan: object) -> ParallelPlan | None:
    """Convert a ``plan`` argument, which may be a dict or a path, to a `ParallelPlan` or None."""
    if plan is None or isinstance(plan, ParallelPlan):
        return plan
    if isinstance(plan, Mapping):
        return _from_table(plan)
    if isinstance(plan, str | os.PathLike):
        return ParallelPlan.load(plan)
    raise TypeError(
        "Expected the plan as a ParallelPlan, a dict of patterns to styles or the path of "
        f"a JSON file, found {type(plan).__name__}."
    )


def get_tp_plan(plan: object, model_class: type) -> ParallelPlan | None:
    """Return the given or registered plan with the ``tp_plan`` to use; None if it is inferred."""
    found = as_plan(plan)
    if found is not None and (found.tp_plan or not found.cp_plan):
        return found
    registered = TransformerRegistry._find(model_class)
    return registered if registered and registered.tp_plan else None


def get_cp_plan(plan: object, model: nn.Module) -> context.CPPlan:
    """Return the given, registered or built-in ``cp_plan``, or raise if there is none."""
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
            f"{type(model).__name__} has no cp_plan. Pass plan=ParallelPlan(cp_plan=...), "
            "which says where its sequence is split."
        )
    return context.parse_cp_plan(own)
