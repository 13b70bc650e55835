"""Outside its own layer, a shard gives the full model's result or raises."""

import copy
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.optimizer import _foreach_supported_types
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap.parallel import parallelize
from tests.support import models
from tests.support.habits import (
    assert_steps_alike,
    backward_alike,
    llama,
    lm_loss,
    next_token_loss,
    on_layouts,
    sgd,
    sharded,
)
from tests.support.models import batch
from tests.support.oracle import assert_descends_alike, assert_same_state
from tests.support.pairs import of_all
from tests.support.ranks import on_ranks

HEADS = {
    "linear": lambda hidden, weight: functional.linear(hidden, weight),
    "matmul": lambda hidden, weight: hidden @ weight.T,
    "cast": lambda hidden, weight: torch.matmul(hidden, weight.to(hidden.dtype).t()),
    "einsum": lambda hidden, weight: torch.einsum("bsh,vh->bsv", hidden, weight),
    "normalized": lambda hidden, weight: hidden @ functional.normalize(weight, dim=1).T,
    "contiguous": lambda hidden, weight: hidden @ (2 * weight).T.contiguous(),
    "first": lambda hidden, weight: (weight @ hidden.mT).mT,
    "detached": lambda hidden, weight: functional.linear(hidden, weight.detach()),
    "rows": lambda hidden, weight: hidden @ weight[torch.arange(53, device=weight.device)].T,
}


def own_head(head):
    def loss(model, ids, _):
        hidden = model.model(ids).last_hidden_state
        return next_token_loss(head(hidden, model.lm_head.weight), ids)

    return loss


@on_layouts("tp", "dp")
def test_a_loss_that_reads_the_head_gets_all_of_it(layout):
    plain = llama()
    model = sharded(plain, **layout)
    for head in HEADS.values():
        assert_steps_alike(model, plain, own_head(head), steps=1)
    with torch.no_grad():
        for loss in map(own_head, HEADS.values()):
            assert_close(loss(model, batch(0), 0), loss(plain, batch(0), 0))


def torch_clip(model, **options):
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, **options)
    norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
    assert norm > 0.1
    return norm


@on_layouts("tp", "dp")
def test_torchs_clipping_takes_the_full_norm(layout):
    plain = llama()
    model = sharded(plain, **layout)
    for options in ({}, {"foreach": False}, {"norm_type": 1, "foreach": True}):
        assert_steps_alike(model, plain, before_step=lambda m, o=options: torch_clip(m, **o))


def with_penalty(model, ids, replica):
    return lm_loss(model, ids) + 0.01 * (1 + replica) * sum(
        p.square().sum() for p in model.parameters()
    )


@on_layouts({"tp": 2, "dp": 2})
def test_all_of_this_holds_when_the_shards_are_sharded_again(layout):
    plain = llama()
    model = sharded(plain, **layout)
    assert_steps_alike(model, plain, own_head(HEADS["linear"]), before_step=torch_clip)
    if bm.detect(model) == "hf":
        assert_steps_alike(model, plain, with_penalty)


@on_layouts("tp")
def test_a_penalty_on_the_parameters_has_the_full_value_or_raises(layout):
    plain = llama()
    model = sharded(plain, **layout)
    if bm.detect(model) == "hf":
        return assert_steps_alike(model, plain, with_penalty)
    with pytest.raises(NotImplementedError, match=r"layers\.0\..*weight is sharded.*weight_decay"):
        with_penalty(model, batch(0), 0)


@on_ranks("hf", 2)
def test_a_penalty_frees_its_graph_and_refuses_a_second_derivative():
    weight = sharded(llama(), tp=2).lm_head.weight
    squares = weight.square().sum()
    (slope,) = torch.autograd.grad(squares.sqrt(), weight, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"weight is sharded.*second derivative"):
        slope.sum().backward()
    dropped = weakref.ref(weight.square().sum())
    assert dropped() is None


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        return (hidden @ weight.T).logsumexp(-1).mean()


