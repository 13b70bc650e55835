"""A file with any option of the installed PEFT gives PEFT's logits, or is refused by its name."""

import copy
import dataclasses
import json
import typing

import peft
import pytest
import torch
import transformers
from peft.tuners.lora import config as lora
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap.core.errors import CheckpointError
from tests.adapters import with_peft
from tests.adapters.with_peft import CASES, LINEARS, TOKENS, assert_same_logits, llama
from tests.support import adapted, models, saved

BOTH = ["embed_tokens", "lm_head"]
# For each field, the sets of options that load.
LOADED = {
    "task_type": [{"task_type": "CAUSAL_LM"}],
    "peft_type": [{"peft_type": "LORA"}],
    "auto_mapping": [{"auto_mapping": {"parent_library": "transformers"}}],
    "peft_version": [{"peft_version": "0.1.0"}],
    "base_model_name_or_path": [{"base_model_name_or_path": "base"}],
    "revision": [{"revision": "main"}],
    "inference_mode": [{"inference_mode": False}],
    "r": [{"r": 5}],
    "lora_alpha": [{"lora_alpha": 0.5}],
    "lora_dropout": [{"lora_dropout": 0.5}],
    "target_modules": [{"target_modules": each} for each in ("all-linear", r".*1.*up_proj", BOTH)],
    "exclude_modules": [{"exclude_modules": ["0.mlp.down_proj"]}],
    "fan_in_fan_out": [{"fan_in_fan_out": True}],
    "bias": [{"bias": "all"}, {"bias": "lora_only"}],
    "use_rslora": [{"use_rslora": True}, {"use_rslora": True, "use_dora": True}],
    "modules_to_save": [
        *({"modules_to_save": each} for each in (["norm"], BOTH, BOTH[:1], BOTH[1:])),
        {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]},
        {"modules_to_save": BOTH, "save": {"save_embedding_layers": True}},
    ],
    "init_lora_weights": [
        {"init_lora_weights": each}
        for each in (False, "gaussian", "eva", "orthogonal", "nora", "mica")
    ],
    "layers_to_transform": [{"layers_to_transform": [1]}],
    "layers_pattern": [{"layers_to_transform": 0, "layers_pattern": "layers"}],
    "rank_pattern": [{"rank_pattern": {"o_proj": 3}}],
    "alpha_pattern": [{"alpha_pattern": {"^model.layers.1.*": 7}}],
    "megatron_core": [{"megatron_core": "other"}],
    "trainable_token_indices": [
        {"trainable_token_indices": TOKENS},
        {"trainable_token_indices": TOKENS, "save": {"save_embedding_layers": True}},
        {"trainable_token_indices": TOKENS, "target_modules": ["lm_head"]},
        {"trainable_token_indices": {"embed_tokens": TOKENS}},
        {"trainable_token_indices": {"lm_head": TOKENS}},
        {"trainable_token_indices": dict.fromkeys(BOTH, TOKENS)},
        {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [3, 17]}},
    ],
    "eva_config": [{"eva_config": lora.EvaConfig()}],
    "corda_config": [{"corda_config": lora.CordaConfig()}],
    "astra_config": [{"astra_config": lora.AstraConfig()}],
    "lora_ga_config": [{"lora_ga_config": lora.LoraGAConfig()}],
    "loftq_config": [{"loftq_config": {"loftq_bits": 4}}],
    "use_dora": [{"use_dora": True}, CASES["dora"]],
    "qalora_group_size": [{"qalora_group_size": 4}],
    "runtime_config": [{"runtime_config": lora.LoraRuntimeConfig(ephemeral_gpu_offload=True)}],
    "lora_bias": [CASES["lora_bias"]],
    "target_parameters": [{"target_parameters": ["up_proj.weight"]}],
    "ensure_weight_tying": [
        {"ensure_weight_tying": True, **each}
        for each in (
            {},
            {"target_modules": ["lm_head"]},
            {"target_modules": BOTH, "use_dora": True},
            {"modules_to_save": ["lm_head"]},
            {"modules_to_save": BOTH},
            {"trainable_token_indices": TOKENS},
        )
    ],
}
# For each field, the values with which PEFT saves a file that is refused.
REFUSED = {
    "init_lora_weights": ["olora", "pissa", "pissa_niter_2"],
    "velora_config": [lora.VeloraConfig(num_groups=1)],
    "alora_invocation_tokens": [[1, 2]],
    "use_qalora": [True],
    "monteclora_config": [lora.MontecloraConfig()],
    "layer_replication": [[(0, 2), (1, 2)]],
    "use_bdlora": [
        lora.BdLoraConfig(target_modules_bd_a=["q_proj"], nblocks=2, match_strict=False)
    ],
    "kasa_config": [lora.KasaConfig()],
}
# These need data, other adapters or other libraries, so only the config is PEFT's.
REFUSED_CONFIGS = {
    "init_lora_weights": ["corda", "astra", "loftq", "lora_ga"],
    "megatron_config": [{"tensor_model_parallel_size": 2}],
    "arrow_config": [dataclasses.asdict(lora.ArrowConfig())],
}


