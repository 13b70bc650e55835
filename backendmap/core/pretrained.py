"""Recognising the models of transformers, without importing it."""

from __future__ import annotations

from backendmap.core.imports import isinstance_by_name


def is_transformers_model(obj: object) -> bool:
    """Whether it is a model of transformers."""
    return isinstance_by_name(obj, "transformers.modeling_utils.PreTrainedModel")


def architecture_of(model: object) -> type:
    """Return the class that transformers knows it by. FSDP2 makes a subclass at run time."""
    return next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch."))
