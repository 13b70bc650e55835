"""`infer_plan` and `verify`. Plans are compared with the unsharded model, on real processes."""

import copy
import random
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import backendmap as bm
from backendmap.parallel import infer_plan, verify
from backendmap.parallel.tensor.head_partition import HeadPartition
from tests.support import handwritten, zoo
from tests.support.handwritten import Between
from tests.support.pairs import assert_parallel_alike
from tests.support.ranks import on_cpu_ranks


def sharded_layers(plan):
    return {pattern.rpartition(".")[2] for pattern in plan.tp_plan}


def ids(length):
    return {"ids": torch.randint(13, (3, length), generator=torch.Generator().manual_seed(0))}


def run_plan(block, plan, length):
    assert_parallel_alike(handwritten.model(block), ids(length), plan, tp=bm.world_size())


@pytest.mark.parametrize("block", handwritten.BLOCKS)
def test_every_linear_of_a_hand_written_model_is_sharded(block, pool_of):
    model = handwritten.model(block)
    plan = infer_plan(model, {"ids": torch.randint(13, (2, 5))})
    assert plan.replicated == {}
    assert sharded_layers(plan) == {
        "embed",
        *(n.rpartition(".")[2] for n, _ in bm.find(model, "linear")),
    }
    # Other lengths than the example's, and among them the numbers of heads.
    for tp, length in ((2, 6), (3, 1), (4, 4)):
        pool_of("hf", tp).run(run_plan, {"block": block, "plan": plan, "length": length})


def test_the_plan_states_heads_and_segments():
    assert infer_plan(handwritten.model("three_kv_heads")).tp_plan == {
        "embed": "embedding",
        "layers.*.qkv": "fused_column",
        "layers.*.out": {
            "style": "row",
            "heads": 9,
            "kv_heads": 3,
            "columns": {"qkv": [[27, "heads"], [9, "kv_heads"], [9, "kv_heads"]]},
            "sizes": {"widths": ["heads", "kv_heads", "kv_heads"], "n_rep": "heads_per_kv_head"},
            "shared": ["norm.bias", "norm.weight"],
        },
        "head": "head",
    }


OBSTACLES = {
    "softmax": (lambda s, h, x: h.softmax(-1), "depends on all"),
    "cumsum": (lambda s, h, x: h.cumsum(-1), "layers.*"),
    "flip": (lambda s, h, x: h.flip(-1), "head by head"),
    "width": (lambda s, h, x: h / h.shape[-1], "other values"),
    "detached": (lambda s, h, x: h / h.detach().norm(dim=-1, keepdim=True), "other values"),
    "bypass": (lambda s, h, x: h * x.mean(-1, keepdim=True), "cannot be its row"),
    "weight": (lambda s, h, x: h * s.up.weight.mean(), "weight is used outside"),
    "training": (lambda s, h, x: h - h.mean(-1, True) if s.training else h, "mean() may mix"),
    "dropout": (lambda s, h, x: h * F.dropout(torch.ones(()), 0.5, s.training), "all ranks share"),
}


@on_cpu_ranks("hf", 2)
@pytest.mark.parametrize("name", OBSTACLES)
def test_what_cannot_be_validated_stays_replicated_with_its_reason(name):
    step, reason = OBSTACLES[name]
    model = handwritten.model(lambda: Between(step))
    plan = infer_plan(model)
    assert sharded_layers(plan) == {"embed", "head"}
    assert reason in plan.replicated["layers.*.up"]
    assert_parallel_alike(model.eval(), ids(5), plan, tp=2)
    assert not verify(model, plan={"layers.*.up": "column", "layers.*.down": "row"}).ok


def test_a_value_that_leaves_a_block_keeps_it_replicated():
    class Leaky(Between):
        def forward(self, x, detach=False):
            hidden = self.up(x)
            return self.down(hidden), (hidden.detach() if detach else hidden).sum()

    for detach in (False, True):
        assert not infer_plan(Leaky(), {"x": torch.randn(3, 24), "detach": detach}).tp_plan


def test_a_parameter_that_is_used_inside_and_outside_a_block_keeps_it_replicated():
    class Twice(Between):
        def forward(self, x):
            return self.down(self.up(x) * self.gain) * self.gain

    model = Twice()
    model.gain = nn.Parameter(torch.tensor(2.0))
    assert "and elsewhere too" in infer_plan(model).replicated["up"]


