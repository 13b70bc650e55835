"""Mapping checkpoint keys to a model's names: transformers renames and fuses on loading."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from backendmap.checkpoint.io.lazy_tensor import LazyTensor, Shape
from backendmap.checkpoint.io.reader import FileReader
from backendmap.layout.boxes import Box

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


def map_checkpoint_keys(
    model: Any, names: set[str], stored: dict[str, LazyTensor]
) -> dict[str, LazyTensor]:
    """Return the stored tensors under the model's ``names``, as ``from_pretrained`` finds them."""
    if stored.keys() <= names:
        return stored
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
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
            mapped[key] = stored[key]
    for name, own_sources in sources.items():
        convert = partial(_run_converter, model, by_pattern[own_sources[0][1]], name, own_sources)
        inputs = [tensor for _, _, tensor in own_sources]
        try:
            converted = convert(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"The stored tensors of {name} do not fit together: {error}") from None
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
    get: Callable[[LazyTensor], torch.Tensor],
) -> dict[str, torch.Tensor]:
    rule = copy.deepcopy(rule)
    for key, pattern, tensor in sources:
        rule.add_tensor(name, key, pattern, partial(get, tensor))
    converted = rule.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}
