"""``transfer``: matching two live models' tensors, before ``model/transfer.py`` copies them."""

from __future__ import annotations

import copy

import torch
from torch import nn

from backendmap.core.byte_sizes import parse_bytes
from backendmap.core.messages import format_names
from backendmap.distributed import state
from backendmap.distributed.consensus import collective_check, sample_checksum
from backendmap.distributed.process_group import Group, SingleRankGroup
from backendmap.model import adapter_state, full_tensor, pp_shards, state_dict, traversal
from backendmap.model.integration import get_integrations
from backendmap.model.transfer import Pair, Source, copy_weights
from backendmap.weight_sync.sources import check_readable, get_base_model, get_sources

_ACTION = "transfer()"
_HINT = (
    "Pass the same models and options on every rank. A source that is not sharded must have the "
    "same weights on each."
)


def transfer(
    source: nn.Module,
    target: nn.Module,
    *,
    merge_adapters: bool = False,
    strict: bool = True,
    bucket_size: int | str = "64MiB",
) -> None:
    """Collective if either model is sharded: copy one model's logical weights into another.

    Each element travels once, straight to the ranks that need it, and is cast to the target's
    dtype. Persistent buffers and extra state are copied too. The source does not change, and if a
    check fails, neither does the target.

    Args:
        source: a model on any backend, in any layout.
        target: a model with the same names and shapes, on any backend, in any layout.
        merge_adapters: give the target the weights with the source's active adapters merged,
            those of `backendmap.adapters` or of PEFT. Otherwise it needs the same adapters.
        strict: whether a name that only one model has is an error. If not, it is skipped.
        bucket_size: the most that a rank sends, or receives, at a time: bytes, or such as "1GB".

    Raises:
        KeyError: with ``strict``, the models have different names; or they have none in common.
        TypeError: a dtype cannot be cast, or an argument has the wrong type.
        ValueError: shapes or the adapters' scales differ, the target ties weights that differ in
            the source, a tensor is on the meta device, an adapter cannot be merged, the copy
            would change the source, or the ranks passed different models.
        NotImplementedError: a target is sparse, or PEFT cannot merge its adapter.
        RuntimeError: the target's backend would lose a write at the moment.

    Examples:
        ```python
        import torch
        import backendmap as bm

        source, target = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3).bfloat16()
        bm.transfer(source, target)
        assert torch.equal(target.weight, source.weight.bfloat16())
        ```
    """
    targets = [(ref, ref.piece()) for ref in state_dict.persistent_refs(target)]
    is_source_sharded = any(r.piece()._is_sharded for r in state_dict.persistent_refs(source))
    is_collective = is_source_sharded or any(piece._is_sharded for _, piece in targets)
    groups = state.world_groups() if is_collective else ()
    with collective_check(groups, _ACTION, _HINT) as check:
        bucket_bytes = parse_bytes(bucket_size, "bucket_size")
        sources = get_sources(source, merge_adapters)
        old = state_dict.modules_with_extra_state(
            get_base_model(source) if merge_adapters else source
        )
        new = state_dict.modules_with_extra_state(target)
        _check_names([*sources, *old], [*(ref.path for ref, _ in targets), *new], strict, source)
        pairs = [Pair(sources[r.path], r, piece) for r, piece in targets if r.path in sources]
        check_readable({pair.ref.path: pair.source for pair in pairs}, _ACTION)
        pairs = _drop_shared(_drop_tied(pairs), sources)
        for pair in pairs:
            _check_pair(pair)
        if not merge_adapters:
            _check_scales(source, target)
        full_tensor.warn_if_lossy([(pair.ref, pair.piece) for pair in pairs])
        # Each rank would take its shards from its own copy.
        replicated = (p.source for p in pairs if groups and not is_source_sharded)
        check.must_match = (
            [(p.ref.path, p.piece.shape, p.piece.dtype, p.source.piece.dtype) for p in pairs],
            [(p.source.is_merged, p.extra_bytes) for p in pairs],
            bucket_bytes,
            sample_checksum(each.piece.tensor for each in replicated if _is_plain(each)),
        )
    group: Group = groups[0] if groups else SingleRankGroup(torch.device("cpu"))
    copy_weights(pairs, group, bucket_bytes)
    state_dict.share_extra_state(source)
    for key in (key for key in new if key in old):
        new[key].set_extra_state(copy.deepcopy(old[key].get_extra_state()))


