"""TRL's ``DPOTrainer``, for a model that backendmap has sharded."""

from __future__ import annotations

from typing import Any

import torch
import trl
from datasets import Dataset
from torch.utils.data import DataLoader

from backendmap.integrations.transformers.trainer import TrainerMixin
from backendmap.integrations.transformers.trainer_loss import warn_per_replica
from backendmap.integrations.trl.reference_mixin import ReferenceMixin
from backendmap.model.module_state import replaced_attrs


class DPOMixin(ReferenceMixin, trl.DPOTrainer):
    """What direct preference optimization needs beside `TrainerMixin`."""

    _trl_class = trl.DPOTrainer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in {"aot", "aot_unpaired"}.intersection(self.loss_types):
            warn_per_replica(self, f'loss_type="{name}"')
        if "sft" in self.loss_types and self.use_weighting:
            warn_per_replica(self, 'loss_type="sft" with use_weighting')

    def _compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        weights = list(self.loss_weights)
        if "sft" in self.loss_types and self.accelerator.num_processes > 1:
            chosen, _ = inputs["completion_mask"][:, 1:].chunk(2)
            weights[self.loss_types.index("sft")] *= self._token_weight(chosen)
        with replaced_attrs(self, {"loss_weights": weights}):
            return super()._compute_loss(model, inputs, *args, **kwargs)

    def _get_init_globals(self, model: Any) -> dict[str, Any]:
        # The hash, which shards do not have, is for a cache that is not used.
        return super()._get_init_globals(model) | {"hash_module": lambda _: None}

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """Collective: keep the columns in memory. TRL passes them through a file of rank 0's."""
        if not isinstance(dataset, Dataset):
            return super()._precompute_ref_logps(dataset, name, batch_size)  # It raises.
        workers, model = self.args.dataloader_num_workers, self.ref_model or self.model
        loader = DataLoader(dataset, batch_size, collate_fn=self.data_collator, num_workers=workers)
        pairs = [
            self.accelerator.gather_for_metrics(
                torch.stack(self.compute_ref_log_probs(model, batch), 1)
            )
            for batch in self.accelerator.prepare(loader)
        ]
        chosen, rejected = torch.cat(pairs).T.tolist()
        dataset = dataset.add_column("ref_chosen_logps", chosen)
        return dataset.add_column("ref_rejected_logps", rejected)


class DPOTrainer(TrainerMixin, DPOMixin):
    """TRL's ``DPOTrainer`` for a plain or a parallelized model. It takes the same arguments."""
