"""Several adapters on one model, each of which computes as it would alone."""

import copy
import pickle
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap import adapters, parallel
from tests.adapters import with_peft
from tests.adapters.test_experts import EXPERTS, mixture
from tests.adapters.with_peft import CASES, assert_same_logits, llama
from tests.support import adapted, models, saved

OPTIONS = {
    "default": {**CASES["tied_copy"], "bias": "all"},
    "b": CASES["untied"],
    "c-1": CASES["tokens"],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    for seed, (name, options) in enumerate(OPTIONS.items()):
        with_peft.make(llama(), folder / name, seed, **options)
    return folder


def load_all(files, order=OPTIONS):
    model = llama()
    for name in order:
        adapters.load(model, files / name, adapter_name=name)
    return model


@pytest.mark.parametrize("order", [list(OPTIONS), list(OPTIONS)[::-1]], ids="-".join)
def test_each_trains_and_saves_as_it_would_alone(files, tmp_path, order):
    model = load_all(files, order)
    alone = {name: with_peft.load(llama(), files / name) for name in order}
    assert_same_logits(model, alone[order[0]])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer = bm.optimizer(model, torch.optim.SGD, lr=0.5)
        for name in order:
            models.transformer_loss(adapters.set_adapter(model, name), models.batch(1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    for name in order:
        with_peft.step(alone[name])
        adapters.save(model, tmp_path / name, adapter_name=name)
        assert_same_logits(with_peft.load(llama(), tmp_path / name), alone[name])
        clone = pickle.loads(pickle.dumps(adapters.set_adapter(model, name)))
        assert_same_logits(adapters.merge(clone), alone[name])
        assert list(clone.state_dict()) == list(llama().state_dict())
    with adapters.disable_adapter(model):
        assert_same_logits(model, llama(), rtol=0, atol=0)
    assert b"backendmap" not in pickle.dumps(adapters.remove(model))
    assert_close(model.state_dict(), llama().state_dict(), rtol=0, atol=0)


def test_one_is_removed_or_refilled_and_the_others_stay(files):
    model = load_all(files)
    with_peft.step(model)
    with pytest.raises(ValueError, match=r"differs.*another adapter_name"):
        adapters.load(model, files / "b")
    assert_same_logits(adapters.remove(model, "b"), expected := copy.deepcopy(model))
    assert not any(name.endswith("__b") for name in model.state_dict())
    adapters.load(model, files / "default")
    assert_same_logits(model, with_peft.load(llama(), files / "default"))
    assert_same_logits(adapters.remove(model, "default"), adapters.set_adapter(expected, "c-1"))
    with pytest.raises(ValueError, match=r"no adapter 'b'.*c-1"):
        adapters.set_adapter(model, "b")
    assert all(p.requires_grad for p in adapters.remove(model, "c-1").parameters())


def test_a_switch_keeps_the_gradients_that_have_accumulated(files):
    """As in DPO, whose reference model is another adapter."""
    model, alone = load_all(files, ["b", "c-1"]), with_peft.load(llama(), files / "b")
    for seed in range(2):
        loss = models.transformer_loss(model, models.batch(seed))
        with torch.no_grad():
            with_peft.logits(adapters.set_adapter(model, "c-1"))
        adapters.set_adapter(model, "b")
        (loss + models.transformer_loss(alone, models.batch(seed))).backward()
    for each in (model, alone):
        with_peft.step(each)
    assert_same_logits(model, alone)


def two_adapters():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).to(bm.device())
    for name in "ab":
        adapted.add_lora(model, adapter_name=name)
    return adapted.stirred(model), torch.ones(3, device=bm.device(), requires_grad=True)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputation_with_another_adapter_is_refused(is_reentrant):
    model, x = two_adapters()
    run = partial(checkpoint, model, x, use_reentrant=is_reentrant)
    loss = run().sum()
    adapters.set_adapter(model, "b")
    with pytest.raises(RuntimeError, match="recomputed with another adapter"):
        (loss + run().sum()).backward()
    with adapters.disable_adapter(model):
        loss = run().sum()
    with pytest.raises(RuntimeError, match="recomputed with another adapter"):
        loss.backward()


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_compiled_code_refuses_it_too_and_allows_a_switch_back(is_reentrant, backend):
    torch.compiler.reset()
    (model, x), (plain, y) = two_adapters(), two_adapters()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    run = partial(checkpoint, compiled, x, use_reentrant=is_reentrant)
    loss = run().sum()
    adapters.set_adapter(model, "b")
    adapters.set_adapter(model, "a")
    (loss + plain(y).sum()).backward()
    assert_close(gradients_of(model, x), gradients_of(plain, y))
    loss = run().sum()
    adapters.set_adapter(model, "b")
    with pytest.raises(RuntimeError, match="recomputed with another adapter"):
        loss.backward()


@pytest.mark.thorough
def test_a_checkpoint_inside_compiled_code_keeps_the_adapter_of_its_forward_pass():
    torch.compiler.reset()
    (model, x), (plain, y) = two_adapters(), two_adapters()
    run = partial(checkpoint, adapters.set_adapter(model, "b"), use_reentrant=False)
    loss = torch.compile(lambda x: run(x), backend="aot_eager", fullgraph=True)(x).sum()
    adapters.set_adapter(model, "a")
    (loss + adapters.set_adapter(plain, "b")(y).sum()).backward()
    assert_close(gradients_of(model, x), gradients_of(plain, y))


def gradients_of(model, x):
    return [x.grad, *(p.grad for p in model.parameters())]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_switches_that_a_recomputation_does_not_see_or_repeats_are_allowed(is_reentrant):
    def gradients(run):
        model, x = two_adapters()

        def difference(x):
            own = model(x)
            with adapters.disable_adapter(model):
                return own * model(x)

        for name, other in ("ab", "ba"):
            loss = run(partial(run, adapters.set_adapter(model, name)), x).sum()
            run(adapters.set_adapter(model, other), x).sum().backward()
            adapters.set_adapter(model, name)
            loss.backward()
        run(difference, x).sum().backward()
        return [x.grad, *(p.grad for p in model.parameters())]

    expected = gradients(lambda function, x: function(x))
    assert_close(gradients(partial(checkpoint, use_reentrant=is_reentrant)), expected)


def test_threads_that_call_one_model_all_compute_with_its_copies():
    model, x = two_adapters()
    adapters.add_lora(model, "0", adapter_name="c", also_train="2")
    adapters.set_adapter(model, "c")[2].modules_to_save_weight__c.data += 1
    expected = model(x)
    model[2].register_forward_pre_hook(lambda *_: time.sleep(0.01))
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(model, [x] * 6)), [expected] * 6)


