"""Expert parallelism gives the numbers of one process, wherever the tokens go."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap.model import traversal
from backendmap.parallel import CPInput, CPOutput, ParallelPlan, ParamId
from tests.support import mixtures, models
from tests.support.habits import assert_steps_alike, backward_alike, lm_loss, sharded
from tests.support.mixtures import mixture, on_ep, toy, toy_inputs, toy_loss
from tests.support.oracle import assert_same_state

in_each_form = pytest.mark.parametrize("form", ["stacked", "list"])
# transformers' routers and norms compute in float32.
FLOAT32 = {"rtol": 1e-5, "atol": 1e-6}


def sharded_toy(plain, layout, **options):
    model = sharded(plain, **layout, example_inputs=toy_inputs(), **options)
    placed = [ref.path for ref in traversal.parameter_refs(model) if ref._is_ep_sharded]
    assert placed == [name for name, _ in plain.named_parameters() if ".experts." in name]
    return model


def clip(model):
    if bm.parallel_dims(model).size("ep") == 1:
        return nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    return bm.clip_grad_norm_(model, 0.05)


def assert_sgd_alike(model, plain, loss):
    """Take two clipped steps. `loss` has the model, a replica's batch and that replica's index."""
    dims = bm.parallel_dims(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=1.0) for each in (model, plain)]
    for step in range(2):
        shares = models.batch(step).chunk(dims.size("dp"))
        expected = [loss(plain, ids, replica) for replica, ids in enumerate(shares)]
        found = loss(model, shares[dims.rank("dp")], dims.rank("dp"))
        assert_close(found, expected[dims.rank("dp")], **FLOAT32)
        found.backward()
        torch.stack(expected).mean().backward()
        assert_close(clip(model), clip(plain), **FLOAT32)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(model, plain, **FLOAT32)


@on_ep(
    "hf dp=2 ep=2",
    "hf tp=2 dp=2 ep=4",
    "bmt dp=2 ep=2",
    thorough=(
        "hf tp=2 ep=2",
        "hf tp=4 ep=2",
        "hf dp=3 ep=3",
        "hf dp=4 ep=2",
        "hf tp=2 dp=2 ep=2",
        "hf tp=2 dp=3 ep=3",
        "bmt dp=4 ep=2",
        "bmt tp=2 dp=2 ep=4",
    ),
)
@pytest.mark.parametrize(
    "form", ["stacked", pytest.param("list", marks=pytest.mark.thorough), "by slot"]
)
def test_five_experts_train_as_in_one_process_on_batches_of_different_lengths(layout, form):
    plain = toy(form)
    assert_steps_alike(sharded_toy(plain, layout), plain, toy_loss, before_step=clip)


@on_ep("hf dp=4 ep=4", thorough=("hf tp=4 ep=4", "bmt dp=4 ep=4"))
@in_each_form
def test_two_experts_train_on_four_ranks(layout, form):
    plain = toy(form, count=2, top_k=1)
    assert_steps_alike(sharded_toy(plain, layout), plain, toy_loss, before_step=clip)


@on_ep("hf dp=2 ep=2", thorough=("hf tp=2 ep=2", "hf dp=4 ep=2", "bmt dp=4 ep=2"))
@in_each_form
def test_when_all_tokens_go_to_one_expert_adamw_moves_the_others_as_in_one_process(layout, form):
    """Fused weights get zeros, and so decay. Those of a module that is not called get None."""
    plain = toy(form, top_k=1)
    model = sharded_toy(plain, layout)
    optimizers = [torch.optim.AdamW(each.parameters(), weight_decay=0.5) for each in (model, plain)]
    assert_steps_alike(model, plain, toy_loss, optimizers, steps=1)  # So that all have momentum.
    bm.load_full_state_dict(model, mixtures.prefer_first_expert(plain).state_dict())
    assert_steps_alike(model, plain, toy_loss, optimizers)
    ours, theirs = (
        [float(optimizer.state.get(p, {}).get("step", 0)) for p in each.parameters()]
        for optimizer, each in zip(optimizers, (model, plain), strict=True)
    )
    assert ours == theirs
    assert (min(theirs) < 3) == (form == "list")


@on_ep("hf dp=2 ep=2", thorough=("hf tp=2 dp=2 ep=4", "bmt dp=2 ep=2"))
@in_each_form
def test_a_replica_without_tokens_serves_the_others(layout, form):
    def loss(model, ids, replica):
        return model(ids[: 1 - replica, :1]).square().sum()

    plain = toy(form)
    # That replica's loop over a list uses no routing weight, and so not the router.
    model = sharded_toy(plain, layout, find_unused_parameters=form == "list")
    assert_steps_alike(model, plain, loss)


@on_ep("hf tp=4 ep=2", thorough=("hf tp=4 ep=4", "hf tp=3 ep=3", "bmt tp=4 ep=2"))
@in_each_form
def test_a_call_may_have_fewer_tokens_than_tp_has_ranks(layout, form):
    plain = toy(form)
    model = sharded_toy(plain, layout)
    for tokens in range(4):
        ids = toy_inputs()["ids"][:tokens, :1]
        assert_steps_alike(model, plain, lambda m, *_, ids=ids: m(ids).square().sum(), steps=1)


@on_ep("hf dp=2 ep=2", thorough=("hf tp=2 ep=2", "hf dp=4 ep=4", "bmt dp=2 ep=2"))
@in_each_form
@pytest.mark.parametrize(
    "trained",
    ["experts", *(pytest.param(n, marks=pytest.mark.thorough) for n in ("router", "head"))],
)
def test_frozen_experts_and_inputs(layout, form, trained):
    plain = toy(form, count=3)
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_steps_alike(sharded_toy(plain, layout), plain, toy_loss)


@on_ep("hf dp=2 ep=2", thorough=("hf tp=2 ep=2", "hf dp=4 ep=2", "bmt dp=2 ep=2"))
@in_each_form
@pytest.mark.parametrize("is_reentrant", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_rank_that_gets_no_token_recomputes_a_checkpoint_with_the_others(
    layout, form, is_reentrant
):
    plain = mixtures.prefer_first_expert(toy(form, top_k=1))
    for layer in (*plain.layers, plain.last):
        layer.shared = nn.Identity()  # So that the experts save the last tensor.
    loss = partial(toy_loss, run=partial(checkpoint, use_reentrant=is_reentrant))
    assert_steps_alike(sharded_toy(plain, layout), plain, loss)


@on_ep("hf tp=2 ep=2")
def test_the_ranks_of_a_replica_draw_alike_after_dropout_in_experts(layout):
    model = sharded_toy(mixtures.prefer_first_expert(toy("list", top_k=1, dropout=0.5)), layout)
    first, second = (model(**toy_inputs()) for _ in range(2))
    assert not torch.equal(first, second)
    drawn = torch.rand(3, device=bm.device())
    assert_close(bm.average(drawn), drawn)


@on_ep("hf dp=2 ep=2", thorough=("hf tp=2 ep=2",))
def test_a_loss_from_hooks_on_the_members_of_a_list_is_the_callers(layout):
    def loss(model, ids, replica):
        seen = []
        hooks = [
            expert.register_forward_hook(lambda _, __, output: seen.append(output.square().mean()))
            for expert in model.last.experts
        ]
        total = toy_loss(model, ids, replica) + sum(seen)
        for hook in hooks:
            hook.remove()
        return total

    plain = toy("list")
    assert_steps_alike(sharded_toy(plain, layout), plain, loss)


@on_ep("hf dp=2 ep=2")
@pytest.mark.parametrize("is_late", [False, True])
def test_a_hook_inside_an_expert_warns_that_it_sees_other_rows(layout, is_late):
    plain = toy("list")
    model = sharded_toy(plain, layout) if is_late else plain
    with pytest.warns(UserWarning, match=r"last.experts.2.1 runs on its expert's rank"):  # noqa: PT031
        model.last.experts[2][1].register_forward_hook(lambda *_: None)
        if not is_late:
            sharded_toy(plain, layout)


@on_ep(
    "hf dp=2 ep=2", thorough=("hf tp=2 ep=2", "hf tp=2 dp=2 ep=4", "hf dp=4 ep=2", "bmt dp=2 ep=2")
)
@pytest.mark.parametrize("users", [(), pytest.param((1,), marks=pytest.mark.thorough)])
def test_experts_have_no_gradient_if_all_replicas_use_only_the_routers_logits(layout, users):
    class Routed(mixtures.Sparse):
        def forward(self, hidden):
            return super().forward(hidden), self.router(hidden)

    def loss(model, ids, replica):
        output, logits = model(torch.eye(6).to(bm.device(), torch.float64)[ids % 6])
        return logits.square().mean() + (output.mean() if replica in users else 0)

    torch.manual_seed(0)
    plain = Routed("list", 5, 2, 0.0).to(bm.device(), torch.float64)
    plain.shared = nn.Identity()
    inputs = {"hidden": torch.randn(3, 8, 6).to(bm.device(), torch.float64)}
    assert_steps_alike(sharded(plain, **layout, example_inputs=inputs), plain, loss)


@on_ep(thorough=("hf dp=2 ep=2", "hf tp=2 ep=2", "hf dp=4 ep=2"))
@in_each_form
def test_a_compiled_model_trains_as_one_process(layout, form):
    torch.compiler.reset()
    model = sharded_toy(plain := toy(form), layout)
    assert_steps_alike(torch.compile(model, backend="aot_eager"), plain, toy_loss)


@on_ep(thorough=("hf dp=2 ep=2", "bmt dp=2 ep=2"))
def test_an_expert_of_a_list_may_checkpoint_itself(layout):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    plain = toy("list")
    for expert in (*plain.layers[0].experts, *plain.last.experts):
        expert.__class__ = Checkpointed
    assert_steps_alike(sharded_toy(plain, layout), plain, toy_loss)


@on_ep(thorough=("hf dp=2 ep=2", "hf tp=2 ep=2"))
@in_each_form
def test_a_model_trains_after_a_call_in_inference_mode(layout, form):
    plain = toy(form)
    model = sharded_toy(plain, layout)
    with torch.inference_mode():
        assert_close(model(**toy_inputs()), plain(**toy_inputs()))
    assert_steps_alike(model, plain, toy_loss)


def balanced_loss(model, ids, replica):
    ids = torch.cat([ids, ids.flip(0)], 1)[:, : 9 - replica]
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    output = model(ids, attention_mask=mask, labels=ids, output_router_logits=True)
    assert output.aux_loss > 1
    return output.loss


@on_ep(
    "hf dp=2 ep=2",
    "hf cp=2 ep=2",
    thorough=(
        "hf tp=2 ep=2",
        "hf cp=2",
        "hf tp=2 cp=2 ep=4",
        "hf cp=2 dp=2 ep=2",
        "hf cp=2 dp=2 ep=4",
        "bmt dp=2 ep=2",
        "bmt cp=2 ep=2",
        "bmt tp=2 dp=2 ep=2",
    ),
)
def test_mixtral_trains_with_its_balancing_loss(layout):
    plain = mixture(router_aux_loss_coef=1.0)
    assert_sgd_alike(sharded(plain, **layout), plain, balanced_loss)


@on_ep(thorough=("hf cp=2 ep=2", "hf cp=2 dp=2 ep=4"))
def test_a_sequence_that_is_too_short_to_split_counts_once(layout):
    plain = mixture()
    assert_sgd_alike(
        sharded(plain, **layout), plain, lambda model, ids, at: lm_loss(model, ids[:, : 3 + 2 * at])
    )


@on_ep(thorough=("hf cp=2 ep=2", "hf cp=2 dp=2 ep=4"))
@in_each_form
def test_a_plan_of_the_users_own_splits_the_sequence_around_the_experts(layout, form):
    """The second replica's is too short to split."""

    def loss(model, ids, replica):
        return toy_loss(model, ids, 2 * replica)

    plain = toy(form)
    plan = {"": {ParamId("ids"): CPInput(1)}, "head": [CPOutput(1)]}
    if form == "list":
        plan |= {"layers.0": "tokenwise", "last": "tokenwise"}
    model = sharded_toy(plain, layout, plan=ParallelPlan(cp_plan=plan))
    assert_steps_alike(model, plain, loss)


