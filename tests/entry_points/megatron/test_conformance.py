import pytest
import torch

import backendmap as bm
from tests.entry_points.megatron import native
from tests.support.abilities import Published


class TestMegatron(Published):
    backend = "megatron"

    def options(self, world_size):
        return {"tp_size": world_size}

    def share(self, batch):
        return native.data_parallel_share(batch)

    def layers(self):
        yield native.column(12, 12)
        yield native.column(7, 12, skip_bias_add=True)
        yield native.column(7, 24, stride=2, skip_bias_add=True)
        yield native.column(7, 18, stride=3, bias=False)
        yield native.row(12, 12, skip_bias_add=True)
        yield native.row(24, 7, stride=2)
        yield native.row(12, 7, input_is_parallel=False, bias=False)
        yield native.embedding(12, 7)

    def call(self, layer, x):
        if getattr(layer, "input_is_parallel", False):
            runs = x.chunk(layer.weight.partition_stride, -1)
            x = torch.cat([run.chunk(bm.world_size(), -1)[bm.rank()] for run in runs], -1)
        return layer(x)


@pytest.mark.gpu
class TestMegatronOnGpus(TestMegatron):
    device = "cuda"

    def layers(self):
        yield from super().layers()
        yield native.column(7, 12, gather_output=True)
