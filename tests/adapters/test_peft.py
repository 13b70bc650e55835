"""Real PEFT loads our adapters and we load its, with equal logits."""

import dataclasses
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from backendmap import adapters
from tests.support import adapted, models, saved

pytestmark = pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")


def logits(model):
    return model(input_ids=models.batch(0), labels=models.batch(0)).logits


def mixed(model):
    adapters.add_lora(model, "q_proj", r=3, alpha=7)
    return adapters.add_lora(model, ["0.self_attn.v_proj", "embed_tokens", "lm_head"], r=2, alpha=1)


def with_a_trained_norm(model):
    adapters.add_lora(model).model.norm.weight.requires_grad_().data.mul_(2)
    return model


def with_trained_biases(model):
    adapters.add_bitfit(adapters.add_lora(model, "query")).cls.predictions.bias.data.normal_()
    return model


@pytest.mark.filterwarnings("error:.*(missing adapter keys|Unexpected keyword|fan_in_fan_out)")
@pytest.mark.parametrize(
    ("name", "add"),
    [
        *((name, adapters.add_lora) for name in ("llama", "gpt2", "t5")),
        ("llama", mixed),
        ("llama", with_a_trained_norm),
        ("bert", with_trained_biases),
    ],
)
def test_peft_loads_ours(tmp_path, name, add):
    adapters.save(model := adapted.stirred(add(models.transformer(name))), tmp_path)
    assert not torch.allclose(logits(model), logits(models.transformer(name)), atol=1e-2)
    assert_close(
        logits(peft.PeftModel.from_pretrained(models.transformer(name), tmp_path)), logits(model)
    )
    assert torch.equal(logits(adapters.load(models.transformer(name), tmp_path)), logits(model))


def by_peft(folder, name="llama", dtype=torch.float32, **options):
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear", **options})
    model = peft.get_peft_model(models.transformer(name).to(dtype), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 8
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"task_type": "CAUSAL_LM", "lora_dropout": 0.3},
        {"dtype": torch.bfloat16},
        {"name": "gpt2", "fan_in_fan_out": True, "bias": "all"},
        {"name": "bert", "target_modules": r".*\.(query|key)", "bias": "lora_only"},
        {"use_rslora": True, "rank_pattern": {"q_proj": 5}, "alpha_pattern": {r"1\..*proj": 2}},
        {"target_modules": ["up_proj"], "layers_to_transform": 1, "modules_to_save": ["norm"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"name": "gpt2", "fan_in_fan_out": True, "bias": "all", "modules_to_save": ["ln_f"]},
    ],
    ids=str,
)
def test_we_load_pefts_and_hand_it_back(tmp_path, options):
    def base():
        return models.transformer(options.get("name", "llama")).to(
            options.get("dtype", torch.float32)
        )

    theirs = by_peft(tmp_path / "a", **options)
    ours = adapters.load(base(), tmp_path / "a")
    close = {"rtol": 0, "atol": 0.01} if "dtype" in options else {}
    assert_close(logits(ours), logits(theirs), **close)
    assert trainable(ours) == trainable(theirs)
    adapters.save(ours, tmp_path / "b")
    assert_close(
        logits(peft.PeftModel.from_pretrained(base(), tmp_path / "b")), logits(theirs), **close
    )
    assert torch.equal(logits(adapters.remove(ours)), logits(base()))


def test_dropout_draws_as_pefts_does(tmp_path):
    theirs, found = by_peft(tmp_path, lora_dropout=0.3), []
    for model in (adapters.load(models.transformer("llama"), tmp_path), theirs):
        torch.manual_seed(0)
        found.append(logits(model.train()))
    assert_close(*found)
    assert not torch.allclose(found[0], logits(theirs.eval()), atol=1e-3)


def test_peft_refuses_new_biases_rather_than_dropping_them(tmp_path):
    model = adapted.stirred(adapters.add_bitfit(adapters.add_lora(models.transformer("llama"))))
    adapters.save(model, tmp_path)
    with pytest.raises(KeyError, match="BITFIT"):
        peft.PeftModel.from_pretrained(models.transformer("llama"), tmp_path)
    assert torch.equal(logits(adapters.load(models.transformer("llama"), tmp_path)), logits(model))


