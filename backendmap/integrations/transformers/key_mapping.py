"""Mapping a file's keys to a model's names and back: transformers renames and fuses weights."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from backendmap.checkpoint.io.lazy_tensor import LazyTensor, Shape
from backendmap.checkpoint.io.reader import FileReader
from backendmap.layout.boxes import Box
from backendmap.model import traversal
from backendmap.model.piece import Piece

# Buffers that older releases stored.
_OUTDATED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.(masked_bias)$")


@dataclass(eq=False)
class _ConvertedTensor(LazyTensor):
    """A tensor that is computed from stored ones, which are read in full."""

    dtype: torch.dtype
    shape: Shape
    inputs: list[LazyTensor]
    compute: Callable[[], torch.Tensor]

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        for tensor in self.inputs:
            yield from tensor.spans(Box.full(tensor.shape))

    def fill(self, box: Box, target: torch.Tensor) -> None:
        target.copy_(box.select(self.compute()))


@dataclass(eq=False)
class _JoinedTensor(LazyTensor):
    """The ``torch.cat`` or ``torch.stack`` of stored tensors, such as experts, read box by box."""

    parts: Sequence[LazyTensor]
    dim: int
    is_stacked: bool

    def __post_init__(self) -> None:
        metas = [torch.empty(part.shape, dtype=part.dtype, device="meta") for part in self.parts]
        joined = (torch.stack if self.is_stacked else torch.cat)(metas, self.dim)
        self.dtype, self.shape, self.dim = joined.dtype, tuple(joined.shape), self.dim % joined.ndim

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if func is torch.transpose:
            return _TransposedTensor(args[0], (kwargs["dim0"], kwargs["dim1"]))
        if func not in (torch.cat, torch.stack):
            return NotImplemented
        return cls(args[0], kwargs["dim"], func is torch.stack)

    def _overlaps(self, box: Box) -> Iterator[tuple[LazyTensor, Box, Box]]:
        """Yield each part that the box meets, with their overlap in the part and in the box."""
        dim, start = self.dim, 0
        for part in self.parts:
            offsets, sizes = [0] * len(self.shape), list(self.shape)
            offsets[dim], sizes[dim] = start, 1 if self.is_stacked else part.shape[dim]
            start += sizes[dim]
            place = Box(tuple(offsets), tuple(sizes))
            if all((overlap := place.intersect(box)).sizes):
                own = overlap.relative_to(place)
                if self.is_stacked:
                    own = Box(*(each[:dim] + each[dim + 1 :] for each in own))
                yield part, own, overlap.relative_to(box)

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        for part, own, _ in self._overlaps(box):
            yield from part.spans(own)

    def fill(self, box: Box, target: torch.Tensor) -> None:
        for part, own, place in self._overlaps(box):
            view = place.select(target)
            part.fill(own, view.squeeze(self.dim) if self.is_stacked else view)


@dataclass(eq=False)
class _TransposedTensor(LazyTensor):
    """The ``torch.transpose`` of a stored tensor, such as fused experts, read box by box."""

    source: LazyTensor
    dims: tuple[int, int]

    def __post_init__(self) -> None:
        self.dtype, self.shape = self.source.dtype, self._swap(self.source.shape)

    def contiguous(self) -> _TransposedTensor:
        return self

    def _swap(self, values: Shape) -> Shape:
        swapped, (one, other) = list(values), self.dims
        swapped[one], swapped[other] = values[other], values[one]
        return tuple(swapped)

    def spans(self, box: Box) -> Iterator[tuple[FileReader, int, int]]:
        return self.source.spans(Box(*map(self._swap, box)))

    def fill(self, box: Box, target: torch.Tensor) -> None:
        self.source.fill(Box(*map(self._swap, box)), target.transpose(*self.dims))


class _FullShapes:
    """Stands in for a model in a converter, which would take a shard's shape for its weight's."""

    def __init__(self, model: Any) -> None:
        self._model = model
        pieces = {ref.path: ref.piece() for ref in traversal.tensor_refs(model, aliases=True)}
        self.tensors = on_meta(pieces)

    def get_parameter(self, name: str) -> torch.Tensor:
        return self.tensors[name]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def on_meta(sources: Mapping[str, Piece | LazyTensor]) -> dict[str, torch.Tensor]:
    """Return a meta tensor with the full shape and the dtype of each."""
    return {k: torch.empty(v.shape, dtype=v.dtype, device="meta") for k, v in sources.items()}


def map_checkpoint_keys(
    model: Any, names: set[str], stored: dict[str, LazyTensor]
) -> dict[str, LazyTensor]:
    """Return the stored tensors under the model's ``names``, as ``from_pretrained`` finds them."""
    # Some converters keep a weight's name, and change its shape.
    if stored.keys() <= names and all(
        stored[name].shape == tensor.shape
        for name, tensor in _FullShapes(model).tensors.items()
        if name in stored
    ):
        return stored
    from transformers.conversion_mapping import get_model_conversion_mapping

    return apply_rules(model, names, stored, get_model_conversion_mapping(model))