@pytest.fixture(scope="module")
def base():
    return llama().float()


def each_of(table):
    return [
        pytest.param(field, value, id=f"{field}-{index}")
        for field, values in table.items()
        for index, value in enumerate(values)
    ]


def test_every_field_and_every_initialization_has_a_case():
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert fields == {*LOADED, *REFUSED, *REFUSED_CONFIGS}
    _, literal = typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])
    key = "init_lora_weights"
    tried = {*(each[key] for each in LOADED[key]), *REFUSED[key], *REFUSED_CONFIGS[key]}
    assert {name.replace("[number of iters]", "2") for name in typing.get_args(literal)} <= tried


def assert_follows_peft(base, folder, adapter_name="default", **options):
    theirs = with_peft.make(base, folder / "a", **options)
    ours = adapters.load(copy.deepcopy(base), folder / "a", adapter_name)
    assert not torch.allclose(with_peft.logits(theirs), with_peft.logits(base), atol=1e-2)
    assert_same_logits(ours, theirs)
    for model in (ours, theirs):
        with_peft.step(model)
    assert_same_logits(ours, theirs, rtol=1e-4, atol=1e-4)
    adapters.save(ours, folder / "b")
    assert_same_logits(with_peft.load(base, folder / "b"), ours)
    assert_same_logits(adapters.load(copy.deepcopy(base), folder / "b"), ours)
    assert_same_logits(
        adapters.load(ours, folder / "b", adapter_name), theirs, rtol=1e-4, atol=1e-4
    )
    assert_close(
        adapters.remove(copy.deepcopy(ours)).state_dict(), base.state_dict(), rtol=0, atol=0
    )
    return ours


@pytest.mark.parametrize(("field", "options"), each_of(LOADED))
def test_a_file_gives_pefts_logits_and_gradients_and_goes_back(base, tmp_path, field, options):
    assert field in options
    assert_follows_peft(base, tmp_path, **options)


@pytest.mark.thorough
@pytest.mark.parametrize(("field", "options"), each_of(LOADED))
@pytest.mark.parametrize("is_tied", [False, True])
def test_so_it_does_under_another_name(tmp_path, field, options, is_tied):
    assert_follows_peft(llama(tie_word_embeddings=is_tied).float(), tmp_path, "other", **options)


@pytest.mark.parametrize(("field", "value"), each_of(REFUSED))
def test_any_other_file_is_refused_by_the_options_name(base, tmp_path, field, value):
    with_peft.make(base, tmp_path, **{field: value})
    with pytest.raises(NotImplementedError, match=f"implement '{field}'"):
        adapters.load(base, tmp_path)


@pytest.mark.parametrize(("field", "value"), each_of(REFUSED_CONFIGS))
def test_so_is_a_config_that_needs_more_than_the_model(base, tmp_path, field, value):
    config = peft.LoraConfig()
    setattr(config, field, value)
    config.save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match=f"implement '{field}'"):
        adapters.load(base, tmp_path)


GEMMA = {"vocab_size": 53, "hidden_size": 8, "intermediate_size": 9, "num_hidden_layers": 1}
OTHERS = {
    "gemma": lambda: with_peft.stirred(
        transformers.GemmaForCausalLM, transformers.GemmaConfig(**GEMMA, head_dim=2)
    ),
    **{name: lambda name=name: models.transformer(name) for name in ("gpt2", "bert")},
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma", CASES["dora"]),
        ("gemma", CASES["tokens"]),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"], "use_dora": True}),
        ("gpt2", {"target_modules": ["lm_head"], "ensure_weight_tying": True}),
        (
            "gpt2",
            {
                "target_modules": ["c_fc"],
                "modules_to_save": ["lm_head"],
                "ensure_weight_tying": True,
            },
        ),
        ("bert", {"target_modules": ["query"], "modules_to_save": ["cls"]}),
        ("bert", {"target_modules": ["query"], "trainable_token_indices": TOKENS}),
    ],
)
def test_scaled_embeddings_transposed_linears_and_heads_with_a_bias(tmp_path, name, options):
    assert_follows_peft(OTHERS[name](), tmp_path, **options)


