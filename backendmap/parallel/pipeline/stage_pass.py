"""One stage's forward pass over one micro-batch, through the model's own ``forward``.

The calls of earlier stages' layers are replayed from their records, mostly with placeholders. The
first call after those gets its arguments from the previous stage. At the first call of a later
stage's layer, the pass takes that call's arguments, and ends.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import in_custom_function
from backendmap._compat.dispatch import no_torch_function
from backendmap.checkpoint.serialization import dtype_name
from backendmap.model import containers, traversal
from backendmap.model.storage import ParamRef
from backendmap.parallel.pipeline import layers, placeholders, records
from backendmap.parallel.pipeline.placeholders import EXAMPLE_HINT, PipelineError, PlaceholderMode
from backendmap.parallel.pipeline.records import Json
from backendmap.parallel.pipeline.shards import Sharding
from backendmap.parallel.pipeline.split import StageSplit, wrong_order
from backendmap.parallel.pipeline.trace import END, CallId


class EndOfStage(Exception):
    """Leaves the model's code. It is an ``Exception``, so that ``always_call`` hooks run."""


@dataclass
class Message:
    """What one stage passes to the next.

    Attributes:
        records: one for each call so far.
        next_layer: the layer at whose call the pass has ended.
        names: for each of ``tensors``, its paths, its dtype in the model and how it is sharded.
    """

    records: list[Json] = field(default_factory=list)
    next_layer: str | None = None
    names: list[Json] = field(default_factory=list)
    tensors: Sequence[torch.Tensor] = ()


@dataclass
class StagedModel:
    """A model as the passes of one step see it.

    Attributes:
        layers: each layer's outermost wrapper, which the containers call, by name.
        absent: the weights that this rank does not hold, each as its module's table, its name in
            that, and its placeholder.
    """

    split: StageSplit
    device: torch.device
    sharding: Sharding
    layers: dict[str, nn.Module]
    mode: PlaceholderMode
    absent: list[tuple[dict[str, Any], str, torch.Tensor]]

    @classmethod
    def of(
        cls,
        model: nn.Module,
        split: StageSplit,
        device: torch.device,
        sharding: Sharding,
        get_absent_shape: Callable[[ParamRef], Sequence[int] | None],
    ) -> StagedModel:
        """Describe a model, given a function that has a shape for each weight that is elsewhere."""
        names, mode = split.layers, PlaceholderMode()
        found, absent = {}, []
        for name, chain in traversal.named_wrapper_chains(model):
            if name in names:
                found[name] = chain[0]
            for ref in traversal.own_tensors(name, chain[-1]):
                if (shape := get_absent_shape(ref)) is not None:
                    table = ref.layer._parameters if ref.is_parameter else ref.layer._buffers
                    with no_torch_function():
                        placeholder = mode.make(ref.path, shape, ref.raw.dtype, device)
                    absent.append((table, ref.name, placeholder))
        return cls(split, device, sharding, found, mode, absent)


