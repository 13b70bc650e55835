import os
from typing import Annotated
from unittest import mock

import pytest
import torch

import backendmap as bm
from backendmap.layout import DTensor, LayoutError, device_mesh, mesh_scope
from tests.support.placements import laid_out, no_communication, part, whole, world_mesh
from tests.support.processes import python
from tests.support.ranks import on_ranks

ones = torch.ones
VECTOR = DTensor(("n",))


def checking(level):
    return mock.patch.dict(os.environ, BACKENDMAP_CHECK=level)


@bm.checked
def join(twice: DTensor(("2 * n + 1",)), once: DTensor(("n",), "float32")) -> DTensor(("3 * n",)):
    return torch.cat([twice[1:], once[:2]])


def test_symbols_bind_across_arguments_and_the_result():
    assert len(join(ones(5), once=ones(2))) == 6
    for arguments, message in [
        (
            (ones(6), ones(2)),
            r"argument twice: .* 2 \* n \+ 1 = 5, found 6. n is 2 in join: argument once",
        ),
        ((ones(7), ones(3)), r"join: result: expected dimension 0 to be 3 \* n = 9, found 8"),
        ((ones(5), ones(2).double()), "argument once: expected dtype float32, found float64"),
        ((ones(5, 1), ones(2)), "argument twice: expected 1 dimensions, found 2"),
    ]:
        with pytest.raises(LayoutError, match=message):
            join(*arguments)
    with pytest.raises(TypeError, match="argument once: expected a tensor, found list"):
        join(ones(5), [1, 1])


def test_a_symbol_is_solved_for_or_at_least_kept_consistent():
    @bm.checked
    def halve(x: DTensor(("2 * n", "a * b")), y: DTensor(("a * b",))) -> VECTOR:
        return x[::2, 0]

    assert len(halve(ones(4, 6), ones(6))) == 2
    with pytest.raises(LayoutError, match=r"2 \* n in integers, found 5"):
        halve(ones(5, 6), ones(6))
    with pytest.raises(LayoutError, match=r"a \* b, which is 6 in halve: argument x, found 7"):
        halve(ones(4, 6), ones(7))


@pytest.mark.parametrize(
    ("annotation", "good", "bad", "where"),
    [
        (Annotated[torch.Tensor, VECTOR], ones(2), ones(3), "x"),
        (VECTOR | None, None, ones(3), "x"),
        (tuple[int, VECTOR], (1, ones(2)), (1, ones(3)), r"x\[1\]"),
        ((VECTOR, VECTOR), [ones(2)] * 2, [ones(2)], "x: expected 2 values, found 1"),
        (list[VECTOR], [ones(2)] * 3, [ones(2), ones(3)], r"x\[1\]"),
        (dict[str, VECTOR], {"a": ones(2)}, {"a": ones(3)}, r"x\['a'\]"),
    ],
)
def test_types_are_found_inside_other_annotations(annotation, good, bad, where):
    @bm.checked
    def function(first: VECTOR, x: annotation):
        return x

    assert function(ones(2), good) is good
    with pytest.raises((LayoutError, TypeError), match=f"argument {where}"):
        function(ones(2), bad)


def test_methods_defaults_and_starred_parameters_are_checked():
    class Layer(torch.nn.Module):
        @bm.checked
        def forward(self, *xs: VECTOR, mask: VECTOR = None, **more: VECTOR):
            return len(xs)

    assert Layer()(ones(2), ones(2), mask=None, other=ones(2)) == 2
    with pytest.raises(LayoutError, match=r"argument more\['other'\]"):
        Layer()(ones(2), other=ones(3))


def test_an_annotation_that_cannot_be_checked_is_an_error():
    def untyped(x: torch.Tensor): ...
    def odd(x: set[VECTOR]): ...
    def unknown(x: "DTensor((1,), None, nowhere)"): ...  # noqa: F821

    for function, message in [
        (untyped, "no DTensor type"),
        (odd, "Cannot check"),
        (unknown, "nowhere"),
    ]:
        with pytest.raises(TypeError, match=message):
            bm.checked(function)(ones(1))


def test_postponed_annotations_see_local_names_and_skip_absent_ones():
    code = """
        from __future__ import annotations
        from typing import TYPE_CHECKING
        import torch, backendmap as bm
        from backendmap.layout import DTensor

        def make(width):
            Row = DTensor((width,))
            class Layer:
                @bm.checked
                def call(self, x: Row, y: OnlyForTypeCheckers = None) -> Later:
                    return x
            return Layer().call

        call = make(2)
        Later = DTensor("float32")
        call(torch.ones(2))
        for wrong in (torch.ones(3), torch.ones(2).double()):
            try:
                call(wrong)
            except ValueError as error:
                print(str(error).split(": ")[1])
    """
    assert python(code).splitlines() == ["argument x", "result"]


def test_a_mistyped_alias_is_not_passed_over_in_silence():
    def function(x: VECTOR, y: "VECTRO"): ...  # noqa: F821

    with pytest.warns(UserWarning, match="VECTRO is not checked"):
        bm.checked(function)(ones(1), None)


