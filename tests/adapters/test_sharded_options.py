"""DoRA, trained tokens, copies and named adapters in each layout, against PEFT in one process."""

import copy

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap.adapters import merging
from backendmap.layout.boxes import Box
from tests.adapters import with_peft
from tests.adapters.test_experts import mixture
from tests.adapters.test_sharded_experts import listed, made_listed
from tests.adapters.with_peft import CASES, LINEARS, TOKENS, llama
from tests.support import adapted, mixtures, models
from tests.support.oracle import replica_share
from tests.support.pipelines import lm_batch, own_rows
from tests.support.planning import parallelize
from tests.support.trainers import on_layouts

CLOSE = {"rtol": 1e-5, "atol": 1e-5}
LAYOUTS = ["tp3", "dp2", "cp2", "pp2", "tp2-sp-lp", "tp2-dp2", "tp2-cp2", "pp2-tp2", "pp2-dp2"]
LAYOUTS += ["bmt-dp2", "bmt-tp2-dp2"]


def by_peft(base, folder, **options):
    """Every rank gets the same model, and the first saves it."""
    plain = with_peft.make(base, folder / str(bm.rank()) if bm.rank() else folder, **options)
    bm.average(0.0)
    return plain


def batch_for(model, seed=0):
    return lm_batch(seed, 8, 4, bm.parallel_dims(model).size("dp"))


@torch.no_grad()
def assert_same_logits(model, plain):
    batch = own_rows(model, batch_for(model))
    del batch["labels"]  # With them, cp leaves the logits sharded.
    assert_close(model(**batch).logits + 0, plain(**batch).logits, **CLOSE)


def assert_steps_alike(model, plain, optimizer):
    """After a step of SGD, equal logits show equal gradients."""
    batch = batch_for(model, 1)
    bm.forward_backward(model, own_rows(model, batch), 2)
    plain(**batch).loss.backward()
    # PEFT ties factors as two parameters on one memory, which CUDA's `foreach` updates in a race.
    for each in (optimizer, torch.optim.SGD(plain.parameters(), lr=0.5, foreach=False)):
        each.step()
        each.zero_grad()
    assert_same_logits(model, plain)


def made(base, add, order, layout):
    model = copy.deepcopy(base)
    return (
        parallelize(add(model), **layout)
        if order == "before"
        else add(parallelize(model, **layout))
    )


def assert_merges_by_boxes(model, plain):
    """What each rank holds of each weight, merged, is that box of PEFT's."""
    expected = copy.deepcopy(plain).merge_and_unload().state_dict()
    refs = merging.merged_refs(model)
    assert refs
    for ref in refs:
        merge = merging.prepare_merge(ref)
        for box, view in ref.piece().parts:
            found = merge(Box(box.shard_offsets, box.shard_sizes), view)
            assert_close(found, expected[ref.path][box.index], check_device=False, **CLOSE)


def assert_follows_peft(layout, order, folder, base, options):
    own = folder / "theirs"
    plain = by_peft(base, own, **options)
    model = made(base, lambda each: adapters.load(each, own), order, layout)
    assert_steps_alike(model, plain, bm.optimizer(model, torch.optim.SGD, lr=0.5))
    adapters.save(model, folder / "ours")
    assert_same_logits(model, with_peft.load(base, folder / "ours"))
    assert_same_logits(adapters.remove(model), base)
    assert_same_logits(adapters.load(model, folder / "ours"), plain)
    return model, plain


@on_layouts([], LAYOUTS)
@pytest.mark.parametrize(("case", "order"), list(zip(CASES, ["before", "after"] * 3, strict=True)))
def test_a_file_trains_saves_and_merges_as_under_peft(layout, case, order, tmp_path):
    base = llama(tie_word_embeddings=case != "dora")
    model, plain = assert_follows_peft(layout, order, tmp_path, base, CASES[case])
    if case in ("dora", "lora_bias", "untied"):  # PEFT merges a tied weight twice.
        assert_merges_by_boxes(model, plain)
    if case == "untied" and ({"dp", "pp"} & layout.keys()):
        with pytest.raises(NotImplementedError, match=r"modules_to_save.*convert\(model"):
            adapters.merge(model)
        assert_close(
            with_peft.logits(adapters.merge(bm.convert(model, "hf"))),
            with_peft.logits(plain),
            **CLOSE,
        )
        return
    assert_same_logits(adapters.merge(model), plain)
    merged = adapters.merge(adapters.load(base, tmp_path / "ours"))
    assert_steps_alike(model, merged, bm.optimizer(model, torch.optim.SGD, lr=0.5))


@on_layouts(["tp2"], LAYOUTS)
@pytest.mark.parametrize("order", [pytest.param("before", marks=pytest.mark.thorough), "after"])
def test_named_adapters_train_in_turn(layout, order, tmp_path):
    cases = {"default": {**CASES["tied_copy"], "bias": "all"}}
    cases |= {name: CASES[name] for name in ("dora", "tokens", "untied", "tied_lora")}
    own, base = tmp_path / "theirs", llama()
    plains = {name: by_peft(base, own / name, **case) for name, case in cases.items()}

    def add(model):
        for name in cases:
            adapters.load(model, own / name, name)
        return model

    model = made(base, add, order, layout)
    optimizer = bm.optimizer(model, torch.optim.SGD, lr=0.5)
    for name, plain in plains.items():
        assert_steps_alike(adapters.set_adapter(model, name), plain, optimizer)
    with pytest.raises(ValueError, match="same name on every rank"):
        adapters.set_adapter(model, list(cases)[bm.rank()])
    assert_same_logits(adapters.remove(model, "dora"), plains["tied_lora"])
    assert_same_logits(adapters.merge(adapters.set_adapter(model, "default")), plains["default"])


