"""What must hold for `Net` however it is stored. Each check gets the stored and the plain model."""

import copy
import pickle
from math import prod

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap.layout import validate_shards
from backendmap.parallel import parallelize
from tests.support import handwritten
from tests.support.models import Layer, Net, batch, mine, net_loss
from tests.support.oracle import assert_descends_alike, assert_same_state, assert_trains_alike
from tests.support.placements import local, no_communication

EXACT = {"rtol": 0, "atol": 0}
CHECKS = []


def check(function):
    CHECKS.append(pytest.param(function, id=function.__name__))
    return function


@check
def one_rank_alone_can_find_and_describe(model, plain):
    if bm.rank() != 0:
        return
    for kind, cls in [
        ("linear", nn.Linear),
        ("embedding", nn.Embedding),
        ("layer_norm", nn.LayerNorm),
        ("rms_norm", nn.RMSNorm),
        ("module", nn.Module),
    ]:
        expected = {name: m for name, m in plain.named_modules() if isinstance(m, cls)}
        found = bm.find(model, kind)
        assert [name for name, _ in found] == list(expected)
        for name, layer in found:
            own = expected[name].named_parameters(recurse=False)
            assert bm.describe(layer).shapes == {key: tuple(p.shape) for key, p in own}
    assert [name for name, _ in bm.find(model, "parameter")] == list(dict(plain.named_parameters()))


@check
def each_rank_alone_knows_the_boxes_of_all(model, plain):
    """Overwrites the model."""
    for name, layer in bm.find(model, "module"):
        for key, weight in plain.get_submodule(name).named_parameters(recurse=False):
            shape = tuple(weight.shape)
            numbered = torch.arange(prod(shape), device=bm.device()).view(shape)
            bm.write(layer, key, numbered)
            with no_communication():
                layout = bm.layout_of(layer, key)
            assert layout.shape == shape
            validate_shards(layout, shape, replicas=True)
            bm.check_across_ranks(torch.tensor(list(repr(layout).encode())))
            stored = local(layer._parameters[key]).flatten().tolist()
            boxes = layout.of_rank(bm.rank())
            claimed = [n for box in boxes for n in numbered[box.index].flatten().tolist()]
            assert boxes
            assert sorted(claimed) == sorted(stored), f"{name}.{key}"


@check
def read_gives_a_whole_copy(model, plain):
    for name, expected in [*plain.named_parameters(), *plain.named_buffers()]:
        value = bm.read(model, name)
        assert_close(value, expected.detach(), **EXACT)
        value.zero_()
    assert_same_state(model, plain, **EXACT)


@check
def a_write_reaches_the_forward_pass(model, plain):
    with torch.no_grad():
        model(batch(0))  # May leave gathered copies behind.
        for name, parameter in plain.named_parameters():
            parameter.normal_()
            bm.write(model, name, parameter)
        assert_same_state(model, plain, **EXACT)
        assert_close(model(batch(0)), plain(batch(0)))


@check
def odd_values_survive_bit_for_bit(model, plain):
    odd = torch.tensor(
        [-0.0, 0.0, torch.nan, torch.inf, -torch.inf, 5e-324, 1], dtype=torch.float64
    )
    bm.write(model, "layers.0.norm.bias", odd)
    found = bm.read(model, "layers.0.norm.bias").cpu()
    assert found.view(torch.int64).tolist() == odd.view(torch.int64).tolist()


@check
def a_state_loads_with_one_name_of_a_tie(model, plain):
    for tensor in plain.state_dict().values():
        tensor.normal_()
    state = {name: value for name, value in plain.state_dict().items() if name != "head.weight"}
    bm.load_full_state_dict(model, state)
    assert_same_state(model, plain, **EXACT)
    loaded = bm.full_state_dict(model)
    assert loaded["head.weight"] is loaded["embed.weight"]


@check
def a_bad_state_changes_nothing(model, plain):
    good = {name: value + 1 for name, value in plain.state_dict().items()}
    for state, error, message in [
        ({**good, "norm.weight": torch.zeros(8)}, ValueError, r"norm.weight.*\(7,\).*\(8,\)"),
        ({**good, "norm.weight": [1.0] * 7}, TypeError, "norm.weight: expected a tensor"),
        ({**good, "norm.weight": torch.empty(7, device="meta")}, ValueError, "on meta"),
        ({**good, "head.weight": good["head.weight"] * 2}, ValueError, "are tied"),
        ({**good, "other": torch.zeros(1)}, KeyError, "not in the model: 'other'"),
        ({k: v for k, v in good.items() if k != "shift"}, KeyError, "missing.*'shift'"),
    ]:
        with pytest.raises(error, match=message):
            bm.load_full_state_dict(model, state)
    assert_same_state(model, plain, **EXACT)


