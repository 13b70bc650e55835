"""Finding experts, and refusing those whose shards would give wrong numbers. In one process."""

import json
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

from backendmap.parallel import ParallelPlan, infer_plan, verify
from backendmap.parallel.cost_model import estimate_costs
from backendmap.parallel.resolve import find_experts, resolve_plan
from tests.support import zoo
from tests.support.handwritten_experts import (
    EXPERTS,
    MLP,
    WIDTH,
    Einsum,
    Fused,
    Loop,
    NormedMembers,
    Routed,
    example,
    mixture,
)

STORED = Path(__file__).parents[1] / "format3.json"
KEPT = []
slow = partial(pytest.param, marks=pytest.mark.thorough)


def einsum_with(method, function):
    return type("Changed", (Einsum,), {method: lambda self, x: function(x)})


def keep(x):
    KEPT.append(x)
    return x


def clip_gradient(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / gradient.norm())
    return x


def treat_two_apart(h):
    return torch.cat([h[..., :2] * 1, h[..., 2:]], -1)


@pytest.mark.parametrize(
    ("method", "function", "reason"),
    [
        ("activate", lambda h: h.softmax(-1), "do not add up"),
        slow("activate", lambda h: h / h.shape[-1], "do not add up"),
        slow("finish", torch.tanh, "do not add up"),
        # These are idle on small values, so no comparison of numbers shows them.
        ("activate", lambda h: h * (1e6 / h.norm()).clamp(max=1), r"norm\(\) may mix features"),
        slow("activate", lambda h: h * (1e6 / h.abs().sum()).clamp(max=1), "full output"),
        slow("activate", lambda h: h if h.isfinite().all() else h * 0, "may mix features"),
        slow("activate", treat_two_apart, "may mix features"),
        ("finish", lambda y: y.clamp(-1e6, 1e6), r"clamp\(\) needs the experts' full output"),
        slow("activate", keep, "keeps one rank's part"),
        ("finish", keep, "keeps one rank's part"),
        slow("activate", clip_gradient, "hook"),
    ],
)
def test_experts_whose_shards_could_give_other_numbers_stay_whole(method, function, reason):
    model = mixture(einsum_with(method, function), depth=1)
    plan = infer_plan(model, example())
    KEPT.clear()
    assert "layers.0" not in plan.tp_plan
    assert re.search(reason, plan.replicated["layers.0"])
    report = verify(model, example(), plan={"layers.0": "experts"})
    KEPT.clear()
    assert (report.ok, report.module) == (False, "layers.0")


class NormedByFlag(Einsum):
    def __init__(self, index):
        super().__init__()
        self.use_layer_norm = index > 0

    def activate(self, h):
        return nn.functional.layer_norm(h, h.shape[-1:]) if self.use_layer_norm else h


class NormedByIndex(Einsum):
    def __init__(self, index):
        super().__init__()
        self.layer_idx = index

    def activate(self, h):
        return nn.functional.layer_norm(h, h.shape[-1:]) if self.layer_idx else h


class NormedByConfig(Einsum):
    def __init__(self, index):
        super().__init__()
        self.config = SimpleNamespace(steps=["norm"] * index)

    def activate(self, h):
        return nn.functional.layer_norm(h, h.shape[-1:]) if "norm" in self.config.steps else h


class NormedByBuffer(NormedByFlag):
    def __init__(self, index):
        Einsum.__init__(self)
        self.register_buffer("use_layer_norm", torch.tensor(index > 0))


@pytest.mark.parametrize(
    "cls", [NormedByFlag, *map(slow, (NormedByIndex, NormedByConfig, NormedByBuffer))]
)
def test_layers_of_experts_that_differ_in_a_setting_are_validated_apart(cls):
    indices = iter(range(2))
    plan = infer_plan(mixture(lambda: cls(next(indices))), example())
    assert plan.tp_plan["layers.0"] == "experts"
    assert "do not add up" in plan.replicated["layers.1"]


class RoutedAside(Loop):
    """Its routing weights come by an attribute, past the edge of any block."""

    def forward(self, x):
        return self.mix(x.flatten(0, 1), self.logits[0]).view_as(x)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.inner = nn.Linear(WIDTH, EXPERTS), RoutedAside()

    def forward(self, x):
        self.inner.logits = [self.router(x.flatten(0, 1))]
        output = self.inner(x)
        del self.inner.logits
        return output


@pytest.mark.parametrize("layer", [slow(NormedMembers), Outer])
def test_members_that_cannot_share_an_all_reduce_are_sharded_one_by_one(layer):
    model = mixture(layer, depth=1)
    plan = infer_plan(model, example())
    assert "experts" not in plan.tp_plan.values()
    assert not [name for name in plan.replicated if ".experts." in name]
    assert verify(model, example(9), plan=plan).ok


def test_members_that_are_one_linear_have_their_outputs_sharded():
    model = mixture(Loop, EXPERTS, lambda: nn.Linear(WIDTH, WIDTH), depth=1)
    plan = infer_plan(model, example())
    assert plan.tp_plan["layers.*.experts.*"] == "head"
    assert verify(model, example(9), plan=plan).ok


