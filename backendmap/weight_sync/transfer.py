"""``transfer``: matching two live models' tensors, before ``model/transfer.py`` copies them."""

from __future__ import annotations

import copy
import warnings
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import nn

from backendmap._compat.dtensor import is_dtensor
from backendmap.core.byte_sizes import parse_bytes
from backendmap.core.messages import format_names
from backendmap.distributed import state
from backendmap.distributed.consensus import collective_check, sample_checksum
from backendmap.distributed.process_group import Group, SingleRankGroup
from backendmap.model import full_tensor, pp_shards, state_dict, traversal
from backendmap.model.integration import get_integrations
from backendmap.model.storage import ParamRef
from backendmap.model.transfer import Pair, Source, copy_weights
from backendmap.weight_sync.sources import check_readable, get_base_model, get_sources, holds_codes

_Settings = dict[str, str]

_ACTION = "transfer()"
_HINT = (
    "Pass the same models and options on every rank. A source that is not sharded must have the "
    "same weights on each."
)
# The targets whose buffers have been compared, which waits for the device.
_compared: WeakSet[nn.Module] = WeakSet()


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
        TypeError: a dtype cannot be cast, only one model holds a weight as quantised codes, or an
            argument has the wrong type.
        ValueError: shapes or the adapters' scales differ, the target ties weights that differ in
            the source, a tensor is on the meta device, an adapter cannot be merged, the copy
            would change the source, a model is not on all ranks, or they passed different models.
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
    with traversal.cached_traversal(source, target):
        source_refs, refs = map(state_dict.persistent_refs, (source, target))
        is_source_sharded = any(map(_is_distributed, source_refs))
        is_sharded = is_source_sharded or any(map(_is_distributed, refs))
        groups = state.world_groups() if is_sharded else ()
        with collective_check(groups, _ACTION, _HINT) as check:
            bucket_bytes = parse_bytes(bucket_size, "bucket_size")
            _check_meshes([*source_refs, *refs])
            sources = get_sources(source, merge_adapters)
            base = get_base_model(source) if merge_adapters else source
            old, new = map(state_dict.modules_with_extra_state, (base, target))
            settings = {} if merge_adapters else _get_settings(source), _get_settings(target)
            _check_names([*sources, *old], [*(r.path for r in refs), *new], strict, *settings)
            pairs = [Pair(sources[r.path], r, r.piece()) for r in refs if r.path in sources]
            check_readable({pair.ref.path: pair.source for pair in pairs}, _ACTION)
            pairs = _drop_shared(_drop_tied(pairs), sources)
            for pair in pairs:
                _check_pair(pair)
            _check_settings(*settings)
            full_tensor.warn_if_lossy([(pair.ref, pair.piece) for pair in pairs])
            if target not in _compared:
                _warn_if_buffers_differ(base, target)
                _compared.add(target)
            check.must_match = (
                [(p.ref.path, p.piece.shape, p.piece.dtype) for p in pairs],
                [(p.source.piece.dtype, p.source.is_merged, p.extra_bytes) for p in pairs],
                bucket_bytes,
                # Each rank would take its shards from its own copy.
                _sample_source(pairs) if groups and not is_source_sharded else None,
            )
    group: Group = groups[0] if groups else SingleRankGroup(torch.device("cpu"))
    copy_weights(pairs, group, bucket_bytes)
    state_dict.share_extra_state(source)
    for key in (key for key in new if key in old):
        new[key].set_extra_state(copy.deepcopy(old[key].get_extra_state()))


def _is_distributed(ref: ParamRef) -> bool:
    # A rank outside a DTensor's mesh has no piece of it.
    return is_dtensor(ref.raw) or ref.piece()._is_sharded


def _check_meshes(refs: list[ParamRef]) -> None:
    for ref in refs:
        if is_dtensor(tensor := cast(Any, ref.raw)) and tensor.device_mesh.get_coordinate() is None:
            raise ValueError(
                f"{ref.path} lives on a mesh without rank {state.rank()}, and transfer() needs "
                "both models on all ranks. Between separate ranks, send what iter_state_dict() "
                "yields."
            )


def _sample_source(pairs: list[Pair]) -> list[int]:
    refs = (pair.source.ref for pair in pairs)
    tensors = [ref.raw for ref in refs if ref.is_parameter and ref.stored_piece() is None]
    devices = dict.fromkeys(each.device for each in tensors)
    return [sample_checksum(t for t in tensors if t.device == device) for device in devices]


