"""PEFT adds an adapter to a parallelized model: checks before, and the same values afterwards."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import nn

from backendmap.adapters import trainable
from backendmap.adapters.targets import has_suffix
from backendmap.core import fqn
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.core.imports import get_if_imported
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.integrations.peft import classes, layers, save_and_load, stages
from backendmap.integrations.peft.full_params import HINT, copy_unsharded, summon_full_params
from backendmap.model import module_state, traversal
from backendmap.model.description import is_transposed
from backendmap.model.topology import parallel_dims
from backendmap.parallel.tensor.wrappers import Roles

# Marks a wrapper that was in the model when the plan was made, and may itself be sharded.
IS_TRACED = "_backendmap_is_traced"

_BEFORE = "Add it before parallelize() or convert(), or use backendmap.adapters."
_is_injecting = ContextVar("is_injecting", default=False)


def _find_dims(model: nn.Module) -> ParallelDims | None:
    """Return the mesh of a model that is parallelized, or that ``convert`` has sharded."""
    modules = [module for _, module in traversal.named_modules(model)]
    dims = next(filter(None, map(module_state.get_dims, modules)), None)
    is_sharded = any(map(module_state.is_in_sharded_model, modules))
    return parallel_dims(model) if dims is None and is_sharded else dims


def on_registration(parent: nn.Module, child: nn.Module) -> None:
    """Called as one of PEFT's constructors takes the module that it wraps, and changes nothing."""
    is_container = classes.is_tuner(parent) or classes.is_peft_model(parent)
    if not (is_container or classes.is_wrapper(parent)) or (dims := _find_dims(child)) is None:
        return
    if classes.is_tuner(parent) and not _can_inject(parent, child):
        raise NotImplementedError(
            f"PEFT's {type(parent).__name__} cannot be added to {type(child).__name__}, which is "
            f"sharded. {_BEFORE}"
        )
    if is_container:
        stages.check_tuner(child, classes.get_tuner_name(parent))
        patch_container(parent)
    elif dims.size("pp", "tp") > 1 and not (_is_injecting.get() or module_state.get_dims(parent)):
        raise NotImplementedError(
            f"PEFT's {type(parent).__name__} cannot be put around this {type(child).__name__} by "
            "hand, since tp or pp has sharded the model. Use get_peft_model() or "
            "inject_adapter_in_model()."
        )


def _can_inject(tuner: Any, model: nn.Module) -> bool:
    # A tuner that sizes shared matrices beforehand takes a Conv1D's features from its weight.
    default = get_if_imported("peft.tuners.tuners_utils.BaseTuner._pre_injection_hook")
    reads_shapes = getattr(type(tuner), "_pre_injection_hook", default) is not default
    refs = traversal.parameter_refs(model) if reads_shapes else []
    return classes.is_known(tuner) and not any(is_transposed(r) and r.stored_piece() for r in refs)


def patch_container(module: nn.Module) -> None:
    """Patch the methods of a ``PeftModel`` or a tuner. Any other module is left as it is."""
    methods: dict[str, Any] = {}
    if classes.is_peft_model(module):
        methods = {
            "add_adapter": _add_adapter,
            "save_pretrained": save_and_load.save_pretrained,
            "load_state_dict": save_and_load.load_state_dict,
        }
    elif classes.is_tuner(module):
        methods = {"inject_adapter": _inject_adapter, "add_weighted_adapter": _add_weighted_adapter}
        if type(module).forward is get_if_imported("peft.tuners.tuners_utils.BaseTuner.forward"):
            methods["forward"] = _call_model
    if methods:
        # Otherwise its __getattr__ finds the base model's, and a copy would be that model alone.
        module_state.patch_attr(module, "__deepcopy__", vars(module).get("__deepcopy__"))
    for name, method in methods.items():
        if hasattr(type(module), name):
            module_state.patch_attr(module, name, partial(method, module))