@on_layouts("tp")
def test_a_use_that_cannot_be_made_whole_raises(layout):
    model = sharded(llama(), **layout)
    hidden = model.model(batch(0)).last_hidden_state
    for use in (
        lambda weight: FusedLoss.apply(hidden, weight),
        lambda weight: weight.view(-1).sum().backward(),
        lambda weight: hidden @ weight.chunk(2)[0].T,
        lambda weight: weight.softmax(0).backward(torch.ones_like(weight)),
    ):
        with pytest.raises(NotImplementedError, match=r"embed_tokens\.weight is sharded"):
            use(model.lm_head.weight)


@on_ranks("hf", 2)
def test_a_use_in_compiled_or_checkpointed_code_gets_all_of_it_too():
    plain = llama()
    model, hidden = sharded(plain, tp=2), torch.ones(2, 24, dtype=torch.float64, device=bm.device())
    expected = hidden @ plain.lm_head.weight.T
    for head in (
        torch.compile(HEADS["linear"], backend="eager"),
        torch.compile(HEADS["matmul"], backend="aot_eager"),
        partial(checkpoint, functional.linear, use_reentrant=False),
    ):
        assert_close(head(hidden, model.lm_head.weight), expected)


@on_ranks("hf", 2)
def test_a_use_on_one_rank_alone_raises_on_all():
    model = sharded(llama(), tp=2)
    with pytest.raises(ValueError, match=r"norm\(\) on model\.embed_tokens\.weight"):
        model(batch(0)) if bm.rank() else model.lm_head.weight.norm()


@on_ranks("hf", 2)
def test_reads_outside_autograd_are_local():
    plain = llama()
    model = sharded(plain, tp=2)
    backward_alike(model, plain)
    if bm.rank() == 1:  # A collective would hang.
        weight, rows = model.lm_head.weight, plain.lm_head.weight[27:]
        assert (isinstance(weight, nn.Parameter), weight.shape) == (True, rows.shape)
        assert_close(weight.detach().norm(), rows.norm())
        assert_close(weight.data.sum(), rows.sum())
        assert_close(weight.grad.norm(), plain.lm_head.weight.grad[27:].norm())
        with torch.no_grad():
            assert_close(weight.square().mean(), rows.square().mean())
        assert {type(value) for value in model.state_dict().values()} == {torch.Tensor}
        assert type(pickle.loads(pickle.dumps(weight))) is nn.Parameter
        assert weight[0, 0].item() == nn.Parameter(weight).view(-1)[0].item() == rows[0, 0].item()
        assert len(nn.utils.parameters_to_vector(model.parameters()).detach()) > weight.numel()
        assert repr(weight).startswith("Parameter containing")


@on_ranks("hf", 2)
def test_a_layer_computes_on_plain_tensors():
    model, seen = sharded(llama(), tp=2), set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (functional.linear, functional.embedding):
                seen.add(type(args[1]))
            return func(*args, **(kwargs or {}))

    with Watch():
        model(batch(0))
    assert seen == {nn.Parameter, torch.Tensor}


@on_layouts("tp")
@pytest.mark.parametrize(("option", "kernel"), [("foreach", "_foreach_lerp_"), ("fused", "_fused")])
def test_torchs_optimizers_keep_their_fast_paths(layout, option, kernel):
    plain = llama()
    model = sharded(plain, **layout)
    # What torch asks before it takes the foreach path by default.
    assert type(next(model.parameters())) in _foreach_supported_types
    optimizers = [torch.optim.AdamW(m.parameters(), **{option: True}) for m in (model, plain)]
    assert_steps_alike(model, plain, optimizers=optimizers)
    lm_loss(model, batch(0)).backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizers[0].step()
    assert any(kernel in event.name for event in profile.events())


