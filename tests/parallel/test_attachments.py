"""What a user has put on a model, or made from it, survives its sharding."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close
from transformers import T5ForConditionalGeneration

import backendmap as bm
from backendmap.model import traversal
from backendmap.parallel import parallelize
from tests.support import models
from tests.support.habits import (
    assert_steps_alike,
    backward_alike,
    llama,
    lm_loss,
    next_token_loss,
    on_layouts,
    sgd,
    sharded,
)
from tests.support.models import batch
from tests.support.oracle import assert_same_state
from tests.support.ranks import on_ranks


def with_hooks(model):
    """Return the model, the handle of one hook, and what another one has seen."""
    last_rows = (torch.arange(53, device=bm.device()) >= 50)[:, None]
    handle = model.model.embed_tokens.weight.register_hook(lambda grad: grad * last_rows)
    layer, seen = model.model.layers[0], []
    layer.mlp.up_proj.weight.register_hook(lambda grad: grad / grad.norm())
    layer.input_layernorm.weight.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    layer.mlp.down_proj.weight.register_post_accumulate_grad_hook(lambda _: seen.append(1))
    return model, handle, seen


@on_layouts("tp", "dp", "cp")
def test_gradient_hooks_get_the_full_gradient(layout):
    (model, *ours), (plain, *theirs) = with_hooks(llama()), with_hooks(llama())
    model = parallelize(model, **layout)
    backward_alike(model, plain, 9)  # So that the first step has accumulated two passes.
    assert_steps_alike(model, plain)
    assert ours[1] == theirs[1] == [1] * 3
    ours[0].remove(), theirs[0].remove()
    assert_steps_alike(model, plain, steps=1)
    model = bm.convert(model, to="hf")
    model.zero_grad()
    for each in (model, plain):
        lm_loss(each, batch(0)).backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


@on_layouts("dp")
def test_a_hook_on_one_rank_sees_the_full_gradient(layout):
    model, plain, seen = llama(), llama(), []
    if bm.rank() == 1:
        model.lm_head.weight.register_hook(seen.append)
    backward_alike(parallelize(model, **layout), plain)
    assert_close(seen, [plain.lm_head.weight.grad] * bm.rank())


@on_layouts("tp", "dp", "cp")
def test_a_hook_that_is_added_later_runs(layout):
    plain = llama()
    model = sharded(plain, **layout)
    for each in (model, plain):
        each(batch(0))
        for weight in (each.lm_head.weight, each.model.layers[0].mlp.up_proj.weight):
            weight.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    assert_steps_alike(model, plain)


@on_layouts("cp", {"cp": 2, "tp": 2}, backends=["hf"])
def test_later_hooks_follow_the_earlier_ones_in_each_kind_of_backward_pass(layout):
    def backward(each, step, **options):
        penalty = each.model.layers[0].input_layernorm.weight.square().sum()
        (lm_loss(each, batch(step)) + penalty).backward(**options)

    model, plain = with_hooks(llama())[0], with_hooks(llama())[0]
    model, found = parallelize(model, **layout), []
    for each in (model, plain):
        weights, seen = [each.model.layers[0].input_layernorm.weight, each.model.norm.weight], []
        for weight in weights:
            weight.register_hook(lambda grad: (grad * 300).tanh())
            weight.register_post_accumulate_grad_hook(lambda p, s=seen: s.append(p.grad.clone()))
        backward(each, 0)
        backward(each, 1)
        backward(each, 2, inputs=weights)
        returned = torch.autograd.grad(lm_loss(each, batch(3)), weights[1])
        seen.sort(key=lambda grad: grad.sum().item())  # The parameters' order is autograd's.
        found.append((returned, [weight.grad for weight in weights], seen))
    assert_close(*found)


@on_layouts("dp", "tp", "cp")
def test_hooks_that_are_added_later_survive_a_conversion_and_can_still_be_removed(layout):
    model, plain = with_hooks(llama())[0], with_hooks(llama())[0]
    model = parallelize(model, **layout)
    calls, handles = {model: [], plain: []}, []
    for each, seen in calls.items():
        for param in each.parameters():
            param.register_hook(partial(torch.mul, other=3))
            param.register_post_accumulate_grad_hook(lambda _, seen=seen: seen.append(1))
            handles.append(param.register_hook(torch.neg))
    lm_loss(model, batch(1))  # Until its backward pass, the hooks are muted.
    model = bm.convert(model, to="hf")
    for _ in range(2):
        for each in calls:
            lm_loss(each, batch(0)).backward()
        assert_close(*([param.grad for param in each.parameters()] for each in calls))
        for handle in handles:
            handle.remove()
    assert calls[model] == calls[plain] == [1] * 2 * len(handles[::2])


@on_layouts("dp")
def test_a_step_walks_the_model_only_once_it_has_changed(layout):
    def loss(each, ids, replica):
        return next_token_loss(each(ids).logits * getattr(each.model, "gain", 1), ids)

    model = sharded(plain := llama(), **layout)
    optimizers = [bm.optimizer(model, SGD, lr=0.1), SGD(plain.parameters(), lr=0.1)]
    assert_steps_alike(model, plain, loss, optimizers, steps=1)
    with patch.object(traversal, "parameter_refs", wraps=traversal.parameter_refs) as walk:
        backward_alike(model, plain)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert not walk.called
    for each, optimizer in zip((model, plain), optimizers, strict=True):
        each.model.gain = gain = nn.Parameter(torch.ones((), device=bm.device()))
        optimizer.add_param_group({"params": [gain]})
    assert_steps_alike(model, plain, loss, optimizers, steps=1)


@on_layouts("tp", "dp", "cp")
def test_attributes_are_kept(layout):
    model = llama()
    for name, parameter in model.named_parameters():
        parameter._no_weight_decay = name
    model = parallelize(model, **layout)
    model(batch(0))
    for _ in range(2):
        assert all(param._no_weight_decay == name for name, param in bm.find(model, "parameter"))
        model = bm.convert(model, to="hf")


@on_layouts("tp", "dp", "cp")
@pytest.mark.parametrize("ours", [False, True])
def test_an_earlier_optimizer_trains_the_sharded_model(layout, ours):
    model, plain = llama(), llama()
    held = {each: list(each.parameters()) for each in (model, plain)}
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (model, plain)]
    if ours:
        optimizers[0] = bm.optimizer(model, torch.optim.AdamW)
    for each, optimizer in zip((model, plain), optimizers, strict=True):
        lm_loss(each, batch(9)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def clip(each):
        norm = nn.utils.clip_grad_norm_(held[each], 0.1)
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

    model = parallelize(model, **layout)
    lm_loss(model, batch(8)).backward()
    optimizers[0].zero_grad()
    assert_steps_alike(model, plain, optimizers=optimizers, before_step=clip)


@on_ranks("bmt", 2)
def test_an_earlier_optimizer_follows_a_conversion_or_raises():
    model, plain = llama(), llama()
    optimizers, unmoved = sgd(model, plain), torch.optim.LBFGS(model.parameters())
    model = bm.convert(model, to="bmt")
    assert_steps_alike(model, plain, optimizers=optimizers)
    bm.convert(model, to="hf")
    for optimizer in (optimizers[0], unmoved):
        with pytest.raises(ValueError, match=r"embed_tokens\.weight was before.*afterwards"):
            optimizer.step()


@on_layouts("tp", "dp", "cp")
def test_a_copy_serves_as_an_ema(layout):
    plain = llama()
    model = sharded(plain, **layout)
    model(batch(0))
    averages = [AveragedModel(each) for each in (model, plain)]
    copies = [copy.deepcopy(each).requires_grad_(False) for each in (model, plain)]
    for _ in range(3):
        assert_steps_alike(model, plain, steps=1)
        with torch.no_grad():
            for each, average, ema in zip((model, plain), averages, copies, strict=True):
                average.update_parameters(each)
                for target, source in zip(ema.parameters(), each.parameters(), strict=True):
                    target.lerp_(source, 0.3)
            for pair in (averages, copies):
                assert_close(*(each(batch(0)).logits for each in pair))


@on_layouts("dp")
def test_a_copy_with_an_adapter_and_a_copy_of_a_part_train_on_their_own(layout):
    plain = llama()
    model = sharded(plain, **layout)
    for each in (model, plain):
        torch.manual_seed(0)
        bm.adapters.add_lora(each, ["q_proj"], r=2)
    copied, expected = copy.deepcopy(model), copy.deepcopy(plain)
    assert [p.shape for p in copied.parameters()] == [p.shape for p in model.parameters()]
    optimizers = [
        bm.optimizer(copied, torch.optim.SGD, lr=1),
        torch.optim.SGD(expected.parameters(), lr=1),
    ]
    assert_steps_alike(copied, expected, optimizers=optimizers)
    assert_same_state(model, plain)
    assert_close(*(copy.deepcopy(each.model)(batch(0))[0] for each in (model, plain)))


@on_layouts("dp")
def test_a_model_with_several_dtypes_trains(layout, tmp_path):
    if bm.rank() == 0:
        models.transformer("t5").save_pretrained(tmp_path)
    bm.average(0.0)
    plain = T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=torch.float16).to(
        bm.device()
    )
    assert {p.dtype for p in plain.parameters()} == {torch.float16, torch.float32}
    model = sharded(plain, **layout)
    # The same batch on both replicas, whose mean is exact in float16 too.
    for each, optimizer in zip((model, plain), sgd(model, plain), strict=True):
        models.transformer_loss(each, batch(0)).backward()
        optimizer.step()
    assert_same_state(model, plain)


@on_layouts("tp", "dp")
def test_a_weight_that_is_thawed_later_gets_the_mean_gradient(layout):
    plain = llama().requires_grad_(False)
    model = sharded(plain, **layout)
    assert_steps_alike(model.requires_grad_(), plain.requires_grad_())


@on_layouts("tp", "dp")
def test_an_optimizer_may_step_in_the_backward_pass(layout):
    plain = llama()
    model = sharded(plain, **layout)
    for parameter in (*model.parameters(), *plain.parameters()):
        optimizer = torch.optim.SGD([parameter], lr=0.1)
        parameter.register_post_accumulate_grad_hook(
            lambda _, o=optimizer: (o.step(), o.zero_grad())[0]
        )
    for step in range(2):
        backward_alike(model, plain, step)
    assert_same_state(model, plain)


@on_ranks("hf", 2)
def test_tensors_that_no_longer_train_raise():
    model = llama()
    old = model.lm_head.weight
    model = parallelize(model, dp=2)
    with pytest.raises(RuntimeError, match=r"tensor that model\.embed_tokens\.weight was before"):
        old.square().sum().backward()
    model(batch(0))
    with pytest.raises(ValueError, match=r"gathered copy of model\.embed_tokens\.weight"):
        torch.optim.SGD([model.lm_head.weight]).step()
