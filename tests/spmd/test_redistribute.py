import io
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor as TorchDTensor
from torch.testing import assert_close

import backendmap as bm
from backendmap.distributed import collectives
from backendmap.layout import DTensor, LayoutError, device_mesh, mesh_scope
from tests.support.placements import (
    assert_holds,
    check_every_pair,
    laid_out,
    no_communication,
    part,
    whole,
    world_mesh,
)
from tests.support.ranks import on_ranks

KINDS = pytest.mark.parametrize("kind", ["local", "torch"])


@on_ranks("hf", 3, 4)
@KINDS
@pytest.mark.parametrize(
    "shape", [(7, 5), pytest.param((1, 2), marks=pytest.mark.thorough)], ids=str
)
def test_every_pair_of_placements_gives_the_right_values_and_gradients(shape, kind):
    check_every_pair(world_mesh(), shape, kind)


@on_ranks("hf", 3)
@KINDS
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 4, 5), (300, 301)], ids=str)
def test_other_shapes_do_too(shape, kind):
    check_every_pair(world_mesh(), shape, kind)


@on_ranks("hf", 3, 4)
def test_the_collectives_that_gpus_use_give_the_same():
    with mock.patch.object(collectives, "is_accelerator_group", return_value=True):
        check_every_pair(world_mesh(), (12, 6), "local")


@pytest.mark.thorough
@on_ranks("hf", 4)
@pytest.mark.parametrize(
    "mesh", [device_mesh((2, 2), [3, 0, 1, 2]), device_mesh((2, 1, 2))], ids=repr
)
def test_shuffled_ranks_and_axes_of_one_rank_work(mesh):
    check_every_pair(mesh, (5,), "local")


@on_ranks("hf", 4)
def test_a_mesh_of_some_ranks_needs_only_those():
    pair, value = device_mesh((2,), [1, 3]), whole((5, 2))
    if bm.rank() in pair:
        assert_close(bm.redistribute(laid_out(value, pair, "S[0]")[1], pair, "R"), value)
    else:
        with pytest.raises(LayoutError, match=r"is not in mesh \(2\), of the ranks \(1, 3\)"):
            bm.redistribute_replica_to_shard(value, pair, 0)
    line = world_mesh().submesh("tp", bm.rank())
    for kind in ("local", "torch"):
        assert_holds(
            bm.redistribute(laid_out(value, line, "P", kind)[1], line, "R"), value, line, "R"
        )


@on_ranks("hf", 4)
def test_five_rows_on_four_ranks_gather_whole():
    value = whole((5, 3))
    shard = bm.redistribute_replica_to_shard(value, 4, 0)
    assert len(shard) == [2, 2, 1, 0][bm.rank()]
    assert torch.equal(bm.redistribute(shard, placement="R"), value)


@on_ranks("hf", 3)
@KINDS
def test_one_row_goes_to_columns_and_back(kind):
    mesh, value = world_mesh(), whole((1, 4))
    leaf, rows = laid_out(value, mesh, "S[0]", kind, requires_grad=True)
    back = bm.redistribute(bm.redistribute(rows, mesh, "S[1]"), mesh, "S[0]")
    assert_holds(back, value, mesh, "S[0]")
    back.square().sum().backward()
    assert_holds(leaf.grad, 2 * value, mesh, "S[0]")


@on_ranks("hf", 3)
def test_any_dtype_and_any_strides_move():
    mesh = world_mesh()
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64):
        value = whole((5, 4), dtype=dtype)
        turned = part(value, mesh, "S[1]").T.conj()
        rows = bm.annotate_sharding(turned, mesh, "S[0]", shape=(4, 5))
        found = bm.redistribute(bm.redistribute(rows, mesh, "S[1]"), mesh, "R")
        assert_close(found, value.T.conj(), rtol=0, atol=0)
    for dtype in (torch.int16, torch.int32, torch.float16, torch.complex64):
        for value in (whole((5, 4), dtype=dtype), whole((400, 300), dtype=dtype)):
            for target in ("R", "S[1]"):
                summed = bm.redistribute(laid_out(value, mesh, "P")[1], mesh, target)
                assert_holds(summed, value, mesh, target, rtol=0, atol=0)
    with pytest.raises(LayoutError, match="bool tensor cannot be partial"):
        bm.redistribute(bm.annotate_sharding(value.bool(), mesh, "P"), mesh, "R")


@on_ranks("hf", 3)
def test_a_replica_that_ranks_use_differently_gets_the_sum_of_their_gradients():
    mesh, x, w = world_mesh(), whole((5, 4)).requires_grad_(), whole((4, 7), 1)
    (x @ w).square().sum().backward()
    leaf, rows = laid_out(x.detach(), mesh, "S[0]", requires_grad=True)
    gathered = bm.redistribute(rows, mesh, "R", grad_placement="P")
    (gathered @ part(w, mesh, "S[1]")).square().sum().backward()
    assert_holds(leaf.grad, x.grad, mesh, "S[0]")
    with pytest.raises(LayoutError, match="Change only R to P"):
        bm.redistribute(rows, mesh, "R", grad_placement="S[0]")