@on_layouts("tp")
def test_a_scaler_skips_the_step_on_all_ranks_or_on_none(layout):
    plain = llama().float()
    model = sharded(plain, **layout)
    scaler, (optimizer,) = torch.amp.GradScaler(bm.device().type), sgd(model)
    scaler.scale(lm_loss(model, batch(0))).backward()
    next(model.parameters()).grad.view(-1)[: bm.rank()] = float("inf")
    scaler.step(optimizer)
    assert_same_state(model, plain)


@on_layouts("tp")
def test_an_optimizer_that_needs_all_weights_at_once_is_refused(layout):
    model = sharded(llama(), **layout)
    with pytest.raises(ValueError, match=r"LBFGS may depend.*embed_tokens\.weight"):
        torch.optim.LBFGS(model.parameters()).step(lambda: 0.0)


@on_ranks("hf", 2)
def test_an_initializer_draws_the_full_tensor_or_raises():
    plain = llama()
    model = sharded(plain, tp=2)
    for each in (model, plain):
        torch.manual_seed(1)
        mlp = each.model.layers[0].mlp
        nn.init.kaiming_uniform_(mlp.down_proj.weight)
        mlp.up_proj.weight.data.normal_(std=0.1)
        nn.init.constant_(mlp.gate_proj.weight, 0.5)
    assert_same_state(model, plain)
    for init in (nn.init.xavier_uniform_, nn.init.orthogonal_, nn.init.eye_):
        with pytest.raises(RuntimeError, match=r"shard of model\.embed_tokens.*before it is"):
            init(model.lm_head.weight)
    for write in (lambda w: w.data.__setitem__(slice(-2, None), 0), lambda w: w.data[2].zero_()):
        with pytest.raises(RuntimeError, match=r"index into model\.embed_tokens\.weight"):
            write(model.lm_head.weight)
    assert_same_state(model, plain)


@on_ranks("bmt", 2, tp_size=2)
def test_an_initializer_raises_on_bmtrain():
    plain = llama()
    model = sharded(plain, tp=2)
    for weight in (model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight):
        for init in (nn.init.normal_, nn.init.trunc_normal_, lambda w: w.data.uniform_()):
            with pytest.raises(RuntimeError, match="Initialize the model before it is sharded"):
                init(weight)
    assert_same_state(model, plain)


@on_layouts("tp", "dp")
def test_load_state_dict_takes_full_tensors_and_this_ranks_shards(layout):
    plain = llama()
    model = sharded(plain, **layout)
    own, changed = copy.deepcopy(model.state_dict()), copy.deepcopy(plain)
    for parameter in changed.parameters():
        parameter.data += torch.arange(parameter.numel()).view_as(parameter).to(parameter)
    model.load_state_dict(changed.state_dict())
    assert_same_state(model, changed)
    model.model.layers[1].load_state_dict(plain.model.layers[1].state_dict())
    changed.model.layers[1].load_state_dict(plain.model.layers[1].state_dict())
    assert_same_state(model, changed)
    model.load_state_dict(own)
    assert_same_state(model, plain)


@on_layouts("tp")
def test_the_shards_of_another_rank_are_refused(layout, tmp_path):
    plain = llama()
    model = sharded(plain, **layout)
    torch.save(model.state_dict(), tmp_path / f"{bm.rank()}.pt")
    bm.average(0.0)
    first, other = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1 - bm.rank()))
    even = {key: value for key, value in first.items() if "down_proj" not in key}
    for state in (first, other, even):
        with pytest.raises(ValueError, match=r"\.weight.*each rank's own state dict"):
            model.load_state_dict(state, strict=False)
    assert_same_state(model, plain)


@on_ranks("hf", 2)
def test_the_same_shard_on_all_ranks_is_refused_without_any_metadata():
    model = sharded(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)), tp=2)
    with pytest.raises(ValueError, match=r"same shard of 0\.weight"):
        model.load_state_dict({name: of_all(part)[0] for name, part in model.state_dict().items()})