@check
def sgd_matches_one_process(model, plain):
    assert_descends_alike(model, plain, momentum=0.9, weight_decay=0.1)


@check
def adamw_matches_and_leaves_frozen_and_unused_weights_alone(model, plain):
    idle = ["layers.0.down.weight", "layers.1.spare.weight"]
    before = [bm.read(model, name) for name in idle]
    assert_trains_alike(model, plain)
    assert_close([bm.read(model, name) for name in idle], before, **EXACT)


@check
def clipping_uses_the_global_norm(model, plain):
    for order in (2, 1, float("inf")):
        assert_descends_alike(model, plain, clip=(0.01, order))


@check
def gradients_accumulate_and_clear_in_any_order(model, plain):
    def train(net, optimizer, share, clip):
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        net_loss(net, share(batch(0))).backward()
        clip(net)
        net_loss(net, share(batch(1))).backward()
        optimizer.step()
        schedule.step()
        net_loss(net, share(batch(2))).backward()  # On top of the gradients of the last step.
        optimizer.step()
        loss = net_loss(net, share(batch(3)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        net.zero_grad()
        net_loss(net, share(batch(7))).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        net_loss(net, share(batch(4))).backward()
        optimizer.zero_grad()  # A batch that is thrown away.
        with torch.no_grad():
            net(share(batch(5)))
        optimizer.step()
        optimizer.step(lambda: net_loss(net, share(batch(6))).backward())

    ours = bm.optimizer(model, torch.optim.SGD, lr=0.1, weight_decay=0.1)
    assert type(ours) is torch.optim.SGD
    train(model, ours, mine, lambda net: bm.clip_grad_norm_(net, 0.5))
    theirs = torch.optim.SGD(plain.parameters(), lr=0.1, weight_decay=0.1)
    train(plain, theirs, lambda x: x, lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.5))
    assert_same_state(model, plain)


@check
def converts_back_to_a_plain_model(model, plain):
    assert_descends_alike(model, plain)
    back = bm.convert(model, to="hf")
    assert bm.detect(back) == "hf"
    for other in (back, copy.deepcopy(back), pickle.loads(pickle.dumps(back))):
        assert (type(other), type(other.layers[0])) == (Net, Layer)
        assert other.head.weight is other.embed.weight
        # By torch.compile, and by the wrapper that importing Lightning puts around it.
        added = {"_is_torch_compile", "_compile_kwargs"}
        for module, expected in zip(other.modules(), plain.modules(), strict=True):
            assert type(module) is type(expected)
            assert vars(module).keys() - added == vars(expected).keys()
        flags = [(type(p), p.requires_grad) for p in other.parameters()]
        assert flags == [(nn.Parameter, p.requires_grad) for p in plain.parameters()]
        assert_close(other.state_dict(), plain.state_dict())
        assert_close(other(batch(0)), plain(batch(0)))
    assert_descends_alike(back, plain)


def a_fault_on_one_rank_raises_on_all(model, plain):
    """For sharded weights only."""
    name, last = "layers.0.up.weight", bm.rank() == bm.world_size() - 1
    with pytest.raises(ValueError, match=r"expected shape \(11, 7\), found \(7, 11\). Transpose"):
        bm.write(model, name, torch.ones((7, 11) if last else (11, 7)))
    with pytest.raises(ValueError, match="same values on every rank"):
        bm.write(model, name, torch.full((11, 7), float(last)))
    with pytest.raises(KeyError, match="missing from the state"):
        bm.load_full_state_dict(model, {} if last else plain.state_dict())
    with pytest.raises(ValueError, match="same calls in the same order"):
        bm.read(model, name) if last else bm.full_state_dict(model)
    assert_same_state(model, plain, **EXACT)


def parallelize_refuses_the_backend_but_not_a_plain_model(backend):
    """For a backend that has no tensor-parallel groups to offer."""
    plain = handwritten.model("flat").float()
    model = bm.convert(copy.deepcopy(plain), to=backend)
    before = bm.full_state_dict(model)
    with pytest.raises(NotImplementedError, match=f"cannot shard a model on backend '{backend}'"):
        parallelize(model, tp=2)
    assert bm.detect(model) == backend
    assert_close(bm.full_state_dict(model), before, **EXACT)
    assert_close(parallelize(copy.deepcopy(plain), tp=2)(batch(0)), plain(batch(0)))
