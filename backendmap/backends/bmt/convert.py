"""Converts a native model to BMTrain, and back.

``BMTrainModelWrapper`` is not used: it unties tied weights, and its Blocks drop keyword
arguments and run a layer twice.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import bmtrain as bmt
import torch
from torch import nn

from backendmap import parallel_dims
from backendmap._compat.malloc import trim_heap
from backendmap.backends.bmt import communicator, param_hooks, topology, torch_layers
from backendmap.backends.bmt.block import BLOCK, LayerBlock
from backendmap.backends.bmt.class_rebase import rebase_class
from backendmap.backends.bmt.guards import GuardedModuleMixin
from backendmap.backends.bmt.isinstance_scan import find_isinstance_target
from backendmap.model import expert_shards
from backendmap.model.shard_info import unmarked_class
from backendmap.plugin import (
    ParamRef,
    broadcast_,
    find_repeated_layers,
    get_if_imported,
    named_wrapper_chains,
    parameter_refs,
    tensor_refs,
)

NATIVE_CLASS = "_backendmap_plain_class"

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class BMTModuleMixin(GuardedModuleMixin, bmt.DistributedModule):
    """Mixed into the class of each module that ``from_native`` converts."""

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        # The model's other methods, or a user, may call a submodule of a Block directly.
        block = vars(self).get(BLOCK)
        if block is None or block._ready:
            return super()._call_impl(*args, **kwargs)
        return block.run(super()._call_impl, args, kwargs)


def is_distributable(parameter: torch.Tensor) -> bool:
    """Whether BMTrain can shard the parameter. Any other parameter stays replicated."""
    return parameter.dtype in DTYPES and parameter.numel() > 0


def check_convertible(model: nn.Module) -> None:
    """Raise if BMTrain is not started, or cannot run one of the model's layers or parameters."""
    communicator.require_started()
    for name, (*_, layer) in named_wrapper_chains(model):
        where = name or "The model"
        if isinstance(layer, torch.jit.ScriptModule):
            raise TypeError(f"{where} is TorchScript. Convert the eager module.")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (
            layer.sparse or layer.max_norm is not None
        ):
            raise ValueError(
                f"{where} is an embedding with sparse gradients or max_norm, which BMTrain's "
                "gathered weights cannot honour. Turn that off."
            )
    for ref in tensor_refs(model):
        ref.check_not_meta()
        if ref.backend_and_piece(tp_local=True)[1] is not None:
            continue
        ordinary = unmarked_class(ref.raw) is nn.Parameter and ref.raw.layout == torch.strided
        if ref.is_parameter and not ordinary:
            raise TypeError(
                f"{ref.path} is a {type(ref.raw).__name__} with layout {ref.raw.layout}, and "
                "BMTrain holds only ordinary parameters. Replace it with one."
            )


def distribute_parameter(parameter: torch.Tensor, *, tp_sharded: bool = False) -> nn.Parameter:
    """Return this rank's flat shard of a parameter, which must be the same on all ranks.

    With ``tp_sharded``, the parameter is a tensor-parallel shard from ``parallelize``. It is then
    the same, and is sharded further, only across the data-parallel replicas.
    """
    values = parameter.detach() if _is_constant(parameter) else parameter.detach().contiguous()
    sharded = bmt.DistributedParameter(values, parameter.requires_grad, tp_mode=tp_sharded)
    param_hooks.get_gather_hook(sharded)
    return sharded


def _is_constant(tensor: torch.Tensor) -> bool:
    """Whether the tensor is one element, expanded."""
    sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 1 and all(size == 1 or not step for size, step in sizes_and_strides)


