"""What transformers' flash attention computes, by ``scaled_dot_product_attention``.

Flash attention gets no mask over pairs. It finds the packed documents and the window in its own
arguments, which transformers' "sdpa" ignores. So it is replaced by an implementation of its own
name, for which a model takes the same paths, and which makes a lazy mask from those arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import flash_attention_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from backendmap._compat.compile import dynamo_disable
from backendmap.integrations.transformers.eager_attention import attend_in_tiles
from backendmap.parallel.context import tensor
from backendmap.parallel.context.attention.masks import LazyMask
from backendmap.parallel.context.state import ContextParallelError

NAME = "backendmap_flash_attention"

_FLATTEN_HINT = (
    "Pack them into one row without padding, or pass cu_seq_lens_q, cu_seq_lens_k, max_length_q "
    "and max_length_k and no padding mask."
)
_BOUNDS = "cu_seq_lens_q", "cu_seq_lens_k"
_DOCUMENT_ARGUMENTS = *_BOUNDS, "max_length_q", "max_length_k", "position_ids"


def is_flash(name: str) -> bool:
    """Whether an attention implementation is transformers' flash attention, with any kernel."""
    function = ALL_ATTENTION_FUNCTIONS.get(name.removeprefix("paged|"))
    is_hub_kernel = function is None and "flash" in name
    return (
        name.startswith("flash_attention_") or function is flash_attention_forward or is_hub_kernel
    )


