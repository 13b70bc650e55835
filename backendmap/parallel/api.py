"""``parallelize`` and ``infer_plan``."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap._compat.features import (
    CONTEXT_PARALLEL,
    LOSS_SCALING,
    PIPELINE_PARALLEL,
    SHARDING,
    TENSOR_PARALLEL,
    require,
)
from backendmap.core import discovery, dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.distributed import state
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.device_mesh import control_group, world_control_group
from backendmap.distributed.parallel_dims import EXPERT_DP, ParallelDims, check_degree
from backendmap.distributed.process_group import broadcast_
from backendmap.model import (
    adapter_state,
    module_state,
    param_dtypes,
    param_state,
    signature,
    traversal,
)
from backendmap.model.ddp_guard import guard_against_ddp
from backendmap.model.integration import get_integrations, without_wrappers
from backendmap.optim.precision import MixedPrecision, check_precision
from backendmap.parallel import consistency, diagnostics, quantized
from backendmap.parallel.context import apply as context
from backendmap.parallel.context.state import CPState, ranks_per_node
from backendmap.parallel.escapes import guard_escapes
from backendmap.parallel.expert import apply as expert
from backendmap.parallel.load_guard import guard_load_state_dict
from backendmap.parallel.loss.head import apply_loss_parallel
from backendmap.parallel.pipeline import apply as pipeline
from backendmap.parallel.pipeline.schedules import check_schedule
from backendmap.parallel.pipeline.shards import Sharding
from backendmap.parallel.plan import ParallelPlan, get_cp_plan
from backendmap.parallel.resolve import resolve_plan
from backendmap.parallel.revalidation import install_revalidation
from backendmap.parallel.sequence import apply as sequence
from backendmap.parallel.tensor import apply
from backendmap.parallel.tensor.bound_plan import BoundTPPlan
from backendmap.plugin import Runtime

PlanLike = ParallelPlan | Mapping[str, Any] | str | os.PathLike[str] | None


@without_wrappers
def infer_plan(model: nn.Module, example_inputs: Mapping[str, Any] | None = None) -> ParallelPlan:
    """Derive a tensor-parallel plan from the model's dataflow, for any number of ranks.

    The model's weights are not read, so it may be on the meta device. Never communicates.

    Args:
        model: the model, which is not changed.
        example_inputs: small keyword inputs, of several tokens. Without them, some are guessed.

    Returns:
        A `ParallelPlan`. A layer whose sharding cannot be validated is left out of its `tp_plan`,
        and has the reason in its `replicated`.

    Raises:
        ValueError: the model is already parallelized, it does not run on `example_inputs`, or no
            inputs could be guessed.
        TypeError: `example_inputs` cannot be passed to ``forward`` by name.

    Examples:
        ```python
        from torch import nn
        from backendmap.parallel import infer_plan

        plan = infer_plan(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)))
        assert (plan.tp_plan["0"], plan.tp_plan["2"]["style"]) == ("column", "row")
        ```
    """
    check_not_parallelized(model)
    return resolve_plan(model, None, example_inputs, None).plan()


@without_wrappers
def parallelize(
    model: nn.Module,
    tp: int = 1,
    cp: int = 1,
    dp: int = 1,
    plan: PlanLike = None,
    example_inputs: Mapping[str, Any] | None = None,
    *,
    attention: str = "auto",
    check_inputs: bool = True,
    find_unused_parameters: bool = False,
    dp_replicate: int = 1,
    precision: str | None = None,
    ep: int = 1,
    sequence_parallel: bool = False,
    loss_parallel: bool = False,
    pp: int = 1,
    schedule: str | None = None,
) -> nn.Module:
    """Collective: shard a model over all ranks, in place, and return it.

    ``tp * cp * dp * pp`` must be the world size. The first ``tp * cp`` ranks form the first of
    ``dp`` replicas, and compute one batch together. The weights are rank 0's. Hooks, attributes and
    an elementwise optimizer follow the parameters. If this raises, nothing has changed.

    Args:
        model: the unsharded model. On "hf" and "bmt" it may be on the meta device.
        tp: the tensor-parallel size: how many neighbouring ranks each weight is sharded over.
        cp: the context-parallel size: how many such groups each sequence is sharded over.
        dp: the data-parallel size: how many replicas there are, each with a batch of its own.
        plan: a `ParallelPlan`, a bare `tp_plan` or `cp_plan`, or the path of a JSON file. What it
            lacks comes from the class's registered plan, or else from the model.
        example_inputs: the keyword inputs that the plan is derived from or validated on; see
            `infer_plan`.
        attention: the context-parallel attention: "ring", "ulysses", "hybrid" or "auto".
        check_inputs: whether each call checks that the ranks of a replica have the same inputs.
        find_unused_parameters: whether the replicas may take different paths through the model,
            on "hf" and "bmt". Otherwise that raises.
        dp_replicate: how many full copies of the weights the replicas hold, on "hf" and "bmt". It
            divides `dp`. Each copy is sharded over ``dp * cp / dp_replicate`` neighbours.
        precision: "bf16-mixed" or "fp16-mixed" computes in that dtype with float32 master weights,
            on "hf" and "bmt"; the latter scales the loss by itself. None and "32-true" leave the
            dtypes as they are. See docs/reference/precision.md.
        ep: the expert-parallel size: how many neighbouring ranks share out each layer's experts.
            It divides ``tp * cp * dp``. See docs/reference/expert-parallel.md.
        sequence_parallel: whether the activations between tensor-parallel blocks are sharded along
            the sequence, over the `tp` ranks. See docs/reference/sequence-parallel.md.
        loss_parallel: whether the loss is computed from the `tp` ranks' shards of the vocabulary,
            without the full logits.
        pp: the pipeline-parallel size: over how many groups of ``tp * cp * dp`` ranks the layers
            are split, on "hf". Such a model trains with `forward_backward`.
            See docs/reference/pipeline-parallel.md.
        schedule: the pipeline's schedule, as ``torch.distributed.pipelining`` names it. The default
            is "1F1B", which runs as "GPipe" with fewer micro-batches than stages.

    Returns:
        The sharded model.

    Raises:
        ValueError: the sizes do not match the world size, `precision` is unknown, the plan is
            malformed or would give wrong numbers, the model is already parallelized or does not run
            on `example_inputs`, `ep` or `sequence_parallel` finds nothing to shard, or the ranks
            passed different arguments.
        TypeError: an argument has the wrong type.
        NotImplementedError: the model's backend does not support this, it cannot be split into
            `pp` stages, or DDP, FSDP2 or DTensor already distributes it. `cp` alone accepts DDP
            and FSDP2.
        OSError: the plan's file cannot be read.

    Examples:
        ```python
        from torch import nn
        import backendmap as bm
        from backendmap.parallel import parallelize

        def local_shape():
            model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
            return tuple(parallelize(model, tp=2)[0].weight.shape)

        if __name__ == "__main__":
            assert bm.launch(local_shape, 2, device="cpu") == [(16, 8), (16, 8)]
        ```
    """
    hint = "Pass the same model, sizes and plan on every rank."
    with collective_check(state.world_groups(), "parallelize()", hint) as check:
        check_not_parallelized(model)
        _check_sizes(tp, cp, dp, pp, dp_replicate, ep)
        schedule = check_schedule(schedule)
        if not isinstance(loss_parallel, bool):
            raise TypeError(
                f"Expected loss_parallel as True or False, found {loss_parallel!r:.40}."
            )
        precision = check_precision(precision, model, state.device())
        _check_torch(tp, cp, dp, pp, precision)
        runtime = _select_runtime(model)
        sizes = {"pp": pp, "dp": dp, "cp": cp, "tp": tp, "ep": ep}
        dims = ParallelDims(runtime.backend, sizes, state.rank(), state.device())
        dims._dp_replicate = dp_replicate
        if pp > 1:
            _check_can_send(model, runtime)
        for each in dict.fromkeys([runtime, state.get_runtime(NATIVE_BACKEND)]):
            each.check_parallelize(model, dims)
        quantized_digest = quantized.check_quantized(model, dims)
        is_data_parallel = _is_data_parallel(model)
        _check_options(runtime, find_unused_parameters and dp > 1, dp_replicate > 1, precision, ep)
        if dp_replicate * ep * cp * pp > 1:
            state.shared_store()  # Raises now if the groups could not be formed.
        if precision and is_data_parallel:
            raise NotImplementedError(
                "precision cannot apply to a model that DDP or FSDP2 already distributes. Call "
                "parallelize() on the unsharded model, with dp= for data parallelism."
            )
        context.check_attention(attention, cp)
        entries = context.bind_cp_plan(model, get_cp_plan(plan, model)) if cp > 1 else []
        resolved = resolve_plan(model, plan, example_inputs, tp, ep) if tp > 1 else None
        experts = expert.select_layers(model, resolved, example_inputs) if ep > 1 else []
        entries += expert.tokenwise_entries(experts, entries)
        has_sp = sequence.check_sequence_parallel(sequence_parallel, resolved, plan)
        stages = (
            pipeline.plan_pipeline(model, pp, schedule, example_inputs, resolved, experts)
            if pp > 1
            else None
        )
        check.must_match = (
            stages and (pp, schedule, stages.split.stages),
            (tp, cp, dp, attention, check_inputs, find_unused_parameters, entries),
            (dp_replicate, precision, ep, sequence_parallel, loss_parallel),
            [
                (s.path, s.piece().shape, s.raw.dtype, s.raw.is_meta)
                for s in traversal.tensor_refs(model)
            ],
            [ref.raw.requires_grad for ref in traversal.parameter_refs(model)],
            resolved and resolved.plan().tp_plan,
            experts,
            quantized_digest,
        )
        diagnostics.warn_about_sharding(model, dims, resolved, experts)
    if dims.size() == 1 and precision is None and not loss_parallel:
        if quantized.sharding_backends(model):
            return model
        # So that a script has its model on the GPU with one rank too.
        return state.get_runtime(NATIVE_BACKEND).adopt(model)

    model = quantized.to_native(model)
    recorded = param_state.record_params(model)
    if state.world() is not None:
        dims._add_groups(runtime.new_groups(dims))
        # Now, while all ranks are here, and not in the middle of a forward pass.
        for axes in (["tp"], ["dp", "cp"], ["cp"], ["cp", "tp"]):
            dims.group(*axes)
        for axis in ("ep", EXPERT_DP) if ep > 1 else ():
            dims.group(axis)
        world_control_group()
        for axes in (["pp"], ["pp", "cp", "tp"], ["dp", "cp", "tp"]) if pp > 1 else ():
            dims._control_group(*axes)
    for ref in traversal.unique_refs(traversal.tensor_refs(model)):
        for world in () if ref.raw.is_meta or ref.stored_piece() else state.world_groups():
            broadcast_(ref.raw, world)
    mixed = MixedPrecision(precision, traversal.unwrap(model), dims.device) if precision else None
    for _, module in traversal.named_modules(model):
        attached = module_state.ensure_state(module)
        attached.dims, attached.precision = dims, mixed
        attached.find_unused_parameters = find_unused_parameters
    staged = (
        pipeline.start_pp(traversal.unwrap(model), stages, dims, check_inputs) if stages else None
    )
    if resolved is not None:
        apply.apply_tp(model, resolved.bound_plan, resolved.model_info, dims)
        check_inputs = check_inputs and not _takes_sharded_inputs(resolved.bound_plan)
        install_revalidation(traversal.unwrap(model), resolved, tp)
        guard_escapes(model, resolved)
    if experts:
        control = expert.get_control_group(dims)
        expert.apply_ep(traversal.unwrap(model), experts, dims, control, entries)
    if loss_parallel:
        apply_loss_parallel(traversal.unwrap(model), dims)
    if has_sp:
        control = control_group(dims.group("tp"), dims.ranks("tp"))
        sequence.apply_sp(traversal.unwrap(model), dims, control)
    if staged is not None:
        pipeline.place_weights(staged)
    if mixed is not None:
        mixed.has_widened = param_dtypes.make_master_weights(model)
    cp_state = CPState(dims, attention, ranks_per_node(tp, cp)) if entries else None
    if cp_state is not None:
        context.apply_cp(traversal.unwrap(model), entries, cp_state)
    if tp * cp > 1:
        consistency.install_replica_check(traversal.unwrap(model), dims, check_inputs=check_inputs)
    if tp * dp * ep * pp > 1 or dims.backend != NATIVE_BACKEND:
        guard_load_state_dict(traversal.unwrap(model), dims)
    if dims.size() > 1 or dims.backend != NATIVE_BACKEND:
        for integration in get_integrations():
            integration.after_parallelize(model, dims)
    for _, module in traversal.named_modules(model):
        adapter_state.adapt_parameters_last(module)
        # Also where it is unchanged: a backend may wrap it, and that too is to be undone.
        if generate := signature.get_method(module, "generate"):
            module_state.patch_attr(module, "generate", generate)
    shard = partial(runtime.apply_data_parallel, dims=dims)
    if not is_data_parallel:
        model = runtime._shard_model(model, shard, recorded)
    if staged is not None:
        pipeline.finish_pp(staged, Sharding(cp_state, has_sp))
    guard_against_ddp(model)
    return model


def check_not_parallelized(model: nn.Module) -> None:
    """Raise a ValueError if `parallelize` has been applied to any of the model's modules."""
    for name, module in traversal.named_modules(model):
        if module_state.get_dims(module):
            raise ValueError(
                f"{name or 'The model'} is already parallelized. Use it as it is, or undo that "
                'with convert(model, to="hf") first.'
            )


