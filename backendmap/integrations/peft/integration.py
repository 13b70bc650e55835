"""The entry points for PEFT's wrappers. The larger modules are imported on first use."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from torch import nn

from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.integrations.peft import classes
from backendmap.model import module_state, traversal
from backendmap.model.integration import Integration
from backendmap.model.registration import RegistrationHook
from backendmap.model.transfer import Source


class PeftIntegration(Integration):
    """Keeps PEFT's adapters whole on every rank, around a base model that is sharded."""

    def without_wrappers(self, model: nn.Module) -> AbstractContextManager[nn.Module]:
        if "peft" not in sys.modules or not isinstance(model, nn.Module):
            return nullcontext(model)
        from backendmap.integrations.peft import unwrap

        return unwrap.without_wrappers(model)

    def base_model(self, model: nn.Module) -> nn.Module:
        # The model may have been compiled before PEFT wrapped it.
        return traversal.unwrap(classes.base_model(model))

    def merged_weights(self, model: nn.Module) -> dict[str, Source] | None:
        if "peft" not in sys.modules:
            return None
        from backendmap.integrations.peft import merging

        return merging.merged_weights(model)

    def adapter_settings(self, model: nn.Module) -> dict[str, str]:
        modules = traversal.named_modules(model) if "peft" in sys.modules else ()
        return {
            traversal.join_name(name, adapter): _describe_adapter(layer, adapter)
            for name, layer in modules
            if classes.is_tuner_layer(layer)
            for adapter in cast(Any, layer)._all_available_adapter_names()
        }

    def after_parallelize(self, model: nn.Module, dims: ParallelDims) -> None:
        self.after_convert(model)

    def after_convert(self, model: nn.Module) -> None:
        module_state.track(model, RegistrationHook(_on_registration))
        if "peft" in sys.modules:
            from backendmap.integrations.peft import unwrap

            unwrap.patch_traced(model)


def _describe_adapter(layer: Any, adapter: str) -> str:
    scales = vars(layer).get("scaling")
    scale = scales.get(adapter, 1.0) if isinstance(scales, dict) else 1.0
    ids = vars(layer).get("token_indices", {}).get(adapter)
    text = f"the trainable tokens {list(ids)}" if ids else f"the scale {scale * 1.0}"
    return text + " (merged)" * (adapter in layer.merged_adapters)


def _on_registration(parent: nn.Module, name: str, child: nn.Module) -> None:
    if name in ("model", "base_model", "base_layer", "original_module") and "peft" in sys.modules:
        from backendmap.integrations.peft import injection

        injection.on_registration(parent, child)
