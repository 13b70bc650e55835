"""PEFT's own wrappers, before and after `parallelize`, against PEFT in one process."""

import copy
from functools import cache

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap.integrations.peft.classes import TUNERS
from backendmap.parallel import infer_plan, verify
from tests.adapters.test_sharded import Relative
from tests.support import handwritten, models
from tests.support.oracle import assert_same_state, replica_share
from tests.support.pairs import held_share
from tests.support.planning import parallelize
from tests.support.ranks import on_ranks

ORDERS = pytest.mark.parametrize("order", ["before", "after"])
THOROUGH = pytest.mark.thorough
# transformers computes norms in float32, whatever the dtype.
CLOSE = {"rtol": 1e-5, "atol": 1e-6}
EVERYWHERE = r".*(_proj|embed_tokens|lm_head)"


def lora(**options):
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**defaults | options)


def transformer(name="llama"):
    model = models.transformer(name).double()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = len(module.weight) - 2
    return model


@cache
def plan_of(name):
    return infer_plan(transformer(name))


def add(model, config, seed=0, wrap=peft.get_peft_model):
    torch.manual_seed(seed)
    return wrap(model, copy.deepcopy(config)).eval()


def pair(config, order, base=None, wrap=peft.get_peft_model, **options):
    """The parallel model, in which each rank has drawn other values, and the one of one process."""
    base = transformer() if base is None else base
    plain, model = add(copy.deepcopy(base), config, wrap=wrap), copy.deepcopy(base)
    if order == "before":
        return parallelize(add(model, config, bm.rank(), wrap), **options), plain
    return add(parallelize(model, **options), config, bm.rank(), wrap), plain


def loss(model, ids):
    output = model(input_ids=ids).logits if hasattr(model, "config") else model(ids)
    return output.sin().mean()


def seq2seq_loss(model, ids):
    return model(input_ids=ids, decoder_input_ids=ids).logits.sin().mean()


def assert_same_loss(model, plain, loss=loss):
    assert_close(loss(model, models.batch(0)), loss(plain, models.batch(0)), **CLOSE)


def assert_trains_alike(model, plain, loss=loss):
    """Two steps of SGD, with the same seeds."""
    dims = bm.parallel_dims(model)
    share = replica_share(dims.size("tp", "cp"))
    optimizers = [
        bm.optimizer(model, torch.optim.SGD, lr=1),
        torch.optim.SGD(plain.parameters(), lr=1),
    ]
    start = copy.deepcopy(plain.state_dict())
    for step in range(2):
        losses = []
        for each, ids in ((model, share(models.batch(step))), (plain, models.batch(step))):
            torch.manual_seed(step)
            losses.append(loss(each, ids))
            losses[-1].backward()
        assert_close(bm.average(losses[0]), losses[1].detach(), **CLOSE)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert any(not value.equal(start[name]) for name, value in plain.state_dict().items())
    assert_same_state(model, plain, **CLOSE)


def assert_saves_alike(model, plain, folder):
    """Every rank writes to the same folder."""
    model.save_pretrained(folder / "ours")
    plain.save_pretrained(own := folder / str(bm.rank()))
    files = [load_file(each / "adapter_model.safetensors") for each in (folder / "ours", own)]
    assert_close(*files, **CLOSE)


def assert_merges_alike(model, plain, loss=loss):
    for each in (model, plain):
        each.merge_adapter()
    assert_same_state(model, plain, **CLOSE)
    with model.disable_adapter(), plain.disable_adapter():
        # PEFT unmerges layer by layer, so a tied weight is right only in the second call.
        loss(plain, models.batch(0))
        assert_same_loss(model, plain, loss)
    assert_same_loss(model, plain, loss)
    assert_same_loss(model.merge_and_unload(), plain.merge_and_unload(), loss)


def assert_all_alike(model, plain, folder, loss=loss):
    assert_trains_alike(model, plain, loss)
    assert_saves_alike(model, plain, folder)
    assert_merges_alike(model, plain, loss)


