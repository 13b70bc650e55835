"""Mapping a file's keys to a model's names and back: transformers renames and fuses weights."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from backendmap.checkpoint.formats import quantization
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.integrations.transformers import converted_tensors
from backendmap.model import traversal
from backendmap.model.piece import Piece

# Buffers that older releases stored.
_OUTDATED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.(masked_bias)$")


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
        mapped = stored
    else:
        from transformers.conversion_mapping import get_model_conversion_mapping

        mapped = apply_rules(model, names, stored, get_model_conversion_mapping(model))
    return mapped | _compute_unsaved(model, names - mapped.keys())


def _compute_unsaved(model: Any, missing: set[str]) -> dict[str, LazyTensor]:
    """Return what transformers computes and never saves, if the files lack nothing else."""
    unsaved = missing.intersection(getattr(model, "_keys_to_ignore_on_save", None) or ())
    if not unsaved or missing - unsaved - set(chain(*model.all_tied_weights_keys.items())):
        return {}
    # The model's own layers may be sharded, or of a backend's classes.
    cls = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers."))
    with torch.device("meta"):
        plain = cls(copy.deepcopy(model.config))

    def compute(name: str) -> torch.Tensor:
        layer = plain.get_submodule(name.rpartition(".")[0]).to_empty(device="cpu")
        with torch.device("cpu"), torch.no_grad():
            plain._init_weights(layer)
        return plain.get_parameter(name).detach()

    return {
        name: converted_tensors.ConvertedTensor(t.dtype, tuple(t.shape), [], partial(compute, name))
        for name, t in plain.state_dict().items()
        if name in unsaved
    }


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
        elif not any(re.search(outdated, each) for outdated in ignored for each in (key, name)):
            mapped.setdefault(key, stored[key])
    unsharded = _FullShapes(model)
    by_shape = {}
    for name, own_sources in sources.items():
        rule = by_pattern[own_sources[0][1]]
        mapped |= _convert_lazily(unsharded, rule, name, own_sources)
        if any(getattr(operation, "check_dims", False) for operation in rule.operations):
            by_shape[name] = own_sources[0][2].shape
    _warn_if_square(by_shape, mapped)
    return mapped


def _convert_lazily(
    model: Any, rule: Any, name: str, sources: list[tuple[str, str, LazyTensor]]
) -> dict[str, LazyTensor]:
    operations = {type(operation).__name__ for operation in rule.operations}
    # Some models' own converters take codes and scales.
    if any("Dequantize" in operation for operation in operations):
        sources = [
            (key, pattern, t.codes if isinstance(t, quantization.EncodedTensor) else t)
            for key, pattern, t in sources
        ]
    inputs = [tensor for _, _, tensor in sources]
    quantization.check_readable(inputs)
    convert = partial(_run_converter, model, rule, name, sources)
    try:
        converted = convert(converted_tensors.to_meta)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"The stored tensors of {name} do not fit together: {error}") from None
    if operations <= converted_tensors.VIEW_OPERATIONS:
        return convert(converted_tensors.as_view)
    return {
        result: converted_tensors.ConvertedTensor(
            meta.dtype, tuple(meta.shape), inputs, partial(_read_converted, convert, result)
        )
        for result, meta in converted.items()
    }


def _warn_if_square(shapes: dict[str, tuple[int, ...]], mapped: dict[str, LazyTensor]) -> None:
    """Warn of a weight that transformers transposes only if its shape shows the need."""
    transposed = [name for name, shape in shapes.items() if mapped[name].shape != shape]
    square = [name for name, shape in shapes.items() if len(set(shape[-2:])) == 1]
    if transposed and square:
        warnings.warn(
            f"{transposed[0]} is stored transposed, so {square[0]} may be too. But that is square, "
            "and so it is loaded as it is stored, as transformers does. Check the model's outputs, "
            "and transpose such weights in the files if they are wrong.",
            stacklevel=2,
        )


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
