"""Recognising PEFT's classes, without importing it."""

from __future__ import annotations

from typing import Any

from torch import nn

from backendmap.core.imports import isinstance_by_name

# The folders of ``peft.tuners`` whose layers compute from their own parameters and their base layer
# alone, and keep all that is random in their state dict. The tests run each.
_NAMES = """adalora beft boft c3a deft delora fourierft glora gralora hira hra ia3 loha
lokr lora miss mixed oft osf peanut pvera randlora road shira supertuning tinylora unilora
vblora vera waveft"""
TUNERS = frozenset(_NAMES.split())


def is_peft_model(module: nn.Module) -> bool:
    """Whether the module is what ``get_peft_model`` returns."""
    paths = ("peft.peft_model.PeftModel", "peft.mixed_model.PeftMixedModel")
    return any(isinstance_by_name(module, path) for path in paths)


def is_tuner(module: nn.Module) -> bool:
    """Whether the module holds a model and puts adapters into it, as ``LoraModel`` does."""
    paths = ("tuners_utils.BaseTuner", "adaption_prompt.model.AdaptionPromptModel")
    return any(isinstance_by_name(module, f"peft.tuners.{path}") for path in paths)


def is_tuner_layer(module: nn.Module) -> bool:
    """Whether the module wraps a ``base_layer``."""
    return isinstance_by_name(module, "peft.tuners.tuners_utils.BaseTunerLayer")


def is_param_wrapper(module: nn.Module) -> bool:
    """Whether the module adapts one parameter of its ``base_layer``, for ``target_parameters``."""
    return isinstance_by_name(module, "peft.tuners.lora.layer.ParamWrapper")


def is_copy_wrapper(module: nn.Module) -> bool:
    """Whether the module runs a trainable copy of its ``original_module``."""
    return isinstance_by_name(module, "peft.utils.other.ModulesToSaveWrapper")


def is_wrapper(module: nn.Module) -> bool:
    """Whether the module has taken the place of one of the base model's."""
    auxiliary = "peft.utils.other.AuxiliaryTrainingWrapper"
    return is_tuner_layer(module) or isinstance_by_name(module, auxiliary)


def get_tuner_name(module: nn.Module) -> str:
    """Return the folder of ``peft.tuners`` that has the module's class; "" if none has."""
    package, _, rest = type(module).__module__.partition(".tuners.")
    return rest.partition(".")[0] if package == "peft" else ""


def is_known(module: nn.Module) -> bool:
    """Whether a tuner or a wrapper can follow a sharded layer."""
    return is_copy_wrapper(module) or get_tuner_name(module) in TUNERS


def is_lora(module: nn.Module, name: str) -> bool:
    """Whether the module is exactly this class of LoRA's layers, and runs no variant like DoRA."""
    cls = type(module)
    is_class = (cls.__module__, cls.__name__) == ("peft.tuners.lora.layer", name)
    return is_class and not vars(module).get("lora_variant")


def base_model(module: Any) -> Any:
    """Return the model inside a ``PeftModel`` or a tuner; any other module as it is."""
    while is_peft_model(module) or is_tuner(module):
        module = module._modules["model" if is_tuner(module) else "base_model"]
    return module


def get_active_adapters(wrapper: Any) -> list[str]:
    return [] if wrapper.disable_adapters else list(wrapper.active_adapters)


def get_active_module(module: Any) -> nn.Module:
    """Return the copy or the original that one of ``modules_to_save`` runs; any other as it is."""
    if not is_copy_wrapper(module):
        return module
    copies = module.modules_to_save
    active = (copies[name] for name in get_active_adapters(module) if name in copies)
    return next(active, module.original_module)


def wrapped(module: nn.Module) -> Any:
    """Return the base model's module inside any wrappers."""
    while is_wrapper(module):
        inner = module._modules.get("base_layer", module._modules.get("original_module"))
        if inner is None:
            break
        module = inner
    return module
