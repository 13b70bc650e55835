"""The values that the base model's tensors would have with the active adapter merged.

Nothing here changes the model, and no rank needs more of a weight than it holds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod

import torch
from torch import nn

from backendmap.adapters import dora, linearity
from backendmap.adapters.layers import BIAS, AnyLora, Bias, Lora, get_adapters
from backendmap.adapters.replacements import TrainableTokens, WeightCopy
from backendmap.adapters.targets import ModuleIndex
from backendmap.layout.boxes import Box, slices
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.adapter_state import Adapter
from backendmap.model.description import describe, is_transposed
from backendmap.model.piece import Piece
from backendmap.model.storage import ParamRef

Merge = Callable[[Box, torch.Tensor], torch.Tensor]

_CHUNK_ELEMENTS = 1 << 22


def active_adapters(ref: ParamRef) -> list[Adapter]:
    """Return the adapters that change a tensor, in their order. BitFit's new biases change none."""
    state = adapter_state.get_adapter_state(ref.layer)
    return [
        each
        for each in (state.active_adapters() if state else ())
        if not isinstance(each, Bias)
        if each.target == ref.name or (ref.name == BIAS and _has_bias(each))
    ]


def _has_bias(adapter: Adapter) -> bool:
    return isinstance(adapter, Lora) and adapter.has_bias


def merged_refs(model: nn.Module) -> list[ParamRef]:
    """Return the tensors that the active adapter changes. Never communicates.

    A tied weight appears only under the names of the layers whose adapters change it.
    """
    return [ref for ref in traversal.tensor_refs(model) if active_adapters(ref)]


def check_mergeable(model: nn.Module, refs: list[ParamRef]) -> None:
    """Raise if a merge would change an output, apart from that of a tied layer."""
    layers = ModuleIndex(model)
    for ref in refs:
        for adapter in active_adapters(ref):
            if isinstance(adapter, Lora):
                reader = layers.reader_of(ref.layer) if adapter.is_lookup else None
            else:
                reader = layers.parameter_reader(ref)
            if reader:
                raise ValueError(
                    f"{ref.path} is also used by {reader} itself, which a merge would change too. "
                    "Keep the adapter unmerged, or untie the weights first."
                )
            if isinstance(adapter, Lora) and not linearity.is_linear_in_its_weight(ref.layer):
                raise ValueError(
                    f"The class of {ref.path} computes more than a linear map, so a merge would "
                    "change its output. Keep the adapter unmerged."
                )
            is_added = Bias() in get_adapters(ref.layer)
            lacks_bias = is_added or ref.layer._parameters.get(BIAS) is None
            if _has_bias(adapter) and lacks_bias:
                raise ValueError(
                    f"The LoRA of {ref.path} has a lora_bias, and its layer has no bias to merge "
                    "that into. Keep the adapter unmerged."
                )


def merge_key(ref: ParamRef) -> object:
    """Return a value that is equal for two names of a tied weight if their merged values are."""
    return tuple(
        (
            tuple(id(ref.layer._parameters[name]) for name in _used_names(ref, each)),
            each.scale and each.scale / describe(ref.layer).scale,
        )
        for each in active_adapters(ref)
    )


def _used_names(ref: ParamRef, adapter: Adapter) -> tuple[str, ...]:
    if not _has_bias(adapter):
        return adapter.names
    return adapter.names[2:] if ref.name == BIAS else adapter.names[:2]


def prepare_merge(ref: ParamRef) -> Merge:
    """Collective if the model is sharded: gather the adapters' parameters that change a tensor.

    Returns:
        A function that never communicates. Given a box of the stored tensor and the base's values
        there, it returns the merged values as a new tensor, in float32 or float64.
    """
    steps: list[Merge] = []
    for adapter in active_adapters(ref):
        values = [_read(ref.layer, name) for name in _used_names(ref, adapter)]
        if isinstance(adapter, WeightCopy):
            steps.append(partial(_replace, values[0]))
        elif isinstance(adapter, TrainableTokens):
            steps.append(partial(_replace_rows, adapter, values[0]))
        elif isinstance(adapter, Lora) and ref.name == BIAS:
            steps.append(partial(_add, values[0] * adapter.scale))
        else:
            assert isinstance(adapter, AnyLora)
            steps.append(_prepare_product(ref, adapter, *values[:2]))
            if isinstance(adapter, Lora) and adapter.use_dora:
                dim = _feature_dim(ref, adapter)
                squares = _sum_squares(ref, dim, partial(run_steps, tuple(steps)))
                factor = dora.divide(values[2].to(squares), squares)
                steps.append(partial(_multiply, factor, dim))
    return partial(run_steps, steps)


