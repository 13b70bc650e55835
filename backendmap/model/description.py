"""What a layer is, whatever way its backend stores it."""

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
    """The logical facts of one layer. A field that its kind does not have is None.

    Attributes:
        kind: "linear", "embedding", "layer_norm", "rms_norm", "module", or a plugin's own.
        backend: the most specific backend of the layer or its parameters.
        shapes: the shape that ``read`` gives for each of the layer's own parameters.
        dtype: that which ``read`` gives for the first parameter.
        bias: whether there is a bias parameter.
        scale: the layer computes with ``scale * weight``. It is 1 unless the backend says not.
        quantization: the lossy form that the weight is kept in, such as "nf4", if any.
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
    """Whether the slot is a linear's weight that the plain model keeps as (in, out)."""
    return ref.name == "weight" and any(s.transposed(ref.layer) for s in get_storages(ref.layer))


def logical_shape(ref: ParamRef, piece: Piece) -> tuple[int, ...]:
    return piece.shape[::-1] if is_transposed(ref) else piece.shape


def describe(layer: nn.Module) -> Description:
    """Return the logical facts of a layer. Never communicates, so one rank may call it alone."""
    chain = traversal.wrapper_chain(layer)
    layer = chain[-1]
    kind = dispatch.kind_of(layer) or "module"
    refs = traversal.own_parameters("", layer)
    pieces = [ref.piece() for ref in refs]
    shapes = {s.name: logical_shape(s, p) for s, p in zip(refs, pieces, strict=True)}
    owners = (dispatch.backend_of(part) for part in (*chain, *(ref.raw for ref in refs)))
    scales = (storage.scale(layer) for storage in get_storages(layer))
    return Description(
        kind=kind,
        backend=next(
            (owner for owner in owners if owner and owner != NATIVE_BACKEND), NATIVE_BACKEND
        ),
        shapes=shapes,
        dtype=pieces[0].dtype if pieces else None,
        bias="bias" in shapes,
        scale=next((scale for scale in scales if scale is not None), 1.0),
        quantization=next((piece._codec.name for piece in pieces if piece._codec), None),
        **_sizes(kind, layer, shapes.get("weight")),
    )


def _sizes(kind: str, layer: nn.Module, weight: tuple[int, ...] | None) -> dict[str, Any]:
    # A parametrised layer has no weight of its own, so its attributes must do.
    stated = vars(layer)
    if kind in NORMS:
        eps = stated.get("eps", stated.get("variance_epsilon"))
        return {"normalized_shape": weight or stated.get("normalized_shape"), "eps": eps}
    names = WEIGHT_DIMENSIONS.get(kind)
    if names is None:
        return {}
    if weight is None or len(weight) != 2:
        return {name: stated.get(name) for name in names}
    return dict(zip(names, weight, strict=True))
