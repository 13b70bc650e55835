"""Buckets start as the last backward pass suggests. A pass that differs from it is still right."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap import adapters
from backendmap.distributed.process_group import TorchGroup
from backendmap.parallel import CPInput, ParamId, parallelize
from tests.support import adapted, models
from tests.support.habits import on_layouts


class Layer(models.Layer):
    def forward(self, x):
        x = super().forward(x)
        return x + nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(4))

    def forward(self, x, layers=range(4), reentrant=None):
        for layer in (self.layers[index] for index in layers):
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        return x


def pair(layout, **options):
    """With `dp`, it is the adapters that are replicated."""
    torch.manual_seed(0)
    plain = Net().to(bm.device(), torch.float64)
    plan = {"layers.*": {ParamId("x"): CPInput(1)}} if "cp" in layout else None
    model = parallelize(copy.deepcopy(plain), **layout, plan=plan, **options)
    for each in (model, plain):
        adapters.add_lora(each, ["up", "down"], r=2)
    bm.load_full_state_dict(model, adapted.stirred(plain).state_dict())
    return model, plain


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def backward_alike(model, plain, paths=({}, {}), penalty=None):
    """One pass: the gradients are those of the mean of the ranks' losses, or None like them."""
    own = bm.parallel_dims(model).size("dp") > 1

    def loss(each, rank):
        x = torch.arange(63, dtype=torch.float64, device=bm.device()).view(1, 9, 7) + rank * own
        total = each(x.sin().requires_grad_(), **paths[rank]).square().mean()
        return total + trained(each)[penalty].sum() if penalty is not None and rank else total

    loss(model, bm.rank()).backward()
    ((loss(plain, 0) + loss(plain, 1)) / 2).backward()
    assert_close(*([p.grad for p in trained(each)] for each in (model, plain)))


def zero_grad(*each):
    for model in each:
        model.zero_grad()


def counting_early_starts():
    start = TorchGroup._start_all_reduce
    return mock.patch.object(TorchGroup, "_start_all_reduce", autospec=True, side_effect=start)


@on_layouts("cp", "dp", backends=["hf"], devices=["sim", "gpu"])
def test_a_pass_may_differ_from_the_last(layout):
    model, plain = pair(layout, find_unused_parameters="dp" in layout)
    changes = [
        {"layers": (3, 2, 1, 0)},
        {"layers": (0, 1, 2)},
        {"layers": (3, 0, 1, 2, 3), "reentrant": True},
        {"layers": (3, 1, 3), "reentrant": False},
    ]
    cases = [{"paths": (change, change)} for change in changes]
    cases.append({"paths": (changes[1], changes[1]), "penalty": -1})  # One rank alone uses it.
    cases += [{"paths": ({}, changes[1])}, {"paths": changes[:2]}] * ("dp" in layout)
    for case in cases:
        for is_accumulated in (False, True):
            backward_alike(model, plain)
            if not is_accumulated:
                zero_grad(model, plain)
            with counting_early_starts() as start:
                backward_alike(model, plain, **case)
            assert start.called
            zero_grad(model, plain)


@on_layouts("cp", "dp")
def test_a_pass_may_fail_with_buckets_in_flight(layout):
    def fail(module, args, output):
        def out_of_memory(_):
            raise torch.OutOfMemoryError

        output.register_hook(out_of_memory)

    model, plain = pair(layout)
    # Replicas may fail in different layers.
    failing = model.layers[2 * bm.parallel_dims(model).rank("dp")].down
    backward_alike(model, plain)
    with failing.register_forward_hook(fail), pytest.raises(torch.OutOfMemoryError):
        backward_alike(model, plain)
    for _ in range(2):
        zero_grad(model, plain)
        backward_alike(model, plain)


@on_layouts("cp", backends=["hf"])
def test_a_gradient_that_is_only_asked_for_starts_no_bucket(layout):
    model, plain = pair(layout)
    backward_alike(model, plain)
    x = torch.ones(1, 9, 7, dtype=torch.float64, device=bm.device()).cumsum(1).requires_grad_()
    with counting_early_starts() as start:
        assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (model, plain)))
        assert not start.called
        backward_alike(model, plain)
        assert start.called


@on_layouts("cp", backends=["hf"], devices=["cpu", "sim"])
def test_a_change_through_data_is_kept_or_raises(layout):
    model, plain = pair(layout)

    def halve(each, _):
        trained(each)[-1].grad.data.mul_(0.5)

    def backward(each):
        each.zero_grad()
        x = torch.arange(63, dtype=torch.float64, device=bm.device()).view(1, 9, 7).sin()
        x.requires_grad_().register_hook(partial(halve, each))
        each(x).square().mean().backward()
        return trained(each)[-1].grad.tolist()

    for _ in range(3 if bm.device().type == "cpu" else 1):
        assert_close(backward(model), backward(plain))
    if bm.device().type != "cpu":
        backward(model)
        with pytest.raises(RuntimeError, match=r"changed through \.data"):
            backward(model)


@on_layouts("cp", backends=["hf"])
def test_a_copy_of_one_layer_does_not_copy_the_model(layout):
    model, plain = pair(layout)
    backward_alike(model, plain)
    copy.deepcopy(model.layers[0], copies := {})
    count = sum(isinstance(each, nn.Parameter) for each in copies.values())
    assert count == len(list(plain.layers[0].parameters()))
