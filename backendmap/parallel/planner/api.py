"""``estimate`` and ``suggest``."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from backendmap.core.byte_sizes import parse_bytes
from backendmap.distributed.parallel_dims import check_degree
from backendmap.model import signature, traversal
from backendmap.optim.precision import check_precision
from backendmap.parallel.api import PlanLike, check_not_parallelized
from backendmap.parallel.context.apply import check_attention
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.infer.example_inputs import as_keywords
from backendmap.parallel.planner.analysis import Analysis
from backendmap.parallel.planner.layout import Layout
from backendmap.parallel.planner.optimizer_costs import OptimizerClass
from backendmap.parallel.planner.planner import Planner
from backendmap.parallel.planner.results import Estimate, Suggestion
from backendmap.parallel.planner.search import Search
from backendmap.parallel.planner.step import Batch
from backendmap.parallel.planner.step_time import Network
from backendmap.parallel.sequence.apply import check_sequence_parallel

_CPU = torch.device("cpu")
# Less memory than this is a size that has lost its unit.
_LEAST_MEMORY = 1024


def estimate(
    model: nn.Module,
    example_inputs: Mapping[str, Any],
    tp: int = 1,
    cp: int = 1,
    dp: int = 1,
    plan: PlanLike = None,
    *,
    pp: int = 1,
    ep: int = 1,
    dp_replicate: int = 1,
    sequence_parallel: bool = False,
    loss_parallel: bool = False,
    precision: str | None = None,
    attention: str = "auto",
    schedule: str | None = None,
    microbatches: int = 1,
    activation_checkpointing: bool = False,
    optimizer: OptimizerClass | None = torch.optim.AdamW,
    device: str | None = None,
) -> Estimate:
    """Return the peak memory of a layout's fullest rank in a training step, and its traffic.

    It runs a clone on tensors without memory, so the model may be on the meta device, and the
    batch of any size. The model is not changed. Never communicates. See docs/reference/planner.md.

    Args:
        model: the unsharded model.
        example_inputs: one replica's batch, as keyword inputs with the labels.
        tp: as in `parallelize`, like the next eleven. The sizes need not match the world size.
        cp: the context-parallel size.
        dp: the data-parallel size.
        plan: the plan, in place of the one that is registered or inferred.
        pp: the number of pipeline stages.
        ep: the expert-parallel size.
        dp_replicate: how many full copies of the weights the replicas hold.
        sequence_parallel: whether the activations between blocks are sharded.
        loss_parallel: whether the loss does without the full logits.
        precision: "bf16-mixed", "fp16-mixed", or None for the model's dtypes.
        attention: the context-parallel attention.
        schedule: the pipeline's schedule.
        microbatches: as in `forward_backward`.
        activation_checkpointing: whether to checkpoint each repeated layer. Checkpoints that the
            model has already count in any case.
        optimizer: a class, a function of the parameters such as a ``partial``, or None.
        device: the type of device whose kernels count, by default this machine's accelerator.
            Any but "cuda" and "xpu" is taken to fuse less, as is a machine without one.

    Returns:
        An `Estimate`.

    Raises:
        ValueError: `parallelize` would refuse the layout, there are more micro-batches than rows,
            or the model does not train on `example_inputs` without values.
        TypeError: an argument has the wrong type.
        NotImplementedError: the model is quantised.

    Examples:
        ```python
        import torch
        from torch import nn
        from backendmap.parallel import estimate

        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4096, 16384), nn.GELU(), nn.Linear(16384, 4096))
        found = estimate(model, {"input": torch.randn(8, 4096)}, tp=2)
        assert found.optimizer_state == 2 * found.weights
        ```
    """
    planner = _make_planner(model, example_inputs, plan, optimizer, Network(), device)
    layout = Layout(
        *(tp, cp, dp, pp, ep, dp_replicate, sequence_parallel, loss_parallel),
        *(check_precision(precision, model, _CPU), attention, schedule),
        *(microbatches, activation_checkpointing),
    )
    layout.check(planner.batch.rows)
    check_attention(attention, cp)
    with fake_weights.deterministic_cpu():
        resolved = planner.analysis.resolve(tp, ep) if tp > 1 else None
        check_sequence_parallel(sequence_parallel, resolved, plan)
        found = planner.estimate(layout, planner.batch.rows)
    profile, _ = planner.record(layout)
    if activation_checkpointing and not profile.has_recomputed:
        raise ValueError(
            f"activation_checkpointing finds no repeated layers in {type(model).__name__}. Keep "
            "its blocks in an nn.ModuleList, or call torch.utils.checkpoint in the model itself."
        )
    _warn_without_loss(planner, layout)
    return found


def suggest(
    model: nn.Module,
    example_inputs: Mapping[str, Any],
    world_size: int,
    memory: int | str,
    *,
    global_batch_size: int | None = None,
    precision: str | None = None,
    plan: PlanLike = None,
    optimizer: OptimizerClass | None = torch.optim.AdamW,
    device: str | None = None,
    ranks_per_node: int = 8,
    network_bandwidth: int | str = "50GB",
) -> list[Suggestion]:
    """Return the layouts that fit in a rank's memory, those with the most rows a second first.

    The time is by a model that is not calibrated on GPUs; docs/reference/planner.md states it.
    The model is not changed, and may be on the meta device. Never communicates.

    Args:
        model: the unsharded model.
        example_inputs: one replica's batch, as in `estimate`.
        world_size: the number of ranks.
        memory: the most that a rank's tensors may take, in bytes or as "80GB" or "80GiB".
        global_batch_size: the rows of all replicas together. With it, a replica has its share of
            these, each like those of `example_inputs`.
        precision: the one precision to try; "32-true" for the model's dtypes. By default those
            and "bf16-mixed" are tried.
        plan: as in `parallelize`.
        optimizer: as in `estimate`.
        device: as in `estimate`.
        ranks_per_node: how many ranks share fast links. `tp` stays within them.
        network_bandwidth: the bytes that a rank can send to other nodes in a second.

    Returns:
        A `Suggestion` for each mesh and precision that fits, with its fastest micro-batches and
        options. There is at least one.

    Raises:
        ValueError: nothing fits, and then the message says what would; a size is malformed; or the
            model does not train on `example_inputs` without values.
        TypeError: an argument has the wrong type.
        NotImplementedError: the model is quantised.

    Examples:
        ```python
        import torch
        from torch import nn
        from backendmap.parallel import suggest

        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4096, 16384), nn.GELU(), nn.Linear(16384, 4096))
        best = suggest(model, {"input": torch.randn(8, 4096)}, world_size=4, memory="1GB")[0]
        assert best.options["tp"] == 4
        ```
    """
    check_degree("world_size", world_size)
    if global_batch_size is not None:
        check_degree("global_batch_size", global_batch_size)
    if (limit := parse_bytes(memory, "memory")) < _LEAST_MEMORY:
        raise ValueError(
            f'No layout fits in {limit} bytes, and more memory would. Give it a unit: "{limit}GB".'
        )
    network = Network(
        check_degree("ranks_per_node", ranks_per_node),
        parse_bytes(network_bandwidth, "network_bandwidth"),
    )
    planner = _make_planner(model, example_inputs, plan, optimizer, network, device)
    precisions = [check_precision(precision, model, _CPU)]
    if precision is None and all(each.dtype != torch.float64 for each in model.parameters()):
        precisions.append("bf16-mixed")
    search = Search(planner, limit, precisions, global_batch_size)
    with fake_weights.deterministic_cpu():
        if not (found := search.rank_layouts(world_size)):
            raise ValueError(search.explain_failure(world_size))
    _warn_without_loss(planner, found[0].layout)
    return [
        Suggestion(
            options=layout.options | ({} if plan is None else {"plan": plan}),
            microbatches=layout.microbatches,
            activation_checkpointing=planner.record(layout)[0].has_recomputed,
            batch_size=rows,
            estimate=costs,
        )
        for layout, rows, costs in found
    ]


def _make_planner(
    model: nn.Module,
    inputs: object,
    plan: PlanLike,
    optimizer: OptimizerClass | None,
    network: Network,
    device: str | None,
) -> Planner:
    check_not_parallelized(model)
    if isinstance(optimizer, torch.optim.Optimizer) or not (
        optimizer is None or callable(optimizer)
    ):
        raise TypeError(
            f"Expected optimizer as a class such as torch.optim.AdamW, found {optimizer!r:.40}. "
            "Give it options with functools.partial."
        )
    for ref in traversal.parameter_refs(model):
        if ref.piece()._codec is not None:
            raise NotImplementedError(
                f"{ref.path} is quantised, and its kernels need values. Pass the model in half "
                "precision, on the meta device, with those layers frozen: that errs high."
            )
    batch = Batch.of(as_keywords(model, inputs))
    if not batch.rows:
        raise ValueError("Expected example_inputs with a row or more, found an empty batch.")
    kind = None if device is None else str(device).strip().lower().partition(":")[0]
    return Planner(Analysis(model, batch, plan), optimizer, network, kind)


def _warn_without_loss(planner: Planner, layout: Layout) -> None:
    names = planner.analysis.inside(
        lambda model: [each.name for each in signature.forward_parameters(model)]
    )
    if "labels" in names and not planner.record(layout)[0].has_loss:
        warnings.warn(
            "The model returns no loss for example_inputs, so a squared error stands in for it. A "
            "language model's own loss takes more memory: add the labels.",
            stacklevel=3,
        )