def apply_rules(
    model: Any, names: set[str], stored: dict[str, LazyTensor], rules: list[Any]
) -> dict[str, LazyTensor]:
    """Return the stored tensors as transformers' renamings and converters leave them."""
    from transformers import core_model_loading as loading

    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    ignored = [*_OUTDATED, *(model._keys_to_ignore_on_load_unexpected or ())]
    known, prefix = dict.fromkeys(names, True), model.base_model_prefix
    mapped: dict[str, LazyTensor] = {}
    sources: dict[str, list[tuple[str, str, LazyTensor]]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if name not in names and key in names:
            name, pattern = key, None
        if name in names and pattern is not None:
            sources.setdefault(name, []).append((key, pattern, stored[key]))
        elif name in names and name not in mapped:
            mapped[name] = stored[key]
        elif not any(re.search(outdated, key) for outdated in ignored):
            mapped.setdefault(key, stored[key])
    unsharded = _FullShapes(model)
    for name, own_sources in sources.items():
        rule = by_pattern[own_sources[0][1]]
        convert = partial(_run_converter, unsharded, rule, name, own_sources)
        inputs = [tensor for _, _, tensor in own_sources]
        try:
            converted = convert(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"The stored tensors of {name} do not fit together: {error}") from None
        kinds = [type(op) for op in rule.operations]
        is_join = set(kinds) <= {loading.MergeModulelist, loading.Concatenate}
        if is_join or kinds == [loading.Transpose]:
            mapped |= convert(lambda tensor: _JoinedTensor([tensor], 0, is_stacked=False))
            continue
        for result, meta in converted.items():
            compute = partial(_read_converted, convert, result)
            mapped[result] = _ConvertedTensor(meta.dtype, tuple(meta.shape), inputs, compute)
    return mapped


def _read_converted(convert: Callable[..., dict[str, torch.Tensor]], name: str) -> torch.Tensor:
    return convert(LazyTensor.read)[name]


def _run_converter(
    model: Any,
    rule: Any,
    name: str,
    sources: list[tuple[str, str, LazyTensor]],
    get: Callable[[LazyTensor], Any],
) -> dict[str, Any]:
    rule = copy.deepcopy(rule)
    for key, pattern, tensor in sources:
        rule.add_tensor(name, key, pattern, partial(get, tensor))
    converted = rule.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}


class Source(NamedTuple):
    """The weights that a saved tensor is made of. Unless it is converted, it is the only one."""

    names: tuple[str, ...]
    is_converted: bool


def revert(model: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return weights as the tensors that transformers saves, under their keys."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, weights)


def find_sources(
    model: Any, weights: dict[str, torch.Tensor], saved: dict[str, torch.Tensor]
) -> dict[str, Source]:
    """Return the source of each tensor that `revert` has made of all weights."""
    names = {id(tensor): name for name, tensor in weights.items()}
    sources = {key: Source((names[id(t)],), False) for key, t in saved.items() if id(t) in names}
    for group in _converted_together(model, weights) if len(sources) < len(saved) else ():
        for key, tensor in revert(model, {name: weights[name] for name in group}).items():
            if key in saved and saved[key].shape == tensor.shape:
                sources.setdefault(key, Source(tuple(group), True))
    if lacking := saved.keys() - sources.keys():
        raise NotImplementedError(
            f"transformers can make {min(lacking)} only from all weights at once. Pass "
            "save_original_format=False, or state_dict=full_state_dict(model)."
        )
    return sources


def _converted_together(model: Any, weights: dict[str, torch.Tensor]) -> list[list[str]]:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
    reverse = [r.reverse_transform() for r in rules[::-1] if isinstance(r, loading.WeightConverter)]
    groups: dict[str, list[str]] = {}
    for name in weights:
        key, pattern = loading.rename_source_key(name, [], reverse)
        if pattern is not None:
            groups.setdefault(key, []).append(name)
    return list(groups.values())
