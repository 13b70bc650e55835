"""PEFT's own wrappers, before and after `parallelize`, against PEFT in one process."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import backendmap as bm
from tests.support import models
from tests.support.oracle import assert_same_state, replica_share
from tests.support.planning import parallelize
from tests.support.ranks import on_ranks

ORDERS = pytest.mark.parametrize("order", ["before", "after"])
THOROUGH = pytest.mark.thorough
EVERYWHERE = r".*(_proj|embed_tokens|lm_head)"


def lora(**options):
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**defaults | options)


def transformer(name="llama"):
    model = models.transformer(name).double()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = len(module.weight) - 2
    return model


def add(model, config, seed=0, wrap=peft.get_peft_model):
    torch.manual_seed(seed)
    return wrap(model, copy.deepcopy(config)).eval()


def pair(config, order, base=None, wrap=peft.get_peft_model, **options):
    """The parallel model, in which each rank has drawn other values, and the one of one process."""
    base = transformer() if base is None else base
    plain, model = add(copy.deepcopy(base), config, wrap=wrap), copy.deepcopy(base)
    if order == "before":
        return parallelize(add(model, config, bm.rank(), wrap), **options), plain
    return add(parallelize(model, **options), config, bm.rank(), wrap), plain


def loss(model, ids):
    output = model(input_ids=ids).logits if hasattr(model, "config") else model(ids)
    return output.sin().mean()


def seq2seq_loss(model, ids):
    return model(input_ids=ids, decoder_input_ids=ids).logits.sin().mean()


def assert_same_loss(model, plain, loss=loss):
    assert_close(loss(model, models.batch(0)), loss(plain, models.batch(0)), rtol=1e-6, atol=1e-7)


def assert_trains_alike(model, plain, loss=loss):
    """Two steps of torch's own SGD, on weights that all ranks hold in full."""
    dims = bm.parallel_dims(model)
    share = replica_share(dims.size("tp", "cp"))
    optimizers = [OPT(model, torch.optim.SGD, lr=1), torch.optim.SGD(plain.parameters(), lr=1)]
    start = copy.deepcopy(plain.state_dict())
    for step in range(2):
        losses = []
        for each, ids in ((model, share(models.batch(step))), (plain, models.batch(step))):
            torch.manual_seed(step)
            losses.append(loss(each, ids))
            losses[-1].backward()
        assert_close(bm.average(losses[0]), losses[1].detach(), rtol=1e-6, atol=1e-7)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert any(not value.equal(start[name]) for name, value in plain.state_dict().items())
    assert_same_state(model, plain, rtol=1e-5, atol=1e-6)


OPT = bm.optimizer


def assert_saves_alike(model, plain, folder):
    """Every rank writes to the same folder."""
    model.save_pretrained(folder / "ours")
    plain.save_pretrained(own := folder / str(bm.rank()))
    files = [load_file(each / "adapter_model.safetensors") for each in (folder / "ours", own)]
    assert_close(*files, rtol=1e-5, atol=1e-6)


def assert_merges_alike(model, plain, loss=loss):
    for each in (model, plain):
        each.merge_adapter()
    assert_same_state(model, plain, rtol=1e-5, atol=1e-6)
    with model.disable_adapter(), plain.disable_adapter():
        # PEFT unmerges layer by layer, so a tied weight is right only in the second call.
        loss(plain, models.batch(0))
        assert_same_loss(model, plain, loss)
    assert_same_loss(model, plain, loss)
    assert_same_loss(model.merge_and_unload(), plain.merge_and_unload(), loss)


def assert_all_alike(model, plain, folder, loss=loss):
    assert_trains_alike(model, plain, loss)
    assert_saves_alike(model, plain, folder)
    assert_merges_alike(model, plain, loss)


@on_ranks("hf", 2)
@ORDERS
def test_lora_trains_and_saves_on_a_base_that_is_sharded_as_without_it(order, tmp_path):
    model, plain = pair(lora(task_type="CAUSAL_LM", init_lora_weights=True), order, tp=2)
    bare = dict(parallelize(transformer(), tp=2).named_parameters())
    for name, parameter in model.get_base_model().named_parameters():
        full = plain.get_base_model().get_parameter(name)
        assert parameter.shape == bare.get(name.replace(".base_layer", ""), full).shape
    assert_trains_alike(model, plain, models.transformer_loss)
    if bm.rank() == 1:
        assert_saves_alike(model, plain, tmp_path)


CASES = {
    "everywhere": ("llama", lora(target_modules=EVERYWHERE)),
    "conv1d": ("gpt2", lora(fan_in_fan_out=True, bias="all", lora_bias=True)),
    "dora": ("llama", lora(target_modules=EVERYWHERE, use_dora=True)),
    "pissa": ("gpt2", lora(fan_in_fan_out=True, init_lora_weights="pissa_niter_2")),
    "copies": (
        "llama",
        lora(
            target_modules=["q_proj", "up_proj"],
            modules_to_save=["k_proj", "o_proj", "1.mlp", "embed_tokens", "lm_head", "norm"],
        ),
    ),
    "ia3": ("llama", peft.IA3Config(init_ia3_weights=False)),
    "experts": (
        "mixtral",
        lora(target_modules=["q_proj"], target_parameters=["experts.down_proj"]),
    ),
}


def assert_case(case, order, folder, **sizes):
    name, config = CASES[case]
    base = transformer(name).float() if case == "pissa" else transformer(name)
    assert_all_alike(*pair(config, order, base, **sizes), folder)


@on_ranks("hf", 3)
@ORDERS
@pytest.mark.parametrize("case", CASES)
def test_adapters_follow_tensor_parallel_layers(case, order, tmp_path):
    assert_case(case, order, tmp_path, tp=3)


@on_ranks("hf", 2)
@ORDERS
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("axis", ["dp", "cp"])
def test_adapters_follow_other_layouts(axis, case, order, tmp_path):
    assert_case(case, order, tmp_path, **{axis: 2})


@on_ranks("bmt", 2)
@ORDERS
@pytest.mark.parametrize("case", CASES)
def test_adapters_follow_bmtrain(case, order, tmp_path):
    assert_case(case, order, tmp_path, dp=2)
