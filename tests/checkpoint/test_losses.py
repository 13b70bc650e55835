"""What a checkpoint could silently lose, and keeps or refuses."""

import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.checkpoint import checksums, reading
from backendmap.distributed import launcher
from tests.support import models, saved
from tests.support.accelerator import ACCELERATOR
from tests.support.ranks import on_ranks


def end_on_a_slow_save(folder):
    write = checksums.write_data_file

    def slowly(path, entries):
        time.sleep(1)
        if path.parent.name == "full":
            raise OSError("No space left")
        return write(path, entries)

    checksums.write_data_file = slowly
    checkpoint.save(folder, nn.Linear(1, 1), extra=7, asynchronous=True)


def test_launch_waits_for_the_last_save_and_raises_if_it_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "_EXIT_SECONDS", 0)
    bm.launch(end_on_a_slow_save, 1, device="cpu", args=(tmp_path,))
    assert checkpoint.read(tmp_path).extra == 7
    with pytest.raises(bm.LaunchError, match="No space left"):
        bm.launch(end_on_a_slow_save, 1, device="cpu", args=(tmp_path / "full",))


def test_after_a_failure_in_the_background_the_next_save_raises_or_is_done(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left")

    model = nn.Linear(1, 1)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="No space left"):  # noqa: PT031
        patch.setattr(checksums, "write_data_file", full)
        checkpoint.save(tmp_path, model, asynchronous=True)
        with pytest.raises(OSError, match="No space left"):
            checkpoint.save(tmp_path, model, asynchronous=True)
    assert checkpoint.save(tmp_path, model, extra=1, asynchronous=True).done()
    assert checkpoint.read(tmp_path).extra == 1


def test_a_read_follows_a_save_that_overtakes_it(tmp_path, monkeypatch):
    checkpoint.save(tmp_path, nn.Linear(1, 1), extra=1)
    check = reading.check_files

    def late(stored):
        if stored.extra == 1:
            checkpoint.save(tmp_path, nn.Linear(1, 1), extra=2)
        check(stored)

    monkeypatch.setattr(reading, "check_files", late)
    assert checkpoint.read(tmp_path).extra == 2


@on_ranks("hf", 2)
@pytest.mark.filterwarnings("ignore:The ranks' replicas")
def test_replicas_that_differ_are_not_mixed(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    checkpoint.save(tmp_path, build(bm.rank()))
    assert_close(dict(checkpoint.read(tmp_path)), build(0).state_dict(), check_device=False)


@on_ranks("hf", 2)
def test_an_optimizer_inside_another_is_refused(tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = models.net()
    with pytest.raises(NotImplementedError, match="keeps its state in another optimizer"):
        checkpoint.save(
            tmp_path, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        )


class Packed(nn.Module):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[f"{prefix}codes"] = torch.ones(1)


def test_state_that_a_checkpoint_cannot_hold_is_refused(tmp_path):
    model, optimizer = saved.trained(models.net, 1)
    optimizer.state["k"] = 1
    with pytest.raises(NotImplementedError, match="'k' belongs to no weight"):
        checkpoint.save(tmp_path, model, optimizer)
    with pytest.raises(NotImplementedError, match=r"0\.codes is in the model's state_dict"):
        checkpoint.save(tmp_path, nn.Sequential(Packed()))


class Mastered(torch.optim.AdamW):
    def load_state_dict(self, state):
        raise NotImplementedError


def test_a_cast_is_refused_where_the_optimizer_has_its_own_rules(tmp_path):
    checkpoint.save(tmp_path, *saved.trained(models.net, 1, cls=Mastered))
    with pytest.raises(TypeError, match="Mastered may need other state"):
        checkpoint.load(tmp_path, *saved.with_adam(models.net().bfloat16(), Mastered))


@pytest.mark.gpu
def test_state_that_was_on_the_cpu_comes_back_there(tmp_path):
    model = nn.Linear(2, 2, device=ACCELERATOR)
    source, target = (torch.optim.SGD(model.parameters()) for _ in range(2))
    source.state[model.weight] = {"far": torch.ones(2, 2), "near": torch.ones_like(model.weight)}
    checkpoint.save(tmp_path, model, source)
    checkpoint.load(tmp_path, model, target)
    assert_close(target.state[model.weight], source.state[model.weight])


def test_a_lora_of_another_scale_and_an_expanded_buffer_change_nothing(tmp_path):
    def build(alpha, rows):
        model = adapters.add_lora(nn.Linear(2, 2), r=2, alpha=alpha)
        model.register_buffer("rows", rows)
        return model

    checkpoint.save(tmp_path, build(8, torch.ones(3)))
    for model, message in [
        (build(4, torch.ones(3)), "alpha / r = 2, and had 4"),
        (build(8, torch.ones(1).expand(3)), "rows is an expanded tensor"),
    ]:
        before = saved.snapshot(model)
        with pytest.raises(ValueError, match=message):
            checkpoint.load(tmp_path, model)
        saved.assert_unchanged(before, model)


def test_a_weight_from_the_meta_device_keeps_its_hooks(tmp_path):
    checkpoint.save(tmp_path, nn.Linear(1, 1))
    model, seen = nn.Linear(1, 1, device="meta"), []
    model.bias.register_hook(lambda gradient: 3 * gradient)
    model.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.item()))
    checkpoint.load(tmp_path, model)
    model(torch.ones(1)).backward()
    assert seen == [3]


def test_a_state_dict_hook_may_rename_an_entry_but_not_add_one(tmp_path):
    def rename(module, state, prefix, _):
        state[prefix + "offset"] = state.pop(prefix + "bias")

    model = nn.Sequential(nn.Linear(1, 1))
    with model[0].register_state_dict_post_hook(rename):
        checkpoint.save(tmp_path, model)
    assert list(checkpoint.read(tmp_path)) == ["0.weight", "0.bias"]
    model[0].register_state_dict_post_hook(lambda _, state, at, __: state.update({at + "seen": 7}))
    with pytest.raises(NotImplementedError, match=r"0\.seen is in the model's state_dict"):
        checkpoint.save(tmp_path, model)
