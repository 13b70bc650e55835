"""Muon, Adafactor and 8-bit Adam on shards: each matrix is updated in full, by one rank."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim import Adafactor, AdamW, Muon
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.layout import device_mesh
from backendmap.model import traversal
from backendmap.model.full_tensor import gather_full_tensor, piece_like
from backendmap.optim import owner_plan
from backendmap.optim.optimizer import adopt_optimizer
from backendmap.optim.precision import step_was_skipped
from backendmap.parallel import parallelize
from tests.support import models, saved
from tests.support.eight_bit import bitsandbytes_optim
from tests.support.habits import backward_alike, llama, lm_loss, on_layouts, sharded
from tests.support.oracle import assert_same_state, assert_trains_alike
from tests.support.ranks import on_ranks

thorough = pytest.mark.thorough
PAIRS = {"tp": 2, "dp": 2}, {"tp": 2, "cp": 2}, {"cp": 2, "dp": 2}

TransformersAdafactor = partial(transformers.Adafactor, relative_step=False, beta1=0.5)


def adamw_8bit(params, name="AdamW8bit", **options):
    # The tiny model's matrices would otherwise keep 32-bit state.
    return getattr(bitsandbytes_optim(), name)(params, min_8bit_size=300, **options)


CLASSES = Muon, Adafactor, TransformersAdafactor, adamw_8bit


def directly(model, cls, params, **options):
    return cls(params, **options)


def adopted(model, cls, params, **options):
    instance = cls(params, **options)
    return adopt_optimizer(model, adopt_optimizer(model, instance))


def build(model, cls, make=bm.optimizer):
    """Return the class with two groups; or Muon for the layers' matrices, and AdamW."""
    named = dict(model.named_parameters())
    matrices = [named.pop(name) for name in list(named) if "proj." in name]
    groups = [{"params": matrices}, {"params": list(named.values()), "lr": 0.003}]
    if cls is Muon:
        return [
            make(model, c, params=[g], lr=0.01) for c, g in zip((Muon, AdamW), groups, strict=True)
        ]
    return [make(model, cls, params=groups, lr=0.01, weight_decay=0.1)]


def assert_updates_alike(model, plain, optimizers, steps=range(3)):
    """With a schedule and clipping. In float64, no gradient is rounded to another bfloat16."""
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    for step in steps:
        backward_alike(model, plain, step)
        assert_close(
            bm.clip_grad_norm_(model, 0.5), nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        )
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    assert_same_state(model, plain)


def assert_equals_one_process(layout, cls, make=bm.optimizer):
    plain = llama()
    model = sharded(plain, **layout)
    ours, theirs = build(model, cls, make), build(plain, cls, directly)
    assert_updates_alike(model, plain, ours + theirs)
    return ours[0], theirs[0]


def total(value):
    return (bm.average(torch.tensor(value, dtype=torch.float64)) * bm.world_size()).round().tolist()


def state_elements(optimizer):
    """Return the size of each parameter's state on this rank."""
    states = (optimizer.state.get(p, {}) for g in optimizer.param_groups for p in g["params"])
    return [sum(v.numel() for v in state.values() if getattr(v, "ndim", 0)) for state in states]


def assert_each_class_equals_one_process(layout, classes=CLASSES):
    for cls in classes:
        is_replicated = "tp" not in layout and layout.get("dp_replicate", 1) == layout.get("dp", 1)
        # Muon's constructor refuses BMTrain's flat shards.
        is_adopted = is_replicated and bm.parallel_dims(nn.Module()).backend == "hf"
        ours, theirs = assert_equals_one_process(
            layout, cls, adopted if is_adopted else bm.optimizer
        )
        own, expected = state_elements(ours), state_elements(theirs)
        assert total(own) == expected
        assert all(found in (0, full) for found, full in zip(own, expected, strict=True))


@on_layouts({"tp": 2, "dp": 2})
def test_each_class_equals_one_process_and_one_rank_has_each_matrix(layout):
    assert_each_class_equals_one_process(layout, CLASSES[:3])