@on_ranks("hf", 2)
@ORDERS
def test_lora_trains_and_saves_on_a_base_that_is_sharded_as_without_it(order, tmp_path):
    model, plain = pair(lora(task_type="CAUSAL_LM", init_lora_weights=True), order, tp=2)
    bare = dict(parallelize(transformer(), tp=2).named_parameters())
    for name, parameter in model.get_base_model().named_parameters():
        full = plain.get_base_model().get_parameter(name)
        assert parameter.shape == bare.get(name.replace(".base_layer", ""), full).shape
    assert_trains_alike(model, plain, models.transformer_loss)
    if bm.rank() == 1:
        assert_saves_alike(model, plain, tmp_path)


CASES = {
    "everywhere": ("llama", lora(target_modules=EVERYWHERE)),
    "conv1d": ("gpt2", lora(fan_in_fan_out=True, bias="all", lora_bias=True)),
    "dora": ("llama", lora(target_modules=EVERYWHERE, use_dora=True)),
    "pissa": ("gpt2", lora(fan_in_fan_out=True, init_lora_weights="pissa_niter_2")),
    "copies": (
        "llama",
        lora(
            target_modules=["q_proj", "up_proj"],
            modules_to_save=["k_proj", "o_proj", "1.mlp", "embed_tokens", "lm_head", "norm"],
        ),
    ),
    "ia3": ("llama", peft.IA3Config(init_ia3_weights=False)),
    "experts": (
        "mixtral",
        lora(target_modules=["q_proj"], target_parameters=["experts.down_proj"]),
    ),
}


def assert_case(case, order, folder, **sizes):
    name, config = CASES[case]
    base = transformer(name).float() if case == "pissa" else transformer(name)
    plan = plan_of(name) if "tp" in sizes else None
    assert_all_alike(*pair(config, order, base, plan=plan, **sizes), folder)


def cases(*quick):
    """Each case in each order. All but those named are thorough."""
    found = [(case, order) for case in CASES for order in ("before", "after")]
    marked = (
        pytest.param(*each, marks=[] if "-".join(each) in quick else THOROUGH) for each in found
    )
    return pytest.mark.parametrize(("case", "order"), list(marked))


@on_ranks("hf", 3)
@cases("everywhere-before", "conv1d-after", "dora-after", "copies-after")
def test_adapters_follow_tensor_parallel_layers(case, order, tmp_path):
    assert_case(case, order, tmp_path, tp=3)


@on_ranks("hf", 2)
@cases("copies-after", "dora-before")
def test_adapters_follow_fsdp(case, order, tmp_path):
    assert_case(case, order, tmp_path, dp=2)


@on_ranks("hf", 2)
@cases("everywhere-after")
def test_adapters_follow_context_parallelism(case, order, tmp_path):
    assert_case(case, order, tmp_path, cp=2)


@on_ranks("bmt", 2)
@cases("everywhere-before", "pissa-after")
def test_adapters_follow_bmtrain(case, order, tmp_path):
    assert_case(case, order, tmp_path, dp=2)


@on_ranks("bmt", 2)
@pytest.mark.parametrize("order", [pytest.param("before", marks=THOROUGH), "after"])
def test_adapters_follow_a_model_that_is_only_converted(order, tmp_path):
    base, config = handwritten.model("flat"), lora(bias="all", use_dora=True)
    plain = add(copy.deepcopy(base), config)
    if order == "before":
        model = bm.convert(add(base, config, bm.rank()), to="bmt")
    else:
        model = add(bm.convert(base, to="bmt"), config, bm.rank())
    assert_trains_alike(model, plain)
    assert_saves_alike(model, plain, tmp_path)
    plain = add(handwritten.model("flat"), config, seed=5)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(plain))
    assert_merges_alike(copy.deepcopy(model), plain)


@THOROUGH
@on_ranks("hf", 4)
@cases()
@pytest.mark.parametrize("axis", ["dp", "cp"])
def test_adapters_follow_two_axes(axis, case, order, tmp_path):
    assert_case(case, order, tmp_path, tp=2, **{axis: 2})


