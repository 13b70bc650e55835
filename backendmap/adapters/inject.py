"""Adding adapters to a model: ``add_lora`` and ``add_bitfit``."""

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
    """Collective if the model is sharded: add a LoRA to the target layers, in place.

    Each layer keeps its class and gains the parameters ``lora_A`` and ``lora_B``. The model's
    first adapter freezes all other weights. Create the optimizer afterwards.

    Args:
        model: a model on any backend, before or after `convert` and `parallelize`.
        targets: one or more of: module names or their dotted suffixes, patterns with ``*``,
            compiled regular expressions, the kinds "linear" and "embedding", and "all-linear",
            which excludes the head.
        r: the rank of the LoRA.
        alpha: the delta is scaled by ``alpha / r``.
        dropout: the dropout probability on a linear's input to the LoRA. A model has only one.
        also_train: modules, given as for ``targets``, whose own weights stay trainable and become
            part of the adapter, like PEFT's ``modules_to_save``. The default is the head of a
            transformers classifier; ``[]`` leaves that frozen.
        seed: the seed of the initial values. By default it is drawn from torch's generator; for a
            sharded model, on rank 0.
        dtype: the adapter's dtype. The default is the layer's, but at least float32, as in PEFT.

    Returns:
        The same model.

    Raises:
        ValueError: ``r``, ``alpha`` or ``dropout`` is invalid; a target matches no layer, or one
            that cannot take a LoRA or has one; the model has PEFT's layers; or the ranks'
            arguments differ.
        TypeError: ``targets``, ``also_train``, ``seed`` or ``dtype`` has the wrong type.
        NotImplementedError: the model is wrapped in DDP or in a DeepSpeed engine.

    Examples:
        ```python
        import torch
        from backendmap import adapters

        model = adapters.add_lora(torch.nn.Sequential(torch.nn.Linear(4, 3)), "linear", r=2)
        trainable = [name for name, p in model.named_parameters() if p.requires_grad]
        assert trainable == ["0.lora_A", "0.lora_B"]
        ```
    """
    groups = trainable.model_groups(model)
    with collective_check(groups, "add_lora()", _HINT) as check:
        check_lora(r, alpha, dropout)
        if seed is not None and type(seed) is not int:
            raise TypeError(f"Expected the seed as an integer, found {seed!r:.40}.")
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise TypeError(f"Expected a floating-point torch.dtype, found {dtype!r:.40}.")
        trainable.before_params_change(model)
        layers = ModuleIndex(model)
        chosen = layers.match(targets, layers.unsupported_reason)
        for name, layer in layers.unique.items():
            _check_existing_lora(name, layer, name in chosen, dropout)
        also_trained = _also_train_refs(model, layers, also_train)
        check.must_match = (
            list(chosen),
            [ref.path for ref in also_trained],
            r,
            alpha,
            dropout,
            seed,
            dtype,
        )
    if seed is None:
        random_seed = torch.randint(1 << 32, (1,), device="cpu")
        for group in groups:
            broadcast_(random_seed, group)
        seed = int(random_seed)
    trainable.freeze_base(model)
    _unfreeze(also_trained)
    for name, layer in chosen.items():
        lora = Lora(r, alpha, float(dropout), dispatch.kind_of(layer) == "embedding")
        values = _init_lora_weights(layer, lora, zlib.crc32(f"{seed} {name}".encode()))
        attach_lora(layer, lora, values, dtype)
    trainable.after_params_change(model)
    return model


def _also_train_refs(
    model: nn.Module, layers: ModuleIndex, targets: Targets | None
) -> list[ParamRef]:
    """Return the parameters that ``also_train`` selects, like PEFT's ``modules_to_save``."""
    if targets is None:
        names = [] if trainable.adapted_layers(model) else layers.task_heads()
    else:
        names = [] if targets in ([], ()) else list(layers.match(targets, lambda _: None))
    inside = layers.within(names).items()
    refs = [ref for name, layer in inside for ref in traversal.own_parameters(name, layer)]
    if targets is not None and (
        untrainable := [ref for ref in refs if not trainable.can_train(ref)]
    ):
        raise ValueError(
            f"{untrainable[0].path} is quantised or holds integers. Name other layers."
        )
    own = (ref for ref in refs if ref.name not in adapter_state.adapter_parameter_names(ref.layer))
    return list(filter(trainable.can_train, own))


def _unfreeze(refs: list[ParamRef]) -> None:
    """Collective if they are sharded: back up parameters and make them trainable."""
    for ref in refs:
        trainable.backup_original(ref)
    trainable.set_requires_grad(refs, True)


def check_lora(r: Any, alpha: Any, dropout: Any) -> None:
    """Raise a ValueError for an invalid rank, alpha or dropout."""
    if type(r) is not int or r < 1:
        raise ValueError(f"Expected the rank r as an integer, 1 or more, found {r!r:.40}.")
    if not _is_number(alpha):
        raise ValueError(f"Expected alpha as a finite number, found {alpha!r:.40}.")
    if not _is_number(dropout) or not 0 <= dropout < 1:
        raise ValueError(f"Expected a dropout from 0 to below 1, found {dropout!r:.40}.")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30


