"""Hybrid sharding and plain replication, beside one process."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.integrations.transformers import from_pretrained
from backendmap.model.storage import to_local
from backendmap.parallel import parallelize
from tests.parallel.test_paths import PATHS, on_paths, routed
from tests.support import models, precision
from tests.support.habits import assert_steps_alike, backward_alike, llama, sgd, sharded
from tests.support.oracle import assert_layouts_are_true, assert_same_state
from tests.support.precision import on_layouts_quick_on

HYBRID, WITH_TP, WITH_CP = {"dp": 4}, {"tp": 2, "dp": 2}, {"cp": 2, "dp": 2}
ALL = "dp", HYBRID, WITH_TP, WITH_CP


def stored_elements(model):
    return sum(to_local(param, param).numel() for param in model.parameters())


def torchs_clipping(model):
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm


@on_layouts_quick_on(["hf-dp4", "hf-tp2-dp2", "bmt-dp4"], *ALL)
def test_two_copies_train_as_one_process(layout):
    model = sharded(plain := llama(), **layout, dp_replicate=2)
    if "tp" not in layout:
        total = bm.average(stored_elements(model)) * bm.world_size()
        assert total == 2 * stored_elements(plain)
    assert_layouts_are_true(model, plain)
    backward_alike(model, plain, 2)  # It accumulates into the first step.
    assert_close(bm.clip_grad_norm_(model, 0.1), nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
    assert_steps_alike(model, plain, before_step=torchs_clipping)
    name, values = "model.layers.1.mlp.up_proj.weight", torch.arange(29 * 24).view(29, 24) / 1e3
    for each in (model, plain):
        bm.write(each, name, values.double())
    assert_close(bm.read(model, name).cpu(), values.double())
    optimizers = [bm.optimizer(model, torch.optim.AdamW), torch.optim.AdamW(plain.parameters())]
    assert_steps_alike(model, plain, optimizers=optimizers, steps=1)
    assert_same_state(bm.convert(model, to="hf"), plain)


@on_layouts_quick_on([], HYBRID)
def test_a_checkpoint_moves_between_any_numbers_of_copies(layout, tmp_path):
    plain = llama()
    theirs = torch.optim.AdamW(plain.parameters())
    for step, copies in enumerate((2, 4, 1, 2)):
        model = sharded(llama(), **layout, dp_replicate=copies)
        ours = bm.optimizer(model, torch.optim.AdamW)
        if step:
            checkpoint.load(tmp_path, model, ours)
        assert_steps_alike(model, plain, optimizers=[ours, theirs], steps=1)
        checkpoint.save(tmp_path, model, ours)
        files = map(load_file, tmp_path.glob("*.safetensors"))
        weights = (t for file in files for key, t in file.items() if key.startswith("model/"))
        assert sum(map(torch.numel, weights)) == stored_elements(plain)
        bm.average(0)


@on_layouts_quick_on([], HYBRID, WITH_TP)
def test_a_deep_copy_and_adapters_train(layout):
    plain = llama()
    model = copy.deepcopy(sharded(plain, **layout, dp_replicate=2))
    assert "dp_replicate=2" in repr(bm.parallel_dims(model))
    for each in (model, plain):
        adapters.add_lora(each, r=2, seed=0, also_train=["model.layers.0.input_layernorm"])
    assert_steps_alike(model, plain)
    assert_same_state(adapters.merge(model), adapters.merge(plain))


@on_layouts_quick_on([], "dp", HYBRID)
def test_replicas_on_different_paths_train_as_one_process(layout):
    plain = routed()
    model = sharded(plain, **layout, dp_replicate=2, find_unused_parameters=True)
    optimizers = sgd(model, plain)
    for paths in PATHS:
        backward_alike(model, plain, 1, on_paths(*paths, paths[2]))
        assert_steps_alike(model, plain, on_paths(*paths, paths[0]), optimizers, steps=1)


@on_layouts_quick_on([], *ALL)
@pytest.mark.parametrize("name", precision.DTYPES)
def test_mixed_precision_is_as_close_to_float32(layout, name):
    model = sharded(plain := precision.llama(), **layout, dp_replicate=2, precision=name)
    precision.assert_as_close_as_autocast(model, plain, name)


@on_layouts_quick_on([], HYBRID, WITH_TP)
def test_from_pretrained_fills_each_copy_of_the_master_weights(layout, tmp_path):
    plain, backend = precision.llama(), bm.parallel_dims(nn.Identity()).backend
    if bm.rank() == 0:
        plain.save_pretrained(tmp_path)
    bm.average(0)
    options = {"dp_replicate": 2, "precision": "bf16-mixed"}
    model = from_pretrained(tmp_path, backend, **layout, **options).train()
    assert_layouts_are_true(model, plain)
    precision.assert_as_close_as_autocast(model, plain, "bf16-mixed")


@on_layouts_quick_on(["hf-dp2", "bmt-dp2"], "dp")
def test_copies_that_differ_raise_at_the_first_call(layout):
    model = parallelize(models.net(), **layout, dp_replicate=2)
    bm.write(model, "layers.1.up.weight", torch.full((11, 7), 1.0 + bm.rank()).double())
    with pytest.raises(ValueError, match=r"copies of the weights differ.*load_full_state_dict"):
        model(models.batch(0))
    bm.load_full_state_dict(model, models.net().state_dict())
    assert_close(model(models.batch(0)), models.net()(models.batch(0)))


@pytest.mark.parametrize(
    ("copies", "message"), [(2, "dp_replicate that divides dp=1"), (0, "integer"), (1.0, "integer")]
)
def test_a_number_of_copies_that_does_not_fit_is_refused(copies, message):
    with pytest.raises(ValueError, match=message):
        parallelize(nn.Linear(2, 2), dp_replicate=copies)
