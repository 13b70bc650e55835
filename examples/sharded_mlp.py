"""Train a two-layer MLP, annotated in the global view, on a 2 x 2 mesh.

    python examples/sharded_mlp.py [--device cpu]

The batch is sharded along one axis and the hidden features along the other. No size divides
evenly.
"""

import argparse

import torch
from torch.nn import functional

import backendmap as bm
from backendmap.layout import DTensorType, LayoutError, device_mesh, mesh_scope

STEPS = 3

Batch = DTensorType(("batch", "width"), "float64", "mesh[0]", "S[0], R")
Up = DTensorType(("width", "hidden"), "float64", "mesh[0]", "R, S[1]")
Down = DTensorType(("hidden", "width"), "float64", "mesh[0]", "R, S[0]")


@bm.checked
def mlp(x: Batch, up: Up, down: Down) -> Batch:
    hidden = bm.annotate_sharding(functional.gelu(x @ up), "mesh[0]", "S[0], S[1]")
    return bm.annotate_sharding(hidden @ down, "mesh[0]", "S[0], R")


@bm.checked
def misannotated(
    x: Batch, up: DTensorType(("width", "hidden"), None, "mesh[0]", "R, S[0]")
) -> Batch:
    return x @ up


def make_data() -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    shapes = (7, 5), (5, 11), (11, 5)
    return [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]


def compute_loss(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return (mlp(x, up, down) - x).square().mean()


def train_sharded() -> tuple[list[float], list[torch.Tensor], str]:
    with mesh_scope(mesh=[device_mesh((2, 2), range(4), names=("dp", "tp"))]):
        x, up, down = map(bm.const, make_data(), (Batch, Up, Down))
        optimizer = torch.optim.SGD([up.requires_grad_(), down.requires_grad_()], lr=0.01)
        losses = []
        for _ in range(STEPS):
            loss = bm.redistribute(bm.call_global_view(compute_loss, x, up, down), placement="R, R")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        weights = [bm.redistribute(w, placement="R, R").detach().cpu() for w in (up, down)]

        report = f"The weight up:\n{bm.type_of(up).layout()}"
        try:
            bm.call_global_view(misannotated, x, up)
        except LayoutError as error:
            report += f"\nA wrong annotation fails:\n  {error}"
    return losses, weights, report


def train_unsharded() -> tuple[list[float], list[torch.Tensor]]:
    x, up, down = make_data()
    optimizer = torch.optim.SGD([up.requires_grad_(), down.requires_grad_()], lr=0.01)
    losses = []
    for _ in range(STEPS):
        loss = (functional.gelu(x @ up) @ down - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, [up.detach(), down.detach()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="or an accelerator, such as cuda")
    expected = train_unsharded()
    results = bm.launch(train_sharded, 4, device=parser.parse_args().device)
    for losses, weights, _ in results:
        torch.testing.assert_close((losses, weights), expected)
    losses, _, report = results[0]
    print(f"Losses {', '.join(f'{loss:.6f}' for loss in losses)}: each rank matches one process.")
    print(report)


if __name__ == "__main__":
    main()
