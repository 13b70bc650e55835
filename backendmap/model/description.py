"""``describe``: a layer's kind, shapes and dtype, however its backend stores it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from backendmap._compat.pickles import safe_under_old_path
from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.core.kinds import NORMS, WEIGHT_DIMENSIONS
from backendmap.model import traversal
from backendmap.model.piece import Piece
from backendmap.model.storage import ParamRef, get_storages


@safe_under_old_path
@dataclass(frozen=True, kw_only=True)
class Description:
    """The logical properties of one layer. A field that its kind does not have is None.

    Attributes:
        kind: "linear", "embedding", "layer_norm", "rms_norm", "module", or a plugin's own.
        backend: the most specific backend of the layer or its parameters.
        shapes: the global shape, as ``read`` gives it, of each of the layer's own parameters.
        dtype: the dtype that ``read`` gives for the first parameter; None without parameters.
        bias: whether there is a bias parameter.
        scale: the layer computes with ``scale * weight``. It is 1 unless the backend has one.
        quantization: the weight's quantisation format, such as "nf4", if any.
        in_features: a linear's number of input features.
        out_features: a linear's number of output features.
        num_embeddings: an embedding's number of rows.
        embedding_dim: the size of each of an embedding's rows.
        normalized_shape: the trailing dimensions that a norm normalises over.
        eps: the epsilon of a norm.
    """

    kind: str
    backend: str
    shapes: dict[str, tuple[int, ...]]
    dtype: torch.dtype | None
    bias: bool
    scale: float = 1.0
    quantization: str | None = None
    in_features: int | None = None
    out_features: int | None = None
    num_embeddings: int | None = None
    embedding_dim: int | None = None
    normalized_shape: tuple[int, ...] | None = None
    eps: float | None = None


def is_transposed(ref: ParamRef) -> bool:
    """Whether ``ref`` is a linear's weight that the native model stores as (in, out)."""
    return ref.name == "weight" and any(s.transposed(ref.layer) for s in get_storages(ref.layer))


def logical_shape(ref: ParamRef, piece: Piece) -> tuple[int, ...]:
    """Return the global shape that ``read`` gives, in which a linear's weight is (out, in)."""
    return piece.shape[::-1] if is_transposed(ref) else piece.shape


def describe(layer: nn.Module) -> Description:
    """Return the logical properties of a layer. Never communicates, so one rank may call it.

    Args:
        layer: a module on any backend, with or without wrappers.

    Returns:
        The layer's `Description`, with global shapes.

    Raises:
        TypeError: ``layer`` is not a module.
        ValueError: the layer is lazy, and has no shapes yet.

    Examples:
        ```python
        import torch
        import backendmap as bm

        info = bm.describe(torch.nn.Linear(2, 3))
        assert (info.kind, info.in_features, info.shapes["weight"]) == ("linear", 2, (3, 2))
        ```
    """
    chain = traversal.wrapper_chain(layer)
    layer = chain[-1]
    kind = dispatch.kind_of(layer) or "module"
    refs = traversal.own_parameters("", layer)
    pieces = [ref.piece() for ref in refs]
    shapes = {r.name: logical_shape(r, p) for r, p in zip(refs, pieces, strict=True)}
    backends = (dispatch.backend_of(obj) for obj in (*chain, *(ref.raw for ref in refs)))
    scales = (storage.scale(layer) for storage in get_storages(layer))
    return Description(
        kind=kind,
        backend=next(
            (backend for backend in backends if backend and backend != NATIVE_BACKEND),
            NATIVE_BACKEND,
        ),
        shapes=shapes,
        dtype=pieces[0].dtype if pieces else None,
        bias="bias" in shapes,
        scale=next((scale for scale in scales if scale is not None), 1.0),
        quantization=next((piece._codec.name for piece in pieces if piece._codec), None),
        **_size_fields(kind, layer, shapes.get("weight")),
    )


def _size_fields(kind: str, layer: nn.Module, weight: tuple[int, ...] | None) -> dict[str, Any]:
    # A parametrised layer has no weight of its own, so fall back on its attributes.
    attributes = vars(layer)
    if kind in NORMS:
        eps = attributes.get("eps", attributes.get("variance_epsilon"))
        return {"normalized_shape": weight or attributes.get("normalized_shape"), "eps": eps}
    names = WEIGHT_DIMENSIONS.get(kind)
    if names is None:
        return {}
    if weight is None or len(weight) != 2:
        return {name: attributes.get(name) for name in names}
    return dict(zip(names, weight, strict=True))
