"""Converting a model between backends. Every conversion goes through the native model."""

from __future__ import annotations

from collections import Counter
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from backendmap.core import dispatch, fqn
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed import state
from backendmap.distributed.consensus import collective_check
from backendmap.model import full_tensor, module_state, param_dtypes, param_state, traversal
from backendmap.model.ddp_guard import guard_against_ddp
from backendmap.model.integration import get_integration
from backendmap.model.piece import Piece
from backendmap.model.state_dict import share_extra_state
from backendmap.model.storage import ParamRef
from backendmap.model.transfer import Pair, Source, copy_weights

if TYPE_CHECKING:
    from backendmap.plugin import Runtime


def convert(model: nn.Module, to: str, **options: Any) -> nn.Module:
    """Collective if either side is sharded: convert a model to a backend, and return it.

    The model is changed in place, but use the result: a wrapper such as DDP is removed. Ties,
    frozen weights, buffers, hooks and the parameters' attributes are kept. Gradients are not. An
    optimizer of a native model follows it to "bmt"; any other raises at its next step.

    Args:
        model: a model on any backend that has a runtime.
        to: the target backend's name. "hf" gives the native model, unsharded on each rank.
        **options: the target's own. See docs/reference/bmtrain.md and docs/reference/frameworks.md.

    Returns:
        The converted model, without the source backend's wrappers.

    Raises:
        NotImplementedError: a backend has no runtime, or a module cannot be converted.
        ValueError: ``to`` is unknown, a tensor that must be read is on the meta device, or the
            ranks passed different models.
        TypeError: the target does not take one of the options.
        KeyError: an option names a module or an implementation that does not exist.

    Examples:
        ```python
        import torch
        import backendmap as bm

        layer = torch.nn.Linear(2, 3)
        model = bm.convert(torch.nn.DataParallel(layer), to="hf")
        assert model is layer
        ```
    """
    target = _require_runtime(to, "to")
    sources = [
        name
        for name in (*traversal.backends_in(model), NATIVE_BACKEND)
        if name != to or to == NATIVE_BACKEND
    ]
    runtimes = [_require_runtime(name, "from") for name in sources]
    refs = traversal.tensor_refs(model)
    # Tensor parallelism on the target's own groups is independent of its storage, and is kept.
    meshes = (module_state.get_dims(layer) for _, layer in traversal.named_modules(model))
    keeps_tp = to != NATIVE_BACKEND and any(dims and dims.backend == to for dims in meshes)
    stored = ((ref, *ref.backend_and_piece(tp_local=keeps_tp)) for ref in refs)
    to_gather = [(ref, piece) for ref, backend, piece in stored if piece and backend in sources]
    groups = [group for _, piece in to_gather for group in piece.axes]
    if to != NATIVE_BACKEND and (world := target.world()) is not None:
        groups.append(world)

    hint = "Build the same model on every rank, with the same weights frozen."
    with collective_check(groups, f"convert(to={to!r})", hint) as check:
        for ref, piece in to_gather:
            ref.check_not_meta(piece)
        for name, layer in traversal.named_modules(model):
            for runtime in runtimes:
                runtime.check_release(name, layer)
        target.check_adopt(model, **options)
        check.must_match = [
            (r.path, r.piece().shape, r.raw.dtype, r.raw.requires_grad) for r in refs
        ]

    share_extra_state(model)
    recorded = param_state.record_params(model)
    # Without autocast, frozen weights could not compute with the master weights.
    to_widen = [] if keeps_tp else [ref for ref in refs if _is_beside_masters(ref)]
    for _, chain in list(traversal.named_wrapper_chains(model)):
        for module in chain:
            module_state.undo_conversion(module)
    can_defer = target.accepts_empty_weights and not keeps_tp
    deferred = _DeferredWeights(to_gather if can_defer else [])
    full_tensors = _gather_full_tensors(to_gather, refs, deferred.make_placeholders())
    model = _remove_wrappers(model, sources)
    for _, layer in list(traversal.named_modules(model)):
        for runtime in runtimes:
            runtime.release(layer)
        if not keeps_tp:
            module_state.undo(layer)
    for ref, piece in to_gather:
        ref.replace(full_tensors[id(piece.tensor)])
    _report_dequantized(model, [ref for ref, piece in to_gather if piece._codec is not None])
    # The backend frees each full tensor as it shards it.
    del to_gather, full_tensors
    param_dtypes.widen(to_widen)
    try:
        model = target._shard_model(model, partial(target.adopt, **options), recorded)
    except (KeyError, NotImplementedError, TypeError, ValueError, Warning):
        # A refusal is raised on all ranks, and must not leave the placeholders as the weights.
        deferred.fill(model)
        raise
    deferred.fill(model)
    guard_against_ddp(model)
    return model


