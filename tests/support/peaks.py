"""Pairs of a model and a layout, and the peak memory that a rank counts while it trains on one."""

import gc
import time
from math import prod
from typing import NamedTuple

import torch
import transformers
from torch import nn
from torch.nn import functional

import backendmap as bm
from backendmap import adapters
from backendmap.integrations.transformers.models import checkpointing_method
from backendmap.parallel import parallelize
from tests.support import simdevice
from tests.support.models import on_device

_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 512,
}
_WIDE = _DECODER | {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 5}
_MIXTURE = _DECODER | {"intermediate_size": 96, "num_hidden_layers": 4, "num_local_experts": 4}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 400}
_LARGE = _DECODER | {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 32_000}
_LIBRARY_MODELS = {
    "large llama": ("LlamaForCausalLM", _LARGE),
    "large mixtral": ("MixtralForCausalLM", _LARGE | {"intermediate_size": 512}),
    "large gpt2": ("GPT2LMHeadModel", {}),
    "llama": ("LlamaForCausalLM", _DECODER),
    "wide llama": ("LlamaForCausalLM", _WIDE),
    "tied qwen3": (
        "Qwen3ForCausalLM",
        _DECODER | {"head_dim": 16, "vocab_size": 4096, "tie_word_embeddings": True},
    ),
    "gpt2": ("GPT2LMHeadModel", _SIZES | {"n_positions": 256}),
    "mixtral": ("MixtralForCausalLM", _MIXTURE),
    "bert": ("BertForMaskedLM", _SIZES | {"intermediate_size": 256}),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | {"head_dim": 16, "sliding_window": 48}),
    "eager mistral": ("MistralForCausalLM", _DECODER | {"attn_implementation": "eager"}),
    "neox": ("GPTNeoXForCausalLM", _SIZES | {"intermediate_size": 256}),
    "olmo2": ("Olmo2ForCausalLM", _DECODER),
    "phi3": ("Phi3ForCausalLM", _DECODER | {"pad_token_id": 0}),
    "qwen2": ("Qwen2ForCausalLM", _WIDE | {"num_key_value_heads": 2, "vocab_size": 2000}),
    "qwen3 moe": (
        "Qwen3MoeForCausalLM",
        _DECODER | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
    ),
    "bloom": ("BloomForCausalLM", _SIZES),
    "gemma3": ("Gemma3ForCausalLM", _DECODER | {"head_dim": 16, "sliding_window": 32}),
    "olmoe": ("OlmoeForCausalLM", _DECODER | {"num_experts": 8, "num_experts_per_tok": 2}),
    "opt": ("OPTForCausalLM", _SIZES | {"ffn_dim": 256, "max_position_embeddings": 128}),
    "roberta": ("RobertaForMaskedLM", _SIZES | {"intermediate_size": 192}),
    "starcoder2": ("Starcoder2ForCausalLM", _DECODER),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 4, "num_heads": 4}
        | {"vocab_size": 400, "decoder_start_token_id": 0},
    ),
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out, self.heads = nn.Linear(width, width), 4
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Handwritten(nn.Module):
    def __init__(self, width=96, depth=5, vocabulary=300):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


class Pair(NamedTuple):
    """A model by name, the shape of a replica's batch, and the keywords of `estimate`."""

    model: str
    shape: tuple[int, int]
    options: dict

    @property
    def ranks(self):
        return prod(self.options.get(axis, 1) for axis in ("tp", "cp", "dp", "pp"))

    def __str__(self):
        values = {name: getattr(value, "__name__", value) for name, value in self.options.items()}
        shown = (name if value is True else f"{name}={value}" for name, value in values.items())
        return f"{self.model}, {self.shape[0]} x {self.shape[1]}, `{', '.join(shown) or 'tp=1'}`"


def build(name):
    """Return a model. Its name may end in " bf16" for that dtype, or " lora" for an adapter."""
    torch.manual_seed(0)
    base = name.removesuffix(" bf16").removesuffix(" lora")
    if base == "handwritten":
        model = Handwritten()
    else:
        class_name, sizes = _LIBRARY_MODELS[base]
        cls = getattr(transformers, class_name)
        model = cls(cls.config_class(**sizes))
    if name.endswith(" lora"):
        adapters.add_lora(model)
    return model.train().bfloat16() if name.endswith(" bf16") else model.train()


