"""Sparing a trainer's steps the full logits, where none of the user's code could tell."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.trainer_pt_utils import LabelSmoother

from backendmap._compat import nn as compat
from backendmap._compat.compile import compiled_call, is_compiler
from backendmap.core import fqn
from backendmap.distributed.consensus import CollectiveCall, compare_calls
from backendmap.distributed.device_mesh import world_control_group
from backendmap.integrations.transformers.models import is_transformers_model
from backendmap.model import module_state, traversal
from backendmap.parallel.loss.head import has_loss_parallel, loss_parallel
from backendmap.parallel.loss.logits import LazyLogits
from backendmap.parallel.vocab_statistics import widen

_LIBRARIES = "accelerate", "backendmap", "bmtrain", "peft", "torch", "transformers", "trl"


class LazyLabelSmoother(LabelSmoother):
    """Goes over lazy logits once, where transformers' would compute them three times."""

    def __call__(
        self, model_output: Any, labels: Any, shift_labels: bool = False, **kwargs: Any
    ) -> Any:
        logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
        if not isinstance(logits, LazyLogits) or labels.dim() != logits.dim() - 1:
            return super().__call__(model_output, labels, shift_labels, **kwargs)
        if shift_labels:
            logits, labels = logits[..., :-1, :], labels[..., 1:]
        count = kwargs.get("num_items_in_batch")
        loss = nn.functional.cross_entropy(
            logits.flatten(0, -2).to(widen(logits.dtype)),
            labels.flatten(),
            ignore_index=self.ignore_index,
            reduction="mean" if count is None else "sum",
            label_smoothing=self.epsilon,
        )
        return loss if count is None else loss / count


def lazy_logits(trainer: Any) -> AbstractContextManager[None]:
    """Collective: return the context for a step that needs only the loss."""
    model: Any = next(filter(is_transformers_model, trainer.model.modules()), None)
    dims = None if model is None else module_state.get_dims(model)
    if dims is None or dims.size("tp") == 1 or trainer.args.torch_compile:
        return nullcontext()
    if (head := model.get_output_embeddings()) is None or has_loss_parallel(model):
        return nullcontext()
    is_unseen = all(map(_is_library_code, _find_readers(trainer, model, head)))
    # A hook that logs is often on one rank alone.
    call = CollectiveCall("a step of the trainer")
    is_agreed = compare_calls([world_control_group()], call, "", detail=is_unseen)
    return loss_parallel(model, head) if is_unseen and is_agreed else nullcontext()


def _find_readers(trainer: Any, model: nn.Module, head: nn.Module) -> Iterator[Any]:
    """Yield the functions that may get the logits during a step, and None for one that is unset."""
    cls = type(trainer)
    for base in (base for base in cls.__mro__ if not _is_library_code(base)):
        yield from filter(inspect.isfunction, vars(base).values())
    yield from (trainer.compute_loss, cls.training_step, cls.prediction_step)
    yield from (trainer.compute_loss_func, trainer.label_smoother)
    # The model's property logs a warning if it has no loss of its own.
    yield from (getattr(model, "_loss_function", None), *LOSS_MAPPING.values())
    yield from (nn.functional.cross_entropy, *compat.global_hooks())
    chains = dict(traversal.named_wrapper_chains(trainer.model))
    path = next((name for name, chain in chains.items() if head in chain), "")
    for name, chain in chains.items():
        for module in chain if fqn.is_within(path, name) else ():
            yield from (module.forward, compiled_call(module))
            yield from (*compat.forward_hooks(module), *compat.backward_hooks(module))


def _is_library_code(code: Any) -> bool:
    """Whether a class, or a function and all that it wraps, is a library's and is not compiled."""
    if code is None:
        return True
    # A wrapper copies `__module__`.
    scope = getattr(getattr(code, "func", code), "__globals__", {})
    module = scope.get("__name__") or compat.hook_module(code)
    is_library = module.partition(".")[0] in _LIBRARIES and not is_compiler(module)
    return is_library and _is_library_code(getattr(code, "__wrapped__", None))
