"""`backendmap convert` and `inspect`, against transformers and torch themselves."""

import json
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close
from typer.testing import CliRunner

from backendmap import adapters, checkpoint
from backendmap.checkpoint import CheckpointError
from backendmap.cli import app
from backendmap.parallel import parallelize
from tests.support import models, saved
from tests.support.oracle import assert_same_state
from tests.support.ranks import on_ranks


def cli(*arguments, fails=False):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == fails, result.output
    return result.stderr if fails else result.stdout


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_a_folder_of_transformers_loads_directly(tmp_path, name):
    """Mixtral's experts are stored one by one, and are one tensor in the model."""
    source = models.transformer(name)
    source.save_pretrained(tmp_path, max_shard_size="20KB" if name == "llama" else "1GB")
    with torch.device("meta"):
        model = type(source)(source.config).eval()
    checkpoint.load(tmp_path, model)
    assert_close(dict(model.named_buffers()), dict(source.named_buffers()), rtol=0, atol=0)
    assert_same_state(model, source, rtol=0, atol=0)


def test_the_folder_of_a_base_model_loads_under_a_head(tmp_path):
    source = models.transformer("gpt2")
    source.transformer.save_pretrained(tmp_path)
    checkpoint.load(tmp_path, model := saved.scrambled(models.transformer("gpt2")))
    assert_same_state(model, source)


@pytest.mark.parametrize(("name", "size"), [("llama", "20 kb"), ("t5", "5GB"), ("mixtral", "5GB")])
def test_transformers_opens_what_is_converted_for_it_and_the_reverse(tmp_path, name, size):
    source = models.transformer(name)
    checkpoint.save(tmp_path / "a", source, torch.optim.SGD(source.parameters()))
    said = cli("convert", tmp_path / "a", tmp_path / "b", "--to", " HF", "--max-shard-size", size)
    assert "no place for the optimizer's state" in said
    assert (tmp_path / "b/model.safetensors.index.json").exists() == (name == "llama")
    model = type(source).from_pretrained(tmp_path / "b")
    assert_same_state(model, source, rtol=0, atol=0)
    assert model.config.architectures == [type(source).__name__]
    model.save_pretrained(tmp_path / "c", max_shard_size="20KB")
    cli("convert", tmp_path / "c", tmp_path / "d")
    checkpoint.load(tmp_path / "d", saved.scrambled(model))
    assert_same_state(model, source, rtol=0, atol=0)
    cli("convert", tmp_path / "d", tmp_path / "e", "--to", "huggingface")
    assert_same_state(type(source).from_pretrained(tmp_path / "e"), source, rtol=0, atol=0)


@on_ranks("hf", 2)
def test_training_goes_from_torchs_checkpoint_to_ours_and_back(tmp_path):
    def made():
        # torch's set_state_dict wants state for each trainable weight.
        model = saved.scrambled(models.net()) if (tmp_path / "a").exists() else models.net()
        model.layers[1].spare.requires_grad_(False)
        return saved.with_adam(parallelize(model, dp=2))

    model, optimizer = made()
    saved.take_steps(model, optimizer, (0, 1), share=models.mine)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": state}, "step": 2}, checkpoint_id=tmp_path / "a")
    with pytest.raises(CheckpointError, match="Run `backendmap convert"):
        checkpoint.load(tmp_path / "a", model)
    saved.on_first_rank(lambda: cli("convert", tmp_path / "a", tmp_path / "b"))

    model, optimizer = made()
    assert checkpoint.load(tmp_path / "b", model, optimizer) == {"step": 2}
    saved.take_steps(model, optimizer, [2], share=models.mine)
    checkpoint.save(tmp_path / "c", model, optimizer, extra={"step": 3})
    saved.on_first_rank(lambda: cli("convert", tmp_path / "c", tmp_path / "d", "--to", "dcp"))

    model, optimizer = made()
    weights, state = get_state_dict(model, optimizer)
    found = {"model": weights, "optimizer": state, "extra": {"step": 0}}
    dcp.load(found, checkpoint_id=tmp_path / "d")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=found["optimizer"])
    assert found["extra"] == {"step": 3}
    saved.take_steps(model, optimizer, [3], share=models.mine)
    assert_same_state(model, saved.trained(models.net, 4)[0])


def test_a_file_of_torch_save_converts_both_ways_with_its_ties_and_views(tmp_path):
    full = torch.rand(6, 4)
    state = {**models.net().state_dict(), "turned": full.T, "some": full[2:, 1::2]}
    state |= {"none": torch.rand(0, 2), "one": torch.tensor(3)}
    torch.save(state, tmp_path / "a.pt")
    cli("convert", tmp_path / "a.pt", tmp_path / "b")
    assert_close(dict(checkpoint.read(tmp_path / "b")), state, rtol=0, atol=0)
    cli("convert", tmp_path / "b", tmp_path / "c.pt")
    for mmap in (False, True):
        assert_close(back := torch.load(tmp_path / "c.pt", mmap=mmap), state, rtol=0, atol=0)
    assert back["head.weight"].data_ptr() == back["embed.weight"].data_ptr()


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_runs(tmp_path):
    torch.save({"a": Trap(tmp_path / "ran")}, tmp_path / "a.pt")
    assert "more than tensors" in cli("convert", tmp_path / "a.pt", tmp_path / "b", fails=True)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    assert ".metadata is corrupt" in cli("convert", tmp_path, tmp_path / "b", fails=True)
    assert sorted(os.listdir(tmp_path)) == [".metadata", "a.pt"]


