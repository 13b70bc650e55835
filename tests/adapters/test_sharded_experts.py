"""LoRA on experts in each layout, ours and PEFT's own, against PEFT in one process."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from tests.adapters import with_peft
from tests.adapters.test_experts import EXPERTS, add_lora, mixture
from tests.integrations import test_peft as theirs
from tests.support import adapted, mixtures, models
from tests.support.oracle import assert_descends_alike, replica_share
from tests.support.planning import parallelize
from tests.support.ranks import on_ranks

CLOSE = {"rtol": 1e-5, "atol": 1e-6}
ROUTERS = {"mixtral": "gate.weight", "gpt_oss": "router.weight"}


def build(layout):
    return mixture("gpt_oss" if "gpt_oss" in layout else "mixtral").double()


def made(base, add, layout, **options):
    """A layout's other words are flags: with "before", the adapter precedes `parallelize`."""
    options |= {axis: layout[axis] for axis in ("tp", "cp", "dp", "ep") if axis in layout}
    options |= {"sequence_parallel": "sequence" in layout}
    model = copy.deepcopy(base)
    if "before" in layout:
        return parallelize(add(model), **options)
    return add(parallelize(model, **options))


def assert_same_output(model, plain):
    ids = models.batch(0)
    assert_close(model(input_ids=ids).logits, plain(input_ids=ids).logits, **CLOSE)


def assert_trains_alike(model, plain):
    """Two clipped steps of SGD, with activation checkpointing."""
    share = replica_share(bm.parallel_dims(model).size("tp", "cp"))
    optimizers = [
        bm.optimizer(model, torch.optim.SGD, lr=100),
        torch.optim.SGD(plain.parameters(), lr=100),
    ]
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    for ids in map(models.batch, range(2)):
        theirs.loss(model, share(ids)).backward()
        theirs.loss(plain, ids).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 1e-3)
        assert_close(bm.clip_grad_norm_(model, 1e-3), norm, **CLOSE)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    model.eval()


def assert_same_merged(model, plain):
    # PEFT's forward pass changes the order of the parameters.
    expected = dict(plain.merge_and_unload().state_dict())
    assert_close(bm.full_state_dict(model), expected, check_device=False, **CLOSE)
    assert_same_output(model, plain)


@mixtures.on_ep(
    "hf tp=2",
    "hf dp=2 ep=2 before=1 gpt_oss=1",
    thorough=[
        "hf tp=3 before=1 gpt_oss=1",
        "hf tp=2 before=1 sequence=1",
        "hf tp=2 ep=2",
        "hf dp=2",
        "hf cp=2 before=1",
        "hf cp=2 ep=2",
        "hf dp=4 ep=2",
        "hf dp=2 tp=2 ep=4 before=1",
        "bmt dp=2 ep=2",
        "bmt dp=4 ep=2 before=1",
        "bmt dp=2 tp=2 gpt_oss=1",
    ],
)
def test_fused_experts_train_save_and_unload_as_under_peft(layout, tmp_path):
    base = build(layout)
    parameters = [*EXPERTS, ROUTERS[base.config.model_type]]
    model = made(base, lambda each: add_lora(each, "q_proj", parameters), layout)
    model.save_pretrained(tmp_path / "start")
    plain = with_peft.load(base, tmp_path / "start")
    if "ep" in layout:
        assert len(model.model.layers[0].mlp.experts._parameters["lora_A_down_proj"]) < 5
    assert_trains_alike(model, plain)
    adapters.save(model, tmp_path / "ours")
    plain.save_pretrained(own := tmp_path / str(bm.rank()))
    files = [load_file(each / "adapter_model.safetensors") for each in (tmp_path / "ours", own)]
    assert_close(*files, **CLOSE)
    checkpoint.save(tmp_path / "checkpoint", model)
    checkpoint.load(tmp_path / "checkpoint", alone := add_lora(build(layout), "q_proj", parameters))
    assert_same_output(alone, plain)
    with adapters.disable_adapter(model):
        assert_same_output(model, base)
    assert_same_output(adapters.remove(model), base)
    assert_same_output(adapters.load(model, tmp_path / "ours"), plain)
    assert_same_merged(adapters.merge(model), plain)


@mixtures.on_ep(
    "hf tp=2 before=1",
    "hf dp=2 ep=2",
    thorough=[
        "hf tp=3 gpt_oss=1",
        "hf tp=2 sequence=1",
        "hf tp=2 ep=2 before=1 gpt_oss=1",
        "hf dp=2 before=1",
        "hf cp=2",
        "hf cp=2 ep=2 before=1",
        "hf dp=4 ep=2 before=1",
        "bmt dp=4 ep=2",
        "bmt dp=2 tp=2 before=1",
    ],
)
def test_pefts_own_wrappers_follow_fused_experts(layout, tmp_path):
    base = build(layout)
    config = theirs.lora(target_parameters=[*EXPERTS, ROUTERS["gpt_oss"]] * ("gpt_oss" in layout))
    plain = theirs.add(copy.deepcopy(base), config)
    model = made(base, lambda each: theirs.add(each, config, bm.rank()), layout)
    assert any("experts.base_layer.lora_A" in name for name, _ in model.named_parameters())
    assert_trains_alike(model, plain)
    theirs.assert_saves_alike(model, plain, tmp_path)
    with model.disable_adapter():
        assert_same_output(model, base)
    assert_same_merged(model.merge_and_unload(), plain)


