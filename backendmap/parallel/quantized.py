"""Quantised layers in ``parallelize``: they stay as they are, in full on every rank."""

from __future__ import annotations

from torch import nn

from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import traversal
from backendmap.model.convert import convert
from backendmap.model.storage import ParamRef
from backendmap.parallel import digests


def _quantized_refs(model: nn.Module) -> list[ParamRef]:
    refs = traversal.parameter_refs(model) if traversal.backends_in(model) else ()
    return [ref for ref in refs if ref.piece()._codec is not None]


def sharding_backends(model: nn.Module) -> list[str]:
    """Return the backends in a model, other than the native one and those that quantise."""
    quantizing = {ref.backend_and_piece()[0] for ref in _quantized_refs(model)}
    return [name for name in traversal.backends_in(model) if name not in quantizing]


def check_quantized(model: nn.Module, dims: ParallelDims) -> object:
    """Raise if the quantised layers cannot run so. Return a digest, as they are not broadcast."""
    refs = _quantized_refs(model)
    causes = [f"{axis}={dims.size(axis)}" for axis in ("tp", "cp", "ep") if dims.size(axis) > 1]
    causes += [f"the backend {dims.backend!r}"] if dims.backend != NATIVE_BACKEND else []
    if refs and causes:
        raise NotImplementedError(
            f"parallelize() cannot shard a model on backend {refs[0].backend_and_piece()[0]!r} "
            f'with {causes[0]}, since {refs[0].path} is quantised. Use dp on the backend "hf", or '
            'dequantise it with convert(model, to="hf") first.'
        )
    codecs = (ref.piece()._codec for ref in refs if dims.size() > 1)
    return [digests.shard_checksum(codec.decode()) for codec in codecs if codec is not None]


def to_native(model: nn.Module) -> nn.Module:
    """Collective: take a model off the backend that shards it, but keep quantised layers."""
    if sharding_backends(model):
        return convert(model, to=NATIVE_BACKEND)
    for runtime in traversal.get_runtimes(model)[1:]:
        runtime.prepare(model)
    return model
