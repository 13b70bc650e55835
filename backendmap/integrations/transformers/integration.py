"""The conventions of transformers' models. The larger modules are imported on first use."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from backendmap.core.imports import isinstance_by_name
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.integrations.transformers import example_inputs, models
from backendmap.model.integration import EXAMPLE_LENGTH, Export, Inputs, Integration
from backendmap.model.module_state import CONVERSION

_STYLE_ALIASES = {
    "colwise": "column",
    "unit_colwise": "column",
    "packed_colwise": "fused_column",
    "rowwise": "row",
    "unit_rowwise": "row",
    "rowwise_split_input": "row",
    "rowwise_rep": "row",
    "colwise_gather_output": "head",
    "colwise_rep": "head",
    "embedding_rowwise": "embedding",
    "moe_tp_experts": "experts",
    "ep_dispatch_experts": "experts",
}
# What these ask for is found from the dataflow, or follows from the style of the experts' module.
_REPLICATED_STYLES = (
    "all_reduce",
    "embedding_colwise",
    "ep_router",
    "grouped_gemm",
    "local_params",
    "mla_kv_a_proj",
    "moe_identity_expert",
    "packed_rowwise",
    "replicate",
    "replicated_with_grad_allreduce",
    "sequence_parallel",
)
_CACHE = "transformers.cache_utils.Cache"
_ADAFACTOR = "transformers.optimization.Adafactor"
_CONFIG = "transformers.configuration_utils.PreTrainedConfig"
_ATTENTION, _UNFUSED = "_attn_implementation_internal", (None, "eager")


class TransformersIntegration(Integration):
    """The ``Integration`` for subclasses of transformers' ``PreTrainedModel``."""

    package = "transformers"
    style_aliases = _STYLE_ALIASES | dict.fromkeys(_REPLICATED_STYLES, "replicated")
    task_heads = ("score", "classifier", "pre_classifier", "classification_head", "qa_outputs")
    per_parameter_optimizers = (_ADAFACTOR,)

    def owns(self, module: nn.Module) -> bool:
        return models.is_transformers_model(module)

    def shipped_tp_plan(self, model: Any) -> dict[str, Any]:
        base_plan = getattr(model.config, "base_model_tp_plan", None)
        return {**(base_plan or {}), **(getattr(model, "_tp_plan", None) or {})}

    def base_model_prefix(self, model: Any) -> str:
        return str(model.base_model_prefix)

    def example_inputs(self, model: Any, length: int = EXAMPLE_LENGTH) -> Inputs | None:
        return example_inputs.example_inputs(model, length)

    def with_padding_mask(self, model: Any, inputs: Inputs) -> Iterable[Inputs]:
        return example_inputs.with_padding_mask(model, inputs)

    def with_optional_inputs(self, model: Any, inputs: Inputs) -> Iterable[Inputs]:
        return example_inputs.with_optional_inputs(model, inputs)

    def model_configs(self, model: Any) -> dict[str, Any]:
        return models.model_configs(model)

    def map_checkpoint_keys(self, model: Any, names: set[str], stored: dict[str, Any]) -> Any:
        from backendmap.integrations.transformers import key_mapping

        return key_mapping.map_checkpoint_keys(model, names, stored)

    def plan_export(self, model: Any, tensors: dict[str, Tensor], original: bool) -> list[Export]:
        from backendmap.integrations.transformers import pretrained_saving

        return pretrained_saving.plan_export(model, tensors, original)

    def init_weights(self, model: Any, module: nn.Module) -> None:
        model._init_weights(module)

    def enable_checkpointing(self, clone: Any) -> bool:
        if clone.supports_gradient_checkpointing:
            getattr(clone, models.checkpointing_method(clone))({"use_reentrant": False})
            clone.config.use_cache = False  # As it would decide itself, with a warning.
        return bool(clone.supports_gradient_checkpointing)

    def adapter_config(self, model: Any) -> dict[str, Any]:
        cls = models.architecture_of(model)
        fields = {"base_model_name_or_path": model.name_or_path or None}
        if models.is_causal_lm(model):
            return fields | {"task_type": "CAUSAL_LM"}
        mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
        return fields | {"auto_mapping": mapping}

    def after_dequantize(self, model: Any) -> None:
        if (quantizer := vars(model).get("hf_quantizer")) is not None:
            quantizer.remove_quantization_config(model)
        for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
            vars(model).pop(flag, None)

    def without_cache(self, model: Any, inputs: Inputs) -> Inputs:
        accepted = example_inputs.keyword_names(model)
        is_open = inputs.get("use_cache") is None and "use_cache" in accepted
        return inputs | {"use_cache": False} if is_open else inputs

    def shifts_labels(self, model: Any) -> bool:
        is_decoder = model.can_generate() and not model.config.is_encoder_decoder
        return is_decoder or models.is_causal_lm(model)

    def use_eager_kernels(self, clone: nn.Module) -> None:
        for module in clone.modules():
            state = vars(module)
            if state.get("gradient_checkpointing") is True:
                state["gradient_checkpointing"] = False
            config = state.get("config")
            if isinstance_by_name(config, _CONFIG):
                settings = vars(config)
                if settings.get(_ATTENTION) not in (*_UNFUSED, "sdpa"):
                    settings[_ATTENTION] = "eager"
                if settings.get("_experts_implementation_internal"):
                    settings["_experts_implementation_internal"] = "eager"

    def use_sdpa(self, clone: nn.Module) -> None:
        for config in (vars(module).get("config") for module in clone.modules()):
            if isinstance_by_name(config, _CONFIG) and vars(config).get(_ATTENTION) not in _UNFUSED:
                vars(config)[_ATTENTION] = "sdpa"

    def run_sorted_experts(self, module: nn.Module, rows: Any, counts: Sequence[int]) -> Any:
        from backendmap.integrations.transformers import experts

        return experts.run_sorted_experts(module, rows, counts)

    def fit_expert_kernels(self, module: nn.Module, features: int) -> None:
        from backendmap.integrations.transformers import experts

        experts.fit_expert_kernels(module, features)

    def check_call(self, module: nn.Module, kwargs: dict[str, Any]) -> None:
        asked = kwargs.get("output_attentions")
        if asked is None and (config := vars(module).get("config")) is not None:
            asked = getattr(config, "output_attentions", None)
        if asked:
            raise NotImplementedError(
                "output_attentions would give each rank the weights of its own heads alone, or "
                'under cp its own tokens. Turn it off, or use convert(model, to="hf") first.'
            )

    def check_pipeline_call(self, kwargs: dict[str, Any]) -> None:
        has_cache = any(isinstance_by_name(value, _CACHE) for value in kwargs.values())
        if has_cache or kwargs.get("use_cache"):
            raise NotImplementedError(
                "A pipelined model keeps no KV cache. Leave out use_cache and past_key_values, "
                'or use convert(model, to="hf") first.'
            )

    def collected_outputs(self) -> Mapping[str, Any]:
        capturing = sys.modules.get("transformers.utils.output_capturing")
        return (capturing and capturing._active_collector.get()) or {}

    def has_kv_cache(self, kwargs: dict[str, Any]) -> bool:
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        try:
            length = 0 if cache is None else cache.get_seq_length()
        except (AttributeError, ValueError):  # Not transformers' cache, or one without attention.
            return False
        if getattr(length, "is_cpu", True):
            return bool(length)
        # To read a static cache's length would wait for the device.
        tokens = (kwargs.get(name) for name in ("input_ids", "inputs_embeds", "decoder_input_ids"))
        return any(each is not None and each.shape[1:2] == (1,) for each in tokens)

    def after_parallelize(self, model: nn.Module, dims: ParallelDims) -> None:
        from backendmap.integrations.transformers import patches

        patches.patch_methods(model, dims)

    def after_convert(self, model: nn.Module) -> None:
        from backendmap.integrations.transformers import patches

        patches.patch_saving(model, CONVERSION)

    def after_params_change(self, model: nn.Module) -> None:
        from backendmap.integrations.transformers import resizing

        resizing.update_resize_guards(model)

    def params_read_by_scheduler(self, optimizer: Any) -> list[Any]:
        # AdafactorSchedule reports the rate that Adafactor chose for each group's first parameter.
        groups = optimizer.param_groups if isinstance_by_name(optimizer, _ADAFACTOR) else ()
        return [param for g in groups if g["relative_step"] for param in g["params"][:1]]

    def default_cp_plan(self, model: nn.Module) -> dict[str, Any]:
        from backendmap.integrations.transformers import context_parallel

        return context_parallel.default_cp_plan(model)

    def install_cp_hooks(self, model: nn.Module, cp_state: Any) -> None:
        from backendmap.integrations.transformers import context_parallel

        context_parallel.install_cp_hooks(model, cp_state)
