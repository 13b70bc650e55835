"""The real transformers of diffusers at tiny sizes, on real processes."""

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel import TransformerMetadata, TransformerRegistry
from tests.support.oracle import assert_descends_alike, assert_same_gradients
from tests.support.pairs import assert_parallel_alike, held_share, same_batch
from tests.support.ranks import on_cpu_ranks, on_ranks
from tests.support.sequences import split, values

SIZES = {"num_attention_heads": 3, "attention_head_dim": 12, "num_layers": 2, "in_channels": 4}


def noise(*shape):
    return values(*shape, seed=sum(shape), dtype=torch.float32)


def wan(image=False):
    import diffusers

    extra = {"image_dim": 5, "added_kv_proj_dim": 36} if image else {}
    sizes = {"out_channels": 4, "text_dim": 7, "freq_dim": 8, "ffn_dim": 19, "rope_max_seq_len": 9}
    inputs = {
        "hidden_states": noise(2, 4, 3, 6, 6),
        "timestep": noise(2, 27) if image else noise(2),
        "encoder_hidden_states": noise(2, 512 if image else 9, 7),
        "encoder_hidden_states_image": noise(2, 3, 5) if image else None,
    }
    return diffusers.WanTransformer3DModel(**SIZES, **sizes, **extra), inputs


def flux(masked=False):
    import diffusers

    sizes = {"joint_attention_dim": 7, "pooled_projection_dim": 5, "axes_dims_rope": (4, 4, 4)}
    mask = torch.arange(24, device=bm.device()).expand(2, -1)
    mask = (mask < torch.tensor([[3], [8]], device=bm.device())) | (mask >= 9)
    inputs = {
        "hidden_states": noise(2, 15, 4),
        "encoder_hidden_states": noise(2, 9, 7),
        "pooled_projections": noise(2, 5),
        "timestep": noise(2),
        "img_ids": noise(15, 3),
        "txt_ids": noise(9, 3),
        "joint_attention_kwargs": {"attention_mask": mask} if masked else None,
        "controlnet_block_samples": [noise(2, 15, 36)] if masked else None,
    }
    return diffusers.FluxTransformer2DModel(**SIZES, **sizes, num_single_layers=1), inputs


def cogvideox(rotary=False):
    import diffusers

    sizes = {"out_channels": 4, "time_embed_dim": 6, "text_embed_dim": 7, "max_text_seq_length": 9}
    frames = {"sample_width": 6, "sample_height": 6, "sample_frames": 9}
    model = diffusers.CogVideoXTransformer3DModel(
        **SIZES | {"attention_head_dim": 16},
        **sizes,
        **frames,
        use_rotary_positional_embeddings=rotary,
    )
    return model, {
        "hidden_states": noise(2, 3, 4, 6, 6),
        "encoder_hidden_states": noise(2, 9, 7),
        "timestep": noise(2),
        "image_rotary_emb": (noise(27, 16).cos(), noise(27, 16).sin()) if rotary else None,
    }


def built(make, variant=False):
    torch.manual_seed(0)
    model, inputs = make(variant)
    return model.to(bm.device()), inputs


def assert_same_sample(model, plain, inputs):
    found, expected = (each(**inputs) for each in (model, plain))
    assert type(found) is type(expected)
    assert_close(found.sample, expected.sample)
    for out in (found, expected):
        (out.sample - noise(*out.sample.shape)).square().mean().backward()
    assert_same_gradients(model, plain)


@on_ranks("hf", 2)
@pytest.mark.parametrize("variant", [pytest.param(False, marks=pytest.mark.thorough), True])
@pytest.mark.parametrize("make", [wan, flux, cogvideox])
def test_a_shipped_plan_trains_as_in_one_process(make, variant):
    plain, inputs = built(make, variant)
    model, lengths = split(plain), []
    model.proj_out.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    assert_same_sample(model, plain, inputs)
    assert lengths[0] <= (15 if make is flux else 27) / bm.world_size() + 1
    for each in (model, plain):
        each.zero_grad()
        if variant:
            each.enable_gradient_checkpointing()

    def loss(each, _):
        return each(**inputs, return_dict=False)[0].square().mean()

    assert_descends_alike(model, plain, loss, share=same_batch)


@on_ranks("hf", 2)
@pytest.mark.parametrize("make", [wan, flux])
def test_the_plan_of_diffusers_itself_is_accepted(make):
    plain, inputs = built(make)
    assert_same_sample(split(plain, plain._cp_plan), plain, inputs)


@on_ranks("hf", 2)
def test_a_model_with_no_shipped_plan_takes_its_own():
    import diffusers

    torch.manual_seed(0)
    sizes = {"out_channels": 4, "cross_attention_dim": 36, "caption_channels": 7}
    plain = diffusers.LTXVideoTransformer3DModel(**SIZES, **sizes).to(bm.device())
    inputs = {
        "hidden_states": noise(2, 27, 4),
        "encoder_hidden_states": noise(2, 9, 7),
        "timestep": noise(2),
        "encoder_attention_mask": (noise(2, 9) > 0).long(),
        **dict.fromkeys(["num_frames", "height", "width"], 3),
    }
    assert_same_sample(split(plain), plain, inputs)


@pytest.mark.thorough
@on_cpu_ranks("hf", 4)
@pytest.mark.parametrize("make", [wan, flux, cogvideox])
def test_a_shipped_plan_is_registered_saves_and_composes_with_tensor_parallelism(make, tmp_path):
    model, inputs = built(make, variant=make is cogvideox)
    plan = TransformerRegistry.get(type(model))
    plan.save(file := tmp_path / f"plan{bm.rank()}.json")
    assert TransformerMetadata.load(file) == plan
    ours = assert_parallel_alike(model.eval(), inputs, file, tp=2, cp=2, tolerance=1e-4)
    assert held_share(ours, model) < 0.97
