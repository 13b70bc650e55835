"""Changes in place in the global view give what one process gives, or an error on every rank."""

import numpy
import pytest
import torch
from torch.nn import functional as F

from backendmap.layout import LayoutError
from tests.support.kernels import assert_same_outcome, in_one_process, in_the_global_view
from tests.support.placements import all_placements, whole, world_mesh
from tests.support.ranks import on_ranks


def assigned(x, index, value):
    x[index] = value
    return x


def rows(x):
    return torch.tensor([0, 6], device=x.device)


def statistics(x):
    norm = torch.nn.BatchNorm1d(5).to(x)
    return norm(x), norm.running_mean, norm.running_var


def residual(x):
    hidden = x @ x.T @ x
    hidden += x
    return hidden


KERNELS = {
    "running statistics": statistics,
    "renormed rows": lambda x: (F.embedding(rows(x), x.detach(), max_norm=1.0), x.detach()),
    "residual": residual,
    "initializer": lambda x: torch.nn.init.normal_(x.detach().requires_grad_()) * x,
    "idle dropout": lambda x: F.dropout(x.relu(), training=False, inplace=True),
    "wider out": lambda x: torch.sum(
        x.detach().abs().bfloat16() * 7, 0, out=x.detach().sum(0).float()
    ),
    "counted index": lambda x: assigned(x, slice((x[:, 0] < 99).sum() - 3, None), 0.0),
    "a row": lambda x: assigned(x, 0, 2.0),
    "a column": lambda x: assigned(x, (..., 1), whole((7,))),
    "a slice": lambda x: assigned(x, slice(1, 4), whole((3, 5))),
    "from itself": lambda x: assigned(x, 0, x[6] * 2),
    "by mask": lambda x: assigned(x, x > 5, 0.0),
    "by index": lambda x: assigned(x, rows(x), whole((2, 5))),
    "index_add": lambda x: x.index_add_(0, rows(x), whole((2, 5))),
    "masked_fill": lambda x: whole((7, 5)).mul(x.sum()).masked_fill_(x > 5, 1),
    "copy into a replica": lambda x: whole((7, 5)).mul(x.sum()).abs().copy_(x),
    "triangle": lambda x: x.tril_(),
    "diagonal": lambda x: x.fill_diagonal_(1),
    "through a transpose": lambda x: (x.T.mul_(2), x)[1],
    "out": lambda x: torch.add(x.detach(), 1, out=x.detach().clone()),
}


def outcomes(kernel, placement):
    x = whole((7, 5)).requires_grad_()
    found = in_the_global_view(lambda x: kernel(x.clone()), [x], [placement])
    return found, in_one_process(lambda x: kernel(x.clone()), [x])


@on_ranks("hf", 3, 4)
@pytest.mark.parametrize("name", KERNELS)
def test_a_change_in_place_matches_one_process(name):
    for placement in all_placements(world_mesh(), 2):
        assert_same_outcome(*outcomes(KERNELS[name], placement), [placement])


@on_ranks("hf", 3)
def test_a_view_that_had_to_be_gathered_never_passes_for_one():
    for kernel, message in [
        (lambda x: (x[0].mul_(2), x)[1], "would not reach the tensor that it came from"),
        (lambda x: (x.narrow(0, 1, 2).zero_(), x)[1], "would not reach"),
        (lambda x: (x[torch.tensor(2)].zero_(), x)[1], "would not reach"),
        (lambda x: (x[numpy.int64(2)].zero_(), x)[1], "would not reach"),
        (lambda x: (torch.nn.init.constant_(x.detach()[0], 2), x.detach()), "would not reach"),
        (lambda x: (x[1:3], x.mul_(2))[0], "misses a later change in place"),
        (lambda x: (x[1:][1:], x.mul_(2))[0] + 1, "misses a later change in place"),
    ]:
        with pytest.raises(LayoutError, match=message):
            outcomes(kernel, "S[0]")
        assert_same_outcome(*outcomes(kernel, "S[1]"), ["S[1]"])


@on_ranks("hf", 3)
def test_a_change_of_shape_or_of_data_is_refused():
    with pytest.raises(LayoutError, match="squeeze_ cannot change a distributed tensor's shape"):
        outcomes(lambda x: x[:, :1].clone().squeeze_(), "S[0]")
    with pytest.raises(LayoutError, match=r"Use x\.data\.copy_"):
        outcomes(lambda x: setattr(x, "data", x.data - 1), "S[0]")
