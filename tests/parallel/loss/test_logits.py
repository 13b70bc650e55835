"""Whatever is done with lazy logits gives what the plain model's logits give, or an error."""

import copy
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap import adapters
from backendmap.parallel import CPInput, ParallelPlan, ParamId, parallelize
from tests.support import models
from tests.support.habits import assert_steps_alike, on_layouts
from tests.support.logits import never_gathered
from tests.support.ranks import on_cpu_ranks

V = 101


class Model(nn.Module):
    def __init__(self, vocabulary=V, is_tied=True, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix = nn.Embedding(vocabulary, 6), nn.Linear(6, 6)
        self.head = nn.Linear(6, vocabulary)
        if is_tied:
            self.head.weight = self.embed.weight
        self.gain, self.shift = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(1, V))
        self.to(bm.device(), dtype)

    def forward(self, ids, use=None):
        logits = self.head(self.mix(self.embed(ids)))
        return logits if use is None else use(self, logits, labels_of(ids))


def sharded(plain, **layout):
    plan = ParallelPlan(
        tp_plan={"embed": "embedding", "head": "head"},
        cp_plan={"mix": {ParamId(index=0): CPInput(1)}},
    )
    example = {"ids": models.batch(0, V)}
    return parallelize(
        copy.deepcopy(plain), plan=plan, example_inputs=example, loss_parallel=True, **layout
    )


def labels_of(ids):
    """The first row has none."""
    labels = (ids.roll(1, 1) * 7 % V).masked_fill(ids % 4 == 0, -100)
    labels[0] = -100
    return labels


def entropy(logits, labels, **options):
    return functional.cross_entropy(logits.reshape(-1, V), labels.flatten(), **options)


def picked(log_probs, labels):
    return log_probs.gather(-1, labels.clamp(min=0)[..., None]).sin().mean()


def in_place(model, logits, labels):
    view = logits.view(-1, V)
    logits += model.shift
    logits /= 3
    return functional.cross_entropy(view, labels.flatten())


def ruled_out(logits):
    return logits.new_zeros(V).masked_fill(torch.arange(V, device=logits.device) > 40, -torch.inf)


LAZY = {
    "mean": lambda _, z, y: entropy(z, y),
    "smoothed sum": lambda _, z, y: entropy(z, y, label_smoothing=0.2, reduction="sum") / 50,
    "in one shard": lambda _, z, y: entropy(z, y.clamp(max=9), reduction="none").sin().mean(),
    "another ignored": lambda _, z, y: entropy(z, y.clamp(min=3), ignore_index=3),
    "weighted": lambda m, z, y: entropy(z, y, weight=m.shift.detach()[0].abs()),
    "shifted": lambda _, z, y: entropy(z[..., :-1, :].contiguous(), y[:, 1:]),
    "classes second": lambda _, z, y: functional.cross_entropy(z.permute(0, 2, 1), y),
    "masked": lambda _, z, y: functional.cross_entropy(z[y > 60], y[y > 60]),
    "rows": lambda _, z, y: (
        sum(entropy(a, b, reduction="sum") for a, b in zip(z, y, strict=True)) / 50
    ),
    "chunks": lambda _, z, y: entropy(z.chunk(2, 1)[1], y.chunk(2, 1)[1]),
    "capped": lambda _, z, y: entropy(2 * torch.tanh(z * 1.5 / 2) / 0.6, y, label_smoothing=0.1),
    "learned": lambda m, z, y: entropy(m.gain * (z / 2 + m.shift), y),
    "in place": in_place,
    "a shard ruled out": lambda _, z, y: entropy(z + ruled_out(z), y.clamp(max=40)),
    "log-probabilities": lambda _, z, y: picked(-z.log_softmax(-1), y) + z.mean(-1).square().mean(),
    "likelihood": lambda _, z, y: functional.nll_loss(
        functional.log_softmax(z.flatten(0, 1), 1), y.flatten()
    ),
    "z-loss": lambda _, z, y: (z.logsumexp(-1).square() * z.detach().argmax(-1)).mean() / 1000,
}


