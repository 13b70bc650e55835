"""Experts that `tp` shards, against the plain model in one process."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap.distributed import collectives
from backendmap.parallel import parallelize
from tests.support import adapted, habits, models, zoo
from tests.support.habits import assert_steps_alike, on_layouts, sharded
from tests.support.handwritten_experts import (
    MLP,
    CallsAll,
    Checkpointed,
    Clipped,
    Einsum,
    Fused,
    Interleaved,
    Loop,
    MostlyIdle,
    Normed,
    NormedMembers,
    Routed,
    SharedAndStashed,
    Square,
    example,
    mixture,
    mixture_loss,
)
from tests.support.oracle import assert_same_gradients
from tests.support.ranks import on_ranks

thorough = pytest.mark.thorough
ALL = zoo.ZOO | zoo.OTHERS
LAYERS = {
    "idle": (MostlyIdle,),
    "stashed": (SharedAndStashed,),
    "fused": (Routed, Fused),
    "normed": (Routed, Normed),
    "einsum": (Einsum,),
    "calls_all": (CallsAll,),
    "checkpointed": (Checkpointed,),
    "normed_members": (NormedMembers,),
    "square": (Routed, Square),
    "interleaved": (Routed, Interleaved),
    "clipped": (Routed, Clipped),
}


def cases(names, quick):
    return [pytest.param(name, marks=[thorough] * (name not in quick)) for name in names]


def expert_weights(model):
    return {
        n: p
        for n, p in model.named_parameters()
        if p.dim() == 3 or (".experts." in n and ".w" in n and p.dim() == 2)
    }


def assert_experts_are_sharded(model, plain):
    whole = expert_weights(plain)
    assert whole
    for name, weight in whole.items():
        assert model.get_parameter(name).numel() < weight.numel(), name


@on_ranks("hf", 3)
@pytest.mark.parametrize("name", cases(LAYERS, list(LAYERS)[:5]))
def test_handwritten_experts_have_the_outputs_and_gradients_of_one_process(name):
    plain = mixture(*LAYERS[name], depth=1)
    model = sharded(plain, tp=3, example_inputs=example(2))
    assert_experts_are_sharded(model, plain)
    # In the second, all tokens go to the same experts.
    for ids in (models.batch(0), torch.ones_like(models.batch(0))):
        found, expected = (mixture_loss(each, ids) for each in (model, plain))
        assert_close(found, expected)
        (found + expected).backward()
        assert_same_gradients(model, plain)
    with torch.inference_mode():
        assert_close(model(ids), plain(ids))


@thorough
@on_layouts("tp", {"tp": 2, "dp": 2})
@pytest.mark.parametrize("name", ["stashed", "fused", "normed", "einsum"])
def test_handwritten_experts_train_on_each_backend(layout, name):
    plain = mixture(*LAYERS[name])
    model = sharded(plain, **layout, example_inputs=example(), find_unused_parameters=True)
    assert_steps_alike(model, plain, mixture_loss)
    restored = bm.convert(model, to="hf")
    assert_close(restored(**example()), plain(**example()))


@thorough
@on_ranks("hf", 2)
@pytest.mark.parametrize("name", ["stashed", "fused", "normed", "einsum"])
def test_handwritten_experts_train_with_sequence_parallelism(name):
    plain = mixture(*LAYERS[name])
    model = sharded(plain, tp=2, example_inputs=example(), sequence_parallel=True)
    assert_steps_alike(model, plain, mixture_loss)


@thorough
@on_ranks("hf", 2)
@pytest.mark.parametrize("name", ["stashed", "einsum"])
def test_adapters_on_routers_and_members_that_are_added_later_train(name):
    plain = mixture(*LAYERS[name], depth=1)
    model = sharded(plain, tp=2, example_inputs=example())
    for each in (model, plain):
        adapted.stirred(adapted.add_lora(each))
    assert_steps_alike(model, plain, mixture_loss)


@thorough
@on_layouts("tp")
@pytest.mark.parametrize("name", ["stashed", "fused"])
def test_experts_in_mixed_precision_are_close_to_one_process(layout, name):
    plain = mixture(*LAYERS[name], depth=1).float()
    model = sharded(plain, **layout, example_inputs=example(), precision="bf16-mixed")
    with torch.autocast(bm.device().type, torch.bfloat16):
        expected = mixture_loss(plain, models.batch(0))
    found = mixture_loss(model, models.batch(0))
    found.backward()
    assert_close(found, expected, rtol=0.02, atol=0)


def language_loss(model, ids, replica=0):
    return model(ids, labels=ids, output_router_logits=True).loss


def assert_trains_with_a_balancing_loss(name, layout, **settings):
    plain = zoo.build(ALL[name], router_aux_loss_coef=0.5, **settings).train()
    model = sharded(plain, **layout)
    model.gradient_checkpointing_enable()
    assert_steps_alike(model, plain, language_loss)


@on_layouts("tp", {"tp": 2, "dp": 2}, {"tp": 2, "cp": 2})
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_gpt_oss_or_mixtral_trains_with_its_balancing_loss(layout):
    name = "mixtral" if "cp" in layout else "gpt_oss"
    assert_trains_with_a_balancing_loss(name, layout, num_hidden_layers=1, intermediate_size=32)


@on_ranks("hf", 3)
@pytest.mark.parametrize("features", [24, 28], ids=["aligned", "unaligned"])
def test_the_grouped_kernel_runs_on_the_shards_that_it_takes(features):
    plain = zoo.build(ALL["mixtral"], num_hidden_layers=1, intermediate_size=features)
    plain.set_experts_implementation("grouped_mm")
    model, ids = sharded(plain, tp=3), models.batch(0)
    kernel = torch.nn.functional.grouped_mm
    with patch.object(torch.nn.functional, "grouped_mm", wraps=kernel) as counted:
        found = model(ids).logits
    assert counted.call_count == (2 if features == 24 else 0)
    assert_close(found, plain(ids).logits)
    assert torch.equal(*(each.generate(ids, max_new_tokens=2) for each in (model, plain)))


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", cases(["idle", "fused", "normed"], ["idle"]))
def test_a_layer_takes_one_all_reduce_however_many_experts_run(name):
    torch.manual_seed(0)
    layer, *args = LAYERS[name]
    x = torch.randn(4, 9, 12, device=bm.device(), requires_grad=True)
    model = parallelize(layer(*args), tp=2, example_inputs={"x": x}, check_inputs=False)
    model(x)
    with patch.object(collectives, "all_reduce", wraps=collectives.all_reduce) as counted:
        output, _ = model(x)
        assert [call.args[0].numel() for call in counted.call_args_list] == [x.numel()]
        output.sum().backward()
    # The tokens' gradient, the routing's, and that of each parameter that all ranks have.
    assert counted.call_count == {"idle": 3, "fused": 4, "normed": 5}[name]


@on_ranks("hf", 2)
def test_experts_that_are_sharded_by_expert_refuse_a_negative_index():
    x = torch.randn(4, 9, 12, device=bm.device())
    model = parallelize(Routed(Normed), tp=2, example_inputs={"x": x}, check_inputs=False)
    chosen = torch.tensor([[0, -1]], device=bm.device())
    with pytest.raises(ValueError, match="take no negative index"):
        model.experts(x[0, :1], chosen, x[0, :1, :2])


@thorough
@on_ranks("hf", 2)
@pytest.mark.parametrize("is_fused", [True, False])
def test_dropout_inside_experts_leaves_the_ranks_with_one_random_state(is_fused):
    layer = partial(Einsum, 0.5) if is_fused else partial(Loop, 5, partial(MLP, 0.5))
    model = sharded(mixture(layer), tp=2, example_inputs=example())
    assert_experts_are_sharded(model, mixture(layer))
    losses = [mixture_loss(model, models.batch(0)).detach() for _ in range(2)]
    assert losses[0] != losses[1]
    for value in (*losses, torch.rand((), device=bm.device())):
        assert_close(bm.average(value), value)


@thorough
@on_ranks("hf", 2)
def test_a_member_that_is_called_alone_gives_its_full_output():
    plain = mixture(Loop)
    model, x = sharded(plain, tp=2), torch.ones(3, 12, dtype=torch.float64, device=bm.device())
    found, expected = (each.layers[0].experts[1](x) for each in (model, plain))
    assert_close(found, expected)
    (found + expected).sum().backward()
    assert_same_gradients(model, plain)
    with pytest.warns(UserWarning, match="only this rank's features"):
        model.layers[0].experts[1].register_forward_hook(lambda *_: None)


class Warming(Fused):
    def __init__(self):
        super().__init__()
        self.step = 0

    def finish(self, y):
        return y.tanh() if self.step > 10 else y


@thorough
@on_ranks("hf", 2)
def test_a_later_branch_that_needs_the_full_output_is_refused():
    model = sharded(mixture(Routed, Warming, depth=1), tp=2)
    model(**example())
    model.layers[0].experts.step = 11
    with pytest.raises(ValueError, match=r"layers.0.experts: .*'step'"):
        model(**example())


@thorough
@on_ranks("hf", 2)
def test_a_copy_of_a_sharded_model_computes_with_its_own_experts():
    for name in ("stashed", "fused"):
        plain = mixture(*LAYERS[name])
        model = sharded(plain, tp=2)
        copied = copy.deepcopy(model)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        assert_steps_alike(copied, plain, mixture_loss)


@thorough
@on_ranks("hf", 2)
def test_a_mixtral_compiles_to_one_graph():
    plain = zoo.build(ALL["mixtral"], num_hidden_layers=1)
    plain.set_experts_implementation("batched_mm")
    model, graphs = sharded(plain, tp=2), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    for each in (torch.compile(model, backend=counting), plain):
        habits.lm_loss(each, models.batch(0)).backward()
    assert len(graphs) == 1
    assert_same_gradients(model, plain)
