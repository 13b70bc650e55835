import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import backendmap as bm
from tests.support.abilities import Published
from tests.support.accelerator import ACCELERATOR


class TestHf(Published):
    backend = "hf"

    def layers(self):
        mesh = init_device_mesh(self.device, (bm.world_size(),))
        with torch.device(bm.device()):
            layers = [LlamaRMSNorm(7), nn.Linear(7, 7), nn.Embedding(5, 7), nn.Linear(7, 11)]
        yield layers[0]
        yield fully_shard(layers[1], mesh=mesh)
        yield fully_shard(layers[2], mesh=mesh)
        yield parallelize_module(layers[3], mesh, ColwiseParallel())


@pytest.mark.gpu
class TestHfOnGpus(TestHf):
    device = ACCELERATOR