def initial_magnitude(ref: ParamRef, lora: Lora, copy: ParamRef | None) -> torch.Tensor:
    """Collective: return the norm of each output feature of a weight, or of its ``copy``."""
    steps = [partial(_replace, _read(copy.layer, copy.name))] if copy else []
    return _sum_squares(ref, _feature_dim(ref, lora), partial(run_steps, steps)).sqrt()


def _read(layer: nn.Module, name: str) -> torch.Tensor:
    ref = ParamRef(name, layer, name)
    piece = ref.stored_piece()
    # The copy of an embedding is large, and most often whole on each rank.
    return ref.raw.detach() if piece is None else full_tensor.gather_full_tensor(piece)


def run_steps(steps: Sequence[Merge], box: Box, values: torch.Tensor) -> torch.Tensor:
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    values = values.detach().to(dtype, copy=not steps)
    with torch.autocast(values.device.type, enabled=False):
        for step in steps:
            values = step(box, values)
    return values


def _replace(full: torch.Tensor, box: Box, values: torch.Tensor) -> torch.Tensor:
    return box.select(full).to(values, copy=True)


def _replace_rows(
    adapter: TrainableTokens, rows: torch.Tensor, box: Box, values: torch.Tensor
) -> torch.Tensor:
    return adapter.replace_rows(values, box.offsets[0], rows[:, slices(*box)[1]])


def _add(full: torch.Tensor, box: Box, values: torch.Tensor) -> torch.Tensor:
    return values + box.select(full).to(values)


def _multiply(factor: torch.Tensor, dim: int, box: Box, values: torch.Tensor) -> torch.Tensor:
    return values * factor[slices(*box)[dim]].to(values).unsqueeze(1 - dim)


def add_product(
    left: torch.Tensor, right: torch.Tensor, scale: float, box: Box, values: torch.Tensor
) -> torch.Tensor:
    *experts, rows, columns = slices(*box)
    left, right = left[(*experts, rows)], right[(*experts, slice(None), columns)]
    add = torch.baddbmm if experts else torch.addmm
    return add(values, left.to(values), right.to(values), alpha=scale)


def _feature_dim(ref: ParamRef, lora: Lora) -> int:
    """Return the dimension of the stored weight that has the output features."""
    return int(lora.is_lookup != is_transposed(ref))


def _prepare_product(ref: ParamRef, lora: AnyLora, a: torch.Tensor, b: torch.Tensor) -> Merge:
    if isinstance(lora, Lora):
        is_flipped = _feature_dim(ref, lora) != lora.is_tied
        scale = lora.scale / describe(ref.layer).scale
    else:
        is_flipped, scale = lora.is_transposed, lora.scale
    return partial(add_product, *((a.mT, b.mT) if is_flipped else (b, a)), scale)


def _iter_chunks(piece: Piece) -> Iterator[tuple[Box, torch.Tensor]]:
    """Yield this rank's part of a matrix, a few rows at a time."""
    for ((row, column), sizes), view in full_tensor.read_parts(piece):
        step = max(_CHUNK_ELEMENTS // max(prod(sizes[1:]), 1), 1)
        for index, chunk in enumerate(view.split(step)):
            yield Box((row + index * step, column), tuple(chunk.shape)), chunk


def _sum_squares(ref: ParamRef, dim: int, merge: Merge) -> torch.Tensor:
    """Collective: return the squared norm of each feature along ``dim`` of the merged weight."""
    piece = ref.piece()
    groups = [group for group in piece.axes if group.size > 1]
    dtype = torch.float64 if piece.dtype == torch.float64 else torch.float32
    device = groups[0].device if groups else piece.tensor.device
    squares = torch.zeros(piece.shape[dim], dtype=dtype, device=device)
    for box, values in _iter_chunks(piece):
        squares[slices(*box)[dim]] += merge(box, values).square_().sum(1 - dim).to(device)
    for group in groups:
        group.all_reduce(squares)
    return squares * describe(ref.layer).scale ** 2
