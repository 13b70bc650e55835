"""Sharded layers under torch.compile, against the unsharded model."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap import adapters
from backendmap.distributed import collectives
from backendmap.parallel import parallelize
from tests.support import adapted, handwritten, models
from tests.support.oracle import assert_same_gradients
from tests.support.pairs import of_all
from tests.support.ranks import on_ranks

BACKENDS = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)]
)


@pytest.mark.thorough
@on_ranks("hf", 3)
@BACKENDS
def test_a_llama_with_adapters_is_one_graph_behind_the_check_of_its_inputs(backend):
    """Its heads, features and vocabulary are uneven, and its KV head is replicated."""
    plain = adapted.add_lora(models.transformer("llama").train(), ["linear", "embedding"])
    adapted.stirred(adapters.add_bitfit(plain))
    model, graphs = parallelize(copy.deepcopy(plain), tp=3), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=counting)
    for each in (compiled, plain):
        models.transformer_loss(each, models.batch(0)).backward()
    assert len(graphs) == 1
    assert_same_gradients(model, plain)
    with pytest.raises(ValueError, match="different inputs"):
        models.transformer_loss(compiled, models.batch(bm.rank()))


class Gated(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.gate, self.up = (nn.Linear(handwritten.WIDTH, width) for _ in range(2))
        self.down, self.dropout = nn.Linear(width, handwritten.WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        return self.down(self.dropout(self.gate(x).sigmoid() * self.up(x)))


def gated(*options, lora=False):
    torch.compiler.reset()
    plain = handwritten.model(lambda: Gated(*options), vocabulary=54)
    if lora:
        adapted.stirred(adapted.add_lora(plain, ["up", "down"]))
    model = parallelize(copy.deepcopy(plain), tp=2, example_inputs={"ids": models.batch(0)})
    x = torch.ones(3, handwritten.WIDTH, dtype=torch.float64, device=bm.device())
    return model.layers[0], plain.layers[0], x.requires_grad_()


@on_ranks("hf", 2)
def test_a_compiled_block_has_one_reduction_in_each_direction():
    block, _, x = gated(7)
    with patch.object(collectives, "all_reduce", wraps=collectives.all_reduce) as summed:
        torch.compile(block, backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert summed.call_count == 2


@on_ranks("hf", 2)
@BACKENDS
@pytest.mark.parametrize("width", [8, 7])
def test_an_activation_checkpoint_is_in_the_graph_if_the_shards_are_even(width, backend):
    block, plain, x = gated(width, lora=True)

    def run(x):
        return checkpoint(block, x, use_reentrant=False)

    found = torch.compile(run, backend=backend, fullgraph=width == 8)(x)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, plain(x))))


@on_ranks("hf", 2)
def test_dropout_among_the_features_keeps_the_ranks_in_step():
    block, _, x = gated(7, 0.5)
    torch.compile(block, backend="aot_eager")(x)
    assert_close(*of_all(torch.rand(3, device=bm.device())), rtol=0, atol=0)


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", ["from_input_shape", "grouped"])
def test_a_block_that_needs_its_hooks_gives_the_same_gradients(name):
    torch.compiler.reset()
    plain = handwritten.model(name)
    model = parallelize(copy.deepcopy(plain), tp=2, example_inputs={"ids": models.batch(0)})
    for each in (torch.compile(model, backend="aot_eager"), plain):
        models.net_loss(each, models.batch(0)).backward()
    assert_same_gradients(model, plain)


@on_ranks("hf", 2)
@pytest.mark.parametrize("is_early", [pytest.param(True, marks=pytest.mark.thorough), False])
@pytest.mark.parametrize(
    "options",
    [{"dp": 2}, pytest.param({"tp": 2, "precision": "bf16-mixed"}, marks=pytest.mark.thorough)],
    ids=["dp", "precision"],
)
def test_a_model_can_be_compiled_in_place_before_or_after_parallelize(options, is_early):
    torch.compiler.reset()
    torch.manual_seed(0)
    plain, graphs = nn.Sequential(nn.Linear(4, 7), nn.GELU(), nn.Linear(7, 4)).to(bm.device()), []
    model, x = copy.deepcopy(plain), torch.ones(3, 4, device=bm.device())

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    if is_early:
        model.compile(backend=counting)
    model = parallelize(model, **options)
    if not is_early:
        model.compile(backend=counting)
    found, uncompiled = model(x), parallelize(copy.deepcopy(plain), **options)
    assert graphs
    assert_close(found, uncompiled(x), rtol=0, atol=0)
    if "dp" in options:
        for output in (found, plain(x)):
            output.square().sum().backward()
        assert_close(model[0].weight.grad.full_tensor(), plain[0].weight.grad)
    assert_close(bm.convert(model, to="hf")(x), plain(x))
