"""Blocks whose outputs match on the day of planning, and whose structure still forbids sharding."""

import copy
import gc
import operator
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap.model.module_state import is_tp_sharded
from backendmap.model.traversal import named_modules
from backendmap.parallel import infer_plan, parallelize
from tests.support.oracle import assert_same_gradients, assert_same_state
from tests.support.ranks import on_cpu_ranks

BY_HAND = {"up": "column", "down": "row"}
KEPT = []


def example():
    return {"x": torch.randn(2, 5, 6, generator=torch.Generator().manual_seed(0))}


class MLP(nn.Module):
    """``c`` is a coefficient that is 0 until a warm-up ends."""

    def __init__(self, step=lambda s, h: h):
        super().__init__()
        self.up, self.down, self.step = nn.Linear(6, 7), nn.Linear(7, 6), step
        self.register_buffer("c", torch.zeros(()))
        self.register_buffer("mask", torch.ones(7))
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.down(self.step(self, self.up(x).tanh()))


class Attention(nn.Module):
    """Has 6 heads and 3 KV heads. ``step`` gets q, k and v as (batch, heads, tokens, features)."""

    def __init__(self, step):
        super().__init__()
        self.heads, self.kv_heads, self.step = 6, 3, step
        self.up, self.down = nn.Linear(6, 48), nn.Linear(24, 6)
        self.register_buffer("c", torch.zeros(()))
        self.register_buffer("slots", torch.zeros(2, 3, 9, 4))

    def forward(self, x):
        fused = self.up(x).unflatten(-1, (-1, 4)).transpose(1, 2)
        q, k, v = fused.split([self.heads, self.kv_heads, self.kv_heads], 1)
        return self.down(self.step(self, q, k, v).transpose(1, 2).flatten(2))


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def idle(mix):
    return partial(MLP, lambda s, h: h + 0 * mix(h))


def idle_on_heads(mix):
    return partial(Attention, lambda s, *qkv: (y := attend(*qkv)) + 0 * mix(y))


def after(action):
    """An MLP that calls ``action`` on its features, and goes on with them."""
    return partial(MLP, lambda s, h: (action(s, h), h)[1])


def hooked(register):
    model = MLP()
    register(model)
    return model


def clipped(h):
    return h * (100 / h.norm(dim=-1, keepdim=True)).clamp(max=1)


def custom(forward=torch.clone, backward=lambda h, gradient: gradient):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(h)
            return forward(h)

        @staticmethod
        def backward(ctx, gradient):
            return backward(*ctx.saved_tensors, gradient)

    return Custom.apply


@torch.library.custom_op("soundness::unknown", mutates_args=())
def unknown(h: torch.Tensor) -> torch.Tensor:
    return h.clone()


def on_gradient(hook):
    return after(lambda s, h: h.requires_grad and h.register_hook(hook))


def keeping(name, pick):
    return partial(Attention, lambda s, *qkv: (setattr(s, name, pick(*qkv)), attend(*qkv))[1])


class Counting(MLP):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        h = self.up(x)
        return self.down(h.flip(-1) if int(self.steps) > 100 else h)


class Guarded(MLP):
    def forward(self, x):
        is_large = bool(x.abs().max() > 100)
        h = self.up(x)
        return self.down(clipped(h) if is_large else h)


class Penalized(MLP):
    def forward(self, x):
        output = self.down(h := self.up(x))
        return output + h.mean() if self.c > 0 else output


class Encoding(MLP):
    def encode(self, x):
        return self.up(x)


class Flagged(MLP):
    def forward(self, x, center=False):
        h = self.up(x)
        return self.down(h - h.mean(-1, keepdim=True) if center else h)


