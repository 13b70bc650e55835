"""What a kernel may do with a sum that is still pending, as after a row-parallel product."""

import operator

import pytest
import torch
from torch.nn import functional as F

import backendmap as bm
from backendmap.layout import Placement
from tests.support.kernels import assert_same_outcome, in_one_process, in_the_global_view
from tests.support.placements import laid_out, whole, world_mesh
from tests.support.ranks import on_ranks


def ramp(total):
    return torch.arange(len(total), device=total.device).to(total.dtype)


def assigned(total):
    total[0], total[1] = 2, total.new_tensor(3)
    return total


KERNELS = {
    "fill": lambda total: total.fill_(2),
    "fill a view": lambda total: (total[1:3].fill_(4), total),
    "assign": assigned,
    "relu in place": lambda total: F.relu(total, inplace=True),
    "mask in place": lambda total: total.masked_fill_(ramp(total) > 2, 1),
    "square in place": lambda total: total.mul_(total.clone()),
    "add a replica": lambda total: (total + ramp(total), total.add_(ramp(total))),
    "join a replica": lambda total: torch.cat([total, ramp(total)]),
}


def check(kernel):
    for dtype in (torch.float64, torch.int64):
        x = whole((7, 5)).to(dtype).abs().add(1).requires_grad_(dtype.is_floating_point)
        expected = in_one_process(lambda x: kernel(x.sum(0)), [x])
        found = in_the_global_view(lambda x: kernel(x.sum(0)), [x], ["S[0]"])
        assert_same_outcome(found, expected, ["S[0]"])


@on_ranks("hf", 3)
@pytest.mark.parametrize("name", KERNELS)
def test_a_pending_sum_behaves_as_its_total(name):
    check(KERNELS[name])


@on_ranks("hf", 3)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "iadd", "isub", "imul"])
def test_a_number_does_not_get_the_plan_of_a_scalar_tensor(name):
    applied = [getattr(operator, name), getattr(torch, name, torch.add)]

    def kernel(total):
        scalars = total.new_tensor(2), total.new_tensor(2).item()
        results = [apply(total.clone(), scalar) for apply in applied for scalar in scalars]
        return results + [applied[1](scalar, total) for scalar in scalars]

    check(kernel)


@on_ranks("hf", 3)
def test_linear_steps_leave_the_sum_pending():
    def kernel(x):
        total = (2 * x.sum(0) + x.sum(0) + ramp(x[0])) / 3
        total.mul_(2).add_(ramp(total)).div_(5)
        assert bm.type_of(total).placement == Placement.from_text("P")
        return total

    bm.call_global_view(kernel, laid_out(whole((7, 5)), world_mesh(), "S[0]")[1])
