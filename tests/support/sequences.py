"""Models that are sharded along the sequence, beside the unsharded ones."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel import CPInput, ParamId, TransformerMetadata
from tests.support import models
from tests.support.oracle import assert_descends_alike, assert_same_gradients, replica_share
from tests.support.planning import parallelize


class Call(nn.Module):
    """Runs ``function(x, ...)``; with a weight, on ``x`` times that."""

    def __init__(self, function, width=None):
        super().__init__()
        self.function = function
        self.weight = width and nn.Parameter(torch.linspace(0.5, 1.5, width, dtype=torch.float64))

    def forward(self, x, y=None, z=None, mask=None):
        given = [value for value in (y, z) if value is not None]
        named = {} if mask is None else {"mask": mask}
        return self.function(x if self.weight is None else x * self.weight, *given, **named)


def sdpa(x, **options):
    """Self-attention with three heads of two features."""
    heads = x.unflatten(-1, (3, 2)).transpose(1, 2)
    out = functional.scaled_dot_product_attention(heads, heads, heads, **options)
    return out.transpose(1, 2).flatten(2)


def splitting(**dims):
    """A plan that splits the model's own arguments."""
    return TransformerMetadata({"": {ParamId(name): CPInput(dim) for name, dim in dims.items()}})


def split(plain, plan=None, tp=1, dp=1, **options):
    cp = bm.world_size() // (tp * dp)
    return parallelize(copy.deepcopy(plain), tp=tp, cp=cp, dp=dp, plan=plan, **options)


def values(*shape, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=dtype).to(bm.device())


def assert_computes_alike(model, plain, *inputs, tolerance=None, **named):
    """The output, and the gradients of the weights and of each input that is positional."""
    found = []
    for each in (model, plain):
        leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        out = each(*leaves, **named)
        out = out if isinstance(out, torch.Tensor) else out[0]
        (out * values(*out.shape, seed=9).to(out.dtype)).sum().backward()
        found.append([out, *(leaf.grad for leaf in leaves)])
    assert_close(*found, **tolerance or {})
    assert_same_gradients(model, plain, **tolerance or {})


def ids_of(rows, length=17):
    generator = torch.Generator().manual_seed(rows)
    return torch.randint(3, 53, (rows, length), generator=generator).to(bm.device())


def long_loss(model, rows, padded):
    ids = torch.cat([rows, rows + 13, rows.flip(1), rows[:, :2]], 1)
    return model(input_ids=ids, attention_mask=ids > 2 if padded else None, labels=ids).loss


def assert_llama_trains_alike(tp=1, dp=1):
    """Losses, the norm of the gradients and the weights, over three steps on 17 tokens.

    Then the same with a padding mask and activation checkpointing.
    """
    plain = models.transformer("llama")
    share = replica_share(bm.world_size() // dp)
    model = split(plain, tp=tp, dp=dp)
    for padded in (False, True):
        loss = partial(long_loss, padded=padded)
        assert_descends_alike(model, plain, loss, share=share, clip=(0.1, 2))
        for each in (model, plain):
            each.train().gradient_checkpointing_enable()


def hooked(x, change):
    if x.requires_grad:
        x.register_hook(change)
    return x


def assert_clamped_llama_trains_alike(tp=1, dp=1):
    plain = models.transformer("llama")
    model = split(plain, tp=tp, dp=dp)
    # Each replica's loss is the mean over its own rows.
    for each, bound in ((model, 1e-4 * dp), (plain, 1e-4)):
        clamp = partial(torch.clamp, min=-bound, max=bound)
        for name in ("embed_tokens", "layers.0.mlp", "layers.1", "norm"):
            module = each.model.get_submodule(name)
            module.register_forward_hook(lambda *call, clamp=clamp: hooked(call[2], clamp))
    share = replica_share(bm.world_size() // dp)
    assert_descends_alike(model, plain, partial(long_loss, padded=False), share=share)


def assert_llama_recovers(when, error=torch.OutOfMemoryError, dp=1):
    """A step raises in the "forward" pass, its "recomputation" or the "backward" pass."""
    plain = models.transformer("llama").train()
    model, calls = split(plain, dp=dp), []
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def fail(now, *_):
        if now == when:
            raise error

    def hook(module, args, output):
        calls.append(module)
        fail("recomputation" if len(calls) > 1 else "forward")
        hooked(output, partial(fail, "backward"))

    loss = partial(long_loss, padded=True)
    with model.model.layers[0].mlp.up_proj.register_forward_hook(hook), pytest.raises(error):
        loss(model, models.batch(0)).backward()
    model.zero_grad()
    assert_descends_alike(model, plain, loss, share=replica_share(bm.world_size() // dp))