class _DeferredWeights:
    """Copies of this rank's shards, which go to the new backend's without a full model between."""

    def __init__(self, stored: list[tuple[ParamRef, Piece]]) -> None:
        self._sources: dict[int, Source] = {}
        self._memory: dict[torch.dtype, torch.Tensor] = {}
        for ref, piece in stored:
            is_weight = ref.is_parameter and piece.dtype.is_floating_point
            if is_weight and piece._is_sharded and id(piece.tensor) not in self._sources:
                like = torch.empty(0, dtype=piece.dtype, device="meta")
                like.requires_grad_(piece.tensor.requires_grad)
                parts = [(box, view.clone()) for box, view in piece.parts]
                copied = Piece(like, piece.shape, parts, piece.axes)
                self._sources[id(piece.tensor)] = Source(ref, copied)

    def make_placeholders(self) -> dict[int, Any]:
        """Return full parameters, by the old ones' ids, all in the largest one's memory."""
        pieces = {key: source.piece for key, source in self._sources.items()}
        for piece in sorted(pieces.values(), key=lambda each: -prod(each.shape)):
            if piece.dtype not in self._memory:
                self._memory[piece.dtype] = torch.full(
                    [prod(piece.shape)], torch.nan, dtype=piece.dtype, device=piece.axes[0].device
                )
        return {
            key: nn.Parameter(
                self._memory[piece.dtype][: prod(piece.shape)].view(piece.shape).data,
                piece.tensor.requires_grad,
            )
            for key, piece in pieces.items()
        }

    def fill(self, model: nn.Module) -> None:
        """Collective: give the converted model its values."""
        shared = {memory.untyped_storage().data_ptr() for memory in self._memory.values()}
        pairs = []
        for source in self._sources.values():
            ref = traversal.get_ref(model, source.ref.path)
            # The backend has left this one whole, or has kept a view of it.
            if ref.raw.untyped_storage().data_ptr() in shared:
                ref.raw.data = ref.raw.data.clone()
            pairs.append(Pair(source, ref, ref.piece()))
        self._memory.clear()
        for world in state.world_groups() if pairs else ():
            copy_weights(pairs, world)


def _report_dequantized(model: nn.Module, refs: list[ParamRef]) -> None:
    """Tell the library of each model around these weights that they are no longer quantised."""
    around = {name for ref in refs for name in fqn.with_parents(ref.path)}
    for name, module in traversal.named_modules(model):
        if name in around:
            get_integration(module).after_dequantize(module)


def _is_beside_masters(ref: ParamRef) -> bool:
    attached = module_state.get_state(ref.layer)
    return bool(attached and attached.precision and attached.precision.has_widened)


def _require_runtime(backend: str, direction: str) -> Runtime:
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


def _gather_full_tensors(
    to_gather: list[tuple[ParamRef, Piece]], refs: list[ParamRef], full_tensors: dict[int, Any]
) -> dict[int, Any]:
    """Collective: add the full tensor of each piece that has none, by ``id(piece.tensor)``."""
    quantized = {id(piece.tensor) for _, piece in to_gather if piece._codec is not None}
    floats = (r for r in refs if r.is_parameter and r.raw.is_floating_point())
    dtypes = Counter(r.raw.dtype for r in floats if id(r.raw) not in quantized)
    for ref, piece in to_gather:
        if id(piece.tensor) not in full_tensors:
            full = full_tensor.gather_full_tensor(piece)
            if piece._codec is not None:
                full = full.to(_dequantized_dtype(ref, piece, dtypes))
            if ref.is_parameter:
                full = nn.Parameter(full, requires_grad=piece.tensor.requires_grad)
            full_tensors[id(piece.tensor)] = full
    return full_tensors


def _remove_wrappers(model: nn.Module, sources: list[str]) -> nn.Module:
    """Remove the source backends' wrappers from the module tree."""

    def unwrap(module: nn.Module) -> nn.Module:
        *outer, inner = traversal.wrapper_chain(module)
        return next((w for w in outer if dispatch.backend_of(w) not in sources), inner)

    for _, layer in list(traversal.named_modules(model)):
        for key, child in layer._modules.items():
            if child is not None:
                layer._modules[key] = unwrap(child)
    return unwrap(model)
