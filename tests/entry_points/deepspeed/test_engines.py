"""Models that the user's own DeepSpeed engine runs."""

import deepspeed
import pytest
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.parallel import parallelize
from tests.entry_points.deepspeed.native import engine
from tests.support import adapted, models, saved
from tests.support.oracle import assert_same_state
from tests.support.processes import python_without
from tests.support.ranks import on_ranks


def net():
    model = models.net(torch.float32)
    del model.layers[1].spare  # An engine gives it a zero gradient.
    return model


def step(running, plain, number):
    running.backward(models.net_loss(running, models.mine(models.batch(number))))
    running.step()
    models.net_loss(plain, models.batch(number)).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    plain.zero_grad()


@on_ranks("deepspeed", 2)
def test_a_weight_that_looks_empty_has_its_logical_shape():
    with deepspeed.zero.Init(dtype=torch.float32, mem_efficient_linear=False):
        model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))
    assert [p.numel() for p in model.parameters()] == [0] * 4
    facts = bm.describe(model[0])
    assert (facts.backend, facts.in_features, facts.out_features) == ("deepspeed", 3, 5)
    state = bm.full_state_dict(model)
    assert [tuple(t.shape) for t in state.values()] == [(5, 3), (5,), (1, 5), (1,)]
    with deepspeed.zero.GatheredParameters(model.parameters()):
        assert_close(state, model.state_dict(), rtol=0, atol=0, check_device=False)


@on_ranks("deepspeed", 2)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"zero": {"stage3_param_persistence_threshold": 0}},
        {"stage": 2},
        {"stage": 1},
        {"stage": 2, "zero": {"round_robin_gradients": True}},
    ],
    ids=str,
)
def test_a_write_outlasts_the_engines_next_step_and_the_model_comes_back(settings):
    running, plain = engine(net(), **settings), net()
    assert bm.detect(running) == "deepspeed"
    step(running, plain, 0)
    assert_same_state(running, plain)
    with torch.no_grad():
        for parameter in plain.parameters():
            parameter.uniform_(-0.5, 0.5)
    bm.load_full_state_dict(running, plain.state_dict())
    step(running, plain, 1)
    assert_same_state(running, plain)
    for part in (running, running.module.norm):
        with pytest.raises(NotImplementedError, match=r"Train with its backward\(\) and step"):
            bm.optimizer(part, torch.optim.SGD, lr=0.1)

    back = bm.convert(running, to="hf")
    assert (type(back), bm.detect(back)) == (models.Net, "hf")
    assert [vars(m).keys() for m in back.modules()] == [vars(m).keys() for m in plain.modules()]
    assert_close(back(models.batch(2)), plain(models.batch(2)))


@on_ranks("deepspeed", 2)
@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 0},
        {"stage": 1, "data_types": {"grad_accum_dtype": "fp32"}},
        {"stage": 2, "zero": {"round_robin_gradients": True}},
        {"stage": 3},
    ],
    ids=str,
)
def test_a_write_to_one_layer_reaches_its_float32_copy(settings):
    model = net().bfloat16()
    running = engine(model, lr=0.0, bf16={"enabled": True}, **settings)
    engine(nn.Linear(1, 1))  # DeepSpeed itself remembers only the latest engine's parameters.
    expected = bm.full_state_dict(model)
    expected["layers.1.up.weight"] = torch.arange(77.0).view(11, 7).bfloat16() / 128
    bm.write(model.layers[1].up, "weight", expected["layers.1.up.weight"])
    running.backward(models.net_loss(running, models.batch(0)))
    running.step()
    assert_close(bm.full_state_dict(running), expected, rtol=0, atol=0)


@on_ranks("deepspeed", 2)
def test_a_write_inside_a_gather_is_kept():
    layer = engine(nn.Linear(3, 5)).module
    for modifier, value in [(None, 1.0), (0, 2.0)]:
        with deepspeed.zero.GatheredParameters(layer.weight, modifier_rank=modifier):
            bm.write(layer, "weight", torch.full((5, 3), value))
        assert bm.read(layer).unique().tolist() == [value]


@on_ranks("deepspeed", 2)
def test_an_engine_takes_a_converted_model_only_before_it_has_run():
    running, plain = engine(bm.convert(net(), to="deepspeed")), net()
    step(running, plain, 0)
    assert_same_state(running, plain)
    with pytest.raises(NotImplementedError, match="engine runs this model"):
        bm.convert(running, to="deepspeed")

    model = bm.convert(net(), to="deepspeed")
    model(models.batch(0))
    with pytest.raises(RuntimeError, match="hooks twice"):
        engine(model)(models.batch(0))


