"""How often each layout waits for the device, and what it sends, as docs/performance.md says."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
import transformers
from torch import nn

import backendmap as bm
from backendmap import adapters
from tests.support import simdevice
from tests.support.habits import llama, on_layouts, sharded
from tests.support.ranks import on_ranks

on_sim = partial(on_layouts, backends=["hf"], devices=["sim"])
PAIRS = {"tp": 2, "cp": 2}, {"tp": 2, "dp": 2}, {"cp": 2, "dp": 2}
KINDS = "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send"

LAYERS, WIDTH, KV_WIDTH, HIDDEN, VOCABULARY, ROWS, LENGTH = 3, 16, 8, 32, 64, 2, 16
FLOAT, DOUBLE = 4, 8
DIGEST = 69 * DOUBLE


def counted(run, *args, **kwargs):
    simdevice.reset()
    run(*args, **kwargs)
    return simdevice.counts()


def waits(run, *args, **kwargs):
    counts = counted(run, *args, **kwargs)
    return counts["host_syncs"] + counts["uploads"]


def tokens(rows=ROWS, length=LENGTH):
    return (torch.arange(rows * length) * 7 % 53).view(rows, length).to(bm.device())


def step(model, optimizer, ids, clip=None, **inputs):
    model(ids, labels=ids, **inputs).loss.backward()
    clip(model, 0.1) if clip else nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


def add_checkpoints_and_dropout(model):
    model.gradient_checkpointing_enable()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.1


@on_sim("tp", "cp", "dp", *PAIRS)
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("check_inputs", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_a_step_waits_as_often_as_the_plain_model_and_once_for_the_check(layout, check_inputs):
    """The checks of weights recur in steps 4 and 8."""
    plain, ids = llama().train(), tokens()
    model = sharded(plain, **layout, check_inputs=check_inputs)
    padding = {"attention_mask": (ids.cumsum(1) < 300).long()}
    allowed = check_inputs and layout.keys() != {"dp"}

    def compare(ours, clip, *each_inputs):
        theirs = torch.optim.AdamW(plain.parameters())
        for inputs in each_inputs:
            # As when one rank has logged something at random.
            torch.rand(1 + bm.rank(), device=bm.device())
            found = waits(step, model, ours, ids, clip, **inputs)
            assert found <= waits(step, plain, theirs, ids, **inputs) + allowed, inputs

    optimizer = bm.optimizer(model, torch.optim.AdamW)
    for inputs in ({}, padding):  # Each attention kernel is tested before its first use.
        step(model, optimizer, ids, **inputs)
    compare(optimizer, bm.clip_grad_norm_, {}, padding)
    compare(torch.optim.AdamW(model.parameters(), foreach=True), None, {})
    for each in (model, plain):
        add_checkpoints_and_dropout(each)
    compare(optimizer, None, {})
    for each in (model, plain):
        adapters.add_lora(each, r=2, dropout=0.1)
    compare(torch.optim.AdamW(model.parameters()), None, padding)
    compare(bm.optimizer(model, torch.optim.AdamW), bm.clip_grad_norm_, {}, {})


def decoding_waits(model, cache):
    """The waits of each token after the prompt."""
    with torch.no_grad():
        model(tokens(), past_key_values=cache)
        return [waits(model, token, past_key_values=cache) for token in tokens(ROWS, 4).split(1, 1)]


@on_sim("tp", "cp", "dp", PAIRS[1])
def test_a_decoded_token_waits_as_often_as_in_the_plain_model(layout):
    plain, ids = llama(), tokens()
    model = sharded(plain, **layout)
    for cache in (transformers.DynamicCache, partial(transformers.StaticCache, max_cache_len=24)):
        found, expected = (decoding_waits(e, cache(config=plain.config)) for e in (model, plain))
        assert found == expected
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0, "max_time": 1e3}
    found, expected = (waits(e.generate, ids, do_sample=True, **options) for e in (model, plain))
    assert found == expected + (layout.keys() != {"dp"})  # For the prompt.


def even_llama():
    config = transformers.LlamaConfig(
        num_hidden_layers=LAYERS, hidden_size=WIDTH, intermediate_size=HIDDEN,
        vocab_size=VOCABULARY, num_attention_heads=8, num_key_value_heads=8 * KV_WIDTH // WIDTH,
    )  # fmt: skip
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).to(bm.device())


def calls(kind, count, total_bytes):
    return Counter({kind: count, f"{kind}_bytes": total_bytes})


def traffic(run, *args, **kwargs):
    counts = counted(run, *args, **kwargs)
    return +Counter({key: counts[key] for kind in KINDS for key in (kind, f"{kind}_bytes")})


def weights(tp):
    """The bytes of one layer, and of the rest, on a tensor-parallel rank. Norms are whole."""
    layer = (2 * WIDTH + 2 * KV_WIDTH + 3 * HIDDEN) * WIDTH // tp + 2 * WIDTH
    return FLOAT * layer, FLOAT * (2 * VOCABULARY * WIDTH // tp + WIDTH)


def step_traffic(tp=1, cp=1, dp=1):
    expected, (layer, rest) = Counter(), weights(tp)
    own = ROWS * LENGTH // cp * FLOAT  # For each feature of this rank's tokens.
    if tp * cp > 1:
        expected += calls("all_gather", 1, DIGEST)
    if tp > 1:
        # Two blocks in each direction, and the head's input. The embedding has all tokens.
        expected += calls("all_reduce", 4 * LAYERS + 2, (4 * LAYERS + 1 + cp) * own * WIDTH)
        expected += calls("all_gather", 1, own * VOCABULARY // tp)
    if cp > 1:
        # Queries, keys and values together, and the result, in each direction.
        expected += calls("all_to_all", 4 * LAYERS, 4 * LAYERS * own * (WIDTH + KV_WIDTH) // tp)
        # The count of labels, the loss and its gradient, and the gradient of the embeddings.
        expected += calls("all_reduce", 4, 3 * FLOAT + cp * own * WIDTH)
    if dp > 1:
        expected += calls("all_gather", 2 * LAYERS + 1, (2 * LAYERS * layer + rest) // (cp * dp))
        expected += calls("reduce_scatter", LAYERS + 1, LAYERS * layer + rest)
    elif cp > 1:
        # A layer fills a bucket here.
        expected += calls("all_reduce", LAYERS + 1, LAYERS * layer + rest)
    # Clipping: the ranks' norms, along each axis of each kind of shard.
    axes = [tp] * (tp > 1) + [cp * dp] * (dp > 1) * (1 + (tp > 1))
    return expected + calls("all_reduce", len(axes), sum(axes) * DOUBLE)


@on_sim("tp", "cp", "dp", *PAIRS)
def test_the_collectives_of_a_step(layout):
    model = sharded(even_llama(), **layout, attention="ulysses")
    arguments = model, bm.optimizer(model, torch.optim.SGD, lr=0.1), tokens(), bm.clip_grad_norm_
    step(*arguments)
    # Step 2 compares the weights too, where the ranks of a replica hold the same.
    is_replicated = "tp" in layout or "dp" not in layout
    weight_check = calls("all_gather", is_replicated, is_replicated * DIGEST)
    assert traffic(step, *arguments) == step_traffic(**layout) + weight_check
    assert traffic(step, *arguments) == step_traffic(**layout)


@on_sim("dp")
def test_with_adapters_the_replicas_reduce_nothing_else(layout):
    model = adapters.add_lora(sharded(even_llama(), **layout), ["q_proj"], r=2)
    arguments = model, torch.optim.SGD(model.parameters(), lr=0.1), tokens()
    step(*arguments)
    layer, rest = weights(1)
    gathers = calls("all_gather", 2 * LAYERS + 1, (2 * LAYERS * layer + rest) // 2)
    # The last two layers' adapters come after the last gather, and share a bucket.
    reductions = calls("all_reduce", LAYERS - 1, LAYERS * 2 * 2 * WIDTH * FLOAT)
    assert traffic(step, *arguments) == gathers + reductions


@on_sim("tp", "cp", "dp")
def test_the_collectives_of_a_decoded_token(layout):
    model, (layer, rest) = sharded(even_llama().eval(), **layout), weights(1)
    expected = {
        "tp": calls("all_reduce", 2 * LAYERS + 1, (2 * LAYERS + 1) * ROWS * WIDTH * FLOAT)
        + calls("all_gather", 1, ROWS * VOCABULARY // 2 * FLOAT),
        "cp": Counter(),
        "dp": calls("all_gather", LAYERS + 1, (LAYERS * layer + rest) // 2),
    }[next(iter(layout))]
    with torch.no_grad():
        cache = model(tokens(), use_cache=True).past_key_values
        assert traffic(model, tokens(ROWS, 1), past_key_values=cache) == expected


@on_sim("cp", "dp")
def test_gradients_are_on_their_way_before_the_backward_pass_reaches_the_first_layer(layout):
    model, ids = adapters.add_lora(sharded(even_llama(), **layout), r=2), tokens()
    trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    sent = []

    def watch(module, args, output):
        output.register_hook(lambda _: sent.append(simdevice.counts()["all_reduce_bytes"]))

    model.model.layers[0].mlp.register_forward_hook(watch)
    for _ in range(2):
        loss = model(ids, labels=ids).loss
        total = counted(loss.backward)["all_reduce_bytes"]
    assert trained // LAYERS <= sent[-1] < trained <= total <= trained + FLOAT


def scaled_step(model, optimizer, ids, scaler):
    scaler.scale(model(ids, labels=ids).loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


@on_sim("tp", "dp")
def test_loss_scaling_and_unused_parameters_add_no_wait_and_a_hook_adds_two(layout):
    plain, ids, counts = even_llama(), tokens(), []
    model = copy.deepcopy(plain)
    model.lm_head.weight.register_hook(torch.neg)
    hooked = bm.parallel.parallelize(model, **layout, check_inputs=False)
    for each in (
        plain,
        sharded(plain, **layout, check_inputs=False, find_unused_parameters=True),
        hooked,
    ):
        arguments = each, torch.optim.SGD(each.parameters()), ids, torch.amp.GradScaler("sim")
        scaled_step(*arguments)
        counts.append(waits(scaled_step, *arguments))
    assert counts == [counts[0], counts[0], counts[0] + 2]


@on_sim("dp")
def test_mixed_precision_halves_the_gathered_matrices_and_reduces_in_float32(layout):
    model = sharded(even_llama(), **layout, precision="bf16-mixed")
    arguments = model, bm.optimizer(model, torch.optim.SGD), tokens(), bm.clip_grad_norm_
    step(*arguments)
    expected = step_traffic(**layout)
    norms = (4 * LAYERS + 1) * WIDTH * FLOAT // 2
    expected["all_gather_bytes"] = (expected["all_gather_bytes"] - norms) // 2 + norms
    assert traffic(step, *arguments) == expected
    assert not waits(step, *arguments)


@on_sim("tp", "cp", "dp")
def test_float16_waits_once_in_a_step_and_not_at_all_with_fused_adam(layout):
    model = sharded(even_llama(), **layout, precision="fp16-mixed", check_inputs=False)
    for fused in (False, True):
        optimizer = bm.optimizer(model, torch.optim.AdamW, fused=fused)
        for _ in range(2):
            found = waits(step, model, optimizer, tokens(), bm.clip_grad_norm_)
        assert found == (not fused)
    model(tokens(), labels=tokens()).loss.backward()
    assert traffic(optimizer.step) == calls("all_reduce", 1, FLOAT)


@on_sim("dp")
def test_full_copies_gather_nothing(layout):
    model, (layer, rest) = sharded(even_llama(), **layout, dp_replicate=2), weights(1)
    step(model, torch.optim.SGD(model.parameters()), tokens())
    found = traffic(lambda: model(tokens(), labels=tokens()).loss.backward())
    assert found == calls("all_reduce", LAYERS + 1, LAYERS * layer + rest)


@on_sim("cp")
def test_packed_documents_wait_in_the_first_layer_only(layout):
    plain, ids = even_llama(), tokens(1)
    plain.config._attn_implementation = "flash_attention_2"
    model = sharded(plain, **layout, check_inputs=False)
    ends = torch.tensor([0, 5, LENGTH], dtype=torch.int32, device=bm.device())
    bounds = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 11, "max_length_k": 11}
    positions = torch.cat([torch.arange(5), torch.arange(11)])[None].to(bm.device())
    arguments = model, torch.optim.SGD(model.parameters()), ids
    for inputs, expected in (({}, 1), (bounds, 3), ({"position_ids": positions}, 3)):
        step(*arguments, **inputs)
        assert waits(step, *arguments, **inputs) == expected


@on_ranks("hf", 2, devices=("sim",))
def test_a_model_that_is_not_parallelized_averages_at_the_step_without_a_wait():
    model, ids = even_llama(), tokens()
    optimizer, (layer, rest) = bm.optimizer(model, torch.optim.SGD), weights(1)
    assert not traffic(model(ids, labels=ids).loss.backward)
    assert traffic(optimizer.step) == calls("all_reduce", 1, LAYERS * layer + rest)
    assert not waits(step, model, optimizer, ids, bm.clip_grad_norm_)
