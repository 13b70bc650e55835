"""TRL's ``SFTTrainer``, for a model that backendmap has sharded."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import trl
from torch import nn

from backendmap.integrations.accelerate.accelerator import is_placed
from backendmap.integrations.transformers.trainer import TrainerMixin
from backendmap.integrations.trl.mixins import TRLMixin
from backendmap.integrations.trl.single_call import SingleCall
from backendmap.model.module_state import replaced_attrs


class SFTMixin(TRLMixin, trl.SFTTrainer):
    """What supervised fine-tuning needs beside `TrainerMixin`."""

    _trl_class = trl.SFTTrainer

    def _check_config(self, model: Any, config: Any) -> None:
        super()._check_config(model, config)
        source = getattr(config, "chat_template_path", None)
        if (
            source
            and not os.path.isfile(source)
            and isinstance(model, nn.Module)
            and is_placed(model)
        ):
            raise NotImplementedError(
                "chat_template_path cannot name a tokenizer: its tokens would resize the sharded "
                "embeddings. Call trl.clone_chat_template() before parallelize(), or name a file."
            )

    def compute_loss(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if self.accelerator._deferred is not None:
            model = SingleCall(model)
        return super().compute_loss(model, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        is_unknown = not (
            self._is_mean_over_labels or self.compute_loss_func or self.aux_loss_enabled
        )
        if self._share is None or not is_unknown:
            return super().prediction_step(*args, **kwargs)
        # A subclass's loss is weighted by rows. If it is TRL's mean over labels, it needs this.
        compute_loss = partial(self.compute_loss, num_items_in_batch=self._share.num_items)
        with replaced_attrs(self, {"compute_loss": compute_loss}):
            return super().prediction_step(*args, **kwargs)


class SFTTrainer(TrainerMixin, SFTMixin):
    """TRL's ``SFTTrainer`` for a plain or a parallelized model. It takes the same arguments."""