@on_ranks("deepspeed", 2)
@pytest.mark.parametrize("stage", [None, 0, 2])
def test_experts_are_refused_only_if_the_ranks_hold_different_ones(stage):
    def mixture(ep_size):
        model = MoE(3, nn.Linear(3, 3), num_experts=2, ep_size=ep_size)
        groups = split_params_into_different_moe_groups_for_optimizer(
            {"params": list(model.parameters()), "name": "all"}
        )
        return model if stage is None else engine(model, stage=stage, params=groups)

    assert len(bm.full_state_dict(mixture(1))) == 5
    with pytest.raises(NotImplementedError, match=r"Linear\.weight is sharded by expert parallel"):
        bm.full_state_dict(mixture(2))


def recognised():
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    half = nn.Linear(3, 5).bfloat16()
    running = engine(half, stage=0, lr=0.0, bf16={"enabled": True})
    bm.write(half, "bias", torch.ones(5))
    running.backward(running(torch.ones(3).bfloat16()).sum())
    running.step()
    assert half.bias.tolist() == [1] * 5
    with deepspeed.zero.Init(dtype=torch.float32):
        layer = nn.Linear(3, 5)
    return bm.describe(layer).backend, tuple(bm.read(layer).shape)


def test_its_parameters_are_recognised_though_the_backend_was_never_named():
    assert bm.launch(recognised, 1, "hf", "cpu") == [("deepspeed", (5, 3))]


def initialize_a_tensor_parallel_model():
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    for stage in (0, 2, 3):
        model = parallelize(net(), tp=2, plan={"layers.*.up": "head"})
        with pytest.raises(ValueError, match=r"different shards of layers\.0\.up.*pass dp="):
            engine(model, stage=stage)
        assert_same_state(model, net())


def test_an_engine_refuses_a_tensor_parallel_model_and_leaves_its_shards():
    bm.launch(initialize_a_tensor_parallel_model, 2, "hf", "cpu")


def test_without_the_plugin_an_empty_weight_and_a_write_that_would_be_lost_are_refused(tmp_path):
    code = """
        import os, torch, deepspeed, backendmap as bm
        os.environ["LOCAL_RANK"] = "0"
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        bm.init("hf", "cpu")
        with deepspeed.zero.Init(dtype=torch.float32):
            layer = torch.nn.Linear(3, 5)
        try:
            bm.full_state_dict(layer)
        except NotImplementedError as error:
            print(error)
        for stage, dtype in ((0, torch.bfloat16), (1, torch.float32)):
            layer = torch.nn.Linear(3, 5, dtype=dtype)
            config = {"train_batch_size": 1, "bf16": {"enabled": not stage}}
            config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 100}
            adam = torch.optim.Adam(layer.parameters())
            deepspeed.initialize(model=layer, optimizer=adam, config=config)
            try:
                bm.write(layer, "bias", bm.read(layer, "bias"))
            except RuntimeError as error:
                print(error)
    """
    message = python_without(["backendmap_deepspeed"], tmp_path, code)
    assert "Linear.weight is partitioned by ZeRO-3" in message
    assert "Install the plugin backendmap-deepspeed" in message
    assert message.count("bias: A DeepSpeed engine would overwrite it") == 2


@on_ranks("deepspeed", 2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_load_outlasts_the_engines_next_step(tmp_path, stage):
    running, plain = engine(saved.scrambled(net()), stage=stage), net()
    running(models.batch(0))
    checkpoint.save(tmp_path, plain)
    checkpoint.load(tmp_path, running)
    step(running, plain, 0)
    checkpoint.save(tmp_path, running)
    assert_close(dict(checkpoint.read(tmp_path)), plain.cpu().state_dict())


@on_ranks("deepspeed", 2)
def test_a_lora_that_an_engine_trains_is_saved_in_full(tmp_path):
    running = engine(adapted.add_lora(net(), "up"))
    running.backward(models.net_loss(running, models.mine(models.batch(0))))
    running.step()
    adapters.save(running, tmp_path)
    found = adapters.load(net(), tmp_path)
    assert found.layers[0].up.lora_B.all()
    assert_close(found(models.batch(1)), running(models.batch(1)))
    with pytest.raises(NotImplementedError, match=r"before deepspeed\.initialize"):
        adapters.merge(running)
