"""What a checkpoint keeps, and what loading refuses."""

import fcntl
import os
import shutil
from collections import Counter, OrderedDict
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from backendmap import checkpoint
from backendmap.checkpoint import CheckpointError
from backendmap.checkpoint.io import lazy_tensor
from backendmap.checkpoint.io.reader import FileReader, as_memoryview
from tests.support import models, saved


def test_a_checkpoint_of_format_1_resumes():
    """Two ranks of FSDP2 wrote it, after one step on x = [1, 2]."""
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    extra = checkpoint.load(Path(__file__).with_name("format1"), model, optimizer)
    # The weight was 0 to 5. The first step of Adam moves each element by the rate.
    assert_close(model[1].weight.data, torch.arange(6.0).view(3, 2) - 0.5)
    state = optimizer.state[model[0].weight]
    assert_close(state["exp_avg"], 0.1 * torch.tensor([[1.0, 2.0]] * 3))
    assert (state["step"], optimizer.param_groups[0]["lr"]) == (1, 0.5)
    assert extra.pop("seen").tolist() == list(range(20))
    assert extra == {"step": 1, "best": float("inf"), "span": (1, 2), "ends": Counter({3: 1})}


def test_a_fresh_optimizer_gets_its_state_and_no_weight_moves(tmp_path):
    source, stepped = saved.trained(models.net, 2)
    checkpoint.save(tmp_path, source, stepped)
    model = saved.scrambled(models.net())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5.0, weight_decay=0.9, foreach=True)
    checkpoint.load(tmp_path, model, optimizer)
    assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert_close(optimizer.state_dict()["state"], stepped.state_dict()["state"], rtol=0, atol=0)
    expected = {**stepped.state_dict()["param_groups"][0], "foreach": True}
    assert optimizer.state_dict()["param_groups"] == [expected]


def test_groups_are_matched_by_their_weights_and_not_by_their_order(tmp_path):
    model = nn.Linear(2, 2)
    groups = [{"params": [model.weight], "lr": 1.0}, {"params": [model.bias], "lr": 2.0}]
    checkpoint.save(tmp_path, model, torch.optim.SGD(groups))
    turned = torch.optim.SGD([{"params": [model.bias]}, {"params": [model.weight]}])
    checkpoint.load(tmp_path, model, turned)
    assert [group["lr"] for group in turned.param_groups] == [2.0, 1.0]
    with pytest.raises(ValueError, match="saved in groups with different options"):
        checkpoint.load(tmp_path, model, torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize("cls", [torch.optim.Adafactor, torch.optim.LBFGS])
def test_any_optimizer_resumes_on_an_unsharded_model(tmp_path, cls):
    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := models.net_loss(model, models.batch(0))).backward()
            return loss

        optimizer.step(closure)

    sides = [(net, cls(net.parameters(), lr=0.01)) for net in (models.net(), models.net())]
    step(*sides[0])
    checkpoint.save(tmp_path, *sides[0])
    checkpoint.load(tmp_path, *sides[1])
    for side in sides:
        step(*side)
    assert_close(sides[1][0].state_dict(), sides[0][0].state_dict(), rtol=0, atol=0)


class Odd(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.scalar, self.empty = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(0, 3))
        self.turned = nn.Parameter(torch.rand(3, 5).T)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        for name in ("bool", "int8", "bfloat16", "float8_e5m2", "complex64", "complex128"):
            self.register_buffer(f"of_{name}", (4 * torch.rand(7)).floor().to(getattr(torch, name)))
        self.note = {"seed": seed}

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_any_dtype_shape_and_strides_come_back(tmp_path):
    source, model = Odd(0), Odd(1)
    checkpoint.save(tmp_path, source)
    checkpoint.load(tmp_path, model)
    for found in (model.state_dict(), dict(checkpoint.read(tmp_path))):
        assert_close(found, dict(source.state_dict()), rtol=0, atol=0)
    assert_close(load_file(*saved.data_files(tmp_path))["model/turned"], source.turned.data)


def test_a_load_casts_and_the_state_follows_the_weight(tmp_path):
    source, stepped = saved.trained(models.net, 1)
    checkpoint.save(tmp_path, source, stepped)
    model, optimizer = saved.with_adam(models.net(torch.bfloat16))
    checkpoint.load(tmp_path, model, optimizer)
    assert torch.equal(model.embed.weight, source.embed.weight.bfloat16())
    expected = stepped.state[source.embed.weight]["exp_avg"].bfloat16()
    assert_close(optimizer.state[model.embed.weight]["exp_avg"], expected)