@on_ranks("bmt", 4, tp_size=2)
@cases()
def test_adapters_follow_two_axes_on_bmtrain(case, order, tmp_path):
    assert_case(case, order, tmp_path, tp=2, dp=2)


TUNER_OPTIONS = {
    "adalora": {"total_step": 10, "init_r": 4, "target_r": 2},
    "beft": {"target_modules": ["qkv", "out"]},
    "boft": {"boft_block_size": 3},
    "c3a": {"block_size": 3},
    "fourierft": {"n_frequency": 10},
    "ia3": {"feedforward_modules": ["out"]},
    "oft": {"r": 0, "oft_block_size": 3},
    "road": {"group_size": 6},
    "unilora": {"theta_d_length": 16},
    "vblora": {"vector_length": 3, "num_vectors": 8},
    "waveft": {"n_frequency": 10},
}


def assert_handwritten_alike(block, config, order, folder, train=False, **sizes):
    base, inputs = handwritten.model(block), {"ids": models.batch(0)}
    model, plain = pair(config, order, base, example_inputs=inputs, **sizes)
    assert held_share(model, plain) < 1 or "dp" in sizes
    assert_trains_alike(model.train(train), plain.train(train))
    assert_saves_alike(model, plain, folder)
    return model.eval(), plain.eval()


@THOROUGH
@on_ranks("hf", 2)
@ORDERS
@pytest.mark.parametrize("tuner", sorted(TUNERS - {"mixed"}))
@pytest.mark.parametrize("axis", ["tp", "dp"])
def test_each_known_tuner_follows(axis, tuner, order, tmp_path):
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[tuner.upper()]
    rank = {"r": 2} if "r" in cls.__dataclass_fields__ and tuner != "adalora" else {}
    config = cls(**{"target_modules": ["qkv", "out"], **rank, **TUNER_OPTIONS.get(tuner, {})})
    model, plain = assert_handwritten_alike("grouped", config, order, tmp_path, **{axis: 2})
    if tuner != "osf":  # It cannot unmerge.
        assert_merges_alike(model, plain)


@on_ranks("hf", 2)
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize(
    ("block", "targets", "copied"),
    [
        ("latent", ["q", "down", "up", "out"], ["layers.0.norm"]),
        ("grouped", ["qkv", "out"], ["layers.1.norm"]),
        pytest.param(handwritten.normed, ["0.0", "0.3"], ["layers.0.2"], marks=THOROUGH),
        pytest.param(Relative, ["distances", "o"], ["layers.0.v"], marks=THOROUGH),
    ],
)
def test_modules_inside_a_block_take_adapters_with_the_dropout_of_one_process(
    block, targets, copied, use_dora, tmp_path
):
    config = lora(
        target_modules=targets, modules_to_save=copied, lora_dropout=0.3, use_dora=use_dora
    )
    assert_merges_alike(*assert_handwritten_alike(block, config, "after", tmp_path, True, tp=2))


@on_ranks("hf", 2)
def test_adapter_dropout_is_repeated_by_a_checkpoint_unless_that_begins_inside_a_block():
    config = lora(target_modules=["qkv", "out"], lora_dropout=0.3)
    base, inputs = handwritten.model(handwritten.Checkpointed), {"ids": models.batch(0)}
    for layer in base.layers:
        layer.reentrant, layer.span = False, (0, 3)
    model, plain = pair(config, "before", base, tp=2, example_inputs=inputs)
    assert len(model.layers[1].qkv.weight) < len(plain.layers[1].qkv.weight)
    assert_trains_alike(model.train(), plain.train())
    model.layers[1].span = (1, 3)
    with pytest.raises(RuntimeError, match=r"layers\.1\.out.*Checkpoint the entire block"):
        loss(model, models.batch(0)).backward()


@THOROUGH
@on_ranks("hf", 2)
def test_an_embedding_that_is_sharded_by_heads_takes_a_lora(tmp_path):
    config = lora(target_modules=["relative_attention_bias", "q", "o"])
    assert_all_alike(*pair(config, "after", transformer("t5"), tp=2), tmp_path, seq2seq_loss)


