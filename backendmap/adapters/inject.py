"""Adding adapters to a model: ``add_lora`` and ``add_bitfit``."""

from __future__ import annotations

import math
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from backendmap.adapters import merging, tokens, trainable, trained_weights
from backendmap.adapters.layers import AnyLora, Bias, Lora, get_adapters, get_loras
from backendmap.adapters.parameter_lora import ParameterLora, is_stored_transposed
from backendmap.adapters.replacements import TrainableTokens
from backendmap.adapters.targets import ALL_LINEAR, ModuleIndex, Targets, is_bias, list_targets
from backendmap.core import dispatch, fqn
from backendmap.core.messages import format_names
from backendmap.distributed import state
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.process_group import broadcast_
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.adapter_state import DEFAULT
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
    use_dora: bool = False,
    trainable_token_indices: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    ensure_weight_tying: bool = False,
    adapter_name: str = "default",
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
        dropout: the dropout probability on a linear's input to the LoRA. An adapter has one.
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
        use_dora: also train the magnitude of each output feature, in ``lora_magnitude_vector``.
        trainable_token_indices: tokens whose rows of the input embeddings train, or such a list for
            each of some embeddings and heads, by name. The layer gains ``trainable_tokens_delta``.
            A head that the model's config ties to the embeddings shares it.
        ensure_weight_tying: if an embedding or a head that is tied to it is a target, give both
            the same factors, so that the adapter can be merged. Any tied head shares the tokens.
        adapter_name: the adapter to add to. The parameters of any but "default" end in
            ``__<adapter_name>``. The model's first adapter is active until `set_adapter`.

    Returns:
        The same model.

    Raises:
        ValueError: ``r``, ``alpha``, ``dropout``, a token or the name is invalid; a target matches
            nothing, or what cannot take a LoRA or has one; the model has PEFT's layers; or the
            ranks' arguments differ.
        TypeError: a target or another argument has the wrong type.
        NotImplementedError: the model is wrapped in DDP or in a DeepSpeed engine, or one of several
            adapters needs a copy of a weight that cannot have one.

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
        _check_types(seed, dtype, use_dora=use_dora, ensure_weight_tying=ensure_weight_tying)
        trainable.check_name(adapter_name)
        trainable.before_params_change(model)
        layers = ModuleIndex(model)
        like = Lora(r, alpha, float(dropout), False, use_dora, adapter_name=adapter_name)
        chosen = _choose_loras(layers, targets, target_parameters, like)
        tied = _tie_loras(layers, chosen, like) if ensure_weight_tying else {}
        for name, layer in layers.unique.items():
            _check_existing_loras(name, layer, chosen.get(name, []), like)
        token_rows = []
        if trainable_token_indices is not None:
            tokens.check_indices(trainable_token_indices)
            token_rows = tokens.choose_tokens(
                layers, trainable_token_indices, ensure_weight_tying=ensure_weight_tying
            )
        also_trained = _also_train_refs(model, layers, also_train, adapter_name)
        _check_tokens(layers, token_rows, chosen, also_trained, adapter_name)
        trained_weights.check_trainable(model, layers, also_trained, adapter_name)
        check.must_match = (
            [(name, repr(lora)) for name, loras in chosen.items() for lora in loras],
            [ref.path for ref in also_trained],
            [(rows.indices, [ref.path for ref in rows.refs]) for rows in token_rows],
            seed,
            dtype,
        )
    if seed is None:
        random_seed = torch.randint(1 << 32, (1,), device="cpu")
        for group in groups:
            broadcast_(random_seed, group)
        seed = int(random_seed)
    active = trainable.active_name(model, adapter_name)
    trainable.freeze_base(model)
    trained_weights.train(model, layers, also_trained, adapter_name)
    additions = _init_loras(layers, chosen, tied, seed, dtype)
    for rows in token_rows:
        values = full_tensor.gather_full_tensor(rows.refs[0].piece())[list(rows.indices)]
        made = rows.additions(adapter_name, values)
        additions += [replace(each, dtype=dtype or each.dtype) for each in made]
    trainable.attach_adapters(additions)
    trainable.activate(model, active)
    trainable.after_params_change(model)
    return model


def _check_types(seed: object, dtype: object, **flags: object) -> None:
    if seed is not None and type(seed) is not int:
        raise TypeError(f"Expected the seed as an integer, found {seed!r:.40}.")
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise TypeError(f"Expected a floating-point torch.dtype, found {dtype!r:.40}.")
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"Expected {name} as True or False, found {flag!r:.40}.")


