import bitsandbytes as bnb
import pytest
import torch

import backendmap as bm
from tests.support.abilities import Published


class TestBitsAndBytes(Published):
    backend = "bitsandbytes"

    def layers(self):
        for layer in (
            bnb.nn.LinearFP4(64, 32),
            bnb.nn.LinearNF4(64, 64, bias=False, quant_storage=torch.bfloat16),
            bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False),
        ):
            yield layer.to(bm.device())


@pytest.mark.gpu
class TestBitsAndBytesOnGpus(TestBitsAndBytes):
    device = "cuda"
    tolerance = 0.05  # There, an 8-bit layer quantises its input too.
