import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backendmap.layout import (
    LayoutError,
    Mesh,
    Placement,
    device_mesh,
    mesh_scope,
    shards_of,
    validate_shards,
)


def ranges(shards):
    return [(shard.shard_offsets[0], shard.shard_sizes[0]) for shard in shards]


def test_a_list_and_a_range_give_one_mesh():
    mesh = device_mesh([2, 2], [4, 5, 6, 7], ["dp", "tp"])
    assert {mesh, pickle.loads(pickle.dumps(mesh))} == {Mesh((2, 2), range(4, 8), ("dp", "tp"))}
    assert (mesh.ndim, mesh.size, mesh.coordinate(6)) == (2, 4, (1, 0))
    assert (str(mesh), 3 in mesh, 4 in mesh) == ("mesh (dp=2, tp=2)", False, True)
    assert dataclasses.replace(mesh, names=None) == device_mesh((2, 2), range(4, 8))
    assert device_mesh((3,)).device_ids == (0, 1, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((2, 2), range(3)), "needs 4 device_ids, found 3"),
        (((2,), range(10**30)), "needs 2 device_ids"),
        (((2,), [1, 1]), "found 1 more than once"),
        (((2,), [0, -1]), "negative"),
        (((0,), []), "1 to 1048576 ranks"),
        (((10**9, 10**9),), "1 to 1048576 ranks"),
        ((2, [0, 1]), "list of integers"),
        (((2, 2), None, ["a", "a"]), "a different name for each of the mesh's 2 axes"),
        (((2, 2), None, "dp"), "a different name"),
    ],
)
def test_a_bad_mesh_is_refused(arguments, message):
    with pytest.raises(LayoutError, match=message):
        device_mesh(*arguments)


def test_a_submesh_runs_through_a_rank():
    mesh = device_mesh((2, 3, 2), range(12), ("dp", "cp", "tp"))
    assert mesh.submesh("cp", 7) == Mesh((3,), [7, 9, 11], ["cp"])
    assert mesh.submesh(["dp", -1], 3) == Mesh((2, 2), [2, 3, 8, 9], ["dp", "tp"])
    for axes, rank, message in [
        ("tq", 0, "mean 'tp'"),
        ([2, 0], 0, "its order"),
        (0, 12, "not in"),
    ]:
        with pytest.raises(LayoutError, match=message):
            mesh.submesh(axes, rank)


@pytest.mark.parametrize(
    "text",
    [
        *("S[0], R, P", "S[0]RP", "s(0) r p", " S[ 0 ] ,R,P, ", "\ufeffS[0],\r\nR,\tP\r\n"),
        *("(S(0), R, P(sum))", "(Shard(dim=0), Replicate(), Partial(sum))"),
    ],
)
def test_every_spelling_reads_the_same(text):
    assert Placement.from_text(text) == Placement([0, "R", "P"])
    assert str(Placement.from_text(text)) == "S[0], R, P"


@given(st.lists(st.integers(-9, 99) | st.sampled_from("RP"), max_size=5))
def test_a_placement_prints_back(entries):
    assert Placement.from_text(str(Placement(entries))).entries == tuple(entries)


@pytest.mark.parametrize(
    "text", ["S", "S[]", "S[0)", "S[x]", "S[1 0]", "S0", "R,,R", "X", "P(max)", "R" * 1001, 0]
)
def test_a_malformed_placement_is_refused(text):
    with pytest.raises(LayoutError, match="placement"):
        Placement.from_text(text)


def test_five_rows_on_four_ranks_leave_one_empty():
    shards = shards_of((5, 3), device_mesh((4,)), Placement.from_text("S[0]"))
    assert ranges(shards) == [(0, 2), (2, 2), (4, 1), (5, 0)]
    validate_shards(shards, (5, 3))


def test_two_axes_on_one_dimension_nest():
    assert ranges(shards_of([7], device_mesh((2, 2)), "S[0], S[-1]")) == [
        (0, 2),
        (2, 2),
        (4, 2),
        (6, 1),
    ]


def test_shards_come_in_rank_order_whatever_the_order_of_the_mesh():
    shards = shards_of([5], device_mesh((3,), [6, 2, 4]), "S[0]")
    assert [shard.rank for shard in shards] == [2, 4, 6]
    assert ranges(shards) == [(2, 2), (4, 1), (0, 2)]


def test_a_placement_that_does_not_fit_gives_both_numbers():
    with pytest.raises(LayoutError, match="shards dimension 2, but the tensor has 2 dimensions"):
        shards_of((4, 4), device_mesh((2,)), "S[2]")
    with pytest.raises(LayoutError, match=r"has 2 entries, but mesh \(2\) has 1 axes"):
        shards_of((4, 4), device_mesh((2,)), "S[0], R")


def test_scopes_nest_and_close():
    def ranks(reference):
        return len(shards_of([9], reference, "R"))

    with mesh_scope(mesh=[device_mesh([2]), device_mesh([3])], tp=device_mesh([4])):
        with mesh_scope(mesh=[device_mesh([5])]):
            assert (ranks("mesh[0]"), ranks("tp")) == (5, 4)
            with pytest.raises(LayoutError, match=r"the mesh 'mesh\[1\]'. Known: tp"):
                ranks("mesh[1]")
        assert (ranks("mesh[0]"), ranks(" mesh [ 1 ]")) == (2, 3)
    with pytest.raises(LayoutError, match="with mesh_scope"):
        ranks("mesh[0]")


def test_a_thread_without_a_scope_sees_the_main_threads():
    with ThreadPoolExecutor(1) as pool:
        with mesh_scope(tp=device_mesh([4])):
            assert len(pool.submit(shards_of, [9], "tp", [0]).result()) == 4
        with pytest.raises(LayoutError, match="No open scope"):
            pool.submit(shards_of, [9], "tp", [0]).result()
