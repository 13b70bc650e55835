"""A loader that resumes at the end of an epoch, or whose order cannot be had again."""

import random
import warnings

import pytest
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import backendmap as bm
from backendmap import checkpoint
from tests.checkpoint.test_resume import Stream, draws, mlp, take

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create"),
]
OPTIONS = [{}, {"drop_last": True}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": 1}]


def loader_for(sampler="ours", **options):
    rows = range(10)
    samplers = {
        "ours": bm.DistributedSampler(rows, mlp()),
        "torch's": data.DistributedSampler(rows, 1, 0),
    }
    return StatefulDataLoader(rows, 4, sampler=samplers[sampler], **options)


def run_epochs(loader, first):
    found = []
    for epoch in range(first, 3):
        loader.sampler.set_epoch(epoch)
        found += [batch.tolist() for batch in loader]
    return found, draws()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("sampler", ["ours", "torch's"])
def test_after_an_epochs_last_batch_the_loop_may_start_at_that_epoch_or_the_next(
    tmp_path, sampler, options
):
    model, loader = mlp(), loader_for(sampler, **options)
    take(iter(loader), len(loader))
    checkpoint.save(tmp_path, model, loader=loader)
    expected = run_epochs(loader, 1)
    for first in (0, 1):
        checkpoint.load(
            tmp_path, model, loader=(loader := loader_for(sampler, **options)), rng=True
        )
        assert run_epochs(loader, first) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_an_epoch_that_had_ended_is_not_run_again(tmp_path, workers):
    model, loader = mlp(), loader_for(num_workers=workers)
    list(loader)
    checkpoint.save(tmp_path, model, loader=loader)
    expected = run_epochs(loader, 1)
    for _ in range(2):
        checkpoint.load(tmp_path, model, loader=loader, rng=True)
    with pytest.raises(ValueError, match="Start the loop over epochs at 1"):
        run_epochs(loader, loader.sampler.epoch)
    assert run_epochs(loader, 1) == expected


class Shuffled(data.IterableDataset):
    def __iter__(self):
        yield from random.sample(range(40), 40)


@pytest.mark.parametrize("dataset", [Stream, Shuffled])
def test_a_stream_that_is_read_again_in_another_order_warns(tmp_path, dataset):
    model, loader = mlp(), StatefulDataLoader(dataset())
    next(iter(loader))
    checkpoint.save(tmp_path, model, loader=loader)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checkpoint.load(tmp_path, model, loader=loader)
    assert any("drew other random" in str(each.message) for each in caught) == (dataset is Shuffled)
