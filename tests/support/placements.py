"""The oracle of layouts: cutting a whole tensor by hand, in one process."""

from contextlib import contextmanager
from functools import cache
from itertools import product
from math import prod

import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap.layout import device_mesh

# For each number of ranks, the factors of their terms. They add up to 1.
TERMS = {1: [1], 2: [2, -1], 3: [-4, 2, 3]}


@cache
def world_mesh():
    """(3,) on 3 ranks, and (2, 2) on 4."""
    size = bm.world_size()
    return device_mesh((2, 2), names=("dp", "tp")) if size == 4 else device_mesh((size,))


def all_placements(mesh, ndim):
    entries = ["R", "P", *(f"S[{dim}]" for dim in range(ndim))]
    return [", ".join(chosen) for chosen in product(entries, repeat=mesh.ndim)]


def whole(shape, seed=0, dtype=torch.float64):
    """Small whole numbers, so that every sum is exact."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-99, 99, shape, generator=generator).to(bm.device(), dtype)


def part(tensor, mesh, placement, rank=None):
    """What a rank holds. Along P, ranks get different terms that add up to the tensor."""
    position = mesh.device_ids.index(bm.rank() if rank is None else rank)
    for axis, entry in enumerate(placement.split(", ")):
        count = mesh.shape[axis]
        here = position // prod(mesh.shape[axis + 1 :]) % count
        if entry == "P":
            tensor = tensor * TERMS[count][here]
        elif entry != "R":
            dim = int(entry[2])
            chunks = tensor.chunk(count, dim)
            tensor = chunks[here] if here < len(chunks) else tensor.narrow(dim, 0, 0)
    return tensor.clone()


def laid_out(tensor, mesh, placement, kind="local", requires_grad=False):
    """Return the leaf that gets the gradient, and the tensor with its layout."""
    mine = part(tensor, mesh, placement)
    if kind == "local":
        leaf = mine.requires_grad_(requires_grad)
        return leaf, bm.annotate_sharding(leaf, mesh, placement, shape=tensor.shape)
    from torch.distributed.tensor import DTensor

    placements = bm.layout.Placement.from_text(placement).to_torch()
    leaf = DTensor.from_local(
        mine, bm.torch_mesh(mesh), placements, shape=tensor.shape, stride=tensor.stride()
    ).requires_grad_(requires_grad)
    return leaf, leaf


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def without_sums(placement):
    return placement.replace("P", "R")


def assert_holds(tensor, expected, mesh, placement, **tolerance):
    """Along P only the sum is defined, so add up the ranks' terms first."""
    found = local(tensor).detach()
    pending = [axis for axis, entry in enumerate(placement.split(", ")) if entry == "P"]
    if pending:
        # Through the world's own all-reduce, on which redistribute does not stand.
        table = found.new_zeros(bm.world_size(), expected.numel())
        table[bm.rank(), : found.numel()] = found.flatten()
        table = (bm.average(table * 12) * bm.world_size() / 12).to(found.dtype)
        terms = table[list(mesh.submesh(pending, bm.rank()).device_ids), : found.numel()]
        found = terms.sum(0).view(found.shape)
    mine = part(expected.detach(), mesh, without_sums(placement))
    assert_close(found, mine, msg=lambda text: f"{placement}: {text}", **tolerance)


def check_every_pair(mesh, shape, kind):
    value, gradient = whole(shape), whole(shape, seed=1)
    for source, target in product(all_placements(mesh, len(shape)), repeat=2):
        leaf, tensor = laid_out(value, mesh, source, kind, requires_grad=True)
        result = bm.redistribute(tensor, mesh, target)
        assert bm.type_of(result) == bm.layout.DTensor(shape, "float64", mesh, target)
        assert_holds(result, value, mesh, target, rtol=0, atol=0)
        if result is not leaf:  # That would test only torch, whose 2.11 replicates the gradient.
            result.backward(laid_out(gradient, mesh, without_sums(target), kind)[0])
            assert_holds(leaf.grad, gradient, mesh, without_sums(source), rtol=0, atol=0)
        assert torch.equal(local(leaf), part(value, mesh, source)), "The input was changed."


@contextmanager
def no_communication():
    """The other ranks make no call meanwhile, so a collective would fail at the timeout."""
    for turn in range(bm.world_size()):
        if turn == bm.rank():
            yield
        bm.average(0.0)
