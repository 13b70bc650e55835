"""The schema of a tp_plan's entries: parsing them, checking them and writing them as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from backendmap.core.messages import format_choices, point_out_misspelling
from backendmap.model.integration import get_integrations
from backendmap.parallel.tensor.styles import REPLICATED, STYLES, ParallelStyle
from backendmap.registry.config import StrictModel, validate_config
from backendmap.registry.layer_configs import Integer

# The style of a module that runs a layer of experts.
EXPERTS = "experts"
# That of an nn.MultiheadAttention.
ATTENTION = "multihead_attention"


def _normalize_word(value: object) -> object:
    is_text = isinstance(value, str)
    return "_".join(str(value).lower().replace("-", " ").split()) if is_text else value


Word = BeforeValidator(_normalize_word)
Count = Annotated[Integer, Field(gt=0)]
Dim = Annotated[Integer, Field(ge=0)]
ShardBy = Annotated[Literal["heads", "kv_heads", "shared"], Word]
Segments = list[tuple[Count, ShardBy]]
# How a dimension is sharded: all of it one way, or as segments of these lengths.
DimSharding = ShardBy | Segments
Scaling = (
    Annotated[Literal["heads", "kv_heads", "heads_per_kv_head"], Word] | list[ShardBy] | Segments
)
ArgumentBy = Annotated[Literal["heads", "kv_heads", "batch_and_heads", "shared"], Word]


class StyleSpec(StrictModel):
    """One entry of a ``tp_plan``. ``style`` is a key of ``STYLES``, "replicated" or one above."""

    style: str

    def get_style(self) -> type[ParallelStyle]:
        return STYLES[self.style]

    @property
    def is_experts(self) -> bool:
        # A style that the user has registered under this name keeps its meaning.
        return self.style == EXPERTS and EXPERTS not in STYLES

    @property
    def is_attention(self) -> bool:
        return self.style == ATTENTION and ATTENTION not in STYLES


class FusedSpec(StyleSpec):
    """A fused column layer. ``segments``, if given, are their lengths or proportions."""

    segments: list[Count] | None = None


class BlockSpec(StyleSpec):
    """A row-parallel layer, and what its block needs. Names are relative to the block's module.

    With no ``columns``, the other fields are still to be inferred.
    docs/reference/plans.md describes each.
    """

    up: Count = 1
    heads: Count | None = None
    kv_heads: Count | None = None
    columns: dict[str, DimSharding] = Field(default_factory=dict)
    inner: list[str] = Field(default_factory=list)
    sizes: dict[str, Scaling] = Field(default_factory=dict)
    tensors: dict[str, tuple[Dim, DimSharding]] = Field(default_factory=dict)
    shared: list[str] = Field(default_factory=list)
    gathered: dict[str, Segments] = Field(default_factory=dict)
    arguments: dict[str, tuple[Dim, ArgumentBy | Segments]] = Field(default_factory=dict)
    reshapes: dict[str, Dim] = Field(default_factory=dict)

    @field_validator("columns", "sizes", "tensors", "gathered", "arguments", "reshapes")
    @classmethod
    def _strip_keys(cls, table: dict[str, Any]) -> dict[str, Any]:
        return {key.strip(): value for key, value in table.items()}

    @field_validator("inner", "shared")
    @classmethod
    def _strip(cls, names: list[str]) -> list[str]:
        return [name.strip() for name in names]


# The styles that take further fields.
_SPECS: dict[str, type[StyleSpec]] = {"fused_column": FusedSpec, "row": BlockSpec}


def parse_tp_plan(tp_plan: object) -> dict[str, StyleSpec]:
    """Return each pattern's style, or raise an error that names the faulty entry."""
    if not isinstance(tp_plan, Mapping):
        raise TypeError(
            f"Expected tp_plan to map patterns to styles, found {type(tp_plan).__name__}."
        )
    found: dict[str, StyleSpec] = {}
    for pattern, value in tp_plan.items():
        if not isinstance(pattern, str):
            raise TypeError(f"Expected a pattern of module names as text, found {pattern!r:.80}.")
        if pattern.strip() in found:
            raise ValueError(f"The pattern {pattern.strip()!r:.200} comes twice. Remove one.")
        found[pattern.strip()] = _parse_style(value, f"tp_plan[{pattern!r:.200}]")
    return found


def may_be_style(value: object) -> bool:
    """Whether a value has the form of a ``tp_plan``'s entry: a name, or a table with "style"."""
    return not isinstance(value, Mapping) or "style" in map(_normalize_word, value)


def has_style(tp_plan: Mapping[str, Any], style: str) -> bool:
    """Whether a plan names this style, not by an alias, and no registered style has its name."""
    tables = (v if isinstance(v, Mapping) else {"style": v} for v in tp_plan.values())
    names = (value for t in tables for key, value in t.items() if _normalize_word(key) == "style")
    return style not in STYLES and style in map(_normalize_word, names)


def _parse_style(value: object, where: str) -> StyleSpec:
    given = value if isinstance(value, Mapping) else {"style": value}
    fields = {str(_normalize_word(key)): entry for key, entry in given.items()}
    if len(fields) < len(given):
        raise ValueError(f"{where}: two keys differ only in case or spaces. Remove one.")
    if "style" not in fields:
        hint = point_out_misspelling(["style"], given) or " Add it."
        raise ValueError(f'{where}: "style" is missing.{hint}')
    name = _normalize_word(fields["style"])
    known = [*STYLES, REPLICATED, EXPERTS, ATTENTION]
    for integration in get_integrations():
        if isinstance(name, str) and name not in known:
            name = integration.style_aliases.get(name, name)
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"{where}: {fields['style']!r:.80} is no style. {format_choices(name, known)}"
        )
    style = validate_config(_SPECS.get(name, StyleSpec), {**fields, "style": name}, where)
    if (
        isinstance(style, BlockSpec)
        and not style.columns
        and (extra := spec_to_json(style)) != "row"
    ):
        raise ValueError(
            f'{where}: {", ".join(list(extra)[1:])} needs "columns" too. Write just "row" to have '
            "the rest found, or start from the plan that infer_plan() gives."
        )
    return style


def spec_to_json(style: StyleSpec) -> Any:
    """Return the shortest form of a style, as a JSON value."""
    fields = style.model_dump(mode="json", exclude_defaults=True)
    return fields if len(fields) > 1 else style.style
