"""Mixtures of experts as people write them by hand. No size divides evenly."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import backendmap as bm

VOCABULARY, WIDTH, FEATURES, EXPERTS = 53, 12, 17, 5


def stacked(*shape):
    return nn.Parameter(torch.randn(EXPERTS, *shape) * 0.3)


def route(logits):
    weights, indices = logits.softmax(-1).topk(2)
    return indices, weights / weights.sum(-1, keepdim=True)


class MLP(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.w1, self.w3 = nn.Linear(WIDTH, FEATURES), nn.Linear(WIDTH, FEATURES)
        self.w2, self.dropout = nn.Linear(FEATURES, WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        return self.w2(self.dropout(F.silu(self.w1(x)) * self.w3(x)))


class Loop(nn.Module):
    """A router and a list, which skips the experts without tokens. The logits are returned."""

    skips = True

    def __init__(self, count=EXPERTS, expert=MLP):
        super().__init__()
        self.gate = nn.Linear(WIDTH, count)
        self.experts = nn.ModuleList(expert() for _ in range(count))

    def run(self, expert, x):
        return expert(x)

    def mix(self, x, logits):
        indices, weights = route(logits)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, places = torch.where(indices == index)
            if len(rows) or not self.skips:
                y = self.run(expert, x[rows]) * weights[rows, places, None]
                out.index_add_(0, rows, y.to(out.dtype))
        return out

    def forward(self, x):
        logits = self.gate(x.flatten(0, 1))
        return self.mix(x.flatten(0, 1), logits).view_as(x), logits


class MostlyIdle(Loop):
    """A short example leaves most of its experts without a token."""

    def __init__(self):
        super().__init__(count=11)


class CallsAll(MostlyIdle):
    skips = False


class Checkpointed(Loop):
    def run(self, expert, x):
        return checkpoint(expert, x, use_reentrant=False)


class SharedAndStashed(Loop):
    """A shared expert, a residual, a router of two layers, and a loss that is kept aside."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, EXPERTS))
        self.shared, self.scale = MLP(), nn.Parameter(torch.rand(WIDTH))
        self.losses = []

    def forward(self, x):
        logits = self.gate(x.flatten(0, 1))
        self.losses.append(logits.softmax(-1).mean(0).square().sum())
        out = self.shared(x)
        out += self.mix(x.flatten(0, 1), logits).view_as(x) * self.scale
        return x + out


class NormedMembers(Loop):
    """Each expert's output is needed whole, so each takes an all-reduce."""

    def run(self, expert, x):
        return F.normalize(expert(x))


class Fused(nn.Module):
    """Takes the routing, and has biases and a width that its code reads."""

    def __init__(self, features=FEATURES):
        super().__init__()
        self.count, self.features = EXPERTS, features
        self.a, self.b = stacked(WIDTH, 2 * features), stacked(features, WIDTH)
        self.a_bias, self.b_bias = stacked(2 * features), stacked(WIDTH)

    def activate(self, h):
        return F.gelu(h[:, : self.features]) * h[:, self.features :]

    def finish(self, y):
        return y

    def forward(self, x, indices, weights):
        out = torch.zeros_like(x)
        for e in range(self.count):
            rows, places = torch.where(indices == e)
            y = self.activate(x[rows] @ self.a[e] + self.a_bias[e]) @ self.b[e] + self.b_bias[e]
            out[rows] += self.finish(y) * weights[rows, places, None]
        return out


class Square(Fused):
    """Shapes do not tell its features from its input's."""

    def __init__(self):
        super().__init__(WIDTH)


class Interleaved(Fused):
    def activate(self, h):
        return h[:, ::2].sigmoid() * h[:, 1::2]


class Clipped(Fused):
    """The clip is idle on small weights."""

    def activate(self, h):
        h = super().activate(h)
        return h * (1e3 / h.norm(dim=-1, keepdim=True)).clamp(max=1)


class Normed(Fused):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def finish(self, y):
        return self.norm(y)


class Routed(nn.Module):
    def __init__(self, experts=Fused):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), experts()

    def forward(self, x):
        logits = self.router(x.flatten(0, 1))
        return self.experts(x.flatten(0, 1), *route(logits)).view_as(x), logits


class Einsum(nn.Module):
    """The router and three stacked weights in one forward pass, which changes its input."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.router, self.dropout = nn.Parameter(torch.randn(WIDTH, EXPERTS)), nn.Dropout(dropout)
        self.w1, self.w3 = stacked(FEATURES, WIDTH), stacked(FEATURES, WIDTH)
        self.w2, self.shared = stacked(WIDTH, FEATURES), MLP()

    def activate(self, h):
        return self.dropout(h)

    def finish(self, y):
        return y

    def forward(self, x):
        x *= 0.9
        indices, weights = route(logits := x @ self.router)
        gate, up = (torch.einsum("bsh,bskih->bski", x, w[indices]) for w in (self.w1, self.w3))
        y = torch.einsum("bski,bskhi->bskh", self.activate(F.silu(gate) * up), self.w2[indices])
        return self.finish((y * weights[..., None]).sum(2)) + self.shared(x), logits


class Mixture(nn.Module):
    """A language model that returns its logits and its routers' loss."""

    def __init__(self, layer, depth=2):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(depth))
        self.layers = nn.ModuleList(layer() for _ in range(depth))

    def forward(self, ids):
        x, loss = self.embed(ids), 0
        for norm, layer in zip(self.norms, self.layers, strict=True):
            out = layer(norm(x))
            if isinstance(out, tuple):
                out, logits = out
                loss = loss + logits.logsumexp(-1).square().mean()
            x, loss = x + out, loss + (layer.losses.pop() if hasattr(layer, "losses") else 0)
        return self.head(x), loss


def mixture(layer, *args, depth=2):
    torch.manual_seed(0)
    return Mixture(lambda: layer(*args), depth).double().to(bm.device())


def mixture_loss(model, ids, replica=0):
    logits, loss = model(ids)
    return F.cross_entropy(logits.flatten(0, 1), ids.roll(1).flatten()) + loss


def example(length=4):
    return {"ids": torch.arange(length, device=bm.device())[None]}