class Flagging(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mlp = nn.Linear(6, 6), Flagged()

    def forward(self, x):
        center = bool(self.mlp.c > 0)
        return self.mlp(x + self.first(x), center)


MIX, PYTHON, KEEP = "may mix features", "reach Python", "features are kept"
OTHER = "other values than the unsharded model"
UNSOUND = {
    "norm clip": (partial(MLP, lambda s, h: clipped(h)), "linalg_vector_norm() may mix"),
    "mean": (idle(lambda h: h.mean(-1, keepdim=True)), "mean() may mix"),
    "softmax": (idle(lambda h: h.softmax(-1)), MIX),
    "cumsum": (idle(lambda h: h.cumsum(-1)), MIX),
    "sort": (idle(lambda h: h.sort().values), MIX),
    "topk": (idle(lambda h: h.topk(1).values), MIX),
    "flip": (idle(lambda h: h.flip(-1)), MIX),
    "first feature": (idle(lambda h: h[..., :1]), MIX),
    "neighbour": (idle(lambda h: F.pad(h, (1, -1))), MIX),
    "matmul": (idle(lambda h: h @ h.mT @ h), MIX),
    "convolution": (
        idle(lambda h: F.conv1d(h.view(10, 1, -1), torch.ones(1, 1, 3), padding=1).view_as(h)),
        MIX,
    ),
    "layer norm": (idle(lambda h: F.layer_norm(h, h.shape[-1:])), MIX),
    "fft": (idle(lambda h: torch.fft.fft(h).real), MIX),
    "unknown": (idle(lambda h: unknown(h.detach())), "unknown() may mix"),
    "integers": (idle(lambda h: (h > 0).sum(-1, keepdim=True)), MIX),
    "no_grad": (idle(torch.no_grad()(lambda h: h.amax())), MIX),
    "inference mode": (idle(lambda h: torch.inference_mode()(h.var)(-1, keepdim=True) + 0), MIX),
    "empty selection": (idle(lambda h: h[h > 9].sum()), MIX),
    "roll by 0": (partial(MLP, lambda s, h: h.roll(0, -1)), MIX),
    "index by a buffer": (
        partial(MLP, lambda s, h: h[..., torch.ones(h.shape[-1]).nonzero()[:, 0] - s.c.long()]),
        MIX,
    ),
    "where": (partial(MLP, lambda s, h: torch.where(h > 9, h.mean(), h)), MIX),
    "in place": (after(lambda s, h: h.data[..., 1:].add_(h.data[..., :-1] * 0)), MIX),
    "training": (partial(MLP, lambda s, h: clipped(h) if s.training else h), MIX),
    "with autograd": (partial(MLP, lambda s, h: clipped(h) if h.requires_grad else h), MIX),
    "a sharded buffer": (partial(MLP, lambda s, h: h * s.mask + 0 * s.mask.mean()), MIX),
    "item": (after(lambda s, h: h[0, 0, 0].item()), "Python, through item()"),
    "bool": (partial(MLP, lambda s, h: h / 2 if h[0, 0, 0] > 9 else h), "Python, through item()"),
    "tolist": (after(lambda s, h: h.tolist()), PYTHON),
    "numpy": (after(lambda s, h: h.detach().numpy()), PYTHON),
    "branch on a buffer": (partial(MLP, lambda s, h: h.flip(-1) if s.c > 0 else h), "a branch"),
    "branch on a counter": (Counting, "a branch"),
    "branch on the input": (Guarded, "a branch"),
    "branch after the row": (Penalized, "a branch"),
    "local width": (idle(lambda h: h / h.shape[-1]), "how many features a rank holds"),
    "local positions": (
        idle(lambda h: torch.arange(h.shape[-1])),
        "how many features a rank holds",
    ),
    "width as a tensor": (partial(MLP, lambda s, h: h + s.c * torch.tensor(h.shape[-1])), OTHER),
    "scaled by position": (after(lambda s, h: h.data[..., :2].mul_(1 + s.c)), OTHER),
    "a node's hook": (
        after(lambda s, h: h.grad_fn and h.grad_fn.register_prehook(lambda g: (clipped(*g),))),
        "a hook on a grad_fn",
    ),
    "another method": (Encoding, "Encoding.encode() calls its columns"),
    "shared draw": (partial(MLP, lambda s, h: h + s.c * torch.rand(())), "all ranks share"),
    "Function.forward": (partial(MLP, lambda s, h: custom(clipped)(h)), MIX),
    "Function.backward": (
        partial(MLP, lambda s, h: custom(backward=lambda h, g: clipped(g))(h)),
        MIX,
    ),
    "saved for backward": (
        partial(MLP, lambda s, h: custom(backward=lambda h, g: g * (h.max() < 9))(h)),
        MIX,
    ),
    "a partial gradient": (
        partial(MLP, lambda s, h: h * custom(backward=lambda h, g: g.clamp(max=1e9))(s.gain)),
        "one rank's part of a gradient",
    ),
    "tensor hook": (on_gradient(clipped), MIX),
    "kept gradient": (on_gradient(lambda g: KEPT.append(g)), KEEP),
    "forward hook": (
        partial(hooked, lambda m: m.up.register_forward_hook(lambda _, x, h: clipped(h))),
        MIX,
    ),
    "pre-hook": (
        partial(hooked, lambda m: m.down.register_forward_pre_hook(lambda _, x: clipped(*x))),
        MIX,
    ),
    "observing hook": (
        partial(hooked, lambda m: m.up.register_forward_hook(lambda _, x, h: KEPT.append(h))),
        KEEP,
    ),
    "backward hook": (
        partial(hooked, lambda m: m.up.register_full_backward_pre_hook(lambda *_: None)),
        "a module's backward hook",
    ),
    "attribute": (after(lambda s, h: setattr(s, "cache", h)), "are kept in cache"),
    "dict": (after(lambda s, h: setattr(s, "seen", {"h": [h.detach().abs()]})), "kept in seen"),
    "buffer": (after(lambda s, h: s.mask.add_(s.c * h.detach().mean((0, 1)))), "kept in mask"),
    "closure": (after(lambda s, h: setattr(s, "loss", lambda: h.mean())), KEEP),
    "global": (after(lambda s, h: KEPT.append(h)), KEEP),
    "mean of heads": (idle_on_heads(lambda y: y.mean(1, keepdim=True)), MIX),
    "reversed heads": (idle_on_heads(lambda y: y.flip(1)), MIX),
    "attention over heads": (
        idle_on_heads(lambda y: attend(*[y.transpose(1, 2)] * 3).transpose(1, 2)),
        MIX,
    ),
    "queries": (keeping("cache", lambda q, k, v: q), KEEP),
    "a statistic of keys": (keeping("cache", lambda q, k, v: k.square().mean(-1)), KEEP),
    "attention's output": (keeping("cache", attend), KEEP),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_a_block_that_mixes_or_leaks_its_features_stays_replicated(name):
    make, reason = UNSOUND[name]
    plan = infer_plan(make(), example())
    assert not plan.tp_plan
    assert reason in plan.replicated["up"]
    assert not KEPT


def test_a_block_stays_replicated_if_a_buffer_may_set_its_flag():
    assert "a branch" in infer_plan(Flagging(), example()).replicated["mlp.up"]


def with_growing_cache(self, q, k, v):
    past = getattr(self, "past", None)
    self.past = (
        (k, v) if past is None else [torch.cat(p, 2) for p in zip(past, (k, v), strict=True)]
    )
    return attend(q, *self.past)


def with_static_cache(self, q, k, v):
    self.slots[:, :, torch.arange(5) + self.c.long()] = v.detach()
    return attend(q, k, v + self.slots[:, :, :5])


def with_eager_attention(self, q, k, v):
    self.keys = k.detach().to(torch.bfloat16)
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    return (q @ k.mT).softmax(-1) @ v


def rotated(x):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * 1j).flatten(-2)


def filled(self, h):
    h = h.clone()
    h[h < -0.5] = 0
    return h


ACTIVATIONS = "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish softplus"
SOUND = {
    "activations": partial(MLP, lambda s, h: sum(getattr(F, f)(h) for f in ACTIVATIONS.split())),
    "along tokens": partial(MLP, lambda s, h: h.softmax(1).cumsum(1).flip(1) + h.sort(0).values),
    "filled by a mask": partial(MLP, filled),
    "depthwise convolution": partial(
        MLP,
        lambda s, h: F.conv1d(h.mT, s.mask.expand(3, -1).T[:, None], None, 1, 1, 1, len(s.mask)).mT,
    ),
    "elementwise Function": partial(MLP, lambda s, h: custom(torch.sin, operator.mul)(h)),
    "checkpointed Function": partial(
        MLP, lambda s, h: checkpoint(custom(torch.sin, operator.mul), h, use_reentrant=False)
    ),
    "elementwise hooks": on_gradient(lambda g: g.clamp(-1, 1)),
    "a garbage cycle": after(lambda s, h: (cycle := [h]).append(cycle)),
    "within heads": idle_on_heads(lambda y: clipped(y).roll(1, -1)),
    "complex rotation": partial(Attention, lambda s, q, k, v: attend(rotated(q), rotated(k), v)),
    "growing cache": partial(Attention, with_growing_cache),
    "static cache": partial(Attention, with_static_cache),
    "cache of a copy": partial(Attention, with_eager_attention),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_block_whose_heads_stay_apart_is_sharded(name):
    assert infer_plan(SOUND[name](), example()).replicated == {}
    assert gc.isenabled()


def test_a_backward_pass_is_checked_in_a_run_that_saves_no_tensors(monkeypatch):
    monkeypatch.setattr("backendmap.parallel.infer.tracer._LARGE", 0)
    assert MIX in infer_plan(UNSOUND["saved for backward"][0](), example()).replicated["up"]
    assert infer_plan(SOUND["elementwise Function"](), example()).replicated == {}


class Stack(nn.Module):
    """Of three MLPs that look alike, the middle one takes a step. It may keep a loss."""

    def __init__(self, step):
        super().__init__()
        self.layers = nn.ModuleList([MLP(), MLP(step), MLP()])

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def keep_in_global(self, h):
    KEPT.append(h.abs().mean())
    return h


LATER = {
    "norm clip": lambda s, h: clipped(h * s.gain),
    "zero coefficient": lambda s, h: h + s.c * h.mean(-1, keepdim=True),
    "branch on a buffer": lambda s, h: h - h.mean(-1, keepdim=True) if s.c > 0 else h,
    "loss in an attribute": lambda s, h: (setattr(s, "kept", h.abs().mean()), h)[1],
    "features in an attribute": lambda s, h: (setattr(s, "kept", h), h)[1],
    "loss in a global": keep_in_global,
    "gradient clip": lambda s, h: custom(backward=lambda h, g: clipped(g))(h),
}


def assert_alike_once_it_is_active(name):
    torch.manual_seed(0)
    plain = Stack(LATER[name]).double()
    x = example()["x"].double()
    model = parallelize(copy.deepcopy(plain), tp=2, example_inputs={"x": x})
    sharded = [is_tp_sharded(layer, "weight") for n, layer in named_modules(model) if "up" in n]
    assert sharded == [True, False, True]
    losses = []
    for each in (model, plain):
        layer = each.layers[1]
        layer.c.fill_(0.5)
        bm.write(layer, "gain", torch.tensor(1e3))
        output = each(x)
        extra = sum(KEPT) + getattr(layer, "kept", x).square().mean()
        losses.append(1e3 * output.square().sum() + 1e3 * extra)
        losses[-1].backward()
        KEPT.clear()
    assert_close(*losses)
    bm.optimizer(model, torch.optim.SGD, lr=1.0).step()
    torch.optim.SGD(plain.parameters(), lr=1.0).step()
    assert_same_state(model, plain)


@on_cpu_ranks("hf", 2)
@pytest.mark.parametrize("name", LATER)
def test_what_was_idle_in_planning_gives_the_outputs_and_gradients_of_one_process(name):
    assert_alike_once_it_is_active(name)


@on_cpu_ranks("hf", 2)
def test_a_given_plan_warns_of_a_method_that_calls_its_columns():
    with warnings.catch_warnings(record=True, action="always") as said:
        parallelize(Encoding(), tp=2, plan=BY_HAND, example_inputs=example())
    assert ["Encoding.encode()" in str(each.message) for each in said] == [True] * (bm.rank() == 0)


@on_cpu_ranks("hf", 2)
@pytest.mark.parametrize("name", ["norm clip", "attribute", "Function.backward"])
def test_a_given_plan_is_refused_with_the_cause(name):
    make, reason = UNSOUND[name]
    for plan in (BY_HAND, infer_plan(MLP(), example())):
        with pytest.raises(ValueError, match=r"down: .*Leave its block out") as refused:
            parallelize(make(), tp=2, plan=plan, example_inputs=example())
        assert reason in str(refused.value)


@on_cpu_ranks("hf", 2)
def test_a_later_hook_is_warned_of_if_it_would_see_a_ranks_own_features():
    plain = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 6), nn.Tanh())
    model, x = parallelize(plain, tp=2), example()["x"]
    warned, widths = [], []
    for root in copy.deepcopy(model), model:
        for each in root:
            for register in (each.register_forward_pre_hook, each.register_forward_hook):
                with warnings.catch_warnings(record=True, action="always") as said:
                    register(lambda _, args, y=None: widths.append((y, *args)[y is None].shape[-1]))
                warned.append(any("before parallelize()" in str(w.message) for w in said))
        root(x)
    assert warned == [width == 4 - bm.rank() for width in widths]
    assert sum(warned) == 8
    assert "register_forward_hook" not in vars(bm.convert(model, to="hf")[0])