def test_a_stored_bitfit_adapter_of_version_1_loads():
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.LayerNorm(3), nn.Linear(3, 1))
    adapters.load(model, Path(__file__).with_name("bitfit1"))
    trained = {name: p.tolist() for name, p in model.named_parameters() if p.requires_grad}
    assert trained == {"0.bias": [10, 11, 12], "1.bias": [20, 21, 22], "2.bias": [30]}
    assert model[0](torch.zeros(2)).tolist() == [10, 11, 12]


@pytest.fixture
def folder(tmp_path):
    adapters.save(adapted.stirred(adapted.add_lora(models.net(), "up")), tmp_path)
    return tmp_path


def edit(folder, encoding="utf-8", **changes):
    path = folder / "adapter_config.json"
    table = {**json.loads(path.read_bytes()), **changes}
    path.write_bytes(json.dumps(table, indent=1).replace("\n", "\r\n").encode(encoding))


UNKNOWN = ["use_qalora", "layer_replication", "next"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *(({key: True}, NotImplementedError, f"implement '{key}'") for key in UNKNOWN),
        ({"use_dora": True}, ValueError, "use_dora in its config, but no lora_magnitude_vector"),
        ({"lora_bias": True}, ValueError, "lora_bias in its config, but no"),
        ({"use_dora": "false"}, ValueError, 'Expected "use_dora" as true or false'),
        ({"trainable_token_indices": [1]}, ValueError, "trainable_token_indices in its config"),
        ({"trainable_token_indices": [1, 1]}, ValueError, "has a token twice"),
        ({"trainable_token_indices": [13.0]}, ValueError, "embed has only 13"),
        ({"trainable_token_indices": {"up": [1]}}, ValueError, "it is no embedding"),
        ({"trainable_token_indices": {"embed": 1}}, ValueError, "as a list of token ids"),
        ({"init_lora_weights": "pissa"}, NotImplementedError, "'init_lora_weights' = 'pissa'"),
        ({"peft_type": "IA3"}, NotImplementedError, "'peft_type' = 'IA3'"),
        ({"target_parameters": "up"}, ValueError, 'Expected "target_parameters" as a list'),
        ({"r": 3}, ValueError, r"layers\.0\.up\.lora_A the shape \(3, 7\)"),
        ({"lora_alpha": None}, ValueError, "Expected alpha"),
        ({"target_modules": ["0.up"]}, ValueError, r"layers\.1\.up, but its config"),
        ({"lora_alpha": "three"}, ValueError, "Expected alpha"),
        ({"r": "2.5"}, ValueError, "Expected the rank r"),
        ({"lora_alpha": "nan"}, ValueError, "Expected alpha"),
        ({"rank_pattern": {"(a+)+b": 1}}, ValueError, "repeats too much"),
        ({"alpha_pattern": {"(": 1}}, ValueError, "is no pattern"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_an_option_that_we_lack_is_refused_by_name(folder, changes, error, message):
    edit(folder, **changes)
    before = saved.snapshot(model := models.net())
    with pytest.raises(error, match=message):
        adapters.load(model, folder)
    saved.assert_unchanged(before, model)
    assert model.embed.weight.requires_grad


def test_a_config_with_all_of_pefts_defaults_loads_as_windows_saves_it(folder):
    expected = adapters.load(models.net(), folder)(models.batch(0))
    defaults = {**dataclasses.asdict(peft.LoraConfig()), "r": 2, "lora_alpha": 3}
    del defaults["runtime_config"]
    edit(folder, "utf-16", **{**defaults, "peft_type": " lora"})
    assert torch.equal(adapters.load(models.net(), folder)(models.batch(0)), expected)


def test_the_keys_of_a_config_may_have_any_case_and_spaces(folder):
    expected = adapters.load(models.net(), folder)(models.batch(0))
    path = folder / "adapter_config.json"
    typed = {f" {key.upper()}": value for key, value in json.loads(path.read_text()).items()}
    path.write_text(json.dumps(typed, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(adapters.load(models.net(), folder)(models.batch(0)), expected)


@pytest.mark.parametrize("form", [str, float, " {}.0".format])
def test_a_number_in_a_config_may_be_text_or_a_float(folder, form):
    expected = adapters.load(models.net(), folder)(models.batch(0))
    edit(folder, r=form(5), lora_alpha=form(3), rank_pattern={"up": form(2)})
    assert torch.equal(adapters.load(models.net(), folder)(models.batch(0)), expected)


def test_a_load_refills_an_adapter_of_the_same_form_and_refuses_another(folder):
    model = adapters.add_lora(models.net(), "up", r=2, alpha=99)
    factor = model.layers[0].up.lora_B
    assert adapters.load(model, folder).layers[0].up.lora_B is factor
    expected = adapters.load(models.net(), folder)
    assert torch.equal(model(models.batch(0)), expected(models.batch(0)))
    for other in (adapters.add_lora(models.net(), "up"), adapted.add_lora(models.net())):
        with pytest.raises(ValueError, match=r"differs.*Call remove\(\) or merge\(\)"):
            adapters.load(other, folder)


def test_the_wrong_model_and_a_damaged_file_are_named(folder):
    with pytest.raises(KeyError, match="the model has no such layer"):
        adapters.load(nn.Linear(2, 2), folder)
    file = folder / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"adapter_model\.safetensors is truncated"):
        adapters.load(models.net(), folder)


def trainable(model):
    # PEFT also unfreezes the unused bias of a module that it has copied.
    used = (p for name, p in model.named_parameters() if "original_module" not in name)
    return sum(p.numel() for p in used if p.requires_grad)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_classifiers_random_head_trains_and_travels_with_the_adapter(tmp_path, name):
    models.transformer(name).save_pretrained(tmp_path / "base")

    def fresh():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
        for pooled in (p for n, p in model.named_parameters() if "pooler" in n):
            nn.init.constant_(pooled, 0.1)
        return model

    ids = models.batch(0)[:1]
    adapters.save(model := adapted.stirred(adapters.add_lora(fresh())), tmp_path / "a")
    theirs = peft.PeftModel.from_pretrained(fresh(), tmp_path / "a", is_trainable=True)
    theirs.save_pretrained(tmp_path / "b")
    for other in (theirs, adapters.load(fresh(), tmp_path / "b")):
        assert_close(other(input_ids=ids).logits, model(ids).logits)
        assert trainable(other) == trainable(model)


def test_weights_that_train_beside_it_are_part_of_the_adapter(tmp_path):
    plain = models.net()
    model = adapters.add_lora(models.net(), "up", also_train=["embed", "layers.1"])
    saved.take_steps(*saved.with_adam(model), range(2))
    assert not model.head.weight.equal(plain.head.weight)
    adapters.save(model, tmp_path)
    assert trainable(adapters.load(models.net(), tmp_path)) == trainable(model)
    adapters.save(model.requires_grad_(False), tmp_path)
    ids = models.batch(0)
    assert torch.equal(adapters.load(models.net(), tmp_path)(ids), model(ids))
    assert torch.equal(adapters.remove(model)(ids), plain(ids))


def test_a_save_that_stops_halfway_leaves_no_mixed_adapter(folder, monkeypatch):
    rename = Path.replace

    def stopping(draft, target):
        if target.suffix == ".json":
            raise KeyboardInterrupt
        rename(draft, target)

    monkeypatch.setattr(Path, "replace", stopping)
    with pytest.raises(KeyboardInterrupt):
        adapters.save(adapters.add_lora(models.net(), "up", r=2, alpha=64), folder)
    with pytest.raises(FileNotFoundError, match="adapter_config"):
        adapters.load(models.net(), folder)


def test_a_model_of_pefts_is_refused(tmp_path):
    with pytest.raises(ValueError, match="PEFT's layers"):
        adapters.add_lora(by_peft(tmp_path))
