"""Log-probabilities from shards, against a softmax of the full logits in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap.parallel import CPInput, ParallelPlan, ParamId, parallelize
from backendmap.parallel.log_probs import TokenLogProbs, VocabShard, token_log_probs
from tests.support import models
from tests.support.habits import on_layouts
from tests.support.oracle import assert_descends_alike
from tests.support.ranks import on_cpu_ranks

VOCABULARY = 13
CAPPED = {"scale": 1.7, "softcap": 2.0, "temperature": 0.6}


def by_softmax(logits, targets, scale=1.0, softcap=None, temperature=1.0, **_):
    logits = logits * scale
    logits = (logits if softcap is None else softcap * (logits / softcap).tanh()) / temperature
    log_probs = logits.log_softmax(-1)
    found = (
        log_probs.gather(-1, targets.clamp(min=0)[..., None])[..., 0],
        -(log_probs.exp() * log_probs).sum(-1),
        (2 * log_probs).logsumexp(-1).detach(),
        logits.mean(-1),
        log_probs.mean(-1),
        logits.argmax(-1) == targets,
    )
    return TokenLogProbs(*(each * (targets != -100) for each in found))


class Model(nn.Module):
    def __init__(self, is_tied=True, vocabulary=VOCABULARY, **options):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix = nn.Embedding(vocabulary, 6), nn.Linear(6, 6)
        self.head = nn.Linear(6, vocabulary)
        if is_tied:
            self.head.weight = self.embed.weight
        self.options, self.is_oracle = {"chunk_size": 4} | options, True

    def forward(self, ids, targets=None):
        hidden = self.mix(self.embed(ids))
        if targets is None:
            return self.head(hidden)
        if self.is_oracle:
            return tuple(by_softmax(self.head(hidden), targets, **self.options))
        head, outputs = VocabShard.of(self.head), TokenLogProbs._fields
        return tuple(token_log_probs(hidden, head, targets, outputs=outputs, **self.options))


def sharded(plain, head="head", **layout):
    tp_plan = {"embed": "embedding", "head": head}
    plan = ParallelPlan(tp_plan=tp_plan, cp_plan={"mix": {ParamId(index=0): CPInput(1)}})
    model = parallelize(copy.deepcopy(plain), plan=plan, **layout)
    model.is_oracle = False
    return model


def targets_of(ids):
    """Some rows have no target, and in the others those of one rank's tokens may be ignored."""
    return ids.roll(1, 1).masked_fill((ids < 3) | (ids[:, :1] > 9), -100)


def loss(model, ids):
    found = model(ids, targets_of(ids))
    return sum((weight * values.double()).sin().mean() for weight, values in enumerate(found, 1))


def assert_trains_alike(layout, **options):
    plain = Model(**options).to(bm.device(), torch.float64)
    model, ids = sharded(plain, **layout), models.batch(0)
    assert_close(model(ids, targets_of(ids)), plain(ids, targets_of(ids)))
    dims = bm.parallel_dims(model)
    assert_descends_alike(
        model, plain, loss, share=lambda rows: rows.chunk(dims.size("dp"))[dims.rank("dp")]
    )


@on_layouts({"tp": 2, "cp": 2}, {"tp": 2, "dp": 2})
def test_values_and_gradients_come_from_uneven_shards(layout):
    assert_trains_alike(layout, **CAPPED)
    assert_trains_alike(layout, is_tied=False, skip_ignored=True)


@pytest.mark.thorough
@on_layouts({"tp": 3}, "cp", "dp", {"cp": 2, "dp": 2})
def test_each_axis_works_alone(layout):
    assert_trains_alike(layout, skip_ignored=True, **CAPPED)
    assert_trains_alike(layout, is_tied=False, temperature=2.0)


@on_layouts({"tp": 2, "cp": 2}, backends=["hf"])
def test_a_batch_without_targets_gives_zeros_and_a_tie_goes_to_the_first_id(layout):
    plain, ids = Model(is_tied=False, skip_ignored=True).to(bm.device()), models.batch(0)
    nn.init.zeros_(plain.head.weight), nn.init.zeros_(plain.head.bias)
    model = sharded(plain, **layout)
    assert model(ids, ids)[-1].equal(ids == 0)
    found = model(ids, torch.full_like(ids, -100))
    found[0].sum().backward()
    assert not any(each.any() for each in (*found, *(p.grad for p in model.parameters())))


@on_layouts("tp", backends=["hf"])
def test_autocast_is_as_near_to_float32_as_in_one_process(layout):
    plain, ids = Model(is_tied=False).to(bm.device()), models.batch(0)
    model, gradients = sharded(plain, **layout), []
    for each, is_cast in ((plain, False), (plain, True), (model, True)):
        with torch.autocast(bm.device().type, torch.bfloat16, enabled=is_cast):
            log_probs = each(ids, targets_of(ids))[0]
        gradients += torch.autograd.grad(log_probs.sum(), each.mix.weight)
    exact, alone, ours = gradients
    assert log_probs.dtype == torch.float32
    assert 0 < (ours - exact).norm() <= 1.5 * (alone - exact).norm()


@on_cpu_ranks("hf", 2)
def test_no_tensor_is_larger_than_a_chunk_of_one_shard():
    model, ids = sharded(Model(vocabulary=4000, chunk_size=8), tp=2), models.batch(0)
    loss(model, ids).backward()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        loss(model, ids).backward()
    largest = max(event.self_cpu_memory_usage for event in recorded.events())
    # The full weight has 4000 * 6 numbers, and the full logits 4000 * 60.
    assert largest == 8 * 2000 * 4


@on_cpu_ranks("hf", 2)
def test_what_would_give_wrong_values_is_refused():
    model, ids = sharded(Model(), tp=2), models.batch(0)
    for target in (VOCABULARY, -1):
        with pytest.raises(RuntimeError, match="out of bounds"):
            model(ids, torch.full_like(ids, target))
    with pytest.raises(NotImplementedError, match="head has an adapter"):
        adapters.add_lora(model, "head")(ids, ids)
    with pytest.raises(NotImplementedError, match="along the vocabulary"):
        sharded(Model(is_tied=False), head="row", tp=2)(ids, ids)
