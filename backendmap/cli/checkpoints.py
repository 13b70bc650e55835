"""`backendmap convert`, and what `backendmap inspect` shows of a checkpoint."""

from __future__ import annotations

import re
from collections import Counter
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import progress
from rich.console import Console

from backendmap.cli import output
from backendmap.core.hints import choices
from backendmap.core.indices import folded

if TYPE_CHECKING:
    from backendmap.checkpoint.contents import Contents
    from backendmap.files.stored import Stored

_FAULTS = (ImportError, OSError, TypeError, ValueError)
_PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_OTHER_NAMES = {"hf": "huggingface", "bmt": "pt", "bmtrain": "pt"}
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
        from backendmap.checkpoint import conversion, reading
        from backendmap.files.durable import path_of

        form, shard_bytes = _format(to, target, conversion.FORMATS), _size(max_shard_size)
        contents, lost = conversion.kept_by(form, reading.opened(source, pickles=True, key=key))
        if key is not None and contents.format not in ("dcp", "pt"):
            raise ValueError(f"{source} holds only one model. Leave out --key.")
        size = conversion.size_of(contents)
        with _bar() as bar:
            task = bar.add_task("Converting", total=size)
            conversion.convert(
                contents,
                path_of(target),
                form,
                shard_bytes=shard_bytes,
                advance=lambda count: bar.advance(task, count),
            )
    except _FAULTS as error:
        output.fail(error)
    count = len(contents.weights)
    if json:
        facts = {"from": contents.format, "to": form, "weights": count, "bytes": size}
        notes = {"left_out": lost, "remarks": contents.remarks}
        output.as_json({"source": source, "target": target, **facts, **notes})
        return
    output.line(f"Wrote {count} weights, {size:,} bytes in all, to {target} as {form}.")
    for remark in contents.remarks:
        output.line(remark, "yellow")
    if lost:
        output.line(f"That format has no place for {' or '.join(lost)}.", "yellow")
    if form == "huggingface" and not contents.documents:
        output.line("The source has no config.json. Add the model's, for from_pretrained().")


def _bar() -> progress.Progress:
    columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn())
    return progress.Progress(*columns, console=Console(stderr=True))


def _format(given: str | None, target: str, known: tuple[str, ...]) -> str:
    if given is None and target.lower().endswith(".safetensors"):
        raise ValueError("The target is a folder. For one model.safetensors in it, pass --to hf.")
    if given is None:
        return "pt" if target.lower().endswith(_PICKLE_SUFFIXES) else known[0]
    name = _OTHER_NAMES.get(given.strip().lower(), given.strip().lower())
    if name not in known:
        raise ValueError(f"Unknown format {given!r:.40}. {choices(name, list(known))}")
    return name


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,15})?) *([kmg]i?)?b?", text.strip().lower())
    size = match and int(float(match[1]) * _UNITS[match[2] or ""])
    if not size:
        raise ValueError(f'Expected --max-shard-size as "5GB" or "200MB", found {text!r:.40}.')
    return size


def is_checkpoint(name: str) -> bool:
    """Whether `inspect` should show stored weights, and not the model that a config describes."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.name.lower().endswith((*_PICKLE_SUFFIXES, ".safetensors", "index.json"))
    if (path / "config.json").is_file() and not any(path.glob("rank*.safetensors")):
        return False
    return any(any(path.glob(own)) for own in ("index.json", ".metadata", "*.safetensors"))


def show(name: str, *, check: bool, as_json: bool) -> None:
    try:
        from backendmap.checkpoint import reading

        contents = reading.opened(name, pickles=True)
        reading.check_files(contents)
        if check:
            reading.check(contents, contents.values())
        report = _survey(name, contents)
    except _FAULTS as error:
        output.fail(error)
    if as_json:
        output.as_json(report)
        return
    output.line(
        f"{name}: {report['format']} format, {len(report['weights'])} weights, "
        f"{report['elements']:,} elements, {report['bytes']:,} bytes in all",
        "bold",
    )
    rows = Counter(
        (folded(w["name"]), w["dtype"], str(w["shape"]), w["boxes"]) for w in report["weights"]
    )
    output.table(("name", "dtype", "shape", "boxes", "count"), ((*r, n) for r, n in rows.items()))
    for tied in report["ties"]:
        output.line(f"tied: {' = '.join(tied)}")
    if state := report["optimizer"]:
        output.line(
            f"optimizer: {state['class'] or 'of an unknown class'}, with "
            f"{', '.join(state['state']) or 'no state'} for {state['weights']} weights"
        )
    if report["extra"]:
        output.line(f"extra: {', '.join(report['extra'])}")
    if check:
        sound = "All checksums match." if contents.files else "This format's data is not checked."
        output.line(f"Every tensor is there. {sound}")


def _survey(name: str, contents: Contents[Stored]) -> dict[str, Any]:
    from backendmap.checkpoint import conversion, values
    from backendmap.files.stored import Box

    ties: dict[str, list[str]] = {}
    for alias, first in contents.ties.items():
        ties.setdefault(first, [first]).append(alias)
    state, extra = contents.optimizer, contents.extra
    tables: list[Any] = [*state.elements.values(), *state.others.values()] if state else []
    return {
        "checkpoint": name,
        "format": contents.format,
        "elements": sum(prod(tensor.shape) for tensor in contents.weights.values()),
        "bytes": conversion.size_of(contents),
        "weights": [
            {
                "name": name,
                "dtype": values.dtype_name(tensor.dtype),
                "shape": list(tensor.shape),
                "boxes": len(list(tensor.spans(Box.whole(tensor.shape)))),
            }
            for name, tensor in contents.weights.items()
        ],
        "ties": list(ties.values()),
        "optimizer": state
        and {
            "class": state.kind,
            "weights": len(state.elements.keys() | state.others.keys()),
            "state": sorted({str(key) for table in tables for key in table}),
        },
        "extra": list(map(str, extra if isinstance(extra, dict) else [type(extra).__name__]))
        if extra is not None
        else [],
    }
