"""Ring, Ulysses and their hybrid on real processes, beside torch's own attention."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import backendmap as bm
from backendmap.distributed import collectives
from backendmap.parallel.context.attention import kernels, sdpa
from tests.support.pairs import of_all
from tests.support.ranks import on_ranks
from tests.support.sequences import Call, assert_computes_alike, split, splitting, values

QKV = splitting(x=-2, y=-2, z=-2)
LENGTH = 19


def attend(q, k, v, mask=None, **options):
    return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def ways():
    return ["ring", "ulysses", *["hybrid"] * (bm.world_size() == 4)]


def qkv(heads=6, kv_heads=2, queries=LENGTH, keys=LENGTH, width=4, **options):
    shapes = (heads, queries, 4), (kv_heads, keys, 4), (kv_heads, keys, width)
    return [values(2, *shape, seed=seed, **options) for seed, shape in enumerate(shapes)]


def check(*inputs, plan=QKV, function=attend, mask=None, tolerance=None, **options):
    plain = Call(partial(function, **options))
    for way in ways():
        model = split(plain, plan, attention=way)
        assert_computes_alike(model, plain, *inputs, mask=mask, tolerance=tolerance)


def mask_of(kind, length=LENGTH):
    rows, columns = torch.arange(length)[:, None], torch.arange(length)
    causal, lowest = columns <= rows, torch.finfo(torch.float64).min
    return {
        "padding": (columns < torch.tensor([[length], [3]]))[:, None, None],
        "left padding": causal & (columns >= torch.tensor([[0], [6]]))[:, None, None],
        "window": causal & (rows - columns < 3),
        "packed": causal & (rows // 7 == columns // 7),
        "additive": values(2, 6, length, length).cpu().masked_fill(~causal, -torch.inf),
        "very negative": torch.zeros(length, length).double().masked_fill(~causal, lowest),
        "nothing seen": torch.zeros(length, length, dtype=torch.bool),
    }[kind].to(bm.device())


@on_ranks("hf", 2, 3, 4)
@pytest.mark.parametrize("causal", [False, True])
def test_any_heads_and_lengths_give_torchs_numbers(causal):
    for heads, kv_heads in ((4, 4), (9, 3), (5, 1), (1, 1)):
        check(*qkv(heads, kv_heads), is_causal=causal)
    for queries, keys in ((9, 14), (14, 9), (1, 11), (11, 3)):
        check(*qkv(queries=queries, keys=keys), is_causal=causal, scale=0.3)
    check(*qkv(width=7), is_causal=causal)


@on_ranks("hf", 2, 3, 4)
def test_any_mask_gives_torchs_numbers():
    kinds = "padding", "left padding", "window", "packed", "additive", "very negative"
    for kind in (*kinds, "nothing seen"):
        check(*qkv(), mask=mask_of(kind))
    for dim in (-1, -2):
        check(*qkv(), mask=mask_of("packed"), plan=splitting(x=2, y=2, z=2, mask=dim))
    check(*qkv(width=7), mask=mask_of("left padding"))


@on_ranks("hf", 2)
def test_a_mask_is_not_mistaken_for_one_of_the_batch_and_may_not_change():
    mask = torch.ones(4, 5, dtype=torch.bool, device=bm.device()).tril()
    check(*qkv(queries=4, keys=5), mask=mask, plan=splitting(x=2, y=2, z=2, mask=0))
    with pytest.raises(NotImplementedError, match="its mask covers 2 queries"):
        split(Call(attend), splitting(x=2))(*qkv(queries=4, keys=5), mask[:2])
    out = split(Call(attend, 4), QKV)(*qkv(), mask := mask_of("window"))
    mask.fill_(True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@on_ranks("hf", 2)
def test_a_long_sequence_is_computed_in_tiles():
    inputs = qkv(2, 1, 2101, 2101, dtype=torch.float32)
    check(*inputs, mask=mask_of("window", 2101), tolerance={"rtol": 1e-4, "atol": 1e-5})


@on_ranks("hf", 2, 3)
def test_a_learned_bias_gets_its_gradient():
    for shape in ((6, LENGTH, LENGTH), (2, 1, 1, LENGTH)):
        plain = Call(lambda q, k, bias: attend(q, k, k, bias))
        for way in ways():
            model = split(plain, splitting(x=2, y=2), attention=way)
            assert_computes_alike(model, plain, *qkv()[:2], values(*shape))


def capped_with_sinks(q, k, v, sinks, bias, mask, softcap):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT / 2
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., :LENGTH] @ v


class Extended(torch.nn.Module):
    """Attention with learned sinks and a bias, which is a table or comes from the queries."""

    def __init__(self, heads, has_sinks, softcap, is_relative):
        super().__init__()
        self.sinks = torch.nn.Parameter(values(heads, seed=3)) if has_sinks else None
        self.table = torch.nn.Parameter(values(heads, 4 if is_relative else 1, LENGTH, seed=4))
        self.softcap, self.is_tiled = softcap, False

    def forward(self, x, y, z, mask):
        bias = x @ self.table.expand(2, -1, -1, -1) if self.table.shape[1] > 1 else self.table
        if not self.is_tiled:
            return capped_with_sinks(x, y, z, self.sinks, bias, mask, self.softcap)
        options = {"softcap": self.softcap, "sinks": self.sinks, "bias": bias}
        return sdpa.attention(x, y, z, mask, 0.0, False, scale=None, **options)


@on_ranks("hf", 2, 3, 4)
@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (3, 3)])
def test_soft_caps_sinks_and_biases_give_the_numbers_of_the_formula(heads, kv_heads):
    hidden = ~mask_of("left padding")
    lowest = hidden.double() * torch.finfo(torch.float64).min
    for mask, *options in (
        (mask_of("window"), True, 0.5, False),
        (~hidden, True, None, True),
        (lowest, True, None, False),
        (lowest, False, 0.5, True),
    ):
        for way, plan in zip(ways(), (QKV, splitting(x=2, y=2, z=2, mask=-2), QKV), strict=False):
            plain = Extended(heads, *options)
            model = split(plain, plan, attention=way)
            model.is_tiled = True
            assert_computes_alike(model, plain, *qkv(heads, kv_heads), mask=mask)


@on_ranks("hf", 2, 3)
@pytest.mark.parametrize("unsharded", ["keys", "queries"])
def test_cross_attention_may_leave_one_side_unsharded(unsharded):
    plan = splitting(x=2) if unsharded == "keys" else splitting(y=2, z=2)
    check(*qkv(keys=8), plan=plan)
    check(*qkv(), plan=plan, is_causal=True)
    check(*qkv(), plan=plan, mask=mask_of("left padding"))


@on_ranks("hf", 2)
def test_attention_takes_any_number_of_batch_dimensions():
    plain = partial(functional.scaled_dot_product_attention)
    for batch in ((), (3,), (2, 3, 2)):
        inputs = [values(*batch, LENGTH, 4, seed=seed) for seed in range(3)]
        check(*inputs, function=lambda *qkv, mask: plain(*qkv, mask), mask=mask_of("window"))
    check(*qkv(5, 5), plan=splitting(x=1, y=1, z=1), is_causal=True)


@on_ranks("hf", 2)
def test_seven_tokens_give_seven_outputs():
    inputs = qkv(queries=7, keys=7)
    assert_close(split(Call(attend), QKV)(*inputs), attend(*inputs))


@on_ranks("hf", 2)
def test_a_window_of_two_averages_neighbours():
    v = torch.tensor([1.0, 2, 3, 4], device=bm.device()).view(1, 1, 4, 1)
    window = torch.ones(4, 4, dtype=torch.bool, device=bm.device()).tril().triu(-1)
    for way in ways():
        out = split(Call(attend), QKV, attention=way)(0 * v, 0 * v, v, window)
        assert out.flatten().tolist() == [1, 1.5, 2.5, 3.5]


def joint(text, image, mask, how):
    if how != "joint mask":
        seen = torch.ones(image.shape[:2], dtype=torch.bool, device=mask.device)
        padded = functional.pad(mask, (0, image.shape[1]), value=True)
        mask = padded if how == "padded" else torch.cat([mask, seen], 1)
    both = torch.cat([text, image], 1).unflatten(-1, (3, -1)).transpose(1, 2)
    out = attend(both, both, both, mask[:, None, None]).transpose(1, 2).flatten(2)
    of_text, of_image = out.split([text.shape[1], image.shape[1]], 1)
    return torch.cat([of_image, 2 * of_text], 1)


@on_ranks("hf", 2, 3, 4)
@pytest.mark.parametrize("how", ["joint mask", "split mask", "padded", "full mask"])
def test_the_mask_of_concatenated_text_and_image_covers_the_same_tokens(how):
    plan = splitting(x=1, y=1, **{"mask": 1} if how in ("split mask", "padded") else {})
    # The first text is too short to split, and the last as long as the image.
    for text in (3, 9, 13):
        mask = torch.arange(text) < torch.tensor([[2], [text - 1]])
        mask = functional.pad(mask, (0, 13), value=True) if how == "joint mask" else mask
        inputs = values(2, text, 6), values(2, 13, 6, seed=1)
        check(*inputs, plan=plan, function=joint, mask=mask.to(bm.device()), how=how)


@on_ranks("hf", 2)
def test_half_precision_is_as_close_to_the_truth_as_torchs():
    exact = qkv(queries=200, keys=200)
    halves = [x.bfloat16() for x in exact]
    truth = attend(*(x.double() for x in halves), is_causal=True)
    plain = Call(partial(attend, is_causal=True))
    for way in ways():
        model = split(plain, QKV, attention=way)
        with torch.autocast(bm.device().type, torch.bfloat16):
            cast = model(*(x.float() for x in halves))
        assert_close(cast, model(*halves), rtol=0, atol=0)
        assert (cast - truth).norm() < 1.5 * (plain(*halves) - truth).norm()


@on_ranks("hf", 2, 3)
def test_the_fused_kernel_gives_gradients_as_close_to_the_truth_as_torchs():
    halves = [values(2, heads, 101, 16, seed=i).half() for i, heads in enumerate((6, 2, 2))]
    without_and_with_mask = {
        "cpu": [kernels.FlashOnCpu] * 2,
        "cuda": [kernels.Flash, kernels.MemoryEfficient],
    }.get(bm.device().type, [kernels.Kernel] * 2)

    def results(call, dtype, mask):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in halves]
        out = call(*leaves, mask)
        return out, *torch.autograd.grad(out, leaves, values(*out.shape).half().to(dtype))

    for causal, mask in ((False, None), (True, None), (False, mask_of("left padding", 101))):
        plain = Call(partial(attend, is_causal=causal))
        kernel = without_and_with_mask[mask is not None]
        truths, theirs = (results(plain, dtype, mask) for dtype in (torch.float64, torch.half))
        with patch.object(kernel, "backward", autospec=True, side_effect=kernel.backward) as fused:
            ours = results(split(plain, QKV, attention="ring"), torch.half, mask)
        assert fused.called
        for found, torchs, truth in zip(ours, theirs, truths, strict=True):
            assert (found - truth).norm() < 2 * (torchs - truth).norm()


@on_ranks("hf", 2)
def test_dropout_drops_its_fraction_and_the_backward_pass_drops_the_same():
    eye = torch.eye(40, dtype=torch.float64, device=bm.device()).repeat(1, 2, 1, 1)
    for way in ways():
        v = eye.clone().requires_grad_()
        model = split(Call(partial(attend, dropout_p=0.25)), QKV, attention=way)
        weights = model(0 * eye, 0 * eye, v)
        kept = weights.detach() > 0
        assert_close(weights.detach(), kept.double() / 40 / 0.75)
        assert 0.7 < kept.double().mean() < 0.8
        assert len(kept.flatten(0, 2).unique(dim=0)) == 80
        weights.sum().backward()
        assert_close(v.grad[..., 0], weights.detach().sum(2))
        assert not torch.equal(model(0 * eye, 0 * eye, eye), weights)


@on_ranks("hf", 2, 3, 4)
def test_a_ring_balances_causal_work_and_holds_few_keys_while_the_next_are_on_their_way():
    events, pairs = [], []
    kernel = kernels.FlashOnCpu if bm.device().type == "cpu" else kernels.Kernel
    forward, start, wait = (
        kernel.forward,
        collectives.AsyncAllToAll.__init__,
        collectives.AsyncAllToAll.wait,
    )

    def computed(self, q, k, v, tile):
        events.append("c")
        rows, columns = q.shape[2], k.shape[2]
        pairs.append(rows * (rows + 1) // 2 if tile.causal else rows * columns)
        return forward(self, q, k, v, tile)

    def started(self, parts, shapes, group):
        if len(shapes) == 1:
            events.append("(")
            # Of each key and value there are 2 x 2 x 4 numbers.
            assert all(size / 32 <= 301 / bm.world_size() / 2 + 2 for (size,) in shapes.values())
        start(self, parts, shapes, group)

    model = split(Call(partial(attend, is_causal=True)), QKV, attention="ring")
    with (
        patch.object(kernel, "forward", computed),
        patch.object(collectives.AsyncAllToAll, "__init__", started),
        patch.object(
            collectives.AsyncAllToAll, "wait", lambda self: events.append(")") or wait(self)
        ),
    ):
        model(*qkv(queries=301, keys=301))
    assert "".join(events).count("(c") == events.count("(") == 2 * (bm.world_size() - 1)
    work = torch.stack(of_all(torch.tensor(sum(pairs), device=bm.device())))
    assert work.sum() == 301 * 302 // 2
    assert work.max() < 1.05 * work.min()


@on_ranks("hf", 2)
def test_attention_outside_the_model_is_left_alone():
    own = qkv(queries=5 + bm.rank(), keys=5 + bm.rank())
    expected, found = attend(*own), []
    model = split(Call(lambda *qkv: found.append(attend(*own)) or attend(*qkv)), QKV)
    model(*qkv())
    assert torch.equal(found[0], expected)
    assert functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