def _choose_loras(
    layers: ModuleIndex, targets: Targets, target_parameters: Targets | None, like: Lora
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
        name: [replace(like, is_lookup=dispatch.kind_of(layer) == "embedding")]
        for name, layer in named.items()
    }
    # A linear among the targets has its weight adapted already.
    for ref in (ref for ref in refs if ref.layer not in named.values() or ref.name != "weight"):
        if like.dropout or like.use_dora:
            lacked, cure = ("dropout", "dropout=0") if like.dropout else ("DoRA", "use_dora=False")
            raise ValueError(
                f"A LoRA on {ref.path} is added to the weight, and so can have no {lacked}, as in "
                f"PEFT. Pass {cure}."
            )
        is_transposed = is_stored_transposed(ref.layer, ref.piece().shape)
        loras = chosen.setdefault(fqn.parent_name(ref.path), [])
        loras.append(
            ParameterLora(like.rank, like.alpha, is_transposed, ref.name, like.adapter_name)
        )
    if target_parameters is None:
        _warn_of_experts(layers, targets)
    return chosen


def _tie_loras(layers: ModuleIndex, chosen: dict[str, list[AnyLora]], like: Lora) -> dict[str, str]:
    """Add the LoRAs that share factors to ``chosen``. Return the embedding of each, by its name."""
    tied: dict[str, str] = {}
    for name, layer in layers.unique.items():
        if (
            name in tied
            or dispatch.kind_of(layer) != "embedding"
            or layers.unsupported_reason(layer)
        ):
            continue
        own = layers.ties(trainable.weight_ref(layer))
        if len(own) < 2 or not any(fqn.parent_name(ref.path) in chosen for ref in own):
            continue
        heads = [fqn.parent_name(ref.path) for ref in layers.tied_heads(layer)]
        if len(heads) < len(own) - 1:
            raise ValueError(
                f"ensure_weight_tying ties the LoRAs of one embedding and its heads, and "
                f"{name} is tied to {format_names(ref.path for ref in own[1:])}. Turn it off."
            )
        chosen[name] = [replace(like, is_lookup=True)]
        for head in heads:
            chosen[head], tied[head] = [replace(like, is_tied=True)], name
    return tied


def _check_tokens(
    layers: ModuleIndex,
    new: list[tokens.TokenRows],
    chosen: dict[str, list[AnyLora]],
    also_trained: list[ParamRef],
    adapter_name: str,
) -> None:
    """Raise for trained tokens on a weight that the adapter changes otherwise, as PEFT does."""
    added = {ref.layer for rows in new for ref in rows.refs}
    trained = {id(ref.raw) for ref in also_trained}
    for name, layer in layers.unique.items():
        own = [each for each in get_adapters(layer, adapter_name) if each.target == "weight"]
        if layer not in added and not any(isinstance(each, TrainableTokens) for each in own):
            continue
        count = (layer in added) + (name in chosen) + sum(each != Bias() for each in own)
        if count > 1 or id(layer._parameters["weight"]) in trained:
            raise ValueError(
                f"With {tokens.OPTION}, {name or 'the model'} can have no LoRA, no other tokens "
                "and no also_train in the same adapter, as in PEFT. Choose one of them."
            )


def _warn_of_experts(layers: ModuleIndex, targets: Targets) -> None:
    if (names := layers.experts_left_out(targets)) and state.rank() == 0:
        warnings.warn(
            f"The targets leave out the fused experts, which are no linears here, although PEFT "
            f"may count them. To adapt them too, pass target_parameters={names}; to leave them "
            "out without this warning, target_parameters=[].",
            stacklevel=4,
        )


def _also_train_refs(
    model: nn.Module, layers: ModuleIndex, targets: Targets | None, adapter_name: str
) -> list[ParamRef]:
    """Return the parameters that ``also_train`` selects, like PEFT's ``modules_to_save``."""
    if targets is None:
        names = [] if adapter_name in trainable.adapter_names(model) else layers.task_heads()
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


def _check_existing_loras(name: str, layer: nn.Module, new: list[AnyLora], like: Lora) -> None:
    existing = get_loras(layer, like.adapter_name)
    for lora in new:
        is_taken = any(own in layer._parameters or own in layer._modules for own in lora.names)
        # PEFT's format cannot have both kinds on one module.
        if is_taken or any(type(other) is not type(lora) for other in (*existing, *new)):
            raise ValueError(
                f"{lora.target_name(name) or 'The model'} has a LoRA already. Name other layers or "
                "another adapter_name, or merge() or remove() it first."
            )
        if lora.use_dora:
            ParamRef(traversal.join_name(name, "weight"), layer, "weight").check_not_meta()
    options = {"the dropout": "dropout", "use_dora =": "use_dora", "lora_bias =": "has_bias"}
    for option, field in options.items() if existing else ():
        if (found := getattr(existing[0], field)) != getattr(like, field):
            raise ValueError(
                f"The LoRA of {name} has {option} {found}, and PEFT's format has one for the whole "
                "adapter. Pass the same, or another adapter_name."
            )


