"""``add_lora`` and ``add_bitfit``."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from backendmap.adapters import trainable
from backendmap.adapters.layers import BIAS, LORA, Bias, Lora, get_lora
from backendmap.adapters.targets import ALL_LINEAR, ModuleIndex, Targets
from backendmap.core import dispatch
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.process_group import broadcast_
from backendmap.model import adapter_state, traversal
from backendmap.model.storage import ParamRef

_HINT = "Pass the same model and arguments on every rank."


def add_lora(
    model: nn.Module,
    targets: Targets = ALL_LINEAR,
    r: int = 8,
    alpha: float = 16,
    dropout: float = 0.0,
    *,
    also_train: Targets | None = None,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
) -> nn.Module:
    """Collective if the model is sharded: give layers a LoRA, in place, and return the model.

    The first adapter freezes all other weights. Make the optimizer afterwards.

    Args:
        targets: names or their dotted ends, patterns with ``*``, compiled regular expressions,
            the kinds "linear" and "embedding", or "all-linear", which leaves out the head.
        also_train: modules whose own weights become part of the adapter. The default is the
            head of a classifier of transformers.
        seed: without one, it is drawn from torch's generator; for a sharded model, on rank 0.
        dtype: of the adapter. The default is the layer's, but at least float32, as in PEFT.
    """
    ranks = trainable.model_groups(model)
    with collective_check(ranks, "add_lora()", _HINT) as check:
        check_lora(r, alpha, dropout)
        if seed is not None and type(seed) is not int:
            raise TypeError(f"Expected the seed as a whole number, found {seed!r:.40}.")
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise TypeError(f"Expected a floating-point torch.dtype, found {dtype!r:.40}.")
        trainable.before_params_change(model)
        layers = ModuleIndex(model)
        chosen = layers.matching(targets, layers.objection)
        for name, layer in layers.first.items():
            _check_beside(name, layer, name in chosen, dropout)
        whole = _trained_whole(model, layers, also_train)
        check.must_match = list(chosen), [s.path for s in whole], r, alpha, dropout, seed, dtype
    if seed is None:
        drawn = torch.randint(1 << 32, (1,), device="cpu")
        for group in ranks:
            broadcast_(drawn, group)
        seed = int(drawn)
    trainable.freeze_base(model)
    _train(whole)
    for name, layer in chosen.items():
        lora = Lora(r, alpha, float(dropout), dispatch.kind_of(layer) == "embedding")
        values = _initial(layer, lora, zlib.crc32(f"{seed} {name}".encode()))
        attach_lora(layer, lora, values, dtype)
    trainable.after_params_change(model)
    return model


def _trained_whole(model: nn.Module, layers: ModuleIndex, given: Targets | None) -> list[ParamRef]:
    if given is None:
        names = [] if trainable.adapted_layers(model) else layers.task_heads()
    else:
        names = [] if given in ([], ()) else list(layers.matching(given, lambda _: None))
    inside = layers.within(names).items()
    refs = [ref for name, layer in inside for ref in traversal.own_parameters(name, layer)]
    if given is not None and (odd := [ref for ref in refs if not trainable.can_train(ref)]):
        raise ValueError(f"{odd[0].path} is quantised or holds whole numbers. Name other layers.")
    own = (ref for ref in refs if ref.name not in adapter_state.adapter_parameter_names(ref.layer))
    return list(filter(trainable.can_train, own))


def _train(refs: list[ParamRef]) -> None:
    """Collective if they are sharded: have these train until the adapters end."""
    for ref in refs:
        trainable.backup_original(ref)
    trainable.set_requires_grad(refs, True)


def check_lora(r: Any, alpha: Any, dropout: Any) -> None:
    if type(r) is not int or r < 1:
        raise ValueError(f"Expected the rank r as a whole number, 1 or more, found {r!r:.40}.")
    if not _is_number(alpha):
        raise ValueError(f"Expected alpha as a finite number, found {alpha!r:.40}.")
    if not _is_number(dropout) or not 0 <= dropout < 1:
        raise ValueError(f"Expected a dropout from 0 to below 1, found {dropout!r:.40}.")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30


def _check_beside(name: str, layer: nn.Module, is_chosen: bool, dropout: float) -> None:
    earlier = get_lora(layer)
    if is_chosen and any(own in layer._parameters or own in layer._modules for own in Lora.names):
        raise ValueError(
            f"{name or 'The model'} has a LoRA already. Name other layers, or merge() or remove() "
            "it first."
        )
    if earlier is not None and earlier.dropout != dropout:
        raise ValueError(
            f"The LoRA of {name} has the dropout {earlier.dropout}, and PEFT's format has one for "
            "the whole model. Pass the same."
        )


def lora_shapes(layer: nn.Module, lora: Lora) -> list[tuple[int, int]]:
    outputs, inputs = trainable.weight_shape(layer)[:: -1 if lora.is_lookup else 1]
    return [(lora.rank, inputs), (outputs, lora.rank)]


def _initial(layer: nn.Module, lora: Lora, seed: int) -> list[torch.Tensor]:
    """PEFT's distributions, from a stream that depends on nothing but the seed."""
    generator = torch.Generator("cpu").manual_seed(seed)
    a, b = (torch.zeros(s, dtype=torch.float32, device="cpu") for s in lora_shapes(layer, lora))
    if lora.is_lookup:
        b.normal_(generator=generator)
    else:
        bound = 1 / math.sqrt(a.shape[1])
        a.uniform_(-bound, bound, generator=generator)
    return [a, b]


