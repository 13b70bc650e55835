"""`parallelize(precision=...)` beside float32, and beside one process under autocast."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint as recomputed

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.optim.precision import get_precision
from backendmap.parallel import parallelize
from tests.support import models
from tests.support.habits import batches, next_token_loss, sharded
from tests.support.oracle import assert_same_state
from tests.support.precision import (
    DTYPES,
    PAIRS,
    assert_as_close_as_autocast,
    float_loss,
    llama,
    on_layouts_quick_on,
    train,
)
from tests.support.ranks import on_ranks

BF16, FP16 = DTYPES
add_lora = partial(adapters.add_lora, r=2, seed=0)
each_precision = pytest.mark.parametrize("precision", DTYPES)
on_dp = on_layouts_quick_on(["hf-dp2", "bmt-dp2"], "dp")
thorough_on_each = on_layouts_quick_on([], "tp", "cp", "dp")


@on_layouts_quick_on(["hf-tp2", "hf-cp2", "hf-dp2", "bmt-dp2"], {"dp": 1}, "tp", "cp", "dp", *PAIRS)
@each_precision
def test_training_is_as_close_to_float32_as_one_process_under_autocast(layout, precision):
    model = sharded(plain := llama(), **layout, precision=precision)
    assert_as_close_as_autocast(model, plain, precision)


@on_layouts_quick_on([], "tp", "dp")
@pytest.mark.parametrize("name", ["gpt2", "mixtral", "bert", "t5"])
def test_other_architectures_are_as_close(layout, name):
    model = sharded(plain := models.transformer(name), **layout, precision=BF16)
    assert_as_close_as_autocast(model, plain, BF16, models.transformer_loss)


@each_precision
def test_one_process_needs_no_backend_and_computes_what_autocast_does(precision):
    plain, ids = llama(), models.batch(0)
    model = parallelize(copy.deepcopy(plain), precision=precision)
    with torch.autocast("cpu", DTYPES[precision]):
        expected = plain(ids).logits
    assert_close(model(ids).logits, expected.float(), rtol=0, atol=0)
    assert_as_close_as_autocast(model, plain, precision)


@on_dp
def test_a_bf16_model_gets_masters_that_keep_small_steps_and_converts_back(layout):
    plain = llama().bfloat16()
    plain.model.layers[0].requires_grad_(False)
    model, plain = sharded(plain, **layout, precision=BF16), plain.float()
    assert_same_state(model, plain, rtol=0, atol=0, check_dtype=False)
    assert bm.read(model, "model.layers.0.mlp.up_proj.weight").dtype == torch.bfloat16
    optimizer = bm.optimizer(model, torch.optim.SGD, lr=1e-5)
    float_loss(model, models.batch(0)).backward()
    optimizer.step()
    model = bm.convert(model, to="hf")
    # In bf16, a norm's weight near 1 would not have moved.
    assert 0 < (model.model.norm.weight - plain.model.norm.weight).abs().max() < 1e-5
    assert get_precision(model) is None
    plain.load_state_dict(model.state_dict())
    assert_close(model(models.batch(1)).logits, plain(models.batch(1)).logits, rtol=0, atol=0)


def add_peft(model):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


@on_layouts_quick_on([], "tp", "cp", "dp")
@pytest.mark.parametrize(
    ("add", "precision", "is_later"),
    [
        (add_lora, BF16, False),
        (add_lora, FP16, True),
        (add_peft, FP16, False),
        (add_peft, BF16, True),
    ],
)
def test_adapters_are_as_close(layout, precision, add, is_later):
    model = llama() if is_later else add(llama())
    model = sharded(model, **layout, precision=precision)
    assert_as_close_as_autocast(add(model) if is_later else model, add(llama()), precision)


@on_dp
def test_a_frozen_weight_gets_no_master_and_cannot_be_trained_without_one(layout):
    plain = adapters.add_lora(llama().bfloat16(), r=2, seed=0)
    model, ids = sharded(plain, **layout, precision=BF16), models.batch(0)
    assert_same_state(model, plain, rtol=0, atol=0)
    with torch.autocast(bm.device().type, torch.bfloat16):
        assert_close(model(ids).logits, plain(ids).logits.float(), rtol=0, atol=0)
    dict(model.named_parameters())["model.norm.weight"].requires_grad_()
    with pytest.raises(ValueError, match=r"model.norm.weight is torch.bfloat16.*Unfreeze"):
        torch.optim.SGD(model.parameters()).step()


def chunked_head_loss(model, ids):
    def piece(hidden, targets):
        logits = model.lm_head(hidden).float()
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    hidden = model.model(ids).last_hidden_state
    chunks = zip(hidden.chunk(2), ids.roll(1, 1).chunk(2), strict=True)
    return sum(recomputed(piece, *chunk, use_reentrant=False) for chunk in chunks)


def fused_head_loss(model, ids):
    hidden = model.model(ids).last_hidden_state
    logits = F.linear(hidden, model.lm_head.weight).float()
    return next_token_loss(logits, ids) + model.lm_head.weight.square().sum() / 10


@on_layouts_quick_on(["hf-dp2"], "tp", "cp", "dp")
@each_precision
@pytest.mark.parametrize("loss", [chunked_head_loss, fused_head_loss])
def test_the_body_and_the_head_can_be_used_apart(layout, precision, loss):
    model = sharded(plain := llama(), **layout, precision=precision)
    assert_as_close_as_autocast(model, plain, precision, loss)


@on_layouts_quick_on(["bmt-dp2"], "tp", "cp", "dp")
@each_precision
def test_activation_checkpointing_changes_no_bit(layout, precision):
    assert_recomputed_alike(layout, precision, use_reentrant=False)


@on_layouts_quick_on([], "tp", "dp")
@each_precision
def test_reentrant_checkpointing_changes_no_bit(layout, precision):
    assert_recomputed_alike(layout, precision, use_reentrant=True)


def assert_recomputed_alike(layout, precision, use_reentrant):
    model = sharded(llama(), **layout, precision=precision)
    twin = copy.deepcopy(model)
    assert get_precision(twin) == precision
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`gradient_checkpointing_enable` is deprecated")
        twin.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    shares, index = batches(model, 0)
    found, expected = (
        train(each, lambda _: [shares[index]], lambda *a: float_loss(*a) / 64)
        for each in (twin, model)
    )
    assert not torch.equal(found["model.norm.weight"].cpu(), llama().model.norm.weight.cpu())
    assert_close(found, expected, rtol=0, atol=0)


@thorough_on_each
def test_generate_runs_under_autocast(layout):
    plain, ids = llama().eval(), models.batch(0)[:2]
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    model = sharded(plain, **layout, precision=BF16)
    (logits,) = model.generate(ids, pad_token_id=0, **options).logits
    assert_close(logits, logits.bfloat16().float(), rtol=0, atol=0)
    assert_close(logits, plain(ids).logits[:, -1], rtol=0, atol=0.02)
    assert model.generate(ids, pad_token_id=0, min_new_tokens=3, max_new_tokens=3).shape == (2, 8)


@on_layouts_quick_on([], {"dp": 1}, "tp", "dp")
def test_a_meta_model_is_loaded_into_its_masters(layout, tmp_path):
    checkpoint.save(tmp_path, plain := llama())
    with torch.device("meta"):
        model = type(plain)(plain.config).bfloat16()
    model = parallelize(model, **layout, precision=BF16)
    checkpoint.load(tmp_path, model)
    if (backend := bm.parallel_dims(model).backend) != "hf":
        model = bm.convert(model, to=backend)
    assert_same_state(model, plain, rtol=0, atol=0)
    assert_as_close_as_autocast(model, plain, BF16)


@on_dp
def test_the_state_dict_and_read_are_not_rounded(layout):
    model = sharded(plain := llama(), **layout, precision=BF16)
    model(models.batch(0))
    assert torch.equal(bm.read(model.lm_head, "weight").cpu(), plain.lm_head.weight.cpu())
    model.load_state_dict(model.state_dict())
    assert_same_state(model, plain, rtol=0, atol=0)


@on_layouts_quick_on([], "tp", backends=["hf"])
def test_a_compiled_model_is_as_close(layout):
    model = sharded(plain := llama(), **layout, precision=FP16)
    torch.compiler.reset()
    assert_as_close_as_autocast(torch.compile(model, backend="aot_eager"), plain, FP16)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate = nn.BatchNorm1d(4), nn.Linear(4, 4)

    def forward(self, x):
        return recomputed(self.compute, self.norm(x), use_reentrant=False)

    def compute(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.gate(x).tanh()


def test_code_that_turns_autocast_off_stays_in_float32_and_statistics_follow_the_masters():
    plain, x = Gated().bfloat16(), torch.randn(3, 4)
    model, plain = parallelize(copy.deepcopy(plain), precision=BF16), plain.float()
    for each in (model, plain):
        each(x).square().sum().backward()
    assert_close(model.norm.weight.grad, plain.norm.weight.grad, rtol=0, atol=0)
    assert_same_state(model, plain, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16", "16-mixed", torch.bfloat16, 32, ["bf16-mixed"], ""])
def test_an_unknown_precision_is_refused_with_the_choices(precision):
    with pytest.raises(ValueError, match='"bf16-mixed", "fp16-mixed", "32-true" or None'):
        parallelize(nn.Linear(2, 2), precision=precision)


def test_full_precision_changes_nothing_and_float64_is_refused():
    model = parallelize(nn.Linear(2, 2).double(), precision="32-true")
    assert get_precision(model) is None
    with pytest.raises(ValueError, match=r"weight is float64.*model.float\(\)"):
        parallelize(model, precision=BF16)


@on_ranks("hf", 2)
def test_ranks_with_different_precisions_raise_before_anything_changes():
    model = nn.Linear(2, 2).bfloat16()
    with pytest.raises(ValueError, match="same model, sizes and plan"):
        parallelize(model, dp=2, precision=[BF16, None][bm.rank()])
    assert model.weight.dtype == torch.bfloat16
