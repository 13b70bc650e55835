"""``verify``: compare the sharded and unsharded model on its real weights, in one process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import lcm, prod
from typing import Any

import torch
from torch import nn

from backendmap._compat.pytree import tree_map_only
from backendmap.core import fqn
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.core.fqn import PlanError
from backendmap.distributed.launcher import launch
from backendmap.distributed.parallel_dims import ParallelDims, check_degree
from backendmap.model import module_state, signature, traversal
from backendmap.model.integration import get_integration, without_wrappers
from backendmap.parallel import cost_model
from backendmap.parallel.api import PlanLike, check_not_parallelized
from backendmap.parallel.context import apply as context
from backendmap.parallel.expert import apply as expert
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.infer.example_inputs import as_keywords
from backendmap.parallel.pipeline.apply import plan_pipeline
from backendmap.parallel.pipeline.placeholders import PipelineError
from backendmap.parallel.pipeline.schedules import check_schedule
from backendmap.parallel.plan import ParallelPlan, as_plan, get_cp_plan
from backendmap.parallel.resolve import ResolvedPlan, resolve_plan
from backendmap.parallel.sequence.apply import check_sequence_parallel
from backendmap.parallel.tensor import apply
from backendmap.parallel.verification import threaded_group
from backendmap.parallel.verification.pipeline_run import run_stages
from backendmap.parallel.verification.run import (
    RunResult,
    clone_with_full_weights,
    copy_input,
    has_doubles,
    run_on_rank,
    run_reference,
)

_GRADIENT_SLACK = 10


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of `verify`. It prints as a sentence, and is true if `ok`.

    Attributes:
        ok: whether outputs and gradients match those of the unsharded model.
        tp: the tensor-parallel size that was checked.
        cp: the context-parallel size that was checked.
        ep: the expert-parallel size that was checked.
        pp: the pipeline-parallel size that was checked.
        module: the name of the first module that diverges, if one does; "" is the model itself.
        cause: how that module diverges, or why the plan was refused.
        sharded_share: the fraction of the parameters that is sharded; None if the plan was refused.
        output_error: the largest relative error of an output on any rank; None if no rank ran.
        gradient_error: the largest relative error of a parameter's or an input's gradient; None if
            there are no gradients.
    """

    ok: bool
    tp: int
    cp: int = 1
    ep: int = 1
    pp: int = 1
    module: str | None = None
    cause: str | None = None
    sharded_share: float | None = None
    output_error: float | None = None
    gradient_error: float | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        others = {"cp": self.cp, "ep": self.ep, "pp": self.pp}
        sizes = f"tp={self.tp}" + "".join(f", {axis}={n}" for axis, n in others.items() if n > 1)
        if not self.ok:
            where = fqn.display_name(self.module or "")
            return f"Mismatch at {sizes}, first in {where}: {self.cause}"
        gradients = (
            "there are no gradients"
            if self.gradient_error is None
            else f"gradients within {self.gradient_error:.1e}"
        )
        return (
            f"{sizes} matches one process, with {self.sharded_share:.1%} of the parameters "
            f"sharded: outputs within {self.output_error:.1e}, relative, and {gradients}."
        )