def test_experts_with_biases_need_no_scaled_copy_of_their_weights():
    resolved = resolve_plan(mixture(Routed, depth=1), None, example(), 2)
    assert [block.combine for block in resolved.bound_plan.expert_blocks] == ["sum"]


class Identity(Fused):
    """An index past the last returns the token, and the example has none."""

    def forward(self, x, indices, weights):
        output = super().forward(x, indices, weights)
        if (indices == EXPERTS).any():
            output = output + x * (weights * (indices == EXPERTS)).sum(1, keepdim=True)
        return output


class Passing(Fused):
    """Large inputs pass by the experts, and the example has none."""

    def forward(self, x, indices, weights):
        return super().forward(x, indices, weights) + x * (x.abs() > 50)


class Tiebreak(Fused):
    """A parameter that takes part in a choice, which it does not change in the example."""

    def __init__(self):
        super().__init__()
        self.limit = nn.Parameter(torch.tensor(0.9))

    def forward(self, x, indices, weights):
        return super().forward(x, indices, weights * (weights < 100 * self.limit))


@pytest.mark.parametrize("cls", [Identity, slow(Passing), slow(Tiebreak)])
def test_a_term_that_the_example_hides_counts_once(cls):
    torch.manual_seed(0)
    model, indices = cls(), torch.arange(12).view(6, 2)
    inputs = {"x": torch.randn(6, WIDTH), "indices": indices % EXPERTS, "weights": torch.rand(6, 2)}
    (block,) = resolve_plan(model, None, inputs, 2).bound_plan.expert_blocks
    assert block.combine == "mean"
    others = {"x": inputs["x"] * 60, "indices": indices % 6, "weights": inputs["weights"] * 80}
    assert verify(model, others).ok


def test_a_plan_with_experts_is_stored_in_format_3(tmp_path):
    layers = iter([Routed, Loop])
    model = mixture(lambda: next(layers)())
    infer_plan(model, example()).save(tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_text() == STORED.read_text()
    assert json.loads(STORED.read_text())["format"] == 3
    for plan in (ParallelPlan.load(STORED), {"layers.0.experts": "experts", "layers.1": "experts"}):
        report = verify(model, example(9), tp=3, plan=plan)
        assert report.ok
        assert report.sharded_share > 0.75


def test_a_plan_is_refused_that_names_a_module_without_experts():
    with pytest.raises(ValueError, match=r"norms.0: it runs no experts"):
        resolve_plan(mixture(Routed), {"norms.0": "experts"}, example(), 2)


def test_experts_with_fewer_features_than_ranks_stay_whole():
    resolved = resolve_plan(mixture(Routed, lambda: Fused(3), depth=1), None, example(), 4)
    assert "3 features, which is too few" in resolved.plan().replicated["layers.0.experts"]


def test_the_styles_that_transformers_has_for_experts_shard_them():
    model = zoo.build(zoo.ZOO["mixtral"], num_hidden_layers=1)
    given = {
        "layers.*.mlp.experts.gate_up_proj": "packed_colwise",
        "layers.*.mlp.experts.down_proj": "rowwise",
        "layers.*.mlp.experts": "moe_tp_experts",
    }
    plan = resolve_plan(model, given, None, 2).plan()
    assert plan.tp_plan == {"model.layers.0.mlp.experts": "experts"}


@pytest.mark.parametrize("layer", [Routed, Loop])
def test_the_cost_of_experts_is_their_shards_and_one_all_reduce(layer):
    model = mixture(layer, depth=1)
    name = "layers.0.experts" if layer is Routed else "layers.0"
    costs = estimate_costs(model, resolve_plan(model, {name: "experts"}, example(), 2), 2)
    # Rank 0 has 9 of the 17 features, each with three rows of weights and two biases.
    assert costs.bytes_whole - costs.bytes_per_rank == EXPERTS * 8 * (3 * WIDTH + 2) * 8
    assert costs.forward_bytes_per_token == costs.backward_bytes_per_token == WIDTH * 8


class Limited(Fused):
    """Drops what an expert gets beyond its capacity, which depends on the other tokens."""

    def finish(self, y):
        return y * (torch.arange(len(y)) < 30)[:, None]


class Counting(Fused):
    def __init__(self):
        super().__init__()
        self.register_buffer("served", torch.zeros(()))

    def finish(self, y):
        self.served += len(y)
        return y


class LimitedByAttribute(Fused):
    def __init__(self):
        super().__init__()
        self.capacity = 100

    def finish(self, y):
        return y * (torch.arange(len(y)) < self.capacity)[:, None]


class CountingInPython(Fused):
    def __init__(self):
        super().__init__()
        self.served = []

    def finish(self, y):
        self.served.append(len(y))
        return y


class CountingMember(MLP):
    served = 0

    def forward(self, x):
        self.served += len(x) * self.training
        return super().forward(x)


CAPACITY, SERVED, LOADS = 70, [0], torch.zeros(2)


def limited(rows):
    return type(
        "Limited", (Fused,), {"finish": lambda _, y: y * rows(torch.arange(len(y))[:, None])}
    )


class CountingInAGlobal(Fused):
    def finish(self, y):
        SERVED[0] += len(y)
        return y


class CountingInAGlobalTensor(Fused):
    def finish(self, y):
        LOADS.add_(len(y))
        return y


class LimitedMember(MLP):
    def forward(self, x):
        return super().forward(x) * (torch.arange(len(x)) < 300)[:, None]


class Grouped(nn.Module):
    """Takes rows that are sorted by expert, of which each serves ``capacity``."""

    def __init__(self, capacity):
        super().__init__()
        self.weight, self.capacity = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH)), capacity

    def forward(self, x, counts):
        parts = [part @ self.weight[e] for e, part in enumerate(x.split(counts))]
        for part in parts if self.capacity else ():
            part[self.capacity :] = 0
        return torch.cat(parts)


