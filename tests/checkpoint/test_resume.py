"""A run that is saved and loaded continues as the unbroken one: its random numbers and its data."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import backendmap as bm
from backendmap import checkpoint
from backendmap.checkpoint.rank_state import load_rng_state
from backendmap.distributed import collectives, state
from backendmap.parallel import parallelize
from tests.checkpoint.test_formats import cli
from tests.support import saved
from tests.support.habits import on_layouts
from tests.support.ranks import on_cpu_ranks, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")
ROWS = torch.linspace(-1, 1, 64, device="cpu").view(16, 4)


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def draws():
    on_device = torch.rand(1, device=bm.device()).item()
    return on_device, torch.rand(1, device="cpu").item(), random.gauss(0, 1), np.random.randn()


def of_each_rank(value):
    return [
        each.decode() for each in collectives.all_gather_bytes(repr(value).encode(), state.world())
    ]


def mlp(**layout):
    torch.manual_seed(0)
    layers = nn.Linear(4, 6), nn.Dropout(0.1), nn.Linear(6, 4), nn.Dropout(0.1)
    return parallelize(nn.Sequential(*layers), **layout) if layout else nn.Sequential(*layers)


def loader_for(model, size=16, **options):
    rows = 4 // bm.parallel_dims(model).size("dp")
    sampler = bm.DistributedSampler(range(size), model)
    return StatefulDataLoader(range(size), rows, sampler=sampler, **options)


def batches(loader):
    sampler = loader.sampler
    for epoch in range(getattr(sampler, "epoch", 0), 9):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        yield from loader


def take(stream, steps):
    return [next(stream).tolist() for _ in range(steps)]


@on_layouts("dp", "tp")
def test_a_run_with_dropout_and_shuffling_continues_bit_for_bit(tmp_path, layout):
    def run(first, last):
        model, optimizer = saved.with_adam(mlp(**layout))
        loader = loader_for(model)
        seed(10 * first + bm.parallel_dims(model).rank("dp"))
        if first:
            checkpoint.load(tmp_path, model, optimizer, loader=loader, rng=True)
        for _, batch in zip(range(first, last), batches(loader), strict=False):
            (model(ROWS[batch].to(bm.device())).square().mean() * sum(draws())).backward()
            optimizer.step()
            optimizer.zero_grad()
        saving = checkpoint.save(tmp_path, model, optimizer, loader=loader, asynchronous=True)
        found = bm.full_state_dict(model), draws()
        saving.result()  # The ranks are paused once the test ends.
        return found

    unbroken = run(0, 6)
    run(0, 3)
    assert_close(run(3, 6), unbroken, rtol=0, atol=0)


@on_ranks("hf", 4)
@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 4), (1, 2)])
def test_another_dp_takes_the_same_samples_and_keeps_the_replicas_apart(tmp_path, before, after):
    source, model = (mlp(dp=dp, tp=4 // dp) for dp in (before, after))
    seed(bm.rank())
    take(batches(loader := loader_for(source)), 3)
    checkpoint.save(tmp_path, source, loader=loader)
    first = of_each_rank(draws())[0]

    seed(0 if before > 1 else bm.rank())
    checkpoint.load(tmp_path, model, loader=(loader := loader_for(model)), rng=True)
    found = draws()
    assert of_each_rank(found)[0] == first
    for number in found:
        ranks = of_each_rank(number)
        assert len(set(ranks)) == after
        assert ranks == [each for each in ranks[:: 4 // after] for _ in range(4 // after)]
    orders = [
        torch.randperm(16, generator=torch.Generator().manual_seed(e), device="cpu") for e in (0, 1)
    ]
    expected = torch.cat(orders).view(8, 4)[3:6, bm.parallel_dims(model).rank("dp") :: after]
    assert take(batches(loader), 3) == expected.tolist()


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(40))


@on_cpu_ranks("hf", 2)
def test_what_belongs_to_one_replica_moves_to_no_other_dp(tmp_path):
    source, model = mlp(tp=2), saved.scrambled(mlp())
    before = saved.snapshot(model)
    for cause, build in {
        "its dataset is iterable": lambda: StatefulDataLoader(Stream()),
        "only a backendmap.DistributedSampler": lambda: StatefulDataLoader(range(8), shuffle=True),
    }.items():
        checkpoint.save(tmp_path, source, loader=build())
        with pytest.raises(NotImplementedError, match=f"cannot resume with dp=2: {cause}"):
            checkpoint.load(tmp_path, model, loader=build())
    saved.assert_unchanged(before, model)
    # Replicas that this program seeds alike stay alike.
    seed(1)
    load_rng_state(tmp_path, model)
    assert len(set(of_each_rank(draws()))) == 1


LOADERS = {
    "ours": loader_for,
    "workers": lambda model: loader_for(model, num_workers=2),
    "shuffle": lambda _: StatefulDataLoader(range(16), 4, shuffle=True),
    "generator": lambda _: StatefulDataLoader(range(16), 4, True, generator=torch.Generator()),
    "torch's sampler": lambda _: StatefulDataLoader(
        range(16), 4, sampler=data.DistributedSampler(range(16), 1, 0)
    ),
    "iterable": lambda _: StatefulDataLoader(Stream(), 10),
}


@pytest.mark.parametrize("steps", [0, 4, 5])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_resumes_at_any_step(tmp_path, kind, steps):
    model = mlp()
    take(stream := batches(loader := LOADERS[kind](model)), steps)
    checkpoint.save(tmp_path, model, loader={"train": loader})
    expected = take(stream, 6), draws()
    checkpoint.load(tmp_path, model, loader={"train": (loader := LOADERS[kind](model))}, rng=True)
    assert (take(batches(loader), 6), draws()) == expected


def test_a_loader_that_was_saved_after_an_epoch_gives_all_of_the_next(tmp_path):
    list(loader := loader_for(model := mlp()))
    checkpoint.save(tmp_path, model, loader=loader)
    checkpoint.load(tmp_path, model, loader=(resumed := loader_for(model)))
    for each in (loader, resumed):
        each.sampler.set_epoch(1)
    assert_close(list(resumed), list(loader))


def test_load_leaves_the_generators_alone_unless_it_is_asked(tmp_path):
    checkpoint.save(tmp_path, model := mlp(), loader=loader_for(model))
    seed(5)
    expected = draws()
    seed(5)
    checkpoint.load(tmp_path, model)
    checkpoint.load(tmp_path, model, loader=loader_for(model))
    assert draws() == expected


def test_a_loader_that_would_give_other_samples_is_refused(tmp_path):
    model = mlp()
    with pytest.raises(TypeError, match="A DataLoader has no position"):
        checkpoint.save(tmp_path, model, loader=data.DataLoader(ROWS))
    with pytest.raises(NotImplementedError, match="RandomSampler of 'loader' keeps no state"):
        checkpoint.save(
            tmp_path, model, loader=StatefulDataLoader(ROWS, sampler=data.RandomSampler(ROWS))
        )
    take(batches(loader := loader_for(model)), 5)
    checkpoint.save(tmp_path, model, loader=loader)
    for message, other in {
        "has 15 samples, and had 16": loader_for(model, 15),
        "num_workers of 'loader' is 1, and was 0": loader_for(model, num_workers=1),
        "no data loader 'eval'": {"eval": loader},
    }.items():
        with pytest.raises(ValueError, match=message):
            checkpoint.load(tmp_path, model, loader=other)
    checkpoint.load(tmp_path, model, loader=loader)
    loader.sampler.set_epoch(0)
    with pytest.raises(ValueError, match="in the middle of epoch 1"):
        list(loader)


@on_cpu_ranks("hf", 3)
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_sampler_gives_what_torchs_does(drop_last):
    for size in (2, 6, 7):
        ours = bm.DistributedSampler(range(size), mlp(), seed=3, drop_last=drop_last)
        torchs = data.DistributedSampler(range(size), 3, bm.rank(), seed=3, drop_last=drop_last)
        assert (list(ours), len(ours)) == (list(torchs), len(torchs))


def test_a_checkpoint_of_format_2_resumes_also_after_a_conversion(tmp_path):
    """Two replicas wrote it after one batch of 2 of 16 samples each, just after ``seed(rank)``."""
    fixture, model = Path(__file__).with_name("format2"), nn.Linear(2, 3)
    assert "dp=2, cp=1, tp=1: RNG states, loader" in cli("inspect", fixture, "--check")
    assert "the data loaders" in cli("convert", fixture, tmp_path / "dcp", "--to", "dcp")
    cli("convert", fixture, tmp_path / "copy")
    seed(0)
    expected = draws()
    for folder in (fixture, tmp_path / "copy"):
        checkpoint.load(folder, model, loader=(loader := loader_for(model)), rng=True)
        assert draws() == expected
        order = torch.randperm(16, generator=torch.Generator().manual_seed(0))
        assert_close(torch.cat(list(loader)), order[4:])
        assert_close(checkpoint.read(folder)["weight"], torch.arange(6.0).view(3, 2))
    with pytest.raises(ValueError, match="has no state of random generators"):
        load_rng_state(fixture.with_name("format1"), model)