@thorough
@on_layouts("tp", "cp", "dp", {"tp": 3}, *PAIRS)
def test_so_it_is_in_the_other_layouts(layout):
    assert_each_class_equals_one_process(layout)


@on_layouts("cp", backends=["hf"])
def test_an_optimizer_of_replicated_weights_keeps_all_its_state_on_each_rank(layout):
    ours, theirs = assert_equals_one_process(layout, Muon)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


def copy_gradients(model, plain):
    for ref in traversal.parameter_refs(model):
        grad = gather_full_tensor(piece_like(ref.piece(), ref.raw.grad))
        plain.get_parameter(ref.path).grad = grad


@thorough
@on_layouts({"dp": 3})
def test_with_the_same_gradients_a_step_has_the_bits_of_one_process(layout):
    """Three replicas round their gradients otherwise than one process, which 8 bits magnify."""
    for cls in CLASSES:
        plain = llama().float()
        model = sharded(plain, **layout)
        optimizers = build(model, cls)[0], build(plain, cls, directly)[0]
        for step in range(3):
            model.zero_grad()
            lm_loss(model, models.mine(models.batch(step))).backward()
            copy_gradients(model, plain)
            for optimizer in optimizers:
                optimizer.step()
        assert_same_state(model, plain, rtol=0, atol=0)


@thorough
@on_layouts({"dp": 4})
@pytest.mark.parametrize("copies", [2, 4])
def test_so_it_is_with_several_copies_of_the_weights(layout, copies):
    assert_each_class_equals_one_process(layout | {"dp_replicate": copies}, CLASSES[:2])


@on_layouts("tp", "dp", backends=["hf"])
def test_an_optimizer_may_be_adopted_or_made_directly(layout):
    assert_equals_one_process(layout, TransformersAdafactor, adopted)
    assert_equals_one_process(layout, Muon, directly)


@thorough
@on_layouts("dp", PAIRS[0])
@pytest.mark.parametrize("make", [adopted, directly])
def test_so_may_each_class_that_takes_the_shards_shapes(layout, make):
    for cls in CLASSES[1:]:
        assert_equals_one_process(layout, cls, make)


@on_layouts("dp")
def test_an_optimizer_follows_a_model_that_is_sharded_later(layout):
    model, plain = llama(), llama()
    ours, theirs = (build(each, Muon, directly) for each in (model, plain))
    for each, optimizers in ((model, ours), (plain, theirs)):
        saved.take_steps(each, optimizers[0], [7], lm_loss)
        each.zero_grad()
    model = parallelize(model, **layout)
    assert total(state_elements(ours[0])) == state_elements(theirs[0])
    assert_updates_alike(model, plain, ours + theirs)


@on_ranks("bmt", 3)
def test_tied_frozen_and_unused_weights_in_many_rounds():
    model, plain = bm.convert(models.net(), to="bmt"), models.net()
    with patch.object(owner_plan, "BUCKET_BYTES", 100):
        assert_trains_alike(model, plain, cls=Adafactor, clip=(0.1, 2))


@thorough
@on_ranks("bmt", 1)
def test_muon_takes_the_flat_shards_of_a_single_rank():
    assert_equals_one_process({}, Muon)


@on_ranks("hf", 2)
def test_the_users_own_fully_shard():
    assert_trains_alike(
        fully_shard(models.net(), mesh=bm.torch_mesh(device_mesh((2,)))),
        models.net(),
        cls=Adafactor,
    )


@thorough
@on_layouts("tp", "dp")
def test_muon_trains_a_lora(layout):
    plain = adapters.add_lora(llama(), r=3)
    model = sharded(plain, **layout)
    assert_updates_alike(model, plain, build(model, Muon) + build(plain, Muon, directly))