def register() -> None:
    """Make ``NAME`` an attention implementation of transformers."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _padding_mask)


def _padding_mask(*, attention_mask: Tensor | None = None, **sizes: Any) -> Tensor | None:
    full = None if attention_mask is None else tensor.full_tensor(attention_mask)
    return flash_attention_mask(attention_mask=full, **sizes)


@dynamo_disable
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    for name, what in ("block_table", "paging"), ("indices", "a learned choice of keys"):
        if kwargs.get(name) is not None:
            _refuse(module, f'it lacks {what}. Load the model with attn_implementation="eager".')
    causal = module.is_causal if is_causal is None else is_causal
    options: dict[str, Any] = {"dropout": dropout, "scaling": scaling, "is_causal": causal}
    options |= {name: kwargs[name] for name in ("softcap", "s_aux") if kwargs.get(name) is not None}
    if attention_mask is not None and attention_mask.dim() != 2:
        return _attend_with_mask(module, query, key, value, attention_mask, **options)
    shape = len(query), int(query.shape[2]), int(key.shape[2])
    arguments = [attention_mask, *map(kwargs.get, _DOCUMENT_ARGUMENTS)]
    bounds = _compute_once(
        query, arguments, shape, partial(_find_documents, module, shape, attention_mask, kwargs)
    )
    if bounds is not None and shape[0] == 1 and not isinstance(query, tensor.SeqShardedTensor):
        # Unsharded, the mask would be materialized.
        sizes = [each.diff().tolist() for each in (bounds[0], bounds[1], bounds[1])]
        documents = zip(*map(torch.split, (query, key, value), sizes, [2] * 3), strict=True)
        options["sliding_window"] = sliding_window
        outputs = [
            _attend(module, q, k, v, None, **options)[0] for q, k, v in documents if q.numel()
        ]
        return torch.cat(outputs, 1), None
    window = sliding_window
    if isinstance(window, int):
        window = (window - 1, window - 1) if shape[2] > window else None
    mask = None
    is_shifted = causal and shape[1] not in (1, shape[2])
    if attention_mask is not None or bounds is not None or window or is_shifted:
        before, after = window or (-1, -1)
        reach = before, 0 if causal else after
        make = partial(_lazy_mask, shape, query.device, attention_mask, bounds, reach)
        mask = _compute_once(query, arguments, (shape, reach), make)
    return _attend_with_mask(module, query, key, value, mask, **options)


def _attend_with_mask(module: nn.Module, *given: Any, **options: Any) -> tuple[Tensor, None]:
    if options.keys().isdisjoint(("softcap", "s_aux")):
        return sdpa_attention_forward(module, *given, **options)
    query, *_, mask = given
    options["is_causal"] = options["is_causal"] and mask is None and query.shape[2] > 1
    return attend_in_tiles(*given, **options)


def _compute_once(
    query: Tensor, arguments: list[Any], settings: object, compute: Callable[[], Any]
) -> Any:
    """Compute something once for the layers of a sharded call, since it waits for the device."""
    if (seq_dim := tensor.get_seq_dim(query)) is None:
        return compute()
    memo = seq_dim.layout.cp_state.memo
    key = settings, *(id(each) if isinstance(each, Tensor) else each for each in arguments)
    if key not in memo:
        memo[key] = compute(), arguments  # Held, so that no other tensor gets their ids.
    return memo[key][0]


def _refuse(module: nn.Module, cause: str) -> None:
    raise ContextParallelError(
        f"Context parallelism cannot run the flash attention of {type(module).__name__}: {cause}"
    )


def _find_documents(
    module: nn.Module, shape: tuple[int, int, int], padding: Tensor | None, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor] | None:
    """Return the documents' bounds among the queries and among the keys of the flattened batch.

    Raises:
        ContextParallelError: there are documents that flash attention would not keep apart.
    """
    batch, queries, keys = shape
    given = [kwargs.get(name) for name in _DOCUMENT_ARGUMENTS[:4]]
    if padding is None and all(each is not None for each in given):
        of_queries, of_keys = (kwargs[name].long() for name in _BOUNDS)
        for name, bounds, length in zip(_BOUNDS, (of_queries, of_keys), shape[1:], strict=True):
            listed = bounds.tolist()
            rows = range(0, batch * length + 1, length)
            is_valid = listed == sorted(listed) and (listed[0], listed[-1]) == (0, rows[-1])
            if not (is_valid and set(rows) <= set(listed) and len(bounds) == len(of_queries)):
                _refuse(module, f"{name} must rise from 0 to {rows[-1]}, and name each row's end.")
        return (of_queries, of_keys) if len(of_queries) > batch + 1 else None
    starts = _find_restarts(kwargs.get("position_ids"), queries, padding)
    if starts is not None and padding is None and batch == 1 and queries == keys:
        bounds = functional.pad(starts[0], (1, 1), value=True).nonzero().flatten()
        return bounds, bounds
    if starts is not None or (given[0] is not None and len(given[0]) > batch + 1):
        _refuse(
            module, f"it would let these packed documents attend to each other. {_FLATTEN_HINT}"
        )
    return None


def _find_restarts(positions: Tensor | None, length: int, padding: Tensor | None) -> Tensor | None:
    """Return for each token but the first whether it starts a document; None if none does."""
    if positions is None or positions.dim() != 2 or positions.shape[1] != length or length == 1:
        return None
    positions = tensor.full_tensor(positions)
    is_real = torch.ones_like(positions).bool() if padding is None else padding[:, -length:].bool()
    lowest = positions.where(is_real, positions.max()).amin(1, keepdim=True)
    starts = ((positions == lowest) & is_real & (is_real.cumsum(1) > 1))[:, 1:]
    return starts if starts.any() else None


def _lazy_mask(
    shape: tuple[int, int, int],
    device: torch.device,
    padding: Tensor | None,
    bounds: tuple[Tensor, Tensor] | None,
    reach: tuple[int, int],
) -> LazyMask:
    """Return the mask in which a query sees ``reach`` keys before and after it, or all for -1.

    As in flash attention, padding does not count, and the last query lines up with the last key.
    """
    batch, queries, keys = shape
    if bounds is not None:
        of_queries, of_keys = (each.to(device) for each in bounds)
        key_at = torch.arange(batch * keys, device=device).view(batch, keys)
        index = torch.arange(batch * queries, device=device).view(batch, queries)
        end = torch.bucketize(index, of_queries, right=True)
        first, stop = of_keys[end - 1], of_keys[end]
        query_at = index - of_queries[end] + stop
    else:
        is_real = torch.ones(1, keys, device=device) if padding is None else padding
        is_real = is_real.bool().expand(batch, -1)
        count = is_real.cumsum(1)
        # A static cache has more keys than the padding mask.
        key_at = functional.pad(
            (count - 1).where(is_real, -1), (0, keys - count.shape[1]), value=-1
        )
        first, stop = (each.expand(-1, queries) for each in (0 * count[:, :1], count[:, -1:]))
        if reach[1] == 0 or queries == keys:
            query_at, stop = count[:, -queries:] - 1, stop * is_real[:, -queries:]
        else:
            query_at = stop + torch.arange(-queries, 0, device=device)
    if reach[0] >= 0:
        first = first.maximum(query_at - reach[0])
    if reach[1] >= 0:
        stop = stop.minimum(query_at + reach[1] + 1)

    def window(rows: range, columns: range) -> Tensor:
        low, high = (each[:, None, rows.start : rows.stop, None] for each in (first, stop))
        at = key_at[:, None, None, columns.start : columns.stop]
        return (low <= at) & (at < high)

    return LazyMask.create((batch, 1, queries, keys), device, window)
