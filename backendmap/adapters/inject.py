"""Adding adapters to a model: ``add_lora`` and ``add_bitfit``."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from backendmap.adapters import inject_planner, merging, tokens, trainable, trained_weights
from backendmap.adapters.layers import AnyLora, Bias, Lora
from backendmap.adapters.targets import ALL_LINEAR, ModuleIndex, Targets, is_bias
from backendmap.core import dispatch
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.process_group import broadcast_
from backendmap.model import adapter_state, full_tensor, traversal
from backendmap.model.adapter_state import DEFAULT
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
        inject_planner.check_lora(r, alpha, dropout)
        _check_types(seed, dtype, use_dora=use_dora, ensure_weight_tying=ensure_weight_tying)
        trainable.check_name(adapter_name)
        trainable.before_params_change(model)
        layers = ModuleIndex(model)
        like = Lora(r, alpha, float(dropout), False, use_dora, adapter_name=adapter_name)
        chosen = inject_planner.choose_loras(layers, targets, target_parameters, like)
        tied = inject_planner.tie_loras(layers, chosen, like) if ensure_weight_tying else {}
        for name, layer in layers.unique.items():
            inject_planner.check_existing_loras(name, layer, chosen.get(name, []), like)
        token_rows = []
        if trainable_token_indices is not None:
            tokens.check_indices(trainable_token_indices)
            token_rows = tokens.choose_tokens(
                layers, trainable_token_indices, ensure_weight_tying=ensure_weight_tying
            )
        also_trained = _also_train_refs(model, layers, also_train, adapter_name)
        inject_planner.check_tokens(layers, token_rows, chosen, also_trained, adapter_name)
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


def _init_lora_weights(layer: nn.Module, lora: AnyLora, seed: int) -> list[torch.Tensor]:
    """Draw the factors from PEFT's distributions, with a generator that only ``seed`` sets."""
    generator = torch.Generator("cpu").manual_seed(seed)
    shapes = inject_planner.lora_shapes(layer, lora)[:2]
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
