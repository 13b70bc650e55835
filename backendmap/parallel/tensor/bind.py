"""Matching a tp_plan's patterns with a model's layers, and the checks that need no trace."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from backendmap.core import fqn
from backendmap.core.fqn import PlanError, wildcard_indices
from backendmap.core.messages import suggest
from backendmap.model.integration import get_integration
from backendmap.model.traversal import join_name
from backendmap.parallel.tensor import attr_patch, schema, styles
from backendmap.parallel.tensor.bound_plan import TPBlock
from backendmap.parallel.tensor.head_partition import Segments, get_segments, match_segments
from backendmap.parallel.tensor.model_info import ModelInfo
from backendmap.parallel.tensor.schema import FusedSpec, StyleSpec


def bind_tp_plan(tp_plan: Mapping[str, Any], model_info: ModelInfo) -> dict[str, StyleSpec]:
    """Return the style of each layer that the plan shards, by the layer's first name."""
    model = model_info.modules[""]
    shipped, prefix = (
        get_integration(model).shipped_tp_plan(model),
        get_integration(model).base_model_prefix(model),
    )
    names = {**dict.fromkeys(model_info.shapes), **model_info.aliases}
    found: dict[str, tuple[str, StyleSpec]] = {}
    for pattern, style in schema.parse_tp_plan(tp_plan).items():
        matches = fqn.match_pattern(pattern, names) or fqn.match_pattern(
            join_name(prefix, pattern), names
        )
        # transformers has one plan for all the variants of a model.
        is_builtin = pattern in shipped and shipped[pattern] == tp_plan.get(pattern)
        if not matches and not is_builtin:
            known = list(dict.fromkeys(map(wildcard_indices, model_info.layers)))
            raise ValueError(
                f"The pattern {pattern!r:.200} matches no module of {type(model).__name__}. "
                f"* stands for one whole segment of a name.{suggest(pattern, known)}"
            )
        for name in (model_info.aliases.get(match, match) for match in matches):
            if is_builtin and name not in model_info.layers and not style.is_experts:
                continue  # Such as the experts' weights, which follow the style of their module.
            other, earlier = found.setdefault(name, (pattern, style))
            if earlier != style:
                if pattern.count("*") == other.count("*"):
                    raise ValueError(
                        f"The patterns {other!r} and {pattern!r} give {name} different styles. "
                        "Remove one, or spell one out: the pattern with fewer * wins."
                    )
                if pattern.count("*") < other.count("*"):
                    found[name] = pattern, style
    specs = {name: style for name, (_, style) in found.items() if style.style != styles.REPLICATED}
    experts = {name: specs.pop(name) for name, style in list(specs.items()) if style.is_experts}
    specs = {
        name: style if style.is_attention else _check_kind(name, style, model_info)
        for name, style in specs.items()
        # transformers gives the experts' weights styles too.
        if name in model_info.modules or fqn.parent_name(name) not in experts
    }
    return _add_tied_layers(specs, set(found), model_info) | experts


def _check_kind(name: str, style: StyleSpec, model_info: ModelInfo) -> StyleSpec:
    if name in model_info.unsupported:
        raise PlanError(
            name, f"it cannot be sharded, because {model_info.unsupported[name]}. Leave it out."
        )
    if name not in model_info.layers:
        found = type(model_info.modules[name]).__name__ if name in model_info.modules else "tensor"
        where = fqn.display_name(name)
        hint = f'Use "{schema.ATTENTION}".' if found == "MultiheadAttention" else "Name one."
        raise ValueError(f"{where}: expected a linear or an embedding, found a {found}. {hint}")
    kind = model_info.layers[name].kind
    if kind == "embedding" and style.style == "row":
        return StyleSpec(style="embedding")  # As torch calls it.
    if kind != style.get_style().kind:
        hint = 'Use "embedding".' if kind == "embedding" else 'Use "column", "row" or "head".'
        raise PlanError(name, f'the style "{style.style}" does not suit this {kind}. {hint}')
    return style


