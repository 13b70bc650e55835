"""Checks whose verdict an accelerator computes, and that the host reads later."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap.distributed.late_checks import LateChecks
from backendmap.parallel import digests, parallelize
from tests.support import models, simdevice
from tests.support.habits import on_layouts
from tests.support.oracle import assert_same_state
from tests.support.pairs import of_all
from tests.support.ranks import on_ranks

on_devices = partial(on_layouts, backends=["hf"], devices=["sim", "gpu"])
on_sim = partial(on_layouts, backends=["hf"], devices=["sim"])
DIFFERENT = r"Ranks \d and \d were given different inputs"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 7)
        self.layers = nn.ModuleList([models.Layer(), models.Layer()])

    def forward(self, ids, shift, cache=None):
        x = self.embed(ids) + shift
        for layer in self.layers:
            x = layer(x)
        return x


def warmed_up(layout, **options):
    """The model after its first call, which waits for all checks at once; and the plain one."""
    torch.manual_seed(0)
    plain = Net().to(bm.device(), torch.float64)
    example = {"ids": models.batch(0), "shift": shift()}
    model = parallelize(copy.deepcopy(plain), **layout, example_inputs=example, **options)
    model(**example)
    return model, plain


def shift(value=0.0):
    return torch.arange(7, dtype=torch.float64, device=bm.device()) + value


def drain():
    torch.accelerator.synchronize()


@on_devices("tp", {"tp": 2, "dp": 2})
def test_different_values_raise_on_all_ranks_before_the_call_returns(layout):
    model, plain = warmed_up(layout)
    is_odd = bm.rank() == 1
    swapped = models.batch(0).roll(int(is_odd), 1)
    for is_training in (True, False):
        for inputs in ((swapped, shift()), (models.batch(0), shift(is_odd))):
            with torch.set_grad_enabled(is_training), pytest.raises(ValueError, match=DIFFERENT):
                model.train(is_training)(*inputs)
    # Rounding is no difference, and the errors have left nothing behind.
    for each, noise in ((model.train(), 1e-12 * is_odd), (plain, 0)):
        each(models.batch(1), shift(noise)).square().mean().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert_same_state(model, plain)


@on_sim("tp")
def test_the_one_wait_leaves_the_device_its_work(layout):
    model, inputs = warmed_up(layout)[0], (models.batch(1), shift())
    simdevice.reset()
    model(*inputs)
    assert simdevice.counts()["host_syncs"] == simdevice.counts()["syncs_with_work_queued"] == 1


@on_sim("tp")
def test_different_shapes_raise_before_any_collective_of_the_device(layout):
    model, ids = warmed_up(layout)[0], models.batch(0)
    for inputs in ((ids[: 2 + bm.rank()], shift()), (ids.int() if bm.rank() else ids, shift())):
        simdevice.reset()
        with pytest.raises(ValueError, match=DIFFERENT):
            model(*inputs)
        assert simdevice.counts()["collectives"] == 0


@on_devices("tp")
def test_the_first_call_raises_before_it_runs(layout):
    example = {"ids": models.batch(0), "shift": shift()}
    model = parallelize(Net().to(bm.device(), torch.float64), **layout, example_inputs=example)
    model.embed.register_forward_hook(lambda *_: pytest.fail("The model ran."))
    with pytest.raises(ValueError, match=DIFFERENT):
        model(models.batch(bm.rank()), shift())


@on_sim("tp")
def test_a_token_with_a_cache_of_ones_own_is_judged_by_a_later_call(layout):
    model = warmed_up(layout)[0].eval()
    same, own = models.batch(0)[:, :1], models.batch(bm.rank())[:, :1]
    model(same, shift(), cache=[same])
    simdevice.reset()
    model(own, shift(), cache=[same])
    assert simdevice.counts()["host_syncs"] == 0
    if bm.rank():  # One rank has the verdict first.
        drain()
    with pytest.raises(ValueError, match=DIFFERENT):
        model(same, shift(), cache=[same])
    drain()
    model(same, shift(), cache=[same])


@on_devices("tp")
def test_a_prompt_with_a_cache_is_not_taken_for_a_token(layout):
    model = warmed_up(layout)[0].eval()
    with pytest.raises(ValueError, match=DIFFERENT):
        model(models.batch(bm.rank()), shift().expand(models.BATCH, 1, 7), cache=[])


@on_devices("tp")
@pytest.mark.parametrize("check_inputs", [True, False])
def test_weights_that_drift_apart_raise_until_they_are_mended(layout, check_inputs):
    model, plain = warmed_up(layout, check_inputs=check_inputs)
    inputs = models.batch(0), shift()
    model.layers[0].norm.bias.data += bm.rank()
    if not check_inputs:  # Nothing waits, so the verdict of call 2 is left to the next.
        model(*inputs)
        drain()
    for _ in range(2):
        with pytest.raises(ValueError, match="differ in replicated weights"):
            model(*inputs)
    bm.load_full_state_dict(model, plain.state_dict())
    assert_close(model(*inputs), plain(*inputs))


@on_devices("tp")
def test_the_ranks_take_the_first_ones_random_state(layout):
    model = warmed_up(layout, check_inputs=False)[0]
    torch.manual_seed(bm.rank())
    model(models.batch(0), shift())
    assert torch.equal(*of_all(torch.rand(3, device=bm.device())))


@on_devices("dp")
def test_a_lost_change_of_a_gathered_weight_raises_on_all_ranks(layout):
    def edit(module, args):
        if bm.rank():
            module.weight.data.add_(1)

    inputs, message = (models.batch(0), shift()), r"has changed layers\.1\.up\.weight in place"
    first = parallelize(Net().to(bm.device(), torch.float64), **layout)
    later = warmed_up(layout)[0]
    for model in (first, later):
        model.layers[1].up.register_forward_pre_hook(edit)
    with pytest.raises(RuntimeError, match=message):
        first(*inputs)
    with pytest.raises(RuntimeError, match=message):  # noqa: PT012
        later(*inputs)
        drain()
        later(*inputs)


@on_ranks("hf", 2, devices=("sim", "gpu"))
def test_the_digest_on_the_device_tells_apart_what_a_sum_would_not():
    def checksum(*tensors):
        return digests.split_digest([("", [t.to(bm.device()) for t in tensors])], bm.device())[1][0]

    ids, flags = torch.arange(9), torch.eye(3, dtype=torch.bool)
    changed = [ids, ids.flip(0), ids + torch.tensor([1, -1, *[0] * 7]), ids + (1 << 62), -ids]
    found = [checksum(each, flags) for each in changed] + [checksum(ids, flags.flip(0))]
    assert len(set(torch.stack(found).tolist())) == len(found)
    assert checksum(ids, flags.T) == found[0]


@on_ranks("hf", 2, devices=("sim",))
def test_a_verdict_is_not_read_before_it_has_arrived():
    late, seen = LateChecks(), []
    late.add(shift(), seen.append)
    assert (late.find_error(wait=False), seen) == (None, [])
    assert (late.find_error(wait=True), seen) == (None, [list(range(7))])
