import bmtrain as bmt
import model_center.layer as mc
import pytest
import torch

from tests.support.abilities import Published


class TestBmt(Published):
    backend = "bmt"

    def layers(self):
        single = {"dtype": torch.float32}
        for layer in (
            mc.Linear(7, 7, length_scale=True, **single),
            mc.Embedding(5, 7, **single),
            mc.LayerNorm(7, bias=False, **single),
            bmt.Block(mc.Linear(7, 11, bias=True, **single)),
        ):
            bmt.init_parameters(layer)
            yield layer


@pytest.mark.gpu
class TestBmtOnGpus(TestBmt):
    device = "cuda"