def make_batch(shape, seed=0):
    ids = torch.randint(3, 300, shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids.clone()}


# Kept, since what an earlier pair left and a later one freed would be missing from its peak.
_trained = []


def _release_last_model():
    """Collective: return the bytes held, once a tiny model is the last one that has trained."""
    model = parallelize(nn.Linear(1, 1, bias=False), dp=bm.world_size())
    optimizer = bm.optimizer(model, torch.optim.SGD)
    model(torch.ones(1, 1, device=bm.device())).sum().backward()
    optimizer.step()
    for _ in range(2):  # The first frees only what weak tables refer to.
        gc.collect()
    return _count()["bytes_held"]


def _count(*, reset=False):
    """Return the simulated device's counts, or what CUDA's allocator has of them."""
    if bm.device().type == "sim":
        return simdevice.reset() if reset else simdevice.counts()
    if reset:
        torch.cuda.reset_peak_memory_stats()
    torch.cuda.synchronize()
    held, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    return {"bytes_held": held, "peak_bytes": peak}


def train(pair):
    """Collective: return what the device counts in this rank's second step."""
    options = dict(pair.options)
    microbatches = options.pop("microbatches", 1)
    optimizer_class = options.pop("optimizer", torch.optim.AdamW)
    before = _release_last_model()
    model = build(pair.model)
    if options.pop("activation_checkpointing", False):
        getattr(model, checkpointing_method(model))({"use_reentrant": False})
    model = parallelize(model, **options)
    optimizer = bm.optimizer(model, optimizer_class, lr=1e-5)
    batch = make_batch(pair.shape, bm.parallel_dims(model).rank("dp"))
    batch = on_device(batch)
    for _ in range(2):
        gc.collect()
        _count(reset=True)
        start = time.perf_counter()
        bm.forward_backward(model, batch, microbatches)
        optimizer.step()
        optimizer.zero_grad()
    counts = _count()
    counts["peak_bytes"] -= before
    counts["seconds"] = time.perf_counter() - start
    _trained.append((model, optimizer))
    return counts


def train_each(pairs):
    return [train(pair) for pair in pairs]


