import deepspeed
import pytest
import torch
from torch import nn

from tests.entry_points.deepspeed.native import engine
from tests.support.abilities import Published


class TestDeepSpeed(Published):
    backend = "deepspeed"

    def layers(self):
        # By default ZeRO keeps small weights gathered.
        yield engine(nn.Linear(7, 7))
        yield engine(nn.Linear(7, 11), zero={"stage3_param_persistence_threshold": 0})
        with deepspeed.zero.Init(dtype=torch.float32):
            embedding = nn.Embedding(5, 7)
        yield engine(embedding, lr=None)


@pytest.mark.gpu
class TestDeepSpeedOnGpus(TestDeepSpeed):
    device = "cuda"
