"""Context-parallel plans for models of diffusers, and reading the plans that they ship."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from backendmap.core.imports import isinstance_by_name
from backendmap.model.integration import Integration

_SPEC = "diffusers.models._modeling_parallel.ContextParallel"


class DiffusersIntegration(Integration):
    """The ``cp_plan``s of Wan, Flux and CogVideoX, and the conversion of diffusers' own."""

    # The methods import ``parallel`` themselves: checkpoints and adapters do not need it.

    package = "diffusers"

    def registered_cp_plans(self) -> Mapping[str, Any]:
        from backendmap.parallel import CPInput, CPOutput, ParamId

        tokens = CPInput(1, 3)
        joint = {ParamId("hidden_states", 0): tokens, ParamId("encoder_hidden_states", 1): tokens}
        return {
            "diffusers.WanTransformer3DModel": {
                # Some variants have a time step for each token.
                "": {ParamId("timestep", 1): CPInput(1, 2, optional=True)},
                "rope": {ParamId(index=at): CPInput(1, 4, split_output=True) for at in (0, 1)},
                "blocks.0": {ParamId("hidden_states", 0): tokens},
                "proj_out": [CPOutput(1, 3)],
            },
            "diffusers.FluxTransformer2DModel": {
                "": {**joint, ParamId("img_ids"): CPInput(-2), ParamId("txt_ids"): CPInput(-2)},
                "proj_out": [CPOutput(1, 3)],
            },
            "diffusers.CogVideoXTransformer3DModel": {
                "": {ParamId("image_rotary_emb"): [CPInput(0, 2), CPInput(0, 2)]},
                "transformer_blocks.0": {**joint},
                "proj_out": [CPOutput(1, 3)],
            },
        }

    def convert_cp_spec(self, value: Any) -> Any:
        from backendmap.parallel import CPInput, CPOutput

        if isinstance_by_name(value, f"{_SPEC}Input"):
            return CPInput(value.split_dim, value.expected_dims, value.split_output, optional=True)
        if isinstance_by_name(value, f"{_SPEC}Output"):
            return CPOutput(value.gather_dim, value.expected_dims)
        return value