class Autoencoder(Encoding):
    def forward(self, x):
        return self.down(checkpoint(self.encode, x, use_reentrant=False).tanh())


@on_cpu_ranks("hf", 2)
def test_a_method_that_stops_before_the_row_runs_only_in_the_forward_pass():
    torch.manual_seed(0)
    plain, x = Autoencoder(), example()["x"]
    model = parallelize(copy.deepcopy(plain), tp=2)
    with pytest.raises(RuntimeError, match=r"encode\(\) runs the column layers"):
        model.encode(x)
    torch.compiler.reset()
    for run in (model, torch.compile(model, backend="eager")):
        for each in (run, plain):
            each(x).square().sum().backward()
        assert_same_gradients(model, plain)
    assert_close(bm.convert(model, to="hf").encode(x), plain.encode(x))


def test_planning_leaves_nothing_in_the_closures_of_the_models_code():
    total, history = 0.0, {"means": [torch.ones(())]}

    def record(module, args, output):
        nonlocal total
        total += output.sum()
        history["means"].append(output.mean())

    model = hooked(lambda m: m.down.register_forward_hook(record))
    assert infer_plan(model, example()).replicated == {}
    assert (total, history) == (0.0, {"means": [torch.ones(())]})


def with_fixed_dropout(h):
    return F.dropout(h, 0.5)


class Dropping(MLP):
    def forward(self, x):
        return self.down(with_fixed_dropout(self.up(x)))


@on_cpu_ranks("hf", 2)
def test_a_draw_in_a_free_function_is_the_same_when_compiled():
    torch.compiler.reset()
    model = parallelize(Dropping(), tp=2, example_inputs=example())
    outputs = []
    for each in (model, torch.compile(model, backend="eager")):
        torch.manual_seed(0)
        outputs.append(each(**example()))
    assert_close(*outputs)
