"""TRL's ``GRPOTrainer``, for a model that backendmap has sharded.

TRL gathers, seeds and sizes its batches by process. Here that is done by data-parallel replica.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import trl
from accelerate.utils import set_seed
from torch import nn
from trl.trainer import grpo_trainer

from backendmap.distributed.process_group import broadcast_
from backendmap.integrations.transformers.trainer import TrainerMixin
from backendmap.integrations.transformers.trainer_loss import warn_per_replica
from backendmap.integrations.trl.patches import replaced_globals
from backendmap.integrations.trl.reference_mixin import ReferenceMixin
from backendmap.model.topology import parallel_dims

_GIVEN_SIZE = "_backendmap_generation_batch_size"


def _record_given_size(post_init: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(post_init)
    def record(config: Any) -> None:
        vars(config)[_GIVEN_SIZE] = config.generation_batch_size
        post_init(config)

    return record


# The config derives one of generation_batch_size and steps_per_generation from the other and the
# number of processes. Afterwards nothing tells which of them the user chose.
trl.GRPOConfig.__post_init__ = _record_given_size(trl.GRPOConfig.__post_init__)


def _count_replicas(config: Any, replicas: int) -> None:
    """Derive the size of a generation batch again, for fewer replicas than there are processes."""
    per_step = config.per_device_train_batch_size * replicas
    size = vars(config).get(_GIVEN_SIZE) or per_step * config.steps_per_generation
    if _GIVEN_SIZE not in vars(config) and size != config.generation_batch_size:
        warnings.warn(
            f"generation_batch_size is {size}, not {config.generation_batch_size}, as there are "
            f"{replicas} replicas. To choose it, import GRPOTrainer before making the config.",
            stacklevel=1,
        )
    sizes = {"generation_batch_size": (size, config.num_generations)}
    if config.eval_strategy != "no":
        sizes["per_device_eval_batch_size * dp"] = (
            config.per_device_eval_batch_size * replicas,
            config.num_generations_eval or config.num_generations,
        )
    for name, (rows, generations) in sizes.items():
        if rows % generations:
            raise ValueError(
                f"With dp={replicas}, {name} is {rows}, which num_generations={generations} does "
                "not divide. A per-device batch is one replica's; make it larger."
            )
    config.generation_batch_size, config.steps_per_generation = size, size // per_step


class GRPOMixin(ReferenceMixin, trl.GRPOTrainer):
    """What group relative policy optimization needs beside `TrainerMixin`."""

    _trl_class = trl.GRPOTrainer
    _refused = ReferenceMixin._refused | {
        "use_vllm": "vLLM would be sent each rank's shards as the weights",
        "use_transformers_continuous_batching": "its scheduler would differ between the ranks",
        "cast_lm_head_to_fp32": "it replaces the forward pass of the sharded head",
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _count_replicas(self.args, self.accelerator.num_processes)  # TRL may have made the config.
        if self.tools and self.accelerator.num_processes > 1:
            raise NotImplementedError(
                "tools and environment_factory cannot be used with dp > 1: the replicas would call "
                "generate() different numbers of times. Use tp or cp."
            )
        if self._entropy_bonus_enabled:
            warn_per_replica(self, "The entropy bonus (entropy_coef)")
        # Each replica shuffles its own rows of a generation batch into micro-batches.
        steps = self.args.steps_per_generation
        if self.args.gradient_accumulation_steps % steps:
            warn_per_replica(self, f"The shuffle for steps_per_generation={steps}")
        elif steps > 1 and self.loss_type == "bnpo":
            warn_per_replica(self, 'loss_type="bnpo" with accumulation')
        elif steps > 1 and self.top_entropy_quantile < 1:
            warn_per_replica(self, "The shuffle for top_entropy_quantile with accumulation")

    def _compute_loss(self, model: nn.Module, inputs: Any) -> torch.Tensor:
        loss = super()._compute_loss(model, inputs)
        if self.loss_type == "bnpo" and self.accelerator.num_processes > 1:
            return loss * self._token_weight(inputs["completion_mask"] * inputs.get("tool_mask", 1))
        return loss

    def _check_config(self, model: Any, config: Any) -> None:
        super()._check_config(model, config)
        if config is not None and isinstance(model, nn.Module):
            _count_replicas(config, parallel_dims(model).size("dp"))

    def _get_init_globals(self, model: Any) -> dict[str, Any]:
        return super()._get_init_globals(model) | {"set_seed": self._set_seed}

    def _set_seed(self, seed: int, device_specific: bool = False) -> None:
        set_seed(seed + (self.accelerator.process_index if device_specific else 0))

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super()._get_dataloader(*args, **kwargs)
        # Each pass then draws once from torch's generator, as TRL's does. So one replica samples
        # and shuffles what one process would.
        loader.base_dataloader.generator = None
        return loader

    def _generate_and_score_completions(self, inputs: list[Any]) -> dict[str, Any]:
        logged, everyones = self._logs["advantages"], list[float]()
        self._logs["advantages"] = everyones
        try:
            with replaced_globals(
                grpo_trainer,
                gather=self._gather_rewards,
                gather_object=self.accelerator._gather_objects,
            ):
                output: dict[str, Any] = super()._generate_and_score_completions(inputs)
        finally:
            logged.extend(everyones)
            self._logs["advantages"] = logged
        if (sizes := self.accelerator._batch_sizes) is not None:
            # The last batch of an evaluation is short, and TRL takes all replicas' for one size.
            start = sum(sizes[: self.accelerator.process_index])
            own = everyones[start : start + len(inputs)] or [0.0] * len(inputs)
            output["advantages"] = output["advantages"].new_tensor(own)
            # A loss that is divided by this must not get the replica's weight too.
            weight = self.accelerator._loss_weight(sizes)
            output["num_items_in_batch"] = output["num_items_in_batch"] * weight
        return output

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self.gather_function = self._gather_losses
        return super().evaluation_loop(*args, **kwargs)

    def _gather_losses(self, losses: torch.Tensor) -> torch.Tensor:
        """Weigh the last batch as TRL does: by the remainder of the prompts, not of the rows."""
        loader = self.accelerator.gradient_state
        rows = loader.remainder if loader.end_of_dataloader and loader.remainder > 0 else None
        return losses.repeat(self.accelerator.num_processes)[:rows]  # All have the same loss.

    def _gather_rewards(self, rewards: torch.Tensor) -> torch.Tensor:
        """Collective: a judge may not repeat itself, so a replica takes its first rank's."""
        if (group := parallel_dims(self.model).group("cp", "tp")).size > 1:
            broadcast_(rewards, group)
        return self.accelerator.gather(rewards)


class GRPOTrainer(TrainerMixin, GRPOMixin):
    """TRL's ``GRPOTrainer`` for a plain or a parallelized model. It takes the same arguments."""