def test_a_graph_from_before_a_load_is_known_to_be_stale(tmp_path):
    checkpoint.save(tmp_path, model := nn.Linear(2, 2))
    loss = model(torch.ones(2, requires_grad=True)).sum()
    checkpoint.load(tmp_path, model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_model_on_the_meta_device_keeps_its_ties_and_gets_all_buffers(tmp_path):
    checkpoint.save(tmp_path, source := models.net())
    with torch.device("meta"):
        model = models.Net().double()
    checkpoint.load(tmp_path, model)
    assert model.head.weight is model.embed.weight
    assert not model.layers[0].down.weight.requires_grad
    assert torch.equal(model(models.batch(0)), source(models.batch(0)))


KEYS = st.none() | st.integers() | st.text() | st.sampled_from(["$tuple", "$"]) | st.binary()
NESTED = st.recursive(
    KEYS | st.booleans() | st.floats() | st.sets(st.integers(), max_size=1),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        *(st.dictionaries(KEYS, inner, max_size=3).map(c) for c in (dict, OrderedDict)),
    ),
    max_leaves=6,
)


@settings(max_examples=60)
@given(extra=NESTED)
def test_nested_values_come_back_as_they_were(tmp_path_factory, extra):
    folder = tmp_path_factory.getbasetemp() / "extra"
    checkpoint.save(folder, nn.Identity(), extra=extra)
    assert repr(checkpoint.load(folder, nn.Identity())) == repr(extra)


def test_schedulers_and_the_rng_state_resume(tmp_path):
    def made():
        optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), lr=1.0)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)

    model, optimizer, scheduler = made()
    optimizer.step()
    scheduler.step()
    checkpoint.save(
        tmp_path, model, optimizer, extra=[scheduler.state_dict(), torch.get_rng_state()]
    )
    expected = torch.rand(3)
    model, optimizer, scheduler = made()
    state, rng_state = checkpoint.load(tmp_path, model, optimizer)
    scheduler.load_state_dict(state)
    torch.set_rng_state(rng_state)
    optimizer.step()
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert torch.equal(torch.rand(3), expected)


def test_what_cannot_be_saved_is_named_and_leaves_nothing(tmp_path):
    model, loop = models.net(), []
    loop.append(loop)
    for arguments, extra, error, message in [
        ([model], {"a": [model]}, TypeError, r"extra\['a'\]\[0\] is a .*Net.*state_dict\(\)"),
        ([model], loop, ValueError, "contains itself"),
        ([nn.Linear(1, 1, device="meta")], None, ValueError, "on the meta device"),
        ([model, saved.trained(models.net, 0)[1]], None, ValueError, "are not in the model"),
        ([model, "adam"], None, TypeError, "Expected a torch.optim.Optimizer"),
    ]:
        with pytest.raises(error, match=message):
            checkpoint.save(tmp_path / "a/b", *arguments, extra=extra)
    with pytest.raises(TypeError, match="The path comes first"):
        checkpoint.save(model, tmp_path)
    with pytest.raises(ValueError, match="no driver for nothing://"):
        checkpoint.save("nothing://bucket/a", model)
    assert not list(tmp_path.iterdir())


def changed(**parts):
    model = saved.scrambled(models.net())
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def test_what_does_not_fit_is_named_before_anything_changes(tmp_path):
    checkpoint.save(tmp_path, *saved.trained(models.net, 1))
    for model, cls, error, message in [
        (changed(norm=nn.RMSNorm(8)), None, ValueError, r"norm.weight .*\(8,\).*\(7,\)"),
        (changed(norm=nn.LayerNorm(7)), None, KeyError, r"lacks the model's 'norm\.bias'"),
        (changed(norm=None), None, KeyError, r"has 'norm\.weight', which the model lacks"),
        (changed(shift=torch.zeros(7).long()), None, TypeError, "shift is torch.int64"),
        (changed(), torch.optim.SGD, ValueError, "state of 'AdamW', not of 'SGD'"),
    ]:
        optimizer = cls and cls(model.parameters())
        before = saved.snapshot(model, optimizer)
        with pytest.raises(error, match=message):
            checkpoint.load(tmp_path, model, optimizer)
        saved.assert_unchanged(before, model, optimizer)
    with pytest.raises(KeyError, match="which the optimizer lacks"):
        checkpoint.load(tmp_path, model, torch.optim.AdamW(model.layers.parameters()))


def test_without_strict_the_rest_is_loaded_but_not_nothing(tmp_path):
    checkpoint.save(tmp_path, source := models.net())
    checkpoint.load(tmp_path, model := changed(norm=nn.LayerNorm(7)), strict=False)
    assert torch.equal(model.embed.weight, source.embed.weight)
    with pytest.raises(KeyError, match="lacks the model's 'weight'"):
        checkpoint.load(tmp_path, nn.Linear(1, 1), strict=False)
    with pytest.raises(KeyError, match="would stay on the meta device"):
        checkpoint.load(tmp_path, changed(norm=nn.LayerNorm(7, device="meta")), strict=False)


