"""DTensor is patched from a global view to the end of its backward pass, and at no other time."""

import pytest
import torch
from torch.distributed.tensor._decompositions import DecompShardingStrategy

import backendmap as bm
from backendmap.layout import DTensorType
from tests.support.placements import world_mesh
from tests.support.ranks import on_ranks


def is_patched():
    return DecompShardingStrategy._get_candidate_placements.__module__.startswith("backendmap.")


def sharded():
    x = torch.arange(6.0, device=bm.device()).requires_grad_()
    return x, bm.redistribute_replica_to_shard(x, world_mesh(), 0)


@on_ranks("hf", 2)
@pytest.mark.parametrize("is_returned", [True, False])
def test_the_patch_covers_the_view_and_its_backward_pass_alone(is_returned):
    seen, kept = [], []

    def kernel(x):
        seen.append(is_patched())
        (y := x * 2).register_hook(lambda _: seen.append(is_patched()))
        kept.append(y.sin().sum())
        return kept[0]

    result = bm.call_global_view(kernel, sharded()[1])
    seen.append(is_patched())
    (result if is_returned else kept[0]).backward()
    assert [*seen, is_patched()] == [True, False, True, False]


@on_ranks("hf", 2)
def test_the_patch_covers_a_loss_that_is_computed_outside_the_view():
    """Two strategies for the backward pass of mish on a partial tensor cost the same."""
    torch.manual_seed(0)
    a, b = (torch.randn(shape, device=bm.device()).requires_grad_() for shape in [(4, 6), (6, 4)])
    left, right = (
        bm.const(full, DTensorType(None, None, world_mesh(), placement), local=False)
        for full, placement in [(a, "S[1]"), (b, "S[0]")]
    )
    result = bm.call_global_view(lambda x: x * 1, left.requires_grad_())
    loss = torch.nn.functional.mish(result @ right).sum()
    assert is_patched()
    loss.backward()
    assert not is_patched()
    torch.nn.functional.mish(a @ b).sum().backward()
    torch.testing.assert_close(left.grad.full_tensor(), a.grad)

    bm.call_global_view(lambda x: x * 1, left)
    assert not is_patched()


@on_ranks("hf", 2)
def test_an_error_takes_the_patch_off():
    def fail(_):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        bm.call_global_view(fail, sharded()[1])
    assert not is_patched()
    x, shard = sharded()
    x.register_hook(fail)
    with pytest.raises(KeyError, match="mine"):
        bm.call_global_view(lambda x: x.sin().sum(), shard).backward()
    assert not is_patched()
