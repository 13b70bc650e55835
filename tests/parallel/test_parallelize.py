"""`parallelize` on real processes, beside the unsharded model."""

import copy
import io
import pickle
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import backendmap as bm
from backendmap.distributed.process_group import TorchGroup
from backendmap.parallel import infer_plan, parallelize
from tests.support import handwritten, models, zoo
from tests.support.models import batch, net_loss
from tests.support.oracle import (
    assert_descends_alike,
    assert_layouts_are_true,
    assert_same_gradients,
    assert_same_state,
    assert_trains_alike,
    replica_share,
)
from tests.support.pairs import of_all, pair, same_batch
from tests.support.ranks import on_ranks


@on_ranks("hf", 2, 3, 4)
@pytest.mark.parametrize("block", handwritten.BLOCKS)
def test_a_hand_written_model_trains_as_in_one_process(block):
    model, plain = pair(handwritten.model(block))
    assert all(
        p.numel() < q.numel()
        for p, q in zip(*(m.head.parameters() for m in (model, plain)), strict=True)
    )
    for each in (model, plain):
        net_loss(each, batch(9)).backward()
    assert_same_gradients(model, plain)
    assert_descends_alike(model, plain, share=same_batch, clip=(0.1, 2.0))


@on_ranks("hf", 2, 3)
@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_a_model_of_transformers_trains_as_in_one_process(name):
    model, plain = pair(models.transformer(name))
    assert_descends_alike(model, plain, models.transformer_loss, share=same_batch)


@on_ranks("hf", 2)
def test_a_row_adds_its_bias_once():
    layer = nn.Linear(2, 1).to(bm.device())
    bm.load_full_state_dict(layer, {"weight": torch.ones(1, 2), "bias": torch.tensor([10.0])})
    layer = parallelize(layer, tp=2, plan={"": "row"})
    whole = torch.tensor([1.0, 2.0], device=bm.device(), requires_grad=True)
    for x in (whole, whole.detach()[bm.rank(), None]):
        layer.zero_grad()
        (y := layer(x)).backward()
        assert (y.item(), layer.bias.grad.item(), layer.weight.grad.item()) == (
            13,
            1,
            bm.rank() + 1,
        )
    assert whole.grad.tolist() == [1, 1]


