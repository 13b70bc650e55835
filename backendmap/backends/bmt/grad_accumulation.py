"""Makes gradients in a Block accumulate and clear as those of an ``nn.Parameter`` do."""

from __future__ import annotations

from functools import cache
from typing import Any

import bmtrain as bmt
import torch

from backendmap.backends.bmt import communicator, param_hooks


class TrackedBlock(bmt.Block):
    """A Block that honours ``zero_grad()``.

    A Block sums gradients in a buffer of its own, and each ``.grad`` is a view of that. Setting
    ``.grad`` to None, as ``zero_grad()`` does, would leave the sum to grow step after step.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        # BMTrain sets this at the start of every gather, and it offers no hook there.
        if name == "_ready" and value:
            for info in self._param_info[:1] if vars(self).get("_unit") is None else ():
                param_hooks.record_gather(param_hooks.get_gather_hook(info["parameter"]).name)
            sync_grad_buffers(self)
        # With zero_level=2, a Block that is marked as frozen fails in an adapter's backward.
        if name == "all_param_no_grad" and value and self._zero_level == 2:
            value = not any(parameter.requires_grad for parameter in self._module.parameters())
        super().__setattr__(name, value)


def track_block(block: Any) -> None:
    """Make a Block that the user built honour ``zero_grad()``."""
    if not isinstance(block, TrackedBlock):
        object.__setattr__(block, "__class__", _make_tracked_class(block.__class__))


@cache
def _make_tracked_class(cls: type) -> type:
    return TrackedBlock if cls is bmt.Block else type(cls.__name__, (cls, TrackedBlock), {})


@torch.no_grad()
def sync_grad_buffers(block: Any) -> None:
    """Update the Block's gradient buffers from each parameter's current ``.grad``."""
    for key, storage in block._storage_params.items():
        infos = [info for info in block._param_info if info["kw_name"] == key and "begin" in info]
        for info in infos:
            if info["parameter"].grad is None:
                param_hooks.get_gather_hook(info["parameter"]).used = False
        if storage.grad is None:
            continue
        communicator.compute_wait_load_stream()
        if all(info["parameter"].grad is None for info in infos):
            storage.grad = None
            continue
        for info in infos:
            gradient = info["parameter"].grad
            buffer_slice = storage.grad.narrow(0, info["begin"], *info["end"])
            if gradient is None:
                buffer_slice.zero_()
            elif gradient.data_ptr() != buffer_slice.data_ptr():
                buffer_slice.copy_(gradient)


def sync_requires_grad(block: Any) -> None:
    """Make the Block reduce the gradients of only those buffers that hold a trainable weight."""
    if block._ready:
        return
    trained = {info["kw_name"] for info in block._param_info if info["parameter"].requires_grad}
    for key, storage in block._storage_params.items():
        if storage.requires_grad != (key in trained):
            storage.requires_grad_(key in trained).grad = None
            block._storage_info[key]["requires_grad"] = key in trained
