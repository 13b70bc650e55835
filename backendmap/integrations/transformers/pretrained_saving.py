"""``save_pretrained`` for a sharded model: rank 0 writes each tensor as it is gathered."""

from __future__ import annotations

import inspect
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch

from backendmap import adapters
from backendmap._compat.nn import own_state_dict
from backendmap.adapters import trainable
from backendmap.adapters.save_and_load import write_adapter
from backendmap.checkpoint import local_state
from backendmap.checkpoint.io import atomic, safetensors
from backendmap.checkpoint.io.safetensors import TensorEntry
from backendmap.core.discovery import NATIVE_BACKEND, import_required
from backendmap.core.paths import as_path
from backendmap.distributed import background, state
from backendmap.distributed.barrier import after_first_rank, monitored_barrier
from backendmap.distributed.consensus import collective_check
from backendmap.integrations.staging import stage_files
from backendmap.integrations.transformers import key_mapping
from backendmap.integrations.transformers.key_mapping import Source
from backendmap.layout.boxes import Box, ShardMetadata
from backendmap.model import full_tensor, module_state, state_dict, traversal
from backendmap.model.integration import Export
from backendmap.model.piece import Piece
from backendmap.parallel.load_guard import iter_is_full
from backendmap.parallel.quantized import sharding_backends

_ACTION = "save_pretrained()"
_HINT = "Pass the same model and options on every rank."
_GATHER_BYTES = 32 << 20
_REFUSED = {
    "push_to_hub": "Have rank 0 call huggingface_hub.upload_folder() afterwards.",
    "distributed_checkpoint": "Use backendmap.checkpoint.save().",
}


def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Collective, unless it is given a ``state_dict``: write what transformers would write."""
    method = import_required("transformers.PreTrainedModel").save_pretrained
    call = inspect.signature(method).bind(model, *args, **kwargs)
    call.apply_defaults()
    options = call.arguments
    if options["state_dict"] is not None:
        _check_is_full(model, options["state_dict"])
        return type(model).save_pretrained(model, *args, **kwargs)

    is_writer = state.rank() == 0 and options["is_main_process"]
    if _is_replicated(model):
        with after_first_rank(_ACTION):
            if not trainable.adapted_layers(model):
                return type(model).save_pretrained(model, *args, **kwargs)
            _check_options(options)
            return write_adapter(model, options["save_directory"], []) if is_writer else None

    background.wait()
    monitored_barrier(f"{_ACTION} without state_dict=")
    with collective_check(state.world_groups(), _ACTION, _HINT) as check:
        state_dict.share_extra_state(model)
        _check_options(options)
        folder = as_path(options["save_directory"])
        _check_quantizer(model)
        has_adapter = bool(trainable.adapted_layers(model))
        has_peft = getattr(model, "_hf_peft_config_loaded", False)
        pieces = {} if has_adapter else _get_pieces(model)
        plan = None if has_adapter or has_peft else _SavePlan(model, pieces, options)
        check.must_match = plan and plan.gathers, [(n, p.shape) for n, p in pieces.items()]
    if has_adapter:
        return adapters.save(model, folder)
    if plan is None:
        options["state_dict"] = _gather_peft_adapter(model, pieces)
    gathered = (gather.run(pieces) for gather in (plan.gathers if plan else ()))
    # With its quantizer, transformers would take the model's own state dict.
    hiding = module_state.replaced_attrs(model, {"hf_quantizer": None})
    with collective_check(state.world_groups(), _ACTION, _HINT), hiding:
        try:
            if is_writer and plan is not None:
                plan.write(folder, gathered)
            elif is_writer:
                type(model).save_pretrained(*call.args, **call.kwargs)
        finally:
            # Also after an error of the writer's, since the others wait in the next gather.
            while next(gathered, None) is not None:
                pass
    return None


def _check_options(options: dict[str, Any]) -> None:
    for name, cure in _REFUSED.items():
        if options.get(name):
            raise NotImplementedError(f"{_ACTION} of this model takes no {name}. {cure}")


def _is_replicated(model: Any) -> bool:
    """Whether every rank has all that is to be saved, so that rank 0 may also call alone."""
    dims = module_state.get_dims(model)
    if dims is None:
        return not sharding_backends(model)
    return dims.backend == NATIVE_BACKEND and dims.size("pp", "dp", "tp") == dims.size("ep") == 1


def _check_is_full(model: Any, given: Any) -> None:
    if not all(iter_is_full(model, given)):
        raise NotImplementedError(
            "Each rank holds only a shard of this model. Call save_pretrained() on all ranks "
            "without state_dict=, or pass the result of full_state_dict(model)."
        )
    if getattr(model, "hf_quantizer", None) and any(
        ref.piece().axes for ref in traversal.parameter_refs(model)
    ):
        raise NotImplementedError(
            "transformers ignores the state_dict of a quantised model, and would write one rank's "
            "shards. Call save_pretrained() on all ranks without state_dict=."
        )


def _check_quantizer(model: Any) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer and (method := quantizer.quantization_config.quant_method) != "bitsandbytes":
        raise NotImplementedError(
            f"{_ACTION} cannot gather a model that is quantised with "
            f'{getattr(method, "value", method)}. Use convert(model, to="hf") first.'
        )


def _get_pieces(model: Any) -> dict[str, Piece]:
    """Return the local shard of each entry of the logical model's ``state_dict()``."""
    local_state.check_no_hidden_state(model)
    is_packed = hasattr(model.config, "quantization_config")
    pieces = {}
    for ref in traversal.tensor_refs(model, aliases=True):
        if ref.is_persistent:
            pieces[ref.path] = piece = ref.piece()
            ref.check_not_meta(piece)
            if is_packed and piece._codec is not None:
                prefix = ref.path.removesuffix(ref.name)
                packed = own_state_dict(ref.layer).items()
                pieces |= {prefix + name: Piece.whole(tensor.data) for name, tensor in packed}
    extra = state_dict.modules_with_extra_state(model).items()
    return pieces | {key: Piece.whole(layer.get_extra_state()) for key, layer in extra}


