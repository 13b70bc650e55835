"""Has transformers load a model's parameters onto the meta device, and reads their shards later.

So transformers itself finds the files, builds the model, chooses each dtype, ties the weights,
initializes those that are missing, and reports those that are unexpected.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import nn

from backendmap._compat.malloc import trim_heap
from backendmap.checkpoint import loading, local_state, meta_init
from backendmap.checkpoint.formats import dcp_safetensors, pt, quantization
from backendmap.checkpoint.io.lazy_tensor import LazyTensor
from backendmap.checkpoint.local_state import StateEntry
from backendmap.core.discovery import NATIVE_BACKEND, import_required
from backendmap.distributed.consensus import tensor_checksum
from backendmap.integrations.transformers import key_mapping
from backendmap.layout.boxes import Box
from backendmap.model import state_dict, traversal
from backendmap.model.convert import convert

_LOADER = "_load_pretrained_model"
_SAMPLE_ELEMENTS, _COMPARED_ELEMENTS = 16, 1 << 20


class DeferredWeights:
    """The stored tensors of a model's parameters, which are read once the model is sharded.

    Attributes:
        digest: a sample of each stored tensor, by which ranks compare their files.
    """

    def __init__(self) -> None:
        self.digest: list[object] = []
        self._stored: dict[str, LazyTensor] = {}
        self._has_loaded = False
        self._float8_settings: Any = None
        self._rank_files: list[str] = []

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Make one call of transformers' ``from_pretrained`` leave the parameters unread."""
        # An auto class chooses the model's class by itself, so no subclass could do this.
        base = import_required("transformers.PreTrainedModel")
        module = import_required("transformers.modeling_utils")
        hooks: dict[str, Callable[..., Any]] = {
            "get_hf_quantizer": self._get_quantizer,
            "get_distributed_checkpoint_dir": self._find_rank_files,
            "_get_resolved_checkpoint_files": self._resolve_files,
        }
        with ExitStack() as undo:
            undo.callback(setattr, base, _LOADER, vars(base)[_LOADER])
            setattr(base, _LOADER, staticmethod(partial(self._load, getattr(base, _LOADER))))
            # Older releases load no distributed checkpoint.
            for name in hooks.keys() & vars(module).keys():
                undo.callback(setattr, module, name, original := getattr(module, name))
                setattr(module, name, partial(hooks[name], original))
            yield

    def _find_rank_files(self, find: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Have a distributed checkpoint loaded like other files, and not whole by torch."""
        if (folder := find(*args, **kwargs)) is not None:
            files = sorted(Path(folder).iterdir())
            self._rank_files = [
                str(f) for f in files if dcp_safetensors.RANK_FILE.fullmatch(f.name)
            ]

    def _resolve_files(self, resolve: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return (self._rank_files, None) if self._rank_files else resolve(*args, **kwargs)

    def _get_quantizer(
        self, get: Callable[..., Any], config: Any, wanted: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Have a float8 model built unquantised: its quantizer would read each weight whole."""
        for holder in (config, config.get_text_config(decoder=True)):
            settings = getattr(holder, quantization.FIELD, None)
            if settings and quantization.method_name(settings) in quantization.FLOAT8_METHODS:
                self._float8_settings, wanted = self._float8_settings or settings, None
                delattr(holder, quantization.FIELD)
        return get(config, wanted, *args, **kwargs)

    def _load(
        self,
        load: Callable[..., Any],
        model: Any,
        state_dict: Any,
        checkpoint_files: list[str],
        load_config: Any,
        **kwargs: Any,
    ) -> Any:
        if self._has_loaded:
            raise NotImplementedError(
                "from_pretrained() loads one set of weights, and this model has a second, such as "
                "an adapter. Load its base model, and then call adapters.load() or "
                "PeftModel.from_pretrained()."
            )
        self._has_loaded = True
        if load_config.hf_quantizer is not None:
            # Each rank holds all quantised weights, and transformers makes them one at a time.
            return load(model, state_dict, checkpoint_files, load_config, **kwargs)
        raw = _open_files(checkpoint_files)
        self.digest = [(key, _sample(tensor)) for key, tensor in raw.items()]
        stored = quantization.dequantize(
            Path(checkpoint_files[0]).parent, raw, self._float8_settings
        )
        dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
        stored, names = quantization.for_model(stored, dtypes), set(dtypes)
        # A rule remembers what it has matched.
        rules = copy.deepcopy(load_config.weight_mapping)
        mapped = key_mapping.apply_rules(model, names, stored, rules)
        quantization.check_readable(mapped.values())
        on_meta = replace(load_config, device_map={"": "meta"})
        info, offloaded = load(
            model, key_mapping.on_meta(stored), checkpoint_files, on_meta, **kwargs
        )
        loaded = names - info.missing_and_mismatched()
        self._stored = {name: tensor for name, tensor in mapped.items() if name in loaded}
        self._resolve_ties(model, info.missing_keys)
        self._read_buffers(model)
        return info, offloaded

    def _resolve_ties(self, model: Any, missing: set[str]) -> None:
        """Decide on tied weights that are both stored, which transformers does by their values."""
        for target, source in list(model.all_tied_weights_keys.items()):
            if target not in self._stored or source not in self._stored:
                continue
            dtype = model.get_parameter_or_buffer(source).dtype
            if _are_equal(self._stored[target], self._stored[source], dtype):
                missing.add(target)
            else:
                del model.all_tied_weights_keys[target]
                warnings.warn(
                    f"The config ties {target} to {source}, but the files hold different values, "
                    "so they stay apart. Pass tie_word_embeddings=False.",
                    stacklevel=2,
                )

    def _read_buffers(self, model: nn.Module) -> None:
        """Read what is not a parameter now: no backend shards it, and a model may look at it."""
        for ref in traversal.tensor_refs(model):
            if not ref.is_parameter and ref.path in self._stored:
                values = self._stored[ref.path].read().to(ref.raw.dtype)
                vars(values).update(vars(ref.raw))
                ref.replace(values)
        for key, layer in state_dict.modules_with_extra_state(model).items():
            if key in self._stored:
                layer.set_extra_state(self._stored[key].read())

    def bind(self, model: nn.Module) -> None:
        """Find the stored tensor for each of the model's on the meta device, or raise."""
        unread = {}
        for entry in (entry for entry in _entries(model) if entry.piece.tensor.is_meta):
            found = [self._stored[ref.path] for ref in entry.refs if ref.path in self._stored]
            if not found or found[0].shape != entry.piece.shape:
                raise NotImplementedError(
                    f"{type(model).__name__} does not take {entry.name} from its files as other "
                    "models do. Load it with transformers, and parallelize() it."
                )
            unread[entry.name] = found[0]
        self._stored = unread

    def allocate(self, model: nn.Module, backend: str) -> nn.Module:
        """Collective: give a parallelized model the memory for this rank's shards."""
        trim_heap()  # What inferring the plan has used.
        if backend == NATIVE_BACKEND:
            meta_init.materialize(_entries(model))
            return model
        # BMTrain shards only real tensors.
        meta_init.materialize(_entries(model), expanded=True)
        return convert(model, to=backend)

    def fill(self, model: nn.Module) -> None:
        """Read this rank's shards into the model."""
        with torch.no_grad():
            for entry in _entries(model):
                if entry.name in self._stored:
                    loading._fill(entry, self._stored[entry.name])


def _entries(model: nn.Module) -> list[StateEntry]:
    return [entry for entries in local_state.state_entries(model) for entry in entries]


def _open_files(files: list[str]) -> dict[str, LazyTensor]:
    stored: dict[str, LazyTensor] = {}
    paths = list(map(Path, files))
    if dcp_safetensors.RANK_FILE.fullmatch(paths[0].name):
        return dcp_safetensors.join_shards(paths[0].parent, map(dcp_safetensors.open_header, paths))
    for path in paths:
        if path.suffix == ".safetensors":
            stored |= dcp_safetensors.open_header(path)
        else:
            stored |= pt.read(path, None).weights_with_aliases()
    return stored


def _sample(tensor: LazyTensor) -> object:
    if not all(tensor.shape):
        return None
    sizes = [1 for _ in tensor.shape[1:]] + [min(n, _SAMPLE_ELEMENTS) for n in tensor.shape[-1:]]
    offsets = [(whole - size) // 2 for whole, size in zip(tensor.shape, sizes, strict=True)]
    return tensor_checksum(tensor.read(Box(tuple(offsets), tuple(sizes))))


def _are_equal(one: LazyTensor, other: LazyTensor, dtype: torch.dtype) -> bool:
    if one is other or one.shape != other.shape:
        return one is other
    rows, *rest = one.shape
    step = _COMPARED_ELEMENTS // max(prod(rest), 1) + 1
    starts = range(0, rows, step)
    boxes = (Box((at, *[0] * len(rest)), (min(step, rows - at), *rest)) for at in starts)
    return all(torch.equal(one.read(box).to(dtype), other.read(box).to(dtype)) for box in boxes)