def assert_loads_and_switches(folder, **sizes):
    """The files hold the embeddings and all biases of the base model too."""
    own = folder / str(bm.rank())
    config = lora(fan_in_fan_out=True, bias="all", modules_to_save=["lm_head"])
    source = add(transformer("gpt2"), config)
    for parameter in source.parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter) / 8
    source.save_pretrained(own, save_embedding_layers=True)
    add(transformer("gpt2"), lora(fan_in_fan_out=True, use_dora=True)).save_pretrained(own / "dora")
    model = parallelize(transformer("gpt2"), plan=plan_of("gpt2"), **sizes)
    loss(model, models.batch(0))  # It may leave gathered copies of weights.
    both = [
        peft.PeftModel.from_pretrained(each, own, is_trainable=True, low_cpu_mem_usage=True).eval()
        for each in (model, transformer("gpt2"))
    ]
    assert_trains_alike(*both)
    for seed, each in zip((bm.rank(), 0), both, strict=True):
        each.load_adapter(own / "dora", "dora", is_trainable=True)
        torch.manual_seed(seed)
        each.add_adapter("third", lora(target_modules=["c_fc", "wte"], modules_to_save=["lm_head"]))
        each.set_adapter("dora")
        each.eval()
    assert_trains_alike(*both)
    names = ["default", "__base__", "third"] * 4
    ids, options = models.batch(0), {"max_new_tokens": 2, "do_sample": False}
    for each in both:
        each.delete_adapter("dora")
    assert_close(*(each(input_ids=ids, adapter_names=names).logits for each in both), **CLOSE)
    assert_close(*(each.generate(input_ids=ids, **options) for each in both))
    assert_same_loss(bm.convert(both[0], to="hf"), both[1])


@on_ranks("hf", 2)
@pytest.mark.parametrize("axis", ["tp", pytest.param("dp", marks=THOROUGH)])
def test_several_adapters_are_loaded_added_and_mixed(axis, tmp_path):
    assert_loads_and_switches(tmp_path, **{axis: 2})


@on_ranks("bmt", 2)
def test_several_adapters_are_loaded_added_and_mixed_on_bmtrain(tmp_path):
    assert_loads_and_switches(tmp_path, dp=2)


def by_transformers(model, config):
    model.add_adapter(config)
    return model


@on_ranks("hf", 2)
@ORDERS
@pytest.mark.parametrize("axis", ["tp", pytest.param("dp", marks=THOROUGH)])
def test_transformers_adds_saves_and_loads_an_adapter(axis, order, tmp_path):
    sizes = {axis: 2, "plan": plan_of("llama")}
    model, plain = pair(lora(), order, wrap=by_transformers, **sizes)
    assert_trains_alike(model, plain)
    model.save_pretrained(tmp_path / "given", state_dict=bm.full_state_dict(model))
    model.save_pretrained(tmp_path / "gathered")
    for name in ("given", "gathered"):
        loaded = parallelize(transformer(), **sizes)
        loaded.load_adapter(tmp_path / name)
        assert_same_loss(loaded, plain)


@on_ranks("hf", 2)
def test_a_new_head_is_trained_in_bfloat16_with_float32_adapters():
    torch.manual_seed(0)
    config = transformer().config
    config.pad_token_id = 0
    base = transformers.AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16)
    model, plain = pair(lora(task_type="SEQ_CLS"), "after", base.to(bm.device()), dp=2)
    # The same batch on each replica, so that the rounding is that of one process.
    for each in (model, plain):
        loss(each, models.batch(0)).backward()
    trained = [
        {n: p.grad for n, p in m.named_parameters() if p.requires_grad} for m in (model, plain)
    ]
    assert {gradient.dtype for gradient in trained[1].values()} == {torch.bfloat16, torch.float32}
    assert_close(*trained)


@on_ranks("hf", 2)
@pytest.mark.parametrize(
    ("order", "axis"),
    [
        ("after", "tp"),
        *(
            pytest.param(*each, marks=THOROUGH)
            for each in (("before", "tp"), ("before", "dp"), ("after", "cp"))
        ),
    ],
)
def test_a_prompt_is_tuned(order, axis, tmp_path):
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, prompt_tuning_init="SAMPLE_VOCAB"
    )
    model, plain = pair(config, order, **{axis: 2})
    assert_trains_alike(model, plain)
    assert_saves_alike(model, plain, tmp_path)


