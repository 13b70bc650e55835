"""Models that `convert` puts on ZeRO-3, in the usual training loop."""

import copy
import gc
import weakref

import deepspeed
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import GradientCheckpointingLayer

import backendmap as bm
from tests.support import contract, models
from tests.support.oracle import assert_descends_alike, assert_trains_alike
from tests.support.processes import python
from tests.support.ranks import on_ranks
from tests.support.transfers import assert_exchanges_with_fsdp


def both(make):
    return bm.convert(make(), to="deepspeed"), make()


@on_ranks("deepspeed", 2, 3)
@pytest.mark.parametrize("check", [*contract.CHECKS, contract.a_fault_on_one_rank_raises_on_all])
def test_a_converted_model(check):
    model, plain = both(models.net)
    if check is contract.each_rank_alone_knows_the_boxes_of_all:
        bm.optimizer(model, torch.optim.SGD)  # Until then the parameters look empty.
    check(model, plain)


@on_ranks("deepspeed", 2)
@pytest.mark.parametrize(
    "checkpointing",
    [
        pytest.param(None, marks=pytest.mark.thorough),
        pytest.param({"use_reentrant": True}, marks=pytest.mark.thorough),
        {"use_reentrant": False},
    ],
)
@pytest.mark.parametrize(
    "name",
    ["gpt2", "t5", *(pytest.param(n, marks=pytest.mark.thorough) for n in ("llama", "bert"))],
)
def test_transformers_train_and_come_back(name, checkpointing):
    model, plain = both(lambda: models.transformer(name))
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
        model.config.use_cache = False
        for module in model.modules():
            module.training = isinstance(module, GradientCheckpointingLayer)  # No dropout.
    assert_descends_alike(model, plain, models.transformer_loss, clip=(0.5, 2))
    back = bm.convert(model, to="hf")
    assert_close(*(models.transformer_loss(m, models.batch(9)) for m in (back, plain)))


@on_ranks("deepspeed", 3)
def test_between_steps_each_rank_holds_a_shard_of_weights_and_gradients():
    model, plain = both(models.net)
    optimizer = bm.optimizer(model, torch.optim.Adam)
    models.net_loss(model, models.batch(0)).backward()
    optimizer.step()
    for ours, whole in zip(model.parameters(), plain.parameters(), strict=True):
        held = [ours, *([] if ours.grad is None else [ours.grad, optimizer.state[ours]["exp_avg"]])]
        assert max(tensor.numel() for tensor in held) <= -(-whole.numel() // 3)


@on_ranks("deepspeed", 2)
def test_an_optimizer_that_makes_its_state_at_once_trains_alike():
    assert_trains_alike(*both(models.net), cls=torch.optim.Adagrad, lr=0.01)
    with pytest.raises(ValueError, match="flat shard"):
        bm.optimizer(both(models.net)[0], torch.optim.LBFGS)


@on_ranks("deepspeed", 2)
def test_an_optimizer_that_needs_full_matrices_trains_alike():
    assert_trains_alike(*both(models.net), cls=torch.optim.Adafactor)


@on_ranks("deepspeed", 2)
def test_a_weight_that_is_used_outside_its_layer_is_gathered():
    def make():
        model = models.net()
        model.head.forward = lambda x: (
            x @ model.embed.weight.T @ model.layers[1].spare.bias.new_ones(13, 13)
        )
        return model

    assert_descends_alike(*both(make))


@on_ranks("deepspeed", 2)
def test_asking_for_a_gradient_leaves_the_accumulated_ones():
    def loss(model, ids):
        models.net_loss(model, ids).backward()
        torch.autograd.grad(models.net_loss(model, ids), model.layers[0].up.weight)
        return models.net_loss(model, ids)

    assert_descends_alike(*both(models.net), loss)


@on_ranks("deepspeed", 2)
def test_a_submodule_may_be_called_first():
    model, plain = both(lambda: models.transformer("t5"))
    ids = models.batch(0)
    assert_close(*(m.encoder(ids).last_hidden_state for m in (model, plain)))
    assert_descends_alike(model, plain, models.transformer_loss)


@on_ranks("deepspeed", 2)
def test_buffers_come_from_rank_zero_and_what_cannot_work_is_refused():
    model = models.net()
    model.shift += bm.rank()
    assert_close(bm.convert(model, to="deepspeed").shift, models.net().shift)
    with pytest.raises(RuntimeError, match=r"empty or partial weights. Use full_state_dict"):
        model.state_dict()
    with pytest.raises(ValueError, match="empty weight"):
        bm.convert(nn.ParameterList([torch.ones(2), torch.ones(0)]), to="deepspeed")


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))

    def forward(self, called, read=()):
        x = torch.ones(3, device=bm.device())
        return [self.layers[i](x) for i in called] + [self.layers[i].bias * x for i in read]


# A rank's output, and where each rank finds that the other is elsewhere.
PATHS = {
    "other": (lambda m, r: m([r])[0], ["forward pass of layers.0", "forward pass of layers.1"]),
    "fewer": (lambda m, r: m(range(1 + r))[0], ["end of a forward", "forward pass of layers.1"]),
    "read": (lambda m, r: m([], [r])[0], ["bias of layers.0", "bias of layers.1"]),
    "backward": (lambda m, r: m([0, 1])[r], ["pass of layers.0", "backward pass of layers.1"]),
}


@on_ranks("deepspeed", 2)
@pytest.mark.parametrize("path", PATHS)
def test_ranks_on_different_paths_all_raise(path):
    model, (output, places) = bm.convert(Branches(), to="deepspeed"), PATHS[path]
    with pytest.raises(RuntimeError, match=f"{places[bm.rank()]}.*same modules in the same order"):
        output(model, bm.rank()).sum().backward()


@on_ranks("deepspeed", 2)
def test_an_initializer_a_cast_and_a_copy_are_refused_as_they_would_be_lost():
    layer, x = bm.convert(nn.Linear(3, 5), to="deepspeed"), torch.ones(3, device=bm.device())
    for use in (lambda: layer(x), lambda: bm.read(layer, "bias")):
        nn.init.ones_(layer.bias)
        with pytest.raises(RuntimeError, match=r"bias was changed in place.*write\(\)"):
            use()
    with deepspeed.zero.GatheredParameters(layer.bias, modifier_rank=0):
        nn.init.ones_(layer.bias)
    assert layer(0 * x).tolist() == [1] * 5
    with pytest.raises(TypeError, match="would have empty weights"):
        copy.deepcopy(layer)
    with pytest.raises(RuntimeError, match=r"weight was cast to torch\.float64"):
        layer.double()(x)


@on_ranks("deepspeed", 2)
def test_a_dropped_model_is_freed():
    model = bm.convert(nn.Linear(3, 5), to="deepspeed")
    model(torch.ones(3, device=bm.device())).sum().backward()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_lone_process_starts_and_is_told_to():
    code = """
        import pytest, torch, backendmap as bm
        with pytest.raises(RuntimeError, match="init..deepspeed"):
            bm.BackendMapping("deepspeed").build("linear", 2, 3)
        bm.init("deepspeed", "cpu")
        print(bm.BackendMapping("deepspeed").build("linear", 2, 3)(torch.ones(2)).shape)
    """
    assert python(code).endswith("torch.Size([3])")


@on_ranks("deepspeed", 2)
def test_parallelize_is_refused():
    contract.parallelize_refuses_the_backend_but_not_a_plain_model("deepspeed")


@on_ranks("deepspeed", 3)
def test_weights_come_from_fsdp_and_go_there():
    assert_exchanges_with_fsdp("deepspeed")
