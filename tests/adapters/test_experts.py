"""LoRA on fused experts and routers in one process, against real PEFT."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from tests.adapters.test_peft import edit, logits, trainable
from tests.support import adapted, models, saved

EXPERTS = ["gate_up_proj", "experts.down_proj"]
THOROUGH = pytest.mark.thorough
_SIZES = {"vocab_size": 53, "hidden_size": 12, "num_hidden_layers": 2, "intermediate_size": 7}
_HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 4}
_OPTIONS = {
    "mixtral": {"num_local_experts": 5},
    # Its down_proj is square, so that only the values show a wrong orientation.
    "gpt_oss": {"num_local_experts": 5, "intermediate_size": 12},
    "qwen2_moe": {
        "num_experts": 5,
        "moe_intermediate_size": 7,
        "shared_expert_intermediate_size": 9,
    },
    "llama4_text": {"num_local_experts": 5},
}

pytestmark = pytest.mark.filterwarnings("error:.*(missing adapter keys|did not match any)")


def mixture(name="mixtral"):
    options = _SIZES | _HEADS | _OPTIONS[name] | {"num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(name, **options, experts_implementation="eager")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(bm.device())


def add_lora(model, targets="q_proj", parameters=EXPERTS, **options):
    return adapted.stirred(
        adapted.add_lora(model, targets, target_parameters=parameters, **options)
    )


def by_peft(folder, name="mixtral", dtype=torch.float32, **options):
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "init_lora_weights": False, **options})
    model = peft.get_peft_model(mixture(name).to(dtype), config).eval()
    model.save_pretrained(folder)
    return model


def with_two_ranks(model):
    adapters.add_lora(model, [], r=3, alpha=7, target_parameters="experts.down_proj")
    return add_lora(model, [], "0.mlp.experts.gate_up_proj")


@pytest.mark.parametrize(
    ("name", "add"),
    [
        ("mixtral", lambda model: add_lora(model, "all-linear", [*EXPERTS, "gate.weight"])),
        ("mixtral", with_two_ranks),
        ("gpt_oss", lambda model: add_lora(model, [], "mlp.*", also_train="router")),
        ("qwen2_moe", lambda model: add_lora(model, "all-linear", [])),
        ("qwen2_moe", lambda model: add_lora(model, "up_proj", [*EXPERTS, "o_proj.weight"])),
        ("llama4_text", lambda model: add_lora(model, [], [*EXPERTS, "router.weight"])),
    ],
)
def test_peft_loads_ours_and_a_merge_keeps_the_logits(tmp_path, name, add):
    adapters.save(model := add(mixture(name)), tmp_path)
    expected = logits(model)
    assert not torch.allclose(expected, logits(mixture(name)), atol=1e-2)
    assert_close(logits(peft.PeftModel.from_pretrained(mixture(name), tmp_path)), expected)
    assert torch.equal(logits(adapters.load(mixture(name), tmp_path)), expected)
    assert_close(logits(adapters.merge(model)), expected)
    assert list(model.state_dict()) == list(mixture(name).state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["w1", "w3", "gate"]},
        {"name": "qwen2_moe", "target_modules": "all-linear", "use_rslora": True},
        {"name": "gpt_oss", "target_modules": [], "target_parameters": ["down_proj"]},
        {
            "name": "gpt_oss",
            "target_parameters": [*EXPERTS, "router.weight", "q_proj.weight"],
            "target_modules": ["v_proj"],
            "rank_pattern": {"gate_up_proj": 3, "q_proj.weight": 1},
            "alpha_pattern": {r"1\.mlp\.experts\.down_proj": 9},
            "bias": "all",
        },
    ],
    ids=str,
)
def test_we_load_pefts_train_alike_and_hand_it_back(tmp_path, options):
    # In float32, two steps magnify the rounding beyond the tolerance.
    theirs = by_peft(tmp_path / "a", dtype=torch.float64, **options)
    base = mixture(options.get("name", "mixtral")).double()
    ours = adapters.load(copy.deepcopy(base), tmp_path / "a")
    assert trainable(ours) == trainable(theirs)
    for _ in range(2):
        assert_close(logits(ours), logits(theirs))
        for model in (ours, theirs):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            models.transformer_loss(model, models.batch(0)).backward()
            optimizer.step()
    adapters.save(ours, tmp_path / "b")
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "b")
    assert_close(logits(again), logits(theirs))
    assert torch.equal(logits(adapters.remove(ours)), logits(base))


@pytest.mark.parametrize("targets", ["all-linear", ["w1", "w3"], ["w2", "gate"], r".*\.w[123]"])
def test_targets_that_peft_converts_as_it_loads_mean_the_same(tmp_path, targets):
    theirs = by_peft(tmp_path, target_modules=targets)
    edit(
        tmp_path, target_modules=targets, target_parameters=None, rank_pattern={}, alpha_pattern={}
    )
    assert_close(logits(peft.PeftModel.from_pretrained(mixture(), tmp_path)), logits(theirs))
    assert_close(logits(adapters.load(mixture(), tmp_path)), logits(theirs))


def save_as_under_transformers_4(folder, block, names, experts=5, **options):
    """Write a LoRA for each linear that the experts had, and return the model with them merged."""
    model, tensors = mixture("mixtral" if "w1" in names else "qwen2_moe"), {}
    for index, layer in enumerate(model.model.layers):
        fused, weights = layer.mlp.experts, {"gate": layer.mlp.gate.weight}
        for expert in range(experts):
            own = (*fused.gate_up_proj[expert].chunk(2), fused.down_proj[expert])
            weights |= {f"experts.{expert}.{n}": w for n, w in zip(names, own, strict=True)}
        weights |= {n: m.weight for n, m in layer.mlp.named_modules() if n.endswith("_proj")}
        for name, weight in weights.items():
            a, b = torch.randn(2, weight.shape[1]) / 4, torch.randn(len(weight), 2) / 4
            key = f"base_model.model.model.layers.{index}.{block}.{name}"
            tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
            weight.data += 1.5 * b @ a
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": [*names, "gate"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    return model


MIXTRAL_4 = ("block_sparse_moe", ["w1", "w3", "w2"])


@pytest.mark.parametrize(
    ("name", "old"),
    [("mixtral", MIXTRAL_4), ("qwen2_moe", ("mlp", ["gate_proj", "up_proj", "down_proj"]))],
)
def test_the_loras_that_each_expert_had_under_transformers_4_are_fused(tmp_path, name, old):
    expected = logits(save_as_under_transformers_4(tmp_path, *old))
    assert_close(logits(peft.PeftModel.from_pretrained(mixture(name), tmp_path)), expected)
    assert_close(logits(adapters.load(mixture(name), tmp_path)), expected)


def test_a_scale_that_peft_changes_as_it_fuses_is_followed_with_a_warning(tmp_path):
    save_as_under_transformers_4(tmp_path, *MIXTRAL_4, use_rslora=True)
    with pytest.warns(
        UserWarning, match=r"the scales \[2\.12132\]\. PEFT gives them \[2\.12132, 3"
    ):
        ours = adapters.load(mixture(), tmp_path)
    assert_close(logits(ours), logits(peft.PeftModel.from_pretrained(mixture(), tmp_path)))


def test_a_file_that_lacks_an_expert_is_refused(tmp_path):
    save_as_under_transformers_4(tmp_path, *MIXTRAL_4, experts=4)
    with pytest.raises(ValueError, match=r"the shape \(5, .*but it is .* of \(4, "):
        adapters.load(mixture(), tmp_path)


def test_the_adapter_that_transformers_saves_under_old_names_loads(tmp_path):
    theirs = mixture()
    theirs.add_adapter(peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    theirs.save_pretrained(tmp_path)
    assert_close(logits(adapters.load(mixture(), tmp_path)), logits(theirs))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_dropout": 0.1}, 'Set "lora_dropout" to 0'),
        ({"target_parameters": ["down_proj"]}, "names 1 of its parameters, not 2"),
        ({"r": 3}, r"lora_A_gate_up_proj the shape \(5, 3, 12\)"),
    ],
)
def test_a_config_that_does_not_fit_its_tensors_is_refused(tmp_path, changes, message):
    adapters.save(add_lora(mixture(), []), tmp_path)
    edit(tmp_path, **changes)
    before = saved.snapshot(model := mixture())
    with pytest.raises(ValueError, match=message):
        adapters.load(model, tmp_path)
    saved.assert_unchanged(before, model)


def test_a_load_refills_the_same_parameters_and_refuses_others(tmp_path):
    adapters.save(source := add_lora(mixture()), tmp_path)
    model = adapters.add_lora(mixture(), "q_proj", r=2, alpha=99, target_parameters=EXPERTS)
    assert torch.equal(logits(adapters.load(model, tmp_path)), logits(source))
    with pytest.raises(ValueError, match="differs"):
        adapters.load(add_lora(mixture(), parameters="gate_up_proj"), tmp_path)


def test_targets_that_leave_out_the_experts_say_so():
    hint = r"target_parameters=\['experts.gate_up_proj', 'experts.down_proj'\]"
    with pytest.warns(UserWarning, match=hint) as caught:
        adapters.add_lora(mixture())
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=r"target_parameters=\['experts.down_proj'\]"):
        adapters.add_lora(mixture("qwen2_moe"), "down_proj")


@pytest.mark.filterwarnings("error")
def test_other_targets_and_convolutions_give_no_warning():
    adapters.add_lora(mixture(), "q_proj")
    adapters.add_lora(mixture(), target_parameters=[])
    adapters.add_lora(nn.Sequential(nn.Conv1d(2, 3, 4), nn.Linear(3, 3)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"targets": "gate_up_proj"}, ValueError, r"pass target_parameters=\['experts.gate_up"),
        ({"targets": "gate"}, ValueError, r"pass target_parameters=\['gate.weight'\]"),
        ({"target_parameters": "gateup_proj"}, ValueError, "no parameter.*experts.gate_up_proj"),
        ({"target_parameters": "norm.weight"}, ValueError, "not that of a matrix"),
        ({"target_parameters": "embed_tokens.weight"}, ValueError, "belongs in the targets"),
        ({"target_parameters": EXPERTS, "dropout": 0.1}, ValueError, "Pass dropout=0"),
        ({"target_parameters": 3}, TypeError, "Expected target_parameters"),
        ({"targets": [], "target_parameters": []}, TypeError, "Expected targets"),
    ],
)
def test_a_wrong_target_is_refused_before_anything_changes(options, error, message):
    with pytest.raises(error, match=message):
        adapters.add_lora(model := mixture(), **options)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_parameter_takes_one_lora():
    with pytest.raises(ValueError, match=r"experts\.gate_up_proj has a LoRA already"):
        add_lora(add_lora(mixture()), [])


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.eye(2).repeat(2, 1, 1))

    def forward(self, x):
        return x @ self.w.mT


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = Stack()

    def forward(self, x):
        return x @ self.stack.w


def stack_with_lora():
    model = adapters.add_lora(Stack(), [], r=1, alpha=1, target_parameters="w")
    bm.write(model, "lora_A_w", torch.tensor([[[1.0, 2.0]], [[0.0, 1.0]]]))
    bm.write(model, "lora_B_w", torch.tensor([[[1.0], [0.0]], [[0.0], [3.0]]]))
    return model


X, BASE, ADAPTED = torch.tensor([1.0, 10.0]), [[1, 10], [1, 10]], [[22, 10], [1, 40]]


def test_each_expert_has_its_own_factors_in_copies_and_pickles_too():
    model = stack_with_lora()
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each(X).tolist() == ADAPTED
        with adapters.disable_adapter(each):
            assert each(X).tolist() == BASE
        assert isinstance(each.w, nn.Parameter)
    assert adapters.merge(model).w.tolist() == [[[2, 2], [0, 1]], [[1, 0], [0, 4]]]


def test_the_delta_is_added_once_after_a_call_that_was_interrupted():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = stack_with_lora()
    for finish, expected in ((lambda m: m, ADAPTED), (adapters.remove, BASE)):
        with model.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(X)
        assert finish(model)(X).tolist() == expected


def test_autocast_leaves_the_adapted_weight_in_its_dtype():
    model, seen = stack_with_lora(), []
    model.register_forward_pre_hook(lambda module, _: seen.append(module.w.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert model(X).tolist() == ADAPTED
    assert seen == [torch.float32]


@THOROUGH
def test_it_compiles_into_one_graph():
    assert (
        torch.compile(stack_with_lora(), backend="aot_eager", fullgraph=True)(X).tolist() == ADAPTED
    )


def test_a_parameter_that_its_parent_reads_is_refused():
    with pytest.raises(ValueError, match="Reader reads it directly"):
        adapters.add_lora(Reader(), [], target_parameters="w")


def test_a_checkpoint_keeps_the_scale_of_each_parameter(tmp_path):
    checkpoint.save(tmp_path, with_two_ranks(mixture()))
    other = adapters.add_lora(mixture(), [], r=3, alpha=7, target_parameters="experts.down_proj")
    adapters.add_lora(other, [], r=2, alpha=1, target_parameters="0.mlp.experts.gate_up_proj")
    with pytest.raises(ValueError, match=r"experts\.gate_up_proj has alpha / r = 0.5"):
        checkpoint.load(tmp_path, other)
