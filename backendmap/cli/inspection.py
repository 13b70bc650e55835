"""`backendmap inspect`: a model's layers, logical shapes and ties."""

from __future__ import annotations

from collections import Counter
from math import prod
from typing import TYPE_CHECKING, Annotated, Any

import typer

from backendmap.cli import checkpoints, output, skeleton, splitting
from backendmap.core.indices import folded

if TYPE_CHECKING:
    from torch import nn


def inspect(
    model: Annotated[
        str, typer.Argument(help="A name on the Hugging Face hub, a folder, or a checkpoint.")
    ],
    json: output.JsonFlag = False,
    layout: Annotated[
        str | None, typer.Option(metavar="WEIGHT", help="Draw how this weight would be split.")
    ] = None,
    mesh: Annotated[str | None, typer.Option(help='For --layout: its shape, as "2x4".')] = None,
    placement: Annotated[str | None, typer.Option(help='For --layout: as "S[0], R".')] = None,
    check: Annotated[
        bool, typer.Option("--check", help="For a checkpoint: read all of it, and check it.")
    ] = False,
) -> None:
    """Show a model's layers or a checkpoint's weights, with their shapes and ties."""
    try:
        is_stored = check or checkpoints.is_checkpoint(model)
    except output.FILE_FAULTS as error:
        output.fail(error)
    if is_stored:
        if layout or mesh or placement:
            output.fail("--layout draws a model's weight. Name a model, not a checkpoint.")
        checkpoints.show(model, check=check, as_json=json)
        return
    try:
        request = splitting.request(layout, mesh, placement)
    except ValueError as error:
        output.fail(error)
    try:
        built = skeleton.load(model)
    except (ImportError, OSError, ValueError) as error:
        output.fail(error)
    except Exception as error:
        output.fail(f"The config of {model} gives no model. {type(error).__name__}: {error}")
    if request is not None:
        splitting.show(built, request, as_json=json)
        return
    report = {"model": model, **_survey(built)}
    if json:
        output.as_json(report)
    else:
        _show(report)


def _survey(model: nn.Module) -> dict[str, Any]:
    from backendmap.model import tree
    from backendmap.model.description import describe

    layers = [
        {"name": name, "kind": facts.kind, "class": type(layer).__name__, "shapes": facts.shapes}
        for name, layer in tree.modules(model)
        if (facts := describe(layer)).shapes or facts.kind != "module"
    ]
    weights = [slot for slot in tree.tensors(model, aliases=True) if slot.is_parameter]
    return {
        "class": type(model).__name__,
        "backend": tree.detect(model),
        "parameters": sum(prod(s.piece().shape) for s in tree.untied(tree.parameters(model))),
        "kinds": dict(Counter(layer["kind"] for layer in layers)),
        "layers": layers,
        "ties": [[slot.path for slot in tie] for tie in tree.ties(weights)],
    }


def _show(report: dict[str, Any]) -> None:
    output.line(
        f"{report['model']}: {report['class']}, {report['parameters']:,} parameters", "bold"
    )
    output.line(", ".join(f"{count} {kind}" for kind, count in report["kinds"].items()))
    # Layers that differ only in their index make one row.
    rows = Counter(
        (
            layer["kind"],
            folded(layer["name"]),
            layer["class"],
            ", ".join(f"{name} {list(shape)}" for name, shape in layer["shapes"].items()),
        )
        for layer in sorted(report["layers"], key=lambda layer: layer["kind"])
    )
    output.table(("kind", "name", "class", "shapes", "count"), ((*r, n) for r, n in rows.items()))
    for tied in report["ties"]:
        output.line(f"tied: {' = '.join(tied)}")
