"""What a backend says about its processes, and about putting a model on them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any

import torch
from torch import nn

from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import Group


class Runtime(ABC):
    """A backend's runtime. A backend without one uses that of plain PyTorch for its processes."""

    backend: str

    elementwise_optimizers: tuple[type, ...] = ()
    """The framework's own optimizers that treat each element alone."""

    @abstractmethod
    def choose_device(self, requested: str | None) -> str:
        """Return "cpu" or "cuda", or raise if the request cannot be met on this machine."""

    @abstractmethod
    def start(self, device: torch.device, timeout: timedelta, **options: Any) -> None:
        """Collective: join the ranks that the environment variables of torchrun describe."""

    @abstractmethod
    def world(self) -> Group | None:
        """Return all ranks, or None if the framework is not started, by us or by the user."""

    @abstractmethod
    def check_adopt(self, model: nn.Module, **options: Any) -> None:
        """Raise if ``adopt`` would fail or change what the model computes."""

    @abstractmethod
    def adopt(self, model: nn.Module, **options: Any) -> nn.Module:
        """Collective: put the plain parts of a model on this backend, in place."""

    @abstractmethod
    def check_release(self, name: str, module: nn.Module) -> None:
        """Raise if ``release`` cannot make this module plain."""

    @abstractmethod
    def release(self, module: nn.Module) -> None:
        """Make one module plain, in place. The caller replaces its parameters and wrappers."""

    @abstractmethod
    def prepare(self, model: nn.Module) -> dict[int, tuple[Group, ...]]:
        """Arrange that the framework's own reductions leave means. Called before every step.

        Returns, by the id of each parameter that the framework looks after, the groups whose
        copies of it are still to be kept equal. Any other parameter is copied on all ranks.
        """

    def expose(self, model: nn.Module) -> None:  # noqa: B027
        """Give each parameter the elements that an optimizer should update, if it hides them.

        Called before an optimizer is made, and before each step.
        """

    def finish_backward(self, model: nn.Module) -> None:  # noqa: B027
        """Collective: make each ``.grad`` safe to read."""

    def finish_step(self, model: nn.Module) -> None:  # noqa: B027
        """Let the framework see the updated parameters."""

    def check_edit(self, model: nn.Module) -> None:  # noqa: B027
        """Raise if the model's layers cannot gain, lose or freeze parameters, as adapters need."""

    def finish_edit(self, model: nn.Module) -> None:  # noqa: B027
        """Collective: let the framework see that they have. A new one is plain and whole."""

    def _check_grid(self, tp: int) -> None:
        """Raise unless ``parallelize`` can have this backend's ranks in groups of ``tp``."""
        raise NotImplementedError(
            f"parallelize() cannot split a model on backend {self.backend!r}. "
            'Use convert(model, to="hf") first.'
        )

    def _grid(self, tp: int) -> ParallelDims:
        """Collective: return this rank's groups."""
        raise NotImplementedError

    def _is_spread(self, model: nn.Module, *, allowed: bool) -> bool:
        """Whether the user has made the model data-parallel. Raise if that is not allowed."""
        return False

    def _spread(self, model: nn.Module, grid: ParallelDims) -> nn.Module:
        """Collective: share out a model that is cut for ``grid.tp`` over ``grid.dp``."""
        raise NotImplementedError