@THOROUGH
@on_ranks("hf", 2)
@pytest.mark.parametrize("axis", ["tp", "dp"])
def test_any_other_adapter_is_planned_as_a_part_of_the_model(axis, tmp_path):
    config, inputs = lora(trainable_token_indices=[1, 50]), {"input_ids": models.batch(0)}
    model, plain = pair(config, "before", example_inputs=inputs, **{axis: 2})
    with pytest.raises(NotImplementedError, match=r"takes no other. Add it before parallelize"):
        model.add_adapter("other", lora())
    assert_all_alike(model, plain, tmp_path)


@on_ranks("hf", 2)
def test_what_cannot_follow_is_refused_on_all_ranks_before_any_change():
    plain = transformer("bert")
    model = parallelize(transformer("bert"), tp=2)
    part = lora(modules_to_save=["intermediate"])
    for config, error, message in [
        (part, NotImplementedError, r"0\.intermediate is a part of .* Name the linears"),
        (
            lora(target_modules=[], target_parameters=["key.weight"]),
            NotImplementedError,
            "key is sharded",
        ),
        (lora(trainable_token_indices=[1]), NotImplementedError, "indices .* before parallelize"),
        (peft.LNTuningConfig(target_modules=["LayerNorm"]), NotImplementedError, "LNTuningModel"),
        (
            peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
            NotImplementedError,
            "PrefixTuningConfig",
        ),
        (lora(r=2 + bm.rank()), ValueError, "Ranks 0 and 1 differ in adding PEFT's adapter"),
    ]:
        with pytest.raises(error, match=message):
            add(model, config)
        assert_same_state(model, plain)
        assert all(parameter.requires_grad for parameter in model.parameters())
    with pytest.raises(NotImplementedError, match=r"by hand.*get_peft_model"):
        peft.tuners.lora.Linear(model.bert.encoder.layer[0].output.dense, "own", lora(), r=2)
    with pytest.raises(ValueError, match="has one of backendmap's adapters"):
        add(adapters.add_lora(model), lora())

    model, plain = (add(transformer("bert"), part) for _ in range(2))
    with pytest.raises(NotImplementedError, match="intermediate is a part of"):
        parallelize(model, tp=2)
    assert_close(model.state_dict(), plain.state_dict())
    assert_same_loss(model, plain)


@on_ranks("hf", 2)
def test_shards_of_the_base_model_are_not_taken_for_full_tensors(tmp_path):
    model, _ = pair(lora(target_modules=["lm_head"]), "after", tp=2, plan=plan_of("llama"))
    with pytest.raises(ValueError, match=r"one rank's shard of .*lm_head.*full_state_dict"):
        model.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert not list(tmp_path.iterdir())
    torch.distributed.barrier()
    model.save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match=r"PeftModel\.from_pretrained"):
        parallelize(transformer(), tp=2, plan=plan_of("llama")).load_adapter(tmp_path)


@on_ranks("hf", 2)
@pytest.mark.parametrize("axis", ["tp", "dp"])
def test_a_copy_and_a_merged_model_go_on_training(axis):
    config = lora(target_modules=["out"], modules_to_save=["qkv"])
    base, inputs = handwritten.model("grouped"), {"ids": models.batch(0)}
    both = copy.deepcopy(pair(config, "before", base, example_inputs=inputs, **{axis: 2}))
    assert_trains_alike(*both)
    assert_trains_alike(*(add(each.merge_and_unload(), lora()) for each in both))