def _check_can_send(model: nn.Module, runtime: Runtime) -> None:
    """Raise unless torch's pipeline schedules can send between the ranks of this model."""
    if runtime.backend != NATIVE_BACKEND or not torch.distributed.is_initialized():
        raise NotImplementedError(
            f"Backend {runtime.backend!r} cannot send activations between pipeline stages. Leave "
            'out pp, or start the ranks with init("hf"), and pass a native model.'
        )
    if traversal.backends_in(model):
        raise NotImplementedError(
            f"pp cannot place the layers of {traversal.backends_in(model)[0]!r}, such as quantised "
            'ones. Leave out pp, or use convert(model, to="hf") first.'
        )


def _check_torch(tp: int, cp: int, dp: int, pp: int, precision: str | None) -> None:
    needs = {SHARDING: tp * cp * dp * pp, TENSOR_PARALLEL: tp * pp, CONTEXT_PARALLEL: cp * pp}
    needs[PIPELINE_PARALLEL] = pp
    for feature in (feature for feature, size in needs.items() if size > 1):
        require(feature)
    if precision == "fp16-mixed":
        require(LOSS_SCALING)


def _check_options(
    runtime: Runtime, may_differ: bool, has_copies: bool, precision: object, ep: int
) -> None:
    """Raise for an option that must control the backend's gathers, which a plugin hides."""
    options = {
        "find_unused_parameters": ("let replicas take different paths", may_differ),
        "dp_replicate": ("keep several copies of the weights", has_copies),
        "precision": ("train in mixed precision", precision),
        "ep": ("give each rank experts of its own", ep > 1),
    }
    for name, (ability, is_given) in options.items():
        if is_given and not runtime._has_units:
            raise NotImplementedError(
                f"Backend {runtime.backend!r} cannot {ability}. Leave out {name}, or use the "
                'backend "hf".'
            )