class StagePass:
    """The forward pass of one stage, given the previous stage's message.

    Attributes:
        sent: the message for the next stage, once the pass has ended.
        is_inside: whether a layer is being called.
    """

    def __init__(self, model: StagedModel, stage: int, received: Message) -> None:
        self._model, self._stage, self._received = model, stage, received
        self._mode, self._split = model.mode, model.split
        self.sent: Message | None = None
        self._records: list[Json] = []
        self._counts: Counter[str] = Counter()
        self._values: dict[str, tuple[torch.Tensor, Any]] = {}
        self._kept: dict[str, torch.Tensor] = {}
        self.is_inside = False
        self._hidden: list[torch.Tensor] | None = None
        self._undo = ExitStack()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enclose the pass, with the caller's code before and after the model's call."""
        with self._undo, self.showing_placeholders():
            yield

    @contextmanager
    def showing_placeholders(self, is_on: bool = True) -> Iterator[None]:
        """Have other stages' weights appear as placeholders for a while, or as they are stored."""
        was_on = self._hidden is not None
        self._swap_weights(is_on)
        try:
            with self._mode.enabled(is_on):
                yield
        finally:
            self._swap_weights(was_on)

    def _swap_weights(self, is_on: bool) -> None:
        absent = self._model.absent
        if is_on and self._hidden is None:
            self._hidden = [table[name] for table, name, _ in absent]
            for table, name, placeholder in absent:
                table[name] = placeholder
        elif not is_on and self._hidden is not None:
            for (table, name, _), stored in zip(absent, self._hidden, strict=True):
                table[name] = stored
            self._hidden = None

    def forward(self, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the model's ``forward``. Returns its output on the last stage, and else None."""
        for (paths, dtype, sharded), tensor in zip(
            self._received.names, self._received.tensors, strict=True
        ):
            value = self._model.sharding.enter(tensor.to(getattr(torch, dtype)))
            self._values |= dict.fromkeys(paths, (value, sharded))
        if self._stage and not any(sharded for *_, sharded in self._received.names):
            self._model.sharding.mark_combined()
        try:
            with layers.intercepted(self._model.layers, self._call), self.showing_placeholders():
                output = method(*args, **kwargs)
            return self._call_outside(END, lambda output: output, (output,), {})
        except Exception as error:
            if self.sent is None:
                raise
            # Its frames may hold an activation checkpoint open.
            error.__traceback__ = error.__context__ = None
            return None
        finally:
            self._values, self._kept = {}, {}

    def check_has_values(self, value: Any, user: str) -> None:
        """Raise if any tensor in a value is a placeholder."""
        for _, item in records.walk(value, ""):
            if isinstance(item, torch.Tensor):
                self._mode.check_has_values(item, user)

    def _call(self, name: str, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_inside:
            return run(*args, **kwargs)
        call = self._split.locate(CallId(name, self._counts[name]))
        self._counts[name] += 1
        self.is_inside = True
        try:
            with self._mode.enabled(False):
                return self._call_outside(call, run, args, kwargs)
        finally:
            self.is_inside = False

    def _call_outside(self, call: CallId, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Replay, run or stop at a call that the containers' code makes."""
        if self.sent is not None:
            raise EndOfStage
        index, earlier = len(self._records), self._received.records
        stage = self._split.stages[call]
        if index < len(earlier):
            self._check_is_expected(call, earlier[index]["layer"])
            return self._replay(call, earlier[index], records.name_inputs(args, kwargs))
        if stage < self._stage:
            before = self._records[-1]["layer"]
            raise PipelineError(wrong_order(call.layer, stage, before, self._stage))
        if index == len(earlier) and self._stage:
            self._check_is_expected(call, self._received.next_layer)
            args, kwargs = self._receive_inputs(args, kwargs)
        inputs = records.name_inputs(args, kwargs)
        for value in inputs.values():
            if isinstance(value, torch.Tensor):
                self._mode.check_has_values(value, call.layer or "The model's output")
        if stage > self._stage:
            self._end(call, inputs)
            raise EndOfStage
        if self._stage + 1 == self._split.count:
            self._records.append({"layer": call.layer})
            return run(*args, **kwargs)
        attributes = self._split.attributes.get(call.layer, {})
        layer = traversal.unwrap(self._model.layers[call.layer])
        recorder = records.Recorder(layer, inputs, attributes, self._model.device)
        output = run(*args, **kwargs)
        record, tensors = recorder.finish(output)
        self._add_record(call, record | {"layer": call.layer}, tensors)
        return output

    def _check_is_expected(self, call: CallId, expected: str | None) -> None:
        if call.layer != expected:
            raise PipelineError(
                f"Stage {self._stage} has come to {call.layer or 'the end of forward()'} where the "
                f"stage before it came to {expected or 'the end'}. Give all stages the same batch, "
                f"and the same mode and attributes. {EXAMPLE_HINT}"
            )

    def _replay(self, call: CallId, record: Json, inputs: dict[str, Any]) -> Any:
        index, tensors = len(self._records), {}

        def make(path: str, shape: list[int], dtype: torch.dtype, device: torch.device) -> Any:
            tensor = self._mode.make(f"the {path} of {call.layer}", shape, dtype, device)
            if (found := self._values.get(f"{index}.{path}")) is not None:
                tensors[path] = self._fill(tensor, *found)
            return tensor

        layer = traversal.unwrap(self._model.layers[call.layer])
        attributes, device = self._split.attributes.get(call.layer, {}), self._model.device
        output = records.replay(record, layer, inputs, attributes, make, device, self._undo)
        self._add_record(call, record, tensors)
        return output

    def _add_record(self, call: CallId, record: Json, tensors: dict[str, torch.Tensor]) -> None:
        for path, tensor in tensors.items():
            is_collected = path.startswith(records.COLLECTED)
            last = (
                self._split.count - 1 if is_collected else self._split.last_uses.get((call, path))
            )
            if last is not None and last > self._stage:
                # A copy, because each later stage repeats what the containers do to it in place.
                with torch.set_grad_enabled(torch.is_grad_enabled() or tensor.requires_grad):
                    self._kept[f"{len(self._records)}.{path}"] = tensor.clone()
        self._records.append(record)

    def _receive_inputs(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        replaced = {}
        for path, given in records.name_inputs(args, kwargs).items():
            if (found := self._values.get(path)) is None or not isinstance(given, torch.Tensor):
                continue
            if type(given) is torch.Tensor and self._mode.origin(given):
                self._fill(given, *found)
            else:
                empty = torch.empty(0, dtype=given.dtype, device=given.device)
                replaced[id(given)] = self._fill(empty, *found)
        if not replaced:
            return args, kwargs
        return containers.map_tensors(lambda t: replaced.get(id(t), t), (args, kwargs))

    def _fill(self, placeholder: torch.Tensor, value: torch.Tensor, sharded: Any) -> torch.Tensor:
        if value.requires_grad and in_custom_function():
            raise PipelineError(
                "A pipeline stage begins inside a reentrant activation checkpoint, which would "
                "lose the gradient. Pass use_reentrant=False to checkpoint()."
            )
        with torch.enable_grad():
            value = value.to(placeholder.device)
        return self._model.sharding.wrap(placeholders.fill(placeholder, value), sharded)

    def _end(self, call: CallId, inputs: dict[str, Any]) -> None:
        named = self._kept | {
            path: value
            for path, value in inputs.items()
            if isinstance(value, torch.Tensor)
            and (value.requires_grad or (call.layer, path) in self._split.inputs)
        }
        paths: dict[int, list[str]] = {}
        for path, tensor in named.items():
            paths.setdefault(id(tensor), []).append(path)
        names, tensors = [], []
        for same in paths.values():
            with torch.set_grad_enabled(named[same[0]].requires_grad):
                local, sharded = self._model.sharding.to_local(named[same[0]])
            names.append([same, dtype_name(local.dtype), sharded])
            tensors.append(local)
        self._model.sharding.mark_combined()
        self.sent = Message(self._records, call.layer, names, tensors)
