"""A pipelined language model trains and evaluates as the plain one does in one process."""

import copy

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from tests.support.mixtures import mixture
from tests.support.oracle import assert_same_state
from tests.support.pipelines import (
    FLOAT32,
    assert_same_grads,
    assert_step_alike,
    llama,
    lm_batch,
    own_rows,
    sharded,
)
from tests.support.ranks import on_ranks
from tests.support.trainers import on_layouts

PP2 = {"pp": 2}


@on_layouts(
    ["pp3", "pp2-tp2", "pp2-dp2", "pp2-cp2"],
    ["pp2", "pp2-tp2-sp-lp", "pp2-tp2-dp2", "pp2-cp2-dp2", "pp2-cp2-tp2-sp"],
)
def test_tied_weights_stay_equal_over_clipped_steps_of_changing_length(layout):
    plain = llama()
    model = sharded(plain, layout)
    ours = bm.optimizer(model, torch.optim.AdamW, lr=0.01, eps=1e-3)
    theirs = torch.optim.AdamW(plain.parameters(), lr=0.01, eps=1e-3)
    for length in (8, 13, 5):
        assert_step_alike(model, plain, lm_batch(length, length, replicas=layout.get("dp", 1)), 3)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        assert norm > 0.1
        assert_close(bm.clip_grad_norm_(model, 0.1), norm, **FLOAT32)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(model, plain, **FLOAT32)


@on_layouts(["pp2"], ["pp3", "pp2-tp2", "pp2-dp2", "pp2-cp2"])
@pytest.mark.parametrize(
    "schedule",
    ["GPipe", "interleaved", "LoopedBFS", "zero-bubble", "ZBVZeroBubble", "DualPipeV"],
)
def test_each_schedule_accumulates_the_gradients_and_evaluates(layout, schedule):
    plain, replicas = llama(5), layout.get("dp", 1)
    model = sharded(plain, layout, schedule=schedule)
    count = 2 * layout["pp"]
    for seed in range(2):
        assert_step_alike(model, plain, lm_batch(seed, 7 + seed, 7, replicas), count)
    batch = own_rows(model, lm_batch(replicas=replicas))
    with torch.no_grad():
        assert_close(model(**batch).logits, plain(**batch).logits, **FLOAT32)


@on_layouts(["pp2"], ["pp2-dp2", "pp2-cp2", "pp2-tp2-lp"])
def test_a_microbatch_without_a_label_adds_nothing(layout):
    plain, batch = llama(), lm_batch(replicas=layout.get("dp", 1))
    batch["labels"][:3] = -100
    model = sharded(plain, layout)
    assert_step_alike(model, plain, batch)
    # The first position is never predicted.
    batch["labels"][:3, 0] = 5
    assert_step_alike(model, plain, batch)


