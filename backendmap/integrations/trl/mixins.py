"""What the trainers share, and how a user's subclass of one of TRL's gets the same."""

from __future__ import annotations

import inspect
import sys
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
import transformers
from torch import nn

from backendmap.integrations import trl as trainers
from backendmap.integrations.trl.fused_head import add_fused_lm_head
from backendmap.integrations.trl.patches import replaced_globals
from backendmap.model.module_state import replaced_attrs
from backendmap.optim.precision import get_precision


class TRLMixin(transformers.Trainer):
    """Goes directly before one of TRL's trainers, and so sees the arguments that it gets.

    Attributes:
        _trl_class: that trainer.
        _refused: the settings of its config that cannot be honoured, and why.
    """

    _trl_class: ClassVar[type]
    _refused: ClassVar[dict[str, str]] = {
        "activation_offloading": "its hooks cannot tell a gathered weight from an activation"
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(self._trl_class).bind(*args, **kwargs).arguments
        model, config = given["model"], given.get("args")
        self._check_config(model, config)
        module = sys.modules[self._trl_class.__module__]
        with ExitStack() as stack:
            stack.enter_context(replaced_globals(module, **self._get_init_globals(model)))
            if config is not None and isinstance(model, nn.Module) and get_precision(model):
                # Or TRL would cast the master weights of a quantised model's adapter.
                stack.enter_context(replaced_attrs(config, {"bf16": False}))
            super().__init__(*args, **kwargs)

    def _check_config(self, model: Any, config: Any) -> None:
        """Raise before TRL changes the model. Either may be missing, or be just a name."""
        for name, reason in self._refused.items():
            if getattr(config, name, None):
                raise NotImplementedError(f"{name} cannot be used: {reason}. Leave it out.")

    def _get_init_globals(self, model: Any) -> dict[str, Any]:
        """Return what the constructor of TRL's class is to call in place of its own functions."""
        return {"add_fused_lm_head": add_fused_lm_head}

    def _token_weight(self, mask: torch.Tensor) -> torch.Tensor:
        """Collective: return the factor for a mean over tokens, in a loss weighted by its rows."""
        accelerator, own = self.accelerator, mask.sum()
        mean = accelerator.reduce(own).clamp(min=1) / accelerator.num_processes
        return own / mean / (accelerator._loss_weight(accelerator._batch_sizes) or 1)


def insert_mixin(cls: type) -> None:
    """Give a class that has `TrainerMixin` and one of TRL's trainers the mixin for that trainer."""
    if issubclass(cls, TRLMixin):
        return
    real = next(base for base in cls.__mro__ if base.__module__.startswith("trl."))
    if real.__name__ not in trainers.__all__ or not real.__module__.startswith("trl.trainer."):
        raise NotImplementedError(
            f"TrainerMixin cannot make TRL's {real.__name__} train a sharded model. Derive from "
            f"one of {', '.join(trainers.__all__)}."
        )
    mixin = getattr(trainers, real.__name__).__bases__[-1]
    last = max(index for index, base in enumerate(cls.__bases__) if issubclass(base, real))
    bases = (*cls.__bases__[: last + 1], mixin, *cls.__bases__[last + 1 :])
    cls.__bases__ = tuple(base for base in bases if base is not real)
