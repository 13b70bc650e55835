"""Kernels in the global and the local view, against the same code on whole tensors."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor as TorchDTensor
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

import backendmap as bm
from backendmap.layout import DTensor, LayoutError, device_mesh, mesh_scope
from tests.support.placements import assert_holds, laid_out, part, whole, world_mesh
from tests.support.processes import ROOT, run
from tests.support.ranks import on_ranks

KINDS = pytest.mark.parametrize("kind", ["local", "torch"])
PLACEMENTS = "S[0], R", "R, S[1]", "R, S[0]"


def on(placement, *shape):
    return DTensor(shape or None, None, "mesh[0]", placement)


def inputs():
    shapes = (5, 4), (4, 7), (7, 3)
    return [(whole(shape, seed) / 99).requires_grad_() for seed, shape in enumerate(shapes)]


def spread(tensors, placements, kind):
    pairs = zip(tensors, placements, strict=True)
    return zip(*(laid_out(t.detach(), world_mesh(), p, kind, True) for t, p in pairs), strict=True)


def mlp(
    x: on("S[0], R", "batch", "d"), up: on("R, S[1]", "d", "h"), down: on("R, S[0]", "h", "out")
) -> on("S[0], P", "batch", "out"):
    return torch.tanh(x @ up) @ down


@on_ranks("hf", 4)
@KINDS
@pytest.mark.parametrize("view", ["call_global_view", "call_local_view"])
def test_an_mlp_trains_like_one_process_in_either_view(view, kind):
    mesh, plain = world_mesh(), inputs()
    leaves, arguments = spread(plain, PLACEMENTS, kind)
    optimizers = [torch.optim.SGD(tensors, lr=0.01) for tensors in (plain, leaves)]
    for _ in range(2):
        expected = mlp(*plain)
        with mesh_scope(mesh=[mesh]):
            result = getattr(bm, view)(bm.checked(mlp), *arguments[:2], down=arguments[2])
        assert isinstance(result, TorchDTensor) == (kind == "torch")
        assert bm.type_of(result) == DTensor((5, 3), "float64", mesh, "S[0], P")
        assert_holds(result, expected, mesh, "S[0], P")
        expected.square().sum().backward()
        bm.redistribute(result, mesh, "R, R").square().sum().backward()
        for leaf, tensor, placement in zip(leaves, plain, PLACEMENTS, strict=True):
            assert_holds(leaf.grad, tensor.grad, mesh, placement)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for leaf, tensor, placement in zip(leaves, plain, PLACEMENTS, strict=True):
        assert_holds(leaf, tensor, mesh, placement)


@on_ranks("hf", 4)
@pytest.mark.parametrize("view", ["call_global_view", "call_local_view"])
def test_a_wrong_argument_is_named_with_both_layouts(view):
    _, arguments = spread(inputs(), ["S[0], R", "R, S[0]", "R, S[0]"], "local")
    message = r'mlp: argument up: expected "R, S\[1\]" on mesh \(dp=2, tp=2\), found "R, S\[0\]"'
    with mesh_scope(mesh=[world_mesh()]), pytest.raises(LayoutError, match=message):
        getattr(bm, view)(mlp, *arguments)


@on_ranks("hf", 4)
def test_whole_arguments_are_sharded_as_annotated_and_get_whole_gradients():
    plain, ours = inputs(), inputs()
    with mesh_scope(mesh=[world_mesh()]):
        result = bm.call_global_view(mlp, *ours, out_type=on("R, S[0]", "batch", 3))
        assert_holds(result, mlp(*plain), world_mesh(), "R, S[0]")
        result.square().sum().backward()
        mlp(*plain).square().sum().backward()
        assert_close([t.grad for t in ours], [t.grad for t in plain])
        with pytest.raises(LayoutError, match=r"argument up: .* but they differ"):
            bm.call_global_view(mlp, ours[0], ours[1] + bm.rank(), ours[2])
        with pytest.raises(LayoutError, match="argument down: expected dimension 0 to be h = 7"):
            bm.call_global_view(mlp, ours[0], ours[1], ours[2][1:])


class Block(nn.Module):
    def __init__(self, annotate):
        super().__init__()
        torch.manual_seed(0)
        self.annotate, self.norm, self.linear = annotate, nn.LayerNorm(4), nn.Linear(4, 7)

    def forward(self, x):
        hidden = self.linear(self.norm(self.annotate(x + 1, "S[0], R")))
        hidden = self.annotate(hidden, "S[0], S[1]") + torch.arange(7, device=x.device)
        return {"loss": hidden.softmax(-1).square().mean(), "rows": hidden.shape[0]}


@on_ranks("hf", 4)
def test_shardings_spread_from_annotations_through_a_plain_module():
    ours = Block(lambda x, placement: bm.annotate_sharding(x, world_mesh(), placement))
    plain, x = Block(lambda x, _: x), whole((5, 4))
    result = bm.call_global_view(ours.to(x), x)
    expected = plain.to(x)(x)
    assert result["rows"] == 5
    assert_close(result["loss"].full_tensor(), expected["loss"])
    result["loss"].backward()
    expected["loss"].backward()
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in plain.parameters()])
    with pytest.raises(LayoutError, match=r"argument x: .* but they differ"):
        bm.call_global_view(ours, x + bm.rank())


@on_ranks("hf", 3)
def test_constants_and_captured_shards_are_whole_in_the_global_view():
    mesh, value = world_mesh(), whole((7, 2))
    rows = DTensor(None, None, mesh, "S[0]")
    captured = bm.const(value, rows)
    result = bm.call_global_view(lambda: (captured * len(captured) + bm.const(value, rows)).sum(0))
    assert_close(result.full_tensor(), 8 * value.sum(0))


@on_ranks("hf", 3)
def test_the_users_own_torch_mesh_is_kept():
    theirs = init_device_mesh(bm.device().type, (3,), mesh_dim_names=("mine",))
    value = whole((7, 2))
    rows = distribute_tensor(value, theirs, [Shard(0)])
    result = bm.call_global_view(
        lambda x: x * bm.annotate_sharding(value, world_mesh(), "S[0]"), rows
    )
    assert result.device_mesh == theirs
    assert_close(result.full_tensor(), value.square())


@on_ranks("hf", 3)
def test_writing_shards_into_an_ordinary_tensor_is_refused():
    def fill(x):
        result = torch.zeros(7, 2)
        result[:] = x
        return result

    rows = laid_out(whole((7, 2)), world_mesh(), "S[0]")[1]
    for kernel in (fill, lambda x: torch.zeros(7, 2).add_(x)):
        with pytest.raises(LayoutError, match="Compute a new tensor"):
            bm.call_global_view(kernel, rows)


@on_ranks("hf", 3)
def test_a_mesh_of_some_ranks_says_what_torch_needs_and_then_works():
    pair, value = device_mesh((2,), [0, 2]), whole((5, 2))
    if bm.rank() in pair:
        rows = laid_out(value, pair, "S[0]")[1]
        with pytest.raises(LayoutError, match=r"torch_mesh\(mesh\) on every rank"):
            bm.call_global_view(torch.neg, rows)
    bm.torch_mesh(pair)
    if bm.rank() in pair:
        assert_close(bm.call_global_view(torch.neg, rows), part(-value, pair, "S[0]"))


@on_ranks("hf", 3)
def test_a_replicated_result_beside_a_sharded_one_counts_once():
    def kernel(x, w):
        # Two of the three ranks have no row, and leave w out of this result.
        return x * w if len(x) else x.new_zeros(0, 2), w.square()

    mesh, plain = world_mesh(), [whole((1, 2)).requires_grad_(), whole((2,), 1).requires_grad_()]
    leaves, arguments = spread(plain, ["S[0]", "R"], "local")
    with mesh_scope(mesh=[mesh]):
        rows, squares = bm.call_local_view(
            kernel,
            *arguments,
            in_types=[on("S[0]", "n", 2), None],
            out_type=(on("S[0]", "n", 2), on("R")),
        )
    (rows.mul_(1).sum() + squares.sum()).backward()
    sum(result.sum() for result in kernel(*plain)).backward()
    assert_holds(leaves[0].grad, plain[0].grad, mesh, "S[0]")
    assert_holds(leaves[1].grad, plain[1].grad, mesh, "R")


@on_ranks("hf", 3)
def test_bare_shards_take_the_declared_types():
    mesh, x, w = world_mesh(), whole((7, 2)), whole((2,), 1).requires_grad_()
    types = {"in_types": [on("S[0]", 7, 2), on("R")], "out_type": on("P")}
    with mesh_scope(mesh=[mesh]):
        total = bm.call_local_view(lambda x, w: (x @ w).sum(), part(x, mesh, "S[0]"), w, **types)
    total.backward()
    assert_holds(total, (x @ w).sum(), mesh, "P")
    assert_close(w.grad, x.sum(0))


@on_ranks("hf", 3)
def test_a_local_kernel_that_cannot_be_right_is_refused():
    rows = laid_out(whole((7, 2)), world_mesh(), "S[0]")[1]
    loose = whole((2,)).requires_grad_()
    trained = laid_out(whole((7, 2)), world_mesh(), "S[0]", requires_grad=True)[1]
    with mesh_scope(mesh=[world_mesh()]):
        for kernel, arguments, out_type, message in [
            (torch.sum, [rows], on("R"), "every result is R along axis 0.*Declare the result P"),
            (torch.neg, [rows], None, "Pass it as out_type"),
            (torch.neg, [rows], on("S[0]"), "does not tell its global size"),
            (torch.neg, [rows], on("S[0]", 7, 3), "result: expected dimension 1 to be 3, found 2"),
            (lambda x: x * loose, [rows], on("S[0]", 7, 2), "but is not an argument"),
            (nn.Linear(2, 2).to(rows), [rows], on("S[0]", 7, 2), "functional_call"),
            (lambda x: (x, x), [trained], (on("S[0]", 7, 2), None), "gradient but no type"),
            (torch.mul, [rows, loose], on("S[0]", 7, 2), "needs a gradient but has no layout"),
        ]:
            with pytest.raises(LayoutError, match=message):
                bm.call_local_view(kernel, *arguments, out_type=out_type)
        # It might be the whole tensor, as in the global view.
        with pytest.raises(LayoutError, match="does not tell its global size"):
            bm.call_local_view(torch.sum, loose, in_types=on("S[0]", "n"), out_type=on("P"))


@on_ranks("hf", 4)
def test_a_local_kernel_runs_inside_the_global_view():
    plain, ours = inputs(), inputs()

    def outer(*tensors):
        pairs = zip(tensors, PLACEMENTS, strict=True)
        placed = [bm.annotate_sharding(tensor, "mesh[0]", text) for tensor, text in pairs]
        return bm.call_local_view(mlp, *placed).square().sum()

    with mesh_scope(mesh=[world_mesh()]):
        bm.call_global_view(outer, *ours).backward()
    mlp(*plain).square().sum().backward()
    assert_close([t.grad for t in ours], [t.grad for t in plain])


@on_ranks("hf", 3)
def test_a_modules_shards_are_dtensors_and_never_taken_for_replicas():
    rows = DTensor(None, None, world_mesh(), "S[0]")
    x, weight, layer = whole((2, 4)), whole((6, 4), 1), nn.Linear(4, 6, bias=False)
    types = {"in_types": [DTensor(None, None, world_mesh(), "R")]}
    layer.weight = nn.Parameter(bm.const(weight, rows))
    with pytest.raises(LayoutError, match=r"local=False.*but they differ"):
        bm.call_global_view(layer, x, **types)
    layer.weight = nn.Parameter(bm.const(weight, rows, local=False))
    assert_close(bm.call_global_view(layer, x, **types).full_tensor(), x @ weight.T)


@on_ranks("hf", 3)
@KINDS
@pytest.mark.parametrize("view", ["call_global_view", "call_local_view"])
def test_changes_in_place_give_the_right_gradient_or_an_error(view, kind):
    mesh, plain = world_mesh(), [whole((5, 2)) / 99, (whole((2, 2), 1) / 99).requires_grad_()]
    x = laid_out(plain[0], mesh, "S[0]", kind)[1]
    leaf, w = laid_out(plain[1].detach(), mesh, "R", kind, requires_grad=True)
    rows = DTensor((5, 2), None, mesh, "S[0]")
    call = partial(
        getattr(bm, view), lambda x, w: {"y": (x @ w).tanh()}, x, w, out_type={"y": rows}
    )
    call()["y"].mul_(3).sum().backward()
    (3 * (plain[0] @ plain[1]).tanh()).sum().backward()
    assert_holds(leaf.grad, plain[1].grad, mesh, "R")
    y = call()["y"]
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_ranks("hf", 3)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_to_an_argument_reaches_the_caller(mode):
    mesh, value = world_mesh(), whole((5, 2))
    rows = DTensor(None, None, mesh, "S[0]")
    with mode():
        shard, copy, turned = bm.const(value, rows), value.clone(), value.T.contiguous().T
        for given, declared in [
            (shard, rows),
            (copy, rows),
            (turned, DTensor(None, None, mesh, "R")),
        ]:
            bm.call_global_view(lambda cache: cache.add_(1), given, in_types=declared)
    assert_close([shard, copy, turned], [part(value + 1, mesh, "S[0]"), value + 1, value + 1])


@on_ranks("hf", 4)
def test_a_slice_of_torchs_mesh_and_a_found_type_serve_as_they_are():
    line = init_device_mesh(bm.device().type, (2, 2), mesh_dim_names=("a", "b"))["b"]
    value = whole((5, 2))
    rows = bm.const(value, DTensor(None, None, line, "S[0]"), local=False)
    again = bm.const(value, bm.type_of(rows), local=False)
    assert_close(
        bm.call_global_view(lambda a, b: (a * b).sum(), rows, again).item(),
        value.square().sum().item(),
    )


def test_the_example_matches_one_process_and_shows_a_wrong_annotation():
    output = run(ROOT / "examples" / "sharded_mlp.py", "--device", "cpu", fork=True).stdout
    assert "matches one process" in output
    assert 'argument up: expected "R, S[0]" on mesh (dp=2, tp=2), found "R, S[1]"' in output
