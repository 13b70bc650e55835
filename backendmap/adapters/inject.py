"""Adding adapters to a model: ``add_lora`` and ``add_bitfit``."""

from __future__ import annotations

import math
import warnings
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from backendmap.adapters import trainable
from backendmap.adapters.layers import BIAS, AnyLora, Bias, Lora, get_loras
from backendmap.adapters.parameter_lora import ParameterLora, is_stored_transposed
from backendmap.adapters.targets import ALL_LINEAR, ModuleIndex, Targets, is_bias, list_targets
from backendmap.core import dispatch, fqn
from backendmap.distributed import state
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.process_group import broadcast_
from backendmap.model import adapter_state, traversal
from backendmap.model.description import logical_shape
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
    target_parameters: Targets | None = None,
) -> nn.Module:
    """Collective if the model is sharded: add a LoRA to the target layers, in place.

    Each layer keeps its class and gains the parameters ``lora_A`` and ``lora_B``. The model's
    first adapter freezes all other weights. Create the optimizer afterwards.

    Args:
        model: a model on any backend, before or after `convert` and `parallelize`.
        targets: one or more of: module names or their dotted suffixes, patterns with ``*``,
            compiled regular expressions, the kinds "linear" and "embedding", and "all-linear",
            which excludes the head. Beside ``target_parameters`` it may be ``[]``.
        r: the rank of the LoRA.
        alpha: the delta is scaled by ``alpha / r``.
        dropout: the dropout probability on a linear's input to the LoRA. A model has only one.
        also_train: modules, given as for ``targets``, whose own weights stay trainable and become
            part of the adapter, like PEFT's ``modules_to_save``. The default is the head of a
            transformers classifier; ``[]`` leaves that frozen.
        seed: the seed of the initial values. By default it is drawn from torch's generator; for a
            sharded model, on rank 0.
        dtype: the adapter's dtype. The default is the layer's, but at least float32, as in PEFT.
        target_parameters: names or patterns of matrices that are no layer of their own, as in
            PEFT: fused experts, each of which gets its own factors, or a router's weight. The
            module gains ``lora_A_<name>`` and ``lora_B_<name>``. They allow no dropout. Without
            them, "all-linear" warns of the fused experts that it leaves out; ``[]`` accepts that.

    Returns:
        The same model.

    Raises:
        ValueError: ``r``, ``alpha`` or ``dropout`` is invalid; a target matches nothing, or
            what cannot take a LoRA or has one; the model has PEFT's layers; or the ranks'
            arguments differ.
        TypeError: a target, ``seed`` or ``dtype`` has the wrong type.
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
        chosen = _choose_loras(layers, targets, target_parameters, r, alpha, float(dropout))
        for name, layer in layers.unique.items():
            _check_existing_loras(name, layer, chosen.get(name, []), dropout)
        also_trained = _also_train_refs(model, layers, also_train)
        check.must_match = (
            [(name, lora.kind) for name, loras in chosen.items() for lora in loras],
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
    for name, layer in layers.unique.items():
        for lora in chosen.get(name, ()):
            own_seed = zlib.crc32(f"{seed} {lora.adapted_name(name)}".encode())
            attach_lora(layer, lora, _init_lora_weights(layer, lora, own_seed), dtype)
    trainable.after_params_change(model)
    return model


def _choose_loras(
    layers: ModuleIndex,
    targets: Targets,
    target_parameters: Targets | None,
    r: int,
    alpha: float,
    dropout: float,
) -> dict[str, list[AnyLora]]:
    """Return the LoRAs to add, by the name of their module."""
    is_none = target_parameters is None or target_parameters in ([], ())
    refs = (
        [] if target_parameters is None or is_none else layers.match_parameters(target_parameters)
    )
    targets = [] if refs and targets in ([], ()) else list_targets(targets)
    named = layers.match(targets, layers.unsupported_reason) if targets else {}
    named |= {fqn.parent_name(ref.path): ref.layer for ref in refs if layers.is_linear_weight(ref)}
    chosen: dict[str, list[AnyLora]] = {
        name: [Lora(r, alpha, dropout, dispatch.kind_of(layer) == "embedding")]
        for name, layer in named.items()
    }
    # A linear among the targets has its weight adapted already.
    for ref in (ref for ref in refs if ref.layer not in named.values() or ref.name != "weight"):
        if dropout:
            raise ValueError(
                f"A LoRA on {ref.path} is added to the weight, and so can have no dropout, as in "
                "PEFT. Pass dropout=0."
            )
        is_transposed = is_stored_transposed(ref.layer, ref.piece().shape)
        loras = chosen.setdefault(fqn.parent_name(ref.path), [])
        loras.append(ParameterLora(r, alpha, is_transposed, ref.name))
    if target_parameters is None:
        _warn_of_experts(layers, targets)
    return chosen


def _warn_of_experts(layers: ModuleIndex, targets: Targets) -> None:
    if (names := layers.experts_left_out(targets)) and state.rank() == 0:
        warnings.warn(
            f"The targets leave out the fused experts, which are no linears here, although PEFT "
            f"may count them. To adapt them too, pass target_parameters={names}; to leave them "
            "out without this warning, target_parameters=[].",
            stacklevel=4,
        )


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


def _check_existing_loras(name: str, layer: nn.Module, new: list[AnyLora], dropout: float) -> None:
    existing = get_loras(layer)
    for lora in new:
        is_taken = any(own in layer._parameters or own in layer._modules for own in lora.names)
        # PEFT's format cannot have both kinds on one module.
        if is_taken or any(type(other) is not type(lora) for other in (*existing, *new)):
            raise ValueError(
                f"{lora.adapted_name(name) or 'The model'} has a LoRA already. Name other layers, "
                "or merge() or remove() it first."
            )
    if existing and existing[0].dropout != dropout:
        raise ValueError(
            f"The LoRA of {name} has the dropout {existing[0].dropout}, and PEFT's format has one "
            "for the whole model. Pass the same."
        )


def lora_shapes(layer: nn.Module, lora: AnyLora) -> list[tuple[int, ...]]:
    """Return the shapes of the factors A and B."""
    ref = trainable.weight_ref(layer, lora.target)
    return lora.factor_shapes(logical_shape(ref, ref.piece()))


def _init_lora_weights(layer: nn.Module, lora: AnyLora, seed: int) -> list[torch.Tensor]:
    """Draw the factors from PEFT's distributions, with a generator that only ``seed`` sets."""
    generator = torch.Generator("cpu").manual_seed(seed)
    a, b = (torch.zeros(ref, dtype=torch.float32, device="cpu") for ref in lora_shapes(layer, lora))
    if isinstance(lora, Lora) and lora.is_lookup:
        b.normal_(generator=generator)
    else:
        bound = 1 / math.sqrt(a.shape[-1])
        a.uniform_(-bound, bound, generator=generator)
    return [a, b]


def attach_lora(
    layer: nn.Module,
    lora: AnyLora,
    values: Iterable[torch.Tensor],
    dtype: torch.dtype | None = None,
) -> None:
    """Attach a LoRA whose factors are ``values``."""
    is_double = _weight_dtype(layer, lora.target) == torch.float64
    dtype = dtype or (torch.float64 if is_double else torch.float32)
    trainable.attach_adapter(layer, lora.kind, lora, (value.to(dtype) for value in values))


def _weight_dtype(layer: nn.Module, name: str = "weight") -> torch.dtype:
    return trainable.weight_ref(layer, name).piece().dtype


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
