"""Each rank of a pipeline sees the logical model, and a user's code gets its result or an error."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import checkpoint
from backendmap.parallel import parallelize, verify
from tests.support.mixtures import mixture
from tests.support.oracle import assert_layouts_are_true, assert_same_state
from tests.support.pipelines import (
    FLOAT32,
    assert_same_grads,
    assert_step_alike,
    llama,
    lm_batch,
    own_rows,
    sharded,
    train,
)
from tests.support.trainers import on_layouts

EXACT = {"rtol": 0, "atol": 0}
COMPOSED = ["pp2-tp2", "pp2-dp2", "pp2-cp2"]


class Gated(nn.Module):
    """Has buffers, a scalar weight and extra state."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6)
        self.gate, self.calls = nn.Parameter(torch.rand(())), 0

    def forward(self, x):
        self.calls += 1
        return x + self.gate * self.norm(self.linear(x)).tanh()

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def gated():
    torch.manual_seed(0)
    return nn.Sequential(*(Gated() for _ in range(4))).to(bm.device(), torch.float64)


@on_layouts(
    ["pp2"],
    ["pp2-tp2", "pp3", "pp2-dp2", "pp2-cp2", "pp2-dp2-dp_replicate2", "pp2-dp2-ep2", "pp2-tp2-dp2"],
)
@pytest.mark.parametrize(
    "schedule", [None, pytest.param("ZBVZeroBubble", marks=pytest.mark.thorough)]
)
def test_every_rank_describes_reads_and_writes_all_weights(layout, schedule):
    plain = mixture(num_hidden_layers=4) if "ep" in layout else llama(5)
    model = sharded(plain, layout, schedule=schedule)
    assert_layouts_are_true(model, plain)
    with torch.no_grad():
        for name, param in plain.named_parameters():
            path, _, leaf = name.rpartition(".")
            assert bm.describe(model.get_submodule(path)).shapes[leaf] == param.shape
            assert_close(bm.read(model, name), param, **EXACT)
            bm.write(model, name, param.mul_(1.5))
        assert_same_state(model, plain, **EXACT)
        for param in plain.parameters():
            param += 0.01
    bm.load_full_state_dict(model, plain.state_dict())
    assert_step_alike(
        model, plain, lm_batch(replicas=layout.get("dp", 1)), 5 if layout["pp"] > 2 else 2
    )
    model = bm.convert(model, to="hf")
    assert_close(model.state_dict(), plain.state_dict(), **EXACT)
    assert [type(p) for p in model.parameters()] == [type(p) for p in plain.parameters()]
    plain.zero_grad()
    for each in (model, plain):
        each(**lm_batch()).loss.backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


@on_layouts(["pp2"], ["pp3", "pp2-dp2"])
def test_buffers_scalars_and_extra_state_come_from_the_stage_that_runs_them(layout, tmp_path):
    plain, x = gated(), torch.randn(8, 6, dtype=torch.float64).to(bm.device())
    model = sharded(plain, layout, example_inputs={"input": x})
    for layer in model:
        assert layer.gate.numel() == bool(layer.linear.weight.numel())
    optimizers = [bm.optimizer(model, torch.optim.Adam), torch.optim.Adam(plain.parameters())]

    def step():
        bm.forward_backward(model, {"input": x}, loss_fn=lambda y, _: y.square().mean())
        plain(x).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    step()
    checkpoint.save(tmp_path, model, optimizers[0])
    checkpoint.load(tmp_path, loaded := gated())
    assert_close(loaded.state_dict(), plain.state_dict())
    checkpoint.load(tmp_path, model, optimizers[0])
    step()
    assert_close(bm.full_state_dict(model), dict(plain.state_dict()), check_device=False)
    model.load_state_dict(plain.state_dict())
    step()
    assert_close(bm.convert(model, to="hf").state_dict(), plain.state_dict())


@on_layouts(["pp2"], COMPOSED)
def test_load_state_dict_takes_full_tensors_or_its_own_and_no_other_stages(layout, tmp_path):
    plain = llama()
    model = sharded(plain, layout)
    own, other = copy.deepcopy(model.state_dict()), llama(initializer_range=0.1)
    model.load_state_dict(other.state_dict())
    assert_step_alike(model, other, lm_batch(replicas=layout.get("dp", 1)))
    model.load_state_dict(own)
    assert_same_state(model, plain, **EXACT)
    # What rank 0 would have saved of the last stage.
    first = other.state_dict() | {"model.norm.weight": torch.empty(0)}
    with pytest.raises(ValueError, match=r"model\.norm\.weight.*pipeline stage.*full_state_dict"):
        model.load_state_dict(first)
    assert_same_state(model, plain, **EXACT)
    with pytest.raises(NotImplementedError, match="without state_dict="):
        model.save_pretrained(tmp_path, state_dict=own)