@pytest.mark.parametrize("case", CASES)
def test_a_merge_keeps_the_logits_also_after_from_pretrained(tmp_path, case):
    base = llama(tie_word_embeddings=case != "dora")
    theirs = with_peft.make(base, tmp_path / "adapter", **CASES[case])
    assert_same_logits(model := adapters.merge(adapters.load(base, tmp_path / "adapter")), theirs)
    assert list(model.state_dict()) == list(llama().state_dict())
    assert all(parameter.requires_grad for parameter in model.parameters())
    model.tie_weights()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (
        case not in ("dora", "untied")
    )
    model.save_pretrained(tmp_path / "merged")
    assert_same_logits(type(model).from_pretrained(tmp_path / "merged"), theirs)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"attention_bias": False}, CASES["lora_bias"], "lora_bias, and its layer has no bias"),
        ({}, {**CASES["tied_lora"], "use_dora": True}, "is tied to lm_head"),
        ({}, {**CASES["tied_lora"], "alpha_pattern": {"lm_head": 1}}, "is tied to lm_head"),
    ],
)
def test_a_merge_that_cannot_be_exact_is_refused(tmp_path, settings, options, message):
    with_peft.make(base := llama(**settings), tmp_path, **options)
    before = saved.snapshot(model := adapters.load(base, tmp_path))
    with pytest.raises(ValueError, match=message):
        adapters.merge(model)
    saved.assert_unchanged(before, model)


@pytest.mark.parametrize("case", ["dora", "tokens", "tied_lora"])
def test_add_lora_starts_at_the_base_and_trains_as_peft(tmp_path, case):
    base = llama()
    options = {"target_modules": LINEARS, **CASES[case]}
    model = adapted.add_lora(copy.deepcopy(base), options.pop("target_modules"), **options)
    assert_same_logits(model, base)
    adapters.save(model, tmp_path)
    theirs = with_peft.load(base, tmp_path)
    for each in (model, theirs) * 2:
        with_peft.step(each)
    assert_same_logits(model, theirs)
    with adapters.disable_adapter(model):
        assert_same_logits(model, base, rtol=0, atol=0)


def test_a_model_without_a_config_ties_its_tokens_only_on_request(tmp_path):
    for is_tied in (False, True):
        options = {"trainable_token_indices": {"embed": [3, 1]}, "ensure_weight_tying": is_tied}
        model = adapted.add_lora(models.net(), "up", **options)
        model.embed.trainable_tokens_delta.data += 1
        adapters.save(model, tmp_path)
        for other in (
            with_peft.load(models.net(), tmp_path),
            ours := adapters.load(models.net(), tmp_path),
        ):
            assert_close(other(models.batch(0)), model(models.batch(0)))
        assert_close(adapters.merge(ours)(models.batch(0)), model(models.batch(0)))
        assert (ours.head.weight is ours.embed.weight) == is_tied


def test_doras_dropout_draws_as_pefts_does(base, tmp_path):
    theirs = with_peft.make(base, tmp_path, use_dora=True, lora_dropout=0.3).train()
    ours = adapters.load(copy.deepcopy(base), tmp_path).train()
    for model in (ours, theirs):
        torch.manual_seed(0)
        with_peft.step(model)
    assert_same_logits(ours.eval(), theirs.eval(), rtol=1e-4, atol=1e-4)


def test_dora_leaves_a_feature_of_zeros_at_zero():
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor([[0.0, 0.0], [3.0, 4.0]])
    assert adapters.add_lora(layer, use_dora=True).lora_magnitude_vector.tolist() == [0, 5]
    assert layer(torch.ones(2)).tolist() == [0, 7]
    assert adapters.merge(layer).weight.tolist() == [[0, 0], [3, 4]]


class Breaking(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3))

    def forward(self, x):
        torch._dynamo.graph_break()
        return x * self.weight