def _convert_experts(ref: ParamRef, *, in_block: bool) -> torch.Tensor:
    """Collective: return the first replica's values of this rank's experts, sharded in a Block.

    Elsewhere each access would gather, and the ranks need not access their experts equally often.
    """
    dims = parallel_dims(ref.layer)
    value = ref.raw.detach().to(dims.device, copy=True)
    broadcast_(value, expert_shards.get_replica_group(dims))
    value.requires_grad_(ref.raw.requires_grad)
    if not (in_block and expert_shards.can_shard_further(ref) and is_distributable(value)):
        return nn.Parameter(value, value.requires_grad) if ref.is_parameter else value
    with topology.expert_sharding(dims.size("ep"), dims._count_expert_shards()):
        sharded: Any = distribute_parameter(value)
    sharded._group = "experts"
    return sharded


def _convert_tensor(ref: ParamRef, *, in_block: bool) -> torch.Tensor:
    """Collective: return rank 0's values of a tensor, sharded if BMTrain can shard it."""
    if ref._is_ep_sharded:
        return _convert_experts(ref, in_block=in_block)
    raw, tp_sharded = ref.raw, ref.is_tp_sharded
    group = communicator.get_communicator("tp_zero_comm" if tp_sharded else "comm")
    is_sharded = ref.is_parameter and is_distributable(raw)
    source = raw.detach()
    if is_sharded and _is_constant(source):
        source = source.as_strided((), ())
    value = source.to(group.device, copy=True)
    broadcast_(value, group)
    if is_sharded:
        value = value.expand(raw.shape).requires_grad_(raw.requires_grad)
        return distribute_parameter(value, tp_sharded=tp_sharded)
    if ref.is_parameter:
        return nn.Parameter(value, raw.requires_grad)
    return value.requires_grad_(raw.requires_grad)


def from_native(model: nn.Module, *, blocks: bool) -> nn.Module:
    """Collective: convert the native modules of ``model`` in place, from rank 0's values."""
    ties: dict[int, list[ParamRef]] = {}
    for ref in tensor_refs(model):
        if not isinstance(ref.raw, bmt.DistributedParameter):
            ties.setdefault(id(ref.raw), []).append(ref)
    # By place and not by id, because each original is freed before the next is copied.
    pending = {(ref.layer, ref.name): refs for refs in ties.values() for ref in refs}

    def convert_tensors(module: nn.Module, *, in_block: bool) -> None:
        for ref in tensor_refs(module):
            if (ref.layer, ref.name) in pending:
                converted = _convert_tensor(ref, in_block=in_block)
                for tied in pending[ref.layer, ref.name]:
                    tied.replace(converted)
                    del pending[tied.layer, tied.name]
        communicator.load_stream_wait_compute()

    unconverted = [
        chain[-1] for _, chain in named_wrapper_chains(model) if not _is_bmt_module(chain[-1])
    ]
    for layer in unconverted:
        layer.__class__ = _make_bmt_class(type(layer))  # type: ignore[arg-type]
    # One layer at a time, because a Block copies its layer's shards.
    for container, key in list(find_repeated_layers(model, _can_wrap_in_block)) if blocks else ():
        convert_tensors(container._modules[key], in_block=True)
        container._modules[key] = _wrap_in_block(container._modules[key])
        trim_heap()
    convert_tensors(model, in_block=False)
    return model


def _wrap_in_block(layer: nn.Module) -> LayerBlock:
    """Collective: return a Block of the layer, without the experts that stay whole."""
    refs = parameter_refs(layer)
    whole = [(r, r.raw) for r in refs if not isinstance(r.raw, bmt.DistributedParameter)]
    for ref, _ in whole:
        ref.replace(None)
    block = LayerBlock(layer)
    for ref, parameter in whole:
        ref.replace(parameter)
    return block


def _is_bmt_module(layer: nn.Module) -> bool:
    return isinstance(layer, bmt.DistributedModule | bmt.TransformerBlockList)


@cache
def _make_bmt_class(cls: type) -> type:
    # The same name: transformers keys tables by it, and writes it into config.json.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, NATIVE_CLASS: cls}
    bases = (BMTModuleMixin,) if cls is nn.Module else (cls, BMTModuleMixin)
    return type(cls.__name__, bases, names)


