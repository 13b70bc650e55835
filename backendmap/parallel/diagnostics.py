"""Warnings about weights that stay replicated, and about code that was not validated."""

from __future__ import annotations

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from torch import nn

from backendmap.core import dispatch, fqn
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed import state
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import traversal
from backendmap.model.storage import ParamRef
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.resolve import LEFT_OUT, ResolvedPlan
from backendmap.parallel.tensor.apply import tensor_partitions
from backendmap.parallel.tensor.bound_plan import is_too_few

_MAX_WHOLE_SHARE, _MIN_SHOWN_SHARE = 0.2, 0.01
_SHOWN_REASONS, _SHOWN_NAMES = 4, 3


def warn_about_sharding(
    model: nn.Module,
    dims: ParallelDims,
    resolved: ResolvedPlan | None,
    experts: Sequence[ExpertLayer] = (),
) -> None:
    """Warn of each validation run that failed, and once of the weights that stay replicated.

    Args:
        resolved: the tensor-parallel plan, if there is one.
        experts: the layers whose experts ``ep`` places.
    """
    sentences = list(resolved.warnings) if resolved else []
    whole = _find_whole(model, dims, resolved, experts) if resolved or experts else {}
    share = _describe_share(model, whole)
    linears = _describe_linears(resolved, share) if resolved else ""
    if share or linears:
        sentences.append(f"{share} {linears}".strip())
    for sentence in sentences if state.rank() == 0 else ():
        warnings.warn(sentence, stacklevel=4)


def _find_whole(
    model: nn.Module,
    dims: ParallelDims,
    resolved: ResolvedPlan | None,
    experts: Sequence[ExpertLayer],
) -> dict[ParamRef, str]:
    """Return the reason for each weight that neither ``tp`` nor ``ep`` shards."""
    sharded = {layer.path(name) for layer in experts for name in (*layer.tensors, *layer.members)}
    if resolved is not None:
        partitions = tensor_partitions(resolved.bound_plan, resolved.model_info, dims.size("tp"))
        sharded |= {name for name, _, _ in partitions}
    elif dims.size("dp") > dims._dp_replicate or dims.backend != NATIVE_BACKEND:
        return {}  # Data parallelism shards all the rest.
    return {
        refs[0]: _get_reason(refs[0], resolved.bound_plan.replicated)
        if resolved
        else "ep places only experts, and tp or dp would shard the rest"
        for refs in _base_weights(model)
        if not any(name in sharded for ref in refs for name in fqn.with_parents(ref.path))
    }


def _base_weights(model: nn.Module) -> list[list[ParamRef]]:
    """Return the references to each parameter that is not an adapter's."""
    refs = [ref for ref in traversal.parameter_refs(model) if not ref.is_adapter]
    return list(traversal.refs_by_tensor(refs).values())


def _get_reason(ref: ParamRef, reasons: Mapping[str, str]) -> str:
    if ref.piece()._codec is not None:
        return "it is quantised"
    if known := next(filter(None, map(reasons.get, fqn.with_parents(ref.path))), None):
        return known
    if hasattr(ref.layer, "kernel_size"):
        return "convolutions are not sharded"
    if len(ref.piece().shape) < 2:
        return "norms and the like are not sharded"
    if dispatch.kind_of(ref.layer) in ("linear", "embedding"):
        return LEFT_OUT
    return "it belongs to no linear, embedding or expert"


def _describe_share(model: nn.Module, whole: dict[ParamRef, str]) -> str:
    """Say which weights stay whole and why, or nothing if they are few."""
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    for ref, reason in whole.items():
        name = ref.path.removesuffix(".weight").removesuffix(".bias")
        sizes[reason][fqn.wildcard_indices(name)] += math.prod(ref.piece().shape)
    total = sum(math.prod(refs[0].piece().shape) for refs in _base_weights(model)) if whole else 0
    by_reason = Counter({reason: names.total() for reason, names in sizes.items()})
    if by_reason.total() <= _MAX_WHOLE_SHARE * total:
        return ""
    sentences = [f"{by_reason.total() / total:.0%} of the weights stay whole on every rank."]
    for reason, size in by_reason.most_common(_SHOWN_REASONS):
        if size < _MIN_SHOWN_SHARE * total and sentences[1:]:
            break
        names = [name for name, _ in sizes[reason].most_common()]
        more = f" and {len(names) - _SHOWN_NAMES} more" if names[_SHOWN_NAMES:] else ""
        shown = ", ".join(names[:_SHOWN_NAMES])
        sentences.append(f"{size / total:.0%} in {shown}{more}: {reason.removesuffix('.')}.")
    return " ".join(sentences)


def _describe_linears(resolved: ResolvedPlan, said: str) -> str:
    """Name the linears that unexpectedly stay replicated, unless their reason has been ``said``."""
    bound_plan = resolved.bound_plan
    # If no block is sharded, any replicated linear is a surprise, unless the plan asks for that.
    has_blocks = any(name not in bound_plan.standalone for name, _ in bound_plan.styles())
    report_all = not has_blocks and not (
        bound_plan.standalone and LEFT_OUT in bound_plan.replicated.values()
    )
    linears = [
        name
        for name, reason in bound_plan.replicated.items()
        if (report_all or is_too_few(reason)) and not resolved.model_info.is_a(name, "embedding")
    ]
    if not linears or bound_plan.replicated[linears[0]] in said:
        return ""
    return (
        f"{len(linears)} layers stay replicated on every rank, such as "
        f"{fqn.display_name(linears[0])}: {bound_plan.replicated[linears[0]]}."
    )
