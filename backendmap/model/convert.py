"""Moving a model between backends. Every move goes through the plain model."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed.consensus import collective_check
from backendmap.model import full_tensor, module_state, traversal
from backendmap.model.piece import Piece
from backendmap.model.storage import ParamRef

if TYPE_CHECKING:
    from backendmap.plugin import Runtime


def convert(model: nn.Module, to: str, **options: Any) -> nn.Module:
    """Collective if either side is sharded: put a model on a backend, and return it.

    The model is changed in place, but use the result: a wrapper such as DDP is taken off.
    ``to="hf"`` gives the plain model, whole on each rank. Ties, frozen weights, buffers and the
    modules' hooks are kept. Gradients are not, and an optimizer must be made afterwards.

    Args:
        options: for the target. See docs/bmtrain.md and docs/frameworks.md.
    """
    target = _runtime(to, "to")
    sources = [
        name
        for name in (*traversal.backends_in(model), NATIVE_BACKEND)
        if name != to or to == NATIVE_BACKEND
    ]
    runtimes = [_runtime(name, "from") for name in sources]
    refs = traversal.tensor_refs(model)
    # Tensor parallelism on the target's own groups lies under its storage, and stays.
    meshes = (module_state.get_dims(layer) for _, layer in traversal.named_modules(model))
    stays_cut = to != NATIVE_BACKEND and any(dims and dims.backend == to for dims in meshes)
    kept = ((ref, *ref.backend_and_piece(tp_local=stays_cut)) for ref in refs)
    leaving = [(ref, piece) for ref, keeper, piece in kept if piece and keeper in sources]
    groups = [group for _, piece in leaving for group in piece.axes]
    if to != NATIVE_BACKEND and (world := target.world()) is not None:
        groups.append(world)

    hint = "Build the same model on every rank, with the same weights frozen."
    with collective_check(groups, f"convert(to={to!r})", hint) as check:
        for ref, piece in leaving:
            ref.check_not_meta(piece)
        for name, layer in traversal.named_modules(model):
            for runtime in runtimes:
                runtime.check_release(name, layer)
        target.check_adopt(model, **options)
        check.must_match = [
            (s.path, s.piece().shape, s.raw.dtype, s.raw.requires_grad) for s in refs
        ]

    wholes = _gathered(leaving, refs)
    model = _unwrapped(model, sources)
    for _, layer in list(traversal.named_modules(model)):
        for runtime in runtimes:
            runtime.release(layer)
        if not stays_cut:
            module_state.undo(layer)
    for ref, piece in leaving:
        ref.replace(wholes[id(piece.tensor)])
    return target.adopt(model, **options)


def _runtime(backend: str, direction: str) -> Runtime:
    runtime = dispatch.get_component(backend, "runtime")
    if runtime is None:
        raise NotImplementedError(
            f"Backend {backend!r} only names its classes and has no runtime, so no model converts "
            f"{direction} it. Build the other model, and pass full_state_dict() to "
            "load_full_state_dict()."
        )
    return runtime


def _dequantized_dtype(ref: ParamRef, piece: Piece, others: Counter[torch.dtype]) -> torch.dtype:
    """Return a dtype that suits the model. A quantised layer takes any, and ignores a cast."""
    bias = ref.layer._parameters.get("bias")
    if bias is not None and bias.is_floating_point():
        return bias.dtype
    if piece._codec is not None and piece._codec.dtype in others:
        return piece.dtype
    return max(others, key=others.__getitem__, default=piece.dtype)


def _gathered(leaving: list[tuple[ParamRef, Piece]], refs: list[ParamRef]) -> dict[int, Any]:
    """Collective: return a whole, plain tensor for each piece, by the id of its own."""
    dtypes = Counter(s.raw.dtype for s in refs if s.is_parameter and s.raw.is_floating_point())
    wholes: dict[int, Any] = {}
    for ref, piece in leaving:
        if id(piece.tensor) not in wholes:
            whole = full_tensor.gather_full_tensor(piece)
            if piece._codec is not None:
                whole = whole.to(_dequantized_dtype(ref, piece, dtypes))
            if ref.is_parameter:
                whole = nn.Parameter(whole, requires_grad=piece.tensor.requires_grad)
            wholes[id(piece.tensor)] = whole
    return wholes


def _unwrapped(model: nn.Module, sources: list[str]) -> nn.Module:
    """Take the wrappers of the source backends out of the tree."""

    def bare(module: nn.Module) -> nn.Module:
        *outer, inner = traversal.wrapper_chain(module)
        return next((w for w in outer if dispatch.backend_of(w) not in sources), inner)

    for _, layer in list(traversal.named_modules(model)):
        for key, child in layer._modules.items():
            if child is not None:
                layer._modules[key] = bare(child)
    return bare(model)