def _add_tied_layers(
    specs: dict[str, StyleSpec], named: set[str], model_info: ModelInfo
) -> dict[str, StyleSpec]:
    """Shard a tied head and embedding alike, if the plan names either."""
    for name, style in list(specs.items()):
        for other in model_info.tied_layers(name):
            layer = model_info.layers.get(other)
            alike = layer is not None and layer.transposed == model_info.layers[name].transposed
            other_style = specs.get(other, style if other not in named else None)
            by_rows = _can_be_tied(style) and _can_be_tied(other_style)
            if layer is None or not alike or not by_rows:
                raise PlanError(
                    name,
                    f'it is tied to {other}, and tied layers are sharded only as "embedding" and '
                    '"head". Give them those styles, or leave both out.',
                )
            if other not in specs or specs[other].get_style()._is_column:
                specs[other] = StyleSpec(style=styles.get_default_style(layer.kind)._name)
    return specs


def _can_be_tied(spec: StyleSpec | None) -> bool:
    """Whether the style shards the weight's rows as one segment, as an embedding's does."""
    if spec is None:
        return False
    style = spec.get_style()
    return style is styles.ColwiseParallel or (style.shard_dim == 0 and not style._is_column)


def check_column(name: str, style: StyleSpec | None, segments: Segments, row: str) -> None:
    """Raise unless a column layer's style matches the segments that its block needs."""
    lengths = [size for size, _ in segments]
    if style is None and all(by == "shared" for _, by in segments):
        return
    if style is None or not style.get_style()._is_column:
        raise PlanError(name, f'it feeds the row layer {row}. Give it the style "column".')
    if len(lengths) > 1 and not isinstance(style, FusedSpec):
        raise PlanError(
            name,
            f"its output is fused of segments of {lengths} features, and an unfused column would "
            'give a rank the wrong slices of them. Use the style "fused_column".',
        )
    given = style.segments if isinstance(style, FusedSpec) else None
    # They may be given as proportions.
    if given and not match_segments([n * sum(lengths) // sum(given) for n in given], segments):
        raise PlanError(name, f"its segments are {lengths}, not {given}. Correct the plan.")


def check_block(block: TPBlock, specs: Mapping[str, StyleSpec], model_info: ModelInfo) -> None:
    """Raise unless everything that a block's spec names exists, and divides as the spec says."""
    spec, stale = block.spec, "The plan may be for another model; infer it again."
    if block.width % block.heads or block.heads % (spec.kv_heads or 1):
        cause = f"{block.width} features are not {block.heads} heads in {spec.kv_heads or 1} groups"
        raise PlanError(block.row, f"{cause}. {stale}")
    if spec.up > len(block.row.split(".")) or not block.row:
        raise PlanError(block.row, f'"up" leads out of the model. {stale}')
    head_partition = block.partition_heads(1)

    def require(holds: object, name: str, what: str) -> None:
        if not holds:
            raise PlanError(block.row, f"{block.path(name)!r:.200} is not {what}. {stale}")

    def divides(shard_by: Any, size: int) -> bool:
        segments = get_segments(shard_by, size)
        is_total = sum(length for length, _ in segments) == size
        return is_total and all(length % head_partition.count(by) == 0 for length, by in segments)

    for name, shard_by in spec.columns.items():
        path = block.path(name)
        require(model_info.is_a(path, "linear") and path != block.row, name, "a shardable linear")
        size = model_info.layers[path].shape[0]
        require(divides(shard_by, size), name, f"made of {shard_by!r:.200}")
        check_column(path, specs.get(path), get_segments(shard_by, size), block.row)
    for name in spec.inner:
        require(name in spec.columns, name, "one of the columns")
    for name, (dim, shard_by) in spec.tensors.items():
        shape = model_info.shapes.get(block.path(name), ())
        require(dim < len(shape) and divides(shard_by, shape[dim]), name, "a tensor of such heads")
    for name in spec.shared:
        require(block.path(name) in model_info.shapes, name, "a parameter")
    for name, segments in spec.gathered.items():
        total = sum(size for size, _ in segments)
        require(block.path(name) in model_info.norms and divides(segments, total), name, "a norm")
        for inside in (*spec.sizes, *spec.tensors):
            require(not fqn.is_within(inside, name), inside, f"shardable: {name} is replicated")
    for name, (_, by) in spec.arguments.items():
        if not isinstance(by, str):
            require(divides(by, sum(size for size, _ in by)), name, "made of such heads")
    for name, scaling in spec.sizes.items():
        value = attr_patch.get_attr(model_info.modules[block.owner], name)
        require(
            attr_patch.is_scalable(value, scaling, head_partition),
            name,
            f"a size that follows {scaling}",
        )
