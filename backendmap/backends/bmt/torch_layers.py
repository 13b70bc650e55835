"""torch versions of the ModelCenter and BMTrain layers that torch.nn lacks.

Nothing here imports BMTrain. Pickled models name these classes; see ``_compat/pickles.py``.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F


class ScaledLinear(nn.Linear):
    """A linear that divides its product by ``sqrt(in_features)`` if ``length_scale`` is set."""

    length_scale: bool
    length_scale_before: bool

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        root = math.sqrt(self.in_features) if self.length_scale else 1.0
        if self.length_scale_before:
            return F.linear(x / root, self.weight, self.bias)
        product = F.linear(x, self.weight) / root
        return product if self.bias is None else product + self.bias


class ProjectingEmbedding(nn.Embedding):
    """An embedding that also serves as the output head, scaled as ``ScaledLinear`` is."""

    length_scale: bool

    def forward(self, ids: torch.Tensor, projection: bool = False) -> torch.Tensor:
        return (
            self.projection(ids) if projection else self._apply_length_scale(super().forward(ids))
        )

    def projection(self, x: torch.Tensor) -> torch.Tensor:
        """Return the logits of hidden states, with the embedding's weight as the output head."""
        return F.linear(self._apply_length_scale(x), self.weight)

    def _apply_length_scale(self, x: torch.Tensor) -> torch.Tensor:
        return x / math.sqrt(self.embedding_dim) if self.length_scale else x


class LayerStack(nn.ModuleList):
    """Layers applied in turn. Each one's outputs are the next's first ``num_hidden`` arguments."""

    num_hidden: int

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(int(index) if isinstance(index, str) else index)

    def forward(self, *args: Any, return_hidden_states: bool = False) -> Any:
        carried, fixed = args[: self.num_hidden], args[self.num_hidden :]
        history = []
        for layer in self:
            if return_hidden_states:
                history.append(carried[: self.num_hidden])
            result = layer(*carried, *fixed)
            carried = tuple(result) if isinstance(result, tuple | list) else (result,)
            carried, extra = carried[: self.num_hidden], carried[self.num_hidden :]
            fixed = (*extra, *fixed)
        if return_hidden_states:
            return (*carried, *extra, *map(torch.stack, zip(*history, strict=True)))
        return carried if self.num_hidden > 1 else carried[0]
