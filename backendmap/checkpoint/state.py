"""What a checkpoint holds, whatever its format."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from backendmap.checkpoint.checksums import DataFiles

TensorT = TypeVar("TensorT")

# One number a weight. Beside a weight that is one number itself, only the name tells them apart.
COUNTERS = ("step", "mu_product", "eta", "mu")


@dataclass
class OptimizerState(Generic[TensorT]):
    """An optimizer's state, by the names of the weights.

    Attributes:
        kind: the name of its class, if that is known.
        groups: each group's options, and its weights under "params".
        elements: the values that have one element for each of the weight's.
        others: the rest, such as the step.
        offloaded: the keys of ``elements`` that it keeps on the CPU, for weights that are not.
    """

    kind: str | None
    groups: list[dict[str, Any]]
    elements: dict[str, dict[str, TensorT]] = field(default_factory=dict)
    others: dict[str, dict[str, Any]] = field(default_factory=dict)
    offloaded: list[str] = field(default_factory=list)


@dataclass
class Checkpoint(Generic[TensorT]):
    """Tensors are not read yet, here and inside the plain values.

    Attributes:
        ties: for each further name of a weight, its first.
        buffers: the non-persistent ones, which only a model on the meta device needs.
        modules: what ``get_extra_state`` gave.
        documents: transformers' configs, by the names of their files.
        files: what can tell whether the bytes are sound, if the format has checksums.
        scales: for each layer with a LoRA, the factor of its term, which no tensor holds.
        remarks: what the user should know of how another format was read.
    """

    path: Path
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

    def named(self) -> dict[str, TensorT]:
        """Return the weights under all their names."""
        return self.weights | {alias: self.weights[name] for alias, name in self.ties.items()}

    def values(self) -> dict[str, Any]:
        """Return, as one plain value, the fields that may have tensors."""
        fields = {name: vars(self)[name] for name in ("weights", "buffers", "modules", "extra")}
        return {**fields, "optimizer": self.optimizer and vars(self.optimizer)}

    def tensors(self) -> Iterator[tuple[str, TensorT]]:
        """Yield those outside the plain values, each with its key in the files."""
        for name, tensor in self.weights.items():
            yield weight_key(name), tensor
        for name, tensor in self.buffers.items():
            yield buffer_key(name), tensor
        for name, state in self.optimizer.elements.items() if self.optimizer else ():
            for key, tensor in state.items():
                yield state_key(name, key), tensor


def weight_key(name: str) -> str:
    return f"model/{name}"


def buffer_key(name: str) -> str:
    return f"buffers/{name}"


def state_key(name: str, key: str) -> str:
    return f"optimizer/{name}/{key}"