@on_layouts("dp")
def test_closures_hooks_and_weights_that_are_added_or_thawed_later(layout):
    def train(model, make, share):
        first, *rest = model.parameters()
        optimizer, calls = make(model, Adafactor, params=[first]), []
        optimizer.add_param_group({"params": rest, "lr": 0.02})

        def drop_a_gradient(*_):
            calls.append(1)
            rest[0].grad = None

        def closure():
            model.zero_grad()
            loss = lm_loss(model, share(models.batch(len(calls))))
            loss.backward()
            return loss.detach()

        optimizer.register_step_pre_hook(drop_a_gradient)
        closure()
        optimizer.step()
        model.model.norm.requires_grad_(True)
        return [optimizer.step(closure), optimizer.step(closure=closure)], calls

    plain = llama()
    plain.model.norm.requires_grad_(False)
    model = sharded(plain, **layout)
    assert_close(train(model, bm.optimizer, models.mine), train(plain, directly, lambda rows: rows))
    assert_same_state(model, plain)


@on_layouts("tp", backends=["hf"])
def test_each_rank_does_a_fair_share_of_newton_schulz(layout):
    ours, theirs = assert_equals_one_process(layout, Muon)
    shapes = [state["momentum_buffer"].shape for state in ours.state.values()]
    costs = [
        [s.numel() * min(s) for s in each] for each in (shapes, (p.shape for p in theirs.state))
    ]
    assert abs(sum(costs[0]) - sum(costs[1]) / 2) <= min(costs[1])


@on_layouts("dp")
def test_adafactors_own_schedule_reports_its_rate_on_every_rank(layout):
    plain = llama()
    model = sharded(plain, **layout)
    optimizers = (
        bm.optimizer(model, transformers.Adafactor),
        transformers.Adafactor(plain.parameters()),
    )
    schedules = [transformers.optimization.AdafactorSchedule(each) for each in optimizers]
    for step in range(2):
        backward_alike(model, plain, step)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        assert_close(*([float(lr) for lr in each.get_last_lr()] for each in schedules))
    assert_same_state(model, plain)


@thorough
@on_layouts("dp")
@pytest.mark.filterwarnings("ignore:Paged optimizers are not supported on CPU")
def test_bitsandbytes_options_for_single_weights_hold_in_a_paged_optimizer(layout):
    """transformers' Trainer keeps the embeddings' state in 32 bits in this way."""
    from bitsandbytes.optim import GlobalOptimManager

    plain, overrides = llama(), GlobalOptimManager.get_instance()
    model, cls = sharded(plain, **layout), partial(adamw_8bit, name="PagedAdamW8bit")
    try:
        for each in (model, plain):
            overrides.register_module_override(
                each.model.embed_tokens, "weight", {"optim_bits": 32}
            )
            overrides.override_config(list(each.parameters())[1], "lr", 0.05)
        ours, theirs = build(model, cls), build(plain, cls, directly)
        assert_updates_alike(model, plain, ours + theirs)
    finally:
        overrides.initialize()
    dtypes = [theirs[0].state[p]["state1"].dtype for p in list(plain.parameters())[:2]]
    assert dtypes == [torch.float32, torch.uint8]


