"""`backendmap plan` and `backendmap verify`: try out parallelism in one process."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from math import ceil, lcm
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from backendmap.cli import layouts, output
from backendmap.core import fqn
from backendmap.integrations.transformers import meta_model

if TYPE_CHECKING:
    from torch import nn

    from backendmap.parallel.cost_model import Costs
    from backendmap.parallel.expert.layer import ExpertLayer

MAX_RANKS = 4096

Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")]
Ranks = Annotated[int, typer.Option("--tp", min=1, max=MAX_RANKS, help="Tensor-parallel size.")]
ExpertRanks = Annotated[
    int, typer.Option("--ep", min=1, max=MAX_RANKS, help="Expert-parallel size.")
]
PlanFile = Annotated[
    Path | None, typer.Option("--plan", metavar="FILE", help="A JSON plan, in place of inference.")
]


@contextmanager
def _exit_on_error(model: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, NotImplementedError, OSError, ValueError) as error:
        output.fail(error)
    except Exception as error:
        output.fail(f"{model} could not be built or run. {type(error).__name__}: {error}")


def plan(
    context: typer.Context,
    model: Model,
    tp: Ranks = 2,
    ep: ExpertRanks = 1,
    file: PlanFile = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the plan there, as JSON.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=1 << 16, help="Rank the layouts for so many GPUs.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of one GPU. Default: 80GB.")
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(min=1, max=1 << 20, help="Sequences in a step, on all GPUs. Default: --gpus."),
    ] = None,
    seq: Annotated[
        int | None, typer.Option(min=2, max=1 << 24, help="Tokens in a sequence. Default: 2048.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="Try only bf16-mixed, fp16-mixed, or 32-true: as stored.")
    ] = None,
    json: output.JsonFlag = False,
) -> None:
    """Rank the layouts that fit on --gpus, or show a tensor-parallel plan. Loads no weights."""
    if gpus is not None:
        has_tp = getattr(context.get_parameter_source("tp"), "name", "") == "COMMANDLINE"
        if has_tp or ep > 1 or save is not None:
            output.fail("--gpus chooses the sizes itself. Leave out --tp, --ep and --save, or it.")
        memory = "80GB" if memory is None else memory
        request = layouts.Request(gpus, memory, batch or gpus, seq or 2048, precision)
        with _exit_on_error(model):
            layouts.show(model, request, file, json=json)
    elif any(each is not None for each in (memory, batch, seq, precision)):
        output.fail("--memory, --batch, --seq and --precision rank layouts. Add --gpus N.")
    else:
        _show_plan(model, tp, ep, file, save, json=json)


def _show_plan(
    model: str, tp: int, ep: int, file: Path | None, save: Path | None, *, json: bool
) -> None:
    with _exit_on_error(model):
        from backendmap.parallel import cost_model, resolve
        from backendmap.parallel.expert import apply as expert
        from backendmap.parallel.plan import as_plan, plan_to_json

        built = meta_model.build_meta_model(model)
        given = as_plan(file)
        resolved = resolve.resolve_plan(built, given, None, tp, ep)
        experts = expert.select_layers(built, resolved, None) if ep > 1 else []
        result = replace(resolved.plan(), cp_plan=given.cp_plan if given else {})
        cost = _place_experts(cost_model.estimate_costs(built, resolved, tp), built, experts, ep)
        if save is not None:
            result.save(save)
    if json:
        figures = {"model": model, "tp": tp, "ep": ep, **asdict(cost)}
        output.print_json({**plan_to_json(result), "costs": figures})
        return
    sizes = f"tp={tp}" + (f", ep={ep}" if ep > 1 else "")
    output.print_line(f"{model}: {type(built).__name__} at {sizes}", "bold")
    rows = [(pattern, *_describe_style(style)) for pattern, style in result.tp_plan.items()]
    counts = {layer.name: f"{layer.count} experts" for layer in experts}
    patterns = fqn.compress_to_patterns(counts, resolved.model_info.aliases)
    rows += [(pattern, "ep", count) for pattern, count in patterns.items()]
    rows += [(pattern, "replicated", reason) for pattern, reason in result.replicated.items()]
    output.print_table(("module", "style", "details"), rows)
    _print_costs(cost)
    if experts:
        output.print_line("That leaves out the tokens sent to experts, which depend on the router.")


def _place_experts(cost: Costs, model: nn.Module, layers: list[ExpertLayer], ep: int) -> Costs:
    """Return the costs of the first rank, which holds the most experts."""
    from backendmap.parallel.expert.apply import list_parameters, placed_share

    elsewhere = sum(
        parameter.nbytes * (layer.count - ceil(layer.count / ep)) / layer.count
        for layer in layers
        for parameter in list_parameters(model, layer)
    )
    return replace(
        cost,
        sharded_share=cost.sharded_share + placed_share(model, layers),
        bytes_per_rank=cost.bytes_per_rank - round(elsewhere),
    )


def _describe_style(style: Any) -> tuple[str, str]:
    if isinstance(style, str):
        return style, ""
    counts = [f"{style[key]} {word}" for key, word in _COUNT_LABELS.items() if key in style]
    lists = [
        f"{word} {', '.join(style[key])}" for key, word in _LIST_LABELS.items() if key in style
    ]
    return style["style"], "; ".join([*counts, *lists])


_COUNT_LABELS = {"heads": "heads", "kv_heads": "KV heads"}
_LIST_LABELS = {
    "sizes": "scales",
    "tensors": "shards",
    "shared": "sums the gradient of",
    "gathered": "gathers for",
    "arguments": "follows the argument",
    "reshapes": "corrects the reshape",
}


def _print_costs(cost: Costs) -> None:
    from rich.filesize import decimal

    output.print_line(f"Sharded: {cost.sharded_share:.1%} of {cost.parameters:,} parameters")
    output.print_line(
        f"Memory per rank: {decimal(cost.bytes_per_rank)} of weights, "
        f"out of {decimal(cost.bytes_whole)}"
    )
    output.print_line(
        f"Communicated per token and rank: {cost.forward_bytes_per_token:,} bytes forward, "
        f"{cost.backward_bytes_per_token:,} backward"
    )


def verify(
    model: Model,
    tp: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_RANKS, help="Tensor-parallel size: 2, or 1 with --cp, --ep or --pp."
        ),
    ] = None,
    cp: Annotated[
        int | None, typer.Option(min=1, max=MAX_RANKS, help="Context-parallel size.")
    ] = None,
    ep: ExpertRanks = 1,
    pp: Annotated[int, typer.Option(min=1, max=MAX_RANKS, help="Pipeline-parallel size.")] = 1,
    file: PlanFile = None,
    weights: Annotated[
        bool, typer.Option("--weights", help="Load the model's own weights, not random ones.")
    ] = False,
    json: output.JsonFlag = False,
) -> None:
    """Compare outputs and gradients with the unsharded model. Exits with 1 on a mismatch."""
    with _exit_on_error(model):
        from backendmap import parallel

        given = None if file is None else parallel.ParallelPlan.load(file)
        built = meta_model.build_meta_model(model)
        ranks = lcm((tp or 1) * (cp or 1), ep) * pp
        if ranks > MAX_RANKS:
            raise ValueError(f"Those sizes need over {MAX_RANKS} ranks. Verify fewer.")
        # A pipeline's ranks are processes, which each get a copy of the model.
        _check_memory(built, ranks if pp > 1 else ranks // (tp or 1))
        built = meta_model.load_weights(built, model if weights else None)
        report = parallel.verify(built, None, tp, given, cp=cp, ep=ep, pp=pp)
    if json:
        # JSON has no infinity.
        fields = {k: None if v == float("inf") else v for k, v in asdict(report).items()}
        output.print_json({"model": model, **fields})
    else:
        output.print_line(report, "green" if report.ok else "red")
    raise typer.Exit(not report.ok)


def _check_memory(model: nn.Module, copies: int) -> None:
    # The weights and their gradients in float32: once unsharded, and sharded once per tp group.
    needed = 8 * (1 + copies) * sum(parameter.numel() for parameter in model.parameters())
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > available:
        raise ValueError(
            f"Verifying takes about {needed / 1e9:.0f} GB, and this machine has "
            f"{available / 1e9:.0f}. Verify a copy of the config with fewer layers, or use "
            "`backendmap plan`, which validates the plan without weights."
        )