@without_wrappers
def verify(
    model: nn.Module,
    example_inputs: Mapping[str, Any] | None = None,
    tp: int | None = None,
    plan: PlanLike = None,
    *,
    cp: int | None = None,
    ep: int = 1,
    attention: str = "auto",
    tolerance: float = 1e-4,
    sequence_parallel: bool = False,
    pp: int = 1,
) -> Report:
    """Compare outputs and gradients on simulated ranks with those of the unsharded model.

    Runs clones on the CPU, in eval mode and at least float32, and leaves the model as it is. Never
    communicates. A plan that gives wrong numbers is reported; a malformed one raises.

    Args:
        model: the unsharded model, with real weights.
        example_inputs: the keyword inputs to run it on. Without them, some are guessed.
        tp: the tensor-parallel size. The default is 2, unless only `cp`, `ep`, `pp` or a `cp_plan`
            is given.
        plan: the plan to check, in any form that `parallelize` takes.
        cp: the context-parallel size. The default is 1, or 2 if `plan` has a `cp_plan` and no `tp`
            above 1 is given.
        ep: the expert-parallel size. If it does not divide ``tp * cp``, as many replicas as it
            needs run on the same inputs.
        attention: the context-parallel attention: "ring", "ulysses", "hybrid" or "auto".
        tolerance: the largest relative error of an output. A gradient may have ten times that.
        sequence_parallel: whether to shard the activations between the blocks too.
        pp: the pipeline-parallel size. Above 1 the ranks are processes from `launch`, so the model
            must be picklable, and a script needs its ``__main__`` guard.

    Returns:
        A `Report`, which is true if the results match.

    Raises:
        ValueError: the plan, a size or `tolerance` is malformed; the model is sharded, quantised or
            on the meta device; no inputs run it; it has no output to compare; or it has no
            experts for `ep`.
        TypeError: `plan` or `example_inputs` has the wrong type.
        OSError: the plan's file cannot be read.
        LaunchError: with `pp`, a rank has raised.

    Examples:
        ```python
        from torch import nn
        from backendmap.parallel import verify

        model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
        report = verify(model, tp=4, plan={"0": "column", "2": "row"})
        assert report.ok
        ```
    """
    check_not_parallelized(model)
    plan = as_plan(plan)
    tp, cp = _default_sizes(tp, cp, check_degree("ep", ep) * check_degree("pp", pp), plan)
    sizes = {"dp": lcm(ep, tp * cp) // (tp * cp), "cp": cp, "tp": tp, "ep": ep}
    context.check_attention(attention, cp)
    if not 0 <= tolerance < 1:
        raise ValueError(f"Expected a tolerance from 0 to below 1, found {tolerance!r}.")
    for ref in traversal.tensor_refs(model):
        ref.check_not_meta()
        if ref.stored_piece() is not None:
            raise ValueError(
                f"{ref.path} is sharded or quantised, and verify() compares with the "
                'unsharded model. Use convert(model, to="hf") first.'
            )
    refused = partial(Report, ok=False, tp=tp, cp=cp, ep=ep, pp=pp)
    try:
        entries = context.bind_cp_plan(model, get_cp_plan(plan, model)) if cp > 1 else []
        has_tp_plan = tp > 1 or cp == 1
        resolved = resolve_plan(model, plan, example_inputs, tp, ep) if has_tp_plan else None
        experts = expert.select_layers(model, resolved, example_inputs) if ep > 1 else []
        entries += expert.tokenwise_entries(experts, entries)
        if pp > 1:
            with_blocks = resolved if tp > 1 else None
            plan_pipeline(model, pp, check_schedule(None), example_inputs, with_blocks, experts)
    except PlanError as error:
        return refused(module=error.module, cause=error.cause)
    except PipelineError as error:
        return refused(module="", cause=str(error))
    has_sp = check_sequence_parallel(sequence_parallel, resolved if tp > 1 else None, plan)
    inputs = resolved.inputs if resolved and cp == 1 else _get_cp_inputs(model, example_inputs, cp)
    if inputs is None:
        raise ValueError(
            "No input could be guessed. Pass example_inputs, a dict of keyword inputs."
        )
    if pp > 1:
        options = {"plan": plan, "attention": attention, "sequence_parallel": has_sp}
        report = _verify_pipeline(model, inputs, sizes | {"pp": pp}, options, tolerance)
        return replace(report, tp=tp, cp=cp, ep=ep, pp=pp, sharded_share=1.0)

    with fake_weights.deterministic_cpu():
        cloned, rng_state = clone_with_full_weights(model), torch.get_rng_state()
        reference = run_reference(cloned, inputs, experts)
        _check_comparable(reference)
        uses_rng = not torch.equal(torch.get_rng_state(), rng_state)
        torch.set_rng_state(rng_state)
        try:
            job = partial(
                run_on_rank,
                cloned,
                resolved,
                entries,
                experts,
                attention,
                inputs,
                reference.input_grads,
                has_sp=has_sp,
            )
            ranks = threaded_group.run_on_threads(sizes, job)
        except PlanError as error:
            return refused(module=error.module, cause=error.cause)
    report = replace(_compare_runs(reference, ranks, resolved, tolerance), cp=cp, ep=ep)
    if uses_rng and not report.ok:
        hint = "The model draws random numbers in eval mode, which may be why: turn that off."
        report = replace(report, cause=f"{report.cause} {hint}")
    share = cost_model.estimate_costs(model, resolved, tp).sharded_share if resolved else 0.0
    return replace(report, sharded_share=share + expert.placed_share(model, experts))


def _verify_pipeline(
    model: nn.Module,
    inputs: dict[str, Any],
    sizes: dict[str, int],
    options: dict[str, Any],
    tolerance: float,
) -> Report:
    with fake_weights.deterministic_cpu():
        cloned = clone_with_full_weights(model)
        inputs = get_integration(model).without_cache(model, inputs)
        inputs = tree_map_only(
            torch.Tensor, partial(copy_input, doubles=has_doubles(model)), inputs
        )
        reference = run_reference(cloned, inputs)
    _check_comparable(reference)
    ranks, args = prod(sizes.values()) // sizes["ep"], (cloned, inputs, sizes | options)
    outputs, gradients = launch(run_stages, ranks, device="cpu", args=args)[0]
    # A pipeline gives its inputs no gradients.
    reference.gradients = {name: reference.gradients[name] for name in gradients}
    alone = ParallelDims(NATIVE_BACKEND, {}, 0, torch.device("cpu"))
    run = RunResult(cloned, alone, outputs=outputs, gradients=gradients)
    return _compare_runs(reference, [run], None, tolerance)


def _default_sizes(
    tp: int | None, cp: int | None, others: int, plan: ParallelPlan | None
) -> tuple[int, int]:
    if cp is None:
        cp = 2 if plan and plan.cp_plan and tp in (None, 1) else 1
    if tp is None:
        tp = 2 if cp * others == 1 or (plan and plan.tp_plan) else 1
    return check_degree("tp", tp), check_degree("cp", cp)


def _get_cp_inputs(model: nn.Module, given: object, cp: int) -> dict[str, Any] | None:
    if given is not None:
        return as_keywords(model, given)
    with fake_weights.deterministic_cpu():
        return get_integration(model).example_inputs(model, 4 * cp + 1)


def _check_comparable(reference: RunResult) -> None:
    if not reference.outputs:
        raise ValueError(
            "The model returned no tensor, so there is nothing to compare. Return one."
        )
    if any(output.numel() and output.isnan().all() for output in reference.outputs):
        raise ValueError(
            "An output of the unsharded model is all NaN, so there is nothing to compare. Give it "
            "weights and inputs on which it is finite."
        )


def _relative_error(
    found: torch.Tensor | None, expected: torch.Tensor | None, floor: float = 0
) -> float:
    """Return the norm of the difference, relative to that of ``expected`` or to ``floor``."""
    if found is None or expected is None or found.shape != expected.shape:
        return 0.0 if found is expected else float("inf")
    if found.is_complex() != expected.is_complex():
        return float("inf")
    found, expected = (signature.as_real(t.detach().to_dense()) for t in (found, expected))
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found, expected) else float("inf")
    # Masked logits would drown the rest. They must be where they are expected.
    unmasked = expected.abs() < 1e30
    if not unmasked.all():
        if not torch.equal(found.abs() < 1e30, unmasked):
            return float("inf")
        found, expected = found[unmasked], expected[unmasked]
    difference = float((found - expected).norm().nan_to_num(float("inf"), float("inf")))
    return difference and difference / max(float(expected.norm()), floor, 1e-30)


