"""`backendmap inspect`: a model's layers, logical shapes and ties."""

from __future__ import annotations

from collections import Counter
from math import prod
from typing import TYPE_CHECKING, Annotated, Any

import typer

from backendmap.cli import inspect_checkpoint, inspect_layout, output
from backendmap.core.fqn import wildcard_indices
from backendmap.integrations.transformers import meta_model

if TYPE_CHECKING:
    from torch import nn


def inspect(
    model: Annotated[
        str, typer.Argument(help="A name on the Hugging Face hub, a folder, or a checkpoint.")
    ],
    json: output.JsonFlag = False,
    layout: Annotated[
        str | None, typer.Option(metavar="WEIGHT", help="Draw how this weight would be sharded.")
    ] = None,
    mesh: Annotated[
        str | None, typer.Option(help='For --layout: the mesh shape, as "2x4".')
    ] = None,
    placement: Annotated[str | None, typer.Option(help='For --layout: as "S[0], R".')] = None,
    check: Annotated[
        bool, typer.Option("--check", help="For a checkpoint: read all of it, and check it.")
    ] = False,
) -> None:
    """Show a model's layers or a checkpoint's weights, with their shapes and ties."""
    try:
        is_checkpoint = check or inspect_checkpoint.is_checkpoint(model)
    except output.FILE_ERRORS as error:
        output.fail(error)
    if is_checkpoint:
        if layout or mesh or placement:
            output.fail("--layout draws a model's weight. Name a model, not a checkpoint.")
        inspect_checkpoint.show(model, check=check, as_json=json)
        return
    try:
        options = inspect_layout.parse_options(layout, mesh, placement)
    except ValueError as error:
        output.fail(error)
    try:
        built = meta_model.build_meta_model(model)
    except (ImportError, OSError, ValueError) as error:
        output.fail(error)
    except Exception as error:
        output.fail(f"The config of {model} gives no model. {type(error).__name__}: {error}")
    if options is not None:
        inspect_layout.show(built, options, as_json=json)
        return
    report = {"model": model, **_build_report(built)}
    if json:
        output.print_json(report)
    else:
        _print_report(report)


def _build_report(model: nn.Module) -> dict[str, Any]:
    from backendmap.model import traversal
    from backendmap.model.description import describe

    layers = [
        {
            "name": name,
            "kind": description.kind,
            "class": type(layer).__name__,
            "shapes": description.shapes,
        }
        for name, layer in traversal.named_modules(model)
        if (description := describe(layer)).shapes or description.kind != "module"
    ]
    weights = [ref for ref in traversal.tensor_refs(model, aliases=True) if ref.is_parameter]
    return {
        "class": type(model).__name__,
        "backend": traversal.detect(model),
        "parameters": sum(
            prod(ref.piece().shape)
            for ref in traversal.unique_refs(traversal.parameter_refs(model))
        ),
        "kinds": dict(Counter(layer["kind"] for layer in layers)),
        "layers": layers,
        "ties": [[ref.path for ref in tie] for tie in traversal.tied_refs(weights)],
    }


def _print_report(report: dict[str, Any]) -> None:
    output.print_line(
        f"{report['model']}: {report['class']}, {report['parameters']:,} parameters", "bold"
    )
    output.print_line(", ".join(f"{count} {kind}" for kind, count in report["kinds"].items()))
    # Layers that differ only in their index make one row.
    rows = Counter(
        (
            layer["kind"],
            wildcard_indices(layer["name"]),
            layer["class"],
            ", ".join(f"{name} {list(shape)}" for name, shape in layer["shapes"].items()),
        )
        for layer in sorted(report["layers"], key=lambda layer: layer["kind"])
    )
    output.print_table(
        ("kind", "name", "class", "shapes", "count"), ((*r, n) for r, n in rows.items())
    )
    for tied in report["ties"]:
        output.print_line(f"tied: {' = '.join(tied)}")
