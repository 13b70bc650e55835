"""Mixed precision: a model's calls run under autocast, and its outputs are float32."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from backendmap._compat.autograd import in_backward
from backendmap._compat.compile import dynamo_skip
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.nn import CALL_METHOD
from backendmap.model import containers, module_state, signature, traversal
from backendmap.model.module_state import CONVERSION
from backendmap.model.param_dtypes import HALF_DTYPES, to_float32
from backendmap.optim import loss_scaler, scaled_call
from backendmap.optim.loss_scaler import LossScaler
from backendmap.optim.loss_scaler import step_was_skipped as step_was_skipped
from backendmap.optim.step_arguments import get_closure, list_params, replace_closure

_DTYPES = {"bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}
FULL_PRECISION = "32-true"
_called: weakref.WeakSet[MixedPrecision] = weakref.WeakSet()


def check_precision(precision: object, model: nn.Module, device: torch.device) -> str | None:
    """Return the name of a mixed precision or None, or raise if the model cannot run in it."""
    if precision is None or precision == FULL_PRECISION:
        return None
    if not isinstance(precision, str) or precision not in _DTYPES:
        choices = ", ".join(f'"{name}"' for name in (*_DTYPES, FULL_PRECISION))
        raise ValueError(f"Expected precision as {choices} or None, found {precision!r:.40}.")
    for ref in traversal.parameter_refs(model):
        if ref.raw.dtype == torch.float64:
            raise ValueError(
                f"{ref.path} is float64, which autocast leaves as it is. Call model.float() first, "
                "or leave out precision."
            )
    if not (
        torch.amp.is_autocast_available(device.type) and _autocasts(device.type, _DTYPES[precision])
    ):
        raise NotImplementedError(
            f"torch cannot autocast to {_DTYPES[precision]} on {device}. Pass another precision."
        )
    return precision


def _autocasts(device_type: str, dtype: torch.dtype) -> bool:
    # For a dtype that the device lacks, torch only warns, and turns autocast off.
    with torch.autocast(device_type, dtype):
        return torch.is_autocast_enabled(device_type)


def find_precision(model: nn.Module) -> MixedPrecision | None:
    """Return the mixed precision of a model, or of the first of its modules that has one."""
    states = (module_state.get_state(module) for _, module in traversal.named_modules(model))
    return next((state.precision for state in states if state and state.precision), None)


def find_scaler(model: nn.Module) -> LossScaler | None:
    """Return the loss scaler of a model that trains in float16."""
    found = find_precision(model)
    return found.scaler if found else None


def get_precision(model: nn.Module) -> str | None:
    """Return the ``precision`` that `parallelize` was given; None for full precision."""
    found = find_precision(model)
    return found.name if found else None


class MixedPrecision:
    """The mixed precision of one model. Each of its modules' states refers to it.

    Attributes:
        name: "bf16-mixed" or "fp16-mixed".
        dtype: the dtype that the model computes in.
        scaler: the loss scale, for float16.
        has_widened: whether the model came in half precision, and has got float32 weights.
    """

    def __init__(self, name: str, model: nn.Module, device: torch.device) -> None:
        self.name, self.dtype = name, _DTYPES[name]
        self.scaler = LossScaler(device) if self.dtype == torch.float16 else None
        self._model, self._device_type = model, device.type
        self.has_widened = self._is_running = False
        # The modules whose last call was from outside the model.
        self._outermost: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def __deepcopy__(self, memo: dict[int, Any]) -> MixedPrecision:
        # A copy of one layer, as PEFT makes of a head, must not bring a copy of the model along.
        if id(self._model) not in memo:
            return self
        clone = copy.copy(self)
        clone._model, clone._outermost = memo[id(self._model)], weakref.WeakSet()
        clone.scaler, clone._is_running = copy.deepcopy(self.scaler), False
        return clone

    def wrap_calls(self) -> None:
        """Run any module that is called first in this precision, as in ``model.model(ids)``."""
        _watch_steps()
        for _, chain in traversal.named_wrapper_chains(self._model):
            call = partial(self._call_module, chain[-1])
            for module in chain if next(chain[-1].parameters(), None) is not None else ():
                module_state.wrap_method(module, CALL_METHOD, call, CONVERSION)
            if signature.get_method(chain[-1], "generate"):
                module_state.wrap_method(chain[-1], "generate", self._generate, CONVERSION)

    def _call_module(
        self, module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_running:
            return self._call_outermost(module, method, args, kwargs)
        # The model's code may have turned autocast off.
        if not torch.compiler.is_compiling():
            self._outermost.discard(module)
        return method(*args, **kwargs)

    @dynamo_skip
    def _call_outermost(
        self, module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if not in_backward():
            self._outermost.add(module)
        if module in self._outermost:
            return self._run(method, args, kwargs)
        # An activation checkpoint inside the model, which restores autocast itself.
        self._is_running = True
        try:
            return scaled_call.recompute(method, *args, **kwargs)
        finally:
            self._is_running = False

    def _generate(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            return method(*args, **kwargs)
        # The casts of the weights serve all tokens. Under the user's autocast they would outlast
        # the call, and take the place of casts that have a gradient.
        return self._run(method, args, kwargs, not torch.is_autocast_enabled(self._device_type))

    @dynamo_skip
    def _run(
        self, function: Callable[..., Any], args: Any, kwargs: Any, cache: bool = False
    ) -> Any:
        _called.add(self)
        autocast = torch.autocast(self._device_type, self.dtype, cache_enabled=cache)
        self._is_running = True
        try:
            if self.scaler is not None and torch.is_grad_enabled():
                return scaled_call.run(self.scaler, autocast(function), args, kwargs)
            with autocast:
                return containers.map_tensors(to_float32, function(*args, **kwargs))
        finally:
            self._is_running = False

    def check_master_weights(self, optimized: set[int]) -> bool:
        """Return whether an optimizer has any of the model's parameters, which must be float32."""
        with no_torch_function_subclass():
            modules = {self._model, *self._outermost}  # One may be a copy of a layer.
            own = [p for module in modules for p in module.parameters() if id(p) in optimized]
            halves = {id(p) for p in own if p.dtype in HALF_DTYPES and p.requires_grad}
        for ref in traversal.parameter_refs(self._model) if halves else ():
            if id(ref.raw) in halves:
                raise ValueError(
                    f'{ref.path} is {ref.raw.dtype}, but precision="{self.name}" trains float32 '
                    "master weights. Unfreeze a weight before parallelize(), which then makes one; "
                    "add adapters in float32, and do not cast the model afterwards."
                )
        return bool(own)


@cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(instance: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    optimized = set(map(id, list_params(instance)))
    owners = [each for each in _called if each.check_master_weights(optimized)]
    scalers = [each.scaler for each in owners if each.scaler is not None]
    if not callable(closure := get_closure(args, kwargs)):
        return loss_scaler.skip_if_overflowed(instance, scalers)

    def checked_closure() -> Any:
        loss = closure()
        _before_step(instance, (), {})
        return loss

    return replace_closure(args, kwargs, checked_closure)