def _compare_runs(
    reference: RunResult, ranks: list[RunResult], resolved: ResolvedPlan | None, tolerance: float
) -> Report:
    errors = (
        _relative_error(found, expected)
        for run in ranks
        for found, expected in zip(run.outputs, reference.outputs, strict=True)
    )
    output_error = max(errors, default=0.0)
    norms = [float(g.to_dense().norm()) for g in reference.gradients.values() if g is not None]
    # A gradient that is zero in exact arithmetic, such as that of a key's bias, is all rounding.
    floor = 1e-3 * max(norms, default=0.0)
    gradient_errors = {
        name: max(
            _relative_error(run.gradients[name], _local_shard(run, name, g), floor) for run in ranks
        )
        for name, g in reference.gradients.items()
    }
    gradient_error = max(gradient_errors.values()) if norms else None
    report = partial(
        Report, tp=ranks[0].tp.size, output_error=output_error, gradient_error=gradient_error
    )
    if output_error > tolerance:
        found = _first_to_diverge(reference, ranks, resolved, tolerance)
        module, error = found or ("", output_error)
        return report(ok=False, module=module, cause=f"its output is off by {error:.1e}, relative.")
    # The backward pass goes through the modules in the opposite order.
    order = {
        name: index for index, (name, _) in reversed(list(enumerate(reference.module_outputs)))
    }
    for name in sorted(gradient_errors, key=partial(_forward_index, order=order))[::-1]:
        error = gradient_errors[name]
        if error > _GRADIENT_SLACK * tolerance:
            cause = f"the gradient of {name} is off by {error:.1e}, relative."
            return report(ok=False, module=fqn.parent_name(name), cause=cause)
    return report(ok=True)


