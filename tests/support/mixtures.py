"""Small mixtures of experts in each form, and the layouts that expert parallelism is tested in."""

from math import prod

import pytest
import torch
import transformers
from torch import nn

import backendmap as bm
from tests.support.ranks import Spec, marks_on

WIDTH, VOCABULARY = 6, 13


def on_ep(*default, thorough=(), devices=("cpu", "gpu")):
    """Run a test in each `layout`, which is given as in "hf dp=2 ep=2"."""
    cases = []
    for text in (*default, *thorough):
        backend, *words = text.split()
        layout = {axis: int(size) for axis, size in (word.split("=") for word in words)}
        ranks = prod(layout.get(axis, 1) for axis in ("pp", "dp", "cp", "tp"))
        options = (("tp_size", layout["tp"]),) if backend == "bmt" and "tp" in layout else ()
        for device in devices:
            marks = marks_on(backend, device) or [pytest.mark.thorough] * (text in thorough)
            name = "-".join([backend, *words, device]).replace("=", "")
            spec = Spec(backend, ranks, device, options)
            cases.append(pytest.param(spec, layout, id=name, marks=marks))
    parametrize = pytest.mark.parametrize(("ranks", "layout"), cases, indirect=["ranks"])
    return lambda test: pytest.mark.usefixtures("ranks")(parametrize(test))


def mixture(name="mixtral", dtype=torch.float64, **settings):
    """A model of transformers with 5 experts, and no parameter left at zero."""
    sizes = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    experts = {"num_local_experts": 5, "num_experts_per_tok": 2, "experts_implementation": "eager"}
    config = transformers.AutoConfig.for_model(name, **(sizes | heads | experts | settings))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model.to(bm.device(), dtype)


class Stacked(nn.Module):
    """Fused experts with biases, which take their arguments in an order of their own."""

    def __init__(self, count):
        super().__init__()
        self.up = nn.Parameter(torch.randn(count, WIDTH, 7) / 3)
        self.up_bias = nn.Parameter(torch.randn(count, 7) / 3)
        self.down = nn.Parameter(torch.randn(count, 7, WIDTH) / 3)

    def forward(self, gates, x, chosen):
        hidden = torch.einsum("th,tkhi->tki", x, self.up[chosen]) + self.up_bias[chosen]
        return torch.einsum("tki,tkih,tk->th", hidden.tanh(), self.down[chosen], gates)


def mlp(dropout=0.0):
    return nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Dropout(dropout), nn.Linear(7, WIDTH))


class Sparse(nn.Module):
    """A router, experts that are "stacked" or in a list, and a shared expert that runs last."""

    def __init__(self, form, count, top_k, dropout):
        super().__init__()
        self.form, self.top_k = form, top_k
        self.router = nn.Linear(WIDTH, count)
        is_stacked = form == "stacked"
        self.experts = (
            Stacked(count) if is_stacked else nn.ModuleList(mlp(dropout) for _ in range(count))
        )
        self.shared = mlp()

    def forward(self, hidden):
        x = hidden.flatten(0, 1)
        gates, chosen = self.router(x).softmax(-1).topk(self.top_k)
        if self.form == "stacked":
            total = self.experts(gates, x, chosen=chosen)
        else:
            total = torch.zeros_like(x)
            for expert, rows, slots in self._calls(chosen):
                output = self.experts[expert](x[rows]) * gates[rows, slots, None]
                total.index_add_(0, rows, output.to(total))
        return (total + self.shared(x)).view_as(hidden)

    def _calls(self, chosen):
        """Each expert that has tokens: once, or "by slot" again for each of a token's choices."""
        if self.form == "list":
            return [(e, *torch.where(chosen == e)) for e in chosen.unique().tolist()]
        return [
            (e, torch.where(chosen[:, slot] == e)[0], slot)
            for slot in range(self.top_k)
            for e in reversed(chosen[:, slot].unique().tolist())
        ]


class Toy(nn.Module):
    """Has one layer of experts among its repeated layers, and one outside them."""

    def __init__(self, form, count, top_k, dropout):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList([Sparse(form, count, top_k, dropout)])
        self.last = Sparse(form, count, top_k, dropout)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, run=lambda layer, x: layer(x)):
        x = self.embed(ids)
        for layer in (*self.layers, self.last):
            x = x + run(layer, x)
        return self.head(x)


def toy(form, count=5, top_k=2, dropout=0.0):
    torch.manual_seed(0)
    return Toy(form, count, top_k, dropout).to(bm.device(), torch.float64)


def toy_inputs():
    return {"ids": torch.arange(24, device=bm.device()).view(3, 8) % VOCABULARY}


def toy_loss(model, ids, replica=0, **options):
    """Each replica has another length."""
    ids = ids[:, : 5 - replica % 4]
    logits = model(ids, **options)
    return nn.functional.cross_entropy(logits.flatten(0, 1), ids.roll(1, 1).flatten())


def prefer_first_expert(model):
    """Make every token choose expert 0."""
    with torch.no_grad():
        for layer in (*model.layers, model.last):
            layer.router.weight /= 100
            layer.router.bias[0] += 3
    return model
