"""What the tests of a user's own code around a parallelized model share."""

import copy
from itertools import product
from math import prod

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from tests.support import models
from tests.support.oracle import assert_same_state
from tests.support.planning import parallelize
from tests.support.ranks import Spec, marks_on


def on_layouts(*layouts, backends=("hf", "bmt"), devices=("cpu", "gpu")):
    """Run a test on both backends, with each `layout`: an axis of size 2, or the sizes by axis.

    Beside a single axis, those with several are `thorough`, but for the first on the first backend.
    """
    cases, layouts = [], [{each: 2} if isinstance(each, str) else each for each in layouts]
    combined = [layout for layout in layouts if len(layout) > 1]
    for backend, device, layout in product(backends, devices, layouts):
        is_covered = layout in combined and len(combined) < len(layouts)
        is_slow = is_covered and (backend, layout) != (backends[0], combined[0])
        # BMTrain has one tensor-parallel size for the life of its process.
        options = (("tp_size", layout["tp"]),) if backend == "bmt" and "tp" in layout else ()
        spec = Spec(backend, prod(layout.values()), device, options)
        name = "-".join([backend, *(f"{axis}{size}" for axis, size in layout.items()), device])
        marks = marks_on(backend, device) or [pytest.mark.thorough] * is_slow
        cases.append(pytest.param(spec, layout, id=name, marks=marks))
    parametrize = pytest.mark.parametrize(("ranks", "layout"), cases, indirect=["ranks"])
    return lambda test: pytest.mark.usefixtures("ranks")(parametrize(test))


def llama():
    return models.transformer("llama").double()


def sharded(plain, **options):
    return parallelize(copy.deepcopy(plain), **options)


def batches(model, step):
    """Return each replica's batch, and the index of this rank's."""
    dims = bm.parallel_dims(model)
    return models.batch(step).chunk(dims.size("dp")), dims.rank("dp")


def next_token_loss(logits, ids):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def lm_loss(model, ids, replica=0):
    return next_token_loss(model(ids).logits, ids)


def backward_alike(model, plain, step=0, loss=lm_loss):
    """One backward pass: the model on its replica's batch, and the plain one on the mean of all."""
    shares, index = batches(model, step)
    losses = [loss(plain, ids, replica) for replica, ids in enumerate(shares)]
    found = loss(model, shares[index], index)
    assert_close(found, losses[index])
    found.backward()
    torch.stack(losses).mean().backward()


def sgd(*each):
    """Optimizers of torch's own, for which nothing but the model keeps the ranks in step."""
    return [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1) for m in each]


def assert_steps_alike(model, plain, loss=lm_loss, optimizers=None, before_step=None, steps=2):
    optimizers = optimizers or sgd(model, plain)
    for step in range(steps):
        backward_alike(model, plain, step, loss)
        if before_step is not None:
            assert_close(before_step(model), before_step(plain))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(model, plain)
