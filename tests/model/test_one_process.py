"""The logical model in one process, with no backend started."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import backendmap as bm
from backendmap.layout import Layout, ShardMetadata
from tests.support import contract, models
from tests.support.oracle import assert_same_state


@pytest.mark.parametrize("check", contract.CHECKS)
def test_a_native_model(check):
    check(models.net(), models.net())


@pytest.mark.parametrize("check", contract.CHECKS)
def test_a_model_in_torchs_wrappers(check):
    model = models.net()
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    check(torch.compile(model, backend="eager"), models.net())


def test_conv1d_reads_and_writes_as_out_by_in():
    layer = Conv1D(nf=3, nx=2)
    info = bm.describe(layer)
    assert (info.kind, info.in_features, info.out_features, info.bias) == ("linear", 2, 3, True)
    weight = torch.arange(6.0).view(3, 2)
    bm.write(layer, "weight", weight)
    assert_close(bm.read(layer, "weight"), weight)
    assert layer(torch.tensor([[1.0, 10.0]])).tolist() == [[10, 32, 54]]


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_the_full_state_is_the_native_models_own(name):
    assert_same_state(models.transformer(name), models.transformer(name))


def test_describe_gives_the_sizes_of_each_kind():
    embedding, norm = bm.describe(nn.Embedding(5, 3)), bm.describe(nn.LayerNorm(4, eps=0.1))
    assert (embedding.num_embeddings, embedding.embedding_dim, embedding.bias) == (5, 3, False)
    assert (norm.normalized_shape, norm.eps, norm.backend) == ((4,), 0.1, "hf")
    assert bm.describe(nn.LayerNorm(4, elementwise_affine=False)).normalized_shape == (4,)
    assert bm.describe(nn.Linear(2, 3, device="meta", dtype=torch.half)).dtype == torch.half
    assert bm.describe(nn.utils.parametrizations.weight_norm(nn.Linear(2, 3))).in_features == 2


def test_values_may_come_from_the_model_itself():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    first, second = (layer.weight.detach().clone() for layer in model)
    bm.load_full_state_dict(model, {"0.weight": model[1].weight, "1.weight": model[0].weight})
    bm.write(model[0], "weight", model[0].weight.T)
    assert_close([model[0].weight, model[1].weight], [second.T, first])


def test_a_module_used_twice_is_found_once_and_saved_under_both_names():
    layer = nn.Linear(2, 2)
    model = nn.Sequential(layer, layer)
    assert bm.find(model, "linear") == [("0", layer)]
    assert_same_state(model, model)


def test_a_module_that_contains_itself_is_an_error_not_a_hang():
    model = nn.Sequential(nn.Sequential())
    model[0].append(model)
    with pytest.raises(ValueError, match="contains itself"):
        bm.full_state_dict(model)


def test_find_walks_a_model_deeper_than_the_recursion_limit():
    model = nn.Linear(1, 1)
    for _ in range(2000):
        model = nn.Sequential(model)
    assert [name.count(".") for name, _ in bm.find(model, "linear")] == [1999]


def test_extra_state_travels_too():
    class Counting(nn.Module):
        count = 0

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    model = nn.Sequential(Counting())
    bm.load_full_state_dict(model, {"0._extra_state": 3})
    assert bm.full_state_dict(model) == {"0._extra_state": 3}


def test_without_strict_a_part_of_a_state_loads():
    layer = nn.Linear(1, 1)
    bm.load_full_state_dict(layer, {"bias": torch.tensor([2]), "other": 1}, strict=False)
    assert layer.bias.tolist() == [2.0]


def test_an_expanded_buffer_is_refused_before_anything_changes():
    layer = nn.Linear(1, 1, bias=False)
    layer.register_buffer("rows", torch.ones(1).expand(3))
    before = layer.weight.item()
    with pytest.raises(ValueError, match="rows is an expanded tensor"):
        bm.load_full_state_dict(layer, {"weight": torch.full((1, 1), 5.0), "rows": torch.rand(3)})
    assert layer.weight.item() == before


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float8_e4m3fn])
def test_narrow_values_are_cast_to_the_weight(dtype):
    layer, ones = nn.Linear(1, 1), torch.ones(1, 1).to(dtype)
    bm.write(layer, "weight", ones)
    bm.load_full_state_dict(layer, {"bias": ones[0]}, strict=False)
    assert layer.weight.item() == layer.bias.item() == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bm.read(nn.Linear(1, 1, bias=False), "bias"), KeyError, "Known: weight"),
        (lambda: bm.read(models.net(), "layer.0.up.weight"), KeyError, "Did you mean 'layers'"),
        (lambda: bm.read(nn.Linear(1, 1, device="meta")), ValueError, "meta device"),
        (
            lambda: bm.write(nn.Linear(1, 1, device="meta"), "bias", torch.ones(1)),
            ValueError,
            "meta",
        ),
        (lambda: bm.write(nn.Linear(1, 2), "bias", torch.ones(1)), ValueError, "expected shape"),
        (lambda: bm.write(nn.Linear(1, 1), "bias", torch.ones(1) * 1j), TypeError, "cannot hold"),
        (lambda: bm.describe(nn.LazyLinear(2)), ValueError, "Run the lazy module"),
        (lambda: bm.describe("linear"), TypeError, "Expected a torch.nn.Module"),
        (lambda: bm.find(nn.ReLU(), "Linear"), KeyError, "Did you mean 'linear'"),
        (lambda: bm.convert(nn.ReLU(), to="torch"), ValueError, "Unknown backend"),
        (lambda: bm.convert(nn.ReLU(), to="hf", blocks=False), TypeError, "no options"),
        (lambda: bm.clip_grad_norm_(nn.Linear(1, 1), -1), ValueError, "max_norm >= 0"),
        (
            lambda: bm.optimizer(nn.ReLU(), torch.optim.SGD, params=nn.Linear(1, 1).parameters()),
            ValueError,
            "not in the model",
        ),
        (
            lambda: bm.optimizer(nn.ReLU(), torch.optim.SGD(nn.Linear(1, 1).parameters())),
            TypeError,
            r"found an instance.*optimizer\(model, SGD, ",
        ),
        (lambda: bm.optimizer(nn.ReLU(), "adamw"), TypeError, "found 'adamw'. Pass the class"),
        (lambda: bm.clip_grad_norm_(nn.ReLU().parameters(), 1), TypeError, "the model itself"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_layout_of_a_conv1d_is_that_of_what_read_gives():
    layout = bm.layout_of(Conv1D(nf=3, nx=2))
    assert layout == Layout((3, 2), [ShardMetadata((0, 0), (3, 2), "rank:0")])


def test_a_piece_made_of_a_parameters_own_views_can_be_written():
    weight = nn.Parameter(torch.zeros(3, 2))
    piece = bm.plugin.Piece(weight, (2, 2), [(ShardMetadata((0, 0), (2, 2)), weight[:-1].T)])
    piece.parts[0][1].copy_(torch.tensor([[1.0, 2], [3, 4]]))
    assert weight.tolist() == [[1, 3], [2, 4], [0, 0]]