def written_through_a_view(_, logits, labels):
    before, view = logits[:, :-1].contiguous(), logits.view(-1, V)
    logits[1][..., :7] = 0
    return functional.cross_entropy(view, labels.flatten()) + entropy(before, labels[:, 1:])


def metric_first(_, logits, labels):
    with torch.no_grad():
        largest = logits.max()
    return entropy(logits, labels) / largest


GATHERED = {
    "softmax": lambda _, z, y: picked(z.softmax(-1), y),
    "part of the vocabulary": lambda _, z, y: z[..., :60].logsumexp(-1).mean(),
    "a token twice": lambda _, z, y: entropy(z[:, [1, 1]], y[:, :2]),
    "soft targets": lambda _, z, y: functional.cross_entropy(z[0], z[1].detach().softmax(-1)),
    "bias after the cap": lambda m, z, y: entropy(z.tanh() + m.shift, y),
    "over the tokens": lambda _, z, y: z.log_softmax(1).mean(),
    "written": written_through_a_view,
    "metric first": metric_first,
}


def inside(use):
    return lambda model, ids, _: model(ids, use)


def outside(use):
    def loss(model, ids, _):
        constants = Model(dtype=torch.float64).requires_grad_(False)
        return use(constants, model(ids), labels_of(ids))

    return loss


@on_layouts("tp", {"tp": 2, "cp": 2}, {"tp": 2, "dp": 2})
def test_losses_train_as_in_one_process_without_the_full_logits(layout):
    plain = Model()
    model = sharded(plain, **layout)
    for name, use in LAZY.items():
        for place in (inside, outside):
            with never_gathered(), named(name):
                assert_steps_alike(model, plain, place(use), steps=1)


@contextmanager
def named(name):
    try:
        yield
    except Exception as error:
        raise AssertionError(name) from error


@pytest.mark.thorough
@on_layouts({"tp": 3}, "cp", "dp")
def test_each_axis_works_alone(layout):
    plain = Model(is_tied=False)
    model = sharded(plain, **layout)
    for name in ("shifted", "learned", "log-probabilities"):
        for place in (inside, outside):
            with never_gathered():
                assert_steps_alike(model, plain, place(LAZY[name]), steps=1)


@on_layouts("tp", {"tp": 2, "cp": 2}, {"tp": 2, "dp": 2})
def test_any_other_use_gathers_the_logits(layout):
    plain = Model()
    model = sharded(plain, **layout)
    for name, use in GATHERED.items():
        with named(name):
            assert_steps_alike(model, plain, outside(use), steps=1)
    with pytest.warns(UserWarning, match=r"calls softmax\(\) on its logits"):
        assert_steps_alike(model, plain, inside(GATHERED["softmax"]), steps=1)


@on_layouts("tp", {"tp": 2, "dp": 2})
def test_logits_keep_their_values_after_later_steps(layout):
    plain, ids = Model(), models.batch(0, V)
    model = sharded(plain, **layout)
    kept = [model(ids), torch.no_grad()(model)(ids), torch.inference_mode()(model)(ids)]
    expected = plain(ids)
    assert_steps_alike(model, plain, outside(LAZY["mean"]))
    for logits in kept:
        assert logits.argmax(-1).equal(expected.argmax(-1))
        assert_close(torch.tensor(logits.tolist(), dtype=torch.float64), expected.cpu())


@pytest.mark.thorough
@on_layouts({"tp": 2, "dp": 2})
def test_two_forward_passes_may_come_before_their_backward_passes(layout):
    def loss(model, ids):
        first, second = (entropy(model(each), labels_of(each)) for each in (ids, ids.flip(1)))
        first.backward()
        return second

    plain = Model()
    model = sharded(plain, **layout)
    ids, optimizers = models.batch(0), [bm.optimizer(model, torch.optim.SGD, lr=0.1)]
    optimizers.append(torch.optim.SGD(plain.parameters(), lr=0.1))
    for each, optimizer in zip((model, plain), optimizers, strict=True):
        loss(each, ids).backward()
        optimizer.step()
    assert_close(model(ids), plain(ids))