@on_layouts([], ["tp3", "dp2", "pp2", "tp2-sp-lp", "bmt-tp2-dp2"])
@pytest.mark.parametrize(
    "options", [{"trainable_token_indices": TOKENS}, {"ensure_weight_tying": True}]
)
def test_add_lora_takes_its_magnitudes_and_rows_from_the_shards(layout, options, tmp_path):
    targets = LINEARS + ["lm_head"] * ("ensure_weight_tying" in options)
    model = adapted.add_lora(parallelize(llama(), **layout), targets, use_dora=True, **options)
    assert_same_logits(model, llama())
    adapters.save(model, tmp_path)
    optimizer = bm.optimizer(model, torch.optim.SGD, lr=0.5)
    assert_steps_alike(model, with_peft.load(llama(), tmp_path), optimizer)


@on_layouts([], ["tp3", "tp2-sp-lp"])
def test_doras_dropout_has_the_masks_of_one_process(layout, tmp_path):
    own = tmp_path / "theirs"
    options = {"target_modules": ["lm_head"], "use_dora": True, "lora_dropout": 0.3}
    plain = by_peft(llama(), own, **options).train()
    model = adapters.load(parallelize(llama(), **layout), own).train()
    for each in (model, plain):
        torch.manual_seed(0)
        with_peft.step(each)
    assert_same_logits(model.eval(), plain.eval())


@mixtures.on_ep(thorough=["hf dp=2 ep=2", "hf tp=2", "hf tp=2 ep=2 before=1", "bmt dp=2 ep=2"])
def test_a_list_of_experts_takes_dora_and_copies(layout, tmp_path):
    options = {"target_modules": r".*experts\.\d\.0", "use_dora": True}
    options["modules_to_save"] = ["experts.1.2", "router"]
    plain = by_peft(listed(), own := tmp_path / "theirs", **options)
    model = made_listed(lambda each: adapters.load(each, own, "a"), layout)
    ids, share = models.batch(0), replica_share(layout.get("tp", 1))
    for each, rows, make in ((model, share(ids), bm.optimizer), (plain, ids, adapted.by_torch)):
        optimizer = make(each, torch.optim.SGD, lr=0.5)
        models.net_loss(each, rows).backward()
        optimizer.step()
    adapters.save(model, tmp_path / "ours")
    assert_close(with_peft.load(listed(), tmp_path / "ours")(ids), plain(ids))
    assert_close(adapters.merge(model)(ids), plain(ids))


@mixtures.on_ep(thorough=["hf dp=2 ep=2", "hf tp=2", "hf dp=4 ep=2", "bmt dp=2 ep=2"])
@pytest.mark.parametrize("order", ["before", "after"])
def test_fused_experts_take_copies(layout, order, tmp_path):
    base = mixture("mixtral").double()
    options = {"target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["experts"]}
    plain = by_peft(base, own := tmp_path / "theirs", **options)
    model = made(base, lambda each: adapters.load(each, own, "a"), order, layout)
    assert_steps_alike(model, plain, bm.optimizer(model, torch.optim.SGD, lr=0.5))
    assert_same_logits(adapters.merge(model), plain)


@on_layouts([], ["tp2", "dp2", "bmt-dp2"])
@pytest.mark.parametrize("case", ["dora", "tokens", "untied"])
def test_in_mixed_precision_the_gradients_are_those_under_autocast(layout, case, tmp_path):
    plain = by_peft(base := llama().float(), tmp_path / "start", **CASES[case])
    model = adapters.load(parallelize(base, **layout, precision="bf16-mixed"), tmp_path / "start")
    batch, optimizer = batch_for(model), bm.optimizer(model, torch.optim.SGD, lr=1)
    bm.forward_backward(model, own_rows(model, batch), 1)
    with torch.autocast(bm.device().type, torch.bfloat16):
        loss = plain(**batch).loss
    loss.backward()
    for each in (optimizer, torch.optim.SGD(plain.parameters(), lr=1)):
        each.step()
    adapters.save(model, tmp_path / "ours")
    plain.save_pretrained(own := tmp_path / str(bm.rank()))
    files = [with_peft.read(each) for each in (tmp_path / "ours", own, tmp_path / "start")]
    found, expected, start = (torch.cat([f[key].flatten() for key in files[0]]) for f in files)
    # A few roundings to bfloat16, of 0.4% each, in each of several layers.
    assert (found - expected).norm() < 0.05 * (expected - start).norm()


@on_layouts([], ["tp2"])
@pytest.mark.parametrize("case", ["dora", "tokens", "untied"])
@pytest.mark.parametrize("wrap", ["compile", "checkpoint"])
def test_they_train_compiled_and_under_activation_checkpointing(layout, case, wrap, tmp_path):
    plain = by_peft(llama(), tmp_path, **CASES[case])
    model = adapters.load(parallelize(llama(), **layout), tmp_path)
    if wrap == "compile":
        model.compile(backend="aot_eager")
    else:
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert_steps_alike(model, plain, bm.optimizer(model, torch.optim.SGD, lr=0.5))
