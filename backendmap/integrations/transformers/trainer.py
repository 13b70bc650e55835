"""transformers' ``Trainer``, for a model that backendmap has sharded."""

from __future__ import annotations

from functools import cached_property
from math import prod
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import nn

from backendmap.adapters.trainable import adapted_layers
from backendmap.distributed import state
from backendmap.distributed.consensus import all_reduce_max
from backendmap.distributed.device_mesh import world_control_group
from backendmap.integrations.accelerate.accelerator import Accelerator, is_placed
from backendmap.integrations.transformers.trainer_checkpoints import CheckpointMixin
from backendmap.integrations.transformers.trainer_loss import is_library
from backendmap.integrations.transformers.trainer_pipeline import PipelineMixin
from backendmap.model import traversal
from backendmap.model.module_state import replaced_attrs
from backendmap.model.topology import parallel_dims

_SHARDS_AGAIN = "parallelize() shards the model"
_CASTS = "it would cast the shards for good. Pass precision= or dtype= to from_pretrained()"
# The arguments that cannot be honoured, and why.
_REFUSED = {
    "fsdp": _SHARDS_AGAIN,
    "deepspeed": _SHARDS_AGAIN,
    "parallelism_config": _SHARDS_AGAIN,
    "auto_find_batch_size": "the ranks would not run out of memory together",
    "fp16_full_eval": _CASTS,
    "bf16_full_eval": _CASTS,
    "save_on_each_node": "each rank writes its shards, to a folder that all must share",
    "use_liger_kernel": "its kernels would replace the sharded layers",
    "enable_jit_checkpoint": "a signal does not reach all ranks in the same step",
}
_CONTROL_FLAGS = (
    "should_log",
    "should_evaluate",
    "should_save",
    "should_epoch_stop",
    "should_training_stop",
)


class TrainerMixin(PipelineMixin, CheckpointMixin):
    """Makes a subclass of transformers' ``Trainer`` train a sharded model.

    Wherever it is listed, a user's own overrides come first, and reach it through ``super()``.
    ``per_device_train_batch_size`` is one data-parallel replica's batch, and ``self.accelerator``
    counts replicas as processes. All ranks must call ``train``, ``evaluate``, ``predict`` and
    ``save_model``.

    Args:
        *args: as for the trainer.
        **kwargs: the same.

    Raises:
        NotImplementedError: one of the ``TrainingArguments`` cannot be honoured.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if any(base.__module__.startswith("trl.") for base in cls.__mro__):
            from backendmap.integrations.trl.mixins import insert_mixin

            insert_mixin(cls)
        if TrainerMixin in cls.__bases__:
            # Some of its methods replace the library's, and would skip a user's below them.
            others = [base for base in cls.__bases__ if base is not TrainerMixin]
            after = max((i + 1 for i, base in enumerate(others) if _is_users(base)), default=0)
            if after:
                cls.__bases__ = (*others[:after], TrainerMixin, *others[after:])

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        name = "validate_quantization_for_training"
        validate = getattr(transformers.trainer, name)
        # It knows only PEFT's adapters, and would take a model with ours for one that cannot train.
        with replaced_attrs(
            transformers.trainer, {name: lambda m: adapted_layers(m) or validate(m)}
        ):
            super().__init__(*args, **kwargs)
        self._check_loss()
        self._check_pipeline()
        self._speed_up_smoothing()

    def create_accelerator_and_postprocess(self) -> None:
        for name, reason in _REFUSED.items():
            if getattr(self.args, name, None):
                raise NotImplementedError(f"{name} cannot be used: {reason}. Leave it out.")
        super().create_accelerator_and_postprocess()
        self.accelerator = Accelerator(**self._accelerator_args)
        self.accelerator.even_batches = False  # Or else repeated rows would count.
        # Which takes tensors of any length, and objects, without eval_use_gather_object.
        self.gather_function = self.accelerator.gather_for_metrics
        self._wrap_steps()
        if self.model is not None:
            self.accelerator._use_dims(parallel_dims(self.model))

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._accelerator_args: dict[str, Any] = super()._build_accelerator_args(**kwargs)
        return self._accelerator_args

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = super().call_model_init(*args, **kwargs)
        self.accelerator._use_dims(parallel_dims(model))
        return model

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not is_placed(model):
            super()._move_model_to_device(model, device)

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * self._batches_at_once

    @property
    def _batches_at_once(self) -> int:
        return 1 if self.accelerator.split_batches else self.accelerator.num_processes

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        # The sampler of "batch_rebalance" deals the samples out by these.
        replicas = SimpleNamespace(
            num_processes=self.accelerator.num_processes,
            process_index=self.accelerator.process_index,
        )
        with replaced_attrs(self.args, {"distributed_state": replicas}):
            return self._for_global_batch(super()._get_train_sampler(*args, **kwargs))

    def _get_eval_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_global_batch(super()._get_eval_sampler(*args, **kwargs))

    def _for_global_batch(self, sampler: Any) -> Any:
        """Make an order that depends on the batch size the same for any number of replicas."""
        if isinstance(sampler, transformers.trainer_pt_utils.LengthGroupedSampler):
            sampler.batch_size *= self._batches_at_once
        return sampler

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new:
            _merge_param_groups(optimizer)
        return optimizer

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        return False  # The accelerator clips any mixture.

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        has_events = self._agree_on_control()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if has_events:
            self._agree_on_control()

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        metrics = super()._evaluate(*args, **kwargs)
        self._agree_on_control()
        return metrics

    def _agree_on_control(self) -> bool:
        """Collective: set each flag that is set on any rank. Return whether there is one."""
        # A callback may go by the clock, or by what only rank 0 knows.
        flags = [int(getattr(self.control, name)) for name in _CONTROL_FLAGS]
        if state.world_groups():
            flags = all_reduce_max([world_control_group()], flags)
        for name, is_set in zip(_CONTROL_FLAGS, flags, strict=True):
            setattr(self.control, name, bool(is_set))
        return any(flags)

    @cached_property
    def _flops_per_token(self) -> float:
        """This rank's part of them, as transformers sums them over the ranks."""
        embeddings = {id(layer) for _, layer in traversal.find(self.model, "embedding")}
        refs = traversal.unique_refs(traversal.parameter_refs(self.model))
        count = sum(prod(ref.piece().shape) for ref in refs if id(ref.layer) not in embeddings)
        return 6 * count * self.accelerator.num_processes / state.world_size()

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        name = getattr(self.model, "main_input_name", "input_ids")
        is_counted = name in inputs and hasattr(self.model, "num_parameters")
        return inputs[name].numel() * self._flops_per_token if is_counted else 0


def _is_users(base: type) -> bool:
    return issubclass(base, transformers.Trainer) and not is_library(base)


def _merge_param_groups(optimizer: torch.optim.Optimizer) -> None:
    """Undo transformers' split of the groups by mesh, so that a checkpoint fits any layout."""
    merged: dict[str, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        options = repr({key: value for key, value in group.items() if key != "params"})
        if group["params"] and (first := merged.setdefault(options, group)) is not group:
            first["params"] += group["params"]
    optimizer.param_groups[:] = merged.values()


class Trainer(TrainerMixin):
    """transformers' ``Trainer`` with `TrainerMixin`. It takes the same arguments."""
