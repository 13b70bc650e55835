"""Planning a model's pipeline, and leaving this rank with its own stages. Nothing communicates."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from backendmap._compat.nn import CALL_METHOD
from backendmap.distributed import state
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import module_state, pp_shards, signature, traversal
from backendmap.model.module_state import CONVERSION
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.infer.proxy_model import ProxyModel
from backendmap.parallel.pipeline import layers, schedules, validate
from backendmap.parallel.pipeline.pipeline import TRAINING_HINT, Pipeline
from backendmap.parallel.pipeline.placeholders import PipelineError
from backendmap.parallel.pipeline.shards import Sharding
from backendmap.parallel.pipeline.split import StageSplit
from backendmap.parallel.pipeline.trace import PipelineTrace
from backendmap.parallel.resolve import ResolvedPlan


@dataclass
class PipelinePlan:
    """A validated split, with the traces that it comes from and the schedule that it is for."""

    split: StageSplit
    traces: list[PipelineTrace]
    schedule: str


def plan_pipeline(
    model: nn.Module,
    ranks: int,
    schedule: str,
    example_inputs: object,
    resolved: ResolvedPlan | None = None,
    experts: Sequence[ExpertLayer] = (),
) -> PipelinePlan:
    """Find and validate the stages. The model is not changed."""
    with fake_weights.deterministic_cpu():
        proxy = resolved.proxy if resolved else ProxyModel(model)
    traces = validate.trace_examples(proxy, example_inputs)
    count = len(schedules.stage_ranks(schedule, ranks))
    split = validate.find_stages(traces, count, find_inseparable(resolved, experts))
    if count > ranks:
        _check_runs_twice(traces, split, schedule)
    if split.warning and state.rank() == 0:
        warnings.warn(split.warning, stacklevel=4)
    return PipelinePlan(split, traces, schedule)


def _check_runs_twice(traces: list[PipelineTrace], split: StageSplit, schedule: str) -> None:
    """Raise if the code that two stages of one rank both run changes the model's state."""
    for trace in traces:
        last_start = sum(split.stages[split.locate(c.id)] < split.count - 1 for c in trace.calls)
        for name in (name for name, (_, changed) in trace.state.items() if changed <= last_start):
            raise PipelineError(
                f'Each call changes {name}, and with schedule="{schedule}" both stages of a rank '
                'would. Pass schedule="1F1B", or change it in a layer or outside forward().'
            )


def find_inseparable(
    resolved: ResolvedPlan | None, experts: Sequence[ExpertLayer] = ()
) -> list[list[str]]:
    """Return the groups of modules between which ``tp`` or ``ep`` keeps activations sharded."""
    groups = [[layer.name] for layer in experts]
    if resolved is not None:
        groups += [block.layers for block in resolved.bound_plan.blocks]
        groups += [[block.owner] for block in resolved.bound_plan.expert_blocks]
    return groups


def start_pp(
    model: nn.Module, plan: PipelinePlan, dims: ParallelDims, check_inputs: bool
) -> Pipeline:
    """Put the pipeline directly around the model's ``forward``, before anything else is."""
    pipeline = Pipeline(
        model, dims, plan.split, plan.traces, plan.schedule, check_inputs=check_inputs
    )
    module_state.ensure_state(model).pipeline = pipeline
    module_state.wrap_method(model, "forward", pipeline.forward)
    return pipeline


def place_weights(pipeline: Pipeline) -> None:
    """Drop the weights of other ranks' stages. Call it after tp and ep have sharded them."""
    model, dims, split = pipeline.model, pipeline.dims, pipeline.split
    modules = dict(traversal.named_modules(model))
    for name, stages in split.layers.items():
        ranks = {pipeline.ranks[stage] for stage in stages}
        for module in modules[name].modules():
            attached = module_state.ensure_state(module)
            attached.stage_ranks = tuple(sorted({*ranks, *attached.stage_ranks}))
    for name in split.layers:
        # A layer may also be a part of another, and so run on that one's ranks.
        layer, hosts = modules[name], module_state.ensure_state(modules[name]).stage_ranks
        if dims.rank("pp") not in hosts:
            guard = partial(_refuse_call, name, hosts[0])
            module_state.track(layer, layer.register_forward_pre_hook(guard, prepend=True))
    with torch.inference_mode(False):
        for refs in traversal.refs_by_tensor(layers.weight_refs(model)).values():
            if stages := {stage for ref in refs for stage in split.holders.get(ref.path, ())}:
                pp_shards.place(refs, sorted({pipeline.ranks[stage] for stage in stages}), dims)
            else:  # An adapter's, which the proxy lacks.
                pp_shards.place_with_layer(refs)


def finish_pp(pipeline: Pipeline, sharding: Sharding) -> None:
    """Put the pipeline around the model's call, after everything else is."""
    model, pipeline.sharding = pipeline.model, sharding
    module_state.wrap_method(model, CALL_METHOD, pipeline.call, CONVERSION)
    for _, module in traversal.named_modules(model):
        if signature.get_method(module, "generate"):
            module_state.wrap_method(module, "generate", _refuse_generate, CONVERSION)


def _refuse_call(name: str, rank: int, *_: object) -> NoReturn:
    raise PipelineError(
        f"{name} is on pipeline rank {rank}, and was called outside a call of the whole model, or "
        f"by an activation checkpoint that spans two stages. {TRAINING_HINT}"
    )


def _refuse_generate(*args: Any, **kwargs: Any) -> NoReturn:
    raise PipelineError(
        'A pipelined model cannot generate. Use convert(model, to="hf") first, or load its '
        "checkpoint into a model that tp shards."
    )