def test_a_linear_that_does_more_stays_replicated():
    class Clipped(nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(min=0)

    model = Between()
    model.down = Clipped(11, 24)
    assert "more than a linear map" in infer_plan(model).replicated["down"]


@on_cpu_ranks("hf", 3)
def test_torchs_own_encoder_layer_has_its_attention_and_its_mlp_sharded():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(24, 4, 31, batch_first=True)
    plan = infer_plan(model, inputs := {"src": torch.randn(2, 5, 24)})
    assert sharded_layers(plan) == {"self_attn", "linear1", "linear2"}
    assert_parallel_alike(model.eval(), inputs, plan, tp=3, tolerance=1e-4)


def test_planning_and_verifying_change_nothing():
    model = handwritten.model(lambda: handwritten.Grouped(dropout=0.5)).train()
    model.embed.weight.requires_grad_(False)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    with torch.inference_mode():
        assert verify(model, plan=infer_plan(model)).ok
    torch.testing.assert_close(
        (model.state_dict(), torch.get_rng_state()), before[:2], rtol=0, atol=0
    )
    assert random.getstate() == before[2]
    assert model.training
    assert not model.embed.weight.requires_grad
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_large_model_is_planned_on_the_meta_device():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=64, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
        plan = infer_plan(model)
    attention = plan.tp_plan["model.layers.*.self_attn.o_proj"]
    assert (attention["heads"], attention["kv_heads"], plan.replicated) == (64, 8, {})
    with pytest.raises(ValueError, match="meta device"):
        verify(model)


class Forces(nn.Module):
    """Takes a backward pass inside its forward pass."""

    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))

    def forward(self, x):
        with torch.enable_grad():
            place = x.detach().requires_grad_()
            (force,) = torch.autograd.grad(place.sin().sum(), place)
        return self.mlp(force)


@pytest.mark.parametrize("make", [Forces, partial(handwritten.model, "three_kv_heads")])
def test_a_plan_is_the_same_from_runs_that_save_nothing_for_a_backward_pass(make, monkeypatch):
    expected = infer_plan(make())
    monkeypatch.setattr("backendmap.parallel.infer.tracer._LARGE", 0)
    monkeypatch.setattr("backendmap.parallel.infer.proxy_model._FEW_BYTES", 0)
    assert expected.tp_plan
    assert infer_plan(make()) == expected


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(4, 8), nn.Linear(8, 4), nn.LayerNorm(4)
        self.handles = []

    def forward(self, x, gate):
        return self.down(self.up(x).tanh() * self.norm(gate)[..., :1].sigmoid())

    def __del__(self):
        self.handles.clear()


class Distilling(nn.Module):
    """Shows one value to a norm twice, once in inference mode."""

    def __init__(self):
        super().__init__()
        self.teacher, self.student, self.shift = Gated(), Gated(), nn.Parameter(torch.randn(4))

    def forward(self, x, gate):
        gate = gate + self.shift
        with torch.inference_mode():
            taught = self.teacher(x, gate)
        return self.student(x, gate) - taught.clone()


def run_distilling(plan):
    torch.manual_seed(0)
    inputs = {"x": torch.randn(2, 5, 4), "gate": torch.randn(2, 5, 4)}
    assert_parallel_alike(Distilling(), inputs, plan, tp=2, tolerance=1e-4)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_value_seen_in_inference_mode_hides_no_gradient_of_an_equal_one(monkeypatch, pool_of):
    monkeypatch.setattr("backendmap.parallel.infer.proxy_model._FEW_BYTES", 0)
    model, inputs = Distilling(), {"x": torch.randn(2, 5, 4), "gate": torch.randn(2, 5, 4)}
    plan = infer_plan(model, inputs)
    assert plan.tp_plan["student.up"] == "column"
    assert verify(model, inputs, 2, plan).ok
    pool_of("hf", 2).run(run_distilling, {"plan": plan})


class Rotating(nn.Module):
    """Its complex output is rounded otherwise on a shard of the features."""

    def __init__(self, error):
        super().__init__()
        self.up, self.down, self.error = nn.Linear(4, 8), nn.Linear(8, 4), error

    def forward(self, x):
        hidden = self.up(x)
        angle = self.down(hidden.tanh())
        return torch.polar(torch.ones_like(angle), angle + self.error * hidden.shape[-1])


@pytest.mark.parametrize(("error", "names"), [(1e-7, {"up", "down"}), (1e-2, set())])
def test_complex_outputs_are_compared_within_the_tolerance(error, names):
    assert sharded_layers(infer_plan(Rotating(error))) == names


class Normalised(torch.autograd.Function):
    """Mixes the features in the backward pass alone."""

    @staticmethod
    def forward(ctx, hidden):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


def only_in_float64(step, hidden):
    """Plans are made in float32, so only the real weights take this step."""
    return step(hidden) if hidden.dtype == torch.float64 else hidden


def test_verify_names_the_module_whose_gradient_diverges():
    model = handwritten.model(Between)
    model.layers[1].step = lambda s, h, x: only_in_float64(Normalised.apply, h)
    report = verify(model)
    assert (report.ok, report.module) == (False, "layers.1.up")
    assert report.output_error < 1e-12 < 0.01 < report.gradient_error


