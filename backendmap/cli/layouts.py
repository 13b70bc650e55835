"""`backendmap plan --gpus`: the layouts that fit, as a table, and the lines that use the first."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from backendmap.cli import output
from backendmap.core.byte_sizes import format_bytes, parse_bytes
from backendmap.integrations.transformers import meta_model

if TYPE_CHECKING:
    from backendmap.parallel import Suggestion

_MOST_ROWS, _BAR_WIDTH = 10, 20
_HEADERS = ("layout", "precision", "batch", "ckpt", "time", "peak", "memory")


class Request(NamedTuple):
    """The command's options. ``batch`` counts the sequences of all replicas."""

    gpus: int
    memory: str
    batch: int
    seq: int
    precision: str | None


def show(model: str, request: Request, file: Path | None, *, json: bool) -> None:
    """Print the layouts of a model that fit."""
    from backendmap.integrations.transformers.example_inputs import training_batch
    from backendmap.integrations.transformers.models import checkpointing_method
    from backendmap.parallel import suggest

    limit = parse_bytes(request.memory, "--memory")
    built = meta_model.build_meta_model(model)
    found = suggest(
        built,
        training_batch(built, request.seq),
        request.gpus,
        limit,
        global_batch_size=request.batch,
        precision=request.precision,
        plan=None if file is None else str(file),
        device="cuda",
    )
    if json:
        asked = request._asdict() | {"memory": limit}
        output.print_json({"model": model, **asked, "layouts": list(map(asdict, found))})
        return
    output.print_line(
        f"{model}: {type(built).__name__} on {request.gpus} GPUs of {format_bytes(limit)}, "
        f"{request.batch} x {request.seq} tokens a step, AdamW",
        "bold",
    )
    dtype = str(next(built.parameters()).dtype).removeprefix("torch.")
    fastest = found[0].estimate.step_seconds
    output.print_table(_HEADERS, (_make_row(e, limit, fastest, dtype) for e in found[:_MOST_ROWS]))
    if len(found) > _MOST_ROWS:
        output.print_line(f"{len(found) - _MOST_ROWS} slower layouts fit too. --json lists all.")
    output.print_line("Weights, Gradients, Optimizer state, Activations and Buffers at the peak.")
    output.print_line(
        "batch: a replica's micro-batches x sequences. ckpt: activation checkpointing."
    )
    output.print_line("sp, lp: sequence_parallel and loss_parallel.")
    output.print_line("time: relative, by a model that is not calibrated on GPUs.")
    output.print_line("")
    for line in _write_code(found[0], checkpointing_method(built)):
        output.print_line(line, "bold")


def _make_row(found: Suggestion, limit: int, fastest: float, dtype: str) -> tuple[object, ...]:
    from backendmap.parallel.planner.results import CATEGORIES

    options, costs = dict(found.options), found.estimate
    options.pop("plan", None)
    precision = options.pop("precision", dtype)
    short = {"sequence_parallel": "sp", "loss_parallel": "lp"}
    return (
        " ".join(short.get(name, f"{name}={value}") for name, value in options.items()) or "tp=1",
        precision,
        f"{found.microbatches} x {found.batch_size // found.microbatches}",
        "yes" if found.activation_checkpointing else "no",
        f"{costs.step_seconds / fastest:.2f}",
        format_bytes(costs.peak_bytes),
        output.draw_bar([getattr(costs, name) for name in CATEGORIES], limit, _BAR_WIDTH),
    )


def _write_code(found: Suggestion, checkpointing: str) -> list[str]:
    options = "".join(f", {name}={value!r}" for name, value in found.options.items())
    return [
        *[f"model.{checkpointing}()"] * found.activation_checkpointing,
        f"model = parallelize(model{options})",
        f"loss = bm.forward_backward(model, batch, microbatches={found.microbatches})"
        f"  # {found.batch_size} sequences on each replica",
    ]
