"""Weighting the replicas' losses, so that their mean is one process's loss on the global batch.

A loss is either a mean over the replica's batch, or a sum that is divided by
``num_items_in_batch``, and nothing tells which. The first kind needs a weight: the replica's part
of the global batch. The second is right with any weight, if its divisor has that weight too.
"""

from __future__ import annotations

import dis
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LabelSmoother

from backendmap.distributed.collectives import all_reduce
from backendmap.integrations.accelerate.data_loader import BatchSizes, get_batch_sizes
from backendmap.integrations.transformers.models import architecture_of, is_transformers_model
from backendmap.integrations.transformers.trainer_logits import LazyLabelSmoother, lazy_logits
from backendmap.model.containers import map_tensors
from backendmap.model.module_state import replaced_attrs
from backendmap.parallel.context.tensor import full_tensor

# The architectures whose own loss is a mean over the labels that are not ignored.
_MEAN_OVER_LABELS = (
    "ForCausalLM",
    "ForConditionalGeneration",
    "ForMaskedLM",
    "ForTokenClassification",
    "LMHeadModel",
)


def is_library(definition: Any) -> bool:
    """Whether a class or function is one of the libraries', and not a user's."""
    return definition.__module__.partition(".")[0] in ("backendmap", "transformers", "trl")


def warn_per_replica(trainer: Any, setting: str, cure: str = "Use tp or cp") -> None:
    """Warn of a part of the loss that each replica takes over its own batch, if there are two."""
    if (replicas := trainer.accelerator.num_processes) > 1:
        warnings.warn(
            f"{setting} is taken over each replica's own batch. So with dp={replicas} it is as "
            f"under DDP, and not as in one process. {cure} to get the numbers of one process.",
            stacklevel=1,
        )


def _ignores_num_items(function: Any) -> bool:
    """Whether a user's function neither uses ``num_items_in_batch`` nor passes it on."""
    if not inspect.isfunction(function) or is_library(function):
        return False
    names = " ".join(str(each.argval) for each in dis.get_instructions(function))
    return "num_items" not in names and "kwargs" not in names


class Share(NamedTuple):
    """This replica's part of a global batch, and the ``num_items_in_batch`` that goes with it."""

    sizes: BatchSizes
    weight: torch.Tensor | float
    num_items: torch.Tensor | None

    def weigh(self, loss: torch.Tensor) -> torch.Tensor:
        # A mean over no labels is NaN.
        return torch.where(loss.new_zeros(()) < self.weight, loss * self.weight, 0)