def test_weights_that_differ_do_not_load_into_a_tie(tmp_path):
    untied = changed(head=nn.Linear(7, 13, bias=False).double())
    checkpoint.save(tmp_path, untied)
    with pytest.raises(ValueError, match=r"'embed\.weight', 'head\.weight' are tied.*differ"):
        checkpoint.load(tmp_path, models.net())
    checkpoint.save(tmp_path, models.net())
    checkpoint.load(tmp_path, untied)
    assert torch.equal(untied.head.weight, untied.embed.weight)


@pytest.mark.filterwarnings("ignore:.*is separate from")
def test_a_save_touches_only_its_own_files(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    for _ in range(2):
        checkpoint.save(tmp_path, models.net())
    assert len(list(tmp_path.iterdir())) == 3
    saved.data_files(tmp_path)[1].unlink()
    (tmp_path / "index.json").write_text('{"pages": 3}')
    with pytest.raises(FileExistsError, match="is not a checkpoint's index"):
        checkpoint.save(tmp_path, models.net())
    assert (tmp_path / "model.safetensors").read_text() == "mine"


def test_two_writers_do_not_share_a_folder(tmp_path):
    fcntl.flock(other := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    with pytest.raises(RuntimeError, match="Another process is saving"):
        checkpoint.save(tmp_path, models.net())
    os.close(other)


def test_read_is_lazy_checks_what_it_reads_and_outlives_a_save(tmp_path):
    model = nn.Sequential(*(nn.Linear(512, 256, bias=False) for _ in range(2)))
    checkpoint.save(tmp_path, model)
    saved.flip(*saved.data_files(tmp_path), -100_000)
    weights = checkpoint.read(tmp_path)
    checkpoint.save(tmp_path, models.net())
    assert list(weights) == ["0.weight", "1.weight"]
    assert torch.equal(weights["0.weight"], model[0].weight)
    with pytest.raises(CheckpointError, match="is corrupt"):
        weights["1.weight"]
    with pytest.raises(KeyError, match=r"Did you mean '1\.weight'"):
        weights["1.wieght"]


def test_a_link_may_not_lead_out_of_the_folder_unless_the_index_goes_along(tmp_path):
    checkpoint.save(tmp_path / "blobs", models.net())
    (file,), copy = saved.data_files(tmp_path / "blobs"), tmp_path / "snapshot"
    copy.mkdir()
    (copy / file.name).symlink_to(file)
    shutil.copy(tmp_path / "blobs/index.json", copy)
    with pytest.raises(CheckpointError, match="link to outside"):
        checkpoint.read(copy)
    (copy / "index.json").unlink()
    (copy / "index.json").symlink_to(tmp_path / "blobs/index.json")
    checkpoint.load(copy, models.net())


@settings(max_examples=60)
@given(data=st.data(), shape=st.lists(st.integers(1, 9), max_size=3), skipped=st.integers(0, 5))
def test_any_box_is_read_through_any_strides_and_windows(tmp_path_factory, data, shape, skipped):
    order = data.draw(st.permutations(range(len(shape))))
    memory = torch.rand(shape)
    full, path = memory.permute(order), tmp_path_factory.getbasetemp() / "box"
    path.write_bytes(bytes(skipped) + as_memoryview(memory))
    offsets = [data.draw(st.integers(0, size - 1)) for size in full.shape]
    sizes = [data.draw(st.integers(1, n - at)) for n, at in zip(full.shape, offsets, strict=True)]
    location = lazy_tensor.FileLocation(FileReader(path), skipped, full.stride())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy_tensor, "_WINDOW_BYTES", 40)
        box = lazy_tensor.Box(tuple(offsets), tuple(sizes))
        found = lazy_tensor.ChunkedTensor.from_location(full.dtype, full.shape, location).read(box)
    assert torch.equal(found, full[tuple(slice(a, a + n) for a, n in zip(*box, strict=True))])


def test_frozen_parameters_can_be_left_out_and_nothing_else_may_be_missing(tmp_path):
    source, model = models.net(), saved.scrambled(models.net())
    for frozen in (source.embed.weight, source.temperature):
        frozen.requires_grad_(False)
    optimizer = torch.optim.SGD([source.temperature])
    checkpoint.save(tmp_path, source, optimizer, exclude_frozen_parameters=True)
    left_out = {"embed.weight", "head.weight", "layers.0.down.weight"}
    assert source.state_dict().keys() - checkpoint.read(tmp_path).keys() == left_out
    expected = source.state_dict() | {name: model.state_dict()[name].clone() for name in left_out}
    checkpoint.load(tmp_path, model)
    assert_close(model.state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(KeyError, match="would stay on the meta device"):
        checkpoint.load(tmp_path, models.net().to("meta"))
    model.gain = nn.Parameter(torch.ones(1), requires_grad=False)
    with pytest.raises(KeyError, match=r"lacks the model's.*gain"):
        checkpoint.load(tmp_path, model)