def attach_lora(
    layer: nn.Module, lora: Lora, values: Iterable[torch.Tensor], dtype: torch.dtype | None = None
) -> None:
    dtype = dtype or (torch.float64 if _dtype_of(layer) == torch.float64 else torch.float32)
    trainable.attach_adapter(layer, LORA, lora, (value.to(dtype) for value in values))


def _dtype_of(layer: nn.Module) -> torch.dtype:
    return trainable.weight_ref(layer).piece().dtype


def add_bitfit(
    model: nn.Module, targets: Targets | None = None, *, also_train: Targets | None = None
) -> nn.Module:
    """Collective if the model is sharded: train the biases alone, and return the model.

    A linear that has no bias gets one of zeros. The first adapter freezes all other weights.

    Args:
        targets: as for ``add_lora``, and norms too. The default is every layer, but it gives
            the head no new bias.
        also_train: as for ``add_lora``.
    """
    with collective_check(trainable.model_groups(model), "add_bitfit()", _HINT) as check:
        trainable.before_params_change(model)
        layers = ModuleIndex(model)

        def objection(layer: nn.Module) -> str | None:
            if _biases(layer):
                return None
            return bias_unsupported_reason(layers, layer)

        if targets is None:
            bare = {head for head in layers.heads() if not _biases(head)}
            chosen = {n: m for n, m in layers.first.items() if m not in bare and not objection(m)}
        else:
            chosen = layers.matching(targets, objection)
        if not chosen:
            raise ValueError("The model has no bias and no linear, so BitFit would train nothing.")
        whole = _trained_whole(model, layers, also_train)
        check.must_match = list(chosen), [ref.path for ref in whole]
    trainable.freeze_base(model)
    _train([*whole, *(ref for layer in chosen.values() for ref in _biases(layer))])
    for layer in chosen.values():
        if not _biases(layer):
            attach_bias(layer)
    trainable.after_params_change(model)
    return model


def is_bias(name: str) -> bool:
    return name == "bias" or name.endswith((".bias", "_bias"))


def _biases(layer: nn.Module) -> list[ParamRef]:
    return [ref for ref in traversal.own_parameters("", layer) if is_bias(ref.name)]


def bias_unsupported_reason(layers: ModuleIndex, layer: nn.Module) -> str | None:
    """Return why a layer cannot be given a bias."""
    if dispatch.kind_of(layer) != "linear":
        return "it has no bias, and only a linear can be given one"
    if "bias" in layer._buffers or "bias" in layer._modules or vars(layer).get("bias") is not None:
        return "its bias is no parameter"
    return layers.objection(layer)


def attach_bias(layer: nn.Module) -> None:
    zeros = torch.zeros(trainable.weight_shape(layer)[0], dtype=_dtype_of(layer), device="cpu")
    trainable.attach_adapter(layer, BIAS, Bias(), [zeros])