@on_ranks("hf", 2)
def test_the_mark_outlasts_casts_and_copies():
    plain = llama()
    model = copy.deepcopy(sharded(plain, tp=2).float()).double()
    model.load_state_dict(model.state_dict(), assign=True)
    plain.float().double()
    hidden = torch.ones(1, 24, dtype=torch.float64, device=bm.device())
    assert_close(*(hidden @ each.lm_head.weight.T for each in (model, plain)))
    assert {type(p) for p in bm.convert(model, to="hf").parameters()} == {nn.Parameter}


@on_layouts("dp")
@pytest.mark.parametrize("name", ["model.norm", "model.layers.1.mlp.up_proj"])
def test_a_forward_pass_that_edits_a_gathered_weight_raises(layout, name):
    model = sharded(llama(), **layout)
    model.get_submodule(name).register_forward_pre_hook(lambda layer, _: clip_in_place(layer))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"{name}\.weight.*lost"):
            model(batch(0))


def clip_in_place(layer):
    layer.weight.data.clamp_(max=0.01)


@on_ranks("hf", 2)
def test_a_data_parallel_weight_is_a_dtensor_that_names_itself():
    plain = llama()
    model = sharded(plain, dp=2)
    assert_steps_alike(model, plain, with_penalty)
    weight = model.model.layers[0].mlp.up_proj.weight
    assert_close(weight.full_tensor(), plain.model.layers[0].mlp.up_proj.weight)
    for each in (model, plain):
        torch.manual_seed(1)
        nn.init.xavier_normal_(each.model.layers[0].mlp.up_proj.weight)
        each.model.norm.weight.data.uniform_()
    assert_same_state(model, plain)
    with pytest.raises(NotImplementedError, match=r"layers\.0\.mlp\.up_proj\.weight is sharded"):
        torch.ones(24, dtype=torch.float64, device=bm.device()) @ weight.T


@on_ranks("hf", 2)
def test_a_weight_that_only_a_penalty_reaches_counts_once_in_the_norm():
    def loss(model, ids):
        penalty = model.layers[1].spare.weight.T.sum()
        return models.net_loss(model, ids) + getattr(penalty, "full_tensor", penalty.clone)()

    plain = models.net()
    assert_descends_alike(sharded(plain, dp=2), plain, loss, clip=(0.01,))


@on_ranks("hf", 2)
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has removed it")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_data_parallel_model_may_have_a_traced_module():
    def build():
        torch.manual_seed(0)
        traced = torch.jit.trace(nn.Tanh(), torch.ones(2))
        return nn.Sequential(nn.Embedding(13, 7), traced, nn.Linear(7, 13)).to(bm.device()).double()

    assert_descends_alike(parallelize(build(), dp=2), build())


@on_layouts("tp", "dp")
def test_an_optimizer_may_clip_inside_its_step(layout):
    class Clipping(torch.optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
            super().step()

    plain = llama()
    model = sharded(plain, **layout)
    optimizers = [Clipping(each.parameters(), lr=1) for each in (model, plain)]
    assert_steps_alike(model, plain, optimizers=optimizers, steps=1)
    for each, optimizer in zip((model, plain), optimizers := sgd(model, plain), strict=True):
        optimizer.register_step_pre_hook(lambda *_, each=each: [torch_clip(each), None][1])
    assert_steps_alike(model, plain, optimizers=optimizers, steps=1)


@on_ranks("hf", 2)
def test_a_penalty_on_the_gradients_has_the_full_value():
    def loss(model, ids, _):
        output = model(ids.double()).square().mean()
        grads = torch.autograd.grad(output, list(model.parameters()), create_graph=True)
        return output + sum(grad.square().sum() for grad in grads)

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5)).to(bm.device()).double()
    assert_steps_alike(sharded(plain, tp=2), plain, loss, steps=1)


@on_ranks("hf", 2)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_data_parallel_model_compiles(backend):
    plain = models.net()
    model = torch.compile(sharded(plain, dp=2), backend=backend)
    assert_steps_alike(model, plain, lambda each, ids, _: models.net_loss(each, ids))