def assert_keeps_hooks_and_optimizer(**sizes):
    both = [add(handwritten.model("flat"), lora()) for _ in range(2)]
    optimizers = [torch.optim.SGD(each.parameters(), lr=1) for each in both]
    for each in both:
        each.layers[0].qkv.lora_B["default"].weight.register_hook(lambda grad: grad.abs())
    parallelize(both[0], example_inputs={"ids": models.batch(0)}, **sizes)
    share = replica_share(sizes.get("tp", 1))
    for step in range(2):
        batches = share(models.batch(step)), models.batch(step)
        for each, optimizer, ids in zip(both, optimizers, batches, strict=True):
            loss(each, ids).backward()
            torch.nn.utils.clip_grad_norm_(each.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(*both)


@on_ranks("hf", 2)
@pytest.mark.parametrize("axis", ["tp", "dp"])
def test_an_adapter_keeps_its_hooks_and_its_optimizer(axis):
    assert_keeps_hooks_and_optimizer(**{axis: 2})


@on_ranks("bmt", 2)
def test_an_adapter_keeps_its_hooks_and_its_optimizer_on_bmtrain():
    assert_keeps_hooks_and_optimizer(dp=2)


@THOROUGH
@on_ranks("hf", 2)
@pytest.mark.parametrize("axis", ["tp", "dp", "cp"])
def test_a_tuner_that_skips_the_hooks_of_the_model_trains(axis):
    config = peft.AdaLoraConfig(task_type="CAUSAL_LM", total_step=10, target_modules="all-linear")
    model, plain = pair(config, "after", plan=plan_of("llama"), **{axis: 2})
    assert_trains_alike(model, plain, models.transformer_loss)


@THOROUGH
@on_ranks("hf", 2)
@pytest.mark.parametrize("axis", ["tp", "dp"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_take_adapters(axis, reentrant):
    base = transformer()
    base.gradient_checkpointing_enable({"use_reentrant": reentrant})
    config = lora(task_type="CAUSAL_LM", lora_dropout=0.3 * (axis == "tp"))
    model, plain = pair(config, "after", base, plan=plan_of("llama"), **{axis: 2})
    assert_trains_alike(model.train(), plain.train())


class Outer(torch.nn.Module):
    def __init__(self, model, config):
        super().__init__()
        self.inner = peft.get_peft_model(model, config, mixed=True)
        self.inner.add_adapter("loha", peft.LoHaConfig(target_modules=["qkv"], init_weights=False))
        self.inner.set_adapter(["default", "loha"])

    def forward(self, ids):
        return self.inner(ids)


@on_ranks("hf", 2)
@ORDERS
def test_mixed_adapters_inside_a_module_of_the_user_train(order):
    base, inputs = handwritten.model("flat"), {"ids": models.batch(0)}
    model, plain = pair(lora(), order, base, Outer, tp=2, example_inputs=inputs)
    assert held_share(model, plain) < 0.8
    assert_trains_alike(model, plain)


@THOROUGH
@on_ranks("hf", 2)
def test_a_model_with_lora_compiles():
    base, inputs = handwritten.model("flat"), {"ids": models.batch(0)}
    model, plain = pair(lora(), "after", base, tp=2, example_inputs=inputs)
    assert_trains_alike(torch.compile(model, backend="aot_eager"), plain)


@THOROUGH
@on_ranks("hf", 2)
@pytest.mark.parametrize("axis", ["tp", "dp"])
def test_a_model_on_the_meta_device_is_filled_with_its_adapter(axis):
    plain = add(handwritten.model("flat"), lora())
    with torch.device("meta"):
        model = add(handwritten.Model(handwritten.Flat), lora()).double()
    model.get_base_model().head.base_layer.weight = torch.nn.Parameter(model.embed.weight, False)
    parallelize(model, example_inputs={"ids": models.batch(0)}, **{axis: 2})
    bm.load_full_state_dict(model.to_empty(device=bm.device()), plain.state_dict())
    assert_trains_alike(model, plain)


def test_plans_are_those_of_the_base_model():
    base, inputs = handwritten.model("flat"), {"ids": models.batch(0)}
    model = add(copy.deepcopy(base), lora())
    names = list(model.state_dict())
    assert infer_plan(model, inputs) == infer_plan(base, inputs)
    assert verify(model, inputs).sharded_share == verify(base, inputs).sharded_share
    assert list(model.state_dict()) == names
