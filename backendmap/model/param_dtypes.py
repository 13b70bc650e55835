"""The dtypes in which a model in mixed precision stores its weights, and gathers them."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.core import dispatch
from backendmap.model import module_state, traversal
from backendmap.model.storage import ParamRef

HALF_DTYPES = (torch.bfloat16, torch.float16)
_MATMUL_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)


def to_float32(tensor: torch.Tensor) -> torch.Tensor:
    """Return a half-precision tensor in float32, and any other as it is."""
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def make_master_weights(model: nn.Module) -> bool:
    """Cast the trainable half-precision parameters to float32. Returns whether there were any."""
    with no_torch_function_subclass(), torch.inference_mode(False):
        halves = [ref for ref in traversal.tensor_refs(model) if ref.raw.dtype in HALF_DTYPES]
        if not any(ref.raw.requires_grad for ref in halves):
            return False
        # A norm would refuse float32 inputs if its frozen weight or its statistics stayed behind.
        widen([ref for ref in halves if ref.raw.requires_grad or not is_matrix(ref)])
        return True


def widen(refs: Iterable[ParamRef]) -> None:
    """Cast the half-precision tensors among these to float32, in place."""
    for ref in refs:
        if ref.raw.dtype in HALF_DTYPES and ref.piece()._codec is None:
            ref.raw.grad, ref.raw.data = None, ref.raw.data.float()


def gather_dtype(ref: ParamRef) -> torch.dtype:
    """Return the dtype in which the replicas send each other their shards of a parameter.

    Only the weights of products and lookups are rounded. Norms, biases and the like are small,
    and autocast leaves many of their operations in float32.
    """
    state, stored = module_state.get_state(ref.layer), ref.raw
    if state is None or state.precision is None or not stored.is_floating_point():
        return stored.dtype
    return state.precision.dtype if stored.element_size() > 1 and is_matrix(ref) else stored.dtype


def is_matrix(ref: ParamRef) -> bool:
    """Whether a tensor is the weight of a product or a lookup, and not an adapter."""
    if not ref.is_parameter or ref.is_adapter:
        return False
    piece = ref.piece()
    if piece._codec is not None or len(piece.shape) < 2:
        return False
    is_stack = len(piece.shape) == 3 and 1 not in piece.shape  # The experts of a mixture.
    is_layer = dispatch.kind_of(ref.layer) in ("linear", "embedding")
    return is_stack or is_layer or isinstance(ref.layer, _MATMUL_LAYERS)
