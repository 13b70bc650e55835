"""Adapters that PEFT has made, and comparing ours with them."""

import copy
import warnings

import peft
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import backendmap as bm
from tests.support import models

TOKENS = [52, 0, 17, 18, 30]
LINEARS = ["q_proj", "k_proj", "o_proj", "down_proj"]
# On a Llama that has biases, and whose head is tied.
CASES = {
    "dora": {"use_dora": True, "target_modules": [*LINEARS, "embed_tokens", "lm_head"]},
    "lora_bias": {"lora_bias": True},
    "tokens": {"trainable_token_indices": TOKENS, "use_dora": True},
    "untied": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "tied_lora": {"target_modules": [*LINEARS, "embed_tokens"], "ensure_weight_tying": True},
    "tied_copy": {
        "modules_to_save": ["embed_tokens", "norm", "v_proj"],
        "ensure_weight_tying": True,
    },
}


def llama(**settings):
    """Its sizes divide unevenly, and tensor parallelism replicates its one KV head."""
    sizes = {"vocab_size": 53, "hidden_size": 24, "intermediate_size": 29, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 1}
    options = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, **settings}
    return stirred(
        transformers.LlamaForCausalLM, transformers.LlamaConfig(**sizes, **heads, **options)
    )


def stirred(cls, config):
    torch.manual_seed(0)
    model = cls(config).double().eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 8
    return model.to(bm.device())


def make(base, folder, seed=0, save=None, **options):
    """Return PEFT's model with an adapter that is far from its start, and save that."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        **{"r": 2, "lora_alpha": 3, "target_modules": LINEARS, **copy.deepcopy(options)}
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(copy.deepcopy(base), config).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn(parameter.shape).to(parameter) / 8
        model.save_pretrained(folder, **save or {})
    return model


def load(base, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword)")
        options = {"is_trainable": True, "torch_device": "cpu"}
        return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder, **options).eval()


def logits(model):
    return model(input_ids=models.batch(0)).logits + 0


def assert_same_logits(model, expected, **tolerance):
    with torch.no_grad():
        # transformers computes norms and positions in float32.
        assert_close(logits(model), logits(expected), **tolerance or {"rtol": 1e-5, "atol": 1e-5})


def step(model):
    """One step of SGD, which shows every gradient."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    models.transformer_loss(model, models.batch(1)).backward()
    optimizer.step()
    optimizer.zero_grad()


def read(folder):
    return load_file(folder / "adapter_model.safetensors")