def test_switched_off_it_returns_the_function_itself():
    def function(x: VECTOR): ...

    assert bm.checked(function) is not function
    assert bm.checked(enabled=False)(function) is function
    with checking(" OFF\r"):
        assert bm.checked(function) is bm.checked(collective=True)(function) is function
    with checking("maybe"), pytest.raises(ValueError, match="off, local or collective"):
        bm.checked(function)


@bm.checked
def scale(
    x: DTensor(("rows", "n"), None, "mesh[0]", "S[0], R"),
    w: DTensor(("n",), None, "mesh[0]", "R, S[0]"),
):
    return True


@on_ranks("hf", 4)
@pytest.mark.parametrize("kind", ["local", "torch"])
def test_a_wrong_layout_is_named_beside_the_expected_one(kind):
    mesh = world_mesh()
    x, w = (
        laid_out(whole(s), mesh, p, kind)[1] for s, p in [((5, 3), "S[0], R"), ((3,), "R, S[0]")]
    )
    with mesh_scope(mesh=[mesh]):
        assert scale(x, w)
        message = r'argument x: expected "S\[0\], R" on mesh \(dp=2, tp=2\), found "S\[1\], P"'
        with pytest.raises(LayoutError, match=message):
            scale(bm.redistribute(x, mesh, "S[1], P"), w)
    with mesh_scope(mesh=[device_mesh((4, 1))]), pytest.raises(LayoutError, match="between meshes"):
        scale(x, w)
    with pytest.raises(LayoutError, match="argument x: No open scope"):
        scale(x, w)


@on_ranks("hf", 4)
def test_a_bare_shard_is_checked_against_its_share_of_the_shape():
    mesh = world_mesh()
    x, w = part(whole((5, 3)), mesh, "S[0], R"), whole((3,))
    with mesh_scope(mesh=[mesh]):
        assert scale(x, part(w, mesh, "R, S[0]"))
        with pytest.raises(LayoutError, match=r"n = 3, of which this rank holds [12], found 3"):
            scale(x, w)


@on_ranks("hf", 3)
def test_every_rank_learns_what_no_rank_can_see_alone():
    mesh, value, last = world_mesh(), whole((7, 3)), bm.rank() == 2
    rows = DTensor(("n", "m"), None, mesh, "S[0]")
    mine = part(value, mesh, "S[0]")
    bm.check_across_ranks(value)
    bm.check_across_ranks(mine, rows)
    bm.check_across_ranks(laid_out(value, mesh, "P", "torch")[1])
    sizes = 6 if last else 7
    for tensor, expected, message in [
        (value + last, None, "ranks 0 and 2 have the same values, but they differ"),
        (mine.float() if last else mine, rows, "dtype: rank 0 has float64 and rank 2 has float32"),
        (
            mine[:, 1:] if last else mine,
            rows,
            r"shape. Rank 0 holds \(3, 3\) and rank 2 holds \(1, 2\)",
        ),
        (value.tensor_split(3)[bm.rank()], rows, "torch.chunk"),
        (
            laid_out(value[:sizes], mesh, "S[0]")[1],
            None,
            r"rank 0 has \(7, 3\) and rank 2 has \(6, 3\)",
        ),
        (laid_out(value, mesh, "P" if last else "R")[1], None, 'placement: rank 0 has "R"'),
        (mine, DTensor(("2 * n", 3), None, mesh, "S[0]"), "in integers, found 7"),
        (mine[0] if last else mine, rows, "expected 2 dimensions, found 1"),
    ]:
        with pytest.raises(LayoutError, match=message):
            bm.check_across_ranks(tensor, expected)


@on_ranks("hf", 4)
def test_the_collective_decorator_finds_a_sum_that_is_still_pending():
    mesh = world_mesh()

    def product(
        x: DTensor(("k",), None, mesh, "R, S[0]"), w: DTensor(("k",), None, mesh, "R, S[0]")
    ) -> DTensor((), None, mesh, "R, R"):
        return x @ w

    x = part(whole((5,)), mesh, "R, S[0]")
    bm.checked(product)(x, x)
    strict = bm.checked(collective=True)(product)
    with pytest.raises(LayoutError, match=r"product: result: .* ranks 0 and 1 .* P for axis 1"):
        strict(x, x)
    with pytest.raises(TypeError, match="argument w: expected a tensor"):
        strict(x, None if bm.rank() == 3 else x)


@on_ranks("hf", 3)
def test_the_collective_level_guards_redistribute_and_its_gradient():
    mesh, value, last = world_mesh(), whole((7, 3)), bm.rank() == 2
    _, rows = laid_out(value, mesh, "S[0]", requires_grad=True)
    with checking("collective"):
        with pytest.raises(ValueError, match="differ in redistribute"):
            bm.redistribute(rows, mesh, "S[1]" if last else "R")
        with pytest.raises(LayoutError, match="no layout"):
            bm.redistribute(rows * 1 if last else rows, mesh, "R")
        (bm.redistribute(rows, mesh, "R", grad_placement="P") * bm.rank()).sum().backward()
        for replica in (
            bm.redistribute(rows, "R"),
            bm.annotate_sharding(value.clone().requires_grad_(), mesh, "R"),
            bm.call_global_view(torch.sum, rows),
        ):
            with pytest.raises(LayoutError, match="grad_placement"):
                (replica * bm.rank()).sum().backward()
        with no_communication():
            bm.checked(join.__wrapped__)(ones(5), ones(2))
