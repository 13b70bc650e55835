"""Converters that ask the model for shapes, and saving an adapter that no rank has to gather."""

import pytest
import torch
import transformers

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.integrations.transformers import from_pretrained
from tests.integrations.test_pretrained import EXACT, load, rewrite, store
from tests.support import models
from tests.support.habits import on_layouts
from tests.support.oracle import assert_same_state
from tests.support.ranks import on_cpu_ranks
from tests.support.saved import on_first_rank

pytestmark = pytest.mark.thorough


@on_layouts("dp", devices=["cpu"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_experts_that_are_transposed_by_their_shape_load(tmp_path, layout, is_transposed):
    sizes = {"hidden_size": 16, "intermediate_size": 8}
    text = {"moe_intermediate_size": 6, "num_experts": 2, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(
        text_config={"vocab_size": 31, **sizes, **text, **heads}, vision_config=sizes | vision
    )
    torch.manual_seed(0)
    plain = transformers.Qwen3VLMoeForConditionalGeneration(config)
    on_first_rank(lambda: plain.save_pretrained(tmp_path))
    if is_transposed:
        rewrite(
            tmp_path,
            lambda stored: {
                k: v.mT.contiguous() if "experts" in k else v for k, v in stored.items()
            },
        )
    assert_same_state(model := load(tmp_path, **layout), plain, **EXACT)
    bm.load_full_state_dict(model, {k: 0 * v for k, v in plain.state_dict().items()})
    checkpoint.load(tmp_path, model)
    assert_same_state(model, plain, **EXACT)


def assert_saves_the_adapter(folder, model):
    for name, param in adapters.add_lora(model, r=2).named_parameters():
        if "lora_B" in name:
            torch.nn.init.ones_(param)
    if bm.rank() == 0:
        model.save_pretrained(folder / "adapter")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "adapter")
        found = [param for name, param in loaded.named_parameters() if "lora_B" in name]
        assert found
        assert all((param == 1).all() for param in found)


@pytest.mark.parametrize("precision", [None, "bf16-mixed"])
def test_one_process_saves_an_adapter_as_several_do(tmp_path, precision):
    models.transformer("llama").save_pretrained(tmp_path / "base")
    model = from_pretrained(tmp_path / "base", precision=precision)
    model.save_pretrained(tmp_path / "copy")
    assert_same_state(model, type(model).from_pretrained(tmp_path / "copy"), **EXACT)
    assert_saves_the_adapter(tmp_path, model)


@on_cpu_ranks("hf", 2)
def test_rank_0_alone_saves_the_adapter_of_a_model_that_is_only_context_parallel(tmp_path):
    store(tmp_path / "base")
    assert_saves_the_adapter(tmp_path, model := load(tmp_path / "base", cp=2))
    if bm.rank():  # The ranks of this pool count their calls, also in later tests.
        model.save_pretrained(tmp_path / "adapter")