@on_layouts(thorough=["pp2", *COMPOSED])
def test_initializers_and_writes_give_what_they_give_in_one_process(layout):
    plain = llama()
    with torch.device("meta"):
        empty = type(plain)(copy.deepcopy(plain.config)).double()
    model = parallelize(empty, **layout).to_empty(device=bm.device())
    model.tie_weights()
    model.model.rotary_emb = plain.model.rotary_emb
    for each in (model, plain):
        torch.manual_seed(1)
        for param in each.parameters():
            nn.init.normal_(param, std=0.2)
        if "tp" not in layout and "dp" not in layout:
            each.model.layers[0].mlp.up_proj.weight.data[3].zero_()
            each.model.norm.weight.data[5] = 2
            each.model.layers[2].mlp.up_proj.weight.data.copy_(torch.eye(29, 24))
    for initialize in (nn.init.xavier_uniform_, nn.init.kaiming_normal_, nn.init.orthogonal_):
        with pytest.raises(RuntimeError, match="before it is sharded"):
            initialize(model.model.layers[0].mlp.up_proj.weight)
    assert_same_state(model, plain, **EXACT)
    assert_step_alike(model, plain, lm_batch(replicas=layout.get("dp", 1)))


@on_layouts(["pp2"], COMPOSED)
def test_a_use_that_needs_a_full_weight_raises_on_every_stage(layout):
    plain = llama(tie_word_embeddings=False)
    model, batch = sharded(plain, layout), lm_batch(replicas=layout.get("dp", 1))
    hidden = torch.ones(2, 24, dtype=torch.float64, device=bm.device())
    with torch.no_grad():
        model(**own_rows(model, batch))
        with pytest.raises(NotImplementedError, match=r"lm_head.weight is only on some stages"):
            nn.functional.linear(hidden, model.lm_head.weight)
    params = list(model.parameters())
    for use in (torch.norm, lambda p: p.square().sum(), lambda p: p.abs().max()):
        for param in params:
            with pytest.raises(NotImplementedError, match=r"only on some stages.*read\(\)"):
                use(param)
    expected = nn.utils.get_total_norm(plain.parameters())
    assert_close(nn.utils.get_total_norm(params), expected)

    def penalized(output, _):
        return output.loss + sum(param.square().sum() for param in params)

    for loss_fn, cause in (penalized, "only on some"), (lambda *_: bm.read(model.lm_head), "step"):
        with pytest.raises(RuntimeError, match=cause):
            bm.forward_backward(model, own_rows(model, batch), loss_fn=loss_fn)
    with pytest.raises(NotImplementedError, match="before parallelize"):
        model.resize_token_embeddings(60)
    model.config.tie_word_embeddings = True
    with pytest.raises(NotImplementedError, match="Tie the weights before"):
        model.tie_weights()
    model.zero_grad()
    assert_step_alike(model, plain, batch)


@on_layouts(thorough=["pp2", *COMPOSED])
def test_an_average_of_the_weights_is_that_of_one_process(layout):
    plain = llama()
    averages = []
    for model in (sharded(plain, layout), plain):
        ema = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
        average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=ema)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for seed in range(2):
            train(model, [optimizer], [seed])
            average.update_parameters(model)
        averages.append(average.module.eval())
    assert_same_state(*averages, **FLOAT32)
    batch = own_rows(averages[0], lm_batch(rows=4))
    with torch.no_grad():
        assert_close(*(each(**batch).logits for each in averages), **FLOAT32)


@on_layouts(thorough=["pp2", *COMPOSED])
def test_hooks_and_attributes_follow_the_weights_to_their_stages_and_back(layout):
    plain, model = llama(), llama()
    for each in (plain, model):
        for layer in each.model.layers:
            layer.mlp.up_proj.weight.register_hook(lambda grad: grad / grad.norm())
            layer.input_layernorm.weight.register_hook(lambda grad: grad / grad.norm())
            layer.input_layernorm.weight.tag = "norm"
        each.lm_head.weight.register_hook(lambda grad: 2 * grad)
    with pytest.warns(UserWarning, match="each stage's part of the gradient"):
        parallelize(model, **layout)
    assert_step_alike(model, plain, lm_batch(replicas=layout.get("dp", 1)), 1)
    model = bm.convert(model, to="hf")
    assert [layer.input_layernorm.weight.tag for layer in model.model.layers] == ["norm"] * 3
    for each in (plain, model):
        each.zero_grad()
        each(**lm_batch()).loss.backward()
    assert_same_grads(model, plain)


@pytest.mark.thorough
@pytest.mark.parametrize("others", [{}, {"tp": 2}, {"cp": 2}])
def test_verify_runs_a_pipeline_on_processes(others):
    report = verify(llama(), pp=2, **others)
    assert report.ok, report
    assert "pp=2 matches one process" in str(report)
    assert report.gradient_error < 1e-4


class Drifting(nn.Linear):
    """Its output depends on the process that runs it."""

    def forward(self, x):
        return super().forward(x) * (1 + bm.rank())


@pytest.mark.thorough
def test_verify_reports_a_pipeline_that_gives_other_numbers():
    report = verify(
        nn.Sequential(Drifting(4, 4), Drifting(4, 4)), {"input": torch.ones(2, 4)}, pp=2
    )
    assert not report.ok
    assert "output is off" in report.cause


def test_verify_reports_a_model_that_has_too_few_layers():
    report = verify(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), pp=3)
    assert not report.ok
    assert "at most 2" in report.cause