@pytest.mark.parametrize("form", ["backendmap", "huggingface", "dcp", "pt"])
def test_a_conversion_that_fails_leaves_nothing_and_overwrites_nothing(tmp_path, form):
    checkpoint.save(tmp_path / "a", models.net())
    cli("convert", tmp_path / "a", tmp_path / "b", "--to", form)
    assert "b exists" in cli("convert", tmp_path / "a", tmp_path / "b", "--to", form, fails=True)
    saved.flip(*saved.data_files(tmp_path / "a"), -20)
    assert "corrupt" in cli("convert", tmp_path / "a", tmp_path / "c", "--to", form, fails=True)
    files = [tmp_path / "b", *(tmp_path / "b").glob("*.[sd]*")]
    file = max((file for file in files if file.is_file()), key=lambda file: file.stat().st_size)
    file.write_bytes(file.read_bytes()[:-30])
    assert "truncated" in cli("convert", tmp_path / "b", tmp_path / "c", fails=True)
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_the_index_of_transformers_cannot_point_outside_either(tmp_path):
    table = {"weight_map": {"weight": "../model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(table))
    with pytest.raises(CheckpointError, match="outside its folder"):
        checkpoint.read(tmp_path)


def test_inspect_shows_a_checkpoint_as_text_and_finds_damage(tmp_path):
    checkpoint.save(tmp_path, *saved.trained(models.net, 1), extra={"[red]\x1b[2Jstep": 1})
    report = json.loads(cli("inspect", tmp_path, "--json"))
    assert report["ties"] == [["embed.weight", "head.weight"]]
    assert report["elements"] == 7 + sum(p.numel() for p in models.net().parameters())
    assert report["optimizer"]["state"] == ["exp_avg", "exp_avg_sq", "step"]
    text = cli("inspect", tmp_path, "--check")
    assert "layers.*.up.weight" in text
    assert r"extra: [red]\x1b[2Jstep" in text
    saved.flip(*saved.data_files(tmp_path), -20)
    assert "is corrupt: the block" in cli("inspect", tmp_path, "--check", fails=True)


def test_ties_that_transformers_does_not_know_reach_it_as_copies(tmp_path):
    source = models.transformer("llama")
    source.model.layers[1].mlp = source.model.layers[0].mlp
    checkpoint.save(tmp_path / "a", source)
    cli("convert", tmp_path / "a", tmp_path / "b", "--to", "hf")
    assert "lm_head.weight" not in checkpoint.read(tmp_path / "b")
    assert_close(type(source).from_pretrained(tmp_path / "b").state_dict(), source.state_dict())
    checkpoint.save(tmp_path / "a", adapters.add_lora(source))
    assert "the LoRA's alpha" in cli("convert", tmp_path / "a", tmp_path / "c", "--to", "hf")


def test_a_folder_with_both_formats_is_pointed_out(tmp_path):
    (model := models.transformer("llama")).save_pretrained(tmp_path)
    for call in (checkpoint.save, checkpoint.load):
        with pytest.warns(UserWarning, match=r"separate from the model\.safetensors"):
            call(tmp_path, model)


def test_a_meta_model_computes_a_buffer_from_its_modules_children(tmp_path):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.CLIPTextConfig(**sizes, num_hidden_layers=1)
    transformers.CLIPTextModel(config).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.CLIPTextModel(config)
    checkpoint.load(tmp_path, model)
    assert [buffer.tolist() for buffer in model.buffers()] == [[list(range(77))]]


def test_milestones_survive_torchs_format_and_another_optimizer_is_refused(tmp_path):
    model = models.net()
    optimizer = torch.optim.SGD(model.parameters())
    extra = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 3]).state_dict()
    checkpoint.save(tmp_path / "a", model, optimizer, extra=extra)
    assert "no place" not in cli("convert", tmp_path / "a", tmp_path / "b", "--to", "dcp")
    cli("convert", tmp_path / "b", tmp_path / "c")
    assert checkpoint.load(tmp_path / "c", model, optimizer) == extra
    with pytest.raises(ValueError, match="had no 'betas', so it was no AdamW"):
        checkpoint.load(tmp_path / "c", model, torch.optim.AdamW(model.parameters()))
    checkpoint.save(tmp_path / "a", model, extra={"best": {}, 0.5: 1})
    assert "empty dicts" in cli("convert", tmp_path / "a", tmp_path / "d", "--to", "dcp")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("save", [torch.save, lambda s, path: dcp.save(s, checkpoint_id=path)])
def test_the_model_in_a_nested_state_dict_is_found_or_asked_for(tmp_path, save):
    one, two = ({"w": torch.rand(2), "_extra_state": torch.rand(1)} for _ in range(2))
    save({"net": one, "step": torch.tensor(3)}, tmp_path / "a")
    said = cli("convert", tmp_path / "a", tmp_path / "b")
    assert "Wrote 1 weights" in said
    assert "under 'net'" in said
    assert ("nothing of 'step'" in said) == (save is torch.save)
    assert_close(dict(checkpoint.read(tmp_path / "b")), one)
    save({"ema": {"model": one}, "train": {"model": two}}, tmp_path / "c")
    assert "'ema.model', 'train.model'" in cli(
        "convert", tmp_path / "c", tmp_path / "d", fails=True
    )
    cli("convert", tmp_path / "c", tmp_path / "d", "--key", "train.model")
    assert_close(dict(checkpoint.read(tmp_path / "d")), two)


def test_a_target_that_would_surprise_is_refused(tmp_path, monkeypatch):
    checkpoint.save(tmp_path / "a", models.net())
    (tmp_path / "b").mkdir()
    monkeypatch.chdir(tmp_path / "b")
    assert "is in use" in cli("convert", "../a", ".", fails=True)
    assert "--to hf" in cli("convert", "../a", "out.safetensors", fails=True)
    assert "Leave out --key" in cli("convert", "../a", "out", "--key", "model", fails=True)
