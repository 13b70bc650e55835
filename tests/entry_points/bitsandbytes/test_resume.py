"""A quantised base is the same after a checkpoint as before it."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import backendmap as bm
from backendmap import checkpoint
from tests.entry_points.bitsandbytes.test_qlora import DOUBLE_QUANT, quantized

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.filterwarnings("ignore::backendmap.LossyWriteWarning"),
]


def test_a_load_does_not_quantise_a_weights_own_values_again(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=53, num_hidden_layers=2, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    before = bm.full_state_dict(model := quantized(tmp_path / "base", bits=DOUBLE_QUANT))
    checkpoint.save(tmp_path / "run", model)
    checkpoint.load(tmp_path / "run", model)
    assert_close(bm.full_state_dict(model), before, rtol=0, atol=0)
