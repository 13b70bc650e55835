"""The private names of torch that each feature needs, and the error for one that is missing.

While torch has them all, nothing here is on the path of a call.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache
from inspect import unwrap
from pkgutil import resolve_name
from types import FunctionType
from typing import Any, NoReturn

import torch

from backendmap._compat.versions import tested_range

SHARDING = "sharded models and tensors"
TENSOR_PARALLEL = "tensor parallelism"
CONTEXT_PARALLEL = "context parallelism"
SEQUENCE_PARALLEL = "sequence parallelism"
PIPELINE_PARALLEL = "pipeline parallelism"
DATA_PARALLEL = "sharded data parallelism"
LOSS_SCALING = "loss scaling"
FSDP = "models under fully_shard"
DTENSOR = "DTensors"
GLOBAL_VIEW = "the global view"
COMPILE = "compiling a tensor-parallel model"

_FSDP = "torch.distributed.fsdp._fully_shard"

# For each feature, the objects as "module:path" and their attributes; "a|b" is either of the two.
# After "()" they are attributes that the code of that class or module sets on an instance.
NEEDS = {
    SHARDING: {
        "torch:_C": """DisableTorchFunction DisableTorchFunctionSubclass _DisableTorchDispatch
            _current_graph_task_id _has_storage _is_alias_of _is_fwd_grad_enabled""",
        "torch:_C._autograd": "_get_sequence_nr _top_saved_tensors_default_hooks",
        "torch:_C._FunctionBase": "_input_metadata _sequence_nr",
        "torch:autograd": "_is_checkpoint_valid",
        "torch:autograd.Variable._execution_engine": "queue_callback",
        "torch:Tensor": "_backward_hooks _base _post_accumulate_grad_hooks _version",
        "torch:nn.Module": "_apply _call_impl _compiled_call_impl",
        "torch:nn.Module()": "_forward_hooks _forward_pre_hooks",
        "torch:optim.Optimizer()": "_optimizer_step_pre_hooks",
        "torch._ops:OpOverload()": "_schema",
        "torch.optim.optimizer:": "_foreach_supported_types",
        "torch.utils._foreach_utils:": "_foreach_supported_types",
        "torch.utils._python_dispatch:": "TorchDispatchMode",
        "torch.utils._pytree:": """keystr tree_flatten tree_flatten_with_path tree_leaves tree_map
            tree_map_only tree_unflatten""",
    },
    TENSOR_PARALLEL: {
        "torch:_C": "_pop_torch_function_stack _push_on_torch_function_stack",
        "torch:overrides": "_get_current_function_mode_stack",
        "torch.nn.modules._functions:": "BackwardHookFunction",
        "torch.nn.modules._functions:BackwardHookFunction._backward_cls": "_forward_cls",
    },
    CONTEXT_PARALLEL: {
        "torch:_C": """_current_autograd_node _disabled_torch_function_impl
            _will_engine_execute_node""",
        "torch:Tensor": "_make_wrapper_subclass",
        "torch:nn.parallel.DistributedDataParallel": "_get_active_ddp_module",
        "torch._compile:": "",
        "torch._functorch.vmap:": "",
        "torch._tensor:": "",
        "torch.utils.checkpoint:": "_checkpoint_hook",
        "torch.utils.checkpoint:_CheckpointFrame()": "recompute_fn weak_holders",
    },
    # Besides those of context parallelism, whose rules it follows.
    SEQUENCE_PARALLEL: {
        "torch:": "_functionalize_unsafe_set",
        "torch:_C": "_dispatch_has_kernel_for_dispatch_key",
        "torch:nn.Module()": "_backward_hooks _backward_pre_hooks",
        "torch.autograd.graph:": "_engine_run_backward",
        "torch.nn.modules.module:": """_global_backward_hooks _global_backward_pre_hooks
            _global_forward_hooks _global_forward_pre_hooks""",
    },
    "fused attention under context parallelism": {
        "torch:ops.aten": """
            _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
            _scaled_dot_product_flash_attention_for_cpu
            _scaled_dot_product_flash_attention_for_cpu_backward
            _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
            _scaled_dot_product_fused_attention_overrideable
            _scaled_dot_product_fused_attention_overrideable_backward""",
    },
    # Besides those of tensor and context parallelism.
    PIPELINE_PARALLEL: {"torch:autograd": "_unsafe_preserve_version_counter"},
    LOSS_SCALING: {
        "torch:": "_amp_foreach_non_finite_check_and_unscale_ _amp_update_scale_",
    },
    FSDP: {
        "torch.distributed._composable.contract:": "REGISTRY_KEY STATE_KEY",
        "torch.distributed._composable_state:": "_module_state_mapping",
        "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state _orig_cls_mro_index",
        f"{_FSDP}._fully_shard:()": "_fsdp_use_orig_params _is_fsdp_managed_module",
        f"{_FSDP}._fsdp_state:FSDPState()": "_fsdp_param_groups|_fsdp_param_group",
        f"{_FSDP}._fsdp_param:FSDPParam": "_init_sharded_param",
        f"{_FSDP}._fsdp_param:FSDPParam()": "_module_info sharded_param",
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup()": "fsdp_params mesh_info",
    },
    DATA_PARALLEL: {
        f"{_FSDP}._fsdp_common:TrainingState": "IDLE PRE_BACKWARD",
        f"{_FSDP}._fsdp_state:FSDPState": "_lazy_init _post_forward _pre_backward _pre_forward",
        f"{_FSDP}._fsdp_state:FSDPState()": "_comm_ctx _is_root _state_ctx _training_state",
        f"{_FSDP}._fsdp_state:FSDPStateContext()": """all_states iter_forward_root
            post_backward_final_callback_queued""",
        f"{_FSDP}._fsdp_param:ShardedState": "SHARDED",
        f"{_FSDP}._fsdp_param:FSDPParam": "_sharded_local_tensor init_dtype_attrs",
        f"{_FSDP}._fsdp_param:FSDPParam()": """_orig_size _unsharded_param mp_policy orig_dtype
            padded_sharded_param_size param_dtype sharded_state unsharded_accumulated_grad""",
        f"{_FSDP}._fsdp_param_group:FSDPCommContext()": "post_forward_order",
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup": """_init_mp_dtypes _register_post_backward_hook
            _to_sharded _wait_for_post_backward finalize_backward is_sharded is_unsharded
            post_backward reshard unshard wait_for_unshard""",
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup()": """_all_gather_result _post_forward_indices
            _reduce_dtype _sharded_state reduce_grads reshard_after_backward unshard_in_backward""",
    },
    DTENSOR: {
        "torch.distributed.device_mesh:DeviceMesh": "_get_root_mesh",
        "torch.distributed.device_mesh:DeviceMesh()": "_layout _rank_map",
        "torch.distributed.tensor:DTensor": "_local_tensor _spec",
        "torch.distributed.tensor:Shard": "_split_tensor",
        "torch.distributed.tensor._dtensor_spec:": "DTensorSpec TensorMeta",
    },
    GLOBAL_VIEW: {
        "torch:_C": "_dispatch_has_kernel_for_dispatch_key",
        "torch._ops:OpOverload()": "_op_dk",
        "torch.distributed.tensor._decompositions:DecompShardingStrategy": (
            "_get_candidate_placements"
        ),
    },
    COMPILE: {
        "torch:Tensor": "_is_view",
        "torch._dynamo.decorators:()": "_dynamo_marked_constant",
        "torch._dynamo.output_graph:OutputGraph": "is_root_tracer",
        "torch._dynamo.symbolic_convert:InstructionTranslator": "current_tx",
        "torch._library.custom_ops:CustomOpDef": "register_effect",
        "torch._library.effects:EffectType": "ORDERED",
    },
    "process groups": {
        "torch:_C._distributed_c10d.Backend": "_allgather_base _reduce_scatter_base",
        "torch.distributed.device_mesh:DeviceMesh()": "_pg_registry",
    },
    "an accelerator's process groups": {
        "torch:_C._distributed_c10d": "_DistributedBackendOptions",
        "torch:_C._distributed_c10d.Backend.Options": "_timeout global_ranks_in_group",
        "torch:distributed.Backend": "_plugins",
    },
    "models under DistributedDataParallel": {
        "torch:nn.parallel.DistributedDataParallel": "_get_ddp_logging_data",
        "torch:nn.parallel.DistributedDataParallel()": """_delay_all_reduce_params
            _module_parameters""",
    },
    "checkpoints": {
        "torch:nn.Module": "_save_to_state_dict",
        "torch:nn.Module()": "_state_dict_hooks",
        "torch:Tensor": "_make_subclass",
    },
    "the files of torch.save": {
        "torch:UntypedStorage": "_checkpoint_offset",
        "torch._subclasses:": "FakeTensorMode",
    },
}


@cache
def require(feature: str) -> None:
    """Raise unless torch has all that a feature needs. This imports the modules that hold it."""
    for owner, names in NEEDS[feature].items():
        for name in names.split() or [""]:
            if not _has(owner, name):
                _refuse(feature, owner, name)


def find(path: str, feature: str) -> Any:
    """Return the object at "module:path", or else a class that raises when it is called."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        return _stand_in(feature, path, "")


