"""Choosing what a model computes with: ``set_adapter``, and for a while ``disable_adapter``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from backendmap.adapters import trainable
from backendmap.distributed.consensus import collective_check
from backendmap.model import adapter_state, traversal


def set_adapter(model: nn.Module, adapter_name: str) -> nn.Module:
    """Collective if the model is sharded: compute with this adapter from now on, and no other.

    No weight, gradient or ``requires_grad`` changes, so one optimizer may train all adapters, each
    in the steps in which it is active. A call whose activations are checkpointed needs the same
    adapter in its backward pass.

    Args:
        model: a model with at least one adapter.
        adapter_name: the name that `add_lora` or `load` was given.

    Returns:
        The same model.

    Raises:
        ValueError: the model has no adapter of this name, or the ranks pass different ones.
        TypeError: ``adapter_name`` is not a string.

    Examples:
        ```python
        import torch
        from backendmap import adapters

        layer, x = adapters.add_lora(torch.nn.Linear(4, 3)), torch.ones(4)
        first = layer(x)
        torch.nn.init.ones_(adapters.add_lora(layer, adapter_name="other").lora_B__other)
        assert layer(x).equal(first)
        assert not adapters.set_adapter(layer, "other")(x).equal(first)
        ```
    """
    hint = "Pass the same name on every rank."
    with collective_check(trainable.model_groups(model), "set_adapter()", hint) as check:
        trainable.require_name(model, adapter_name)
        check.must_match = adapter_name
    trainable.activate(model, adapter_name)
    return model


@contextmanager
def disable_adapter(model: nn.Module) -> Iterator[None]:
    """Compute with the base model alone, for the body of a ``with`` statement. Never communicates.

    No weight changes, so it may come between a forward pass and its backward pass. On a sharded
    model, enter it on every rank. A call inside it whose activations are checkpointed needs its
    backward pass inside it too.

    Args:
        model: a model with a LoRA, or with biases that BitFit has added.

    Yields:
        Nothing.

    Raises:
        ValueError: the model has no adapter.
        NotImplementedError: the adapter trains weights of the base model in place: those of
            ``also_train``, or biases that were there before BitFit.

    Examples:
        ```python
        import torch
        from backendmap import adapters

        layer, x = torch.nn.Linear(4, 3), torch.ones(4)
        base = layer(x)
        torch.nn.init.ones_(adapters.add_lora(layer, "linear").lora_B)
        with adapters.disable_adapter(layer):
            assert layer(x).equal(base)
        ```
    """
    layers = trainable.require_adapted(model)
    for name, layer in layers.items():
        for own in adapter_state.ensure_adapter_state(layer).originals:
            raise NotImplementedError(
                f"The adapter cannot be disabled, since it trains {traversal.join_name(name, own)} "
                "of the base model in place. Give it an adapter_name, so that it trains a copy."
            )
    with disabled(model, True):
        yield


@contextmanager
def disabled(model: nn.Module, flag: bool) -> Iterator[None]:
    """Disable or enable the model's active adapter for a while."""
    states = list(map(adapter_state.ensure_adapter_state, trainable.adapted_layers(model).values()))
    earlier = [state.is_disabled for state in states]
    try:
        for state in states:
            state.is_disabled = flag
        yield
    finally:
        for state, was_disabled in zip(states, earlier, strict=True):
            state.is_disabled = was_disabled