def _call_model(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Some releases of PEFT call model.forward, and so skip the hooks that gather and check.
    return tuner.model(*args, **kwargs)


def _inject_adapter(tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kw: Any) -> Any:
    inject = partial(type(tuner).inject_adapter, tuner, model, adapter_name, *args, **kw)
    if _find_dims(model) is None:
        return inject()
    known = classes.is_known(tuner)
    with _injecting(model, model, tuner.peft_config[adapter_name], is_known=known):
        create = partial(_create_and_replace, tuner, model, Roles(model), set())
        with module_state.replaced_attrs(tuner, {"_create_and_replace": create}):
            return inject()


def _create_and_replace(
    tuner: Any,
    model: nn.Module,
    roles: Roles,
    checked: set[str],
    config: Any,
    adapter_name: str,
    target: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Collective: let PEFT wrap one layer, while that has its full shape and values."""
    # PEFT has listed all targets by now, so this raises before the first is changed.
    for name in tuner.targeted_module_names:
        if name not in checked:
            checked.add(name)
            layer, is_lora = _base_layer(model, name), config.peft_type == "LORA"
            layers.get_role(roles, name, layer, is_copied=False, is_lora=is_lora)
    action = f"adding PEFT's adapter to {kwargs.get('current_key')}"
    with summon_full_params(target, trainable.model_groups(target), action):
        type(tuner)._create_and_replace(tuner, config, adapter_name, target, *args, **kwargs)


def _base_layer(model: nn.Module, name: str) -> nn.Module:
    return traversal.unwrap(classes.wrapped(traversal.unwrap(model.get_submodule(name))))


def _add_adapter(model: Any, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any) -> Any:
    add = partial(type(model).add_adapter, model, adapter_name, peft_config, *args, **kwargs)
    if not peft_config.is_prompt_learning or (dims := _find_dims(model)) is None:
        return add()
    # The prompt lies outside the base model, whose call gathers its shards and averages gradients.
    is_known = dims.size("pp", "dp") == 1 and dims.backend == NATIVE_BACKEND
    is_known &= dims.size("tp") == 1 or peft_config.peft_type in ("PROMPT_TUNING", "P_TUNING")
    base = model.base_model
    with _injecting(model, base, peft_config, is_known=is_known):
        embedding = base.get_input_embeddings()
        with summon_full_params(embedding, trainable.model_groups(base), "adding PEFT's prompt"):
            return add()


def _add_weighted_adapter(tuner: Any, /, *args: Any, **kwargs: Any) -> None:
    """Collective: some ways to combine adapters draw random numbers."""
    for ref in traversal.parameter_refs(tuner.model):
        axis = "pp" if module_state.get_stage_placement(ref.layer, ref.name) else "ep"
        if (ref._is_ep_sharded or axis == "pp") and ".lora_" in ref.path:
            raise NotImplementedError(
                f"add_weighted_adapter() needs all of {ref.path}, which {axis} has given to some "
                'of the ranks. Use convert(model, to="hf") first.'
            )
    with _broadcasting_added(tuner.model):
        type(tuner).add_weighted_adapter(tuner, *args, **kwargs)


@contextmanager
def _broadcasting_added(model: nn.Module) -> Iterator[None]:
    known = {(ref.layer, ref.name) for ref in traversal.tensor_refs(model)}
    yield
    added = (ref for ref in traversal.tensor_refs(model) if (ref.layer, ref.name) not in known)
    layers.broadcast_tensors(added, trainable.model_groups(model))


@contextmanager
def _injecting(model: nn.Module, base: nn.Module, config: Any, *, is_known: bool) -> Iterator[None]:
    """Collective: check an adapter's config, and make what the body adds follow the base model."""
    with collective_check(trainable.model_groups(base), "adding PEFT's adapter", HINT) as check:
        _check_config(base, config, is_known)
        _check_targets(base, config)
        fields = sorted(vars(config).items())
        check.must_match = [
            (k, sorted(v) if isinstance(v, set) else v) for k, v in fields if _is_data(v)
        ]
    stages.forget_deleted(base)
    with ExitStack() as stack:
        stack.callback(_is_injecting.reset, _is_injecting.set(True))
        # Also if PEFT raises halfway, and leaves some wrappers.
        stack.callback(layers.follow_base_model, base)
        stack.enter_context(_broadcasting_added(model))
        for _, chain in traversal.named_wrapper_chains(base):
            for module in chain:
                copying = {"__deepcopy__": partial(copy_unsharded, module)}
                stack.enter_context(module_state.replaced_attrs(module, copying))
        yield


def _is_data(value: object) -> bool:
    return isinstance(value, int | float | set | list | tuple)


def _check_config(model: nn.Module, config: Any, is_known: bool) -> None:
    what = f"PEFT's {type(config).__name__}"
    options = [o for o in ("layer_replication", "trainable_token_indices") if vars(config).get(o)]
    if options or not is_known:
        raise NotImplementedError(
            f"{what}{''.join(f' with {option}' for option in options[:1])} cannot be added to "
            f"{type(model).__name__} as it is sharded. {_BEFORE}"
        )
    for name, module in traversal.named_modules(model):
        if IS_TRACED in vars(module):
            raise NotImplementedError(
                f"{name} was sharded together with its adapter, and takes no other. {_BEFORE}"
            )
    for name in trainable.adapted_layers(model):
        raise ValueError(
            f"{fqn.display_name(name)} has one of backendmap's adapters, to which {what} cannot "
            "be added. Call backendmap.adapters.merge() or remove() first."
        )
    for runtime in traversal.get_runtimes(model):
        runtime.check_edit(model)


def _check_targets(model: nn.Module, config: Any) -> None:
    roles = Roles(model)

    def is_listed(name: str, option: str) -> bool:
        return any(has_suffix(name, each) for each in vars(config).get(option) or ())

    for name, module in traversal.named_modules(model, aliases=True):
        name = name.replace(".base_layer", "")
        if is_listed(name, "modules_to_save"):
            layers.get_role(roles, name, classes.wrapped(module), is_copied=True)
            stages.check_target(model, name, is_copied=True)
        for own in module._parameters:
            if is_listed(f"{name}.{own}", "target_parameters"):
                layers.get_parameter_role(roles, name, module, own)
                stages.check_target(model, name, is_copied=False)
