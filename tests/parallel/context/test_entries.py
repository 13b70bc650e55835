"""A cp_plan on hand-written models, on real processes."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel import CPInput, CPOutput, ParamId, TransformerMetadata, parallelize, verify
from tests.support.oracle import assert_same_gradients
from tests.support.pairs import of_all
from tests.support.ranks import on_ranks
from tests.support.sequences import Call, assert_computes_alike, split, splitting, values


def noting(shapes, function=torch.sin):
    return lambda x, *_: shapes.append(x.as_subclass(torch.Tensor).shape) or function(x)


@on_ranks("hf", 2)
@pytest.mark.parametrize("key", [ParamId("x"), ParamId(index=0), ParamId("x", 0)])
def test_an_argument_is_found_by_position_and_by_keyword(key):
    shapes, x = [], values(2, 7, 3)
    model = split(Call(noting(shapes)), {"": {key: CPInput(1, 3), ParamId("y"): CPInput(0)}})
    assert_close([model(x), model(x=x), model(x, None)], [x.sin()] * 3)
    assert shapes == [(2, 3 + bm.rank(), 3)] * 3


@on_ranks("hf", 2)
def test_position_ids_of_three_dimensions_are_split_along_the_last():
    shapes, ids = [], torch.arange(48, device=bm.device()).view(3, 2, 8)
    plan = {"": {ParamId("x"): CPInput(2, 3)}}
    assert torch.equal(split(Call(noting(shapes, torch.square)), plan)(ids), ids**2)
    assert shapes == [(3, 2, 4)]


Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Record:
    first: torch.Tensor
    second: torch.Tensor


def packs():
    from diffusers.models.unets.unet_2d import UNet2DOutput
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    return [
        (lambda a, b: (a, b), lambda out: out[0]),
        (lambda a, b: [a, b], lambda out: out[0]),
        (lambda a, b: {"a": a, "b": b}, lambda out: out["a"]),
        (Pair, lambda out: out.first),
        (Record, lambda out: out.first),
        (BaseModelOutputWithPooling, lambda out: out.last_hidden_state + out[0]),
        (lambda a, b: UNet2DOutput(a), lambda out: out.sample + out[0]),
    ]


@on_ranks("hf", 2)
def test_outputs_of_any_class_are_split_and_gathered():
    for pack, unpack in packs():
        shapes = []
        plain = nn.Sequential(
            Call(lambda x, pack=pack: pack(x, x), 3),
            Call(lambda out, pack=pack, unpack=unpack: pack(unpack(out).sin(), None)),
            Call(lambda out, unpack=unpack: unpack(out).cumsum(1)),
        ).to(bm.device())
        plan = {"0": {ParamId(index=0): CPInput(1, split_output=True)}, "1": [CPOutput(1, 3)]}
        model = split(plain, plan)
        model[1].register_forward_pre_hook(lambda _, args, s=shapes: s.append(args[0]))
        assert_computes_alike(model, plain, values(2, 8, 3))
        assert unpack(shapes[0]).shape == (2, 4, 3)
        assert type(shapes[0]) is type(plain[0](values(2, 8, 3)))


@on_ranks("hf", 2)
def test_a_list_splits_each_tensor_of_an_argument():
    plain = Call(lambda x: x[0] * x[2].T * x[1].sum())
    plan = {"": {ParamId("x"): [CPInput(0), None, CPInput(1)]}}
    given = values(7, 2), values(7, 7), values(2, 7)
    assert_close(split(plain, plan)(given), plain(given))
    with pytest.raises(ValueError, match="lists 3 tensors for x, which has 2"):
        split(plain, plan)(given[:2])


@on_ranks("hf", 2)
@pytest.mark.parametrize("when", ["never", "before", "after"])
def test_the_gradient_of_a_mean_is_two_and_a_half_under_fully_shard(when):
    x = torch.tensor([[1.0], [2], [3], [4]], device=bm.device())
    for inside in (False, True):
        model = nn.Sequential(
            nn.Linear(1, 1, bias=False), Call(torch.mean if inside else torch.clone)
        )
        model = fully_shard(model) if when == "before" else model
        model = parallelize(model, cp=2, plan=splitting(input=0))
        model = fully_shard(model) if when == "after" else model
        model(x).mean().backward()
        gradient = model[0].weight.grad
        assert (gradient if when == "never" else gradient.full_tensor()).item() == 2.5


@on_ranks("hf", 2)
def test_any_loss_has_its_gradients_averaged_also_in_a_copy():
    kept = []
    plain = Call(lambda x: kept.append(x.square().mean()) or x, 3).to(bm.device())
    first = split(plain, splitting(x=1))
    first(values(2, 7, 3))
    for loss in (lambda out: out.mul_(2).sin().sum(), lambda out: kept[-1]):
        for model in (copy.deepcopy(first), first):
            for each in (model, plain):
                each.zero_grad()
                loss(each(values(2, 7, 3))).backward()
            assert_same_gradients(model, plain)
    assert not bm.convert(first, to="hf").weight._post_accumulate_grad_hooks


@on_ranks("hf", 4)
def test_ddp_and_fully_shard_must_span_all_ranks_and_may_leave_weights_out():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3)).to(bm.device(), torch.float64)
    x, options = values(2, 7, 3), {"cp": 2, "dp": 2, "plan": splitting(input=1)}
    plain(x).square().mean().backward()
    partly = copy.deepcopy(plain)
    fully_shard(partly[0])
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(plain), gradient_as_bucket_view=True)
    for model in (parallelize(partly, **options), parallelize(ddp, **options)):
        for _ in range(3):
            model.zero_grad()
            model(x[bm.rank() // 2, None]).square().mean().backward()
            assert_close(list(model.parameters())[-1].grad, plain[1].bias.grad)
    mesh = init_device_mesh(bm.device().type, (2, 2), mesh_dim_names=("dp", "cp"))["dp"]
    for model in (
        fully_shard(split(plain, splitting(input=1)), mesh=mesh),
        nn.parallel.DistributedDataParallel(
            split(plain, splitting(input=1)), process_group=mesh.get_group()
        ),
    ):
        with pytest.raises(ValueError, match=r"spans 2 ranks.*all 4"):
            model(x)


@on_ranks("hf", 2, 3)
def test_gradients_accumulate_and_reach_what_comes_before_the_model():
    plain = Call(lambda x: x * x.mean(1, keepdim=True), 3).to(bm.device())
    model = split(plain, splitting(x=1))
    for seed in range(3):
        assert_computes_alike(model, plain, values(2, 7, 3, seed=seed))
    for each in (model, plain):
        (each(values(2, 7, 3)).sum() + each(values(1, 9, 3)).square().sum()).backward()
    assert_same_gradients(model, plain)


@on_ranks("hf", 2)
def test_a_model_is_parallelized_on_the_meta_device_and_filled_later():
    plain = Call(lambda x: x * x.mean(1, keepdim=True), 3).to(bm.device())
    model = split(copy.deepcopy(plain).to("meta"), splitting(x=1)).to_empty(device=bm.device())
    bm.load_full_state_dict(model, plain.state_dict())
    assert_computes_alike(model, plain, values(2, 7, 3))


@on_ranks("hf", 2)
def test_dropout_differs_between_tokens_and_what_is_drawn_for_a_sample_does_not():
    def dropping(x):
        return functional.dropout(x, 0.5) * torch.rand(len(x), 1, 1, device=x.device)

    model = split(Call(dropping), splitting(x=1))
    torch.manual_seed(bm.rank())
    first, second = (model(torch.ones(1, 8, 64, device=bm.device())) for _ in range(2))
    assert torch.equal(*of_all(first))
    assert len(first.unique()) == 2
    assert len(torch.cat([first[0], second[0]]).bool().unique(dim=0)) == 16


def test_an_error_inside_a_function_names_the_module_that_applies_it():
    class Scan(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.cumsum(1)

    report = verify(Call(Scan.apply), {"x": values(2, 7)}, plan=splitting(x=1))
    assert "cumsum() in Call.forward" in str(report)


@on_ranks("hf", 2)
def test_an_error_in_a_call_is_raised_on_every_rank_and_the_model_works_on():
    model = split(Call(lambda x, y=None: x if y is None else x.cumsum(1)), splitting(x=1))
    x = values(2, 7)
    with pytest.raises(NotImplementedError, match=r"cumsum\(\) in Call.forward.*mixes"):
        model(x, x)
    with pytest.raises(ValueError, match=r"x to have a dimension 1, found the shape \(7,\)"):
        model(x[0])
    assert_close(model(x), x)


@on_ranks("hf", 2)
def test_a_plan_that_does_not_fit_is_refused_before_any_change():
    model = nn.Sequential(Call(torch.sin, 3))
    for options, message in (
        ({}, "has no cp_plan"),
        ({"plan": {"1": {ParamId("x"): CPInput(1)}}}, "'1' matches no module"),
        ({"plan": {"0": {ParamId("u"): CPInput(1)}}}, "takes x, y, z, mask"),
        ({"plan": {"0": {ParamId(index=4): CPInput(1)}}}, "takes x, y, z, mask"),
        ({"plan": {"0": {ParamId("x", 1): CPInput(1)}}}, "names two arguments"),
        ({"plan": {"0": [CPOutput(1)]}}, "splits nothing"),
        ({"plan": splitting(input=bm.rank())}, "Ranks 0 and 1 differ"),
        ({"plan": splitting(input=1), "attention": "rings"}, "Did you mean 'ring'"),
        ({"plan": splitting(input=1), "attention": "hybrid"}, "do not form equal groups"),
        ({"plan": splitting(input=1), "dp": 2}, "cp=2 and dp=2 need 4 ranks"),
    ):
        with pytest.raises(ValueError, match=message):
            parallelize(model, cp=2, **options)
    plan = TransformerMetadata({"*": {ParamId("x"): CPInput(1, 3)}})
    plain, model = copy.deepcopy(model).to(bm.device()), parallelize(model, cp=2, plan=plan)
    with pytest.raises(ValueError, match="already parallelized"):
        parallelize(model, cp=2, plan=plan)
    with pytest.raises(ValueError, match=r"0: the cp_plan expects x to have 3 dimensions"):
        model(values(7, 3))
    assert_computes_alike(model, plain, values(2, 7, 3))
