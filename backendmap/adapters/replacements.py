"""Adapters that stand in for values of a parameter: all of them, or the rows of some tokens.

Pickled models name these classes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from backendmap.adapters import base_weight
from backendmap.distributed import autograd, partition
from backendmap.model import adapter_state, module_state
from backendmap.model.adapter_state import DEFAULT, ParameterAdapter
from backendmap.model.sharded_param import local_shards

TOKENS = "trainable_tokens_delta"


def _check_form(layer: Any, option: str, *, is_whole: bool) -> None:
    if not (is_whole and base_weight.get_form(layer)[0]):
        raise NotImplementedError(
            f"This {type(layer).__name__} has its weights in a backend's own form or shards, so "
            f"{option} cannot replace them. Use the native layer, and shard it with parallelize()."
        )


@dataclass
class WeightCopy(ParameterAdapter):
    """A trained copy of a parameter, as PEFT's ``modules_to_save`` makes. Its base is untouched."""

    target: str = "weight"
    adapter_name: str = DEFAULT
    order = 0

    @property
    def names(self) -> tuple[str, ...]:
        return (f"modules_to_save_{self.target}{self.suffix}",)

    @property
    def kind(self) -> str:
        return self.names[0]

    def adapt(self, layer: Any) -> torch.Tensor:
        with local_shards(layer):
            weight = getattr(layer, self.target)
            local = self._select(layer, getattr(layer, self.names[0])[...])
            _check_form(layer, "modules_to_save", is_whole=local.shape == weight.shape)
            return local.to(weight.dtype)

    def _select(self, layer: Any, full: torch.Tensor) -> torch.Tensor:
        sharding = module_state.get_partition(layer, self.target)
        # The copy of an expert is placed with it.
        if sharding is None or module_state.is_tp_sharded(layer, self.names[0]):
            return full
        (dim, ranges), dims = sharding, module_state.get_dims(layer)
        assert dims is not None
        if not (ranges.replicated and "forward" in vars(layer)):
            return autograd.scatter_to_tp_region(full, ranges, dim, dims.group("tp")).contiguous()
        # The layer's style has summed the gradients of the replicated ranges already.
        maps = partition.split, partition.all_gather
        return autograd.linear_map(full, *(partial(f, ranges, dim, dims.group("tp")) for f in maps))


@dataclass
class TrainableTokens(ParameterAdapter):
    """Trained rows that replace those of some tokens, in an embedding or a head."""

    indices: tuple[int, ...]
    adapter_name: str = DEFAULT
    order = 1

    @property
    def names(self) -> tuple[str, ...]:
        return (f"{TOKENS}{self.suffix}",)

    @property
    def kind(self) -> str:
        return self.names[0]

    def replace_rows(self, values: torch.Tensor, first: int, rows: torch.Tensor) -> torch.Tensor:
        """Return the weight's ``values`` from the row ``first`` on, with the trained ``rows``."""
        stop = first + values.shape[0]
        pairs = [(i - first, own) for own, i in enumerate(self.indices) if first <= i < stop]
        places, own = torch.tensor(pairs, dtype=torch.int64, device=values.device).view(-1, 2).T
        return values.index_copy(0, places, rows.to(values).index_select(0, own))

    def adapt(self, layer: Any) -> torch.Tensor:
        sharding, dims = module_state.get_partition(layer, "weight"), module_state.get_dims(layer)
        with local_shards(layer):
            weight, rows, first = layer.weight, getattr(layer, self.names[0]), 0
            shape = list(adapter_state.ensure_adapter_state(layer).shape)
            if dims and sharding and sharding[1].axis == "tp":
                (dim, ranges), group = sharding, dims.group("tp")
                rows = autograd.copy_to_tp_region(rows, group)
                shape[dim] = ranges.length(group.rank)
                if dim == 0:
                    first = ranges.ranges[group.rank][0].start
                else:
                    rows = ranges.select(rows, 1, group.rank)
            _check_form(layer, "trainable_token_indices", is_whole=list(weight.shape) == shape)
            return self.replace_rows(weight, first, rows)
