"""What any backend saves, every backend loads, on another number of ranks."""

import warnings
from itertools import product

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap import checkpoint
from backendmap.parallel import parallelize
from tests.support import models, saved
from tests.support.oracle import assert_same_state

# The relative error of a weight: NF4 has 16 levels, and int8 has 255.
QUANTIZED = {"bitsandbytes": 0.2, "torchao": 0.01}
BACKENDS = ["hf", "bmt", "megatron", "deepspeed", *QUANTIZED, "template", "example"]


def build():
    """Megatron needs sizes that 2 and 3 divide."""
    torch.manual_seed(0)
    layers = torch.nn.Embedding(18, 12), torch.nn.Linear(12, 66), torch.nn.Linear(66, 18)
    return torch.nn.Sequential(*layers)


def on(backend):
    model = saved.scrambled(build())
    if backend == "hf":
        return parallelize(model, dp=bm.world_size())
    if backend == "example":
        model[1] = bm.BackendMapping(backend).build("linear", 12, 66)
        return model
    return bm.convert(model, backend)


def share(backend):
    return (lambda rows: rows) if backend == "megatron" else models.mine


def save(backend, root):
    warnings.simplefilter("ignore", bm.LossyWriteWarning)
    model, optimizer = saved.with_adam(on(backend))
    bm.load_full_state_dict(model, build().state_dict())
    saved.take_steps(model, optimizer, [0], share=share(backend))
    checkpoint.save(root / backend, model, optimizer)
    state = bm.full_state_dict(model)
    assert_close(dict(checkpoint.read(root / backend)), state, rtol=0, atol=0)


def load(source, target, root):
    model, optimizer = saved.with_adam(on(target))
    if QUANTIZED.keys() & {source, target}:
        # Their weights are lossy and frozen, so the optimizers hold different ones.
        checkpoint.load(root / source, model)
        for name, value in checkpoint.read(root / source).items():
            error = (bm.read(model, name) - value).norm() / value.norm()
            assert error <= QUANTIZED.get(target, 0)
        return
    checkpoint.load(root / source, model, optimizer)
    saved.take_steps(model, optimizer, [1], share=share(target))
    assert_same_state(model, saved.trained(build, 2)[0])


def ranks_of(pool_of, backend, size):
    return pool_of(backend, size, **({"tp_size": size} if backend == "megatron" else {}))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("pairs")


@pytest.mark.parametrize(("target", "source"), list(product(BACKENDS, repeat=2)))
def test_a_pair_of_backends_hands_training_over(pool_of, root, source, target):
    if not (root / source).exists():
        (pool := ranks_of(pool_of, source, 2)).run(save, {"backend": source, "root": root})
        pool.close()
    ranks_of(pool_of, target, 3).run(load, {"source": source, "target": target, "root": root})
