"""The layouts and file names that transformers' `from_pretrained` accepts give its weights."""

import json
import shutil
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from backendmap import checkpoint
from backendmap.checkpoint import CheckpointError, reading
from backendmap.integrations.transformers import from_pretrained, key_mapping
from backendmap.layout.boxes import Box
from backendmap.parallel import parallelize
from tests.support import folders, models, saved, zoo
from tests.support.folders import EXACT
from tests.support.oracle import assert_same_state
from tests.support.ranks import on_cpu_ranks

Llama, Qwen = transformers.LlamaForCausalLM, transformers.Qwen3VLMoeForConditionalGeneration
INDEX = "model.safetensors.index.json"


def assert_loads_alike(folder, cls=Llama, **options):
    expected = cls.from_pretrained(folder, **options)
    checkpoint.load(folder, model := folders.blank(expected))
    assert_same_state(model, expected, **EXACT)
    assert_same_state(from_pretrained(folder, model_class=cls, **options), expected, **EXACT)
    return expected


def qwen(features):
    shared = {"hidden_size": 16, "intermediate_size": 8}
    text = {"vocab_size": 19, "num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": features}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "patch_size": 2}
    vision |= {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
    torch.manual_seed(0)
    config = Qwen.config_class(text_config=shared | text, vision_config=shared | vision)
    return Qwen(config)


def store_transposed(folder, model):
    def change(stored):
        return stored | {key: t.mT for key, t in model.state_dict().items() if "experts" in key}

    model.save_pretrained(folder, save_original_format=False)
    folders.edit_weights(folder, change)


@on_cpu_ranks("hf", 2)
def test_experts_that_are_stored_transposed_under_their_own_names(tmp_path):
    source = qwen(12)
    saved.on_first_rank(lambda: store_transposed(tmp_path, source))
    assert_same_state(Qwen.from_pretrained(tmp_path), source, **EXACT)
    checkpoint.load(tmp_path, model := parallelize(saved.scrambled(qwen(12)), dp=2))
    assert_same_state(model, source, **EXACT)
    assert_same_state(from_pretrained(tmp_path), source, **EXACT)


def test_transposed_experts_in_float8_are_scaled_as_they_are_stored(tmp_path):
    store_transposed(tmp_path, qwen(12))
    values = folders.to_float8(tmp_path, (5, 8), chosen=lambda key, _: "experts" in key)
    checkpoint.load(tmp_path, model := qwen(12))
    expected = {key: value.mT if "experts" in key else value for key, value in values.items()}
    for each in (model, from_pretrained(tmp_path)):
        assert_close(dict(each.state_dict()), expected, **EXACT)


@pytest.mark.parametrize("features", [8, 16])
def test_a_square_weight_among_transposed_ones_is_pointed_out(tmp_path, features):
    store_transposed(tmp_path, source := qwen(features))
    with pytest.warns(UserWarning, match="may be too. But that is square"):
        assert_loads_alike(tmp_path, Qwen)
    source.save_pretrained(tmp_path, save_original_format=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*square")
        assert_same_state(assert_loads_alike(tmp_path, Qwen), source, **EXACT)


def test_a_part_of_a_fused_weight_is_read_alone(tmp_path):
    (source := zoo.build(zoo.ZOO["nomic_bert"])).save_pretrained(tmp_path)
    weights, stored = source.state_dict(), reading.open_checkpoint(tmp_path).weights
    name = next(name for name in weights if name.endswith("k_proj.weight"))
    assert any("Wqkv" in key for key in stored)
    tensor = key_mapping.map_checkpoint_keys(source, set(weights), stored)[name]
    box = Box((1, 0), (3, tensor.shape[1]))
    assert_close(tensor.read(box), weights[name][1:4], **EXACT)
    assert sum(stop - start for _, start, stop in tensor.spans(box)) == weights[name][1:4].nbytes


def test_positions_that_are_never_saved_are_computed(tmp_path):
    source = zoo.build(zoo.ZOO["marian"])
    source.save_pretrained(tmp_path / "a")
    assert not any("embed_positions" in key for key in checkpoint.read(tmp_path / "a"))
    assert_loads_alike(tmp_path / "a", type(source))
    before = saved.snapshot(source)
    checkpoint.save(tmp_path / "b", source, exclude_frozen_parameters=True)
    checkpoint.load(tmp_path / "b", source)
    saved.assert_unchanged(before, source)


def test_a_base_model_takes_its_part_of_a_folder_with_a_head(tmp_path):
    models.transformer("mixtral").save_pretrained(tmp_path)
    assert_loads_alike(tmp_path, transformers.MixtralModel)


@pytest.mark.parametrize("kept", ["lm_head.weight", "both"])
def test_a_tied_weight_is_stored_under_either_name(tmp_path, kept):
    models.transformer("llama").save_pretrained(tmp_path)
    take = dict.get if kept == "both" else dict.pop

    def change(stored):
        head = take(stored, "model.embed_tokens.weight").clone()
        return stored | {"lm_head.weight": head}

    folders.edit_weights(tmp_path, change)
    assert_loads_alike(tmp_path)


@pytest.mark.parametrize("size", ["20KB", "1GB"])
def test_a_variant_is_found_if_it_is_the_only_one(tmp_path, size):
    (source := models.transformer("llama")).save_pretrained(
        tmp_path, variant="fp32", max_shard_size=size
    )
    assert_loads_alike(tmp_path, variant="fp32")
    other = saved.scrambled(models.transformer("llama"))
    other.save_pretrained(tmp_path, variant="ema", max_shard_size=size)
    with pytest.raises(CheckpointError, match=r"several variants.*ema.*fp32"):
        checkpoint.read(tmp_path)
    name = "model.fp32.safetensors" if size == "1GB" else "model.safetensors.index.fp32.json"
    checkpoint.load(tmp_path / name, other)
    assert_same_state(other, source, **EXACT)


def test_a_single_file_beside_an_index_wins_with_a_warning(tmp_path):
    saved.scrambled(models.transformer("llama")).save_pretrained(tmp_path / "old")
    models.transformer("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    shutil.copy(tmp_path / "old/model.safetensors", tmp_path)
    with pytest.warns(UserWarning, match="Remove the older of the two"):
        assert_loads_alike(tmp_path)


def test_the_config_may_name_the_file(tmp_path):
    models.transformer("llama").save_pretrained(tmp_path / "real")
    saved.scrambled(models.transformer("llama")).save_pretrained(tmp_path)
    folders.edit_json(tmp_path / "config.json", transformers_weights="real/model.safetensors")
    assert_same_state(assert_loads_alike(tmp_path), models.transformer("llama"), **EXACT)
    folders.edit_json(tmp_path / "config.json", transformers_weights="../model.safetensors")
    with pytest.raises(CheckpointError, match="outside its folder"):
        checkpoint.read(tmp_path)


def test_the_config_class_may_name_more_files(tmp_path, monkeypatch):
    (source := models.transformer("llama")).save_pretrained(tmp_path)
    monkeypatch.setattr(Llama.config_class, "extra_files", ("head.safetensors", "b"), raising=False)
    save_file({"model.norm.weight": source.model.norm.weight}, tmp_path / "head.safetensors")
    folders.edit_weights(
        tmp_path, lambda s: {k: t for k, t in s.items() if k != "model.norm.weight"}
    )
    checkpoint.load(tmp_path, model := folders.blank(source))
    assert_same_state(model, source, **EXACT)


def test_an_index_only_names_the_files(tmp_path):
    models.transformer("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    table = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    last = table.pop("model.norm.weight")
    folders.edit_json(tmp_path / INDEX, weight_map=table | {"lm_head.weight": last})
    with pytest.warns(UserWarning, match="lists 'lm_head.weight', which is in none"):
        assert_loads_alike(tmp_path)
    save_file(load_file(tmp_path / min(table.values())), tmp_path / last)
    with pytest.raises(CheckpointError, match="which its index lists"):
        checkpoint.read(tmp_path)


@pytest.mark.parametrize("size", ["20KB", "1GB"])
def test_a_snapshot_of_the_hub_is_made_of_links(tmp_path, size):
    models.transformer("llama").save_pretrained(tmp_path / "blobs", max_shard_size=size)
    (snapshot := tmp_path / "snapshots/abc").mkdir(parents=True)
    for number, file in enumerate(sorted((tmp_path / "blobs").iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(file.with_name(str(number)))
    assert_loads_alike(snapshot)
    assert checkpoint.read(snapshot / (INDEX if size == "20KB" else "model.safetensors"))
    next(snapshot.glob("*.safetensors")).resolve().unlink()
    with pytest.raises(CheckpointError, match="safetensors is missing"):
        checkpoint.read(snapshot)