def lora_shapes(layer: nn.Module, lora: AnyLora) -> list[tuple[int, ...]]:
    """Return the shapes of the factors A and B, and of any other parameter."""
    ref = trainable.weight_ref(layer, lora.target)
    return lora.factor_shapes(logical_shape(ref, ref.piece()))


def _init_lora_weights(layer: nn.Module, lora: AnyLora, seed: int) -> list[torch.Tensor]:
    """Draw the factors from PEFT's distributions, with a generator that only ``seed`` sets."""
    generator = torch.Generator("cpu").manual_seed(seed)
    shapes = lora_shapes(layer, lora)[:2]
    a, b = (torch.zeros(shape, dtype=torch.float32, device="cpu") for shape in shapes)
    if lora.is_lookup:
        b.normal_(generator=generator)
    else:
        bound = 1 / math.sqrt(a.shape[-1])
        a.uniform_(-bound, bound, generator=generator)
    return [a, b]


def _init_loras(
    layers: ModuleIndex,
    chosen: dict[str, list[AnyLora]],
    tied: dict[str, str],
    seed: int,
    dtype: torch.dtype | None,
) -> list[trainable.Addition]:
    """Collective with DoRA: return the LoRAs with their initial values."""
    pairs = [(name, lora) for name in layers.unique for lora in chosen.get(name, ())]
    factors = {
        own: _init_lora_weights(layers.named[name], lora, zlib.crc32(f"{seed} {own}".encode()))
        for name, lora in pairs
        if (own := lora.target_name(name)) not in tied
    }
    additions = []
    for name, lora in pairs:
        layer, values = layers.named[name], factors[tied.get(name, lora.target_name(name))]
        if isinstance(lora, Lora) and lora.use_dora:
            ref = trainable.weight_ref(layer)
            copy = trained_weights.get_copy(ref, lora.adapter_name)
            values = [*values, merging.initial_magnitude(ref, lora, copy)]
        own_dtype = dtype or trainable.default_dtype(layer, lora.target)
        additions.append(trainable.Addition(layer, lora, values, own_dtype))
    return additions


def add_bitfit(
    model: nn.Module, targets: Targets | None = None, *, also_train: Targets | None = None
) -> nn.Module:
    """Collective if the model is sharded: make only the biases trainable (BitFit), in place.

    A linear that has no bias gets one of zeros. The model's first adapter freezes all other
    weights. The biases belong to the adapter "default". Create the optimizer afterwards.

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
            if _bias_refs("", layer):
                return None
            return bias_unsupported_reason(layers, layer)

        if targets is None:
            heads_without_bias = {head for head in layers.heads() if not _bias_refs("", head)}
            chosen = {
                n: m
                for n, m in layers.unique.items()
                if m not in heads_without_bias and not unsupported_reason(m)
            }
        else:
            chosen = layers.match(targets, unsupported_reason)
        if not chosen:
            raise ValueError("The model has no bias and no linear, so BitFit would train nothing.")
        also_trained = _also_train_refs(model, layers, also_train, DEFAULT)
        check.must_match = list(chosen), [ref.path for ref in also_trained]
        trained = [*also_trained, *(ref for pair in chosen.items() for ref in _bias_refs(*pair))]
        trained_weights.check_trainable(model, layers, trained, DEFAULT)
    active = trainable.active_name(model)
    trainable.freeze_base(model)
    trained_weights.train(model, layers, trained, DEFAULT)
    trainable.attach_adapters([new_bias(m) for m in chosen.values() if not _bias_refs("", m)])
    trainable.activate(model, active)
    trainable.after_params_change(model)
    return model


def _bias_refs(name: str, layer: nn.Module) -> list[ParamRef]:
    refs = (ref for ref in traversal.own_parameters(name, layer) if is_bias(ref.name))
    return [ref for ref in refs if ref.name == "bias" or not ref.is_adapter]


def bias_unsupported_reason(layers: ModuleIndex, layer: nn.Module) -> str | None:
    """Return why a layer cannot be given a bias, or None if it can."""
    if dispatch.kind_of(layer) != "linear":
        return "it has no bias, and only a linear can be given one"
    if "bias" in layer._buffers or "bias" in layer._modules or vars(layer).get("bias") is not None:
        return "its bias is no parameter"
    return layers.unsupported_reason(layer)


def new_bias(layer: nn.Module, values: torch.Tensor | None = None) -> trainable.Addition:
    """Return a bias for a linear that has none. It is zero by default."""
    if values is None:
        values = torch.zeros(trainable.weight_shape(layer)[0], device="cpu")
    return trainable.Addition(layer, Bias(), [values], trainable.weight_ref(layer).piece().dtype)
