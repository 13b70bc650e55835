"""ZeRO-3 without an engine. DeepSpeed partitions, gathers, prefetches and releases the weights."""

from functools import partial
from types import MethodType
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK, DeepSpeedZeRoOffload
from deepspeed.utils.timer import NoopTimer
from torch import nn

from backendmap_deepspeed import call_order, gradients, guards, masters, streams

GATHERER = "ds_gatherer"
_ZERO_ATTRIBUTES = (
    *("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt"),
    *("all_parameters", "_external_params", "_original_parameters"),
)


def partition(model: nn.Module) -> nn.Module:
    """Collective: shard rank 0's parameters over the ranks."""
    for parameter in (p for p in model.parameters() if not p.is_contiguous()):
        parameter.data = parameter.data.contiguous()  # NCCL broadcasts no other.
    deepspeed.zero.Init(module=model, dtype=torch.float32, mem_efficient_linear=False)
    # Only now: ZeRO cannot release a model that has run, and has gained a plain parameter since.
    for module in model.modules():
        detach(module)
    # The first call installs the hooks. Until then, deepspeed.initialize() may set its own.
    for module in model.modules():
        vars(module)["_call_impl"] = MethodType(partial(_call, model), module)
    vars(model)["ds_guard"] = model.register_state_dict_pre_hook(_refuse_sharded_state_dict)
    guards.guard(model)
    return model


def find_roots(model: nn.Module) -> list[nn.Module]:
    """Return the modules that ``partition`` was called on, for all submodules of a model."""
    calls = (vars(module).get("_call_impl") for module in model.modules())
    return list(dict.fromkeys(call.__func__.args[0] for call in calls if call))


def detach(module: nn.Module) -> None:
    """Remove what ``partition`` and the first call installed on a module."""
    vars(module).pop("_call_impl", None)
    if guard := vars(module).pop("ds_guard", None):
        guard.remove()
    if gatherer := vars(module).pop(GATHERER, None):
        gatherer.partition_all_parameters()
        gatherer.destroy()
        for submodule in module.modules():
            remove_zero_attributes(submodule)


def remove_zero_attributes(module: Any) -> None:
    """Remove ZeRO's attributes from a module."""
    for name in [n for n in vars(module) if n.startswith("ds_") or n in _ZERO_ATTRIBUTES]:
        del vars(module)[name]
    module._parameters = dict(module._parameters.items())


def has_engine(module: nn.Module) -> bool:
    """Whether a DeepSpeed engine runs the module."""
    # An engine hooks the model's root, and its optimizer knows the parameters.
    hooks = [getattr(hook, "__name__", "") for hook in module._forward_pre_hooks.values()]
    return "_module_forward_pre_hook" in hooks or any(
        "_hp_mapping" in vars(p) or vars(p).get("_z3_optimizer") or masters.get_engine(p)
        for p in module.parameters(recurse=False)
    )


def _refuse_sharded_state_dict(model: Any, *_: object) -> None:
    statuses = (vars(p)["ds_status"].name for p in model.parameters() if "ds_status" in vars(p))
    if not _has_other_hooks(model) and any(status != "AVAILABLE" for status in statuses):
        raise RuntimeError(
            "On ZeRO-3, state_dict() would hold empty or partial weights. Use "
            'full_state_dict(model), or convert(model, to="hf") first.'
        )


def _has_other_hooks(model: nn.Module) -> bool:
    """Whether an engine, or a model around this one, set its hooks first."""
    return "ds_id" in vars(model) and GATHERER not in vars(model)


def _call(model: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Collective: call a submodule of ``model``, with ZeRO's hooks gathering its weights."""
    call = partial(type(module)._call_impl, module, *args, **kwargs)
    if _has_other_hooks(model):
        return call()
    gatherer = vars(model).get(GATHERER) or _attach(model)
    if model._parameters is not gatherer.tables[0]:
        raise RuntimeError(
            "This model had already run when deepspeed.initialize() got it, so it has ZeRO's hooks "
            'twice. Initialize it before its first call, or convert it to "hf" first.'
        )
    if gatherer.tables[0]._in_forward:
        return call()
    for name, parameter in model.named_parameters():
        guards.check_not_cast(name, parameter)
        guards.check_not_overwritten(name, parameter)
        if parameter.requires_grad and parameter not in gatherer.hooked_params:
            gatherer.hooked_params.add(parameter)
            gatherer.backward_hooks += gradients.register_grad_hooks(name, parameter)
    streams.order_gathers(gatherer)  # Any optimizer may have stepped.
    # As under an engine, a weight that is used outside its own layer is gathered too.
    depth = len(FWD_MODULE_STACK)
    FWD_MODULE_STACK.append(model)
    for table in gatherer.tables:
        table._in_forward = True
    try:
        output = call()
        call_order.check_same_call("the end of a forward pass")
        return output
    finally:
        del FWD_MODULE_STACK[depth:]
        for table in gatherer.tables:
            table._in_forward = False


def _attach(model: nn.Module) -> Any:
    """Install ZeRO's hooks on the model, and return the object that owns them."""
    gatherer = DeepSpeedZeRoOffload(model, NoopTimer(), None, param_persistence_threshold=0)
    FWD_MODULE_STACK.pop()  # The stack would keep the model alive forever.
    gatherer.tables = [module._parameters for module in model.modules()]
    gatherer.hooked_params = set()
    call_order.check_before_gathers(gatherer, model)
    vars(model)[GATHERER] = gatherer
    return gatherer


def expose(model: Any) -> None:
    """Drop all gathered copies, and point each parameter at its local shard, without padding."""
    for module in model.modules():
        if gatherer := vars(module).get(GATHERER):
            gatherer.release_backward_leftovers()
            gatherer.partition_all_parameters()
    for parameter in (p for p in model.parameters() if "ds_tensor" in vars(p)):
        guards.allow_writes(parameter)
        start = parameter.ds_zero_partition_rank * len(parameter.ds_tensor)
        parameter.data = parameter.ds_tensor[: max(0, parameter.ds_numel - start)]
