"""Operations that torch's DTensor, left alone, gets wrong in silence or cannot do."""

import pytest
import torch
from torch.nn import functional as F

import backendmap as bm
from tests.support.kernels import assert_same_outcome, in_one_process, in_the_global_view
from tests.support.placements import all_placements, laid_out, whole, world_mesh
from tests.support.ranks import on_ranks


def labels(x):
    return torch.tensor([-100, -100, 1, 0, 4, 2, 2][: len(x)], device=x.device)


def ramp(x, *shape):
    count = torch.Size(shape).numel()
    return torch.linspace(0.1, 0.9, count, dtype=x.dtype, device=x.device).view(shape)


def by_rows(x):
    """Shard by rows in the global view; do nothing in one process."""
    return bm.redistribute(x, "S[0]") if bm.type_of(x) else x


KERNELS = {
    "mse": lambda x: F.mse_loss(x, ramp(x, *x.shape)),
    "weighted mse": lambda x: F.mse_loss(x, -x, weight=ramp(x, *x.shape)),
    "loss module": lambda x: torch.nn.SmoothL1Loss(reduction="sum")(x, ramp(x, *x.shape)),
    "bce": lambda x: F.binary_cross_entropy_with_logits(x, ramp(x, *x.shape)),
    "ignored labels": lambda x: F.cross_entropy(x, labels(x)),
    "class weights": lambda x: F.cross_entropy(
        x, labels(x), ramp(x, x.shape[1]), label_smoothing=0.1
    ),
    "item": lambda x: x * x.detach().sum().item() * float(x.detach().max()),
    "branch": lambda x: x * (2 if (x.detach() > 0.9).any() else 3),
    "shifts": lambda x: ((x * 9).long() << 2, (x * 9).long() >> 1, 1 << (x > 0).long()),
    "squeeze beside a shard of one row": lambda x: x[:, None].squeeze(),
    "any": lambda x: (x > 0).any(0),
    "uneven flatten": lambda x: x.flatten(),
    "vector times matrix": lambda x: F.linear(x[0], x) + x[1] @ x.T,
    "convolution": lambda x: F.conv1d(x[:, None], ramp(x, 2, 1, 3), padding=1),
    "no backward rule": lambda x: F.relu6(x),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    "random fill": lambda x: x * torch.empty_like(x).uniform_(),
    "norm": lambda x: F.normalize(x),
    "empty shard": lambda x: by_rows(x[:2]).amax(0),
    "largest": lambda x: x.amax() + x.norm(torch.inf) + (x - x.max()),
    "tie between plans": lambda x: torch.ops.aten.mish(x),
    "dropout": lambda x: F.dropout(x, 0.5) + F.dropout(x.sum(0), 0.5),
}


@on_ranks("hf", 3)
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients_match_one_process(name):
    for shape in [(7, 5), (6, 6)]:
        x = (whole(shape) / 99).requires_grad_()
        expected = in_one_process(KERNELS[name], [x])
        for placement in all_placements(world_mesh(), 2):
            found = in_the_global_view(KERNELS[name], [x], [placement])
            assert_same_outcome(found, expected, [placement])


@on_ranks("hf", 3)
def test_gathering_is_announced_and_keeps_the_placement():
    rows = laid_out(whole((7, 5)), world_mesh(), "S[0]")[1]
    with pytest.warns(UserWarning, match="cannot run relu6 on these shards"):
        assert bm.type_of(bm.call_global_view(F.relu6, rows)) == bm.type_of(rows)


@on_ranks("hf", 3)
def test_masks_combine_in_inference_mode():
    def kernel(x):
        mask = x > 0
        mask &= x < 50
        return mask, (x > 0) & (x < 50), (x > 50) | (x < 0), True ^ mask

    with torch.inference_mode():
        x = whole((7, 5))
        for placement in all_placements(world_mesh(), 2):
            found = in_the_global_view(kernel, [x], [placement])
            assert_same_outcome(found, in_one_process(kernel, [x]), [placement])