_SP = {"sequence_parallel": True, "loss_parallel": True}
_MIXED = {"precision": "bf16-mixed"}
_CHECKPOINTS = {"activation_checkpointing": True}
# The model of memory was written with these at hand.
PAIRS = [
    Pair("wide llama", (1, 32), {}),
    Pair("llama", (4, 128), _MIXED | _CHECKPOINTS),
    Pair("gpt2", (4, 96), {"microbatches": 2}),
    Pair("tied qwen3", (2, 128), {"tp": 2} | _MIXED),
    Pair("tied qwen3", (4, 128), {"tp": 2} | _SP | _MIXED | _CHECKPOINTS),
    Pair("handwritten", (4, 64), {"tp": 2, "sequence_parallel": True}),
    Pair("wide llama", (4, 64), {"dp": 2, "microbatches": 2} | _CHECKPOINTS),
    Pair("wide llama", (2, 64), {"dp": 2, "dp_replicate": 2} | _MIXED),
    Pair("llama", (2, 256), {"cp": 2}),
    Pair("gpt2", (2, 256), {"cp": 2}),
    Pair("mixtral", (4, 128), {"tp": 2}),
    Pair("mixtral", (4, 128), {"dp": 2, "ep": 2}),
    Pair("mixtral bf16", (4, 128), {"tp": 2, "ep": 2}),
    Pair("tied qwen3", (1, 32), {"dp": 4} | _MIXED),
    Pair("llama bf16", (2, 256), {"tp": 2, "cp": 2} | _SP),
    Pair("llama", (2, 256), {"tp": 4} | _SP | _CHECKPOINTS),
    Pair("wide llama", (2, 128), {"dp": 2, "cp": 2} | _MIXED | _CHECKPOINTS),
    Pair("mixtral", (2, 64), {"dp": 4, "ep": 2} | _MIXED),
    Pair("mixtral", (2, 128), {"dp": 2, "tp": 2, "ep": 4} | _SP | _CHECKPOINTS),
    Pair("wide llama", (2, 128), {"cp": 2, "microbatches": 2}),
    Pair("llama", (8, 128), {"pp": 2, "microbatches": 4}),
    Pair("tied qwen3", (4, 64), {"pp": 2, "microbatches": 4} | _MIXED),
    Pair("wide llama", (4, 64), {"pp": 2, "microbatches": 2, "schedule": "GPipe"}),
    Pair("llama", (8, 128), {"pp": 2, "microbatches": 4, "schedule": "Interleaved1F1B"}),
    Pair("llama", (8, 128), {"pp": 2, "microbatches": 4, "schedule": "InterleavedZeroBubble"}),
    Pair("llama", (8, 128), {"pp": 2, "microbatches": 4, "schedule": "ZBVZeroBubble"}),
    Pair("llama", (8, 128), {"pp": 4, "microbatches": 8} | _CHECKPOINTS),
    Pair("llama", (8, 128), {"pp": 2, "tp": 2, "microbatches": 4} | _SP),
    Pair("wide llama", (4, 64), {"pp": 2, "dp": 2, "microbatches": 4} | _MIXED),
    Pair("bert", (4, 96), _MIXED),
    Pair("qwen2 lora", (2, 128), {"dp": 2}),
    Pair("qwen2", (1, 32), {"dp": 2, "optimizer": torch.optim.Adafactor}),
    Pair("t5", (4, 72), {"tp": 2}),
    Pair("olmo2", (3, 100), {"tp": 2} | _MIXED),
    Pair("phi3", (2, 160), {"tp": 2} | _SP | _CHECKPOINTS),
    Pair("neox", (2, 200), {"cp": 2, "attention": "ring"}),
    Pair("eager mistral", (2, 256), {"cp": 2}),
    Pair("gemma2", (4, 96), {"dp": 2, "loss_parallel": True} | _MIXED),
    Pair("qwen3 moe", (2, 128), {"dp": 2, "ep": 2} | _MIXED | _CHECKPOINTS),
    Pair("neox", (6, 80), {"pp": 2, "microbatches": 3}),
    Pair("gemma2", (8, 64), {"pp": 2, "microbatches": 4, "schedule": "LoopedBFS"}),
    Pair("olmo2", (4, 128), {"pp": 2, "cp": 2, "microbatches": 2} | _MIXED),
    Pair("starcoder2 lora", (2, 150), {"tp": 2} | _MIXED),
    Pair("starcoder2 lora", (2, 150), {"tp": 2} | _SP),
    Pair("olmoe", (4, 60), {"pp": 2, "dp": 2, "ep": 2, "microbatches": 2} | _MIXED),
]
# These were chosen afterwards, on other architectures, and nothing was changed for them.
HELD_OUT = [
    Pair("roberta", (4, 80), _CHECKPOINTS),
    Pair("bloom", (3, 90), _MIXED),
    Pair("opt", (4, 100), {"tp": 2, "sequence_parallel": True}),
    Pair("bloom", (2, 120), {"tp": 2, "loss_parallel": True}),
    Pair("starcoder2", (2, 180), {"cp": 2, "attention": "ring"} | _MIXED),
    Pair("roberta", (6, 60), {"dp": 2, "microbatches": 3} | _MIXED),
    Pair("olmoe", (2, 110), {"dp": 2, "ep": 2}),
    Pair("opt", (6, 70), {"pp": 2, "microbatches": 6}),
    Pair("gemma3 bf16", (8, 50), {"pp": 2, "microbatches": 4, "schedule": "Interleaved1F1B"}),
    Pair("gemma3", (2, 200), {"tp": 2, "cp": 2} | _SP | _CHECKPOINTS),
]
# So large that the workspaces of CUDA's kernels count for little.
ON_CUDA = [
    Pair("large llama", (4, 2048), _MIXED),
    Pair("large llama bf16", (8, 2048), _CHECKPOINTS),
    Pair("large gpt2", (8, 1024), _MIXED),
    Pair("large mixtral bf16", (4, 1024), {}),
    Pair("large llama", (2, 2048), {"tp": 2} | _MIXED),
    Pair("large llama", (2, 2048), {"tp": 2} | _SP | _MIXED | _CHECKPOINTS),
    Pair("large llama", (2, 2048), {"dp": 2} | _MIXED),
    Pair("large llama bf16", (1, 8192), {"cp": 2}),
    Pair("large llama", (8, 1024), {"pp": 2, "microbatches": 4} | _MIXED),
    Pair("large mixtral bf16", (2, 1024), {"dp": 2, "ep": 2}),
]
