"""`redistribute` beside torch's, on the same DTensors and real processes."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from ranks import IS_SIMULATED, can_time, launch
from report import Row, report
from timing import median_seconds
from torch.distributed.tensor import DTensor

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


def on_each_rank(axes: tuple[int, ...]) -> list[Row]:
    mesh, rows = device_mesh(axes), []
    for (source, target), (size, (shape, runs)) in product(MOVES[axes], SIZES.items()):
        torch.manual_seed(0)
        tensor: DTensor = bm.const(torch.randn(shape), Type(None, None, mesh, source), local=False)
        ours = partial(bm.redistribute, tensor.requires_grad_(), mesh, target)
        peer = partial(tensor.redistribute, placements=Placement.from_text(target).to_torch())
        torch.testing.assert_close(ours().to_local(), peer().to_local())
        times = median_seconds([ours, peer], runs)
        unit, scale = ("µs", 1e6) if times[1] < 5e-3 else ("ms", 1e3)
        label = f"`{source}` to `{target}`, {size} / torch"
        rows.append((label, scale * times[0], scale * times[1], unit, 1))
    return rows


def redistribution() -> Iterator[Row]:
    for axes in MOVES:
        ranks = device_mesh(axes).size
        if can_time(ranks):
            yield from launch(on_each_rank, ranks, args=(axes,))[0]


if __name__ == "__main__":
    report(redistribution)
