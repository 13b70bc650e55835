"""``nn.MultiheadAttention`` on this rank's heads, from full inputs to full outputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.distributed import autograd, custom_ops
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.partition import DimPartition
from backendmap.distributed.rng import RNGTracker
from backendmap.model import module_state
from backendmap.model.shard_info import unmarked
from backendmap.model.traversal import join_name
from backendmap.parallel.sequence import regions
from backendmap.parallel.tensor.head_partition import HeadPartition, even_partition
from backendmap.parallel.tensor.styles import RowwiseParallel, ShardedLayer

# For each parameter, its sharded dimension, and how many projections lie along that.
SHARDED = {
    "in_proj_weight": (0, 3),
    "q_proj_weight": (0, 1),
    "k_proj_weight": (0, 1),
    "v_proj_weight": (0, 1),
    "in_proj_bias": (0, 3),
    "bias_k": (2, 1),
    "bias_v": (2, 1),
    "out_proj.weight": (1, 1),
}


def attention_partitions(layer: Any, ranks: int) -> Iterator[tuple[str, int, DimPartition]]:
    """Yield the name, the sharded dimension and the partition of each parameter that has heads."""
    heads = HeadPartition(layer.num_heads, layer.num_heads, ranks)
    for name, _ in layer.named_parameters():
        if name in SHARDED:
            dim, count = SHARDED[name]
            yield name, dim, heads.partition_dim(((layer.embed_dim, "heads"),) * count)


class ParallelAttention:
    """Replaces the layer's ``forward``. The layer's attributes keep counting all heads."""

    def __init__(self, path: str, layer: Any, dims: ParallelDims, rng_tracker: RNGTracker) -> None:
        self.layer, self.group, self._rng_tracker = layer, dims.group("tp"), rng_tracker
        self._heads = even_partition(layer.num_heads, self.group.size)
        self._has_cp = dims.size("cp") > 1
        custom_ops.register_group(self.group, self._heads)
        module_state.patch_attr(layer, "forward", self)
        # The layer only reads its weight. This is for whoever else calls it.
        _, features = module_state.ensure_state(layer.out_proj).partitions["weight"]
        name = join_name(path, "out_proj")
        RowwiseParallel._apply(ShardedLayer(name, layer.out_proj, features, dims))
        # A hook keeps torch's encoder layer off its fused kernel, which reads the weights.
        module_state.track(layer, layer.register_forward_pre_hook(_do_nothing))

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        can_trace = not (self._has_cp or self._dropout) and is_dynamo_compiling()
        if can_trace and custom_ops.can_trace(self.group):
            with no_torch_function_subclass():
                return self._forward(self._read_weights(), *args, **kwargs)
        return self._call_untraced(*args, **kwargs)

    @dynamo_disable
    def _call_untraced(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        weights = self._read_weights()
        with unmarked(weights.values()):
            return self._forward(weights, *args, **kwargs)

    @property
    def _dropout(self) -> float:
        return self.layer.dropout if self.layer.training else 0.0

    def _read_weights(self) -> dict[str, Any]:
        """Collective if the backend gathers on access, so each is read once."""
        own = {name: getattr(self.layer, name) for name in SHARDED if "." not in name}
        return own | {"weight": self.layer.out_proj.weight, "bias": self.layer.out_proj.bias}

    def _forward(
        self,
        weights: dict[str, Any],
        /,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        layer, is_batched = self.layer, query.dim() == 3
        _check_inputs(query, key, value, is_causal and attn_mask is None)
        q, k, v = map(self._split_heads, self._project(weights, query, key, value))
        if len(q) != len(k) or k.shape != v.shape:
            shapes = ", ".join(str(tuple(each.shape)) for each in (query, key, value))
            raise ValueError(f"Expected one batch size, and a value for each key, found {shapes}.")
        # As in torch, the hint replaces the mask only where the kernel can use it.
        is_causal = is_causal and key_padding_mask is None and not need_weights
        # They may come from the shards of sequence parallelism, and meet this rank's heads.
        attn_mask, key_padding_mask = (
            each if each is None else regions.full_tensor(each)
            for each in (attn_mask, key_padding_mask)
        )
        mask = self._merge_masks(
            None if is_causal else attn_mask, key_padding_mask, q, k, is_batched
        )
        length = k.shape[2]
        k, v = self._append_keys(k, weights["bias_k"]), self._append_keys(v, weights["bias_v"])
        if mask is not None and k.shape[2] > length:
            mask = functional.pad(mask, (0, k.shape[2] - length))

        probs = None
        with self._rng_tracker.opened(q.device) if self._dropout else nullcontext():
            if need_weights:
                scores = q * layer.head_dim**-0.5 @ k.mT
                probs = (scores if mask is None else scores + mask).softmax(-1)
                probs = functional.dropout(probs, self._dropout)
                mixed = probs @ v
            else:
                mixed = functional.scaled_dot_product_attention(
                    q, k, v, mask, self._dropout, is_causal
                )
        mixed = mixed.transpose(1, 2) if layer.batch_first else mixed.permute(2, 0, 1, 3)
        mixed = mixed if is_batched else mixed.squeeze(0 if layer.batch_first else 1)
        output = regions.reduce_tokens(
            functional.linear(mixed.flatten(-2), weights["weight"]), layer
        )
        if weights["bias"] is not None:
            output = output + weights["bias"].to(output.dtype)
        if probs is None:
            return output, None
        probs = self._combine_heads(probs, is_averaged=average_attn_weights)
        return output, probs if is_batched else probs[0]

    def _project(
        self, weights: dict[str, Any], query: Tensor, key: Tensor, value: Tensor
    ) -> list[Tensor]:
        packed, bias = weights["in_proj_weight"], weights["in_proj_bias"]
        # An input that is given twice needs one all-reduce of its gradient.
        q = autograd.copy_to_tp_region(query, self.group)
        if packed is not None and query is key is value:
            return list(functional.linear(q, packed, bias).chunk(3, -1))
        k = q if key is query else autograd.copy_to_tp_region(key, self.group)
        v = k if value is key else autograd.copy_to_tp_region(value, self.group)
        separate = [weights[f"{name}_proj_weight"] for name in "qkv"]
        matrices = separate if packed is None else packed.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        return [functional.linear(*each) for each in zip((q, k, v), matrices, biases, strict=True)]

    def _split_heads(self, x: Tensor) -> Tensor:
        """Return a projection as (batch, heads, tokens, features)."""
        x = x.unflatten(-1, (-1, self.layer.head_dim))
        if x.dim() == 3:
            return x.transpose(0, 1)[None]
        return x.transpose(1, 2) if self.layer.batch_first else x.permute(1, 2, 0, 3)

    def _append_keys(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Append the learned and the zero key or value, if the layer has those."""
        if bias is not None:
            token = bias.to(x.dtype).view(1, -1, 1, x.shape[3])
            x = torch.cat([x, token.expand(len(x), -1, -1, -1)], 2)
        return functional.pad(x, (0, 0, 0, 1)) if self.layer.add_zero_attn else x

    def _merge_masks(
        self, mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor, is_batched: bool
    ) -> Tensor | None:
        """Return what is added to the scores of this rank's heads."""
        batch, heads, lengths = len(q), self.layer.num_heads, (q.shape[2], k.shape[2])
        if mask is not None:
            mask = _as_additive("attn_mask", mask, q.dtype, lengths, (batch * heads, *lengths))
            if mask.dim() == 2:
                mask = autograd.copy_to_tp_region(mask, self.group)[None, None]
            else:
                by_head = mask.unflatten(0, (batch, heads))
                mask = autograd.scatter_to_tp_region(by_head, self._heads, 1, self.group)
        if padding is None:
            return mask
        shape = (batch, lengths[1]) if is_batched else lengths[1:]
        padding = _as_additive("key_padding_mask", padding, q.dtype, shape)
        padding = autograd.copy_to_tp_region(padding, self.group)[..., None, None, :]
        padding = padding if is_batched else padding[None]
        return padding if mask is None else mask + padding

    def _combine_heads(self, probs: Tensor, *, is_averaged: bool) -> Tensor:
        """Collective: return the attention weights of all heads, or their mean."""
        if is_averaged:
            return autograd.reduce_from_tp_region(probs.sum(1), self.group) / self.layer.num_heads
        gathered = autograd.gather_from_tp_region(probs.movedim(1, -1), self._heads, self.group)
        return gathered.movedim(-1, 1).contiguous()


def _do_nothing(*_: object) -> None:
    pass


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, lacks_mask: bool) -> None:
    if query.is_nested or key.is_nested or value.is_nested:
        raise NotImplementedError(
            "A sharded MultiheadAttention takes no nested tensors. Pad them, and pass a "
            "key_padding_mask."
        )
    if (dims := (query.dim(), key.dim(), value.dim())) not in ((2, 2, 2), (3, 3, 3)):
        raise ValueError(f"Expected a query, key and value all of 2 or 3 dimensions, found {dims}.")
    if lacks_mask:
        raise RuntimeError("is_causal is a hint that attn_mask is causal. Pass attn_mask too.")


def _as_additive(name: str, mask: Tensor, dtype: torch.dtype, *shapes: tuple[int, ...]) -> Tensor:
    if tuple(mask.shape) not in shapes:
        expected = " or ".join(map(str, shapes))
        raise RuntimeError(f"Expected {name} of shape {expected}, found {tuple(mask.shape)}.")
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
    if not mask.is_floating_point():
        raise TypeError(f"Expected {name} of bool or floats, found {mask.dtype}.")
    return mask.to(dtype)
