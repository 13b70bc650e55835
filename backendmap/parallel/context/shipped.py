"""The plans for models of diffusers, by the names of their classes."""

from __future__ import annotations

from backendmap.parallel.context.plan import CPInput, CPOutput, CPPlan, ParamId

_TOKENS = CPInput(1, 3)
_JOINT = {ParamId("hidden_states", 0): _TOKENS, ParamId("encoder_hidden_states", 1): _TOKENS}

PLANS: dict[str, CPPlan] = {
    "diffusers.WanTransformer3DModel": {
        # Some variants have a time step for each token.
        "": {ParamId("timestep", 1): CPInput(1, 2, optional=True)},
        "rope": {ParamId(index=at): CPInput(1, 4, split_output=True) for at in (0, 1)},
        "blocks.0": {ParamId("hidden_states", 0): _TOKENS},
        "proj_out": [CPOutput(1, 3)],
    },
    "diffusers.FluxTransformer2DModel": {
        "": {**_JOINT, ParamId("img_ids"): CPInput(-2), ParamId("txt_ids"): CPInput(-2)},
        "proj_out": [CPOutput(1, 3)],
    },
    "diffusers.CogVideoXTransformer3DModel": {
        "": {ParamId("image_rotary_emb"): [CPInput(0, 2), CPInput(0, 2)]},
        "transformer_blocks.0": {**_JOINT},
        "proj_out": [CPOutput(1, 3)],
    },
}
