"""How DPO's and GRPO's trainers get, save and load their reference model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from backendmap import checkpoint
from backendmap.integrations.trl.mixins import TRLMixin
from backendmap.integrations.trl.reference import SyncRefModelCallback, make_reference
from backendmap.parallel.pipeline.pipeline import get_pipeline

_FOLDER = "ref_model"


class ReferenceMixin(TRLMixin):
    """Takes the reference model from the policy, where TRL would load it whole on every rank."""

    def _check_config(self, model: Any, config: Any) -> None:
        super()._check_config(model, config)
        if isinstance(model, nn.Module) and get_pipeline(model) is not None:
            raise NotImplementedError(
                f"{self._trl_class.__name__} cannot train a model with pp: a pipeline cannot "
                "generate, or call a reference model inside its step. Use tp, cp or dp."
            )

    def _get_init_globals(self, model: Any) -> dict[str, Any]:
        found = super()._get_init_globals(model) | {"SyncRefModelCallback": SyncRefModelCallback}
        if isinstance(model, nn.Module):
            found["create_model_from_path"] = self._make_reference
        return found

    def _make_reference(self, *_: object, **__: object) -> nn.Module:
        return make_reference(self.model, is_updated=self.args.sync_ref_model)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.args.sync_ref_model and not self.args.save_only_model:
            # First, since the trainer's state marks a checkpoint as complete.
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            checkpoint.save(Path(self._get_output_dir(trial), name, _FOLDER), self.ref_model)
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint_dir: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint_dir)
        if self.args.sync_ref_model and checkpoint_dir is not None:
            checkpoint.load(Path(checkpoint_dir, _FOLDER), self.ref_model)