def listed():
    """No token goes to the last expert."""
    model = mixtures.toy("list")
    for layer in (*model.layers, model.last):
        layer.router.bias.data[-1] = -30
    return model


def made_listed(add, layout):
    return made(listed(), add, layout, example_inputs=mixtures.toy_inputs())


@mixtures.on_ep(
    "hf dp=2 ep=2",
    thorough=["hf tp=2", "hf tp=2 ep=2 before=1", "hf dp=4 ep=2 before=1", "bmt dp=2 ep=2"],
)
def test_a_list_of_experts_takes_a_lora_on_each_linear(layout, tmp_path):
    model, plain = made_listed(adapted.add_lora, layout), listed()
    if "ep" in layout:
        assert sum(bool(each[0]._parameters["lora_A"].numel()) for each in model.last.experts) < 5
    adapted.assert_trains_alike(model, plain, share=replica_share(layout.get("tp", 1)))
    adapters.save(model, tmp_path)
    expected = plain(ids := models.batch(0))
    assert_close(with_peft.load(listed(), tmp_path)(ids), expected)
    assert_close(adapters.remove(model)(ids), listed()(ids))
    assert_close(adapters.load(model, tmp_path)(ids), expected)
    assert_close(adapters.merge(model)(ids), expected)


@mixtures.on_ep(
    "hf dp=2 ep=2",
    thorough=[
        "hf tp=2 before=1",
        "hf tp=2 ep=2 before=1 dora=1",
        "hf dp=4 ep=2 before=1",
        "bmt dp=2 ep=2",
    ],
)
def test_pefts_own_lora_follows_a_list_of_experts(layout, tmp_path):
    config = theirs.lora(use_dora="dora" in layout)
    model = made_listed(lambda each: theirs.add(each, config, bm.rank()), layout)
    plain = theirs.add(listed(), config)
    theirs.assert_trains_alike(model, plain)
    theirs.assert_saves_alike(model, plain, tmp_path)
    for each in (model, plain):
        each.load_adapter(tmp_path / str(bm.rank()), "second", torch_device="cpu")
        each.set_adapter("second")
    theirs.assert_trains_alike(model, plain)
    theirs.assert_merges_alike(model, plain)


@on_ranks("hf", 2)
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            peft.IA3Config(target_modules=["experts.0.0"], feedforward_modules=[]),
            "only a LoRA on a linear",
        ),
        (
            theirs.lora(target_modules=["router"], modules_to_save=["experts.0.0"]),
            "only a LoRA on a",
        ),
        (
            theirs.lora(target_modules=[], target_parameters=["experts.0.0.weight"]),
            "in target_modules",
        ),
    ],
    ids=["ia3", "copy", "parameter"],
)
def test_other_wrappers_in_a_list_of_experts_are_refused_under_ep(config, message):
    model = made_listed(lambda each: each, {"dp": 2, "ep": 2})
    with pytest.raises(NotImplementedError, match=rf"experts\.0\.0.*{message}"):
        theirs.add(model, config)
    assert_close(model(models.batch(0)), listed()(models.batch(0)))


def stacked():
    """Of 4 ranks, 2 get no expert."""
    return mixtures.toy("stacked", count=2, top_k=1)


@mixtures.on_ep(thorough=["hf tp=2", "hf dp=4 ep=4 before=1", "hf dp=4 ep=4", "bmt dp=4 ep=4"])
def test_the_adapter_of_a_users_own_experts_follows_copies_and_conversion(layout):
    def add(model):
        return add_lora(model, [], ["experts.up", "experts.down"])

    model, plain = (
        made(stacked(), add, layout, example_inputs=mixtures.toy_inputs()),
        add(stacked()),
    )
    share = replica_share(layout.get("tp", 1))
    assert_descends_alike(model, plain, share=share)
    clone, plain_clone = copy.deepcopy(model), copy.deepcopy(plain)
    assert_descends_alike(clone, plain_clone, share=share)
    assert_close(bm.convert(model, to="hf").state_dict(), plain.state_dict())
    assert_close(model(models.batch(0)), plain(models.batch(0)))


@mixtures.on_ep(thorough=["hf dp=2 ep=2", "hf tp=2 before=1"])
def test_in_mixed_precision_the_factors_stay_in_float32(layout):
    base = mixture().bfloat16().requires_grad_(False)
    model, plain = (
        made(base, add_lora, layout, precision="bf16-mixed"),
        add_lora(copy.deepcopy(base)),
    )
    ids = models.batch(0)
    theirs.loss(model, ids).backward()
    with torch.autocast(bm.device().type, torch.bfloat16):
        plain(ids).logits.float().sin().mean().backward()
    norms = bm.clip_grad_norm_(model, 1e9), nn.utils.clip_grad_norm_(plain.parameters(), 1e9)
    assert_close(*norms, rtol=0.05, atol=0)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}


@mixtures.on_ep(thorough=["hf tp=2 before=1"])
def test_pefts_wrappers_on_experts_are_right_where_they_are_planned_as_code(layout):
    """With trainable tokens, `parallelize` cannot take the wrappers off."""
    config = theirs.lora(trainable_token_indices=[1, 2])
    plain = theirs.add(build(layout), config)
    inputs = {"input_ids": models.batch(0)}
    model = made(
        build(layout), lambda each: theirs.add(each, config), layout, example_inputs=inputs
    )
    assert_trains_alike(model, plain)
    assert_same_output(model, plain)
