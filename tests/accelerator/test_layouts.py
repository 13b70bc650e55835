"""Each feature on the simulated accelerator, and on a real one, beside one CPU process."""

import copy

import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from tests.support import models
from tests.support.habits import llama, lm_loss, on_layouts, sharded
from tests.support.oracle import assert_same_state

# Llama normalizes and rotates in float32 whatever its dtype, and a GPU rounds that differently.
CLOSE = {"rtol": 1e-5, "atol": 1e-6, "check_device": False}
on_each_layout = on_layouts(
    "tp",
    "cp",
    "dp",
    {"tp": 2, "cp": 2},
    {"tp": 2, "dp": 2},
    backends=["hf"],
    devices=["sim", "gpu"],
)


def train_alike(model, plain, optimizers, steps=range(2)):
    dims = bm.parallel_dims(model)
    for step in steps:
        ids = models.batch(step)
        found = lm_loss(model, ids.chunk(dims.size("dp"))[dims.rank("dp")])
        expected = lm_loss(plain, ids.cpu())
        assert found.device == bm.device() != expected.device
        assert_close(bm.average(found), expected, **CLOSE)
        found.backward()
        expected.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        assert_close(bm.clip_grad_norm_(model, 0.1), norm, **CLOSE)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(model, plain, rtol=CLOSE["rtol"], atol=CLOSE["atol"])


def with_momentum(model, plain):
    options = {"lr": 0.5, "momentum": 0.5, "weight_decay": 0.1}
    return (
        bm.optimizer(model, torch.optim.SGD, **options),
        torch.optim.SGD(plain.parameters(), **options),
    )


@on_each_layout
def test_training_goes_on_from_a_checkpoint_in_another_layout(layout, tmp_path):
    plain = llama().cpu()
    model = sharded(plain, **layout)
    ours, theirs = with_momentum(model, plain)
    train_alike(model, plain, (ours, theirs))
    checkpoint.save(tmp_path, model, ours)

    other = sharded(llama().cpu(), **{"dp" if "tp" in layout else "tp": bm.world_size()})
    resumed = with_momentum(other, plain)[0]
    checkpoint.load(tmp_path, other, resumed)
    train_alike(other, plain, (resumed, theirs), steps=[2])


@on_each_layout
def test_an_adapter_trains_and_is_saved_and_merged(layout, tmp_path):
    base = llama().cpu()
    model = adapters.add_lora(sharded(base, **layout), r=3)
    plain = adapters.add_lora(copy.deepcopy(base), r=3)
    bm.load_full_state_dict(model, plain.state_dict())
    train_alike(model, plain, with_momentum(model, plain))

    adapters.save(model, tmp_path)
    ids = models.batch(9)
    expected = plain(ids.cpu()).logits
    assert_close(adapters.load(base, tmp_path)(ids.cpu()).logits, expected, **CLOSE)
    assert_close(adapters.merge(model)(ids).logits, expected, **CLOSE)


@on_layouts("tp", "dp", {"tp": 2, "dp": 2}, backends=["hf"], devices=["sim", "gpu"])
def test_generate_gives_the_same_tokens(layout):
    plain = llama().cpu()
    model, ids = sharded(plain, **layout), models.batch(0)[:2]
    for beams in (1, 2):
        options = {"max_new_tokens": 4, "num_beams": beams, "pad_token_id": 0}
        found, expected = model.generate(ids, **options), plain.generate(ids.cpu(), **options)
        assert found.tolist() == expected.tolist()