def _can_wrap_in_block(layer: nn.Module) -> bool:
    raws = (ref.raw for ref in parameter_refs(layer) if not ref._is_ep_sharded)
    return all(
        isinstance(module, BMTModuleMixin) and not isinstance(module, bmt.Block)
        for module in layer.modules()
    ) and all(
        not raw._in_block if isinstance(raw, bmt.DistributedParameter) else is_distributable(raw)
        for raw in raws
    )


_GELU = "model_center.layer.feedforward.gelu_new"


def _get_native_class(module: nn.Module) -> tuple[type, dict[str, Any]]:
    """Return the module's native class, and the attributes that this class needs."""
    cls = _get_original_class(type(module))
    bmt_base, replacement, attributes = _find_replacement(cls, module)
    return rebase_class(cls, bmt_base, replacement), attributes


def check_restorable(name: str, module: nn.Module) -> None:
    """Raise if ``to_native`` would change what the module computes."""
    _get_native_class(module)
    tested = find_isinstance_target(_get_original_class(type(module)))
    if tested is not None:
        raise NotImplementedError(
            f"{name or 'The model'} asks isinstance(..., {tested.__name__}) in its forward pass, "
            "which would turn False on native classes. Test an attribute or kind_of() instead."
        )


def to_native(module: nn.Module) -> None:
    """Give one module its native class, in place."""
    cls, attributes = _get_native_class(module)
    state = vars(module)
    state.pop(BLOCK, None)
    state.update(attributes)
    for name, value in state.items():
        if value is get_if_imported(_GELU):  # TorchScript, which does not pickle.
            state[name] = partial(nn.functional.gelu, approximate="tanh")
    if issubclass(cls, nn.Linear) and state.get("bias", ...) is None:
        module._parameters["bias"] = state.pop("bias")
    module.__class__ = cls


def _get_original_class(cls: type) -> type:
    """Return the class from which ``from_native`` or BMTrainModelWrapper derived ``cls``."""
    if cls.__name__.startswith("bmtrain.Distributed"):
        return cls.__bases__[0]
    return vars(cls).get(NATIVE_CLASS, cls)


def _find_replacement(cls: type, module: Any) -> tuple[type | None, type | None, dict[str, Any]]:
    """Return the BMTrain layer class in ``cls``, its torch replacement, and attributes to add."""

    def find_base(*paths: str) -> Any:
        return next(
            (base for path in paths if (base := get_if_imported(path)) in cls.__mro__), None
        )

    if bmt_base := find_base("bmtrain.TransformerBlockList"):
        return bmt_base, torch_layers.LayerStack, {}
    if bmt_base := find_base("model_center.layer.Linear"):
        scaled = module.length_scale or cls is not bmt_base
        return bmt_base, torch_layers.ScaledLinear if scaled else nn.Linear, {}
    if bmt_base := find_base(
        "bmtrain.nn.Linear", "bmtrain.nn.ColumnParallelLinear", "bmtrain.nn.RowParallelLinear"
    ):
        return bmt_base, nn.Linear, {}
    if bmt_base := find_base("model_center.layer.LayerNorm"):
        centred = module._parameters.get("bias") is not None
        attributes = {"normalized_shape": (module.dim_norm,), "elementwise_affine": True}
        return bmt_base, nn.LayerNorm if centred else nn.RMSNorm, attributes
    if bmt_base := find_base("model_center.layer.Embedding", "bmtrain.nn.VPEmbedding"):
        weight = module._parameters["weight"]
        rows, width = getattr(weight, "_tp_original_shape", weight.shape)
        embedding = nn.Embedding(rows, width, vars(module).get("padding_idx"), device="meta")
        attributes = {name: getattr(embedding, name) for name in nn.Embedding.__constants__}
        attributes["length_scale"] = vars(module).get("length_scale", False)
        return bmt_base, torch_layers.ProjectingEmbedding, attributes
    return None, None, {}
