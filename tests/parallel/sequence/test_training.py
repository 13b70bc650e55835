"""Models with sequence parallelism, beside the plain ones in one process."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap.parallel import parallelize, verify
from backendmap.parallel.sequence.grad_sync import SPGradReducer
from backendmap.parallel.sequence.state import get_sp_state
from backendmap.parallel.sequence.tensor import is_sharded
from tests.support import habits, models
from tests.support.habits import assert_steps_alike, llama, lm_loss, on_layouts
from tests.support.oracle import assert_same_gradients, assert_same_state
from tests.support.ranks import on_ranks

sharded = partial(habits.sharded, sequence_parallel=True)
thorough = pytest.mark.thorough


def tokens(rows, length):
    return (torch.arange(rows * length) * 7 % 53).view(rows, length).to(bm.device())


def watch_norm(model):
    """Return a list that tells, for each call of the last norm, whether it ran on a shard."""
    norm, seen = model.model.norm, []
    forward = norm.forward
    norm.forward = lambda x: seen.append(is_sharded(x)) or forward(x)
    return seen


@on_ranks("hf", 2)
def test_any_number_of_tokens_gives_the_norms_their_gradients():
    plain = llama()
    model = sharded(plain, tp=2)
    seen = watch_norm(model)
    # The gradients add up over the passes.
    for shape in [(1, 7), (1, 1), (3, 5), (1, 2), (3, 1), (1, 24)]:
        found, expected = (each(tokens(*shape)).logits for each in (model, plain))
        assert_close(found, expected)
        for logits in (found, expected):
            logits.sin().sum().backward()
        # Llama's norms compute in float32.
        assert_same_gradients(model, plain, rtol=1e-5, atol=1e-5)
    assert seen == [True, False, True, True, True, True]


@on_layouts("tp", {"tp": 2, "cp": 2}, {"tp": 2, "dp": 2})
def test_training_equals_one_process(layout):
    plain = llama()
    model = sharded(plain, **layout)
    seen = watch_norm(model)
    assert_steps_alike(model, plain)
    assert seen == [True, True]


@on_ranks("hf", 2)
@pytest.mark.parametrize(
    "name", ["gpt2", *(pytest.param(n, marks=thorough) for n in ("bert", "t5", "mixtral"))]
)
def test_other_architectures_equal_one_process(name):
    plain = models.transformer(name).double()
    model = sharded(plain, tp=2)
    for each in (model, plain):
        models.transformer_loss(each, tokens(3, 7)).backward()
    assert_same_gradients(model, plain, rtol=1e-5, atol=1e-6)


@on_layouts("tp", {"tp": 2, "cp": 2}, {"tp": 2, "dp": 2})
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@thorough
def test_activation_checkpoints_change_nothing(layout, use_reentrant):
    plain = llama().train()
    plain.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model = sharded(plain, **layout)
    if use_reentrant and "cp" in layout and bm.parallel_dims(model).backend == "bmt":
        with pytest.raises(NotImplementedError, match="reentrant activation checkpoint"):
            lm_loss(model, tokens(2, 5))
        return
    assert_steps_alike(model, plain)

    # Returning the hidden states gathers the checkpoints' inputs before they are used again.
    def loss(each, ids, _):
        return sum(h.sin().mean() for h in each(ids, output_hidden_states=True).hidden_states)

    assert_steps_alike(model, plain, loss)


@on_ranks("hf", 2)
def test_generate_with_a_cache_equals_one_process():
    plain, options = llama(), {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    model = sharded(plain, tp=2)
    for ids in (tokens(1, 5), tokens(3, 1)):
        expected = plain.generate(ids, **options)
        assert_close(model.generate(ids, **options), expected)
        with torch.inference_mode():
            assert_close(model.generate(ids, **options), expected)


@on_layouts("tp", {"tp": 2, "dp": 2})
@thorough
def test_adapters_train_as_in_one_process(layout):
    plain = llama()
    model = sharded(plain, **layout)
    for each in (model, plain):
        adapters.add_lora(each, r=2, seed=0)
    assert_steps_alike(model, plain, steps=3)


@on_layouts("tp", {"tp": 2, "dp": 2})
@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16-mixed"])
@thorough
def test_mixed_precision_trains_as_without_the_option(layout, precision):
    plain = models.transformer("llama")
    model = sharded(plain, **layout, precision=precision)
    other = habits.sharded(plain, **layout, precision=precision)
    for each, optimizer in zip((model, other), habits.sgd(model, other), strict=True):
        for step in range(2):
            shares, index = habits.batches(each, step)
            lm_loss(each, shares[index]).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(bm.full_state_dict(model), bm.full_state_dict(other), rtol=0, atol=1e-3)


@on_layouts("tp", {"tp": 2, "cp": 2}, {"tp": 3})
@thorough
def test_it_composes_with_loss_parallel(layout):
    plain = llama()
    model = sharded(plain, **layout, loss_parallel=True)
    assert_steps_alike(model, plain, lambda each, ids, _: models.transformer_loss(each, ids))


@on_layouts({"tp": 2, "dp": 2})
@thorough
def test_a_replica_with_too_few_tokens_to_shard_gets_the_sum_of_the_other(layout):
    plain = llama()
    model = sharded(plain, **layout)

    def loss(each, ids, replica):
        return each(ids[:1, : 1 + 4 * replica]).logits.sin().mean()

    assert_steps_alike(model, plain, loss)


@on_ranks("template", 4)
@thorough
def test_a_plugin_that_shards_the_replicas_trains_as_one_process():
    plain = llama()
    model = sharded(plain, tp=2, dp=2)
    optimizers = (
        bm.optimizer(model, torch.optim.SGD, lr=0.1),
        torch.optim.SGD(plain.parameters(), 0.1),
    )
    assert_steps_alike(model, plain, optimizers=optimizers)


@on_layouts("tp", {"tp": 2, "dp": 2})
@thorough
def test_gradients_accumulate_over_passes_beside_a_hook(layout):
    plain = llama()
    model = sharded(plain, **layout)
    for each in (model, plain):
        each.model.layers[0].input_layernorm.weight.register_hook(lambda gradient: 2 * gradient)
    for step in range(3):
        habits.backward_alike(model, plain, step)
    assert_steps_alike(model, plain)


@on_layouts("tp", {"tp": 2, "dp": 2})
@thorough
def test_a_copy_trains_alone_and_a_converted_model_is_plain(layout):
    plain = llama()
    model = sharded(plain, **layout)
    copied, expected = copy.deepcopy(model), copy.deepcopy(plain)
    assert_steps_alike(copied, expected)
    assert_same_state(model, plain)
    converted = bm.convert(copied, to="hf")
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in converted.modules())
    assert_close(converted(tokens(2, 5)).logits, expected(tokens(2, 5)).logits)


@on_layouts("tp", backends=["hf"])
@thorough
def test_pefts_lora_leaves_the_activations_sharded(layout):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.2)
    config.init_lora_weights, plain = False, llama().train()
    model = sharded(plain, **layout)
    pair = []
    for each in (model, plain):
        torch.manual_seed(0)
        pair.append(peft.get_peft_model(each, copy.deepcopy(config)))

    def loss(each, ids, _):
        torch.manual_seed(1)
        return lm_loss(each, ids)

    assert_steps_alike(*pair, loss)
    assert not get_sp_state(model).entries[False]


@on_layouts("tp", {"tp": 2, "dp": 2})
@pytest.mark.parametrize("ep", [1, 2])
@thorough
def test_experts_and_their_router_train_as_in_one_process(layout, ep):
    plain = models.transformer("mixtral").double()
    model = sharded(plain, **layout, ep=ep)
    seen = watch_norm(model)
    assert_steps_alike(model, plain)
    assert seen == [True, True]
    assert ep == 1 or not get_sp_state(model).causes


@on_layouts({"tp": 2, "cp": 2}, backends=["hf"])
@pytest.mark.parametrize(("name", "ep"), [("gpt2", 1), ("mixtral", 1), ("mixtral", 4)])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@thorough
def test_layer_norms_and_experts_run_on_shards_of_a_ranks_context(layout, name, ep):
    plain = models.transformer(name).double().train(name != "gpt2")
    plain.gradient_checkpointing_enable()
    model = sharded(plain, **layout, ep=ep)
    assert_steps_alike(model, plain)
    assert get_sp_state(model).entries[True]


@on_ranks("hf", 2)
@pytest.mark.parametrize("batch_first", [False, True])
@thorough
def test_torchs_encoder_layer_runs_its_norms_on_shards(batch_first):
    torch.manual_seed(0)
    plain = nn.TransformerEncoderLayer(6, 3, 7, 0.0, batch_first=batch_first)
    plain = plain.to(bm.device(), torch.float64)
    x = tokens(3, 30).double().sin().view(3, 5, 6)
    model = sharded(plain, tp=2, example_inputs={"src": x})
    for each in (model, plain):
        each(x).sin().sum().backward()
    assert_same_gradients(model, plain)
    assert get_sp_state(model).entries[True]


@pytest.mark.parametrize("cp", [1, pytest.param(2, marks=thorough)])
def test_verify_runs_the_shards(cp, monkeypatch):
    check = partial(verify, llama(), {"input_ids": tokens(1, 9)}, 2, cp=cp, sequence_parallel=True)
    assert check().ok
    monkeypatch.setattr(SPGradReducer, "complete", lambda self, partial, caller: partial)
    assert "norm.weight is off" in check().cause


@on_ranks("hf", 2)
@thorough
def test_a_compiled_model_trains_as_in_one_process():
    plain = models.net()
    model = sharded(plain, tp=2)
    for each in (torch.compile(model, backend="aot_eager"), plain):
        models.net_loss(each, models.batch(0)).backward()
    assert_same_gradients(model, plain)
    assert get_sp_state(model).entries[True]


@on_ranks("hf", 2)
def test_the_option_is_refused_where_it_cannot_apply():
    with pytest.raises(ValueError, match="tp is 1"):
        sharded(models.net(), dp=2)
    with pytest.raises(ValueError, match="the plan has none"):
        sharded(nn.Sequential(nn.Linear(4, 4)), tp=2, plan={"0": "head"})
    with pytest.raises(TypeError, match="True or False, found 'yes'"):
        sharded(models.net(), tp=2, sequence_parallel="yes")


@on_ranks("hf", 2)
def test_the_style_of_transformers_is_not_dropped_in_silence():
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)).to(bm.device())
    plan = {"0": "sequence_parallel", "1": "colwise", "2": "rowwise"}
    with pytest.warns(UserWarning, match="Pass sequence_parallel=True"):
        parallelize(model, tp=2, plan=plan)
