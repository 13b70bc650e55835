"""A model's pipeline: what runs its steps, and what stands in for a plain call of the model."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import without_modes
from backendmap.distributed import collectives, exec_order, rng
from backendmap.distributed.consensus import (
    CollectiveCall,
    collective_check,
    compare_calls,
    hash_repr,
)
from backendmap.distributed.device_mesh import world_control_group
from backendmap.distributed.late_checks import LateChecks
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import module_state, pp_shards, sharded_param, signature, traversal
from backendmap.model.integration import get_integration, get_integrations
from backendmap.optim import precision, stage_grads, user_optimizers
from backendmap.parallel import digests
from backendmap.parallel.pipeline import outputs, records, schedules, validate
from backendmap.parallel.pipeline.expected_specs import hash_shapes
from backendmap.parallel.pipeline.placeholders import EXAMPLE_HINT, PipelineError
from backendmap.parallel.pipeline.shards import Sharding
from backendmap.parallel.pipeline.split import StageSplit
from backendmap.parallel.pipeline.stage_pass import StagedModel
from backendmap.parallel.pipeline.step import PipelineStep
from backendmap.parallel.pipeline.tied_weights import TiedWeights
from backendmap.parallel.pipeline.trace import PipelineTrace

if TYPE_CHECKING:
    from backendmap.parallel.pipeline.stage import Schedule

TRAINING_HINT = (
    "A pipelined model trains with backendmap.forward_backward(model, batch, microbatches=...), "
    "which returns the loss. For its outputs, call it under torch.no_grad()."
)
_ACTION = "a call of a pipelined model"
_HINT = "Make the same calls on all ranks, in the same mode and with as many micro-batches."


def get_pipeline(model: nn.Module) -> Pipeline | None:
    """Return the pipeline of a model, or of the first of its modules that has one."""
    states = (module_state.get_state(module) for module in model.modules())
    return next((state.pipeline for state in states if state and state.pipeline), None)


class Pipeline:
    """The pipeline of one model.

    Attributes:
        split: its stages.
        ranks: the pipeline rank of each stage.
    """

    def __init__(
        self,
        model: nn.Module,
        dims: ParallelDims,
        split: StageSplit,
        traces: Sequence[PipelineTrace],
        schedule: str,
        *,
        check_inputs: bool,
    ) -> None:
        self.model, self.dims, self.split, self.schedule = model, dims, split, schedule
        self.ranks = schedules.stage_ranks(schedule, dims.size("pp"))
        self.sharding = Sharding()
        self._proxy, self._example = traces[0].proxy, traces[0].inputs
        self._validated = {_describe_call(trace.inputs, trace.training) for trace in traces}
        self._check_inputs, self._steps = check_inputs, 0
        self._schedules: dict[tuple[int, bool], Schedule] = {}
        self._step: PipelineStep | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Pipeline:
        clone = copy.copy(self)
        clone.model, clone._schedules = copy.deepcopy(self.model, memo), {}
        clone.sharding = copy.deepcopy(self.sharding, memo)
        return clone

    @property
    def has_last_stage(self) -> bool:
        return self.ranks[-1] == self.dims.rank("pp")

    @dynamo_disable
    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Collective: encloses the model's call, or its ``forward`` if that is called alone."""
        if (step := self._step) is None:
            return self._evaluate(partial(self.call, method, *args, **kwargs), args, kwargs)
        if step.is_in_call:
            return method(*args, **kwargs)
        given = signature.bind_arguments(self.model, args, kwargs)
        inputs = get_integration(self.model).without_cache(self.model, given)
        self._validate_once(inputs)
        positional = given.keys() - kwargs.keys()
        return step.call_model(method, args, {k: inputs[k] for k in inputs if k not in positional})

    @dynamo_disable
    def forward(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Collective: stands in for the model's own ``forward``."""
        if self._step is None or not self._step.is_in_call:
            return self.call(partial(self.forward, method), *args, **kwargs)
        return self._step.run_forward(method, args, kwargs)

    def validate_call(self, inputs: Mapping[str, Any]) -> None:
        """Trace a call with a new kind of arguments, and have the stages send what it needs."""
        self._validate_once(get_integration(self.model).without_cache(self.model, dict(inputs)))

    def _validate_once(self, inputs: dict[str, Any]) -> None:
        if (kind := _describe_call(inputs, self.model.training)) not in self._validated:
            with without_modes():  # What watches the step's loss would take the proxy's for it.
                self._validate(inputs)
            self._validated.add(kind)

    def _validate(self, inputs: dict[str, Any]) -> None:
        for integration in get_integrations():
            integration.check_pipeline_call(inputs)
        try:
            trace = validate.trace_call(self._proxy, inputs, self._example, self.model.training)
        except Exception as error:
            if self.dims.rank() == 0:
                warnings.warn(
                    f"The pipeline's stages are not validated for a call with {', '.join(inputs)}, "
                    f"which cannot be traced: {type(error).__name__}: {error!s:.200}. "
                    f"{EXAMPLE_HINT}",
                    stacklevel=1,
                )
        else:
            self.split.add_trace(trace)
            validate.validate_split(trace, self.split)

    def _evaluate(self, function: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            raise PipelineError(TRAINING_HINT)
        if pp_shards.is_in_step():
            raise PipelineError(
                "A pipelined model cannot be called inside another's step, where the stages are at "
                "different micro-batches. Call it beforehand, or keep it whole on each rank."
            )
        inputs = signature.bind_arguments(self.model, args, kwargs)
        with collective_check([world_control_group()], _ACTION, _HINT):
            self.validate_call(inputs)
            self.prepare(1)
        with torch.inference_mode(False), torch.no_grad():
            results = self.run([function], inputs)
            return outputs.broadcast_output(next(iter(results), None), self.dims, self.ranks[-1])

    def prepare(self, microbatches: int) -> None:
        """Make the schedule for `run`, or raise if there is none. Does not communicate."""
        from backendmap.parallel.pipeline.stage import Schedule

        if self._step is not None:
            raise PipelineError("A step of a pipelined model cannot begin inside another.")
        if (key := (microbatches, torch.is_grad_enabled())) not in self._schedules:
            self._schedules[key] = Schedule(self.model, self.dims, self.schedule, *key)

    def run(self, functions: Sequence[Callable[[], Any]], inputs: object) -> list[Any]:
        """Collective: run one step, with its backward passes if autograd is on.

        Args:
            functions: see `PipelineStep`.
            inputs: what they pass to the model, which all stages must have alike.

        Returns:
            The functions' results on the ranks of the last stage, and else nothing.
        """
        user_optimizers.finish_step()
        with traversal.cached_traversal(self.model):
            return self._run(functions, inputs)

    def _run(self, functions: Sequence[Callable[[], Any]], inputs: object) -> list[Any]:
        dims, key = self.dims, (len(functions), torch.is_grad_enabled())
        late = LateChecks()
        seed, shapes, error = self._compare_stages(inputs, len(functions), late)
        staged = StagedModel.of(
            self.model, self.split, dims.device, self.sharding, pp_shards.get_absent_shape
        )
        refs = traversal.parameter_refs(self.model)
        tied = TiedWeights(refs if key[1] else (), dims)
        is_scaled = precision.find_scaler(self.model) is not None
        may_split = "1F1B" not in self.schedule and self._may_split_backward(is_scaled)
        self._steps += key[1]
        if compares_copies := key[1] and self._steps.bit_count() == 1:
            error = tied.compare_copies() or error
        # All ranks of a replica have judged its inputs alike, so a single one needs no message.
        if compares_copies or error or dims.size("dp") > 1:
            compare_calls([world_control_group()], CollectiveCall(_ACTION), _HINT, error)
        step = self._step = PipelineStep(
            staged, dims, functions, seed, is_scaled=is_scaled, may_split_backward=may_split
        )
        schedule = self._schedules.pop(key)
        try:
            tied.start_step()
            with sharded_param.stage_calls(refs), exec_order.uncounted_passes():
                schedule.run(step, shapes)
            step.finish()
        finally:
            self._step = None
        tied.finish_step()
        # The last stage alone has run all of the containers' code.
        for name in sorted(self.split.buffers):
            outputs.broadcast_buffer(traversal.get_ref(self.model, name).raw, dims, self.ranks[-1])
        error = late.find_error(wait=True) or step.error
        try:
            compare_calls([world_control_group()], CollectiveCall(_ACTION), _HINT, error)
        except Exception:
            exec_order.forget_passes()
            raise
        self._schedules[key] = schedule  # After an error, torch's stages would hold its graphs.
        if key[1]:
            stage_grads.finish_stage_grads(self.model, dims)
        return step.results

    def _may_split_backward(self, is_scaled: bool) -> bool:
        """Whether nothing but autograd acts on a backward pass, and no layer is recomputed."""
        chains = [chain for _, chain in traversal.named_wrapper_chains(self.model)]
        return not (
            is_scaled
            or self.sharding.sequence_parallel
            or self.dims.size("dp", "cp") * self.dims.size("ep") > 1
            or any(len(c) > 1 or vars(c[0]).get("gradient_checkpointing") for c in chains)
        )

    def _compare_stages(
        self, inputs: object, microbatches: int, late: LateChecks
    ) -> tuple[int, list[int], Exception | None]:
        """Collective: compare the inputs of the replica's ranks.

        Returns:
            Its seed; the `hash_shapes`, if all have the same; and an error if the inputs differ.
        """
        dims, axes = self.dims, ("pp", "cp", "tp")
        given = [("", inputs)] if self._check_inputs else []
        digest, on_device = digests.split_digest(given, dims.device)
        control = dims._control_group(*axes)
        shapes = hash_shapes(inputs, microbatches)
        row = [rng.draw_seed(dims.device), hash_repr(shapes), *digest]
        sent = torch.tensor(row, dtype=torch.float64, device="cpu")
        joined = collectives.all_gather_flat(sent, [len(sent)] * control.size, control)
        rows = joined.view(control.size, -1).tolist()
        error = self._judge_inputs([row[2:] for row in rows])
        if on_device is not None and error is None:
            counts = [len(on_device)] * dims.size("pp")
            gathered = collectives.all_gather_flat(on_device, counts, dims.group("pp"))
            late.add(gathered.view(len(counts), -1), self._judge_inputs)
        return int(rows[0][0]), shapes if len({row[1] for row in rows}) == 1 else [], error

    def _judge_inputs(self, rows: list[list[float]]) -> ValueError | None:
        if all(digests.digests_match(rows[0], row) for row in rows[1:]):
            return None
        return ValueError(
            "The ranks of one pipeline were given different inputs, but compute one batch "
            'together. Give all stages the batch of parallel_dims(model).rank("dp").'
        )


def _describe_call(inputs: Mapping[str, Any], training: bool) -> tuple[object, ...]:
    """Return what may choose a call's path: its mode, its flags, and which tensors it has."""
    described = (
        (path, value if isinstance(value, bool) else getattr(value, "ndim", type(value)))
        for path, value in records.name_inputs((), dict(inputs)).items()
        if value is not None
    )
    return training, frozenset(described)
