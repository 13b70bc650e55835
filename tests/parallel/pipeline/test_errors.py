"""What goes wrong in a pipeline is raised on every rank, with its cause."""

import os
import time

import pytest
import torch
from torch import nn

import backendmap as bm
from backendmap.parallel import parallelize
from tests.support.pipelines import assert_step_alike, llama, lm_batch, own_rows, sharded
from tests.support.ranks import on_ranks
from tests.support.trainers import on_layouts


def raise_once(*, at):
    calls = iter(range(100))

    def hook(*_):
        if next(calls) == at:
            raise KeyError("the user's own error")

    return hook


@on_layouts(["pp2", "pp2-dp2"], ["pp3", "pp2-tp2"])
@pytest.mark.parametrize("schedule", ["1F1B", "ZBVZeroBubble"])
@pytest.mark.parametrize("where", ["model.layers.0.mlp", "lm_head", "backward", "loss"])
def test_an_error_in_one_replica_s_stage_is_raised_on_all_ranks(layout, schedule, where):
    plain, batch = llama(5), lm_batch(replicas=layout.get("dp", 1))
    model, options = sharded(plain, layout, schedule=schedule), {}
    assert_step_alike(model, plain, batch, 4)
    hook = raise_once(at=2 if bm.parallel_dims(model).rank("dp") == 0 else None)
    if where == "loss":
        options["loss_fn"] = lambda output, _: hook() or output.loss
    elif where == "backward":
        watch = lambda _, args, output: output.register_hook(hook) and None  # noqa: E731
        model.model.layers[3].mlp.register_forward_hook(watch)
    else:
        model.get_submodule(where).register_forward_pre_hook(hook)
    with pytest.raises(KeyError, match="the user's own error"):
        bm.forward_backward(model, own_rows(model, batch), 4, **options)
    for each in (model, plain):
        each.zero_grad()
    assert_step_alike(model, plain, batch, 4)


@on_ranks("hf", 2)
def test_calls_that_a_pipeline_cannot_serve_say_what_to_call():
    plain, batch = llama(), lm_batch()
    model, ids = sharded(plain, {"pp": 2}), batch["input_ids"]
    for call in (model, model.forward, model.model):
        with pytest.raises(NotImplementedError, match="forward_backward"):
            call(input_ids=ids)
    with pytest.raises(NotImplementedError, match="cannot generate"):
        model.generate(ids)
    with pytest.raises(NotImplementedError, match="no KV cache"), torch.no_grad():
        model(ids, use_cache=True)
    with pytest.raises(ValueError, match="Put the labels in the batch"):
        bm.forward_backward(model, {"input_ids": ids})
    with pytest.raises(ValueError, match="given different inputs"):
        bm.forward_backward(model, lm_batch(seed=bm.rank()), 2)
    with pytest.raises(ValueError, match="as many micro-batches"):
        bm.forward_backward(model, batch, 2 + bm.rank())

    def with_penalty(output, _):
        return output.loss + sum(p.square().sum() for p in model.model.layers.parameters())

    with pytest.raises(NotImplementedError, match=r"needs model\.layers\.0.*another pipeline"):
        bm.forward_backward(model, batch, loss_fn=with_penalty)
    model.zero_grad()
    assert_step_alike(model, plain, batch)


@on_ranks("hf", 2)
def test_copies_of_a_tied_weight_that_differ_are_refused():
    model = sharded(llama(), {"pp": 2})
    nn.init.constant_(model.lm_head.weight, bm.rank())
    with pytest.raises(ValueError, match=r"copies of 'model\.embed_tokens\.weight' differ"):
        bm.forward_backward(model, lm_batch())


@on_ranks("hf", 2, devices=["cpu"])
def test_bad_sizes_and_schedules_are_named():
    with pytest.raises(ValueError, match="tp=1, pp=3 and dp=1 need 3 ranks, and there are 2"):
        parallelize(llama(), pp=3)
    with pytest.raises(ValueError, match=r"Unknown schedule 'gpype'.*GPipe"):
        parallelize(llama(), pp=2, schedule="gpype")
    model = parallelize(llama(), pp=2, schedule=" dual-pipe V")
    with pytest.raises(ValueError, match='"DualPipeV" cannot run 3 micro-batches on 4 stages'):
        bm.forward_backward(model, lm_batch(), 3)


@on_ranks("bmt", 2, devices=["cpu"])
def test_a_backend_that_cannot_send_refuses_before_anything_changes():
    model = llama()
    shapes = [param.shape for param in model.parameters()]
    with pytest.raises(NotImplementedError, match="'bmt' cannot send"):
        parallelize(model, pp=2)
    assert [param.shape for param in model.parameters()] == shapes


def fail_on_one_rank(layout, how):
    model = sharded(llama(), layout)

    def hook(*_):
        if how == "dies":
            os._exit(0)
        if how == "freezes":
            time.sleep(30)
        raise KeyError("on one rank alone")

    if bm.rank() == bm.world_size() - 1:
        model.model.layers[2].mlp.register_forward_pre_hook(hook)
    bm.forward_backward(model, lm_batch(), 2)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("layout", "how", "message"),
    [
        ({"pp": 2}, "dies", "lost contact|exited"),
        ({"pp": 2}, "freezes", "lost contact"),
        ({"pp": 2, "tp": 2}, "raises", "on one rank alone"),
    ],
)
def test_a_rank_that_cannot_tell_the_others_ends_them_within_the_timeout(layout, how, message):
    ranks = layout["pp"] * layout.get("tp", 1)
    with pytest.raises(bm.LaunchError, match=message):
        bm.launch(fail_on_one_rank, ranks, args=(layout, how), device="cpu", timeout=20)