def _forward_index(name: str, order: dict[str, int]) -> int:
    """Return when the innermost module around a parameter first returned; -1 for an input."""
    module = fqn.find_parent(name, order)
    return -1 if module is None else order[module]


def _local_shard(run: RunResult, name: str, gradient: torch.Tensor | None) -> Any:
    path, _, leaf = name.rpartition(".")
    found = module_state.get_partition(run.model.get_submodule(path), leaf)
    if gradient is None or found is None:
        return gradient
    dim, partition = found
    assert run.dims is not None
    shard = partition.select(gradient, dim, run.dims.rank(partition.axis))
    # An expert that lives elsewhere may have no gradient here.
    return shard if shard.numel() or run.gradients[name] is not None else None


def _first_to_diverge(
    reference: RunResult, ranks: list[RunResult], resolved: ResolvedPlan | None, tolerance: float
) -> tuple[str, float] | None:
    columns, owners = {}, []
    if resolved is not None:
        partitions = apply.layer_partitions(
            resolved.bound_plan, resolved.model_info, ranks[0].tp.size
        )
        columns = {
            n: partitions[n][1] for block in resolved.bound_plan.blocks for n in block.columns
        }
        owners = [block.owner for block in resolved.bound_plan.expert_blocks]
    for (name, values), *rank_outputs in zip(
        reference.module_outputs, *(run.module_outputs for run in ranks), strict=False
    ):
        if any(name != owner and fqn.is_within(name, owner) for owner in owners):
            continue  # Its output may be a partial sum.
        for run, (_, found) in zip(ranks, rank_outputs, strict=True):
            for actual, expected in zip(found, values, strict=False):
                if name in columns:
                    expected = columns[name].select(expected, -1, run.tp.rank)
                # Other values among the heads have another shape, and show in the row's output.
                if (
                    actual.shape == expected.shape
                    and (error := _relative_error(actual, expected)) > tolerance
                ):
                    return name, error
    return None
