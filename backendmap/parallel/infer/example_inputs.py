"""The traces that a plan is validated on: of the given inputs, or of guessed ones."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap.core import fqn
from backendmap.model import signature
from backendmap.model.integration import (
    EXAMPLE_BATCH,
    EXAMPLE_LENGTH,
    get_integration,
    is_library_model,
)
from backendmap.parallel.infer import repeats, survey
from backendmap.parallel.infer.proxy_model import ProxyModel
from backendmap.parallel.infer.tracer import Trace, run_trace

_LABELS = re.compile(r"labels?|targets?|y")


def as_keywords(model: nn.Module, inputs: object) -> dict[str, Any]:
    """Return example inputs as keywords. A tensor or a tuple counts as positional."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    values = (inputs,) if isinstance(inputs, torch.Tensor) else inputs
    names = signature.positional_names(model)
    if isinstance(values, tuple | list) and len(values) > len(names):
        raise TypeError(
            f"example_inputs has {len(values)} values, and forward() names {len(names)} arguments. "
            "Inputs are passed by name, so give each a name there in place of *args."
        )
    if not isinstance(values, tuple | list):
        raise TypeError(
            f"Expected example_inputs as a dict of keyword inputs, such as "
            f"{{{(names or ['x'])[0]!r}: tensor}}, found {type(inputs).__name__}."
        )
    return dict(zip(names, values, strict=False))


def trace_examples(proxy: ProxyModel, inputs: object, warnings: list[str]) -> list[Trace]:
    """Return the traces, first the one that runs most layers; none if no input can be guessed.

    Only the first is sure to have the layers that repeat an earlier one.

    Args:
        warnings: gets a sentence for each trace that validation must do without.
    """
    notes: list[str] = []
    run = partial(run_trace, proxy, groups=repeats.group_layers(proxy.model_info))
    traces = _trace_each_mode(proxy, inputs, run, notes)
    # The model may raise in a layer that was skipped.
    with suppress(Exception):
        traces = survey.add_survey(traces)
        warnings += notes
        return traces
    return _trace_each_mode(proxy, inputs, partial(run_trace, proxy), warnings)


def _trace_each_mode(
    proxy: ProxyModel, inputs: object, run: Callable[..., Trace], warnings: list[str]
) -> list[Trace]:
    if inputs is None:
        first, reason = _trace_first_guess(proxy, run)
        if first is None:
            warnings.append(f"No input could be guessed{reason}, so no plan is validated.")
            return []
    else:
        named = as_keywords(proxy.template, inputs)
        try:
            first = run(named)
        except Exception as error:
            raise ValueError(
                f"The model does not run on example_inputs: {type(error).__name__}: {error}. A "
                "plan is validated on the CPU, with fake float32 weights. Pass inputs for which "
                "model(**example_inputs) runs there."
            ) from error
    found = [first]
    with suppress(Exception):
        found = [
            run(masked)
            for masked in get_integration(proxy.template).with_padding_mask(
                proxy.template, first.inputs
            )
        ] + found
    model_info = proxy.model_info
    idle = (n for n in model_info.layers if model_info.is_a(n, "linear") and n not in first.linears)
    if not all(fqn.find_parent(name, first.skipped) for name in idle):
        for option in get_integration(proxy.template).with_optional_inputs(
            proxy.template, found[0].inputs
        ):
            with suppress(Exception):
                other = run(option)
                if other.linears.keys() > found[0].linears.keys():
                    found = [other, first]
    for option in (*add_labels(proxy.template, found[0].inputs), found[0].inputs):
        try:
            return [*found, run(option, training=True)]
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
    warnings.append(
        f"The plan is not validated for training, where the example raises {failure:.200}."
    )
    return found


def add_labels(model: nn.Module, inputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the inputs with the first as its own label, which suits a language model."""
    absent = (p.name for p in signature.forward_parameters(model) if inputs.get(p.name) is None)
    if inputs and not is_library_model(model):
        for name in filter(_LABELS.fullmatch, absent):
            yield {**inputs, name: next(iter(inputs.values()))}


def _trace_first_guess(proxy: ProxyModel, run: Callable[..., Trace]) -> tuple[Trace | None, str]:
    """Return a trace, or why the likeliest guess fails: the error may be the model's own."""
    reason = ""
    for option in guess_inputs(proxy):
        try:
            return run(option), ""
        except Exception as error:
            reason = reason or f" (the likeliest raises {type(error).__name__}: {error!s:.200})"
    return None, reason


def guess_inputs(proxy: ProxyModel) -> Iterator[dict[str, Any]]:
    """Yield inputs that may suit the model, the likeliest first."""
    model = proxy.template
    if is_library_model(model):
        with suppress(Exception):
            yield from filter(None, [get_integration(model).example_inputs(model)])
        return
    needed = [p.name for p in signature.forward_parameters(model) if p.default is p.empty]
    needed = needed or signature.positional_names(model)[:1]
    layers = proxy.model_info.layers.values()
    values = []
    if rows := [layer.shape[0] for layer in layers if layer.kind == "embedding"]:
        values.append(
            torch.arange(EXAMPLE_BATCH * EXAMPLE_LENGTH).view(EXAMPLE_BATCH, -1) % max(rows)
        )
    for width in list(dict.fromkeys(x.shape[1] for x in layers if x.kind == "linear"))[:3]:
        values += [
            torch.randn(EXAMPLE_BATCH, EXAMPLE_LENGTH, width),
            torch.randn(EXAMPLE_LENGTH, width),
        ]
    for value in values:
        yield dict.fromkeys(needed, value)