@pytest.mark.thorough
@pytest.mark.parametrize("has_break", [False, True])
def test_compiled_they_give_the_same_and_follow_a_switch(has_break):
    """The code after a break is compiled once for two layers, of which only one has a copy."""
    rest = [Breaking() if has_break else nn.LayerNorm(3) for _ in range(2)]
    model, ids = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3), *rest), torch.arange(5)
    options = {"use_dora": True, "trainable_token_indices": [3, 1], "also_train": "3"}
    adapters.add_lora(adapters.add_lora(model, "1", adapter_name="a", **options), "1")
    for parameter in (parameters := list(model.parameters())):
        parameter.data += torch.randn_like(parameter)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=not has_break)
    for name in ("default", "a", "default"):
        expected = adapters.set_adapter(model, name)(ids)
        assert_close(compiled(ids), expected)
    assert list(map(id, model.parameters())) == list(map(id, parameters))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"use_dora": "no"}, TypeError, "use_dora as True or False"),
        ({"trainable_token_indices": [-1]}, ValueError, "list of token ids"),
        ({"trainable_token_indices": {"embd": [1]}}, ValueError, "Did you mean 'embed'"),
        ({"trainable_token_indices": [1], "targets": "embed"}, ValueError, "can have no LoRA"),
        ({"trainable_token_indices": [1], "also_train": "head"}, ValueError, "no also_train"),
        (
            {"trainable_token_indices": {"embed": [1], "head": [2]}, "ensure_weight_tying": True},
            ValueError,
            "needs the same trainable_token_indices",
        ),
        ({"adapter_name": "a.b"}, ValueError, "adapter_name as 1 to 100 letters"),
    ],
)
def test_bad_options_change_nothing(options, error, message):
    before = saved.snapshot(model := models.net())
    with pytest.raises(error, match=message):
        adapters.add_lora(model, **{"targets": "up", **options})
    saved.assert_unchanged(before, model)
    assert model.embed.weight.requires_grad


def test_a_tensor_that_the_config_does_not_account_for_is_refused(base, tmp_path):
    with_peft.make(base, tmp_path, **CASES["tokens"])
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    for option in CASES["tokens"]:
        path.write_text(json.dumps(config | {option: None}))
        with pytest.raises(ValueError, match=f"which {option} in its config does not account for"):
            adapters.load(base, tmp_path)


def test_tied_factors_that_half_precision_has_set_apart_load_as_they_were_trained(tmp_path):
    theirs = with_peft.make(base := llama().bfloat16(), tmp_path, **CASES["tied_lora"])
    with pytest.warns(UserWarning, match="ensure_weight_tying, but other factors"):
        assert_same_logits(adapters.load(base, tmp_path), theirs, rtol=0, atol=0.05)


class Stranger:
    pass


def test_a_pickle_loads_if_it_holds_only_tensors(base, tmp_path):
    theirs = with_peft.make(
        base, tmp_path, save={"safe_serialization": False}, **CASES["tied_lora"]
    )
    assert not (tmp_path / "adapter_model.safetensors").exists()
    assert_same_logits(model := adapters.load(copy.deepcopy(base), tmp_path), theirs)
    assert model.lm_head.lora_A is model.model.embed_tokens.lora_A
    for value, message in [
        ({"a": Stranger()}, "never built"),
        ([torch.ones(1)], "no dict of tensors"),
    ]:
        torch.save(value, tmp_path / "adapter_model.bin")
        with pytest.raises(CheckpointError, match=message):
            adapters.load(base, tmp_path)


def llava():
    text = llama().config
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision = transformers.CLIPVisionConfig(
        **sizes, num_attention_heads=1, image_size=4, patch_size=2
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=99)
    return with_peft.stirred(transformers.LlavaForConditionalGeneration, config)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "modules_to_save": ["model.language_model.norm", "lm_head"]},
        {"trainable_token_indices": {"model.language_model.embed_tokens": TOKENS}},
    ],
)
def test_a_file_from_before_transformers_renamed_the_layers_loads(tmp_path, options):
    layer = "model.language_model.layers.1.mlp.up_proj"
    patterns = {"rank_pattern": {layer: 3}, "alpha_pattern": {layer: 9}}
    theirs = with_peft.make(
        llava(), tmp_path, target_modules=[layer, "q_proj"], **patterns, **options
    )

    def as_before(text):
        text = text.replace("model.language_model", "language_model.model")
        return text.replace("model.vision_tower", "vision_tower.vision_model").replace(
            "lm_head", "language_model.lm_head"
        )

    tensors = {
        "base_model.model." + as_before(key.removeprefix("base_model.model.")): value
        for key, value in with_peft.read(tmp_path).items()
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = tmp_path / "adapter_config.json"
    config.write_text(as_before(config.read_text()))
    assert_same_logits(model := adapters.load(llava(), tmp_path), theirs)
    assert any(
        "vision_tower" in name and "lora_A" in name for name, _ in bm.find(model, "parameter")
    )
    counts = (sum(p.numel() for p in m.parameters() if p.requires_grad) for m in (model, theirs))
    assert next(counts) == next(counts)
