"""`redistribute` beside torch's, on the same DTensors and real processes."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from ranks import IS_SIMULATED, can_time, launch
from report import Row, report
from timing import median_seconds
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._redistribute import use_min_cost_redistribution_plan

import backendmap as bm
from backendmap.layout import DTensor as Type
from backendmap.layout import Placement, device_mesh

SIZES = {"4 KB": ((32, 32), 300), "16 MB": ((2048, 2048), 21), "16 MB uneven": ((2047, 2049), 21)}
if IS_SIMULATED:
    SIZES = {"4 KB uneven": ((31, 33), 1)}
MOVES = {
    (2,): [
        ("S[0]", "R"),
        ("S[1]", "R"),
        ("S[0]", "S[1]"),
        ("P", "S[0]"),
        ("P", "R"),
        ("R", "S[0]"),
    ],
    (2, 2): [("S[0], S[1]", "R, R"), ("S[0], S[1]", "S[1], S[0]"), ("P, P", "S[0], R")],
}


def make_meshes(axes: tuple[int, ...]) -> dict[str, DeviceMesh]:
    """Return a mesh for each of torch's set-ups, since it caches its plans by mesh."""
    meshes = {}
    for setup in ("default", "flattened", "cheapest") if len(axes) > 1 else ("default",):
        names = [f"{setup}{axis}" for axis in range(len(axes))]
        meshes[setup] = bm.torch_mesh(device_mesh(axes, names=names))
        if setup != "default":
            meshes[setup]._flatten()
    return meshes


def on_each_rank(axes: tuple[int, ...]) -> list[Row]:
    meshes, rows = make_meshes(axes), []
    for (source, target), (size, (shape, runs)) in product(MOVES[axes], SIZES.items()):
        torch.manual_seed(0)
        full, placements = torch.randn(shape), Placement.from_text(target).to_torch()
        local = bm.const(full, Type(None, None, meshes["default"], source))
        given = Placement.from_text(source).to_torch()
        tensors = {
            setup: DTensor.from_local(local, mesh, given, shape=full.shape, stride=full.stride())
            for setup, mesh in meshes.items()
        }
        calls = [partial(bm.redistribute, tensors["default"].requires_grad_(), target)]
        for setup, tensor in tensors.items():
            calls.append(partial(tensor.requires_grad_().redistribute, placements=placements))
            with use_min_cost_redistribution_plan(setup == "cheapest"):
                torch.testing.assert_close(calls[0]().to_local(), calls[-1]().to_local())
        ours, *peers = median_seconds(calls, runs)
        unit, scale = ("µs", 1e6) if min(peers) < 5e-3 else ("ms", 1e3)
        label = f"`{source}` to `{target}`, {size} / torch"
        rows.append((label, scale * ours, scale * min(peers), unit, 1))
    return rows


def redistribution() -> Iterator[Row]:
    for axes in MOVES:
        ranks = device_mesh(axes).size
        if can_time(ranks):
            yield from launch(on_each_rank, ranks, args=(axes,))[0]


if __name__ == "__main__":
    report(redistribution)
