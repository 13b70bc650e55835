"""What a trainer saves and loads.

A folder ``checkpoint-N`` has what transformers writes, so it loads as a model. In the place of the
optimizer's and the generators' files it has a checkpoint of backendmap, which fits any layout.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.trainer import (
    OPTIMIZER_NAME,
    SCHEDULER_NAME,
    TRAINER_STATE_NAME,
    TRAINING_ARGS_NAME,
)
from transformers.utils import ADAPTER_CONFIG_NAME, SAFE_WEIGHTS_NAME

from backendmap import adapters, checkpoint
from backendmap.adapters.trainable import active_name, adapted_layers
from backendmap.checkpoint import reading
from backendmap.checkpoint.rank_state import load_rng_state
from backendmap.distributed import state
from backendmap.distributed.barrier import monitored_barrier
from backendmap.distributed.consensus import collective_check
from backendmap.integrations.accelerate.accelerator import is_placed
from backendmap.integrations.peft.classes import is_peft_model
from backendmap.integrations.transformers.models import is_transformers_model
from backendmap.model.state_dict import full_state_dict

_SHARDS = "backendmap"


class CheckpointMixin(transformers.Trainer):
    """The part of `TrainerMixin` that saves the model, and saves and resumes a run."""

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _find_last_checkpoint(self.args.output_dir)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        model, folder = self.model, output_dir or self.args.output_dir
        is_peft = is_peft_model(model)
        if adapted_layers(model) and not is_peft:
            if is_placed(model) or self.args.should_save:
                adapters.save(model, folder)
        elif not is_placed(model):
            if self.args.should_save:
                super()._save(folder, state_dict)
            return
        elif is_peft or is_transformers_model(model):
            model.save_pretrained(folder, is_main_process=self.args.should_save)
        else:
            weights = full_state_dict(model)
            if self.args.should_save:
                os.makedirs(folder, exist_ok=True)
                copies = {name: weight.contiguous().clone() for name, weight in weights.items()}
                save_file(copies, Path(folder, SAFE_WEIGHTS_NAME), metadata={"format": "pt"})
        if self.args.should_save:
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, Path(folder, TRAINING_ARGS_NAME))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        monitored_barrier("save_model()")
        # Some versions of transformers call _save on rank 0 alone.
        self._save(output_dir)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"batch_size": self.get_total_train_batch_size(self.args)}
        checkpoint.save(
            Path(output_dir, _SHARDS),
            self.model,
            self.optimizer.optimizer,
            extra=extra,
            exclude_frozen_parameters=is_peft_model(self.model) or bool(adapted_layers(self.model)),
        )
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        """The checkpoint has them."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if (folder / _SHARDS).is_dir():
            return  # The weights come with the optimizer's state.
        if (folder / OPTIMIZER_NAME).exists():
            raise NotImplementedError(
                f"{folder} is from transformers' own Trainer, whose {OPTIMIZER_NAME} cannot be "
                "sharded. Remove that file to go on with a new optimizer and schedule."
            )
        self._load_weights(folder)

    def _load_optimizer_and_scheduler(self, checkpoint_dir: str | None) -> None:
        if checkpoint_dir is None or not (shards := Path(checkpoint_dir, _SHARDS)).is_dir():
            return
        with collective_check(state.world_groups(), "resume_from_checkpoint", ""):
            saved = reading.open_checkpoint(shards).extra["batch_size"]
            batch_size = self.get_total_train_batch_size(self.args)
            if saved != batch_size and not self.args.ignore_data_skip:
                raise ValueError(
                    f"{checkpoint_dir} was trained with a global batch of {saved}, and this run "
                    f"has {batch_size}, so it would repeat or skip samples. Keep per_device_train_"
                    "batch_size * gradient_accumulation_steps * dp, or set ignore_data_skip=True."
                )
            schedule = torch.load(Path(checkpoint_dir, SCHEDULER_NAME), weights_only=True)
        checkpoint.load(shards, self.model, self.optimizer.optimizer)
        self.lr_scheduler.load_state_dict(schedule)
        super()._load_optimizer_and_scheduler(checkpoint_dir)  # For a subclass's own state.

    def _load_rng_state(self, checkpoint_dir: str | None) -> None:
        if checkpoint_dir is not None and (shards := Path(checkpoint_dir, _SHARDS)).is_dir():
            load_rng_state(shards, self.model)

    def _load_best_model(self) -> None:
        self._load_weights(Path(self.state.best_model_checkpoint))
        # Before rank 0 removes checkpoints, which the others may still be listing.
        self.accelerator.wait_for_everyone()

    def _load_weights(self, folder: Path) -> None:
        """Collective: load what ``save_model`` has written."""
        if is_peft_model(self.model):
            self.model.load_adapter(folder, self.model.active_adapters[0], is_trainable=True)
        elif (folder / ADAPTER_CONFIG_NAME).exists():
            adapters.load(self.model, folder, active_name(self.model))
        else:
            checkpoint.load(folder, self.model)


def _find_last_checkpoint(output_dir: str) -> str:
    """Return the last checkpoint that is complete. The trainer's state is written last."""
    folders = [path.parent for path in Path(output_dir).glob(f"checkpoint-*/{TRAINER_STATE_NAME}")]
    steps = {int(s): f for f in folders if (s := f.name.removeprefix("checkpoint-")).isdigit()}
    if not steps:
        raise ValueError(
            f"{output_dir} has no complete checkpoint. Leave out resume_from_checkpoint."
        )
    return str(steps[max(steps)])