def disable_missing(namespace: dict[str, Any]) -> None:
    """Make each function of a module raise, if it names something that torch lacks.

    This imports nothing. What ``import torch`` does not load is left to ``require``.
    """
    functions = {key: value for key, value in namespace.items() if isinstance(value, FunctionType)}
    for feature, owners in NEEDS.items():
        for owner, names in owners.items():
            is_loaded = owner.partition(":")[0] in sys.modules
            for key, function in functions.items() if is_loaded else ():
                for name in set(names.split()).intersection(function.__code__.co_names):
                    if not _has(owner, name):
                        namespace[key] = _stand_in(feature, owner, name)


def _has(owner: str, name: str) -> bool:
    try:
        found = resolve_name(owner.removesuffix("()"))
    except (ImportError, AttributeError):
        return False
    return not name or any(
        hasattr(found, each) or (owner.endswith("()") and each in _names_in_code(found))
        for each in name.split("|")
    )


def _names_in_code(owner: object) -> Iterator[str]:
    for value in vars(owner).values():
        if isinstance(value, FunctionType) and isinstance(value := unwrap(value), FunctionType):
            yield from value.__code__.co_names


def _refuse(feature: str, owner: str, name: str) -> NoReturn:
    path = ".".join(filter(None, [*owner.removesuffix("()").split(":"), name.partition("|")[0]]))
    raise NotImplementedError(
        f"torch {torch.__version__} has no {path}, which backendmap needs for {feature}. "
        f"Install a release of torch from {tested_range('torch')}, or a newer backendmap."
    )


def _stand_in(feature: str, owner: str, name: str) -> type:
    """Return a class, so that it can also be a base class or an argument of ``isinstance``."""
    return type("Missing", (), {"__new__": lambda *_, **__: _refuse(feature, owner, name)})