def _check_sizes(tp: int, cp: int, dp: int, pp: int, dp_replicate: int, ep: int) -> None:
    degrees = {"tp": tp, "cp": cp, "dp": dp, "pp": pp, "dp_replicate": dp_replicate, "ep": ep}
    for name, value in degrees.items():
        check_degree(name, value)
    if dp % dp_replicate:
        raise ValueError(
            f"Expected a dp_replicate that divides dp={dp}, found {dp_replicate}. dp counts all "
            "replicas, and dp_replicate the full copies of the weights that they hold."
        )
    ranks, needed, replica = state.world_size(), tp * cp * dp * pp, tp * cp * pp
    if needed != ranks:
        hint = "Start that many." if ranks % replica else f"Pass dp={ranks // replica}."
        if needed == 1:
            hint = f"Pass dp={ranks} to split the batch, or tp={ranks} to shard the weights."
        if ranks == 1:
            hint = "Start them with launch(), or torchrun and init(); verify() needs only one."
        others = "".join(f", {axis}={size}" for axis, size in (("cp", cp), ("pp", pp)) if size > 1)
        sizes = f"tp={tp}{others} and dp={dp}"
        raise ValueError(f"{sizes} need {needed} ranks, and there are {ranks}. {hint}")
    if (ranks := tp * cp * dp) % ep:
        raise ValueError(
            f"Expected an ep that divides tp * cp * dp = {ranks}, found {ep}. Expert parallelism "
            f"uses the ranks of those axes, and adds none: pass, for example, dp={ep}, ep={ep}."
        )


