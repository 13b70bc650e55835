"""Small models whose sizes no number of ranks divides, each with its data and its loss."""

import torch
from torch import nn

import backendmap as bm

BATCH = 12


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(7)
        self.up = nn.Linear(7, 11)
        self.down = nn.Linear(11, 7, bias=False)

    def forward(self, x, *, gain=1.0, **extra):
        return x + gain * extra.get("sign", 1) * self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """Has a tie, a frozen weight, a bare parameter, buffers and a layer that it never uses."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 7)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.layers[1].spare = nn.Linear(2, 3)
        self.layers[0].down.weight.requires_grad_(False)
        self.norm = nn.RMSNorm(7)
        self.head = nn.Linear(7, 13, bias=False)
        self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.tensor([0.7]))
        self.register_buffer("shift", torch.randn(7))
        self.register_buffer("scratch", torch.randn(7), persistent=False)

    def forward(self, ids):
        x = self.embed(ids) + self.shift + self.scratch
        for layer in self.layers:
            x = layer(x, gain=0.5, sign=-1)
        return self.head(self.norm(x)) * self.temperature


def net(dtype=torch.float64):
    torch.manual_seed(0)
    return Net().to(bm.device(), dtype)


def net_loss(model, ids):
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(1, 1).flatten())


def batch(step, vocabulary=13):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(vocabulary, (BATCH, 5), generator=generator).to(bm.device())


def on_device(tensors):
    """A batch or a state dict, on this rank's device."""
    return {name: tensor.to(bm.device()) for name, tensor in tensors.items()}


def mine(rows):
    """This rank's share of a batch."""
    return rows.chunk(bm.world_size())[bm.rank()]


_COMMON = {"vocab_size": 53, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
_ARCHITECTURES = {
    "llama": ("CausalLM", {"intermediate_size": 29, "num_key_value_heads": 1}),
    "gpt2": ("CausalLM", {"n_positions": 17, "bos_token_id": 0, "eos_token_id": 0}),
    "mixtral": (
        "CausalLM",
        {"intermediate_size": 29, "num_key_value_heads": 1, "experts_implementation": "eager"},
    ),
    "bert": ("MaskedLM", {"intermediate_size": 29, "max_position_embeddings": 17}),
    "albert": ("MaskedLM", {"intermediate_size": 29, "embedding_size": 11}),
    "t5": ("Seq2SeqLM", {"d_ff": 29, "d_kv": 5, "decoder_start_token_id": 0}),
}
ARCHITECTURES = list(_ARCHITECTURES)


def transformer(name):
    """A tied model of transformers, without dropout and with no parameter left at zero."""
    import transformers

    task, settings = _ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(
        name, **_COMMON, **settings, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.to(bm.device())


def transformer_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss
