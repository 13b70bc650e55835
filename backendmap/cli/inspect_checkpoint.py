"""`backendmap inspect` for a checkpoint: its weights, ties, optimizer and extra state."""

from __future__ import annotations

from collections import Counter
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

from backendmap.cli import output
from backendmap.core.discovery import import_required
from backendmap.core.fqn import wildcard_indices
from backendmap.core.paths import as_path_or_url, expand_home

if TYPE_CHECKING:
    from backendmap.checkpoint.io.lazy_tensor import LazyTensor
    from backendmap.checkpoint.state import Checkpoint


def is_checkpoint(name: str) -> bool:
    """Whether `inspect` should show stored weights, and not the model that a config describes."""
    if "://" in name:
        return True
    path = expand_home(name)
    if path.is_file():
        pickle_suffixes = import_required("backendmap.checkpoint.formats.pt.SUFFIXES")
        suffixes = (*pickle_suffixes, ".safetensors", "index.json", ".metadata")
        return path.name.lower().endswith(suffixes)
    if (path / "config.json").is_file() and not any(path.glob("rank*.safetensors")):
        return False
    patterns = "index.json", "*.metadata", "*.safetensors", "pytorch_model.bin*"
    return any(any(path.glob(pattern)) for pattern in patterns)


def show(name: str, *, check: bool, as_json: bool) -> None:
    """Print a checkpoint's report. With ``check``, first read and verify every tensor."""
    try:
        from backendmap.checkpoint.reading import index_path
        from backendmap.checkpoint.retrying import retry_if_replaced

        index = index_path(as_path_or_url(name))
        checkpoint, report = retry_if_replaced(index, partial(_open_and_report, name, check))
    except output.FILE_ERRORS as error:
        output.fail(error)
    if as_json:
        output.print_json(report)
        return
    output.print_line(
        f"{name}: {report['format']} format, {len(report['weights'])} weights, "
        f"{report['elements']:,} elements, {report['bytes']:,} bytes in all",
        "bold",
    )
    rows = Counter(
        (wildcard_indices(w["name"]), w["dtype"], str(w["shape"]), w["boxes"])
        for w in report["weights"]
    )
    output.print_table(
        ("name", "dtype", "shape", "boxes", "count"), ((*r, n) for r, n in rows.items())
    )
    for tied in report["ties"]:
        output.print_line(f"tied: {' = '.join(tied)}")
    if state := report["optimizer"]:
        output.print_line(
            f"optimizer: {state['class'] or 'of an unknown class'}, with "
            f"{', '.join(state['state']) or 'no state'} for {state['weights']} weights"
        )
    if report["excluded"]:
        output.print_line(f"left out: {len(report['excluded'])} frozen parameters")
    if ranks := report["ranks"]:
        sizes = ", ".join(f"{axis}={size}" for axis, size in ranks["sizes"].items())
        output.print_line(f"each rank of {sizes}: {', '.join(['RNG states', *ranks['loaders']])}")
    if report["extra"]:
        output.print_line(f"extra: {', '.join(report['extra'])}")
    if check:
        verdict = (
            "All checksums match." if checkpoint.files else "This format's data is not checked."
        )
        output.print_line(f"Every tensor is there. {verdict}")


def _open_and_report(name: str, check: bool) -> tuple[Checkpoint[LazyTensor], dict[str, Any]]:
    from backendmap.checkpoint import reading

    checkpoint = reading.open_checkpoint(name, pickles=True)
    reading.check_files(checkpoint)
    reading.locate_boxes(checkpoint, reading.full_boxes(checkpoint.weights))
    if check:
        reading.check_tensors(checkpoint, checkpoint.values())
    return checkpoint, _build_report(name, checkpoint)


def _build_report(name: str, checkpoint: Checkpoint[LazyTensor]) -> dict[str, Any]:
    from backendmap.checkpoint import serialization
    from backendmap.checkpoint.formats import convert
    from backendmap.layout.boxes import Box

    ties: dict[str, list[str]] = {}
    for alias, first in checkpoint.ties.items():
        ties.setdefault(first, [first]).append(alias)
    state, extra = checkpoint.optimizer, checkpoint.extra
    tables: list[Any] = [*state.elements.values(), *state.others.values()] if state else []
    return {
        "checkpoint": name,
        "format": checkpoint.format,
        "elements": sum(prod(tensor.shape) for tensor in checkpoint.weights.values()),
        "bytes": convert.total_bytes(checkpoint),
        "weights": [
            {
                "name": name,
                "dtype": serialization.dtype_name(tensor.dtype),
                "shape": list(tensor.shape),
                "boxes": len(list(tensor.spans(Box.full(tensor.shape)))),
            }
            for name, tensor in checkpoint.weights.items()
        ],
        "ties": list(ties.values()),
        "optimizer": state
        and {
            "class": state.kind,
            "weights": len(state.elements.keys() | state.others.keys()),
            "state": sorted({str(key) for table in tables for key in table}),
        },
        "excluded": checkpoint.excluded,
        "ranks": {"sizes": _parallel_sizes(checkpoint), "loaders": checkpoint.loaders}
        if checkpoint.rank_states
        else None,
        "extra": list(map(str, extra if isinstance(extra, dict) else [type(extra).__name__]))
        if extra is not None
        else [],
    }


def _parallel_sizes(checkpoint: Any) -> dict[str, int]:
    stages = len(checkpoint.rank_states) // prod(checkpoint.parallel_sizes.values())
    return ({"pp": stages} if stages > 1 else {}) | checkpoint.parallel_sizes
