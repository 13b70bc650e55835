"""Running the accumulated batches of one optimizer step as the micro-batches of a pipeline.

The trainer's loop asks for one batch's loss at a time. The first request runs them all, and each
gets its own loss, and the logs that were made for it, from the last stage.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from backendmap.integrations.transformers import trainer_attributes
from backendmap.integrations.transformers.trainer_loss import LossMixin, Share
from backendmap.model.module_state import replaced_attrs
from backendmap.parallel.microbatches import run_microbatches
from backendmap.parallel.pipeline.pipeline import Pipeline, get_pipeline


class _Microbatch(NamedTuple):
    inputs: Any
    num_items: Any
    share: Share | None


class _Result(NamedTuple):
    """What a micro-batch leaves: its loss, and the arguments of its calls of ``log``."""

    loss: torch.Tensor
    logs: list[tuple[Any, Any]]


class PipelineMixin(LossMixin):
    """The part of `TrainerMixin` that trains a model with ``pp``."""

    def _wrap_steps(self) -> None:
        super()._wrap_steps()
        self._microbatches: list[_Microbatch] = []  # Those that have been read, and not yet run.
        self._results: list[_Result] = []  # Those that the loop has not yet asked for.

    @property
    def _pipeline(self) -> Pipeline | None:
        return get_pipeline(self.model) if self.accelerator._dims.size("pp") > 1 else None

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, num_items = super().get_batch_samples(*args, **kwargs)
        self._microbatches, self._results = [], []
        if self._pipeline is not None and not self._has_own_step:
            shares: Sequence[Share | None] = self._shares or [None] * len(batches)
            self._microbatches = [
                _Microbatch(batch, share.num_items if share else num_items, share)
                for batch, share in zip(batches, shares, strict=True)
            ]
        return batches, num_items

    @property
    def _has_own_step(self) -> bool:
        """Whether a subclass may change a batch, or expect its gradients, around the step."""
        return type(self).training_step is not PipelineMixin.training_step

    def _check_pipeline(self) -> None:
        """Raise if the pipeline cannot evaluate, and warn if its stages will only take turns."""
        if self._pipeline is None:
            return
        if getattr(self.args, "predict_with_generate", False):
            raise NotImplementedError(
                "predict_with_generate cannot be used with pp: a pipelined model cannot generate. "
                "Leave it out, or use tp, cp or dp."
            )
        if self._has_own_step:
            warnings.warn(
                f"{type(self).__name__} has a training_step of its own, so its batches go through "
                "the pipeline one at a time, and only one stage works at once. Override "
                "compute_loss instead.",
                stacklevel=1,
            )

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        step = super().training_step
        if (pipeline := self._pipeline) is None:
            return step(model, inputs, num_items_in_batch)
        if not self._results:
            batches = self._microbatches or [_Microbatch(inputs, num_items_in_batch, None)]
            count = _count_runnable(pipeline, len(batches))
            self._microbatches = batches[count:]
            self._results = self._run_pipeline(pipeline, partial(step, model), batches[:count])
        loss, logs = self._results.pop(0)
        for args, kwargs in logs:
            self.log(*args, **kwargs)
        return loss

    def _run_pipeline(
        self, pipeline: Pipeline, step: Callable[..., Any], batches: list[_Microbatch]
    ) -> list[_Result]:
        """Collective: run the forward and backward passes, and return what the last stage saw."""
        accelerator, results = self.accelerator, []
        ends_step = accelerator.sync_gradients or not (self._has_own_step or self._microbatches)

        def run(batch: _Microbatch) -> torch.Tensor:
            logs: list[tuple[Any, Any]] = []
            syncs = {"sync_gradients": ends_step and batch is batches[-1]}
            with (
                self._using(batch.share) if batch.share else nullcontext(),
                replaced_attrs(self, {"log": lambda *args, **kwargs: logs.append((args, kwargs))}),
                replaced_attrs(accelerator.gradient_state, syncs),
                accelerator._deferring_backward() as deferred,
            ):
                results.append(_Result(step(batch.inputs, batch.num_items), logs))
            return deferred[0]

        before = trainer_attributes.encode_attributes(self)
        functions = [partial(run, batch) for batch in batches]
        run_microbatches(self.model, functions, [batch.inputs for batch in batches])
        found = trainer_attributes.copy_from_last_stage(self, pipeline, before, results)
        return [_Result(*each) for each in found]


def _count_runnable(pipeline: Pipeline, count: int) -> int:
    """Return how many of so many micro-batches the schedule can run in one step."""
    for size in range(count, 0, -1):
        try:
            pipeline.prepare(size)
        except ValueError:
            continue
        return size
    raise ValueError(
        f'The schedule "{pipeline.schedule}" cannot run a step of {count} batches. Make '
        f"gradient_accumulation_steps, and the batches in an epoch, a multiple of "
        f'{len(pipeline.ranks)}, or use schedule="1F1B".'
    )