@on_ranks("hf", 4)
def test_the_replicas_of_a_kv_head_get_the_summed_gradient_and_stay_equal():
    entry = zoo.ZOO["qwen3"]
    model, plain = pair(zoo.build(entry, num_attention_heads=8, attention_bias=True))
    ids = zoo.inputs_for(entry)["input_ids"]
    for each in (model, plain):
        each(ids, labels=ids).loss.backward()
    assert_same_gradients(model, plain)
    torch.optim.AdamW(model.parameters()).step()
    keys = model.model.layers[0].self_attn.k_proj
    first, second, third, fourth = of_all(keys.weight)
    assert first.shape == (16, 64)
    assert torch.equal(first, second)
    assert torch.equal(third, fourth)
    assert [box.shard_offsets[0] for box in bm.layout_of(keys).shards] == [0, 0, 16, 16]
    bm.write(keys, "weight", torch.arange(32.0)[:, None].expand(32, 64))
    assert keys.weight[:, 0].tolist() == list(range(32))[bm.rank() // 2 * 16 :][:16]


@on_ranks("hf", 2)
def test_a_tied_head_with_an_odd_vocabulary_stays_tied():
    model, plain = pair(handwritten.model("flat", vocabulary=203))
    assert model(batch(0, 203)).shape[-1] == 203
    assert len(model.embed.weight) == (102, 101)[bm.rank()]
    assert_trains_alike(model, plain, lambda m, ids: net_loss(m, 202 - ids * 16), share=same_batch)
    assert model.head.weight is model.embed.weight
    assert bm.describe(model.head).out_features == 203


@on_ranks("hf", 2)
@pytest.mark.parametrize("wrong", [-1, 13])
def test_an_id_outside_the_vocabulary_raises_on_every_rank(wrong):
    if bm.device().type == "cpu":  # On a GPU that ends the process, as it does in one.
        with pytest.raises(IndexError):
            pair(handwritten.model("flat"))[0](torch.tensor([[1, wrong]]))


@on_ranks("hf", 4)
@pytest.mark.parametrize("order", [1.0, 2.0, float("inf")])
def test_clipping_counts_replicas_once(order):
    assert_trains_alike(*pair(handwritten.model("grouped")), share=same_batch, clip=(1e-3, order))


@on_ranks("hf", 4)
@pytest.mark.parametrize("block", ["one_kv_head", "three_kv_heads", "terse", "normed"])
def test_data_parallelism_composes(block):
    model, plain = pair(handwritten.model(block), tp=2)
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    assert held < 0.4 * sum(parameter.numel() for parameter in plain.parameters())
    assert_descends_alike(model, plain, share=replica_share(2), clip=(0.1, 2.0))
    assert_layouts_are_true(model, plain)
    assert_same_state(bm.convert(model, to="hf"), plain)
    assert_close(model(batch(0)), plain(batch(0)))


@on_ranks("hf", 2)
def test_data_parallelism_alone():
    assert_descends_alike(*pair(models.net(), tp=1))


@on_ranks("hf", 3)
def test_the_logical_model_is_read_written_and_given_back():
    model, plain = pair(models.transformer("gpt2"))
    fused = model.transformer.h[0].attn.c_attn
    assert fused.weight.shape == (24, 24)
    shapes = {"weight": (72, 24), "bias": (72,)}
    facts = {"kind": "linear", "backend": "hf", "dtype": torch.float32, "bias": True}
    assert bm.describe(fused) == bm.Description(
        shapes=shapes, in_features=24, out_features=72, **facts
    )
    new = torch.arange(72.0 * 24).view(72, 24).cos()
    for each in (model, plain):
        bm.write(each, "transformer.h.0.attn.c_attn.weight", new)
    assert_close(bm.read(fused).cpu(), new)
    assert_layouts_are_true(model, plain)
    assert_close(copy.deepcopy(model)(batch(0)).logits, plain(batch(0)).logits)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)

    model = bm.convert(model, to="hf")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert "backendmap" not in repr([vars(module) for module in model.modules()])
    torch.save(model, io.BytesIO())
    if bm.rank() == 0:
        assert_close(model(batch(0)).logits, plain(batch(0)).logits)
    assert_close(parallelize(model, tp=3)(batch(0)).logits, plain(batch(0)).logits)


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3", "bloom", "falcon", "t5"])
def test_generate_with_a_cache(name):
    model, plain = pair(zoo.build(zoo.ZOO[name], decoder_start_token_id=1))
    ids = zoo.inputs_for(zoo.ZOO[name])["input_ids"]
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    options = {"attention_mask": mask, "max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0}
    for way in ({}, {"num_beams": 2}, {"cache_implementation": "static"})[: 2 + (name == "llama")]:
        assert torch.equal(*(each.generate(ids, **options, **way) for each in (model, plain)))
    torch.manual_seed(bm.rank())
    assert torch.equal(*of_all(model.generate(ids, do_sample=True, **options)))


@on_ranks("hf", 2)
def test_bfloat16_and_autocast_are_as_near_as_in_one_process():
    model, plain = pair(models.transformer("gpt2"))
    exact = plain(batch(0)).logits
    with torch.autocast(bm.device().type, torch.bfloat16):
        results = [[each(batch(0)).logits for each in (model, plain)]]
    results.append([each.bfloat16()(batch(0)).logits for each in (model, plain)])
    for ours, theirs in results:
        assert ours.dtype == theirs.dtype == torch.bfloat16
        assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()
    ours.sum().backward()
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.bfloat16}


@on_ranks("hf", 2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_the_dropout(reentrant):
    entry = zoo.ZOO["qwen3"]
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "attention_dropout": 0.3}
    plain, ids = zoo.build(entry, **sizes).train(), zoo.inputs_for(entry)["input_ids"]
    stored = pair(plain)[0]
    plain.gradient_checkpointing_enable({"use_reentrant": reentrant})
    recomputed = pair(plain)[0]
    for each in (stored, recomputed):
        torch.manual_seed(0)
        for _ in range(2):
            each(ids, labels=ids, use_cache=False).loss.backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (stored, recomputed)))


