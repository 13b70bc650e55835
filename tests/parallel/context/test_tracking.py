"""What a model may do to a sharded sequence, and what is refused."""

import copy
import gc
import math
import weakref
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap.parallel import CPInput, CPOutput, ParamId, TransformerMetadata, verify
from backendmap.parallel.context import tensor
from tests.support.pairs import assert_parallel_alike
from tests.support.ranks import on_cpu_ranks
from tests.support.sequences import Call, sdpa, split, splitting, values

X = values(2, 13, 6)
TABLE, SQUARE = values(13, 6, seed=1), values(6, 6, seed=2)
KERNEL = SQUARE.view(6, 2, 3)
IDS = torch.arange(26).view(2, 13) % 6
IDS[0, :9] = -100


def filled(x):
    out = torch.empty(x.shape, dtype=x.dtype)
    out[..., 0::2], out[..., 1::2] = x[..., 1::2], x[..., 0::2].sin()
    return sdpa(out)


def added_up(x):
    total = torch.zeros(x.shape, dtype=x.dtype)
    total += x
    return sdpa(total)


def with_a_class_token(x):
    out = sdpa(torch.cat([TABLE[:1].expand(2, 1, 6), x], 1))
    return out[:, 0], out[:, 1:], out.mean(1)


def offloaded(function, *args, **kwargs):
    with torch.autograd.graph.save_on_cpu(pin_memory=False):
        return function(*args, **kwargs)


def under_a_default_device(x):
    with torch.device("cpu"):
        return x / x.shape[1] + x.size(1) + x.numel()


def centred(x):
    with torch.no_grad():
        mean = x.mean(1, True)
    return (x - mean).sin()