def _check_existing_lora(name: str, layer: nn.Module, is_chosen: bool, dropout: float) -> None:
    existing = get_lora(layer)
    if is_chosen and any(own in layer._parameters or own in layer._modules for own in Lora.names):
        raise ValueError(
            f"{name or 'The model'} has a LoRA already. Name other layers, or merge() or remove() "
            "it first."
        )
    if existing is not None and existing.dropout != dropout:
        raise ValueError(
            f"The LoRA of {name} has the dropout {existing.dropout}, and PEFT's format has one for "
            "the whole model. Pass the same."
        )


def lora_shapes(layer: nn.Module, lora: Lora) -> list[tuple[int, int]]:
    """Return the shapes of ``lora_A`` and ``lora_B``."""
    outputs, inputs = trainable.weight_shape(layer)[:: -1 if lora.is_lookup else 1]
    return [(lora.rank, inputs), (outputs, lora.rank)]


def _init_lora_weights(layer: nn.Module, lora: Lora, seed: int) -> list[torch.Tensor]:
    """Draw the factors from PEFT's distributions, with a generator that only ``seed`` sets."""
    generator = torch.Generator("cpu").manual_seed(seed)
    a, b = (torch.zeros(ref, dtype=torch.float32, device="cpu") for ref in lora_shapes(layer, lora))
    if lora.is_lookup:
        b.normal_(generator=generator)
    else:
        bound = 1 / math.sqrt(a.shape[1])
        a.uniform_(-bound, bound, generator=generator)
    return [a, b]


def attach_lora(
    layer: nn.Module, lora: Lora, values: Iterable[torch.Tensor], dtype: torch.dtype | None = None
) -> None:
    """Attach a LoRA whose factors are ``values``."""
    dtype = dtype or (torch.float64 if _weight_dtype(layer) == torch.float64 else torch.float32)
    trainable.attach_adapter(layer, LORA, lora, (value.to(dtype) for value in values))


def _weight_dtype(layer: nn.Module) -> torch.dtype:
    return trainable.weight_ref(layer).piece().dtype


def add_bitfit(
    model: nn.Module, targets: Targets | None = None, *, also_train: Targets | None = None
) -> nn.Module:
    """Collective if the model is sharded: make only the biases trainable (BitFit), in place.

    A linear that has no bias gets one of zeros. The model's first adapter freezes all other
    weights. Create the optimizer afterwards.

    Args:
        model: a model on any backend, before or after `convert` and `parallelize`.
        targets: as for `add_lora`, and also the kinds "layer_norm" and "rms_norm". The default is
            every layer, except that the head gets no new bias.
        also_train: as for `add_lora`.

    Returns:
        The same model.

    Raises:
        ValueError: a target matches no layer, or one that has no bias and cannot get one; the
            model has no bias and no linear, or has PEFT's layers; or the ranks' arguments differ.
        TypeError: ``targets`` or ``also_train`` has the wrong type.
        NotImplementedError: the model is wrapped in DDP or in a DeepSpeed engine.
    """
    with collective_check(trainable.model_groups(model), "add_bitfit()", _HINT) as check:
        trainable.before_params_change(model)
        layers = ModuleIndex(model)

        def unsupported_reason(layer: nn.Module) -> str | None:
            if _bias_refs(layer):
                return None
            return bias_unsupported_reason(layers, layer)

        if targets is None:
            heads_without_bias = {head for head in layers.heads() if not _bias_refs(head)}
            chosen = {
                n: m
                for n, m in layers.unique.items()
                if m not in heads_without_bias and not unsupported_reason(m)
            }
        else:
            chosen = layers.match(targets, unsupported_reason)
        if not chosen:
            raise ValueError("The model has no bias and no linear, so BitFit would train nothing.")
        also_trained = _also_train_refs(model, layers, also_train)
        check.must_match = list(chosen), [ref.path for ref in also_trained]
    trainable.freeze_base(model)
    _unfreeze([*also_trained, *(ref for layer in chosen.values() for ref in _bias_refs(layer))])
    for layer in chosen.values():
        if not _bias_refs(layer):
            attach_bias(layer)
    trainable.after_params_change(model)
    return model


def is_bias(name: str) -> bool:
    """Whether a parameter's name is that of a bias."""
    return name == "bias" or name.endswith((".bias", "_bias"))


def _bias_refs(layer: nn.Module) -> list[ParamRef]:
    return [ref for ref in traversal.own_parameters("", layer) if is_bias(ref.name)]


def bias_unsupported_reason(layers: ModuleIndex, layer: nn.Module) -> str | None:
    """Return why a layer cannot be given a bias, or None if it can."""
    if dispatch.kind_of(layer) != "linear":
        return "it has no bias, and only a linear can be given one"
    if "bias" in layer._buffers or "bias" in layer._modules or vars(layer).get("bias") is not None:
        return "its bias is no parameter"
    return layers.unsupported_reason(layer)


def attach_bias(layer: nn.Module) -> None:
    """Give a linear a bias of zeros."""
    zeros = torch.zeros(trainable.weight_shape(layer)[0], dtype=_weight_dtype(layer), device="cpu")
    trainable.attach_adapter(layer, BIAS, Bias(), [zeros])
