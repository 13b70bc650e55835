"""``iter_state_dict``: a model's full tensors for an inference engine, a bucket at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from backendmap.core.byte_sizes import parse_bytes
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.process_group import Group
from backendmap.model import full_tensor, state_dict, traversal
from backendmap.model.integration import Export, get_integration
from backendmap.model.transfer import Source
from backendmap.weight_sync.sources import check_readable, get_base_model, get_sources, holds_codes

_ACTION = "iter_state_dict()"
_HINT = "Pass the same model and options on every rank, and iterate to the end on each."


def iter_state_dict(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    merge_adapters: bool = True,
    original_format: bool = True,
    bucket_size: int | str = "64MiB",
) -> Iterator[tuple[str, torch.Tensor]]:
    """Collective if the model is sharded: iterate over its full tensors, a bucket at a time.

    Every rank gets every tensor, and must iterate to the end. For a model of transformers they are
    what ``save_pretrained`` writes, and what an inference engine's ``load_weights`` takes: under
    the keys of its files, and with one name of a tied weight. Extra state is left out.

    Args:
        model: a model on any backend, in any layout.
        dtype: the dtype for the floating-point parameters. By default each keeps its own.
        merge_adapters: give the weights with the active adapters merged, as `transfer` does.
            Otherwise the adapters' own parameters come too, which no engine knows.
        original_format: whether to undo transformers' renaming and fusing of experts.
        bucket_size: how much is gathered at a time: bytes, or such as "1GB". A larger tensor
            comes alone.

    Returns:
        An iterator of names and tensors. These are copies, on the device that the model is on.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: a tensor is on the meta device, an adapter cannot be merged, or the ranks
            passed different models or are at different places in the iteration.
        NotImplementedError: PEFT cannot merge its adapter, or transformers can make a tensor of
            the original format only from all weights at once.

    Examples:
        ```python
        import torch
        import backendmap as bm

        tensors = dict(bm.iter_state_dict(torch.nn.Linear(2, 3), dtype=torch.bfloat16))
        assert tensors["weight"].dtype == torch.bfloat16
        ```
    """
    groups = [group for ref in state_dict.persistent_refs(model) for group in ref.piece().axes]
    with traversal.cached_traversal(model), collective_check(groups, _ACTION, _HINT) as check:
        bucket_bytes = parse_bytes(bucket_size, "bucket_size")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"Expected a dtype such as torch.bfloat16, found {dtype!r:.40}.")
        sources = get_sources(model, merge_adapters)
        check_readable(sources, _ACTION)
        by_identity = {each.identity: _on_meta(each, dtype) for each in sources.values()}
        tensors = {name: by_identity[each.identity] for name, each in sources.items()}
        base = get_base_model(model) if merge_adapters else traversal.unwrap(model)
        exports = get_integration(base).plan_export(base, tensors, original_format)
        check.must_match = (
            [(name, t.shape, t.dtype, sources[name].is_merged) for name, t in tensors.items()],
            [each.names for each in exports],
            bucket_bytes,
        )
    return _iter_tensors(exports, sources, tensors, list(dict.fromkeys(groups)), bucket_bytes)


def _on_meta(source: Source, dtype: torch.dtype | None) -> torch.Tensor:
    own = source.piece.dtype
    # Quantised codes go with their scales, as they are.
    is_quantised = any(map(holds_codes, traversal.own_tensors("", source.ref.layer)))
    is_cast = source.ref.is_parameter and own.is_floating_point and not is_quantised
    return torch.empty(source.piece.shape, dtype=(is_cast and dtype) or own, device="meta")


def _iter_tensors(
    exports: Sequence[Export],
    sources: dict[str, Source],
    tensors: dict[str, torch.Tensor],
    groups: list[Group],
    bucket_bytes: int,
) -> Iterator[tuple[str, torch.Tensor]]:
    def size(export: Export) -> int:
        return sum(tensors[name].nbytes for name in export.names)

    for bucket in full_tensor.iter_buckets(exports, size, bucket_bytes):
        names = [name for export in bucket for name in export.names]
        # A rank that has left the loop early meets this, and not a collective of another size.
        with collective_check(groups, _ACTION, _HINT) as check:
            check.must_match = names
        gathers = [sources[name].to_gather(tensors[name].dtype) for name in names]
        fulls = dict(
            zip(names, full_tensor.gather_full_tensors(gathers, bucket_bytes), strict=True)
        )
        del gathers
        for export in bucket:
            yield from export.convert({name: fulls.pop(name) for name in export.names}).items()