@on_ranks("hf", 2)
def test_dropout_is_the_same_outside_blocks_and_differs_inside():
    for heads in ((9, 3), (8, 2)):
        plain = handwritten.model(lambda h=heads: handwritten.Grouped(*h, 0.5), dropout=0.5)
        model, masks = pair(plain)[0], []
        for layer in model.layers:
            layer.dropout.register_forward_hook(lambda _, __, y, m=masks: m.append(y[:, 0] != 0))
        torch.manual_seed(bm.rank())
        for _ in range(2):
            assert torch.equal(*of_all(model(batch(0))))
        every = [mask for own in masks for mask in of_all(own.to(torch.uint8))]
        assert len({tuple(mask.flatten().tolist()) for mask in every}) == 8


@on_ranks("hf", 2)
def test_dropout_outside_blocks_alone_is_that_of_one_process():
    outputs = []
    for each in pair(handwritten.model("grouped", dropout=0.5)):
        torch.manual_seed(1)
        outputs.append(each(batch(0)))
    assert_close(*outputs)


@on_ranks("hf", 2)
def test_a_gradient_of_a_gradient():
    pairs = pair(handwritten.model("normed"))
    for each in pairs:
        (slope,) = torch.autograd.grad(
            net_loss(each, batch(0)), each.norm.weight, create_graph=True
        )
        slope.square().sum().backward()
    assert_same_gradients(*pairs)


