"""``BackendMapStrategy``: one class for Lightning's Trainer and for Fabric."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

from lightning.fabric.strategies import ParallelStrategy as FabricParallelStrategy
from lightning.pytorch.strategies import ParallelStrategy

from backendmap.distributed import state
from backendmap.integrations.lightning.fabric import FabricStrategy
from backendmap.integrations.lightning.modules import Parallelization
from backendmap.integrations.lightning.trainer import TrainerStrategy


def _get_base(strategy: BackendMapStrategy) -> Any:
    # Each caller gives the strategy a precision plugin first, under a name of its own.
    return TrainerStrategy if strategy._precision is None else FabricStrategy


def _by_caller(name: str) -> Callable[..., Any]:
    """Return a method that both bases have, with different arguments or meanings."""

    def method(self: BackendMapStrategy, *args: Any, **kwargs: Any) -> Any:
        return getattr(_get_base(self), name)(self, *args, **kwargs)

    return method


class BackendMapStrategy(TrainerStrategy, FabricStrategy):
    """A strategy for Lightning's Trainer and Fabric that runs a model with `parallelize`.

    A loader's batch size is that of one data-parallel replica, and reductions, gathers and
    torchmetrics count each replica once. A model that is parallelized already keeps its layout.
    Checkpoints are folders, which resume on any layout.

    Args:
        tp: the tensor-parallel size. The default is 1.
        cp: the context-parallel size. The default is 1.
        dp: the data-parallel size. The default takes all ranks that are left.
        timeout: seconds that a collective waits, if the strategy starts the ranks.
        **options: further keywords of `parallelize`, such as ``pp``, ``ep``,
            ``sequence_parallel``, ``loss_parallel`` or ``plan``.

    Raises:
        TypeError: `parallelize` does not take one of the options.
        ValueError: a size is not a positive integer.
    """

    def __init__(
        self,
        tp: int | None = None,
        cp: int | None = None,
        dp: int | None = None,
        *,
        timeout: float = state.DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        ParallelStrategy.__init__(self)
        FabricParallelStrategy.__init__(self)
        self._parallel = Parallelization({"tp": tp, "cp": cp, "dp": dp, **options})
        self._timeout = timeout

    _configure_launcher = _by_caller("_configure_launcher")
    setup_environment = _by_caller("setup_environment")
    process_dataloader = _by_caller("process_dataloader")
    tensor_init_context = _by_caller("tensor_init_context")
    optimizer_step = _by_caller("optimizer_step")
    save_checkpoint = _by_caller("save_checkpoint")
    load_checkpoint = _by_caller("load_checkpoint")

    @property
    def backward(self) -> Callable[..., Any]:
        # If Fabric saw an override, it would refuse the backward passes of forward_backward().
        return MethodType(_get_base(self).backward, self)
