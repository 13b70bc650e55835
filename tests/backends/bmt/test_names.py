import shutil
from pathlib import Path

import bmtrain as bmt
import pytest
import torch
from model_center import layer as mc
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import backendmap as bm
from tests.support.processes import python
from tests.support.ranks import on_ranks
from tests.support.same_mlp import same_mlp


def test_load_gives_the_real_classes():
    assert dict(bm.BackendMapping("bmt")) == {
        "linear": mc.Linear,
        "layer_norm": mc.LayerNorm,
        "module": bmt.DistributedModule,
        "parameter": bmt.DistributedParameter,
        "embedding": mc.Embedding,
        "rms_norm": mc.LayerNorm,
    }


def test_a_missing_shared_library_is_not_called_a_missing_package(tmp_path):
    source = Path(bmt.__file__).parent
    shutil.copytree(source, tmp_path / "bmtrain", ignore=shutil.ignore_patterns("*.so"))
    code = """
        import backendmap as bm
        try:
            bm.BackendMapping("bmt").load("linear")
        except bm.BackendImportError as error:
            assert isinstance(error.__cause__, ImportError)
            print(error)
    """
    message = python(code, [tmp_path])
    assert "bmtrain is installed but failed to import" in message
    assert "install bmtrain" not in message


@on_ranks("bmt", 2)
def test_one_rank_alone_can_check_every_class():
    cases = [
        (mc.Linear(2, 3), "linear"),
        (bmt.nn.Linear(2, 3), "linear"),
        (bmt.BMTrainModelWrapper(nn.Linear(2, 3)), "linear"),
        (bmt.BMTrainModelWrapper(Conv1D(3, 2)), "linear"),
        (bm.convert(nn.Embedding(2, 3), to="bmt"), "embedding"),
        (mc.Embedding(2, 3), "embedding"),
        (mc.LayerNorm(3), "layer_norm"),
        (mc.LayerNorm(3, bias=False), "rms_norm"),
        (bmt.Block(mc.FeedForward(2, 3)), "module"),
        (bmt.DistributedParameter(torch.ones(3)), "parameter"),
    ]
    mapping = bm.BackendMapping("bmt")
    for obj, kind in cases * 2 if bm.rank() == 0 else ():
        expected = {kind} if kind == "parameter" else {kind, "module"}
        assert {k for k in mapping if mapping.check_type(obj, k)} == expected
        assert (mapping.kind_of(obj), bm.kind_of(obj), bm.detect(obj)) == (kind, kind, "bmt")
    wrapped = cases[2][0]
    assert bm.BackendMapping("hf").check_type(wrapped, "linear")
    assert bm.describe(wrapped).backend == "bmt"


@on_ranks("bmt", 2)
@pytest.mark.parametrize(
    ("kind", "arguments", "native"),
    [
        ("linear", {"in_features": 5, "out_features": 3}, True),
        ("linear", {"in_features": 5, "out_features": 3, "bias": False}, True),
        ("linear", {"in_features": 5, "out_features": 3, "dtype": torch.float64}, True),
        ("embedding", {"num_embeddings": 5, "embedding_dim": 3, "padding_idx": 1}, True),
        ("layer_norm", {"normalized_shape": 5, "eps": 0.1}, True),
        ("layer_norm", {"normalized_shape": 5, "bias": False}, False),
        ("layer_norm", {"normalized_shape": (2, 5)}, False),
        ("rms_norm", {"normalized_shape": 5}, True),
    ],
)
def test_build_gives_the_same_layer_as_on_hf(kind, arguments, native):
    built = []
    for backend in ("hf", "bmt"):
        torch.manual_seed(0)
        built.append(bm.BackendMapping(backend).build(kind, **arguments))
    plain, layer = built[0].to(bm.device()), built[1]
    assert (type(layer) is bm.BackendMapping("bmt").load(kind)) == native
    assert (bm.describe(layer).kind, bm.describe(layer).backend) == (kind, "bmt")
    x = torch.arange(5) if kind == "embedding" else torch.randn(2, 5, dtype=plain.weight.dtype)
    assert_close(layer(x.to(bm.device())), plain(x.to(bm.device())))


def test_the_example_builds_the_same_mlp():
    error, chosen = same_mlp("bmt")
    assert (error < 1e-5, chosen) == (True, ["bmt.model_center"] * 2)