def _warn_if_buffers_differ(source: nn.Module, target: nn.Module) -> None:
    """Compare what no state dict has. That is not copied, since a target's config may differ."""
    old, new = (
        {
            (ref.path, box): view
            for ref in traversal.buffer_refs(model)
            if not ref.is_persistent and not ref.raw.is_meta
            for box, view in full_tensor.read_parts(ref.piece())
        }
        for model in (source, target)
    )
    for key in (key for key in new if key in old):
        # One model may have been cast to a half dtype.
        if not old[key].to(new[key]).allclose(new[key], rtol=0.01, atol=1e-6, equal_nan=True):
            warnings.warn(
                f"The buffer {key[0]} differs between the models, and is not copied, since it is "
                "not persistent. If to_empty() has left it without values, fill the target with "
                "checkpoint.load() or from_pretrained() instead.",
                stacklevel=3,
            )
            return


def _check_names(
    old: list[str], new: list[str], strict: bool, old_settings: _Settings, new_settings: _Settings
) -> None:
    common = set(old) & set(new)
    only = {
        side: [name for name in names if name not in common]
        for side, names in (("source", old), ("target", new))
    }
    # PEFT renames the weights of the layers that it wraps, and those must not be skipped.
    old_layers, new_layers = (set(map(_parent, each)) for each in (old_settings, new_settings))
    wrapped = {"source": new_layers - old_layers, "target": old_layers - new_layers}
    is_renamed = any(_parent(name) in wrapped[side] for side in only for name in only[side])
    if not any(only.values()) or (common and not strict and not is_renamed):
        return
    errors = [f"only in the {side}: {format_names(names)}" for side, names in only.items() if names]
    cure = "Build both models alike" + (", or pass strict=False" if common else "")
    if old_layers - new_layers:
        cure = "For a target without the source's adapters, pass merge_adapters=True"
    elif new_layers - old_layers:
        cure = "A target with adapters needs a source with the same ones, which are not merged"
    raise KeyError(f"Names {'; '.join(errors)}. {cure}.")


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _drop_tied(pairs: list[Pair]) -> list[Pair]:
    """Keep one name of each weight that the target ties."""
    firsts: dict[object, Pair] = {}
    for pair in pairs:
        first = firsts.setdefault(full_tensor.tie_key(pair.piece), pair)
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
    pairs = [p for p in pairs if p.source.identity != (full_tensor.tie_key(p.piece), None)]
    tensors = {id(each.piece.tensor) for each in sources.values()}
    addresses = full_tensor.storage_addresses([each.piece for each in sources.values()]) - {0}
    for pair in pairs:
        ref, piece = pair.ref, pair.piece
        if id(piece.tensor) in tensors or addresses & full_tensor.storage_addresses([piece]):
            raise ValueError(
                f"{ref.path} of the target shares its memory with the source, which would change "
                "too. Give the target weights of its own."
            )
    return pairs


def _check_pair(pair: Pair) -> None:
    source, ref, piece = pair.source, pair.ref, pair.piece
    pp_shards.check_between_steps(ref, _ACTION)
    if piece.tensor.is_meta:
        raise ValueError(
            f"{ref.path} is on the meta device in the target. Build it on a real device, or fill "
            "it with checkpoint.load() or from_pretrained() first."
        )
    full_tensor.check_writable(ref, piece)
    if source.piece.shape != piece.shape:
        raise ValueError(
            f"{ref.path} has the shape {source.piece.shape} in the source, and {piece.shape} in "
            "the target. Build both models alike."
        )
    forms = [each.raw.dtype if holds_codes(each) else None for each in (source.ref, ref)]
    if forms[0] != forms[1]:
        old, new = (f"{each} codes with scales" if each else "values" for each in forms)
        raise TypeError(
            f"{ref.path} holds {old} in the source, and {new} in the target. Quantise both models "
            "alike, or neither."
        )
    if not torch.can_cast(source.piece.dtype, piece.dtype):
        raise TypeError(
            f"{ref.path} is {piece.dtype} in the target, which cannot hold the source's "
            f"{source.piece.dtype}. Cast one of them first."
        )


def _get_settings(model: nn.Module) -> _Settings:
    """Describe what no tensor holds of each adapter, by its layer's name and one of its own."""
    settings = {
        traversal.join_name(name, each.names[0]): f"the trainable tokens {list(each.indices)}"
        if each.indices
        else f"the scale {each.scale}"
        for name, each in traversal.named_adapters(model)
    }
    for integration in get_integrations():
        settings |= integration.adapter_settings(model)
    return settings


def _check_settings(old: _Settings, new: _Settings) -> None:
    for name in old:
        if new.get(name, old[name]) != old[name]:
            raise ValueError(
                f"The adapter at {name} has {old[name]:.99} in the source, and {new[name]:.99} in "
                "the target. Give both the same alpha and tokens, and unmerge one that is merged."
            )
