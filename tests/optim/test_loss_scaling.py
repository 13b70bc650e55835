"""The loss scale of "fp16-mixed", under a loop that knows nothing of it."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint as recomputed

import backendmap as bm
from backendmap import checkpoint
from backendmap.model.storage import to_local
from backendmap.optim.precision import find_scaler, step_was_skipped
from backendmap.parallel import CPInput, CPOutput, ParallelPlan, ParamId, parallelize
from tests.support import models
from tests.support.oracle import assert_same_state
from tests.support.precision import PAIRS, distance, on_layouts_quick_on

# In float16, a gradient of this size is 0.
TINY = 1e-7
CP_PLAN = {"layers.0": {ParamId(index=0): CPInput(1)}, "head": CPOutput(1)}


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([models.Layer(), models.Layer()])
        self.head = nn.Linear(7, 5)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def pair(cls=Stack, **layout):
    torch.manual_seed(0)
    plain = cls().to(bm.device())
    options = {"plan": ParallelPlan(cp_plan=CP_PLAN), "example_inputs": {"x": features(0)}}
    return parallelize(copy.deepcopy(plain), **layout, **options, precision="fp16-mixed"), plain


def features(seed):
    return torch.randn(4, 6, 7, generator=torch.Generator().manual_seed(seed)).to(bm.device())


def mine(model, rows):
    dims = bm.parallel_dims(model)
    return rows.chunk(dims.size("dp"))[dims.rank("dp")]


def loss_of(model, x):
    return model(x).square().mean()


def scale_of(model):
    return find_scaler(model).state_dict()["scale"]


def assert_near(found, expected):
    """Equal up to the rounding of float16."""
    assert distance(found, expected) < 5e-3 * distance(dict.fromkeys(found, torch.zeros(())), found)


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters()}


def step_of(model, optimizer):
    before = {key: value.clone() for key, value in bm.full_state_dict(model).items()}
    optimizer.step()
    optimizer.zero_grad()
    return {key: value - before[key] for key, value in bm.full_state_dict(model).items()}


@on_layouts_quick_on(["hf-tp2", "hf-dp2", "bmt-dp2"], "tp", "cp", "dp", *PAIRS)
def test_tiny_gradients_accumulate_and_are_clipped_at_their_true_size(layout):
    model, plain = pair(**layout)
    for seed in range(2):
        (TINY * loss_of(model, mine(model, features(seed)))).backward()
        (TINY * loss_of(plain, features(seed))).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), TINY / 10)
    assert_close(bm.clip_grad_norm_(model, TINY / 10), norm, rtol=5e-3, atol=0)
    ours, theirs = (
        bm.optimizer(model, torch.optim.SGD, lr=1e6),
        torch.optim.SGD(plain.parameters(), 1e6),
    )
    assert_near(step_of(model, ours), step_of(plain, theirs))
    assert not step_was_skipped(ours)
    assert scale_of(model) == 2**16


def torchs_own(model, cls, **options):
    return cls(model.parameters(), **options)


@on_layouts_quick_on(["hf-tp2", "hf-dp2", "bmt-dp2"], "tp", "cp", "dp", *PAIRS)
@pytest.mark.parametrize(
    "make", [bm.optimizer, partial(torchs_own, fused=True)], ids=["own", "torch"]
)
def test_if_one_ranks_shard_of_one_gradient_overflows_all_skip_and_lower_the_scale(layout, make):
    model, plain = pair(**layout)
    optimizer = make(model, torch.optim.AdamW, lr=0.1, eps=1.0)
    loss_of(model, mine(model, features(0))).backward()
    if bm.rank() == bm.world_size() - 1:
        weight = next(p for n, p in model.named_parameters() if "1.down" in n and p.numel())
        to_local(weight, weight.grad).view(-1)[0] = torch.inf
    optimizer.step()
    optimizer.zero_grad()
    assert step_was_skipped(optimizer)
    assert scale_of(model) == 2**15
    assert_same_state(model, plain, rtol=0, atol=0)
    # The next step is the first of one process, so the optimizer's state has not moved either.
    loss_of(model, mine(model, features(1))).backward()
    loss_of(plain, features(1)).backward()
    theirs = torch.optim.AdamW(plain.parameters(), lr=0.1, eps=1.0)
    assert_near(step_of(model, optimizer), step_of(plain, theirs))
    assert not step_was_skipped(optimizer)
    assert scale_of(model) == 2**15


@on_layouts_quick_on(["hf-dp2"], "dp")
def test_an_overflow_in_one_replicas_first_microbatch_stops_two_optimizers_after_any_clipping(
    layout,
):
    model, plain = pair(**layout)
    params = list(model.parameters())
    optimizers = [
        torch.optim.SGD(part, lr=0.1, weight_decay=1) for part in (params[:3], params[3:])
    ]
    for factor in (1e3 if bm.rank() else 1, 1):
        (factor * loss_of(model, features(0))).backward()
    for param in params:
        to_local(param, param.grad).nan_to_num_(0, 1, -1)
    for optimizer in optimizers:
        optimizer.step()
    assert all(map(step_was_skipped, optimizers))
    assert scale_of(model) == 2**15
    assert_same_state(model, plain, rtol=0, atol=0)


@on_layouts_quick_on([], "dp")
@pytest.mark.parametrize("copies", [1, 2])
def test_an_optimizer_of_whole_matrices_skips_too(layout, copies):
    model, plain = pair(**layout, dp_replicate=copies)
    optimizer = bm.optimizer(model, torch.optim.Adafactor)
    for factor in (1e3 if bm.rank() else 1, 1):
        assert_same_state(model, plain, rtol=0, atol=0)
        (factor * loss_of(model, mine(model, features(0)))).backward()
        found = step_of(model, optimizer)
    loss_of(plain, features(0)).backward()
    expected = step_of(plain, torch.optim.Adafactor(plain.parameters()))
    assert_near(*({k: v for k, v in each.items() if v.dim() == 2} for each in (found, expected)))


def test_the_scale_moves_as_that_of_gradscaler_also_with_a_closure():
    model, plain = pair()
    find_scaler(model).load_state_dict({"scale": 2.0**16, "growth_tracker": 1998})
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(scaler.state_dict() | {"_growth_tracker": 1998})
    ours, theirs = (torch.optim.Adam(each.parameters()) for each in (model, plain))
    scales = []
    for factor in (1, 1, 1, 100, 100, 1):
        ours.step(lambda: (factor * loss_of(model, features(0))).backward())  # noqa: B023
        with torch.autocast("cpu", torch.float16):
            output = plain(features(0))
        scaler.scale(factor * output.float().square().mean()).backward()
        scaler.step(theirs)
        scaler.update()
        for each in (model, plain):
            each.zero_grad()
        scales.append(scale_of(model))
        assert scales[-1] == scaler.get_scale()
        assert_same_state(model, plain, rtol=0, atol=0)
    assert scales == [2**power for power in (16, 17, 17, 16, 15, 15)]


@on_layouts_quick_on([], "tp", "dp")
@pytest.mark.parametrize("fused", [False, True])
def test_a_gradscaler_on_top_is_right(layout, fused):
    model, plain = pair(**layout)
    scaler = torch.amp.GradScaler(bm.device().type, 2.0**7)
    ours, theirs = (
        torch.optim.Adam(e.parameters(), 0.1, eps=1.0, fused=fused) for e in (model, plain)
    )
    for _ in range(12):
        scaler.scale(loss_of(model, mine(model, features(0)))).backward()
        scaler.step(ours)
        scaler.update()
        ours.zero_grad()
        found = {
            k: v.cpu() - plain.state_dict()[k].cpu() for k, v in bm.full_state_dict(model).items()
        }
        if any(change.any() for change in found.values()):
            break
    loss_of(plain, features(0)).backward()
    assert_near(found, step_of(plain, theirs))


def test_a_penalty_an_input_and_autograd_grad_get_true_gradients():
    model, plain = pair()
    found = []
    for each in (model, plain):
        x = features(0).requires_grad_()
        penalty = sum(param.square().sum() for param in each.parameters()) / 100
        loss = loss_of(each, x) + penalty + each(x * 2).mul_(3).mean() / 10
        (alone,) = torch.autograd.grad(loss, each.head.weight, retain_graph=True)
        loss.backward()
        found.append(gradients(each) | {"x": x.grad, "alone": alone})
    for name, expected in found[1].items():
        assert_near({name: found[0][name]}, {name: expected})


class Reentrant(Stack):
    def forward(self, x):
        def inner(x):
            return recomputed(self.layers[1], x, use_reentrant=True) @ self.head.weight.T

        return recomputed(inner, self.layers[0](x), use_reentrant=True) + self.head.bias


@pytest.mark.parametrize("use_reentrant", [None, False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpoints_in_and_around_the_model_are_scaled_once(use_reentrant):
    model, plain = pair(Reentrant)
    call = partial(recomputed, loss_of, use_reentrant=use_reentrant)
    for each in (model, plain):
        loss = (loss_of if use_reentrant is None else call)(each, features(0).requires_grad_())
        (TINY * loss).backward()
    for name, expected in gradients(plain).items():
        assert_near({name: gradients(model)[name]}, {name: expected})


def with_a_kept_activation(model, output_weight):
    kept = []
    model.layers[0].up.register_forward_hook(lambda *args: kept.append(args[2]))
    loss = loss_of(model, features(0))
    return kept[0].float().square().mean() + (loss * output_weight if output_weight else 0)


def with_a_gradient_penalty(model):
    x = features(0).requires_grad_()
    loss = loss_of(model, x)
    return loss + 10 * torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


@pytest.mark.parametrize(
    "loss",
    [
        partial(with_a_kept_activation, output_weight=1),
        partial(with_a_kept_activation, output_weight=0),
        with_a_gradient_penalty,
    ],
)
def test_a_loss_that_enters_the_model_elsewhere_is_not_scaled_and_says_so(loss):
    model, plain = pair()
    loss(plain).backward()
    with pytest.warns(UserWarning, match="without loss scaling.*bf16-mixed"):
        loss(model).backward()
    assert_near(*({k: g for k, g in gradients(e).items() if g is not None} for e in (model, plain)))


@on_layouts_quick_on([], "dp", backends=["hf"], devices=["sim"])
def test_a_kept_activation_is_found_from_the_thread_of_a_device_too(layout):
    model, _ = pair(**layout)
    with pytest.warns(UserWarning, match="without loss scaling"):
        with_a_kept_activation(model, 1).backward()


def test_a_copy_of_the_model_has_its_own_scale_and_a_copy_of_a_layer_shares_it():
    model, _ = pair()
    for copied, scale in ((copy.deepcopy(model), 2**16), (copy.deepcopy(model.head), 2**15)):
        optimizer = torch.optim.SGD(copied.parameters())
        (1e3 * loss_of(copied, features(0))).backward()
        optimizer.step()
        assert step_was_skipped(optimizer)
        assert (scale_of(copied), scale_of(model)) == (2**15, scale)


def test_an_optimizer_of_a_frozen_models_input_skips_too():
    model, _ = pair()
    model.requires_grad_(False)
    prompt = nn.Parameter(features(0))
    optimizer = torch.optim.SGD([prompt], lr=0.1)
    for factor, is_skipped in ((1e3, True), (1, False)):
        (factor * loss_of(model, prompt)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert step_was_skipped(optimizer) == torch.equal(prompt, features(0)) == is_skipped
    assert scale_of(model) == 2**15
    assert prompt.isfinite().all()


@on_layouts_quick_on(["hf-dp2"], "tp", "dp")
def test_a_checkpoint_restores_the_scale(layout, tmp_path):
    model, plain = pair(**layout)
    optimizer = bm.optimizer(model, torch.optim.SGD, lr=0.1)
    for factor in (1e3, 1e3, 1):
        (factor * loss_of(model, features(0))).backward()
        optimizer.step()
        optimizer.zero_grad()
    checkpoint.save(tmp_path, model, optimizer)
    resumed, _ = pair(**layout)
    checkpoint.load(tmp_path, resumed, bm.optimizer(resumed, torch.optim.SGD))
    assert find_scaler(resumed).state_dict() == {"scale": 2**14, "growth_tracker": 1}
    checkpoint.load(tmp_path, plain)
    assert_same_state(resumed, plain, rtol=0, atol=0)
