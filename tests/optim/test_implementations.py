"""torch's `foreach` and `fused` optimizers, which take shards and plain tensors in one list."""

import copy
from itertools import product
from unittest.mock import patch

import pytest
import torch
from torch import optim
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap._compat.foreach import allow_mixed_lists
from tests.support.habits import (
    assert_steps_alike,
    backward_alike,
    llama,
    lm_loss,
    on_layouts,
    sharded,
)
from tests.support.models import batch
from tests.support.oracle import assert_same_state
from tests.support.planning import parallelize
from tests.support.ranks import on_ranks

each_implementation = pytest.mark.parametrize("implementation", ["foreach", "fused"])
FUSED = (optim.AdamW, optim.Adam, optim.SGD, optim.Adagrad)
OTHERS = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
)


def with_lora(*each):
    """The factors are replicated, and the head is sharded."""
    for model in each:
        torch.manual_seed(1)
        adapters.add_lora(model, ["q_proj", "down_proj"], r=2, also_train=["lm_head"])
    bm.load_full_state_dict(each[0], each[1].state_dict())
    return each


def make(owner, model, cls, **options):
    if owner == "backendmap":
        return bm.optimizer(model, cls, **options)
    return cls(model.parameters(), **options)


def assert_adapter_trains_alike(layout, owner, implementation, cls=optim.AdamW, **options):
    plain = llama()
    model, plain = with_lora(sharded(plain, **layout), plain)
    ours = make(owner, model, cls, lr=0.01, **options, **{implementation: True})
    theirs = cls(plain.parameters(), lr=0.01, foreach=False, **options)
    assert_steps_alike(model, plain, optimizers=[ours, theirs])
    backward_alike(model, plain)
    for optimizer in (ours, theirs):
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    assert_same_state(model, plain)


@on_layouts("dp")
@each_implementation
@pytest.mark.parametrize("owner", ["backendmap", "user"])
def test_an_adapter_trains_beside_a_sharded_head(layout, owner, implementation):
    assert_adapter_trains_alike(layout, owner, implementation)


@pytest.mark.thorough
@on_layouts("dp", {"tp": 2, "dp": 2})
@pytest.mark.parametrize(
    ("implementation", "cls"), [*product(["foreach"], FUSED + OTHERS), *product(["fused"], FUSED)]
)
def test_each_of_torchs_optimizers(layout, implementation, cls):
    options = {"momentum": 0.5} if cls is optim.SGD else {}
    assert_adapter_trains_alike(layout, "user", implementation, cls, **options)


@on_layouts("dp", backends=["hf"])
@each_implementation
@pytest.mark.parametrize("owner", ["backendmap", "user"])
def test_a_step_with_a_closure(layout, owner, implementation):
    plain = llama()
    model, plain = with_lora(sharded(plain, **layout), plain)
    ours = make(owner, model, optim.AdamW, **{implementation: True})
    theirs = optim.AdamW(plain.parameters())
    for step in range(2):
        ours.step(lambda step=step: backward_alike(model, plain, step))
        theirs.step()
        for optimizer in (ours, theirs):
            optimizer.zero_grad()
    assert_same_state(model, plain)


@on_ranks("hf", 2)
@each_implementation
@pytest.mark.parametrize("owner", ["backendmap", "user"])
def test_an_adapter_on_the_users_own_fsdp(owner, implementation):
    plain = llama()
    model = copy.deepcopy(plain)
    for module in (*model.model.layers, model):
        fully_shard(module)
    with_lora(model, plain)
    ours = make(owner, model, optim.AdamW, **{implementation: True})
    assert_steps_alike(model, plain, optimizers=[ours, optim.AdamW(plain.parameters())])


@on_ranks("hf", 2)
def test_only_operands_that_are_sharded_alike_skip_dtensors_rules():
    mesh = bm.torch_mesh(bm.layout.device_mesh((2,)))
    full = torch.arange(9.0, device=bm.device()).view(3, 3)
    rows, columns = (distribute_tensor(full, mesh, [Shard(dim)]) for dim in (0, 1))
    halves = DTensor.from_local(full / 2, mesh, [Partial()])
    allow_mixed_lists([rows])
    for one, other in [(rows, rows), (rows, columns), (halves, halves), (rows.int(), rows)]:
        (product_,) = torch._foreach_mul([one], [other])
        assert_close(product_.full_tensor(), full * full)
    plain, sharded_ = torch._foreach_add([full, rows], 1)
    assert_close((plain, sharded_.full_tensor()), (full + 1, full + 1))
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        torch._foreach_add_([rows], [rows.to_local()])


@on_layouts("dp", backends=["hf"], devices=["sim", "gpu"])
def test_an_accelerator_takes_foreach_by_default(layout):
    plain = llama()
    model, plain = with_lora(sharded(plain, **layout), plain)
    ours, theirs = (optim.AdamW(model.parameters()), optim.AdamW(plain.parameters(), foreach=False))
    with patch.object(torch, "_foreach_lerp_", wraps=torch._foreach_lerp_) as lerp:
        assert_steps_alike(model, plain, optimizers=[ours, theirs])
    assert lerp.call_count == 2


@on_layouts("tp", "cp", backends=["hf"], devices=["sim", "gpu"])
@pytest.mark.parametrize("fused", [None, True])
def test_the_state_of_an_earlier_optimizer_follows_the_model_to_its_device(layout, fused):
    model, plain = llama().cpu(), llama().cpu()
    optimizers = [optim.AdamW(each.parameters(), eps=1e-3, fused=fused) for each in (model, plain)]
    for step in range(2):
        for each, optimizer in zip((model, plain), optimizers, strict=True):
            lm_loss(each, batch(step).to(each.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
        model = model if step else parallelize(model, **layout)
    assert model.device == bm.device()
    # Llama normalizes in float32 whatever its dtype, and a GPU rounds that differently.
    assert_same_state(model, plain, rtol=1e-5, atol=1e-6)


class Clamping(optim.Optimizer):
    @torch.no_grad()
    def step(self):
        params = [param for param in self.param_groups[0]["params"] if param.grad is not None]
        grads = torch._foreach_clamp_max([param.grad for param in params], 0.01)
        torch._foreach_add_(params, grads, alpha=-0.1)


@on_layouts("dp", backends=["hf"])
@pytest.mark.skipif(torch.__version__ < "2.12", reason="DTensor itself lacks this operator")
def test_a_users_optimizer_may_use_any_foreach_operator(layout):
    plain = llama()
    each = with_lora(sharded(plain, **layout), plain)
    assert_steps_alike(*each, optimizers=[Clamping(model.parameters(), {}) for model in each])
