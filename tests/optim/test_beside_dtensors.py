"""torch's own clipping and checkpoints, for a model whose weights are DTensors."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel import parallelize
from tests.support.models import mine
from tests.support.oracle import assert_same_state
from tests.support.ranks import on_cpu_ranks

pytestmark = pytest.mark.thorough
ROWS = torch.linspace(-9, 9, 24, device="cpu").view(4, 6).sin()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5, bias=False), nn.Tanh(), nn.Linear(5, 6, bias=False))


@on_cpu_ranks("hf", 2)
@pytest.mark.parametrize("is_own", [False, True])
def test_torchs_clipping_takes_a_plain_head_that_has_its_own_optimizer(is_own):
    body = fully_shard(mlp()) if is_own else parallelize(mlp(), dp=2)
    model, plain = nn.Sequential(body, mlp()), nn.Sequential(mlp(), mlp())
    optimizers = [bm.optimizer(part, torch.optim.SGD, lr=1.0) for part in model]
    model(mine(ROWS)).square().mean().backward()
    plain(ROWS).square().mean().backward()
    assert_close(*(nn.utils.clip_grad_norm_(each.parameters(), 1e-3) for each in (model, plain)))
    for optimizer in (*optimizers, torch.optim.SGD(plain.parameters(), lr=1.0)):
        optimizer.step()
    assert_same_state(model, plain)


@on_cpu_ranks("hf", 2)
def test_muon_under_the_users_own_fully_shard_resumes_from_torchs_checkpoint(tmp_path):
    def step(model, optimizer):
        model(mine(ROWS)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return bm.full_state_dict(model)

    models = [fully_shard(mlp()) for _ in range(2)]
    first, second = ((model, bm.optimizer(model, torch.optim.Muon, lr=0.1)) for model in models)
    step(*first)
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
    dcp.load(state := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_close(step(*second), step(*first), rtol=0, atol=0)