@on_ranks("hf", 3)
@KINDS
def test_a_gradient_has_a_gradient_and_a_result_can_change_in_place(kind):
    mesh, value = world_mesh(), whole((5, 4))
    leaf, rows = laid_out(value, mesh, "S[0]", kind, requires_grad=True)
    loss = bm.redistribute(rows, mesh, "R").mul_(2).pow(3).sum()
    (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
    first.sum().backward()
    assert_holds(leaf.grad, 48 * value, mesh, "S[0]")


@on_ranks("hf", 3)
def test_what_torchs_operations_leave_behind_redistributes():
    mesh, value = world_mesh(), whole((6, 4))
    rows = laid_out(value, mesh, "S[0]", "torch")[1]
    assert_holds(bm.redistribute(rows.mean(0), mesh, "S[0]"), value.mean(0), mesh, "S[0]")
    assert_holds(bm.redistribute(rows.amax(0), mesh, "R"), value.amax(0), mesh, "R")
    later = rows.redistribute(placements=bm.layout.Placement(["R"]).to_torch(), async_op=True)
    assert_close(bm.redistribute(later, mesh, "S[1]").full_tensor(), value)


@on_ranks("hf", 4)
@KINDS
def test_a_replica_becomes_a_shard_without_communication(kind):
    mesh, value = world_mesh(), whole((7, 3))
    leaf, rows = laid_out(value, mesh, "S[0], R", kind, requires_grad=True)
    with no_communication():
        shard = bm.redistribute_replica_to_shard(rows, mesh, 0, mesh_axis="tp")
    assert_holds(shard, value, mesh, "S[0], S[0]")
    shard.square().sum().backward()
    assert_holds(leaf.grad, 2 * value, mesh, "S[0], R")
    for source in ("S[1], R", "P, R", "R, S[0]"):
        with pytest.raises(LayoutError, match=r"needs communication.*Use redistribute"):
            bm.redistribute_replica_to_shard(
                laid_out(value, mesh, source, kind)[1], mesh, 0, mesh_axis=0
            )
    with pytest.raises(LayoutError, match="Choose one with mesh_axis"):
        bm.redistribute_replica_to_shard(value, mesh, 0)


@on_ranks("hf", 4)
def test_a_constant_is_each_ranks_own_copy_of_its_part():
    mesh, value = world_mesh(), whole((5, 3))
    with no_communication(), mesh_scope(mesh=[mesh]):
        rows = bm.const(value.tolist(), DTensor(("n", 3), "float64", "mesh[0]", "S[0], P"))
        filled = bm.const(7, DTensor((5, 3), "float64", mesh, "R, S[1]"))
        bm.const(value, DTensor(device_mesh=mesh, placement="R, R")).zero_()
    assert_holds(rows, value, mesh, "S[0], P")
    assert_holds(filled, torch.full_like(value, 7), mesh, "R, S[1]")
    theirs = bm.const(value, DTensor(None, None, mesh, "S[1], S[0]"), local=False)
    assert isinstance(theirs, TorchDTensor)
    assert_close(theirs.full_tensor(), whole((5, 3)))
    with pytest.raises(LayoutError, match="const: expected dimension 1 to be 4, found 3"):
        bm.const(value, DTensor((5, 4), None, mesh, "R, R"))


@on_ranks("hf", 3)
def test_a_layout_is_never_guessed():
    mesh, value = world_mesh(), whole((7, 3))
    leaf, rows = laid_out(value, mesh, "S[0]")
    assert bm.type_of(leaf) is bm.type_of(rows * 2) is None
    for call, message in [
        (lambda: bm.redistribute(rows * 2, mesh, "R"), "no layout.*annotate_sharding"),
        (lambda: bm.annotate_sharding(leaf, mesh, "S[0]"), "does not tell its global size"),
        (lambda: bm.annotate_sharding(value, mesh, "S[0]", shape=(7, 3)), r"holds \d, found 7"),
        (lambda: bm.annotate_sharding(rows, mesh, "R"), r'expected "R".*found "S\[0\]"'),
        (lambda: bm.redistribute(rows, device_mesh((3, 1)), "R, R"), "between meshes"),
        (lambda: bm.redistribute(rows, mesh, "S[2]"), "dimension 2, but the tensor has 2"),
        (lambda: bm.redistribute(rows.unsqueeze_(0), mesh, "R"), "reshaped in place"),
    ]:
        with pytest.raises(LayoutError, match=message):
            call()


def test_a_process_that_is_alone_is_a_mesh_of_one():
    value = whole((3, 2))
    shard = bm.annotate_sharding(value, device_mesh((1, 1)), "S[0], P")
    assert torch.equal(bm.redistribute(shard, placement="R, R"), value)
    with pytest.raises(LayoutError, match="the world has 1 ranks"):
        bm.annotate_sharding(value, device_mesh((2,)), "R")


def test_a_tensor_with_a_layout_saves_as_a_plain_one():
    file = io.BytesIO()
    torch.save(bm.const([1, 2], DTensor(None, None, device_mesh((1,)), "S[0]")), file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).tolist() == [1, 2]
