"""The contents of a checkpoint, independent of its format."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from backendmap.checkpoint.checksums import DataFiles
    from backendmap.core.paths import AnyPath

TensorT = TypeVar("TensorT")

# Optimizer state that is one scalar for each weight. If the weight is a scalar too, only the key
# distinguishes this from per-element state.
COUNTERS = ("step", "mu_product", "eta", "mu")


@dataclass
class OptimizerState(Generic[TensorT]):
    """An optimizer's state, keyed by parameter name.

    Attributes:
        kind: the name of the optimizer's class, if known.
        groups: each parameter group's options, with its parameter names under "params".
        elements: the per-element state, which has the shape of its weight.
        others: the remaining state, such as the step.
        offloaded: the keys of ``elements`` that are on the CPU although their weights are not.
    """

    kind: str | None
    groups: list[dict[str, Any]]
    elements: dict[str, dict[str, TensorT]] = field(default_factory=dict)
    others: dict[str, dict[str, Any]] = field(default_factory=dict)
    offloaded: list[str] = field(default_factory=list)


@dataclass
class Checkpoint(Generic[TensorT]):
    """A checkpoint in any format. No tensor is read yet, even those nested in ``extra``.

    Attributes:
        ties: maps each alias of a tied weight to its first name.
        buffers: the non-persistent buffers, which only a model on the meta device needs.
        modules: the results of ``get_extra_state``.
        documents: transformers' configs, by file name.
        files: the data files that verify checksums, if the format has any.
        scales: ``alpha / r`` of each layer with a LoRA, which no tensor holds.
        remarks: notes for the user on how another format was read.
        token_indices: the ids that the rows of each adapter's trainable tokens belong to.
        excluded: the names of the frozen parameters that were left out.
        rank_states: each rank's RNG states and data loaders, as the bytes of their JSON.
        parallel_sizes: the sizes of the axes that the ranks of one pipeline stage formed.
        loaders: the names of those data loaders.
        loss_scale: the state of the model's loss scaler, if it trains in float16.
    """

    path: AnyPath
    format: str
    weights: dict[str, TensorT]
    ties: dict[str, str] = field(default_factory=dict)
    buffers: dict[str, TensorT] = field(default_factory=dict)
    modules: dict[str, Any] = field(default_factory=dict)
    optimizer: OptimizerState[TensorT] | None = None
    extra: Any = None
    documents: dict[str, Any] = field(default_factory=dict)
    files: DataFiles | None = None
    scales: dict[str, float] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    rank_states: list[TensorT] = field(default_factory=list)
    parallel_sizes: dict[str, int] = field(default_factory=dict)
    loaders: list[str] = field(default_factory=list)
    loss_scale: dict[str, Any] | None = None
    token_indices: dict[str, list[int]] = field(default_factory=dict)

    def weights_with_aliases(self) -> dict[str, TensorT]:
        """Return the weights under all their names."""
        return self.weights | {alias: self.weights[name] for alias, name in self.ties.items()}

    def values(self) -> dict[str, Any]:
        """Return the fields that may contain tensors, as one nested container."""
        names = "weights", "buffers", "modules", "extra", "rank_states"
        fields = {name: vars(self)[name] for name in names}
        return {**fields, "optimizer": self.optimizer and vars(self.optimizer)}

    def tensors(self) -> Iterator[tuple[str, TensorT]]:
        """Yield each tensor that is not nested in a value, with its storage key."""
        for name, tensor in self.weights.items():
            yield weight_key(name), tensor
        for name, tensor in self.buffers.items():
            yield buffer_key(name), tensor
        for name, state in self.optimizer.elements.items() if self.optimizer else ():
            for key, tensor in state.items():
                yield state_key(name, key), tensor
        for rank, tensor in enumerate(self.rank_states):
            yield rank_key(rank), tensor


def weight_key(name: str) -> str:
    return f"model/{name}"


def buffer_key(name: str) -> str:
    return f"buffers/{name}"


def rank_key(rank: int) -> str:
    return f"ranks/{rank}"


def state_key(name: str, key: str) -> str:
    return f"optimizer/{name}/{key}"