class Scaled(torch.autograd.Function):
    """Its backward pass reduces over the tokens by hand."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).mean((0, 1)) * x[..., 0].numel()


EXACT = {
    "a length under a default device": under_a_default_device,
    "products": lambda x: F.linear(x, SQUARE, SQUARE[0]) + x @ SQUARE + x.flip(-1),
    "pointwise": lambda x: [
        F.silu(2 - x.mT).pow(2) / (3 + F.gelu(x[0].mT)) * SQUARE[0, :, None],
        F.relu(x.to(torch.complex128).real.contiguous() + 1, inplace=True) * x[:, None],
        F.linear(x.transpose(0, 1), SQUARE * x.mean()) * F.linear(x, SQUARE[0]).T[..., None],
    ],
    "indices that copy": lambda x: x[..., range(6)] * x[True] * x.transpose(0, 1).flatten(2)[:, 0],
    "einsum": lambda x: torch.einsum("bsd,de->ebs", x, SQUARE),
    "each token with itself": lambda x: torch.einsum("bsd,bse->bsde", x, x),
    "norms": lambda x: F.layer_norm(x, [6]) + F.rms_norm(x, [6]) + F.normalize(x, dim=-1),
    "merged with the batch": lambda x: x.transpose(0, 1).reshape(-1, 3).softmax(-1).cumsum(1),
    "reductions": lambda x: x.sum(0) + x.amax(-1).mean(0)[:, None] + x.var(-1, keepdim=True),
    "sorted features": lambda x: x.gather(-1, x.topk(2).indices) + x.sort().values[..., :2],
    "embeddings": lambda x: F.embedding(x.argmax(-1), SQUARE) * SQUARE[x.argmin(-1)] * x,
    "chosen features": lambda x: x[..., [0, 2]] + x.index_select(2, torch.tensor([1, 1])),
    "stacked": lambda x: torch.stack([x, -x], 1).repeat(1, 2, 1, 2).relu_(),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (3, 2))) * 1j),
    "a convolution of one": lambda x: F.conv1d(x.mT, SQUARE[..., None]),
    "causal convolutions": lambda x: [
        F.conv1d(x.mT, KERNEL * x.mean(), SQUARE[0], padding=2, groups=3)[..., :13].mT + x,
        F.conv1d(F.pad(x.mT, (10, 0)), KERNEL, dilation=5, groups=3).mT * x,
    ],
    "other convolutions": lambda x: [
        F.conv1d(x.mT, KERNEL[..., :2], padding="same", dilation=2, groups=3).mT + x,
        F.conv1d(x[0].mT, KERNEL, padding=9, groups=3),
        F.conv1d(torch.cat([x, 2 * X[:, :3] * x.mean()], 1).mT, KERNEL, groups=3),
    ],
    "each token with all": lambda x: [
        (x @ x.sin().mT).tanh() @ x,
        torch.einsum("bqk,bkd->qbd", torch.einsum("...qd,...kd->...qk", x, x.sin()).softmax(-1), x),
        x.mT @ torch.baddbmm(TABLE @ TABLE.T, x, x.mT, beta=0.5, alpha=2).mT,
        (x.flatten(0, 1) @ x.flatten(0, 1).T).topk(2).values,
    ],
    "tokens that move": lambda x: torch.zeros_like(x).scatter_add_(
        1, IDS.clamp(0)[..., None].expand_as(x), x.sin()
    ),
    "sorted bounds": lambda x: (
        x * torch.searchsorted(SQUARE.sort().values[:2], x.flatten(1)).view_as(x)
    ),
    "a full table": lambda x: (x + TABLE) * (TABLE - x).where(TABLE > 0, TABLE),
    "filled": filled,
    "added up": added_up,
    "a class token": with_a_class_token,
    "means": lambda x: (x.mean(), torch.mean(x, (1, 2), True), x - x.mean(1, keepdim=True)),
    "squared error": lambda x: F.mse_loss(x, TABLE.expand(2, 13, 6)),
    "cross entropy": lambda x: [
        F.cross_entropy(x.flatten(0, 1), IDS.flatten(), label_smoothing=0.1),
        F.cross_entropy(x.mT, IDS, SQUARE[0].abs()),
        F.cross_entropy(x.mT, IDS, reduction="sum"),
        F.cross_entropy(x.mT, IDS, reduction="none"),
        F.cross_entropy(x.mT, X.mT.softmax(1)),
    ],
    "a mean without autograd": lambda x: checkpoint(centred, x, use_reentrant=False),
    "counts": lambda x: x[0] * (x > 0).count_nonzero(dim=0) * F.one_hot(x.argmax(-1), 6),
    "full indices": lambda x: x.gather(-1, IDS.clamp(0)[..., None]) - x.mean(axis=1)[:, None],
    "a copy": lambda x: x * copy.deepcopy(x.detach()).mean(1, True) + x.new_ones(x.shape),
    "a bound past the end": lambda x: x[:, :13].view(-1, 13, 6)[..., :7],
    "a view of the full length": lambda x: x.view(2, 13, -1, 1),
    "numbers from the length": lambda x: [
        x / x.shape[1] + 0.5 * x.size(1) + math.log(len(x[0])) * x * x.size()[1] ** -0.5,
        x.mean() * x.numel() / torch.tensor(x.shape).prod() + SQUARE / x.flatten(0, 1).shape[0],
        x * (x.shape[1] > 10) + sum(range(x.shape[1])),
    ],
    "positions": lambda x: x + TABLE[: x.shape[1]] * torch.arange(x.shape[1])[:, None],
    "a buffer of the length": lambda x: sdpa(x.new_zeros(2, x.shape[1], 6).add_(x)),
    "a mask by length": lambda x: sdpa(x, attn_mask=torch.arange(x.shape[1])[None] < 10),
    "a window by length": lambda x: sdpa(
        joined := torch.cat([X[:, :1], x], 1),
        attn_mask=torch.ones(*[joined.shape[1]] * 2).triu(-2) > 0,
    ),
    "a namespace": lambda x: SimpleNamespace(y=x),
    "a checkpoint": lambda x: checkpoint(lambda y: sdpa(y) * y.mean(), x, use_reentrant=False),
    "reentrant checkpoints": lambda x: checkpoint(
        lambda y: sdpa(checkpoint(sdpa, y, use_reentrant=True)), x, use_reentrant=True
    ),
}
REFUSED = {
    "a softmax over the queries": (lambda x: (x @ x.mT).softmax(-2) @ x, "mixes"),
    "linear attention": (lambda x: x @ (x.mT @ x), "mixes"),
    "a strided convolution": (lambda x: F.conv1d(x.mT, KERNEL, None, 2, 1, 1, 3), "mixes"),
    "a linear over the tokens": (lambda x: F.linear(x.mT, TABLE.T), "mixes"),
    "tokens as a weight": (lambda x: F.linear(x, x[0]), "mixes"),
    "all pairs of tokens": (lambda x: x[:, None] * x[:, :, None], "mixes"),
    "a scan": (lambda x: x.cumsum(1), "mixes"),
    "a sum": (lambda x: x.sum(1) / x.shape[1], "mixes"),
    "a maximum": (lambda x: x / x.max(), "mixes"),
    "a softmax": (lambda x: x.softmax(1), "mixes"),
    "a roll": (lambda x: x.roll(1, 1), "mixes"),
    "a norm": (lambda x: F.group_norm(x.mT, 2), "mixes"),
    "a batch norm": (lambda x: F.batch_norm(x.mT, None, None, training=True), "not known"),
    "pooling": (lambda x: F.avg_pool1d(x.mT, 2), "not known"),
    "a transform": (lambda x: torch.fft.fft(x, dim=1).real, "not known"),
    "a shift": (lambda x: x[:, 1:] - x[:, :-1], "picks or shifts"),
    "the first tokens": (lambda x: x[:, :10].mean(1), "by number"),
    "the last tokens": (lambda x: x[None, ..., -10:, :].mean(2), "by number"),
    "no tokens here": (lambda x: x.clone().__setitem__((0, slice(10, None)), 0) or x, "by number"),
    "chunks": (lambda x: x.split(10, dim=1)[0], "by number"),
    "groups of tokens": (lambda x: x.view(2, 6, 13), "regroups"),
    "a gradient": (lambda x: torch.autograd.grad(x.sin().mean(), x)[0], "this rank's alone"),
    "the last token": (lambda x: x[:, -1], "picks or shifts"),
    "every other token": (lambda x: x[:, ::2], "regroups"),
    "windows": (lambda x: x.unfold(1, 2, 1), "regroups"),
    "a recurrence": (lambda x: torch.stack(x.unbind(1), 1), "picks"),
    "chosen tokens": (lambda x: x[x[..., 0] > 0], "not known"),
    "half of the tokens": (lambda x: x[:, : x.shape[1] // 2], "by number"),
    "an offloaded reentrant checkpoint": (
        lambda x: offloaded(checkpoint, sdpa, x, use_reentrant=True),
        "use_reentrant=False",
    ),
    "numpy": (lambda x: x * torch.tensor(x.detach().numpy()), "out of torch"),
    "a mean out of sight": (lambda x: checkpoint(torch.mean, x, use_reentrant=True), "autograd"),
}


@on_cpu_ranks("hf", 2, 3)
@pytest.mark.parametrize("name", EXACT)
def test_what_treats_tokens_alone_is_exact(name):
    assert_parallel_alike(Call(EXACT[name], 6), {"x": X}, splitting(x=1), cp=bm.world_size())


@pytest.mark.parametrize("name", REFUSED)
def test_what_mixes_tokens_is_refused(name):
    function, message = REFUSED[name]
    report = verify(Call(function, 6), {"x": X}, plan=splitting(x=1))
    assert not report.ok
    assert "Context parallelism cannot run" in report.cause
    assert message in report.cause


@pytest.mark.parametrize(
    "escape", [torch.vmap(torch.sin), partial(torch.as_tensor, dtype=torch.half)]
)
def test_a_sequence_that_escapes_tracking_is_reported(escape):
    report = verify(Call(lambda x: escape(x).mean(1), 6), {"x": X}, plan=splitting(x=1))
    assert "no output comes from it" in report.cause


@pytest.mark.parametrize(
    "escape",
    [
        torch.vmap(torch.sin),
        lambda x: torch.vmap(torch.sin)(x.detach()),
        partial(torch.as_tensor, dtype=torch.half),
    ],
)
def test_a_statistic_of_a_sequence_that_escaped_is_not_taken_for_replicated(escape):
    report = verify(Call(lambda x: x * escape(x).mean(), 6), {"x": X}, plan=splitting(x=1))
    assert "comes from this rank's tokens alone" in report.cause


@on_cpu_ranks("hf", 2)
def test_a_model_counts_all_tokens_and_a_hook_those_of_its_rank():
    counts, shapes = [], []
    inner = Call(lambda x: counts.extend([x.shape[1], x[..., 0].numel()]) or x)
    model = split(nn.Sequential(inner), splitting(input=1))
    model[0].register_forward_hook(lambda *call: shapes.append(call[2].shape))
    model[0].register_forward_hook(lambda *call: call[2] / call[2].shape[1])
    assert_close(model(X), X / 13)
    assert (counts, shapes) == ([13, 26], [(2, 7 - bm.rank(), 6)])


@on_cpu_ranks("hf", 2)
def test_a_table_that_happens_to_have_the_local_length_is_refused():
    model = split(nn.Sequential(Call(lambda x: x + TABLE[:6])), splitting(input=1))
    with pytest.raises(NotImplementedError, match="6 of 12 tokens with a tensor"):
        model(X[:, :12])


@on_cpu_ranks("hf", 2)
def test_common_operations_enter_no_dispatch_mode():
    def function(x):
        y = F.silu(F.linear(x, SQUARE)).view(2, 13, 2, 3).transpose(1, 2)
        return (y * 2 + y[..., :1]).cumsum(-1)

    model = split(nn.Sequential(Call(function)), splitting(input=1))
    with patch.object(tensor, "SeqPropagationMode", wraps=tensor.SeqPropagationMode) as mode:
        assert_close(model(X), function(X))
    assert mode.call_count == 1  # For the scan.


@on_cpu_ranks("hf", 2)
def test_a_dropped_model_frees_its_weights_though_a_shard_is_kept():
    model = split(nn.Sequential(nn.Linear(6, 6).double(), Call(sdpa)), splitting(input=1))
    kept, weight = [], weakref.ref(model[0].weight.untyped_storage())
    model[1].register_forward_hook(lambda *call: kept.append(call[2].detach()))
    model(X).sum().backward()
    del model
    gc.collect()
    assert (len(kept), weight()) == (1, None)


@on_cpu_ranks("hf", 2)
def test_a_model_that_is_dropped_before_its_backward_pass_still_averages_its_gradients():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(6, 6).double(), Call(sdpa))
    model = split(copy.deepcopy(plain), splitting(input=1))
    weight, loss = model[0].weight, model(X).square().sum()
    del model
    gc.collect()
    loss.backward()
    plain(X).square().sum().backward()
    assert_close(weight.grad, plain[0].weight.grad)


@on_cpu_ranks("hf", 2)
def test_a_hand_written_backward_pass_reduces_over_its_own_tokens():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(SQUARE[0].clone())

        def forward(self, x):
            return sdpa(Scaled.apply(x, self.gain))

    assert_parallel_alike(Model(), {"x": X}, splitting(x=1), cp=2)


@on_cpu_ranks("hf", 2)
def test_an_offloaded_checkpoint_repeats_the_attention():
    class Model(nn.Sequential):
        def forward(self, x):
            return offloaded(checkpoint, self[1], self[0](x), use_reentrant=False)

    model = Model(Call(torch.sin, 6), Call(sdpa, 6))
    assert_parallel_alike(model, {"x": X}, splitting(x=1), cp=2)


@on_cpu_ranks("hf", 2)
@pytest.mark.parametrize("length", [12, 13])
def test_torchs_own_encoder_layer_is_split(length):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(6, 3, 7, batch_first=True).double().eval()
    assert_parallel_alike(layer, {"src": X[:, :length]}, splitting(src=1), cp=2)


@on_cpu_ranks("hf", 2)
def test_a_convolution_is_named_and_may_run_on_the_gathered_sequence():
    torch.manual_seed(0)
    model = nn.Sequential(Call(sdpa, 6), Call(lambda x: x.mT), nn.Conv1d(6, 2, 3).double())
    report = verify(model, {"input": X}, plan=splitting(input=1))
    assert (report.ok, report.module) == (False, "2")
    plan = TransformerMetadata({**splitting(input=1).cp_plan, "1": [CPOutput(2, 3)]})
    assert_parallel_alike(model, {"input": X}, plan, cp=2)


@on_cpu_ranks("hf", 2)
def test_a_gathered_module_sees_all_tokens_and_those_after_it_their_own():
    model = nn.Sequential(Call(sdpa, 6), Call(lambda x: x.cumsum(1), 6), Call(sdpa, 6))
    plan, shapes = {**splitting(input=1).cp_plan, "1": "gathered"}, []
    assert_parallel_alike(model, {"input": X}, plan, cp=2)
    sharded = split(model, plan)
    sharded[2].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    sharded(X)
    assert shapes == [(2, 7 - bm.rank(), 6)]
    model[1] = Call(lambda x: x.sum(1))
    assert "does not begin with the sizes" in verify(model[:2], {"input": X}, plan=plan).cause


def routed(x):
    rows = x.flatten(0, 1)
    (chosen,) = torch.where(rows[:, 0] > 0)
    return rows.index_add(0, chosen, rows[chosen].sin())


@on_cpu_ranks("hf", 2)
def test_a_tokenwise_module_runs_on_its_tokens_and_verify_sees_a_wrong_entry():
    plan = {"0": {ParamId(index=0): CPInput(1)}, "0.inner": "tokenwise"}

    class Outer(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.inner = Call(function, 6)

        def forward(self, x):
            return sdpa(self.inner(x).view(x.shape))

    assert_parallel_alike(nn.Sequential(Outer(routed)), {"input": X}, plan, cp=2)
    report = verify(nn.Sequential(Outer(lambda x: x.cumsum(1))), {"input": X}, plan=plan)
    assert (report.ok, report.module) == (False, "0.inner")
    plan = {**splitting(input=1).cp_plan, "0": "tokenwise"}
    report = verify(nn.Sequential(Call(torch.sum)), {"input": X}, plan=plan)
    assert "not a value for each token" in report.cause