class _Gather(NamedTuple):
    """One step of a save: some weights in full, or a range of one weight's rows."""

    source: Source
    rows: range | None = None

    def run(self, pieces: dict[str, Piece]) -> dict[str, torch.Tensor]:
        """Collective: return the values, by the weights' names."""
        own = {name: _select_rows(pieces[name], self.rows) for name in self.source.names}
        return {name: full_tensor.gather_full_tensor(piece) for name, piece in own.items()}


def _select_rows(piece: Piece, rows: range | None) -> Piece:
    if rows is None:
        return piece
    wanted = Box((rows.start, *[0] * (len(piece.shape) - 1)), (len(rows), *piece.shape[1:]))
    parts = []
    for shard, view in piece.parts:
        held = Box(shard.shard_offsets, shard.shard_sizes)
        if all((overlap := held.intersect(wanted)).sizes):
            place = ShardMetadata(*overlap.relative_to(wanted))
            parts.append((place, overlap.relative_to(held).select(view)))
    return replace(piece, shape=wanted.sizes, parts=parts)


def _split_rows(source: Source, piece: Piece) -> list[_Gather]:
    size = prod(piece.shape) * piece.dtype.itemsize
    if source.is_converted or piece._codec is not None or size <= _GATHER_BYTES:
        return [_Gather(source)]
    rows = range(piece.shape[0])
    step = max(1, len(rows) * _GATHER_BYTES // size)
    return [_Gather(source, rows[start : start + step]) for start in rows[::step]]


def _gather_peft_adapter(model: Any, pieces: dict[str, Piece]) -> dict[str, torch.Tensor]:
    """Collective: return a state dict with values for what transformers saves of its adapter."""
    tensors = key_mapping.on_meta(pieces)
    taken = set(map(id, model.get_adapter_state_dict(state_dict=dict(tensors)).values()))
    names = (name for name in pieces if id(tensors[name]) in taken)
    return tensors | {name: full_tensor.gather_full_tensor(pieces[name]) for name in names}


def plan_export(model: Any, tensors: dict[str, torch.Tensor], original: bool) -> list[Export]:
    """Return how to get the tensors that ``save_pretrained`` writes, a few at a time."""
    for target, source in model.all_tied_weights_keys.items():
        if target in tensors and tensors[target] is not tensors.get(source):
            warnings.warn(
                f"The config ties {target} to {source}, but their values differ. Start the engine "
                "with tie_word_embeddings=False, or it may ignore one of them.",
                stacklevel=4,
            )
    weights = {name: tensors[name] for name in _saved_names(model, tensors)}
    saved = key_mapping.revert(model, weights) if original else weights
    keys: dict[Source, list[str]] = {}
    for key, made_of in key_mapping.find_sources(model, weights, saved).items():
        keys.setdefault(made_of, []).append(key)
    order = {name: index for index, name in enumerate(tensors)}
    return [
        Export(each.names, partial(_export, model, each, keys[each]))
        for each in sorted(keys, key=lambda each: order[each.names[0]])
    ]


def _export(
    model: Any, source: Source, keys: list[str], weights: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    if not source.is_converted:
        return dict.fromkeys(keys, weights[source.names[0]])
    reverted = key_mapping.revert(model, weights)
    return {key: reverted[key].contiguous() for key in keys}


def _saved_names(model: Any, tensors: dict[str, torch.Tensor]) -> list[str]:
    """Return the names that transformers keeps: one of each tied weight's, and no ignored one."""
    remove_ties = import_required("transformers.modeling_utils.remove_tied_weights_from_state_dict")
    ignored = model._keys_to_ignore_on_save or ()
    placeholders = {id(tensor): torch.empty(1, device="cpu") for tensor in tensors.values()}
    named = {n: placeholders[id(tensor)] for n, tensor in tensors.items() if n not in ignored}
    return list(remove_ties(named, model))


class _SavePlan:
    """Which tensors go to which file, and which weights they come from. Never communicates.

    Attributes:
        gathers: what is gathered, in the order of writing.
    """

    def __init__(self, model: Any, pieces: dict[str, Piece], options: dict[str, Any]) -> None:
        self._model = model
        self._variant = f".{options['variant']}" if options["variant"] else ""
        names = _saved_names(model, {name: piece.tensor for name, piece in pieces.items()})
        weights = key_mapping.on_meta({name: pieces[name] for name in names})
        is_reverted = options["save_original_format"]
        self._tensors = key_mapping.revert(model, weights) if is_reverted else weights
        sources = key_mapping.find_sources(model, weights, self._tensors)
        self._steps = {k: _split_rows(each, pieces[each.names[0]]) for k, each in sources.items()}
        # As for real tensors, the views of one stay in one file.
        self._split = import_required("huggingface_hub.split_state_dict_into_shards_factory")(
            self._tensors,
            get_storage_size=lambda tensor: tensor.untyped_storage().nbytes(),
            get_storage_id=torch.Tensor.untyped_storage,
            filename_pattern=f"model{self._variant}{{suffix}}.safetensors",
            max_shard_size=options["max_shard_size"],
        )
        self._files = {
            file: safetensors.sort_by_alignment(map(self._entry, keys))
            for file, keys in self._split.filename_to_tensors.items()
        }
        keys = (entry.key for entries in self._files.values() for entry in entries)
        # Experts that are stored apart come from one gather.
        self.gathers = [each for each, _ in groupby(g for key in keys for g in self._steps[key])]
        self._gathered: Iterator[dict[str, torch.Tensor]] = iter(())
        self._current: dict[_Gather, dict[str, torch.Tensor]] = {}

    def _entry(self, key: str) -> TensorEntry:
        meta = self._tensors[key]
        if meta.dtype not in safetensors.CODES:
            raise ValueError(f"{key} is {meta.dtype}, which a Hugging Face folder cannot hold.")
        return TensorEntry(key, meta.dtype, tuple(meta.shape), meta.detach)

    def _iter_bytes(self, entries: list[TensorEntry]) -> Iterator[bytes | memoryview]:
        yield safetensors.build_header(entries)
        for key, dtype, shape, _ in entries:
            for step in self._steps[key]:
                own = shape if step.rows is None else (len(step.rows), *shape[1:])
                part = TensorEntry(key, dtype, own, partial(self._values, key, step))
                yield from safetensors.iter_tensor_bytes([part])

    def _values(self, key: str, step: _Gather) -> torch.Tensor:
        names, is_converted = step.source
        if step not in self._current:
            self._current.clear()
            found = next(self._gathered)
            self._current[step] = key_mapping.revert(self._model, found) if is_converted else found
        return self._current[step][key if is_converted else names[0]]

    def write(self, folder: Path, gathered: Iterator[dict[str, torch.Tensor]]) -> None:
        """Write the folder, given the result of each of ``gathers`` in turn."""
        self._gathered = gathered
        variant = re.escape(self._variant)
        # transformers would prefer an earlier single file to the new index.
        weights = rf"model({variant}(-\d+-of-\d+)?.safetensors|.safetensors.index{variant}.json)"
        with stage_files(folder, re.compile(weights).fullmatch) as staged:
            type(self._model).save_pretrained(self._model, str(staged), state_dict={})
            try:
                for file, entries in self._files.items():
                    atomic.write_file(staged / file, self._iter_bytes(entries))
            finally:
                self._current.clear()
            if self._split.is_sharded:
                index = f"model.safetensors.index{self._variant}.json"
                atomic.write_file(staged / index, [self._index_text().encode()])

    def _index_text(self) -> str:
        refs = traversal.unique_refs(traversal.parameter_refs(self._model))
        total = sum(prod(ref.piece().shape) for ref in refs)
        metadata = {"total_parameters": total, **self._split.metadata}
        index = {"metadata": metadata, "weight_map": self._split.tensor_to_filename}
        return f"{json.dumps(index, indent=2, sort_keys=True)}\n"
