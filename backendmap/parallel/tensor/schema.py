"""The styles of a tp_plan, as they are written and as they are checked."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from backendmap.core.messages import format_choices
from backendmap.registry.config import StrictModel, validate_config


def _word(value: object) -> object:
    is_text = isinstance(value, str)
    return "_".join(str(value).lower().replace("-", " ").split()) if is_text else value


Word = BeforeValidator(_word)
Count = Annotated[int, Field(gt=0)]
Dim = Annotated[int, Field(ge=0)]
ShardBy = Annotated[Literal["heads", "kv_heads", "shared"], Word]
Segments = list[tuple[Count, ShardBy]]
# How a dimension is dealt out: all of it one way, or as segments of these lengths.
Shares = ShardBy | Segments
Scaling = (
    Annotated[Literal["heads", "kv_heads", "heads_per_kv_head"], Word] | list[ShardBy] | Segments
)
ArgumentBy = Annotated[Literal["heads", "kv_heads", "batch_and_heads", "shared"], Word]


class StyleSpec(StrictModel):
    style: str


class FusedSpec(StyleSpec):
    segments: list[Count] | None = None


class BlockSpec(StyleSpec):
    """A row layer, and what its block needs. Names are relative to the block's module.

    With no ``columns``, all of that is still to be found.
    """

    up: Count = 1
    heads: Count | None = None
    kv_heads: Count | None = None
    columns: dict[str, Shares] = Field(default_factory=dict)
    inner: list[str] = Field(default_factory=list)
    sizes: dict[str, Scaling] = Field(default_factory=dict)
    tensors: dict[str, tuple[Dim, Shares]] = Field(default_factory=dict)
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


COLUMNS = ("column", "fused_column", "interleaved_column")
_STYLES: dict[str, type[StyleSpec]] = {
    "column": StyleSpec,
    "fused_column": FusedSpec,
    "interleaved_column": StyleSpec,
    "row": BlockSpec,
    "embedding": StyleSpec,
    "head": StyleSpec,
    "replicated": StyleSpec,
}
_OF_TRANSFORMERS = {
    "colwise": "column",
    "unit_colwise": "column",
    "packed_colwise": "fused_column",
    "rowwise": "row",
    "unit_rowwise": "row",
    "rowwise_split_input": "row",
    "rowwise_rep": "row",
    "colwise_gather_output": "head",
    "colwise_rep": "head",
    "embedding_rowwise": "embedding",
}
# What these ask for is found from the dataflow, or belongs to experts, which stay whole.
_PASSED_OVER = (
    "all_reduce",
    "embedding_colwise",
    "ep_router",
    "grouped_gemm",
    "local_params",
    "mla_kv_a_proj",
    "moe_tp_experts",
    "packed_rowwise",
    "replicate",
    "replicated_with_grad_allreduce",
    "sequence_parallel",
)
_OF_TRANSFORMERS |= dict.fromkeys(_PASSED_OVER, "replicated")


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
        found[pattern.strip()] = _style(value, f"tp_plan[{pattern!r:.200}]")
    return found


def _style(value: object, where: str) -> StyleSpec:
    given = value if isinstance(value, Mapping) else {"style": value}
    fields = {str(_word(key)): entry for key, entry in given.items()}
    if len(fields) < len(given):
        raise ValueError(f"{where}: two keys differ only in case or spaces. Remove one.")
    name = _word(fields.get("style"))
    if not isinstance(name, str) or (name := _OF_TRANSFORMERS.get(name, name)) not in _STYLES:
        raise ValueError(
            f"{where}: {fields.get('style')!r:.80} is no style. {format_choices(name, list(_STYLES))}"
        )
    style = validate_config(_STYLES[name], {**fields, "style": name}, where)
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
    """Return the shortest form of a style, in the types of JSON."""
    fields = style.model_dump(mode="json", exclude_defaults=True)
    return fields if len(fields) > 1 else style.style
