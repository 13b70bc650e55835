"""The dynamic loss scale of float16, and the ranks' decision to skip a step.

The rule and its constants are ``GradScaler``'s. ``scaled_call.py`` applies the scale.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import optim

from backendmap._compat import amp
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.dtensor import is_dtensor, local_tensor
from backendmap.distributed import state
from backendmap.optim.step_arguments import list_params

_INITIAL_SCALE, _GROWTH, _BACKOFF, _GROWTH_INTERVAL = 2.0**16, 2.0, 0.5, 2000
_SMALLEST_SCALE = 2.0**-24

_verdicts: weakref.WeakKeyDictionary[optim.Optimizer, torch.Tensor] = weakref.WeakKeyDictionary()
# The scalers whose last passes gave gradients to the model's inputs, such as a soft prompt, and so
# to any optimizer. Each has the optimizers that have stepped since.
_upstream: dict[LossScaler, weakref.WeakSet[optim.Optimizer]] = {}


class LossScaler:
    """One model's loss scale. It changes at the first step after a backward pass.

    Attributes:
        scale: the factor of the gradients inside the model, on the device.
        found_inf: 1 if a gradient of the last step's backward passes has overflowed, else 0.
        awaits_step: whether a backward pass has run since the last step.
    """

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), _INITIAL_SCALE, dtype=torch.float32, device=device)
        self.found_inf, self.awaits_step = torch.zeros_like(self.scale), False
        self._growth_tracker = torch.zeros_like(self.scale, dtype=torch.int32)

    def start_backward(self, *, reaches_inputs: bool) -> None:
        """Called before a backward pass enters a call of the model."""
        if not self.awaits_step:
            self.found_inf, self.awaits_step = torch.zeros_like(self.scale), True
        if reaches_inputs:
            _upstream[self] = weakref.WeakSet()

    def check(self, gradients: Iterable[torch.Tensor]) -> None:
        """Note whether any of these has overflowed, without waiting for the device."""
        _check_finite(gradients, self.found_inf)

    def update(self, found_inf: torch.Tensor) -> None:
        """Lower the scale after an overflow on any rank, or raise it after many steps without."""
        if self.awaits_step:
            self.found_inf, self.awaits_step = found_inf, False
            amp.update_scale(
                self.scale, self._growth_tracker, found_inf, _GROWTH, _BACKOFF, _GROWTH_INTERVAL
            )
            # A long run of NaN losses would take it to 0, from which it could not grow.
            self.scale.clamp_(min=_SMALLEST_SCALE)

    def state_dict(self) -> dict[str, Any]:
        """Return the scale, and the number of steps since it last changed."""
        return {"scale": self.scale.item(), "growth_tracker": self._growth_tracker.item()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from the result of `state_dict`."""
        self.scale.fill_(saved["scale"])
        self._growth_tracker.fill_(saved["growth_tracker"])
        self.found_inf, self.awaits_step = torch.zeros_like(self.scale), False


def step_was_skipped(instance: optim.Optimizer) -> bool:
    """Whether the optimizer's last step changed nothing, because a gradient had overflowed."""
    return instance in _verdicts and bool(_verdicts[instance])


def skip_if_overflowed(instance: optim.Optimizer, scalers: list[LossScaler]) -> None:
    """Collective if a scale applies: keep the coming step from acting on a non-finite gradient.

    Args:
        scalers: those of the models whose parameters the optimizer has.
    """
    if vars(instance).get("found_inf") is _verdicts.pop(instance, False):
        del vars(instance)["found_inf"]
    upstream = _take_upstream(instance)
    if not (scalers or upstream):
        return
    found_inf = torch.zeros_like((scalers or upstream)[0].scale)
    scalers = [*scalers, *(each for each in upstream if each.awaits_step)]
    for scaler in scalers:
        found_inf = found_inf.maximum(scaler.found_inf)
    params = list_params(instance)
    with no_torch_function_subclass():
        _check_finite((param.grad for param in params if param.grad is not None), found_inf)
    for group in state.world_groups():
        group.all_reduce(found_inf, "max")
    for scaler in scalers:
        scaler.update(found_inf)
    _verdicts[instance] = found_inf = found_inf.to(params[0].device)
    if _skips_on_device(instance):
        vars(instance)["found_inf"] = found_inf
    else:
        _verdicts[instance] = found_inf.cpu()
        # An optimizer leaves a parameter that has no gradient, and its state, as they are.
        for param in params if _verdicts[instance] else ():
            param.grad = None


def _take_upstream(instance: optim.Optimizer) -> list[LossScaler]:
    for scaler in [scaler for scaler, stepped in _upstream.items() if instance in stepped]:
        del _upstream[scaler]
    for stepped in _upstream.values():
        stepped.add(instance)
    return list(_upstream)


def _skips_on_device(instance: optim.Optimizer) -> bool:
    """Whether the step reads ``found_inf``, and the user's ``GradScaler`` has not set that."""
    # Fused SGD reads it too, but a skipped first step leaves its momentum uninitialised.
    is_adam = type(instance) in (optim.Adam, optim.AdamW)
    is_fused = all(group.get("fused") for group in instance.param_groups)
    return is_adam and is_fused and "found_inf" not in vars(instance)


def _check_finite(gradients: Iterable[torch.Tensor], found_inf: torch.Tensor) -> None:
    alike: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for gradient in gradients:
        local = local_tensor(gradient) if is_dtensor(gradient) else gradient
        local = local.coalesce().values() if local.is_sparse else local
        if local.is_floating_point() and local.numel():
            alike.setdefault((local.device, local.dtype), []).append(local)
    for (device, _), tensors in alike.items():
        found = found_inf.to(device)
        amp.check_finite(tensors, found)
        if found is not found_inf:
            found_inf.copy_(found)