@on_ep("hf tp=2 ep=2", thorough=("hf tp=2 dp=2 ep=4", "hf tp=4 ep=2", "bmt tp=2 ep=2"))
def test_with_sequence_parallelism(layout):
    plain = mixture(router_aux_loss_coef=1.0)
    assert_sgd_alike(sharded(plain, **layout, sequence_parallel=True), plain, balanced_loss)


@on_ep(thorough=("hf dp=2 ep=2", "hf cp=2 ep=2", "hf dp=4 ep=2", "bmt dp=2 ep=2"))
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_with_the_activation_checkpoints_of_transformers(layout):
    plain = mixture().train()
    model = sharded(plain, **layout)
    model.gradient_checkpointing_enable()
    assert_sgd_alike(model, plain, lm_loss)


@on_ep(
    "hf dp=2 ep=2", thorough=("hf tp=2 ep=2", "hf dp=4 ep=2", "hf cp=2 dp=2 ep=4", "bmt dp=2 ep=2")
)
def test_replicas_generate_different_numbers_of_tokens(layout):
    plain = mixture()
    model = sharded(plain, **layout)
    replica = bm.parallel_dims(model).rank("dp")
    ids, count = models.batch(replica)[: 1 + replica, : 5 - replica], 2 + 3 * replica
    options = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
    assert_close(model.generate(ids, **options), plain.generate(ids, **options))
    assert_sgd_alike(model, plain, lm_loss)


