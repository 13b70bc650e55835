"""The override of ``scaled_dot_product_attention`` for sharded inputs. All tensors are local."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backendmap._compat.autograd import in_custom_function, saved_tensors_hooks
from backendmap.distributed import rng
from backendmap.parallel.context import gradients, seq_collectives
from backendmap.parallel.context.attention import masks, ring
from backendmap.parallel.context.attention.args import AttentionArgs
from backendmap.parallel.context.attention.registry import AttentionConfig, AttentionRegistry
from backendmap.parallel.context.seq_dim import SeqDim, read_seq_dim, set_seq_dim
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
    qkv = query, key, value
    q_seq_dim, k_seq_dim, v_seq_dim = seq_dims = [read_seq_dim(each) for each in qkv]
    mask_seq_dim = None if attn_mask is None else read_seq_dim(attn_mask)
    cp_state = next(seq_dim for seq_dim in (*seq_dims, mask_seq_dim) if seq_dim).layout.cp_state
    if in_custom_function() and saved_tensors_hooks():
        # The recomputation may get untagged tensors, and nothing would compare the two passes.
        raise ContextParallelError(
            "it runs in a reentrant activation checkpoint whose inputs pass through saved-tensor "
            "hooks, as in offloading or a Block of BMTrain. Pass it use_reentrant=False."
        )
    if q_seq_dim and q_seq_dim == k_seq_dim == v_seq_dim and q_seq_dim.dim < query.dim() - 2:
        _check_batched(qkv, attn_mask, q_seq_dim)
        with cp_state.rng_tracker.opened(query.device):
            out = functional.scaled_dot_product_attention(
                *qkv, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        return set_seq_dim(out, q_seq_dim)

    queries, keys, values = (
        _get_layout(*pair, cp_state) for pair in zip(qkv, seq_dims, strict=True)
    )
    if keys != values:
        raise ContextParallelError("its keys and values hold different tokens. Split both alike.")
    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in qkv)
    outer, (q, k, v) = _to_four_dims(query, key, value, enable_gqa)
    mask = None if attn_mask is None else _prepare_mask(attn_mask, outer, queries, keys)
    width, scale = v.shape[3], q.shape[3] ** -0.5 if scale is None else scale
    if mask is not None:
        offsets = masks.hidden_row_offsets(mask, queries.global_length, is_causal)
        if offsets is not None:
            mask, (q, k, v) = mask - offsets, _cancel_drowned_scores(q, k, v, offsets, queries)
    args = AttentionArgs(
        cp_state.group,
        queries.held,
        keys.owned if k_seq_dim else keys.held,
        bool(is_causal),
        mask,
        scale,
        dropout_p,
        _draw_seed(cp_state, q.device) if dropout_p else 0,
    )
    with torch.autocast(device, enabled=False):
        if k_seq_dim is None:
            out = ring.ring_attention(q, k, v, args, [cp_state.group.rank])
        else:
            kind = "causal" if is_causal else "none"
            kind = kind if mask is None else "keys" if mask.shape[2] == 1 else "pairs"
            sizes = (
                cp_state.group.size,
                q.shape[1],
                k.shape[1],
                kind,
                device,
                cp_state.ranks_per_node,
            )
            k, v = (
                seq_collectives.owned_tokens(k, k_seq_dim, 2),
                seq_collectives.owned_tokens(v, k_seq_dim, 2),
            )
            out = _get_implementation(cp_state.attention, *sizes)(q, k, v, args)
    out = out[..., :width] if width < out.shape[3] else out
    out = out.reshape(*outer, *out.shape[2:])
    if q_seq_dim:
        return set_seq_dim(out, SeqDim(out.dim() - 2, queries))
    cp_state.mark_combined()
    return gradients.count_once(out, cp_state.group)


def _cancel_drowned_scores(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, queries: SeqLayout
) -> tuple[Tensor, Tensor, Tensor]:
    """Make a row's scores zero where adding its offset rounds them away, and keep their gradient.

    In one process, such a row averages all values. Here, twice the features subtract the scores.
    """
    is_drowned = offsets < -64 / torch.finfo(torch.promote_types(q.dtype, torch.float32)).eps
    if not is_drowned.any():
        return q, k, v
    if is_drowned.shape[2] > 1:
        held = queries.held[queries.cp_state.group.rank]
        is_drowned = is_drowned.index_select(2, seq_collectives.positions(held, q.device))
    return (
        torch.cat([q, q.detach().where(is_drowned, 0).neg()], 3),
        torch.cat([k, k.detach()], 3),
        functional.pad(v, (0, k.shape[3])),  # The fused kernels want one width.
    )


@lru_cache(maxsize=256)
def _get_implementation(name: str, *values: Any) -> Any:
    config = AttentionConfig(**dict(zip(AttentionConfig.model_fields, values, strict=True)))
    return AttentionRegistry.instantiate_config(ConfigBundle(name, config))


def _draw_seed(cp_state: CPState, device: torch.device) -> int:
    with cp_state.rng_tracker.opened(device):
        return rng.draw_seed(device)


def _get_layout(tensor: Tensor, seq_dim: SeqDim | None, cp_state: CPState) -> SeqLayout:
    if seq_dim is None:
        return SeqLayout((Segment(tensor.shape[-2], False),), cp_state)
    if seq_dim.dim != tensor.dim() - 2 or not seq_dim.is_unmerged(tensor):
        raise ContextParallelError(
            f"it attends along dimension {tensor.dim() - 2}, which is not the sharded sequence "
            "alone. Check the cp_plan's split_dim."
        )
    return seq_dim.layout


def _check_batched(qkv: tuple[Tensor, ...], mask: Tensor | None, seq_dim: SeqDim) -> None:
    """Check the mask if the tokens are a batch dimension, as when pixels attend over frames."""
    dim = -1 if mask is None else seq_dim.dim + mask.dim() - qkv[0].dim()
    fits = mask is None or read_seq_dim(mask) == seq_dim._replace(dim=dim)
    is_shared = mask is not None and not read_seq_dim(mask) and (dim < 0 or mask.shape[dim] == 1)
    if len({each.dim() for each in qkv}) > 1 or not (fits or is_shared):
        raise ContextParallelError(
            "its batch is sharded, and its mask is not sharded alike. Have the cp_plan split the "
            "mask too, or pass one that broadcasts over the batch."
        )


def _to_four_dims(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Any, list[Tensor]]:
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
    operands = []
    for each, own in ((q, heads), (k, kv_heads), (v, kv_heads)):
        each = each if each.stride(-1) == 1 else each.contiguous()
        operands.append(each.expand(*batch, own, -1, -1).flatten(0, -4))
    return (*batch, heads)[len(batch) + 3 - dims :], operands


def _prepare_mask(
    mask: Tensor, outer: tuple[int, ...], queries: SeqLayout, keys: SeqLayout
) -> Tensor:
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