@on_layouts("tp", {"tp": 2, "cp": 2})
def test_an_adapter_on_the_head_needs_no_full_logits(layout):
    plain = adapters.add_lora(Model(is_tied=False), "head", r=3)
    nn.init.normal_(plain.head.lora_B)
    with never_gathered():
        assert_steps_alike(sharded(plain, **layout), plain, inside(LAZY["capped"]))


@on_layouts("tp", backends=["hf"])
def test_an_activation_checkpoint_may_hold_the_head_and_the_loss(layout):
    plain = Model()
    model = sharded(plain, **layout)
    for is_reentrant in (False, True):

        def loss(model, ids, _, is_reentrant=is_reentrant):
            def run(hidden):
                return entropy(model.head(hidden), labels_of(ids))

            return checkpoint(run, model.embed(ids), use_reentrant=is_reentrant)

        with nullcontext() if is_reentrant else never_gathered():
            assert_steps_alike(model, plain, loss, steps=1)


@on_layouts("tp", {"tp": 2, "dp": 2})
def test_mixed_precision_is_as_near_to_float32_as_without_the_option(layout):
    plain, ids = Model(dtype=torch.float32), models.batch(0)

    def step(model, place):
        # So small that float16 needs its loss scale.
        (place(lambda _, z, y: entropy(z, y))(model, ids, 0) * 1e-6).backward()
        before = copy.deepcopy(bm.full_state_dict(model))
        bm.optimizer(model, torch.optim.SGD, lr=1e6).step()
        return torch.cat([(t - before[n]).flatten() for n, t in bm.full_state_dict(model).items()])

    exact = step(sharded(plain, **layout), inside)
    for precision, bound in (("bf16-mixed", 2**-7), ("fp16-mixed", 2**-9)):
        for place in (inside, outside):
            with never_gathered():
                found = step(sharded(plain, precision=precision, **layout), place)
            assert 0 < (found - exact).norm() < bound * exact.norm(), (precision, place)


@on_cpu_ranks("hf", 2)
def test_no_tensor_is_larger_than_a_chunk_of_one_shard():
    model, ids = sharded(Model(4000, dtype=torch.float32), tp=2), models.batch(0)

    def step():
        functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()

    step()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        step()
    # Of 60 tokens and 4000 ids.
    assert max(event.self_cpu_memory_usage for event in recorded.events()) == 16 * 2000 * 4


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: x * 2)


@on_cpu_ranks("hf", 2)
def test_what_would_hang_or_lose_a_gradient_is_refused():
    model, ids = sharded(Model(), tp=2), models.batch(0)
    for label in (V, -1):
        with pytest.raises(RuntimeError, match="out of bounds"):
            entropy(model(ids), torch.full_like(ids, label))
    with pytest.raises(NotImplementedError, match=r"autograd\.Function hides"):
        Doubled.apply(model(ids)).sum().backward()
    Doubled.apply(model(ids).as_subclass(torch.Tensor)).sum().backward()
    logits = model(ids)
    assert f"size=(12, 5, {V})" in (f"{logits}" if bm.rank() else repr(logits))
    with pytest.raises(ValueError, match=r"max\(\) on the logits.*on every rank|Rank 0 called max"):
        model(ids) if bm.rank() else logits.max()
    loss = entropy(logits := model(ids), ids)
    with pytest.raises(NotImplementedError, match=r"retain_grad\(\) would miss"):
        logits.retain_grad()
    with pytest.raises(ValueError, match="Use them on every rank"):
        loss.backward() if bm.rank() else logits.argmax(-1)
    with pytest.warns(UserWarning, match="no effect on Sequential"):
        parallelize(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)), tp=2, loss_parallel=True)
