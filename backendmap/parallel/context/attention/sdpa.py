"""From the arguments of ``scaled_dot_product_attention`` to a task. All tensors are plain."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backendmap._compat.autograd import in_custom_function, saved_tensors_hooks
from backendmap.parallel.context import seq_collectives, seq_dim
from backendmap.parallel.context.attention import masks, ring
from backendmap.parallel.context.attention.args import AttentionArgs
from backendmap.parallel.context.attention.registry import AttentionConfig, AttentionRegistry
from backendmap.parallel.context.seq_dim import SeqDim
from backendmap.parallel.context.seq_layout import Segment, SeqLayout
from backendmap.parallel.context.state import ContextParallelError, CPState
from backendmap.registry.config import ConfigBundle


def context_parallel_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Collective: return the output for this rank's queries."""
    given = query, key, value
    of_q, of_k, of_v = axes = [seq_dim.read_seq_dim(each) for each in given]
    of_mask = None if attn_mask is None else seq_dim.read_seq_dim(attn_mask)
    cp_state = next(axis for axis in (*axes, of_mask) if axis).tokens.cp_state
    if in_custom_function() and saved_tensors_hooks():
        # Its second pass may get plain tensors, and nothing would compare the two.
        raise ContextParallelError(
            "it runs in a reentrant checkpoint whose inputs pass through saved-tensor hooks, as "
            "in offloading or a Block of BMTrain. Pass the checkpoint use_reentrant=False."
        )
    if of_q and of_q == of_k == of_v and of_q.dim < query.dim() - 2:
        _check_batched(given, attn_mask, of_q)
        with cp_state.fork.opened(query.device):
            out = functional.scaled_dot_product_attention(
                *given, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        return seq_dim.set_seq_dim(out, of_q)

    queries, keys, values = (_tokens(*pair, cp_state) for pair in zip(given, axes, strict=True))
    if keys != values:
        raise ContextParallelError("its keys and values hold different tokens. Split both alike.")
    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in given)
    outer, (q, k, v) = _four_dims(query, key, value, enable_gqa)
    mask = None if attn_mask is None else _mask(attn_mask, outer, queries, keys)
    task = AttentionArgs(
        cp_state.group,
        queries.held,
        keys.owned if of_k else keys.held,
        bool(is_causal),
        mask,
        q.shape[-1] ** -0.5 if scale is None else scale,
        dropout_p,
        _seed(cp_state, q.device) if dropout_p else 0,
    )
    with torch.autocast(device, enabled=False):
        if of_k is None:
            out = ring.ring_attention(q, k, v, task, [cp_state.group.rank])
        else:
            kind = "causal" if is_causal else "none"
            kind = kind if mask is None else "keys" if mask.shape[2] == 1 else "pairs"
            sizes = cp_state.group.size, q.shape[1], k.shape[1], kind, device, cp_state.per_node
            k, v = (
                seq_collectives.owned_tokens(k, of_k, 2),
                seq_collectives.owned_tokens(v, of_k, 2),
            )
            out = _implementation(cp_state.attention, *sizes)(q, k, v, task)
    out = out.reshape(*outer, *out.shape[2:])
    if of_q:
        return seq_dim.set_seq_dim(out, SeqDim(out.dim() - 2, queries))
    cp_state.note_joined()
    return out


@lru_cache(maxsize=256)
def _implementation(name: str, *values: Any) -> Any:
    config = AttentionConfig(**dict(zip(AttentionConfig.model_fields, values, strict=True)))
    return AttentionRegistry.instantiate_config(ConfigBundle(name, config))


def _seed(cp_state: CPState, device: torch.device) -> int:
    with cp_state.fork.opened(device):
        return int(torch.randint(1 << 31, (), device=device))


def _tokens(tensor: Tensor, axis: SeqDim | None, cp_state: CPState) -> SeqLayout:
    if axis is None:
        return SeqLayout((Segment(tensor.shape[-2], False),), cp_state)
    if axis.dim != tensor.dim() - 2 or not axis.is_alone(tensor):
        raise ContextParallelError(
            f"it attends along dimension {tensor.dim() - 2}, and the split tokens are not alone "
            "there. Check the cp_plan's split_dim."
        )
    return axis.tokens


def _check_batched(given: tuple[Tensor, ...], mask: Tensor | None, axis: SeqDim) -> None:
    """The tokens are a dimension of the batch, as in attention over the frames of each pixel."""
    dim = -1 if mask is None else axis.dim + mask.dim() - given[0].dim()
    fits = mask is None or seq_dim.read_seq_dim(mask) == axis._replace(dim=dim)
    is_shared = (
        mask is not None and not seq_dim.read_seq_dim(mask) and (dim < 0 or mask.shape[dim] == 1)
    )
    if len({each.dim() for each in given}) > 1 or not (fits or is_shared):
        raise ContextParallelError(
            "its batch is split, and its mask is not split alike. Have the cp_plan split the mask "
            "too, or pass one that the whole batch shares."
        )


def _four_dims(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Any, list[Tensor]]:
    """Return the output's sizes before the tokens, and the operands with one batch dimension."""
    dims = max(q.dim(), k.dim(), v.dim())
    q, k, v = (each[(None,) * (max(dims, 4) - each.dim())] for each in (q, k, v))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    (kv_heads,) = torch.broadcast_shapes(k.shape[-3], v.shape[-3])
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
    if heads % kv_heads or not (enable_gqa or kv_heads in (1, heads)):
        raise ValueError(
            f"scaled_dot_product_attention got {heads} heads of queries and {kv_heads} of keys, "
            "which must be equal, or with enable_gqa=True a multiple."
        )
    found = []
    for each, own in ((q, heads), (k, kv_heads), (v, kv_heads)):
        each = each if each.stride(-1) == 1 else each.contiguous()
        found.append(each.expand(*batch, own, -1, -1).flatten(0, -4))
    return (*batch, heads)[len(batch) + 3 - dims :], found


def _mask(mask: Tensor, outer: tuple[int, ...], queries: SeqLayout, keys: SeqLayout) -> Tensor:
    axis = seq_dim.read_seq_dim(mask)
    has_rows = not keys.is_split or (axis is not None and axis.dim == 0)
    if mask.dim() == len(outer) == 2 and len(mask) == outer[0] != queries.total and not has_rows:
        # diffusers knows a mask of (batch, keys) by its length, which it takes to be this rank's.
        mask = mask[:, None, None]
    if len(outer) > 2:
        mask = mask[(None,) * (len(outer) + 2 - mask.dim())]
        mask = mask.expand(*outer[:-1], -1, -1, -1).flatten(0, -4)
    elif mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    sizes = torch.Size(outer[:-1]).numel(), *(outer[-1:] or [1])
    if any(own not in (1, size) for own, size in zip(mask.shape, sizes, strict=False)):
        raise ValueError(
            f"A mask of shape {tuple(mask.shape)} does not suit a batch of {sizes[0]} and "
            f"{sizes[1]} heads. Pass (batch, heads, queries, keys), with 1 for what is shared."
        )
    return masks.full_mask(mask, queries, keys)