class Lars(torch.optim.Optimizer):
    """Needs each weight's norm, and counts its steps in its groups and in an attribute."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                p -= group["lr"] / (group["count"] + self.count) * p.norm() / p.grad.norm() * p.grad


@on_layouts("tp", backends=["hf"])
def test_an_unknown_class_is_refused_unless_it_is_declared(layout):
    plain = llama()
    model = sharded(plain, **layout)
    for cls in (partial(Lars, lr=0.1), torch.optim.LBFGS):
        with pytest.raises(ValueError, match=r"may depend on a weight's shape.*per_parameter=True"):
            bm.optimizer(model, cls)
    with pytest.raises(ValueError, match="LBFGS updates all parameters together"):
        bm.optimizer(model, torch.optim.LBFGS, per_parameter=True)
    with pytest.raises(ValueError, match="not both"):
        bm.optimizer(model, Lars, per_parameter=True, elementwise=True)
    with pytest.raises(NotImplementedError, match="state in its constructor"):
        bm.optimizer(model, torch.optim.Adagrad, per_parameter=True)
    ours = bm.optimizer(model, Lars, params=model.named_parameters(), per_parameter=True, lr=0.1)
    with patch.object(owner_plan, "BUCKET_BYTES", 10_000):
        assert_updates_alike(model, plain, [ours, Lars(plain.parameters(), 0.1)])


@on_layouts("dp", backends=["hf"])
def test_a_subclass_may_call_the_step_of_its_base(layout):
    class Damped(Adafactor):
        def step(self, closure=None):
            for group in self.param_groups:
                for param in (p for p in group["params"] if p.grad is not None):
                    param.grad += 0.1 * param.detach() / param.detach().norm()
            return super().step(closure)

    Adafactor(nn.Linear(1, 1).parameters())  # Now the base's step runs the hooks too.
    assert_equals_one_process(layout, Damped)


@on_layouts("tp", backends=["hf"])
def test_a_fault_on_one_rank_raises_on_all(layout):
    model = sharded(llama(), **layout)
    optimizer = build(model, Muon)[0]
    lm_loss(model, models.batch(0)).backward()
    optimizer.add_param_group({"params": [model.model.norm.weight]})
    with pytest.raises(ValueError, match="must be a 2D matrix"):
        optimizer.step()
    params = list(model.parameters())[:: 1 - 2 * bm.rank()]
    with pytest.raises(ValueError, match="same parameters, in the same order"):
        Adafactor(params).step()


@on_layouts("tp", backends=["hf"])
def test_a_state_dict_must_be_this_ranks_or_complete(layout):
    plain = llama()
    model = sharded(plain, **layout)
    theirs = build(plain, Muon, directly)[0]
    (ours, _), (other, _) = build(model, Muon), build(model, Muon)
    assert_updates_alike(model, plain, [ours, theirs], [0])
    every = [None, None]
    torch.distributed.all_gather_object(every, ours.state_dict())
    for get_state in (lambda: every[bm.rank()], theirs.state_dict):
        ours = build(model, Muon)[0]
        ours.load_state_dict(copy.deepcopy(get_state()))
        assert_updates_alike(model, plain, [ours, theirs], [1])
    other.load_state_dict(every[0])
    lm_loss(model, models.batch(0)).backward()
    with pytest.raises(ValueError, match="has only its own matrices"):
        other.step()


@on_layouts("tp", backends=["hf"])
def test_a_step_that_the_scaler_skips_changes_nothing(layout):
    plain = llama()
    model = sharded(plain, **layout)
    optimizer, scaler = build(model, Muon)[0], torch.amp.GradScaler(bm.device().type)
    scaler.scale(lm_loss(model, models.batch(0))).backward()
    optimizer.param_groups[0]["params"][0].grad.view(-1)[: bm.rank()] = float("inf")
    scaler.step(optimizer)
    assert not optimizer.state
    assert_same_state(model, plain)


@on_layouts("dp")
def test_in_float16_an_overflow_on_one_rank_skips_the_step_on_all(layout):
    model = sharded(llama().float(), **layout, precision="fp16-mixed")
    optimizer, before = build(model, Muon)[0], bm.full_state_dict(model)
    lm_loss(model, models.batch(0)).mul(float("inf") if bm.rank() else 1e-2).backward()
    optimizer.step()
    assert step_was_skipped(optimizer)
    assert not optimizer.state
    assert_close(bm.full_state_dict(model), before, rtol=0, atol=0)

    # The next step is the one that one process takes with the same gradients.
    model.zero_grad()
    lm_loss(model, models.mine(models.batch(0))).mul(1e-2).backward()
    plain = llama().float()
    copy_gradients(model, plain)
    for each in (optimizer, build(plain, Muon, directly)[0]):
        each.step()
    assert not step_was_skipped(optimizer)
    assert_same_state(model, plain, rtol=0, atol=0)


def train(model, optimizer, steps):
    saved.take_steps(model, optimizer, steps, lm_loss, lambda rows: share_of(model, rows))


def share_of(model, rows):
    dims = bm.parallel_dims(model)
    return rows.chunk(dims.size("dp"))[dims.rank("dp")]


def assert_resumes(folder, layout, cls):
    """Bit for bit on the same layout; and from one process, through two layouts, to one process."""

    def started(make=bm.optimizer, **layout):
        model = sharded(saved.scrambled(llama()), **layout) if layout else saved.scrambled(llama())
        optimizer = build(model, cls, make)[0]
        checkpoint.load(folder, model, optimizer)
        return model, optimizer

    plain = llama()
    theirs = build(plain, cls, directly)[0]
    saved.take_steps(plain, theirs, [0], lm_loss)
    checkpoint.save(folder, plain, theirs)
    first = started(**layout)
    train(*first, [1])
    checkpoint.save(folder, *first)
    resumed, other = started(**layout), started(cp=bm.world_size()) if "tp" not in layout else None
    for each in (first, resumed):
        train(*each, [2])
    assert_close(bm.full_state_dict(first[0]), bm.full_state_dict(resumed[0]), rtol=0, atol=0)
    if other is not None:
        train(*other, [2])
    checkpoint.save(folder, *(other or resumed), asynchronous=True).result()
    last = started(directly)
    saved.take_steps(*last, [3], lm_loss)
    saved.take_steps(plain, theirs, [1, 2, 3], lm_loss)
    assert_same_state(last[0], plain)


@on_layouts("dp")
def test_a_checkpoint_resumes_and_reshards(layout, tmp_path):
    assert_resumes(tmp_path, layout, Adafactor)


@on_layouts("dp", backends=["hf"])
def test_so_does_one_of_8_bit_state(layout, tmp_path):
    assert_resumes(tmp_path, layout, adamw_8bit)


@thorough
@on_layouts("tp", PAIRS[0])
def test_so_it_does_for_each_class_under_tensor_parallelism(layout, tmp_path):
    for cls in CLASSES:
        assert_resumes(tmp_path, layout, cls)


@on_layouts("tp", backends=["hf"])
def test_the_state_of_an_optimizer_made_directly_loads_and_follows_a_cast(layout, tmp_path):
    plain, theirs = saved.trained(llama, 1, lm_loss, Adafactor)
    checkpoint.save(tmp_path, plain, theirs)
    model = sharded(llama().float(), **layout)
    with pytest.raises(ValueError, match="had no 'clip_threshold', so it was no Adafactor"):
        checkpoint.load(tmp_path, model, transformers.Adafactor(model.parameters()))
    ours = Adafactor(model.parameters())
    checkpoint.load(tmp_path, model, ours)
    plain.float()
    theirs.load_state_dict(theirs.state_dict())
    for optimizer, each in ((ours, model), (theirs, plain)):
        saved.take_steps(each, optimizer, [1], lm_loss)
    assert_same_state(model, plain)


@on_layouts("dp", backends=["hf"])
def test_one_checkpoint_holds_muon_and_adamw(layout, tmp_path):
    plain = llama()
    model = sharded(plain, **layout)
    ours, theirs = build(model, Muon), build(plain, Muon, directly)
    assert_updates_alike(model, plain, ours + theirs, [0])
    checkpoint.save(tmp_path, model, ours)
    with pytest.raises(ValueError, match="Two of the optimizers have the same parameter"):
        checkpoint.save(tmp_path, model, [*ours, AdamW(model.parameters())])

    model = sharded(saved.scrambled(llama()), tp=2)
    ours = build(model, Muon)
    with pytest.raises(KeyError, match="which the optimizer lacks"):
        checkpoint.load(tmp_path, model, ours[0])
    with pytest.raises(ValueError, match="had no 'betas', so it was no AdamW"):
        checkpoint.load(tmp_path, model, build(model, AdamW))
    checkpoint.load(tmp_path, model, ours)
    assert_updates_alike(model, plain, ours + theirs, [1])
