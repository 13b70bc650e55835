"""`backendmap convert`: convert a checkpoint to another format."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from rich import progress
from rich.console import Console

from backendmap.cli import output
from backendmap.core.byte_sizes import parse_bytes
from backendmap.core.messages import format_choices
from backendmap.core.paths import as_path_or_url

if TYPE_CHECKING:
    from backendmap.checkpoint.io.lazy_tensor import LazyTensor
    from backendmap.checkpoint.state import Checkpoint


def convert(
    source: Annotated[str, typer.Argument(help="A checkpoint or its URL. Its format is detected.")],
    target: Annotated[str, typer.Argument(help="A path or URL that does not exist yet.")],
    to: Annotated[
        str | None,
        typer.Option(
            help="backendmap, huggingface, dcp or pt. Default: pt for *.pt, else backendmap."
        ),
    ] = None,
    max_shard_size: Annotated[
        str, typer.Option(help="For huggingface: the largest file size.")
    ] = "5GB",
    key: Annotated[
        str | None, typer.Option(help="For dcp and pt: where the weights are, as in train.model.")
    ] = None,
    json: output.JsonFlag = False,
) -> None:
    """Convert a checkpoint to another format, one tensor at a time."""
    try:
        from backendmap.checkpoint.reading import index_path
        from backendmap.checkpoint.retrying import retry_if_replaced

        target_format, shard_bytes = (
            _parse_format(to, target),
            parse_bytes(max_shard_size, "--max-shard-size"),
        )
        checkpoint, dropped, size = retry_if_replaced(
            index_path(as_path_or_url(source)),
            partial(_open_and_convert, source, key, target, target_format, shard_bytes),
        )
    except output.FILE_ERRORS as error:
        output.fail(error)
    count = len(checkpoint.weights)
    if json:
        summary = {"from": checkpoint.format, "to": target_format, "weights": count, "bytes": size}
        notes = {"left_out": dropped, "remarks": checkpoint.remarks}
        output.print_json({"source": source, "target": target, **summary, **notes})
        return
    output.print_line(
        f"Wrote {count} weights, {size:,} bytes in all, to {target} as {target_format}."
    )
    for remark in checkpoint.remarks:
        output.print_line(remark, "yellow")
    if dropped:
        output.print_line(f"That format has no place for {' or '.join(dropped)}.", "yellow")
    if target_format == "huggingface" and not checkpoint.documents:
        output.print_line("The source has no config.json. Add the model's, for from_pretrained().")


def _open_and_convert(
    source: str, key: str | None, target: str, target_format: str, shard_bytes: int
) -> tuple[Checkpoint[LazyTensor], list[str], int]:
    """Return what has been written, the names of what was left out, and the tensors' size."""
    from backendmap.checkpoint import reading
    from backendmap.checkpoint.formats.convert import convert, drop_unsupported, total_bytes

    checkpoint, dropped = drop_unsupported(
        target_format, reading.open_checkpoint(source, pickles=True, key=key)
    )
    if key is not None and checkpoint.format not in ("dcp", "pt"):
        raise ValueError(f"{source} holds only one model. Leave out --key.")
    size = total_bytes(checkpoint)
    with _make_progress_bar() as bar:
        advance = partial(bar.advance, bar.add_task("Converting", total=size))
        path = as_path_or_url(target)
        convert(checkpoint, path, target_format, shard_bytes=shard_bytes, advance=advance)
    return checkpoint, dropped, size


def _make_progress_bar() -> progress.Progress:
    columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn())
    return progress.Progress(*columns, console=Console(stderr=True))


def _parse_format(given: str | None, target: str) -> str:
    from backendmap.checkpoint.formats import huggingface, pt
    from backendmap.checkpoint.formats.convert import FORMATS

    if given is None and target.lower().endswith(".safetensors"):
        raise ValueError("The target is a folder. For one model.safetensors in it, pass --to hf.")
    if given is None:
        return pt.FORMAT if target.lower().endswith(pt.SUFFIXES) else FORMATS[0]
    name = given.strip().lower()
    name = next((module.FORMAT for module in (huggingface, pt) if name in module.OTHER_NAMES), name)
    if name not in FORMATS:
        raise ValueError(f"Unknown format {given!r:.40}. {format_choices(name, list(FORMATS))}")
    return name
