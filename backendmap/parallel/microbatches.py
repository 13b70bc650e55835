"""``forward_backward``: one training call for every layout, over micro-batches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.distributed import collectives, state
from backendmap.distributed.consensus import CollectiveCall, collective_check, compare_calls
from backendmap.distributed.device_mesh import world_control_group
from backendmap.distributed.parallel_dims import ParallelDims, check_degree
from backendmap.distributed.process_group import Group
from backendmap.model import containers, module_state, traversal
from backendmap.model.topology import parallel_dims
from backendmap.parallel.loss_items import Batch, count_rows
from backendmap.parallel.loss_weights import LossWeights, raise_late_error
from backendmap.parallel.pipeline.pipeline import get_pipeline

_ACTION = "forward_backward()"
_HINT = "Pass as many micro-batches on all ranks, with autograd on or off on all of them."


def forward_backward(
    model: nn.Module,
    batch: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    microbatches: int | None = None,
    *,
    loss_fn: Callable[[Any, Mapping[str, Any]], torch.Tensor] | None = None,
    num_items: Callable[[Mapping[str, Any]], Any] | None = None,
) -> torch.Tensor:
    """Collective: compute a batch's loss in micro-batches, and add its gradients to ``.grad``.

    They are what one process gets from all replicas' batches at once, whatever the layout, also if
    the micro-batches differ in their number of labels. Under ``torch.no_grad()`` it only evaluates.

    Args:
        model: a model on any backend, sharded or not.
        batch: this replica's keyword inputs, labels included; or a list of its micro-batches.
        microbatches: into how many parts the batch's rows are split; by default 1. They may be
            uneven. A tensor with another number of rows goes whole to each.
        loss_fn: takes the model's output and a micro-batch, and returns its loss. The model then
            gets only the inputs that it names. By default the loss is the output's ``loss``, a
            tuple's first scalar, or the output itself.
        num_items: takes a micro-batch, and returns the number by which its loss was divided. By
            default that is found from the loss: see docs/reference/pipeline-parallel.md.

    Returns:
        The loss, without a graph, the same on every rank; float32 unless a parameter is float64.

    Raises:
        ValueError: there are more micro-batches than rows, or the schedule cannot run so many;
            the model returns no loss; its number of items is unknown; or the ranks' calls differ.
        TypeError: `batch` is not a mapping or a list of those.

    Examples:
        ```python
        import torch
        import backendmap as bm

        model, batch = torch.nn.Linear(3, 1), {"input": torch.randn(5, 3), "y": torch.randn(5, 1)}
        loss_fn = lambda output, batch: (output - batch["y"]).square().mean()
        loss = bm.forward_backward(model, batch, microbatches=2, loss_fn=loss_fn)
        assert torch.allclose(loss, loss_fn(model(batch["input"]), batch))
        ```
    """
    with collective_check(_control_groups(), _ACTION, _HINT) as check:
        dims, pipeline = _get_dims(model), get_pipeline(model)
        raise_late_error(model)
        parts = split_batch(batch, microbatches)
        names = None if loss_fn is None else _accepted_names(model)
        if pipeline is not None:
            pipeline.prepare(len(parts))
            if pipeline.model is traversal.unwrap(model):
                pipeline.validate_call(_select(parts[0], names))
        check.must_match = len(parts), torch.is_grad_enabled(), num_items is None

    def compute_loss(part: Batch) -> torch.Tensor:
        output = model(**_select(part, names))
        return _find_loss(output if loss_fn is None else loss_fn(output, part))

    has_loss = pipeline is None or pipeline.has_last_stage
    weights = LossWeights(model, dims, parts, loss_fn, num_items, has_loss=has_loss)
    functions = [partial(weights.run, compute_loss, index) for index in range(len(parts))]
    losses = run_microbatches(model, functions, parts)
    if dims.size("dp") > 1:
        compare_calls(_control_groups(), CollectiveCall(_ACTION), _HINT, weights.error)
    return _average_loss(model, dims, losses)


def run_microbatches(
    model: nn.Module, functions: Sequence[Callable[[], torch.Tensor]], inputs: object
) -> list[torch.Tensor]:
    """Collective: run functions that each call the model once, and the backward pass of each loss.

    Args:
        inputs: what they pass to the model, to be compared between a pipeline's stages.

    Returns:
        The losses, without graphs; none on the ranks that lack a pipeline's last stage.
    """
    if (pipeline := get_pipeline(model)) is not None:
        pipeline.prepare(len(functions))
        return pipeline.run(functions, inputs)
    losses = []
    for function in functions:
        loss = function()
        if torch.is_grad_enabled():
            loss.backward()
        losses.append(loss.detach())
    return losses


def _average_loss(
    model: nn.Module, dims: ParallelDims, losses: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Collective: return the sum of `run_microbatches`' losses, as a mean over the replicas."""
    with no_torch_function_subclass():
        is_double = any(param.dtype == torch.float64 for param in model.parameters())
    dtype = torch.float64 if is_double else torch.float32
    total = torch.zeros((), dtype=dtype, device=losses[0].device if losses else dims.device)
    for loss in losses:
        total = total + loss.to(dtype)
    if dims.size("pp", "dp") == 1:
        return total
    return collectives.all_reduce(total.to(dims.device), dims.group("pp", "dp")) / dims.size("dp")


def split_batch(batch: object, count: int | None) -> list[Batch]:
    """Return a batch's micro-batches, of which the first may have one row more than the others."""
    is_split = isinstance(batch, list | tuple) and all(isinstance(b, Mapping) for b in batch)
    if not ((is_split or isinstance(batch, Mapping)) and batch):
        raise TypeError(
            'Expected the batch as a dict of keyword inputs, such as {"input_ids": ids, "labels": '
            f"ids}}, or as a list of those, found {type(batch).__name__}."
        )
    given: Any = batch
    if is_split:
        if count not in (None, len(given)):
            raise ValueError(
                f"The batch is a list of {len(given)} micro-batches, and microbatches={count!r}. "
                "Leave that out."
            )
        return list(map(dict, given))
    count = check_degree("microbatches", 1 if count is None else count)
    if count == 1:
        return [dict(given)]
    rows = count_rows(given)
    if rows < count:
        raise ValueError(
            f"A batch of {rows} rows cannot be split into {count} micro-batches. Pass fewer, or "
            "the micro-batches themselves, as a list."
        )

    def take(index: int, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.tensor_split(count)[index] if tensor.shape[:1] == (rows,) else tensor

    return [containers.map_tensors(partial(take, index), dict(given)) for index in range(count)]


def _get_dims(model: nn.Module) -> ParallelDims:
    return module_state.get_dims(traversal.unwrap(model)) or parallel_dims(model)


def _control_groups() -> list[Group]:
    return [world_control_group()] if state.world_groups() else []


def _accepted_names(model: nn.Module) -> set[str] | None:
    """Return the arguments of ``forward``; None if it takes any, as a wrapper's may."""
    parameters = inspect.signature(traversal.unwrap(model).forward).parameters.values()
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    return None if takes_any else {each.name for each in parameters}


def _select(part: Batch, names: set[str] | None) -> Batch:
    return part if names is None else {name: part[name] for name in part if name in names}


def _find_loss(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, tuple | list):
        loss = next((each for each in loss if torch.is_tensor(each) and not each.dim()), None)
    if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
        raise ValueError(
            "Expected a loss from the model: a scalar, an output with a `loss`, or a tuple with a "
            f"scalar, found {type(output).__name__} without one. Put the labels in the batch, or "
            "pass loss_fn."
        )
    return loss.reshape(()) if loss.dim() else loss
