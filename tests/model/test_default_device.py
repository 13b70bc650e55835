"""A default device puts a function mode between a shard and the code that uses it."""

import pytest
import torch
from torch import nn

from backendmap.parallel import parallelize
from tests.support.ranks import on_cpu_ranks


@on_cpu_ranks("hf", 2)
def test_an_initializer_is_refused_a_shard_under_a_default_device():
    model = nn.Sequential(nn.Linear(3, 7), nn.ReLU(), nn.Linear(7, 3))
    model = parallelize(model, tp=2, example_inputs=torch.ones(1, 3))
    with torch.device("cpu"), pytest.raises(RuntimeError, match="An initializer would take"):
        nn.init.xavier_uniform_(model[0].weight)