@on_ep(thorough=("hf dp=2 ep=2", "hf tp=2 ep=2", "bmt dp=2 ep=2"))
@in_each_form
def test_a_copy_trains_alone_and_a_conversion_runs_alone(layout, form):
    plain = toy(form)
    model, before = sharded_toy(plain, layout), copy.deepcopy(plain)
    assert_steps_alike(copy.deepcopy(model), plain, toy_loss)
    backward_alike(model, before, loss=toy_loss)
    whole = bm.convert(model, to="hf")
    if bm.rank() == 0:
        assert_close(whole(**toy_inputs()), before(**toy_inputs()))


@on_ep(thorough=("hf dp=2 ep=2", "bmt dp=2 ep=2"))
@in_each_form
def test_in_mixed_precision_with_a_rank_that_gets_no_token(layout, form):
    plain = mixtures.prefer_first_expert(toy(form, top_k=1)).float()
    model, ids = sharded_toy(plain, layout, precision="bf16-mixed"), models.batch(0)
    with torch.autocast(bm.device().type, torch.bfloat16):
        expected = toy_loss(plain, ids)
    found = toy_loss(model, ids)
    for loss in (found, expected):
        loss.backward()
    assert_close((found, clip(model)), (expected, clip(plain)), rtol=2e-2, atol=0)
