"""Digests of a fixed length, by which ranks compare their inputs and their weights."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from backendmap._compat.pytree import tree_leaves
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed import collectives
from backendmap.distributed.consensus import tensor_checksum
from backendmap.distributed.process_group import Group, as_bytes
from backendmap.model import signature, storage, traversal

_SAMPLES, _ROWS, _SUMS = 4096, 4, 16
_NO_FLOATS = [0.0] * _ROWS * (1 + _SUMS)
_MULTIPLIERS = [m - (1 << 64) for m in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]
# A cache holds this rank's own heads.
_CACHE = re.compile(r"cache|(^|_)past(s|_?k\w*)?$")


def input_digest(given: Sequence[tuple[str, Any]]) -> list[float]:
    """Return a checksum of the shapes and exact values, then rows for the other tensors."""
    return split_digest(given, None)[0]


def split_digest(
    given: Sequence[tuple[str, Any]], device: torch.device | None
) -> tuple[list[float], torch.Tensor | None]:
    """Return `input_digest` in two parts, without waiting for an accelerator.

    The second is on ``device``, and covers the values of the tensors there; None if there are none.
    The first covers all else, their shapes included.
    """
    exact: list[object] = []
    on_host: list[torch.Tensor] = []
    on_device: list[torch.Tensor] = []
    for name, value in given:
        if value is None or _CACHE.search(name):
            continue
        exact += [leaf for leaf in tree_leaves(value) if type(leaf) in (bool, int, float, str)]
        for tensor in signature.tensors_in(value):
            if tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
                continue
            if tensor.device == device and not tensor.is_cpu:
                exact.append((tuple(tensor.shape), tensor.is_floating_point() or tensor.dtype))
                on_device.append(tensor)
            elif tensor.is_floating_point():
                exact.append(tuple(tensor.shape))
                on_host.append(tensor)
            else:
                exact.append(tensor_checksum(tensor))
    rows = _float_rows(on_host, torch.device("cpu")).tolist() if on_host else _NO_FLOATS
    return [_checksum(exact), *rows], _device_digest(on_device) if on_device else None


def _device_digest(tensors: list[torch.Tensor]) -> torch.Tensor:
    device = tensors[0].device
    exact = [as_bytes(tensor) for tensor in tensors if not tensor.is_floating_point()]
    padding = torch.zeros(8 - sum(map(len, exact)) % 8, dtype=torch.uint8, device=device)
    words = torch.cat([*exact, padding]).view(torch.int64)
    # Each word is hashed with its position, as in SplitMix64. The products wrap around.
    words += torch.arange(len(words), device=device).mul_(_MULTIPLIERS[0])
    for multiplier in _MULTIPLIERS[1:]:
        words.bitwise_xor_((words >> 32) & 0xFFFFFFFF).mul_(multiplier)
    checksum = words.sum(0, keepdim=True) >> 12  # What a float64 holds exactly.
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    return torch.cat([checksum.double(), _float_rows(floats, device)])


def continues_cache(given: Sequence[tuple[str, Any]]) -> bool:
    """Whether the arguments are those of one decoded token: a cache, and a sequence of one."""
    has_cache = any(_CACHE.search(name) and type(v) not in (bool, type(None)) for name, v in given)
    tensors = (v for name, v in given if isinstance(v, torch.Tensor) and not _CACHE.search(name))
    # The first holds the tokens. A later one may be a mask, with 1 for its heads.
    return has_cache and next((t.shape[1] == 1 for t in tensors if t.dim() > 1), False)


def digests_match(one: list[float], other: list[float]) -> bool:
    """Whether two results of ``input_digest`` agree, within the tolerance for floats."""
    return one[0] == other[0] and all(
        math.dist(one[start + 1 : start + 1 + _SUMS], other[start + 1 : start + 1 + _SUMS])
        <= max(one[start], other[start])
        for start in range(1, len(one), 1 + _SUMS)
    )


def all_gather_rows(digest: torch.Tensor, group: Group) -> torch.Tensor:
    """Collective: return a matrix with each rank's digest as a row."""
    counts = [len(digest)] * group.size
    return collectives.all_gather_flat(digest, counts, group).view(group.size, -1)


def all_gather_values(digest: list[float], group: Group) -> list[list[float]]:
    """Collective: return each rank's digest, between the hosts."""
    sent = torch.tensor(digest, dtype=torch.float64, device=group.device)
    return all_gather_rows(sent, group).tolist()


def _float_rows(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    rows = torch.zeros(_ROWS, 1 + _SUMS, dtype=torch.float64, device=device)
    for index, tensor in enumerate(tensors):
        rows[index % _ROWS].add_(_float_digest(tensor, device))
    return rows.flatten()


def _float_digest(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tolerance between two ranks, followed by weighted sums of sampled elements."""
    sample = _sample(tensor).to(device, torch.float64)
    # The large values of a mask would drown all else.
    sample = sample.nan_to_num(0, 0, 0).masked_fill_(sample.abs() > 1e8, 0)
    # The last bits may differ, if each rank computed the values on a GPU of its own.
    rounding = max(1e-5, torch.finfo(tensor.dtype).eps)
    tolerance = 1e-2 * (sample - sample.mean()).norm() + rounding * sample.norm()
    weights = torch.arange(1, len(sample) + 1, dtype=torch.float64, device=device).square_().sin_()
    terms = functional.pad(sample * weights, (0, -len(sample) % _SUMS))
    return torch.cat([tolerance[None], terms.view(len(terms) // _SUMS, _SUMS).sum(0)])


def sample_weights(
    model: nn.Module, *, sharded: bool
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return samples of the replicated parameters, and of the tensor-parallel shards.

    Args:
        sharded: whether the ranks that are compared hold the same shards under FSDP2.
    """
    replicated, shards = [], []
    for ref in traversal.unique_refs(traversal.parameter_refs(model)):
        if ref.raw.is_meta or ref.raw.layout != torch.strided:
            continue
        backend, piece = ref.backend_and_piece(tp_local=True)
        # Other backends shard a replicated parameter over the ranks that are compared.
        if backend != NATIVE_BACKEND or (piece and not sharded):
            continue
        sample = _sample(storage.to_local(ref.raw, ref.raw))
        if ref.is_tp_sharded:
            shards.append(sample)
        else:
            replicated.append(sample.float() if sample.is_floating_point() else sample)
    return replicated, shards


def shards_checksum(shards: list[torch.Tensor]) -> float:
    """Return a checksum of the shards, or 0. A constant one is rightly the same on all ranks."""
    checksums = list(filter(None, map(shard_checksum, shards)))
    return _checksum(checksums) if checksums else 0


def shard_checksum(shard: torch.Tensor) -> tuple[object, ...] | None:
    """Return a checksum of samples of a shard; None if they are all the same, or on no device."""
    sample = _sample(shard)
    return tensor_checksum(sample) if not shard.is_meta and (sample != sample[:1]).any() else None


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().flatten()
    return flat[:: (len(flat) // _SAMPLES) | 1]


def _checksum(value: object) -> float:
    return zlib.crc32(repr(value).encode())