class LossMixin(transformers.Trainer):
    """The part of `TrainerMixin` that computes and logs the loss of the global batch."""

    gather_function: Callable[..., Any]
    label_smoother: Any
    training_step: Callable[..., Any]

    def _wrap_steps(self) -> None:
        self._shares: list[Share] = []  # Those of the batches that have been read ahead.
        self._share: Share | None = None
        self._last_sizes: BatchSizes = None
        # On the instance, so as to be outside a subclass's methods too.
        cls: Any = type(self)
        self.training_step = partial(self._training_step, cls.training_step)
        self.prediction_step = partial(self._prediction_step, cls.prediction_step)

    def _check_loss(self) -> None:
        """Warn of what no weight can turn into the loss of the global batch."""
        has_router = getattr(getattr(self.model, "config", None), "output_router_logits", False)
        if getattr(self, "aux_loss_enabled", has_router):  # TRL's trainers turn it on themselves.
            warn_per_replica(self, "The router's loss (router_aux_loss_coef)")
        own = inspect.unwrap(self.compute_loss_func or type(self).compute_loss)
        if self._architecture.endswith(_MEAN_OVER_LABELS) and _ignores_num_items(own):
            setting = f"A mean over the labels in {own.__qualname__}"
            warn_per_replica(self, setting, "Divide a sum by num_items_in_batch")

    def _speed_up_smoothing(self) -> None:
        if type(smoother := self.label_smoother) is LabelSmoother:
            self.label_smoother = LazyLabelSmoother(smoother.epsilon, smoother.ignore_index)

    def _run_loss_parallel(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with lazy_logits(self):
            return step(*args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if self.accelerator.num_processes == 1:
            return super().get_batch_samples(epoch_iterator, *args, **kwargs)
        sizes: list[BatchSizes] = []

        def read() -> Any:
            batch = next(epoch_iterator, None)
            loader = self.accelerator.gradient_state.active_dataloader
            if batch is not None:
                sizes.append(get_batch_sizes(loader, self.accelerator.num_processes, forget=True))
            return batch

        with replaced_attrs(self.args, {"average_tokens_across_devices": False}):
            batches, own_items = super().get_batch_samples(iter(read, None), *args, **kwargs)
        self._shares = self._get_shares(batches, sizes, own_items)
        return batches, own_items

    def _get_shares(
        self, batches: list[Any], sizes: list[BatchSizes], own_items: Any
    ) -> list[Share]:
        """Collective: return this replica's share of each batch of one step."""
        accelerator = self.accelerator
        weights: Any = [accelerator._loss_weight(each) for each in sizes]
        counts = [self._count_labels(batch) for batch in batches]
        if not (self.args.average_tokens_across_devices and counts) or any(
            n is None for n in counts
        ):
            return [Share(*each, own_items) for each in zip(sizes, weights, strict=True)]
        own = torch.stack([count * bool(w) for count, w in zip(counts, weights, strict=True)])
        means = all_reduce(own, accelerator._dims.group("dp")) / accelerator.num_processes
        if self._is_mean_over_labels:
            weights = torch.where(means > 0, own / means, 1)
        total = means.sum()
        return [
            Share(size, weight, None if own_items is None else total * (weight + (weight == 0)))
            for size, weight in zip(sizes, weights, strict=True)
        ]

    def _count_labels(self, batch: Any) -> Any:
        with (
            replaced_attrs(self, {"model_accepts_loss_kwargs": True}),
            replaced_attrs(self.args, {"average_tokens_across_devices": False}),
        ):
            return super()._get_num_items_in_batch([batch], self.args.device)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if self._share is not None:
            return self._share.num_items
        return super()._get_num_items_in_batch(batch_samples, device)

    @cached_property
    def _architecture(self) -> str:
        model = next(filter(is_transformers_model, self.model.modules()), self.model)
        return architecture_of(model).__name__

    @cached_property
    def _is_mean_over_labels(self) -> bool:
        """Whether that is known of the loss. Any other is taken for a mean over the samples."""
        is_own = self.compute_loss_func is None and is_library(type(self).compute_loss)
        return is_own and self._architecture.endswith(_MEAN_OVER_LABELS)

    @contextmanager
    def _using(self, share: Share) -> Iterator[None]:
        smoother = self.label_smoother
        if smoother and self._architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
            # transformers goes by the name of the model's class, which FSDP2 has changed.
            smoother = partial(smoother, shift_labels=True)
        with (
            replaced_attrs(self, {"_share": share, "label_smoother": smoother}),
            # Or else the loss is multiplied by the number of replicas, whatever its kind.
            replaced_attrs(self.args, {"average_tokens_across_devices": False}),
            self.accelerator._use_batch(share.sizes, share.weight),
        ):
            yield

    def _training_step(
        self,
        step: Callable[..., Any],
        model: nn.Module,
        inputs: Any,
        num_items_in_batch: Any = None,
    ) -> torch.Tensor:
        step = partial(self._run_loss_parallel, step)
        if not self._shares:
            return step(self, model, inputs, num_items_in_batch)
        share = self._shares.pop(0)
        self._last_sizes = share.sizes
        with self._using(share):
            return share.weigh(step(self, model, inputs, share.num_items))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with self.accelerator._use_batch(self._last_sizes):
            super()._track_num_input_tokens(inputs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.gather_function == self.accelerator.gather:
            self.gather_function = self._gather_for_seq2seq
        return super().evaluation_loop(*args, **kwargs)

    def _gather_for_seq2seq(self, values: Any) -> Any:
        """``Seq2SeqTrainer`` gives the loss of a short last batch the weight of a full one."""
        if torch.is_tensor(values) and values.dim() == 1 and values.is_floating_point():
            with self.accelerator._use_batch(None):
                return self.accelerator.gather(values)
        return self.accelerator.gather(values)

    def _prediction_step(
        self, step: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Collective: return the global batch's loss, and the logits of entire sequences."""
        accelerator = self.accelerator
        if args[0] if args else kwargs.get("prediction_loss_only"):
            step = partial(self._run_loss_parallel, step)
        if accelerator.num_processes == 1:
            return map_tensors(full_tensor, step(self, model, inputs, *args, **kwargs))
        with replaced_attrs(self.args, {"average_tokens_across_devices": False}):
            own_items = self._get_num_items_in_batch([inputs], self.args.device)
        (share,) = self._get_shares([inputs], [accelerator._batch_sizes], own_items)
        with self._using(share):
            loss, *outputs = map_tensors(full_tensor, step(self, model, inputs, *args, **kwargs))
        if loss is not None:
            with accelerator._use_batch(None):
                loss = accelerator.reduce(share.weigh(loss), "mean")
        return loss, *outputs