def _select_runtime(model: nn.Module) -> Runtime:
    """Return the runtime whose groups the model will run on, or raise if there is none."""
    backends = quantized.sharding_backends(model)
    active = state.get_runtime(discovery.active_backend)
    # A backend that does not support it runs on torch.distributed, where a native model can too.
    default = active.backend if active.supports_parallelize else NATIVE_BACKEND
    for name in backends or [default]:
        runtime: Runtime = dispatch.get_component(name, "runtime")
        if runtime is None:
            raise NotImplementedError(
                f"parallelize() cannot shard a model on backend {name!r}, which has no runtime. "
                "Load full_state_dict(model) into a native model, and shard that."
            )
        if not runtime.supports_parallelize:
            raise NotImplementedError(
                f"parallelize() cannot shard a model on backend {name!r}. "
                'Use convert(model, to="hf") first.'
            )
    for name, module in traversal.named_modules(model):
        for backend in backends:
            state.get_runtime(backend).check_release(name, module)
    return runtime


def _is_data_parallel(model: nn.Module) -> bool:
    """Whether the user has applied DDP or FSDP2, whose mean context parallelism can use."""
    wrappers = (wrapper for _, chain in traversal.named_wrapper_chains(model) for wrapper in chain)
    stored = (ref.backend_and_piece() for ref in traversal.tensor_refs(model))
    return any(isinstance(w, nn.parallel.DistributedDataParallel) for w in wrappers) or any(
        piece and backend == NATIVE_BACKEND for backend, piece in stored
    )


def _takes_sharded_inputs(bound_plan: BoundTPPlan) -> bool:
    """Whether the plan has only row-parallel layers, so that each rank may pass its own shard."""
    takes = {style._takes_sharded_input for style in bound_plan.standalone.values()}
    return not bound_plan.blocks and takes == {True}
