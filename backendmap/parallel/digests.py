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
from backendmap.distributed.consensus import tensor_checksum
from backendmap.model import signature, storage, traversal

_SAMPLES, _ROWS, _SUMS = 4096, 4, 16
# A cache holds this rank's own heads.
_CACHE = re.compile(r"cache|(^|_)past(s|_?k\w*)?$")


def input_digest(given: Sequence[tuple[str, Any]]) -> list[float]:
    """Return a checksum of the shapes and exact values, then rows for the other tensors."""
    exact: list[object] = []
    floats: list[list[float]] = []
    for name, value in given:
        if value is None or _CACHE.search(name):
            continue
        exact += [leaf for leaf in tree_leaves(value) if type(leaf) in (bool, int, float, str)]
        for tensor in signature.tensors_in(value):
            if tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
                continue
            if tensor.is_floating_point():
                exact.append(tuple(tensor.shape))
                floats.append(_float_digest(tensor))
            else:
                exact.append(tensor_checksum(tensor))
    empty = [0.0] * (1 + _SUMS)
    rows = (zip(empty, *floats[start::_ROWS], strict=True) for start in range(_ROWS))
    return [_checksum(exact), *(sum(terms) for row in rows for terms in row)]


def digests_match(one: list[float], other: list[float]) -> bool:
    """Whether two results of ``input_digest`` agree, within the tolerance for floats."""
    return one[0] == other[0] and all(
        math.dist(one[start + 1 : start + 1 + _SUMS], other[start + 1 : start + 1 + _SUMS])
        <= max(one[start], other[start])
        for start in range(1, len(one), 1 + _SUMS)
    )


def _float_digest(tensor: torch.Tensor) -> list[float]:
    """Return the tolerance between two ranks, followed by weighted sums of sampled elements."""
    sample = _sample(tensor).to("cpu", torch.float64)
    # The large values of a mask would drown all else.
    sample = sample.nan_to_num(0, 0, 0).masked_fill_(sample.abs() > 1e8, 0)
    # The last bits may differ, if each rank computed the values on a GPU of its own.
    rounding = max(1e-5, torch.finfo(tensor.dtype).eps)
    tolerance = 1e-2 * (sample - sample.mean()).norm() + rounding * sample.norm()
    weights = torch.arange(1, len(sample) + 1, dtype=torch.float64, device="cpu").square_().sin_()
    terms = functional.pad(sample * weights, (0, -len(sample) % _SUMS))
    return [float(tolerance), *terms.view(len(terms) // _SUMS, _SUMS).sum(0).tolist()]


def weight_digest(model: nn.Module, *, sharded: bool) -> tuple[list[float], float]:
    """Return the digest of the replicated parameters, and a checksum of the sharded ones or 0.

    A constant shard is left out of the checksum, because it is rightly the same on all ranks.

    Args:
        sharded: whether the ranks that are compared hold the same shards under FSDP2.
    """
    replicated, shard_checksums = [], []
    for ref in traversal.unique_refs(traversal.parameter_refs(model)):
        if ref.raw.is_meta or ref.raw.layout != torch.strided:
            continue
        backend, piece = ref.backend_and_piece(tp_local=True)
        # Other backends shard a replicated parameter over the ranks that are compared.
        if backend != NATIVE_BACKEND or (piece and not sharded):
            continue
        sample = _sample(storage.to_local(ref.raw, ref.raw))
        if not ref.is_tp_sharded:
            replicated.append(sample.float() if sample.is_floating_point() else sample)
        elif checksum := shard_checksum(sample):
            shard_checksums.append(checksum)
    return input_digest([("", replicated)]), _checksum(shard_checksums) if shard_checksums else 0


def shard_checksum(shard: torch.Tensor) -> tuple[object, ...] | None:
    """Return a checksum of samples of a shard; None if they are all the same, or on no device."""
    sample = _sample(shard)
    return tensor_checksum(sample) if not shard.is_meta and (sample != sample[:1]).any() else None


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().flatten()
    return flat[:: (len(flat) // _SAMPLES) | 1]


def _checksum(value: object) -> float:
    return zlib.crc32(repr(value).encode())