def test_verify_names_the_first_module_whose_output_diverges():
    model = handwritten.model(Between)
    model.layers[1].step = lambda s, h, x: only_in_float64(partial(F.normalize, dim=-1), h)
    report = verify(model)
    assert (report.ok, report.module) == (False, "layers.1.down")
    assert "layers.1.down: its output is off" in str(report)


def test_a_plan_for_eight_ranks_is_verified_in_one_process():
    entry = zoo.ZOO["llama"]
    model = zoo.build(entry, num_attention_heads=8).bfloat16()
    assert verify(model, zoo.inputs_for(entry), tp=8).ok


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"idz": torch.ones(2, 3).long()}, ValueError, "does not run on example_inputs.*idz"),
        ("text", TypeError, "dict of keyword inputs"),
    ],
)
def test_unusable_inputs_are_named(inputs, error, message):
    with pytest.raises(error, match=message):
        infer_plan(handwritten.model("flat"), inputs)


@given(st.integers(1, 9), st.integers(1, 9), st.data())
def test_each_head_goes_to_one_rank_with_its_kv_head(kv_heads, each, data):
    ranks = data.draw(st.integers(1, kv_heads * each))
    local_heads = HeadPartition(kv_heads * each, kv_heads, ranks).local_heads
    assert [head for local in local_heads for head in local["heads"]] == list(
        range(kv_heads * each)
    )
    assert len(local_heads) == ranks
    for local in local_heads:
        repeats = len(local["heads"]) // len(local["kv_heads"])
        assert repeats
        assert [h // each for h in local["heads"]] == sorted([*local["kv_heads"]] * repeats)


class Attention(handwritten.FromInputShape):
    """Has a step between its heads and its row layer."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
        y = self.step(self, F.scaled_dot_product_attention(q, k, v))
        return self.out(y.transpose(1, 2).flatten(2))


def by_group(self, y):
    return self.norm(y.transpose(1, 2).reshape(-1, y.shape[1] * 4)).view_as(y.transpose(1, 2))


def with_a_loss(self, y):
    self.loss = y.square().mean()
    return y


LOOKALIKES = {
    "a tensor attribute": (
        lambda: Attention(lambda s, y: y * s.slopes, slopes=torch.rand(6, 1, 1)),
        True,
    ),
    "a name with head in it": (
        lambda: Attention(lambda s, y: y.roll(s.lookahead // 6, 2), lookahead=6),
        True,
    ),
    "a loss left behind": (lambda: Attention(with_a_loss), False),
    "a norm by head": (
        lambda: Attention(lambda s, y: by_group(s, y).transpose(1, 2), norm=nn.GroupNorm(6, 24)),
        None,
    ),
}


@on_cpu_ranks("hf", 3)
@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_block_is_never_sharded_wrongly(name):
    make, is_sharded = LOOKALIKES[name]
    model = handwritten.model(make)
    plan = infer_plan(model)
    assert is_sharded in (None, "out" in sharded_layers(plan))
    assert "lookahead" not in str(plan.tp_plan)
    assert_parallel_alike(model, ids(9), plan, tp=3)


def test_one_token_shows_nothing_of_queries_and_keys():
    plan = infer_plan(handwritten.model("grouped"), {"ids": torch.ones(2, 1).long()})
    assert "several tokens" in plan.replicated["layers.*.qkv"]


def test_the_branch_that_labels_take_is_validated():
    class Penalised(Between):
        def forward(self, x, labels=None):
            hidden = self.up(x)
            return self.down(hidden), None if labels is None else hidden.square().mean().item()

    assert not infer_plan(Penalised()).tp_plan


def test_a_forward_pass_without_autograd_is_planned_and_its_outputs_compared():
    class Served(Between):
        @torch.inference_mode()
        def forward(self, x):
            return super().forward(x)

    report = verify(Served())
    assert (report.ok, report.gradient_error) == (True, None)
    assert report.sharded_share > 0.9


class Imaginary(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        self.step = F.gelu

    def forward(self, x):
        y = self.down(self.step(self.up(x)))
        return torch.complex(torch.ones_like(y), y).conj()


def test_complex_outputs_are_verified_within_the_tolerance_in_both_parts():
    model, inputs = Imaginary(), {"x": torch.randn(5, 8)}
    report = verify(model, inputs)
    assert report.ok
    assert report.sharded_share > 0.9
    model.step = partial(only_in_float64, Normalised.apply)
    assert "gradient" in verify(model.double(), {"x": inputs["x"].double()}).cause


def test_outputs_that_are_all_nan_verify_nothing():
    model = Between()
    model.up.weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="all NaN"):
        verify(model)


def test_attributes_that_cannot_be_read_do_not_stop_a_plan():
    entry = zoo.ZOO["gemma4_unified_text"]
    model = zoo.build(entry)
    model.notes = {}
    model.notes["all"] = model.notes
    assert "down_proj" in sharded_layers(infer_plan(model, zoo.inputs_for(entry)))
