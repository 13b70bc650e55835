"""Layouts under BMTrain, which leaves torch.distributed unstarted."""

import bmtrain as bmt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap.layout import DTensor
from tests.support import contract
from tests.support.placements import check_every_pair, laid_out, whole, world_mesh
from tests.support.ranks import on_ranks


@on_ranks("bmt", 2)
def test_a_flat_range_is_shown_as_boxes():
    layout = bm.layout_of(bmt.nn.Linear(3, 5), "weight")
    assert [str(box) for box in layout] == [
        "[0:2, 0:3] on rank:0",
        "[2:3, 0:2] on rank:0",
        "[2:3, 2:3] on rank:1",
        "[3:5, 0:3] on rank:1",
    ]


@on_ranks("bmt", 3)
def test_a_layer_in_one_of_bmtrains_own_blocks_knows_every_ranks_range():
    model, plain = (
        nn.Sequential(*(cls(*sizes, dtype=torch.float64) for sizes in [(7, 37), (37, 2), (2, 2)]))
        for cls in (bmt.nn.Linear, nn.Linear)
    )
    contract.each_rank_alone_knows_the_boxes_of_all(bmt.Block(model), plain)


@on_ranks("bmt", 4, tp_size=2)
def test_local_tensors_redistribute():
    check_every_pair(world_mesh(), (3,), "local")
    assert not torch.distributed.is_initialized()


@on_ranks("bmt", 3)
def test_the_local_view_works_and_the_global_view_says_why_not():
    mesh, value = world_mesh(), whole((7, 2))
    rows = laid_out(value, mesh, "S[0]")[1]
    total = bm.call_local_view(torch.sum, rows, out_type=DTensor((), None, mesh, "P"))
    assert_close(bm.redistribute(total, mesh, "R"), value.sum())
    with pytest.raises(RuntimeError, match="use local tensors and the local view"):
        bm.call_global_view(torch.sum, rows)
