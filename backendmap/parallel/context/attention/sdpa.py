"""Attention for sharded inputs: torch's own, and one that also has a soft cap, sinks and a bias."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from backendmap._compat.autograd import in_custom_function, saved_tensors_hooks
from backendmap.distributed import rng
from backendmap.distributed.process_group import SingleRankGroup
from backendmap.parallel.context import gradients, seq_collectives
from backendmap.parallel.context.attention import masks, ring
from backendmap.parallel.context.attention.args import AttentionArgs, Mask
from backendmap.parallel.context.attention.registry import AttentionConfig, AttentionRegistry
from backendmap.parallel.context.seq_dim import SeqDim, read_seq_dim, set_seq_dim
from backendmap.parallel.context.seq_layout import Segment, SeqLayout
from backendmap.parallel.context.state import ContextParallelError, CPState
from backendmap.registry.config import ConfigBundle


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Return grouped-query attention, computed in tiles. Collective if an operand is sharded.

    The scaled scores are capped, then get the bias and the mask. A head's sink joins the softmax.
    """
    if isinstance(mask, masks.LazyMask) and mask.is_causal and not mask.dense and bias is None:
        mask, is_causal = None, True
    given = query, key, value, mask, dropout, is_causal
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "sinks": sinks, "bias": bias}
    if has_torch_function(given[:3]):
        return handle_torch_function(attention, given[:3], *given, **options)
    outer, (q, k, v) = _to_four_dims(autocast(query, key, value), enable_gqa=True)
    rows, columns = ([(range(each.shape[2]),)] for each in (q, k))
    args = AttentionArgs(
        *(SingleRankGroup(q.device), rows, columns, is_causal),
        [Mask(_to_mask_dims(each, outer)) for each in (mask, bias) if each is not None],
        q.shape[3] ** -0.5 if scale is None else scale,
        *(dropout, rng.draw_seed(q.device) if dropout else 0, softcap, sinks),
    )
    with torch.autocast(q.device.type, enabled=False):
        out = ring.ring_attention(q, k, v, args, [0])
    return out.reshape(*outer, *out.shape[2:])


def check_recomputable() -> None:
    """Raise if a collective that is about to run could not be repeated in the backward pass."""
    if in_custom_function() and saved_tensors_hooks():
        # The recomputation may get untagged tensors, and nothing would compare the two passes.
        raise ContextParallelError(
            "it runs in a reentrant activation checkpoint whose inputs pass through saved-tensor "
            "hooks, as in offloading or a Block of BMTrain. Pass it use_reentrant=False."
        )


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
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Collective: return the output for this rank's queries. All tensors are local."""
    qkv = query, key, value
    q_seq_dim, k_seq_dim, v_seq_dim = seq_dims = [read_seq_dim(each) for each in qkv]
    mask_seq_dim = None if attn_mask is None else read_seq_dim(attn_mask)
    cp_state = next(seq_dim for seq_dim in (*seq_dims, mask_seq_dim) if seq_dim).layout.cp_state
    check_recomputable()
    is_plain = not softcap and sinks is None and bias is None
    is_alike = is_plain and q_seq_dim == k_seq_dim == v_seq_dim
    if q_seq_dim and is_alike and q_seq_dim.dim < query.dim() - 2:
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
    outer, (q, k, v) = _to_four_dims(autocast(*qkv), enable_gqa)
    given = (_to_mask_dims(each, outer) for each in (attn_mask, bias) if each is not None)
    args = AttentionArgs(
        cp_state.group,
        queries.held,
        keys.owned if k_seq_dim else keys.held,
        bool(is_causal),
        [masks.with_all_keys(mask, queries, keys) for mask in given],
        q.shape[3] ** -0.5 if scale is None else scale,
        dropout_p,
        _draw_seed(cp_state, q.device) if dropout_p else 0,
        softcap,
        sinks,
    )
    with torch.autocast(device, enabled=False):
        if k_seq_dim is None:
            out = ring.ring_attention(q, k, v, args, [cp_state.group.rank])
        else:
            sizes = (
                cp_state.group.size,
                q.shape[1],
                k.shape[1],
                _mask_kind(args),
                device,
                cp_state.ranks_per_node,
            )
            k, v = (
                seq_collectives.owned_tokens(k, k_seq_dim, 2),
                seq_collectives.owned_tokens(v, k_seq_dim, 2),
            )
            name = cp_state.attention
            if name == "auto" and any(mask.is_sharded for mask in args.masks):
                name = "ring"  # An all-to-all would have to send the mask too.
            out = _get_implementation(name, *sizes)(q, k, v, args)
    out = out.reshape(*outer, *out.shape[2:])
    if q_seq_dim:
        return set_seq_dim(out, SeqDim(out.dim() - 2, queries))
    cp_state.mark_combined()
    return gradients.count_once(out, cp_state.group)


def autocast(*operands: Tensor) -> tuple[Tensor, ...]:
    """Return the operands of a matrix product in the dtype that autocast would give them."""
    device = operands[0].device.type
    if not torch.is_autocast_enabled(device) or operands[0].dtype == torch.float64:
        return operands
    return tuple(each.to(torch.get_autocast_dtype(device)) for each in operands)


def _mask_kind(args: AttentionArgs) -> str:
    if not args.masks:
        return "causal" if args.causal else "none"
    return "keys" if all(mask.values.shape[2] == 1 for mask in args.masks) else "pairs"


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


def _to_four_dims(qkv: tuple[Tensor, ...], enable_gqa: bool) -> tuple[Any, list[Tensor]]:
    """Return the output's sizes before the tokens, and the operands with one batch dimension."""
    dims = max(each.dim() for each in qkv)
    q, k, v = (each[(None,) * (max(dims, 4) - each.dim())] for each in qkv)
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


def _to_mask_dims(mask: Tensor, outer: tuple[int, ...]) -> Tensor:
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
    return mask