@on_ranks("hf", 2, 4)
def test_a_model_is_sharded_on_the_meta_device_and_then_filled():
    plain = handwritten.model("terse")
    with torch.device("meta"):
        model = handwritten.Model(handwritten.Terse).double()
    model = parallelize(model, tp=2, dp=bm.world_size() // 2)
    assert all(parameter.is_meta for parameter in model.parameters())
    model.to_empty(device=bm.device())
    model.head.weight = model.embed.weight
    for name, value in plain.state_dict().items():
        bm.load_full_state_dict(model, {name: value}, strict=False)
    assert_descends_alike(model, plain, share=replica_share(2))


@on_ranks("hf", 2)
def test_each_block_has_one_reduction_in_each_direction():
    entry = zoo.ZOO["llama"]
    model, plain = pair(zoo.build(entry))
    ids, count = zoo.inputs_for(entry)["input_ids"], []

    def counted(name):
        real = getattr(TorchGroup, name)

        def call(*args):
            before = len(count)
            result = real(*args)
            count[before:] = [name]  # One collective may be made of another.
            return result

        return patch.object(TorchGroup, name, call)

    with (
        counted("_start_all_to_all"),
        counted("all_reduce"),
        counted("all_gather"),
        counted("_broadcast_each"),
        counted("_max_of_integers"),
    ):
        model(ids), model(ids)  # These compare the weights too.
        count.clear()
        loss = model(ids, labels=ids).loss
        forward = len(count)
        loss.backward()
    blocks = 2 * model.config.num_hidden_layers
    # Besides the blocks: the check of the inputs, the embedding and the head; then the head.
    checks = 1 if ids.is_cpu else 2  # The hosts compare shapes, and the devices values.
    assert (forward, len(count) - forward) == (blocks + 2 + checks, blocks + 1)
    held, whole = (sum(p.numel() for p in each.parameters()) for each in (model, plain))
    assert held < 1.1 * whole / 2


@on_ranks("hf", 2)
def test_parallelize_twice_is_refused_and_the_model_still_works():
    model, plain = pair(handwritten.model("flat"))
    for again in (model, nn.Sequential(model), model.layers[0]):
        with pytest.raises(ValueError, match="already parallelized"):
            parallelize(again, tp=2)
    assert_close(model(batch(0)), plain(batch(0)))


@on_ranks("hf", 2)
def test_a_refusal_comes_on_every_rank_and_changes_nothing():
    model = handwritten.model("grouped")
    before = dict(model.named_parameters()), [dict(vars(module)) for module in model.modules()]
    wrong = {"layers.*.qkv": "column", "layers.*.out": "row"}
    cases = [
        ({"tp": 4}, "need 4 ranks, and there are 2"),
        ({"tp": 1}, "Pass dp=2"),
        ({"tp": 2.0}, "as an integer"),
        ({"tp": 2, "plan": wrong}, r"layers\.0\.qkv.*fused"),
        ({"tp": 2, "plan": {"gone": "row"} if bm.rank() else None}, "matches no module"),
        ({"tp": 2, "plan": {"head": "head"} if bm.rank() else None}, "differ in parallelize"),
    ]
    for options, message in cases:
        with pytest.raises(ValueError, match=message):
            parallelize(model, **options)
    assert all(before[0][name] is parameter for name, parameter in model.named_parameters())
    assert [vars(module).keys() for module in model.modules()] == [s.keys() for s in before[1]]
    for spread in (nn.parallel.DistributedDataParallel, fully_shard):
        with pytest.raises(NotImplementedError, match=r"is already .*DDP, FSDP2"):
            parallelize(spread(handwritten.model("flat")), tp=2)


@on_ranks("hf", 2)
def test_the_weights_are_those_of_rank_0():
    plain = handwritten.model("terse")
    model = copy.deepcopy(plain)
    for tensor in model.state_dict().values():
        tensor += bm.rank()
    assert_same_state(parallelize(model, tp=2), plain)


@on_ranks("hf", 4)
def test_a_block_with_fewer_heads_than_ranks_stays_replicated():
    plain = models.transformer("llama")
    for plan in (None, infer_plan(plain)):
        with pytest.warns(match="3 heads, which is too few") if bm.rank() == 0 else nullcontext():
            model, _ = pair(plain, plan=plan)
        layer = model.model.layers[0]
        assert layer.self_attn.q_proj.weight.shape == (24, 24)
        assert len(layer.mlp.up_proj.weight) in (7, 8)
        assert_close(model(batch(0)).logits, plain(batch(0)).logits)


@on_ranks("hf", 2)
def test_what_would_be_partial_in_silence_is_refused(tmp_path):
    model = pair(models.transformer("llama"))[0]
    with pytest.raises(NotImplementedError, match="own heads alone"):
        model(batch(0), output_attentions=True)
    with pytest.raises(ValueError, match="LBFGS may depend on a weight's shape"):
        bm.optimizer(model, torch.optim.LBFGS)
    with pytest.raises(NotImplementedError, match="full_state_dict"):
        model.save_pretrained(tmp_path, state_dict=model.state_dict())
    with pytest.raises(NotImplementedError, match="Resize its embeddings before"):
        model.resize_token_embeddings(40)
    state = bm.full_state_dict(model)
    if bm.rank() == 0:
        model.save_pretrained(tmp_path, state_dict=dict(state))
        assert_close(type(model).from_pretrained(tmp_path).state_dict(), state)


@on_ranks("hf", 2, 4)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("span", [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3)], ids=str)
def test_recomputation_inside_a_block_keeps_the_sum_of_shared_gradients(span, reentrant):
    model, plain = pair(handwritten.model(handwritten.Checkpointed), 2)
    assert len(model.layers[0].qkv.weight) < 45
    for layer in model.layers:
        layer.span, layer.reentrant = span, reentrant
    if reentrant and span == (1, 3):
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            model(batch(0))
    else:
        assert_descends_alike(model, plain, share=replica_share(2))
    assert isinstance(model.layers[0].gain, nn.Parameter)


@on_ranks("hf", 2)
def test_a_method_cannot_go_round_the_sum_of_shared_gradients():
    model = pair(handwritten.model(handwritten.Checkpointed))[0]
    with pytest.raises(RuntimeError, match="Call the module itself"):
        model.layers[0].run(model.embed(batch(0)))


@on_ranks("hf", 2)
@pytest.mark.parametrize("block", ["from_input_shape", "terse"])
def test_an_interrupted_model_is_given_back_clean(block):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, plain = pair(handwritten.model(block))
    hook = list(model.layers[0].children())[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(batch(0))
    hook.remove()
    model = bm.convert(model, to="hf")
    assert not torch._C._len_torch_function_stack()
    for each in (model, plain):
        net_loss(each, batch(0)).backward()
    assert_same_gradients(model, plain)