@pytest.mark.thorough
def test_verify_and_estimate_take_them(files):
    model, ids = load_all(files).float(), models.batch(0)
    batch = {"input_ids": ids, "labels": ids}
    for name in OPTIONS:
        before = with_peft.logits(adapters.set_adapter(model, name))
        assert "matches one process" in str(parallel.verify(model, batch, tp=2))
        sizes = [parallel.estimate(model, batch, tp=tp).peak_bytes for tp in (1, 2)]
        assert sizes[1] < sizes[0]
        assert with_peft.logits(model).equal(before)


def test_a_checkpoint_has_all_of_them_and_checks_each_scale(tmp_path):
    def build(alpha):
        model = adapters.add_lora(
            models.net(), "up", alpha=alpha, adapter_name="a", also_train="norm"
        )
        return adapters.add_lora(model, "up", r=3)

    bm.checkpoint.save(tmp_path, model := adapted.stirred(build(2)))
    bm.checkpoint.load(tmp_path, other := build(2))
    assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"up__a has alpha / r = 0\.5"):
        bm.checkpoint.load(tmp_path, build(4))


def test_bitfit_and_fused_experts_are_switched_too():
    first = adapted.stirred(adapters.add_bitfit(mixture("mixtral")))
    options = {"target_parameters": EXPERTS, "adapter_name": "a"}
    second = adapted.stirred(adapted.add_lora(mixture("mixtral"), "q_proj", **options))
    model = adapted.stirred(adapted.add_lora(copy.deepcopy(first), "q_proj", **options))
    assert_same_logits(model, first)
    assert_same_logits(adapters.set_adapter(model, "a"), second)
    assert_same_logits(adapters.merge(model), second)
    assert list(model.state_dict()) == list(mixture("mixtral").state_dict())


def test_a_weight_that_could_not_be_switched_is_refused():
    model = adapters.add_lora(nn.TransformerEncoderLayer(4, 2, 8), also_train="out_proj")
    before = saved.snapshot(model)
    with pytest.raises(
        NotImplementedError, match=r"copy of self_attn\.out_proj\.weight, but Multi"
    ):
        adapters.add_lora(model, adapter_name="a")
    saved.assert_unchanged(before, model)
