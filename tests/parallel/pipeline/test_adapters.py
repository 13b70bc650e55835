"""Adapters on a pipelined model, against torch or PEFT in one process."""

import copy

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.integrations.peft.classes import TUNERS
from backendmap.parallel import parallelize
from tests.integrations import test_peft as theirs
from tests.support import adapted, handwritten, models
from tests.support.mixtures import mixture, toy, toy_inputs
from tests.support.oracle import assert_same_state
from tests.support.pipelines import (
    FLOAT32,
    assert_same_grads,
    assert_step_alike,
    llama,
    lm_batch,
    own_rows,
)
from tests.support.ranks import on_ranks
from tests.support.trainers import on_layouts, tiny

THOROUGH = pytest.mark.thorough
COMPOSED = ["pp3", "pp2-tp2", "pp2-dp2", "pp2-cp2", "pp2-tp2-sp-lp"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def cases(names, *quick):
    """Each case, with the adapter before and after `parallelize`. Only those named are quick."""
    found = [(name, order) for name in names for order in ("before", "after")]
    marked = [
        pytest.param(*each, marks=[] if "-".join(each) in quick else THOROUGH) for each in found
    ]
    return pytest.mark.parametrize(("case", "order"), marked)


def batch_for(model, seed=0):
    """Longer than the inputs that a call is validated on."""
    return lm_batch(seed, 8 + seed, 4, bm.parallel_dims(model).size("dp"))


def assert_trains_alike(model, plain, make_batch=batch_for, microbatches=2, **options):
    optimizers = [
        bm.optimizer(model, torch.optim.SGD, lr=0.1),
        torch.optim.SGD(plain.parameters(), lr=0.1),
    ]
    start = copy.deepcopy(plain.state_dict())
    for step in range(2):
        assert_step_alike(model, plain, make_batch(model, step), microbatches, **options)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert any(not value.equal(start[name]) for name, value in plain.state_dict().items())
    assert_same_state(model, plain, **FLOAT32)


@torch.no_grad()
def assert_same_logits(model, plain):
    batch = own_rows(model, batch_for(model))
    assert_close(model(**batch).logits + 0, plain(**batch).logits, **FLOAT32)


# backendmap.adapters


def add_everywhere(model):
    return adapters.add_lora(model, ["linear", "embedding"], r=2, also_train="model.norm")


ADD = {
    "everywhere": add_everywhere,
    "linears": lambda model: adapters.add_lora(model, r=2),
    "last": lambda model: adapters.add_lora(model, "layers.2.*_proj", r=2),
    "first": lambda model: adapters.add_lora(model, "embed_tokens", r=2),
    "tied": lambda model: adapters.add_lora(model, "q_proj", r=2, also_train="lm_head"),
    "bitfit": lambda model: adapters.add_bitfit(model, "linear"),
}


def pair(add, order, base, **options):
    """Each rank has another seed. The plain model has rank 0's, and so the same initial values."""

    def seeded(model, seed):
        torch.manual_seed(seed)
        return add(model)

    plain, model = seeded(copy.deepcopy(base), 0), copy.deepcopy(base)
    if order == "before":
        model = parallelize(seeded(model, bm.rank()), **options)
    else:
        model = seeded(parallelize(model, **options), bm.rank())
    assert_same_state(model, plain, rtol=0, atol=0)
    return adapted.stirred(model), adapted.stirred(plain)


@on_layouts(["pp2"], COMPOSED)
@cases(ADD, "everywhere-after", "last-before")
def test_an_adapter_trains_saves_and_is_removed_as_in_one_process(layout, case, order, tmp_path):
    model, plain = pair(ADD[case], order, llama(), **layout)
    assert_trains_alike(model, plain)
    adapters.save(model, tmp_path)
    assert_same_state(loaded := adapters.load(llama(), tmp_path), plain, **FLOAT32)
    assert_same_state(adapters.remove(model), llama(), rtol=0, atol=0)
    assert_trains_alike(adapters.load(model, tmp_path), loaded)


@on_layouts([], ["pp2", "pp2-tp2"])
@cases(["linears"])
def test_a_lora_has_the_gradients_of_torchs_parametrization(layout, case, order):
    model, _ = pair(lambda each: adapted.add_lora(each, "*_proj"), order, llama(), **layout)
    trained = adapted.follow(model, plain := llama())
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    bm.forward_backward(model, lm_batch(), 2)
    plain(**lm_batch()).loss.backward()
    optimizer.step()
    for name, param in trained.items():
        assert_close(bm.read(model, name), param - param.grad, check_device=False, **FLOAT32)


@on_layouts([], ["pp2", *COMPOSED])
@cases(["linears", "bitfit"])
@pytest.mark.filterwarnings("ignore:.*architecture lacks")
def test_an_adapter_is_disabled_and_merged_on_all_stages(layout, case, order):
    model, plain = pair(ADD[case], order, llama(), **layout)
    with adapters.disable_adapter(model):
        assert_same_logits(model, llama())
    assert_same_logits(model, plain)
    assert_same_logits(adapters.merge(model), plain)
    assert_trains_alike(model, adapters.merge(plain))


@on_layouts([], ["pp2"])
def test_an_adapter_moves_to_another_split_in_files_and_in_checkpoints(layout, tmp_path):
    model, plain = pair(add_everywhere, "after", llama(4), **layout)
    adapters.save(model, tmp_path / "adapter")
    checkpoint.save(tmp_path / "checkpoint", model)
    other = parallelize(llama(4), **layout, schedule="ZBVZeroBubble")
    assert_same_state(adapters.load(other, tmp_path / "adapter"), plain, rtol=0, atol=0)
    checkpoint.load(tmp_path / "checkpoint", other := add_everywhere(parallelize(llama(4), tp=2)))
    assert_same_state(other, plain, rtol=0, atol=0)
    assert_same_state(adapters.remove(bm.convert(model, to="hf")), llama(4), rtol=0, atol=0)


@on_layouts([], ["pp2"])
@cases(["ours", "peft"])
def test_a_copy_of_an_adapted_pipeline_trains_on_its_own(layout, case, order):
    if case == "peft":
        model, plain = peft_pair(CONFIGS["lora"], order, **layout)
    else:
        model, plain = pair(add_everywhere, order, llama(), **layout)
    assert_trains_alike(copy.deepcopy(model), plain)
    assert all(param.grad is None for param in model.parameters())


@on_layouts([], ["pp2", "pp2-dp2"])
@cases(["everywhere"])
def test_a_rank_holds_only_the_adapters_of_its_own_layers(layout, case, order):
    model, _ = pair(ADD[case], order, llama(4), **layout)
    factors = {name for name, _ in model.named_parameters() if "lora_" in name}
    first = ("model.embed_tokens", "model.layers.0", "model.layers.1")
    stage = bm.parallel_dims(model).rank("pp")
    found = {name for name in factors if model.get_parameter(name).untyped_storage().nbytes()}
    assert found == {name for name in factors if name.startswith(first) != stage}
    with pytest.raises(ValueError, match=r"embed_tokens\.weight is tied to lm_head"):
        adapters.merge(model)


@on_layouts([], ["pp2", "pp2-tp2", "pp2-dp2"])
@cases(["everywhere", "last"])
@pytest.mark.parametrize("schedule", ["interleaved", "ZBVZeroBubble"])
def test_an_adapter_trains_with_several_stages_on_a_rank(layout, case, order, schedule):
    model, plain = pair(ADD[case], order, llama(4), **layout, schedule=schedule)
    assert_trains_alike(model, plain, microbatches=4)


@on_layouts([], ["pp2", "pp2-tp2", "pp2-dp2-ep2", "pp2-tp2-ep2"])
@cases(["experts"])
def test_a_lora_on_fused_experts_trains_saves_and_merges(layout, case, order, tmp_path):
    def add(model):
        parameters = [*EXPERTS, "gate.weight"]
        return adapters.add_lora(model, "q_proj", r=2, target_parameters=parameters)

    model, plain = pair(add, order, mixture(), **layout)
    assert_trains_alike(model, plain)
    adapters.save(model, tmp_path)
    assert_same_logits(model, peft.PeftModel.from_pretrained(mixture(), tmp_path))
    assert_same_state(adapters.merge(model), adapters.merge(plain), **FLOAT32)


def sine_loss(output, batch):
    return output.sin().mean()


def assert_handwritten_trains_alike(model, plain):
    assert_trains_alike(
        model, plain, lambda _, seed: {"ids": models.batch(seed)}, loss_fn=sine_loss
    )


class Projected(nn.Module):
    """Computes with matrices of its own, before and after its layers."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, 4)
        self.first, self.last = (nn.Parameter(torch.randn(4, 4)) for _ in range(2))
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.stack = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    def forward(self, ids):
        x = self.embed(ids) @ self.first
        for layer in self.layers:
            x = layer(x).tanh()
        return self.stack(x) @ self.last @ self.first @ self.embed.weight.T


def projected():
    torch.manual_seed(0)
    return Projected().to(bm.device(), torch.float64)


@on_layouts([], ["pp2", "pp3", "pp2-dp2"])
@cases(["root"])
def test_a_lora_on_a_matrix_between_the_layers_stays_with_it(layout, case, order):
    def add(model):
        return adapters.add_lora(model, [], r=2, target_parameters=["first", "last"])

    inputs = {"ids": models.batch(0)}
    model, plain = pair(add, order, projected(), example_inputs=inputs, **layout)
    assert bool(model.lora_A_last.numel()) == bool(model._parameters["last"].numel())
    assert_handwritten_trains_alike(model, plain)


# PEFT's own wrappers

lora = theirs.lora
CONFIGS = {
    "lora": lora(task_type="CAUSAL_LM", modules_to_save=["lm_head"]),
    "last": lora(target_modules=["q_proj"], layers_to_transform=[2]),
    "everywhere": lora(target_modules=theirs.EVERYWHERE),
    "dora": lora(target_modules=theirs.EVERYWHERE, use_dora=True),
    "tied": lora(target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True),
    "copies": lora(
        target_modules=["q_proj"],
        modules_to_save=["k_proj", "1.mlp", "embed_tokens", "norm"],
        ensure_weight_tying=True,
    ),
}


def peft_pair(config, order, base=None, **options):
    base = llama() if base is None else base
    plain, model = theirs.add(copy.deepcopy(base), config), copy.deepcopy(base)
    if order == "before":
        model = parallelize(theirs.add(model, config, bm.rank()), **options)
    else:
        model = theirs.add(parallelize(model, **options), config, bm.rank())
    assert_same_state(model, plain, rtol=0, atol=0)
    return model, plain


@on_layouts(["pp2"], COMPOSED)
@cases(CONFIGS, "lora-after")
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_pefts_wrappers_train_save_and_merge_as_in_one_process(layout, case, order, tmp_path):
    model, plain = peft_pair(CONFIGS[case], order, **layout)
    assert_trains_alike(model, plain)
    theirs.assert_saves_alike(model, plain, tmp_path)
    with model.disable_adapter(), plain.disable_adapter():
        assert_same_logits(model, plain)
    for method in ("merge_adapter", "unmerge_adapter"):
        for each in (model, plain):
            getattr(each, method)()
        assert_same_state(model, plain, **FLOAT32)
        assert_same_logits(model, plain)
    assert_trains_alike(*(each.merge_and_unload().requires_grad_() for each in (model, plain)))


@on_layouts([], ["pp2", "pp2-dp2"])
@cases(["copies"])
def test_a_rank_holds_only_the_wrappers_of_its_own_layers(layout, case, order):
    config = lora(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"])
    model, _ = peft_pair(config, order, llama(4), **layout)
    added = {name: p for name, p in model.named_parameters() if "default" in name}
    stage = bm.parallel_dims(model).rank("pp")
    for name, param in added.items():
        is_first = any(part in name for part in ("embed_tokens", "layers.0", "layers.1"))
        assert bool(param.untyped_storage().nbytes()) == (is_first != stage), name
    if stage == 0 and "dp" not in layout:
        with pytest.raises(NotImplementedError, match="copy of this Linear is on pipeline rank 1"):
            model.get_output_embeddings()(torch.ones(24, device=bm.device()))


@on_layouts([], ["pp2", "pp2-tp2", "pp2-dp2"])
@pytest.mark.parametrize("on_meta", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_pefts_files_are_loaded_and_adapters_are_switched(layout, on_meta, tmp_path):
    own = tmp_path / str(bm.rank())
    source = theirs.add(llama(), lora(target_modules=theirs.EVERYWHERE, modules_to_save=["norm"]))
    for param in source.parameters():
        param.data += torch.randn_like(param) / 8 * param.requires_grad
    source.save_pretrained(own)
    both = [
        peft.PeftModel.from_pretrained(each, own, is_trainable=True, low_cpu_mem_usage=on_meta)
        for each in (parallelize(llama(), **layout), llama())
    ]
    assert_trains_alike(*both)
    for seed, each in zip((bm.rank(), 0), both, strict=True):
        for rank in (2, 4):
            torch.manual_seed(seed)
            each.add_adapter("second", lora(r=rank, target_modules=["up_proj", "embed_tokens"]))
            each.set_adapter("second")
            if rank == 2:
                each.set_adapter("default")
                each.delete_adapter("second")
    assert_trains_alike(*both)
    assert_same_logits(bm.convert(both[0], to="hf"), both[1])


@on_layouts([], ["pp2", "pp2-tp2-ep2", "pp2-dp2-ep2"])
@cases(["experts"])
def test_pefts_wrappers_follow_fused_experts(layout, case, order, tmp_path):
    config = lora(target_modules=["q_proj"], target_parameters=EXPERTS)
    model, plain = peft_pair(config, order, mixture(), **layout)
    assert_trains_alike(model, plain)
    theirs.assert_saves_alike(model, plain, tmp_path)
    assert_same_state(model.merge_and_unload(), plain.merge_and_unload(), **FLOAT32)


@on_layouts([], ["pp2-dp2-ep2"])
@cases(["ours", "peft"])
def test_a_list_of_experts_takes_a_lora_on_each_linear(layout, case, order):
    options = {"example_inputs": toy_inputs(), **layout}
    if case == "peft":
        model, plain = peft_pair(lora(), order, toy("list", top_k=5), **options)
    else:
        model, plain = pair(ADD["linears"], order, toy("list", top_k=5), **options)
    assert_handwritten_trains_alike(model, plain)


@on_layouts([], ["pp2"])
@pytest.mark.parametrize("tuner", sorted(TUNERS - {"mixed", "adalora"}))
def test_each_known_tuner_follows(layout, tuner, tmp_path):
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[tuner.upper()]
    options = {"target_modules": ["qkv", "out"], **theirs.TUNER_OPTIONS.get(tuner, {})}
    options |= {"save_only_topk_weights": True} if tuner == "vblora" else {}
    config = cls(**({"r": 2} if "r" in cls.__dataclass_fields__ else {}) | options)
    base, inputs = handwritten.model("grouped"), {"ids": models.batch(0)}
    model, plain = peft_pair(config, "after", base, example_inputs=inputs, **layout)
    assert_handwritten_trains_alike(model, plain)
    theirs.assert_saves_alike(model, plain, tmp_path)
    assert_same_state(model.merge_and_unload(), plain.merge_and_unload(), **FLOAT32)


@on_layouts([], ["pp2"])
@cases(["classifier", "transformers", "interleaved", "checkpointed"])
def test_pefts_wrappers_train_in_other_uses(layout, case, order):
    base, config = llama(4), lora(task_type="CAUSAL_LM")
    if case == "transformers":
        models_ = [copy.deepcopy(base), base]
        if order == "after":
            parallelize(models_[0], **layout)
        model, plain = (theirs.add(each, config, 0, theirs.by_transformers) for each in models_)
        return assert_trains_alike(
            model if order == "after" else parallelize(model, **layout), plain
        )
    if case == "classifier":
        base = tiny(task="SequenceClassification").to(bm.device(), torch.float64)
        model, plain = peft_pair(lora(task_type="SEQ_CLS"), order, base, **layout)
        labels = torch.tensor([0, 1, 1, 0], device=bm.device())
        return assert_trains_alike(model, plain, lambda *a: batch_for(*a) | {"labels": labels})
    if case == "checkpointed":
        base.gradient_checkpointing_enable({"use_reentrant": True})
    schedule = "interleaved" if case == "interleaved" else None
    both = peft_pair(config, order, base, **layout, schedule=schedule)
    return assert_trains_alike(*(each.train() for each in both))


@on_layouts([], ["pp2"])
def test_an_initialization_from_the_weights_sees_those_of_all_stages(layout):
    assert_trains_alike(
        *peft_pair(lora(init_lora_weights="olora"), "after", llama().float(), **layout)
    )


@on_layouts([], ["pp2", "pp2-dp2"])
@cases(["ours", "peft"])
def test_float32_adapters_on_bfloat16_weights_are_clipped_by_torch(layout, case, order):
    base = llama().bfloat16()
    if case == "peft":
        both = peft_pair(lora(task_type="CAUSAL_LM"), order, base, **layout)
    else:
        both = pair(ADD["linears"], order, base, **layout)
    # The same batch on each replica, so that the rounding is that of one process.
    bm.forward_backward(both[0], lm_batch())
    both[1](**lm_batch()).loss.backward()
    norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.01) for each in both]
    assert_close(*norms)
    assert_same_grads(*both)


@on_layouts([], ["pp2"])
def test_transformers_saves_an_adapter_and_loads_one_only_beforehand(layout, tmp_path):
    model, plain = (
        theirs.add(each, lora(), 0, theirs.by_transformers)
        for each in (parallelize(llama(), **layout), llama())
    )
    model.save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(llama(), tmp_path), plain)
    (loaded := llama()).load_adapter(tmp_path)
    assert_same_logits(parallelize(loaded, **layout), plain)
    with pytest.raises(NotImplementedError, match=r"into a pipeline.*PeftModel\.from_pretrained"):
        model.load_adapter(tmp_path, "second")
    assert_same_state(model, plain)


@on_layouts([], ["pp2"])
@cases(["prompt", "tokens"])
def test_any_other_adapter_is_refused_afterwards_and_planned_as_code_before(
    layout, case, order, tmp_path
):
    config = {
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "tokens": lora(trainable_token_indices=[4, 9]),
    }[case]
    if order == "after":
        with pytest.raises(NotImplementedError, match="Add it before parallelize"):
            peft_pair(config, order, **layout)
        return
    model, plain = peft_pair(config, order, example_inputs=lm_batch(), **layout)
    assert_trains_alike(model, plain, microbatches=1)
    theirs.assert_saves_alike(model, plain, tmp_path)
    source = theirs.add(llama(), config, seed=1)
    source.save_pretrained(own := tmp_path / f"source{bm.rank()}")
    model.load_adapter(own, "default")
    assert_same_logits(model, source)


@on_layouts([], ["pp2"])
def test_a_copy_of_a_weight_that_two_stages_read_is_on_both_and_keeps_its_optimizer(layout):
    config = lora(target_modules=["layers.0", "layers.2"], modules_to_save=["embed"])
    both = [theirs.add(projected(), config) for _ in range(2)]
    optimizers = [torch.optim.SGD(each.parameters(), lr=1) for each in both]
    parallelize(both[0], example_inputs={"ids": models.batch(0)}, **layout)
    assert set(optimizers[0].param_groups[0]["params"]) == set(both[0].parameters())
    assert_step_alike(*both, {"ids": models.batch(0)}, loss_fn=sine_loss)
    for optimizer in optimizers:
        optimizer.step()
    assert_same_state(*both)


@on_ranks("hf", 2)
def test_what_cannot_follow_a_pipeline_is_refused_on_all_ranks_before_any_change():
    options = {"pp": 2, "example_inputs": {"ids": models.batch(0)}}
    model, targets = parallelize(projected(), **options), {"target_modules": ["layers.0"]}
    refused = {
        "AdaLoRA cannot run in a pipeline": peft.AdaLoraConfig(total_step=9, **targets),
        r"stack holds layers .* such as stack\.0": lora(**targets, modules_to_save=["stack"]),
    }
    for message, config in refused.items():
        with pytest.raises(NotImplementedError, match=message):
            theirs.add(model, config)
        assert_same_state(model, projected())
        assert all(param.requires_grad for param in model.parameters())
        first, plain = (theirs.add(projected(), config) for _ in range(2))
        with pytest.raises(NotImplementedError, match=message):
            parallelize(first, **options)
        assert_close(first.state_dict(), plain.state_dict())
    with pytest.raises(NotImplementedError, match=r"by hand.*get_peft_model"):
        peft.tuners.lora.Linear(model.layers[0], "own", lora(), r=2)
    with pytest.raises(NotImplementedError, match="which pp has given to some of the ranks"):
        theirs.add(model, lora(**targets)).add_weighted_adapter(["default"], [1.0], "new")
