"""``parallel_dims``: the parallelism that a model runs with."""

from __future__ import annotations

from torch import nn

from backendmap.core import discovery
from backendmap.distributed import state
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import module_state, traversal


def parallel_dims(model: nn.Module) -> ParallelDims:
    """Return the sizes of a model's parallelism, and this rank's index. Never communicates.

    Load the batch with index ``rank("dp")`` of ``size("dp")``: ranks with the same index compute
    one batch together.

    Args:
        model: a model on any backend, or a layer of one that `parallelize` has sharded. Without
            that, all ranks are data-parallel, apart from the backend's own tensor parallelism.

    Returns:
        The model's `ParallelDims`.

    Raises:
        ValueError: parts of the model are parallelized with different sizes.
        NotImplementedError: the backend cannot tell which ranks need the same batch.

    Examples:
        ```python
        import torch
        import backendmap as bm

        dims = bm.parallel_dims(torch.nn.Linear(2, 2))
        batch = torch.arange(8).chunk(dims.size("dp"))[dims.rank("dp")]
        assert len(batch) == 8  # this process is alone
        ```
    """
    found = (module_state.get_dims(module) for _, module in traversal.named_modules(model))
    by_sizes = {repr(dims): dims for dims in found if dims is not None}
    if not by_sizes:
        world = state.world()
        tp_sizes = {each.tensor_parallel_size(model) for each in traversal.get_runtimes(model)}
        for tp in (tp_sizes - {1}) or {1}:
            sizes = {"dp": state.world_size() // tp, "tp": tp}
            dims = ParallelDims(discovery.active_backend, sizes, state.rank(), state.device())
            if world is not None:
                dims._add_groups({(): world} | ({("dp",): world} if tp == 1 else {}))
            by_sizes[repr(dims)] = dims
    if len(by_sizes) > 1:
        raise ValueError(
            f"Parts of the model have {' and '.join(by_sizes)}. Ask about each part on its own."
        )
    return next(iter(by_sizes.values()))
