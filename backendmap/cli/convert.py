"""`backendmap convert`: a checkpoint in another format."""

from __future__ import annotations

import re
from typing import Annotated

import typer
from rich import progress
from rich.console import Console

from backendmap.cli import output
from backendmap.core.messages import format_choices

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


def convert(
    source: Annotated[str, typer.Argument(help="A checkpoint. Its files tell its format.")],
    target: Annotated[str, typer.Argument(help="A path that does not exist yet.")],
    to: Annotated[
        str | None,
        typer.Option(
            help="backendmap, huggingface, dcp or pt. Default: pt for *.pt, else the first."
        ),
    ] = None,
    max_shard_size: Annotated[str, typer.Option(help="For huggingface: of one file.")] = "5GB",
    key: Annotated[
        str | None, typer.Option(help="For dcp and pt: where the weights are, as in train.model.")
    ] = None,
    json: output.JsonFlag = False,
) -> None:
    """Convert a checkpoint to another format, one tensor at a time."""
    try:
        from backendmap.checkpoint import reading
        from backendmap.checkpoint.formats.convert import convert, drop_unsupported, total_bytes
        from backendmap.checkpoint.io.atomic import as_path

        form, shard_bytes = _format(to, target), _size(max_shard_size)
        contents, lost = drop_unsupported(
            form, reading.open_checkpoint(source, pickles=True, key=key)
        )
        if key is not None and contents.format not in ("dcp", "pt"):
            raise ValueError(f"{source} holds only one model. Leave out --key.")
        size = total_bytes(contents)
        with _bar() as bar:
            task = bar.add_task("Converting", total=size)
            convert(
                contents,
                as_path(target),
                form,
                shard_bytes=shard_bytes,
                advance=lambda count: bar.advance(task, count),
            )
    except output.FILE_ERRORS as error:
        output.fail(error)
    count = len(contents.weights)
    if json:
        facts = {"from": contents.format, "to": form, "weights": count, "bytes": size}
        notes = {"left_out": lost, "remarks": contents.remarks}
        output.print_json({"source": source, "target": target, **facts, **notes})
        return
    output.print_line(f"Wrote {count} weights, {size:,} bytes in all, to {target} as {form}.")
    for remark in contents.remarks:
        output.print_line(remark, "yellow")
    if lost:
        output.print_line(f"That format has no place for {' or '.join(lost)}.", "yellow")
    if form == "huggingface" and not contents.documents:
        output.print_line("The source has no config.json. Add the model's, for from_pretrained().")


def _bar() -> progress.Progress:
    columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn())
    return progress.Progress(*columns, console=Console(stderr=True))


def _format(given: str | None, target: str) -> str:
    from backendmap.checkpoint.formats import huggingface, pt
    from backendmap.checkpoint.formats.convert import FORMATS

    if given is None and target.lower().endswith(".safetensors"):
        raise ValueError("The target is a folder. For one model.safetensors in it, pass --to hf.")
    if given is None:
        return pt.FORMAT if target.lower().endswith(pt.SUFFIXES) else FORMATS[0]
    name = given.strip().lower()
    name = next((form.FORMAT for form in (huggingface, pt) if name in form.OTHER_NAMES), name)
    if name not in FORMATS:
        raise ValueError(f"Unknown format {given!r:.40}. {format_choices(name, list(FORMATS))}")
    return name


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,15})?) *([kmg]i?)?b?", text.strip().lower())
    size = match and int(float(match[1]) * _UNITS[match[2] or ""])
    if not size:
        raise ValueError(f'Expected --max-shard-size as "5GB" or "200MB", found {text!r:.40}.')
    return size