@on_layouts(["pp2"], ["pp2-dp2", "pp2-cp2", "pp2-tp2-sp"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_and_packed_positions_change_nothing(layout, reentrant):
    plain, batch = llama(), lm_batch(replicas=layout.get("dp", 1))
    del batch["attention_mask"]
    batch["position_ids"] = (torch.arange(8, device=bm.device()) % 5).expand_as(batch["labels"])
    model = sharded(plain, layout)
    for each in (model, plain):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_step_alike(model, plain, batch)


@on_layouts(["pp2", "pp2-dp2-ep2"], ["pp3", "pp2-tp2", "pp2-tp2-ep2", "pp2-cp2-ep2"])
def test_router_losses_are_those_of_one_process_with_the_same_microbatches(layout):
    plain, replicas = mixture(num_hidden_layers=3, router_aux_loss_coef=1.0), layout.get("dp", 1)
    model, batch = sharded(plain, layout), lm_batch(rows=4, replicas=replicas)
    expected, total = 0, (batch["labels"][:, 1:] != -100).sum()
    for index in range(2 * replicas):
        part = {name: value[2 * index : 2 * index + 2] for name, value in batch.items()}
        share = (part["labels"][:, 1:] != -100).sum() / total
        expected += share * plain(**part, output_router_logits=True).loss
    expected.backward()
    found = bm.forward_backward(model, own_rows(model, batch) | {"output_router_logits": True}, 2)
    assert_close(found, expected.detach(), check_dtype=False, **FLOAT32)
    assert_same_grads(model, plain, **FLOAT32)


@on_layouts(["pp2"], ["pp2-dp2", "pp2-cp2", "pp2-tp2"])
@pytest.mark.parametrize("trained", ["model.layers.2.mlp", "model.layers.0.mlp"])
def test_a_stage_with_nothing_to_train_takes_part(layout, trained):
    plain = llama(tie_word_embeddings=False).requires_grad_(False)
    plain.get_submodule(trained).requires_grad_()
    assert_step_alike(sharded(plain, layout), plain, lm_batch(replicas=layout.get("dp", 1)))


@on_layouts(["pp2"], ["pp3", "pp2-dp2", "pp2-cp2", "pp2-tp2-sp-lp"])
def test_evaluation_gives_the_loss_and_the_outputs_on_every_stage(layout):
    plain = llama().eval()
    model, batch = sharded(plain, layout), lm_batch(replicas=layout.get("dp", 1))
    own = own_rows(model, batch)
    with torch.inference_mode():
        loss = bm.forward_backward(model, own, microbatches=2)
        assert_close(loss, plain(**batch).loss, check_dtype=False, **FLOAT32)
        found, expected = (each(**own, output_hidden_states=True) for each in (model, plain))
    assert type(found) is type(expected)
    for name in ("loss", "logits", "hidden_states"):
        assert_close(found[name], expected[name], **FLOAT32)
    assert all(param.grad is None for param in model.parameters())


@on_ranks("hf", 2)
def test_a_rank_holds_only_its_own_stage_and_a_copy_trains_on_its_own():
    plain = llama(4, tie_word_embeddings=False)
    model = sharded(plain, PP2)
    held = {name for name, param in model.named_parameters() if param.untyped_storage().nbytes()}
    first = ("model.embed_tokens", "model.layers.0", "model.layers.1")
    assert held == {n for n, _ in plain.named_parameters() if n.startswith(first) != bm.rank()}
    assert_step_alike(copy.deepcopy(model), plain, lm_batch())
    assert all(param.grad is None for param in model.parameters())


@on_layouts(["pp2"], ["pp2-dp2", "pp2-tp2"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16-mixed"])
def test_mixed_precision_keeps_small_gradients_across_the_stages(layout, precision):
    plain, batch = llama().float(), lm_batch(replicas=layout.get("dp", 1))
    model = sharded(plain, layout, precision=precision)
    # Without the loss scale, float16 would flush most of these gradients to zero.
    bm.forward_backward(model, own_rows(model, batch), 2, loss_fn=lambda out, _: 1e-5 * out.loss)
    (1e-5 * plain(**batch).loss).backward()
    largest = max(param.grad.abs().max().item() for param in plain.parameters())
    eps = torch.finfo(torch.bfloat16 if precision == "bf16-mixed" else torch.float16).eps
    assert_same_grads(model, plain, rtol=0, atol=4 * eps * largest)


@on_ranks("hf", 2)
@pytest.mark.thorough
@pytest.mark.parametrize("is_whole", [False, True], ids=["layers", "model"])
def test_only_a_layer_that_is_compiled_by_itself_runs_compiled(is_whole):
    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    plain, graphs = llama(), []
    model = sharded(plain, PP2)
    for module in [model] if is_whole else model.model.layers:
        module.compile(backend=counting)
    assert_step_alike(model, plain, lm_batch())
    assert bool(graphs) != is_whole


@on_layouts(["pp2-dp2"])
def test_a_model_on_all_ranks_runs_after_stages_that_made_different_passes(layout):
    plain = llama().requires_grad_(False)
    plain.model.norm.requires_grad_()  # So the first stage has no backward pass.
    assert_step_alike(sharded(plain, layout), plain, lm_batch(replicas=2))
    plain = llama()
    assert_step_alike(sharded(plain, {"dp": 4}), plain, lm_batch(replicas=4))
