import typing

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from backendmap.layout import DTensor, LayoutError, Placement, device_mesh, mesh_scope
from backendmap.layout.symbolic import Operation, evaluate, format_size, parse_size, solve


def test_a_type_keeps_what_it_was_given_in_one_spelling():
    declared = DTensor(["batch", " 2*n+(1)", "3 * 4", 5], " Torch.FP32", "mesh [0]", "s(0) r")
    assert declared == DTensor(("batch", "2 * n + 1", 12, 5), "float32", "mesh[0]", "S[0], R")
    assert declared.shape == ("batch", "2 * n + 1", 12, 5)
    assert (declared.ndim, declared.placement) == (4, Placement([0, "R"]))
    assert declared.get_symbolic_vars() == {"batch", "n"}


def test_what_is_left_out_is_open():
    assert (DTensor("float16").dtype, DTensor("float16").shape) == ("float16", None)
    assert (DTensor().ndim, DTensor(ndim=2).ndim, DTensor(()).ndim) == (-1, 2, 0)
    assert DTensor().get_symbolic_vars() == set()
    assert DTensor(("in", "out")).get_symbolic_vars() == {"in", "out"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4,), "shape as a list or tuple"),
        (({4},), "shape as a list or tuple"),
        (("n", "float32"), "shape as a list or tuple"),
        (("flaot32",), "Did you mean 'float32'"),
        (([-1],), "negative"),
        (([None],), "use a name"),
        (([4], None, "S[0]"), "found the placement"),
        (([2.0],), "list of integers"),
        ((["1 - 2"],), "negative"),
        ((["1 // 0"],), "not an integer"),
        (([4], None, "mesh[0"), "reference"),
        (([4], None, 2), "Expected a mesh"),
        (([4], None, "mesh[0]", "S[1]"), "dimension 1, but the tensor has 1"),
        (([4], None, device_mesh([2]), "R, R"), "2 entries"),
    ],
)
def test_a_bad_type_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        DTensor(*arguments)


def test_ndim_must_agree_with_the_shape():
    with pytest.raises(ValueError, match="2 dimensions, but ndim is 3"):
        DTensor((1, 2), ndim=3)


@pytest.mark.parametrize(
    "size",
    [
        "print(1)",
        "n.real",
        "9 ** 9 ** 9",
        "n m",
        "2n",
        "",
        "(n",
        "n)",
        "n +",
        "1.5",
        "(" * 199,
        "n" * 201,
    ],
    ids=lambda size: size[:12],
)
def test_a_size_is_parsed_and_never_run(size, capsys):
    with pytest.raises(LayoutError, match="size"):
        DTensor([size])
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("text", "value"),
    [("n - 2 - 1", 4), ("1 + 2 * n", 15), ("(1 + 2) * n", 21), ("n // 2 * 2", 6), ("n % 4", 3)],
)
def test_arithmetic_has_its_usual_order(text, value):
    assert evaluate(parse_size(text), {"n": 7}) == value


def sizes(leaves, signs):
    def operations(inner):
        return st.builds(Operation, st.sampled_from(signs), inner, inner)

    return st.recursive(leaves, operations, max_leaves=6)


@given(sizes(st.integers(0, 9) | st.sampled_from("ab"), ["+", "-", "*", "/", "//", "%"]))
def test_a_size_prints_back(size):
    assert parse_size(format_size(size)) == size


@given(
    st.lists(st.tuples(st.sampled_from("+-*/"), st.integers(1, 4), st.booleans())),
    st.integers(0, 24),
)
def test_one_unknown_is_solved_for(steps, value):
    size = "n"
    for sign, number, first in steps:
        size = Operation(sign, number, size) if first else Operation(sign, size, number)
    try:
        total = evaluate(size, {"n": value})
    except ArithmeticError:
        assume(False)
    assert solve(size, total, {}) == ("n", value)


def test_a_reference_is_looked_up_at_each_use():
    declared = DTensor((6,), None, "mesh[0]", "S[0]")
    for count in (2, 3):
        with mesh_scope(mesh=[device_mesh([count])]):
            assert [shard.shard_sizes for shard in declared.layout()] == [(6 // count,)] * count
    with pytest.raises(LayoutError, match="shape in numbers"):
        DTensor(("n",), None, device_mesh([2]), "R").layout()


def test_a_type_stands_in_typings_own_forms_but_makes_no_tensor():
    declared = DTensor(("+".join("n" * 90),))
    assert declared.get_symbolic_vars() == {"n"}
    assert typing.get_args(typing.Optional[declared]) == (declared, type(None))  # noqa: UP045
    with pytest.raises(TypeError, match="const"):
        declared([1.0])
