"""DoRA, trained tokens and copies on other backends' layers, against PEFT on native ones."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from tests.adapters.test_sharded_options import by_peft
from tests.support import models
from tests.support.oracle import replica_share
from tests.support.pairs import same_batch
from tests.support.ranks import on_ranks

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.filterwarnings("ignore::backendmap.LossyWriteWarning"),
]
CLOSE = {"rtol": 1e-5, "atol": 1e-5}
DORA = {"target_modules": ["1", "3"], "use_dora": True}
REPLACING = {
    "target_modules": ["1"],
    "trainable_token_indices": {"0": [12, 3]},
    "modules_to_save": ["3"],
}


def net():
    torch.manual_seed(0)
    layers = nn.Embedding(14, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 14)
    return nn.Sequential(*layers).to(bm.device())


def assert_follows_peft(model, plain, folder, options, share=models.mine, *, merges=True):
    plain.load_state_dict(bm.full_state_dict(model))
    plain = by_peft(plain, folder, **options)
    adapters.load(model, folder, "a")
    ids = models.batch(0)
    optimizers = (
        bm.optimizer(model, torch.optim.SGD, lr=0.5),
        torch.optim.SGD(plain.parameters(), lr=0.5),
    )
    for each, rows, optimizer in zip((model, plain), (share(ids), ids), optimizers, strict=True):
        models.net_loss(each, rows).backward()
        optimizer.step()
    with torch.no_grad():
        assert_close(model(ids), plain(ids), **CLOSE)
        if merges:
            assert_close(adapters.merge(model)(ids), plain(ids), **CLOSE)


@on_ranks("deepspeed", 2)
@pytest.mark.parametrize("options", [DORA, REPLACING])
def test_deepspeed(tmp_path, options):
    assert_follows_peft(bm.convert(net(), "deepspeed"), net(), tmp_path, options)


@on_ranks("deepspeed", 2)
@pytest.mark.parametrize("options", [DORA, REPLACING])
def test_an_engine_of_deepspeed(tmp_path, options):
    from tests.entry_points.deepspeed.native import engine

    plain, ids = by_peft(net(), tmp_path, **options), models.batch(0)
    running = engine(
        adapters.load(net(), tmp_path, "a"), zero={"stage3_param_persistence_threshold": 0}
    )
    running.backward(models.net_loss(running, models.mine(ids)))
    running.step()
    models.net_loss(plain, ids).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert_close(running(ids), plain(ids), **CLOSE)


@on_ranks("megatron", 2, tp_size=2)
def test_megatron(tmp_path):
    model = bm.convert(net(), "megatron")
    by_peft(net(), tmp_path / "refused", **REPLACING)
    with pytest.raises(ValueError, match=r"trainable_token_indices is for 0, but"):
        adapters.load(model, tmp_path / "refused")
    assert_follows_peft(model, net(), tmp_path, DORA, same_batch)


@on_ranks("hf", 2)
@pytest.mark.parametrize("order", ["before", "after"])
def test_dora_on_quantised_weights(tmp_path, order):
    model, plain = bm.convert(net(), "bitsandbytes"), net()
    if order == "after":
        assert_follows_peft(model, plain, tmp_path, DORA, merges=False)
        return
    plain.load_state_dict(bm.full_state_dict(model))
    plain, ids = by_peft(plain, tmp_path, **DORA), models.batch(0)
    assert_close(
        bm.convert(adapters.load(net(), tmp_path), "bitsandbytes")(ids), plain(ids), **CLOSE
    )


@on_ranks("bmt", 4, tp_size=2)
@pytest.mark.parametrize("in_block", [False, True])
def test_bmtrains_own_parallel_layers(tmp_path, in_block):
    from tests.backends.bmt.test_tensor_parallel import pair

    model, plain = pair({"gather_input": False}, {"all_reduce_output": True}, in_block)
    options = {"target_modules": ["1.0", "1.2"], "use_dora": True}
    assert_follows_peft(model, plain, tmp_path, options, replica_share(2))


@on_ranks("bmt", 2)
def test_dora_on_a_layer_that_scales_its_weight():
    from model_center.layer import Linear

    from tests.backends.bmt.test_native import randomised

    layer = randomised(Linear(4, 3, length_scale=True, dtype=torch.float64))
    x = torch.eye(4, dtype=torch.float64, device=bm.device())
    weight = layer(x).T.detach()
    adapters.add_lora(layer, r=2, alpha=2, use_dora=True)
    assert_close(bm.read(layer, "lora_magnitude_vector"), weight.norm(dim=1), check_device=False)
    bm.write(layer, "lora_B", torch.ones(3, 2))
    adapted = weight + bm.read(layer, "lora_A").sum(0).to(weight)
    expected = (adapted * (weight.norm(dim=1) / adapted.norm(dim=1))[:, None]).T
    assert_close(layer(x), expected)
    assert_close(adapters.merge(layer)(x), expected)
