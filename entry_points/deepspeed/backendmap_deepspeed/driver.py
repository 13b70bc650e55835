"""ZeRO-3 without an engine, so that ``model(x).backward()`` and a torch optimizer train it.

DeepSpeed partitions, gathers, prefetches and releases the parameters, and reduces the gradients.
Each rank's share of a mean gradient is left in ``.grad``, where ``zero_grad`` finds it.
"""

from functools import partial
from types import MethodType
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.comm.coalesced_collectives import reduce_scatter_coalesced
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK, DeepSpeedZeRoOffload
from deepspeed.utils.timer import NoopTimer
from torch import nn

GATHERER = "ds_gatherer"
_MARKS = (
    *("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt"),
    *("all_parameters", "_external_params", "_original_parameters"),
)


def partition(model: nn.Module) -> nn.Module:
    """Collective: split rank 0's parameters over the ranks."""
    for module in model.modules():
        detach(module)
    deepspeed.zero.Init(module=model, dtype=torch.float32, mem_efficient_linear=False)
    # The hooks come with the first call. Until then, deepspeed.initialize() may set its own.
    vars(model)["_call_impl"] = MethodType(_call, model)
    return model


def detach(module: nn.Module) -> None:
    vars(module).pop("_call_impl", None)
    if gatherer := vars(module).pop(GATHERER, None):
        gatherer.partition_all_parameters()
        gatherer.destroy()
        for part in module.modules():
            unmark(part)


def unmark(module: Any) -> None:
    for name in [n for n in vars(module) if n.startswith("ds_") or n in _MARKS]:
        del vars(module)[name]
    module._parameters = dict(module._parameters.items())


def has_engine(module: nn.Module) -> bool:
    # An engine hooks the model's root, and its optimizer marks the parameters.
    hooks = [getattr(hook, "__name__", "") for hook in module._forward_pre_hooks.values()]
    marks = [vars(parameter) for parameter in module.parameters(recurse=False)]
    trained = any("_hp_mapping" in mark or mark.get("_z3_optimizer") for mark in marks)
    return trained or "_module_forward_pre_hook" in hooks


def _call(model: Any, *args: Any, **kwargs: Any) -> Any:
    if GATHERER not in vars(model) and "ds_id" in vars(model):  # An engine came first.
        return type(model)._call_impl(model, *args, **kwargs)
    gatherer = vars(model).get(GATHERER) or _attach(model)
    if model._parameters is not gatherer.tables[0]:
        raise RuntimeError(
            "This model had already run when deepspeed.initialize() got it, so it has ZeRO's hooks "
            'twice. Initialize it before its first call, or convert it to "hf" first.'
        )
    for parameter in model.parameters():
        if parameter.requires_grad and parameter not in gatherer.watched:
            gatherer.watched.add(parameter)
            gatherer.backward_hooks += [
                parameter.register_hook(partial(_set_aside, parameter)),
                parameter.register_post_accumulate_grad_hook(_keep_share),
            ]
    # As under an engine, a weight that is used outside its own layer is gathered too.
    depth = len(FWD_MODULE_STACK)
    FWD_MODULE_STACK.append(model)
    for table in gatherer.tables:
        table._in_forward = True
    try:
        return type(model)._call_impl(model, *args, **kwargs)
    finally:
        del FWD_MODULE_STACK[depth:]
        for table in gatherer.tables:
            table._in_forward = False


def _attach(model: nn.Module) -> Any:
    gatherer = DeepSpeedZeRoOffload(model, NoopTimer(), None, param_persistence_threshold=0)
    FWD_MODULE_STACK.pop()  # It would keep the model alive for good.
    gatherer.tables, gatherer.watched = [module._parameters for module in model.modules()], set()
    vars(model)[GATHERER] = gatherer
    return gatherer


def _set_aside(parameter: Any, gradient: torch.Tensor) -> None:
    parameter.ds_earlier_grad, parameter.grad = parameter.grad, None


def _keep_share(parameter: Any) -> None:
    whole = parameter.grad.to_dense().contiguous()
    (share,) = reduce_scatter_coalesced([whole], parameter.ds_process_group)
    earlier, parameter.ds_earlier_grad = parameter.ds_earlier_grad, None
    parameter.grad.data = share.clone() if earlier is None else share + earlier


def expose(model: Any) -> None:
    """Drop all gathered copies, and let each parameter be this rank's share, without padding."""
    for module in model.modules():
        if gatherer := vars(module).get(GATHERER):
            gatherer.release_backward_leftovers()
            gatherer.partition_all_parameters()
    for parameter in (p for p in model.parameters() if "ds_tensor" in vars(p)):
        start = parameter.ds_zero_partition_rank * len(parameter.ds_tensor)
        parameter.data = parameter.ds_tensor[: max(0, parameter.ds_numel - start)]
