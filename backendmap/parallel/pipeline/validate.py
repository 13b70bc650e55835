"""Finding a model's stages, and checking on the proxy that they compute what the model does."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap.model import containers, signature
from backendmap.model.integration import get_integration
from backendmap.model.storage import ParamRef
from backendmap.parallel.infer import example_inputs, fake_weights
from backendmap.parallel.infer.proxy_model import ProxyModel, prepare_inputs
from backendmap.parallel.infer.side_effects import restoring_shared_state
from backendmap.parallel.loss_items import count_rows
from backendmap.parallel.pipeline.layers import find_layers
from backendmap.parallel.pipeline.placeholders import PipelineError
from backendmap.parallel.pipeline.shards import Sharding
from backendmap.parallel.pipeline.split import StageSplit, split_stages
from backendmap.parallel.pipeline.stage_pass import EndOfStage, Message, StagedModel, StagePass
from backendmap.parallel.pipeline.trace import CPU, PipelineTrace, hidden_norms, run_trace
from backendmap.parallel.revalidation import crop_inputs

# The most tokens that are traced on the CPU as they are.
_MAX_TOKENS = 4096
_STATE_HINT = (
    "The layers share state that is not in their arguments and outputs, such as a global or an "
    "object's attribute. Pass it through those, or shard the model with tp or dp."
)


def trace_examples(proxy: ProxyModel, inputs: object) -> list[PipelineTrace]:
    """Return a trace of the given or guessed inputs; another if training leaves layers out.

    Raises:
        ValueError: the model does not run on the inputs, or none could be guessed.
    """
    model = proxy.template
    with fake_weights.deterministic_cpu():
        options = (
            list(example_inputs.guess_inputs(proxy))
            if inputs is None
            else [example_inputs.as_keywords(model, inputs)]
        )
    failure: Exception | None = None
    for option in options:
        option = get_integration(model).without_cache(model, option)
        traces = []
        for labelled in (*example_inputs.add_labels(model, option), option):
            with suppress(Exception):
                traces = [run_trace(proxy, labelled, training=True)]
                break
        if traces and _calls_all_repeated_layers(traces[0]):
            return traces
        try:
            return [*traces, run_trace(proxy, option, training=False)]
        except Exception as error:
            failure = failure or error
        if traces:
            return traces
    cause = "The model does not run on example_inputs" if inputs else "No input could be guessed"
    raise ValueError(
        f"{cause}{f': {type(failure).__name__}: {failure!s:.300}' if failure else ''}. The stages "
        "are found on the CPU, with fake float32 weights. Pass example_inputs for which "
        "model(**example_inputs) runs there."
    ) from failure


def trace_call(
    proxy: ProxyModel, inputs: dict[str, Any], example: dict[str, Any], training: bool
) -> PipelineTrace:
    """Trace a real call, cut to the example's sizes if it runs so. Raises what the model raises."""
    try:
        return run_trace(proxy, crop_inputs(inputs, example), training=training)
    except Exception:
        # Sizes may depend on each other, as an image's do on the number of its tokens.
        rows = count_rows(inputs)
        first = containers.map_tensors(lambda t: t[:1] if t.shape[:1] == (rows,) else t, inputs)
        for option in (first, inputs):
            indices = (t for t in signature.tensors_in(option) if t.dtype == torch.long)
            if all(each.numel() <= _MAX_TOKENS for each in indices):
                with suppress(Exception):
                    return run_trace(proxy, option, training=training)
        raise


def _calls_all_repeated_layers(trace: PipelineTrace) -> bool:
    """Whether no layer was dropped, as LayerDrop does in training."""
    called = {call.id.layer for call in trace.calls}
    names = find_layers(trace.proxy.template)
    return all(name in called for name in names if name.rpartition(".")[2].isdigit())


def find_stages(
    traces: list[PipelineTrace], count: int, together: Iterable[Collection[str]] = ()
) -> StageSplit:
    """Return a validated `split_stages`. Raises a ``PipelineError`` if there is none."""
    split = split_stages(traces, count, together)
    for trace in traces:
        validate_split(trace, split)
    return split


def validate_split(trace: PipelineTrace, split: StageSplit) -> None:
    """Run each stage on a clone of its own, and raise unless all give the trace's values."""
    proxy, message = trace.proxy, Message()
    norms: list[float] = []
    for stage in range(split.count):
        # As in its own process, a stage sees nothing that another has left anywhere.
        with fake_weights.deterministic_cpu(), restoring_shared_state(proxy), torch.no_grad():
            model = proxy.clone_template(training=trace.training)
            try:
                output, sent = _run_stage(trace, model, split, stage, message, norms)
            except PipelineError:
                raise
            except Exception as error:
                raise PipelineError(
                    f"Stage {stage} of {type(model).__name__} does not run on its own: "
                    f"{type(error).__name__}: {error!s:.300}. {_STATE_HINT}"
                ) from error
        if sent is None:
            found = {str(i): tensor for i, tensor in enumerate(signature.tensors_in(output))}
            _compare("the output", found, trace.calls[-1].outputs)
            _compare("a layer's input", {"": torch.tensor(norms)}, {"": torch.tensor(trace.norms)})
            continue
        data = json.loads(json.dumps([sent.records, sent.names]))
        message = replace(sent, records=data[0], names=data[1])


def _run_stage(
    trace: PipelineTrace,
    model: nn.Module,
    split: StageSplit,
    stage: int,
    message: Message,
    norms: list[float],
) -> tuple[Any, Message | None]:
    def get_absent_shape(ref: ParamRef) -> torch.Size | None:
        return None if stage in split.holders.get(ref.path, [stage]) else ref.raw.shape

    staged = StagedModel.of(model, split, CPU, Sharding(), get_absent_shape)
    stage_pass = StagePass(staged, stage, message)

    def on_op(func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor], result: Any) -> None:
        if stage_pass.is_inside:
            norms.extend(hidden_norms(trace.proxy, func, tensors))

    vars(model)["forward"] = partial(_forward, stage_pass, model.forward)
    inputs = prepare_inputs(trace.inputs)
    try:
        with (
            fake_weights.FakeWeightMode(trace.proxy.fake_weights, on_op),
            stage_pass.running(),
            stage_pass.showing_placeholders(False),
            suppress(EndOfStage),
        ):
            return model(**inputs), None
    finally:
        del vars(model)["forward"]
    return None, stage_pass.sent


def _forward(stage_pass: StagePass, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = stage_pass.forward(method, args, kwargs)
    if stage_pass.sent is not None:
        raise EndOfStage
    return output


def _compare(where: str, found: dict[str, Any], expected: dict[str, torch.Tensor]) -> None:
    for path, tensor in expected.items():
        other: Any = found.get(path)
        is_alike = other is not None and (other.shape, other.dtype) == (tensor.shape, tensor.dtype)
        if not (is_alike and torch.allclose(other, tensor, rtol=1e-4, atol=1e-5, equal_nan=True)):
            raise PipelineError(f"In stages, {where} is not the model's. {_STATE_HINT}")
