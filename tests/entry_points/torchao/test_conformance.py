import pytest
from torch import nn
from torchao import quantization as ao

import backendmap as bm
from tests.entry_points.torchao.layers import WEIGHT_ONLY, quantized
from tests.support.abilities import Published
from tests.support.accelerator import ACCELERATOR


class TestTorchAo(Published):
    backend = "torchao"

    def layers(self):
        for config in WEIGHT_ONLY.values():
            yield quantized(nn.Linear(16, 16), config).to(bm.device())
        yield quantized(nn.Embedding(13, 8), ao.Int8WeightOnlyConfig()).to(bm.device())


@pytest.mark.gpu
class TestTorchAoOnGpus(TestTorchAo):
    device = ACCELERATOR
