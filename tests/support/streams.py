"""Shows whether a framework's gathers, on a stream of their own, wait for changes to the shards."""

from contextlib import contextmanager

import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from tests.support import models


class SideStream:
    """A second stream for the CPU. It knows the shards as they were when it last waited."""

    cuda_stream = 0

    def __init__(self, get_shards):
        self.get_shards, self.uses = get_shards, 0
        self.catch_up()

    def catch_up(self, *_):
        self.seen = self._read()

    def _read(self):
        # As bytes, because padding may be NaN.
        return [shard.detach().view(-1).view(torch.uint8).tolist() for shard in self.get_shards()]

    wait_stream = wait_event = catch_up

    def record_event(self, _):
        pass

    @contextmanager
    def use(self, *_):
        yield
        self.uses += 1
        assert self.seen == self._read(), "The side stream has not waited for a change."


class SlowWrites(torch.overrides.TorchFunctionMode):
    """Holds a GPU's current stream up before each write, so that a gather could overtake it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if bm.device().type == "cuda" and func.__name__ in ("copy_", "add_", "_foreach_add_"):
            torch.cuda._sleep(20_000_000)
        return func(*args, **(kwargs or {}))


def assert_same_logits(model, plain):
    with torch.no_grad():
        assert_close(model(models.batch(0)), plain(models.batch(0)))


def assert_writes_are_seen(model, plain, folder, check=assert_same_logits):
    checkpoint.save(folder, model)
    before = {name: value.clone() for name, value in plain.state_dict().items()}
    with SlowWrites():
        for each in (model, plain):
            bm.write(each, "layers.0.up.weight", torch.ones(11, 7))
    check(model, plain)
    with SlowWrites():
        checkpoint.load(folder, model)
    plain.load_state_dict(before)
    check(model, plain)


def assert_steps_are_seen(model, plain, optimizer, check=assert_same_logits):
    """`optimizer` is SGD with a learning rate of 0.1."""
    models.net_loss(model, models.mine(models.batch(0))).backward()
    models.net_loss(plain, models.batch(0)).backward()
    with SlowWrites():
        optimizer.step()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    check(model, plain)


def assert_a_merge_is_seen(model, plain):
    for each in (model, plain):
        adapters.add_lora(each, ["up"], r=2)
        for name, shape in (("lora_A", (2, 7)), ("lora_B", (11, 2))):
            bm.write(each, f"layers.0.up.{name}", torch.full(shape, 0.1))
    with SlowWrites():
        adapters.merge(model)
    assert_same_logits(model, plain)