class Sorting(nn.Module):
    def __init__(self, capacity):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), Grouped(capacity)

    def forward(self, x):
        weights, chosen = self.router(x.flatten(0, 1)).max(-1)
        order, counts = chosen.argsort(), chosen.bincount(minlength=EXPERTS).tolist()
        output = self.experts(x.flatten(0, 1)[order], counts)[order.argsort()]
        return (output * weights[:, None]).view_as(x)


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = nn.ModuleList([MLP(), MLP()])

    def forward(self, x):
        for step in self.steps:
            x = x + step(x) * x.max()
        return x


@pytest.mark.parametrize(
    ("layer", "forms"),
    [
        ((Routed, Fused), ["routed"]),
        ((Loop,), ["members"]),
        ((Routed, Limited), [None]),
        ((Routed, Counting), [None]),
        ((Routed, LimitedByAttribute), [None]),
        ((Routed, CountingInPython), [None]),
        ((Loop, EXPERTS, CountingMember), [None]),
        ((Routed, limited(lambda place: place >= 0)), ["routed"]),
        ((Routed, limited(lambda place: place < 500)), [None]),
        ((Routed, limited(lambda place: place < CAPACITY)), [None]),
        ((Routed, limited(lambda place: place < 10_000_000)), [None]),
        ((Routed, CountingInAGlobal), [None]),
        ((Routed, CountingInAGlobalTensor), [None]),
        ((Loop, EXPERTS, LimitedMember), [None]),
        ((Sorting, None), ["grouped"]),
        ((Sorting, 90), []),
        ((Einsum,), [None]),
        ((Stacked,), []),
    ],
)
def test_only_experts_that_treat_each_token_alone_have_a_call(layer, forms):
    found = find_experts(mixture(*layer, depth=1).to("meta"), {"ids": torch.ones(2, 3).long()})
    assert [each.call and each.call.form for each in found] == forms
    assert all(each.count == EXPERTS for each in found)


class CenteringMember(MLP):
    def __init__(self, centers):
        super().__init__()
        self.centers = centers

    def forward(self, x):
        return super().forward(x - x.mean(0) if self.centers else x)


def test_a_list_has_no_call_if_any_of_its_members_mixes_its_tokens():
    centers = iter([False] * (EXPERTS - 1) + [True])
    model = mixture(Loop, EXPERTS, lambda: CenteringMember(next(centers)), depth=1)
    (layer,) = find_experts(model, example())
    assert layer.call is None


class SquashingLongBatches(Fused):
    def finish(self, y):
        return y.tanh() if len(y) > 60 else y


def test_a_branch_that_only_many_tokens_take_is_validated():
    model = mixture(Routed, SquashingLongBatches, depth=1)
    assert "do not add up" in infer_plan(model, example()).replicated["layers.0.experts"]


def test_a_hook_that_counts_tokens_leaves_a_list_of_experts_its_call():
    model, seen = mixture(Loop, depth=1), []
    for member in model.layers[0].experts:
        member.register_forward_hook(lambda _, __, output: seen.append(len(output) % 10**9))
    (layer,) = find_experts(model, example())
    assert layer.call.form == "members"


class Positioned(MLP):
    def __init__(self):
        super().__init__()
        self.positions, self.registers = (nn.Parameter(torch.zeros(1, n, WIDTH)) for n in (4, 2))

    def forward(self, x):
        return super().forward(torch.cat([self.registers, x + self.positions], 1))


def test_learned_positions_are_not_taken_for_experts():
    assert not infer_plan(Positioned(), {"x": torch.randn(1, 4, WIDTH)}).replicated


@pytest.mark.thorough
def test_the_experts_of_a_model_of_full_size_are_found_on_the_meta_device():
    with torch.device("meta"):
        config = transformers.DeepseekV3Config(num_hidden_layers=2, first_k_dense_replace=1)
        model = transformers.DeepseekV3ForCausalLM(config)
    assert infer_plan(model).tp_plan["model.layers.1.mlp.experts"] == "experts"
    (layer,) = find_experts(model, None)
    assert (layer.count, layer.call.form) == (256, "routed")
