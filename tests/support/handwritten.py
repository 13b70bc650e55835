"""Models as people write them by hand, each with another obstacle to tensor parallelism."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import backendmap as bm

VOCABULARY, WIDTH = 13, 24


class FromInputShape(nn.Module):
    """Takes its widths from the input, so no attribute can tell it of fewer heads."""

    def __init__(self, heads=6):
        super().__init__()
        self.n_head = heads
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = (
            part.view(B, T, self.n_head, C // self.n_head).transpose(1, 2)
            for part in self.qkv(x).split(C, dim=2)
        )
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).contiguous().view(B, T, C))


class Terse(nn.Module):
    """Its names give no hint, it has as many heads as a head has features, and a bias for each."""

    def __init__(self):
        super().__init__()
        self.h = self.d = 5
        self.a, self.b = nn.Linear(WIDTH, 75), nn.Linear(25, WIDTH)
        self.register_buffer("slopes", torch.rand(5, 1, 1))
        self.gain = nn.Parameter(torch.rand(5, 1, 1))

    def forward(self, x):
        B, T, _ = x.shape
        q, k, v = self.a(x).reshape(B, T, 3, self.h, self.d).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / math.sqrt(self.d) + self.slopes * torch.arange(T, device=x.device)
        return self.b((scores.softmax(-1) @ v * self.gain).transpose(1, 2).flatten(2))


class Grouped(nn.Module):
    """Fused grouped attention, with a norm that all heads share and dropout among them."""

    def __init__(self, heads=8, kv_heads=2, dropout=0.0):
        super().__init__()
        self.widths, self.n_rep = [heads * 3, kv_heads * 3, kv_heads * 3], heads // kv_heads
        self.qkv, self.out = nn.Linear(WIDTH, sum(self.widths)), nn.Linear(heads * 3, WIDTH)
        self.norm, self.dropout = nn.LayerNorm(3), nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = (
            p.unflatten(-1, (-1, 3)).transpose(1, 2) for p in self.qkv(x).split(self.widths, -1)
        )
        k, v = (part.repeat_interleave(self.n_rep, 1) for part in (k, v))
        weights = self.dropout((self.norm(q) @ self.norm(k).mT).softmax(-1))
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Checkpointed(Grouped):
    """Repeats some of its three steps in the backward pass."""

    def __init__(self):
        super().__init__(9, 3)
        self.gain = nn.Parameter(torch.ones(3))
        self.span, self.reentrant = (0, 0), True

    def project(self, x):
        return self.qkv(x)

    def attend(self, fused):
        q, k, v = (p.unflatten(-1, (-1, 3)).transpose(1, 2) for p in fused.split(self.widths, -1))
        k, v = (part.repeat_interleave(self.n_rep, 1) for part in (k, v))
        weights = (self.norm(q) @ (k * self.gain).mT).softmax(-1)
        return (weights @ v).transpose(1, 2).flatten(2)

    def run(self, x, start=0, stop=3):
        for step in (self.project, self.attend, self.out)[start:stop]:
            x = step(x)
        return x

    def forward(self, x):
        start, stop = self.span
        x = self.run(x, 0, start)
        if self.training and stop:
            x = checkpoint(self.run, x, start, stop, use_reentrant=self.reentrant)
        else:
            x = self.run(x, start, stop)
        return self.run(x, stop)


class Flat(nn.Module):
    """Attention interleaved by head and a gated MLP, with their residuals, in one module."""

    def __init__(self):
        super().__init__()
        self.heads = 4
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate_up, self.down = nn.Linear(WIDTH, 2 * 11), nn.Linear(11, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (self.heads, -1)).transpose(1, 2).chunk(3, -1)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Latent(nn.Module):
    """Keys and values come from a narrow latent, of which every head needs all."""

    def __init__(self):
        super().__init__()
        self.q, self.down = nn.Linear(WIDTH, 20), nn.Linear(WIDTH, 7 + 4)
        self.norm, self.up = nn.RMSNorm(7), nn.Linear(7, 40)
        self.out = nn.Linear(20, WIDTH)

    def forward(self, x):
        latent, common = self.down(x).split([7, 4], -1)
        q = self.q(x).unflatten(-1, (-1, 4)).transpose(1, 2)
        k, v = self.up(self.norm(latent)).unflatten(-1, (-1, 8)).transpose(1, 2).chunk(2, -1)
        y = F.scaled_dot_product_attention(q, k + common[:, None], v)
        return self.out(y.transpose(1, 2).flatten(2))


class Between(nn.Module):
    """An MLP with anything between its two linears."""

    def __init__(self, step=None, hidden=11):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.step = step or (lambda self, h, x: h.tanh())

    def forward(self, x):
        return self.down(self.step(self, self.up(x), x))


def normed():
    return nn.Sequential(nn.Linear(WIDTH, 11), nn.ReLU(), nn.LayerNorm(11), nn.Linear(11, WIDTH))


BLOCKS = {
    "from_input_shape": FromInputShape,
    "terse": Terse,
    "grouped": Grouped,
    "one_kv_head": lambda: Grouped(5, 1),
    "three_kv_heads": lambda: Grouped(9, 3),
    "flat": Flat,
    "latent": Latent,
    "normed": normed,
}


class Model(nn.Module):
    def __init__(self, block, dropout=0.0, vocabulary=VOCABULARY):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, WIDTH, padding_idx=vocabulary - 2)
        self.layers = nn.ModuleList([block(), block()])
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.head = nn.Linear(WIDTH, vocabulary)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = x + self.dropout(layer(self.norm(x)))
        return self.head(self.norm(x))


def model(block, **options):
    torch.manual_seed(0)
    made = Model(BLOCKS.get(block, block), **options)
    with torch.no_grad():
        for parameter in made.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return made.to(bm.device(), torch.float64)