def _is_plain(source: Source) -> bool:
    return source.ref.is_parameter and source.ref.stored_piece() is None


def _check_names(old: list[str], new: list[str], strict: bool, source: nn.Module) -> None:
    common = set(old) & set(new)
    only = {
        side: [name for name in names if name not in common]
        for side, names in (("source", old), ("target", new))
    }
    if not any(only.values()) or (common and not strict):
        return
    errors = [f"only in the {side}: {format_names(names)}" for side, names in only.items() if names]
    cure = "Build both models alike" + (", or pass strict=False" if common else "")
    if only["source"] and _get_scales(source):
        cure = "For a target without the source's adapters, pass merge_adapters=True"
    raise KeyError(f"Names {'; '.join(errors)}. {cure}.")


def _drop_tied(pairs: list[Pair]) -> list[Pair]:
    """Keep one name of each weight that the target ties."""
    firsts: dict[int, Pair] = {}
    for pair in pairs:
        first = firsts.setdefault(id(pair.piece.tensor), pair)
        if first.source.identity != pair.source.identity:
            is_merged = first.source.is_merged or pair.source.is_merged
            raise ValueError(
                f"{first.ref.path} and {pair.ref.path} are tied in the target, but not in the "
                f"source{' once its adapters are merged' * is_merged}. Untie them in the target, "
                "as with tie_word_embeddings=False."
            )
    return list(firsts.values())


def _drop_shared(pairs: list[Pair], sources: dict[str, Source]) -> list[Pair]:
    """Leave out what the models share, such as a frozen base. Raise if the source would change."""
    pairs = [p for p in pairs if p.source.is_merged or p.source.piece.tensor is not p.piece.tensor]
    tensors = {id(each.piece.tensor) for each in sources.values()}
    addresses = full_tensor.storage_addresses([each.piece for each in sources.values()]) - {0}
    for _, ref, piece in pairs:
        if id(piece.tensor) in tensors or addresses & full_tensor.storage_addresses([piece]):
            raise ValueError(
                f"{ref.path} of the target shares its memory with the source, which would change "
                "too. Give the target weights of its own."
            )
    return pairs


def _check_pair(pair: Pair) -> None:
    source, ref, piece = pair
    pp_shards.check_between_steps(ref, _ACTION)
    ref.check_not_meta(piece)
    full_tensor.check_writable(ref, piece)
    if source.piece.shape != piece.shape:
        raise ValueError(
            f"{ref.path} has the shape {source.piece.shape} in the source, and {piece.shape} in "
            "the target. Build both models alike."
        )
    if not torch.can_cast(source.piece.dtype, piece.dtype):
        raise TypeError(
            f"{ref.path} is {piece.dtype} in the target, which cannot hold the source's "
            f"{source.piece.dtype}. Cast one of them first."
        )


def _get_scales(model: nn.Module) -> dict[str, object]:
    """Return the factor of each adapter's delta, by the name of one of its parameters."""
    scales: dict[str, object] = {}
    for name, layer in traversal.named_modules(model):
        if (adapted := adapter_state.get_adapter_state(layer)) is not None:
            adapters = adapted.additions.values()
            scales |= {traversal.join_name(name, each.names[0]): each.scale for each in adapters}
    for integration in get_integrations():
        scales |= integration.adapter_scales(model)
    return scales


def _check_scales(source: nn.Module, target: nn.Module) -> None:
    old, new = _get_scales(source), _get_scales(target)
    for name in old:
        if new.get(name, old[name]) != old[name]:
            raise ValueError(
                f"The adapter at {name} has the scale {old[name]} in the source, and {new[name]} "
                "in the target. Give both the same alpha."
            )
