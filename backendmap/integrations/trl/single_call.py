"""SFT's two calls of the model for one batch, as the single call that a pipeline allows."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from backendmap.parallel.log_probs import IGNORE_INDEX
from backendmap.parallel.loss.logits import gather_logits
from backendmap.parallel.pipeline import shards


def shift_labels(labels: torch.Tensor) -> torch.Tensor:
    """Return the label that each position predicts. The last has none."""
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)


class SingleCall:
    """Stands for the model in one call of TRL's ``compute_loss``.

    For label smoothing or a ``compute_loss_func``, that takes the loss from the logits, and then
    calls the fused head for its metrics. Here those come from the same logits, a row at a time.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._output = model, None

    def __call__(self, **inputs: Any) -> Any:
        if self._output is None:
            self._output = self._model(**inputs)
            return self._output
        targets = inputs.get("shift_labels")
        if targets is None:
            targets = shift_labels(inputs["labels"])
        entropy, guesses = [], []
        for index in range(len(targets)):
            logits = shards.full_tensor(gather_logits(self._output.logits[index])).float()
            entropy.append(torch.special.entr(logits.softmax(-1)).sum(-1))
            guesses.append(logits.argmax(-1))
        mask = targets != IGNORE_INDEX
        return SimpleNamespace(
            label_mask=mask,
            entropy=torch.stack(entropy) * mask,
            is_top1=torch.stack(guesses) == targets,
            aux_loss=getattr(self._output, "aux_loss", None),
        )
