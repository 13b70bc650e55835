"""Choosing the stages from a trace, and what each must hold and receive. Nothing communicates."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import inf

from backendmap.core import fqn
from backendmap.model import traversal
from backendmap.parallel.pipeline import layers, records
from backendmap.parallel.pipeline.placeholders import EXAMPLE_HINT, PipelineError
from backendmap.parallel.pipeline.trace import (
    END,
    Call,
    CallId,
    PipelineTrace,
    Value,
    find_placed_weights,
    merge_attributes,
)

# A module that no example has called, and that is likely to run before the text's layers.
_ENCODER = re.compile(r"vis(ion|ual)|audio|image|video|projector|connector|embed", re.IGNORECASE)
_UNEVEN = 1.5
_SIDE_CHANNEL_HINT = (
    "Return it from the layer, or put it in a list or dict that the layer takes as an argument."
)


@dataclass
class StageSplit:
    """The stages of one model.

    Attributes:
        count: the number of stages.
        stages: the stage of each call of a layer.
        holders: the stages that hold each weight, under each of its names.
        inputs: the arguments that depend on weights, as a layer's name and a path. Those of a
            stage's first call are sent to it.
        last_uses: the last stage that needs a tensor of an earlier call's record, by its path.
        attributes: for each layer, those that later stages set as it has.
        buffers: the containers' buffers that a pass changes.
        warning: why the stages are much less even than the layers' costs would allow, if they are.
    """

    count: int
    stages: dict[CallId, int]
    holders: dict[str, set[int]] = field(default_factory=dict)
    inputs: set[tuple[str, str]] = field(default_factory=set)
    last_uses: dict[tuple[CallId, str], int] = field(default_factory=dict)
    attributes: dict[str, dict[str, set[str]]] = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)
    warning: str = ""

    @property
    def layers(self) -> dict[str, set[int]]:
        """The stages that call each layer."""
        found: dict[str, set[int]] = {}
        for call, stage in self.stages.items():
            if call != END:
                found.setdefault(call.layer, set()).add(stage)
        return found

    def locate(self, call: CallId) -> CallId:
        """Return the call itself, or the layer's last known one if no trace has had so many."""
        while call not in self.stages:
            call = CallId(call.layer, call.number - 1)
        return call

    def add_trace(self, trace: PipelineTrace, *, may_place: bool = False) -> None:
        """Have the stages also send what this run needs, or raise if they cannot serve it.

        Args:
            may_place: whether a stage may still be given further weights.
        """
        calls = trace.calls
        for call in (call for call in calls if (call.id.layer, 0) not in self.stages):
            if not may_place:
                raise PipelineError(f"{call.id.layer} is called on its own. {EXAMPLE_HINT}")
            called = self.layers
            self.stages[call.id] = min(called[fqn.find_parent(call.id.layer, called) or ""])
        ids = [self.locate(call.id) for call in calls]
        stages = [self.stages[each] for each in ids]
        for (one, early), (other, late) in pairwise(zip(ids, stages, strict=True)):
            if late < early:
                raise PipelineError(wrong_order(other.layer, late, one.layer, early))
        starts = [sum(each < stage for each in stages) for stage in range(self.count + 1)]
        for stage, (start, stop) in enumerate(pairwise(starts)):
            if cause := _find_obstacle(trace, start):
                raise PipelineError(f"{cause} {EXAMPLE_HINT}")
            for value in _find_sources(calls, start, stop):
                if value.weight is None:
                    key = ids[value.position - 1], str(value.path)
                    self.last_uses[key] = max(stage, self.last_uses.get(key, 0))
                elif may_place:
                    self.holders[value.weight].add(stage)
                elif stage not in self.holders[value.weight]:
                    raise PipelineError(
                        f"Stage {stage} needs {value.weight}, which it lacks. {EXAMPLE_HINT}"
                    )
        for call_id, call in zip(ids, calls, strict=True):
            self.inputs |= {(call_id.layer, path) for path in call.inputs}
            # An auxiliary loss, which the caller may read after the model has returned.
            for path, tensor in call.outputs.items():
                if path.startswith(records.ATTRIBUTE) and tensor.numel() == 1:
                    self.last_uses[call_id, path] = self.count - 1
        merge_attributes(self.attributes, trace.attributes)
        self.buffers |= trace.buffers.keys()


def wrong_order(layer: str, stage: int, earlier: str, earlier_stage: int) -> str:
    """Return the message for a call that would send the data back up the pipeline."""
    return (
        f"{layer} is on stage {stage}, but is called after {earlier}, of stage {earlier_stage}. "
        f"{EXAMPLE_HINT}"
    )


def split_stages(
    traces: Sequence[PipelineTrace], count: int, together: Iterable[Collection[str]] = ()
) -> StageSplit:
    """Return the most even split into so many stages that serves all of the traces.

    A call costs its share of the model's FLOPs plus its share of the weights. So an embedding
    counts for its memory, and a head for its memory and its time.

    Args:
        together: groups of modules that must be on one stage.

    Raises:
        PipelineError: the model has too few places at which it can be split.
    """
    trace = max(traces, key=lambda each: len({call.id.layer for call in each.calls}))
    model, calls = trace.proxy.template, trace.calls[:-1]
    obstacles = {start: _find_obstacle(trace, start) for start in range(1, len(calls))}
    for names in together:
        inside = [i for i, call in enumerate(calls) if _overlaps(call.id.layer, names)]
        is_spread = len({calls[index].id.layer for index in inside}) > 1
        for start in range(inside[0] + 1, inside[-1] + 1) if is_spread else ():
            obstacles[start] = f"{calls[start].id.layer} is inside a block that tp or ep shards."
    allowed = [start for start, cause in obstacles.items() if not cause]
    causes = list(filter(None, obstacles.values()))
    if len(allowed) + 1 < count:
        raise PipelineError(
            f"{count} pipeline stages were asked for, and {type(model).__name__} can be split into "
            f"at most {len(allowed) + 1}: it makes {len(calls)} calls of layers with weights. "
            f"{causes[0] + ' ' if causes else ''}Pass a smaller pp, or shard it with tp or dp."
        )
    anchors = _anchor_uncalled(trace)
    numels = [call.numel for call in calls]
    for name, index in anchors.items():
        numels[index] += sum(p.numel() for p in model.get_submodule(name).parameters())
    flops, numel = sum(call.flops for call in calls) or 1, sum(numels) or 1
    costs = [call.flops / flops + n / numel for call, n in zip(calls, numels, strict=True)]
    starts = balance(costs, allowed, count)
    stages = [sum(start <= index for start in starts) for index in range(len(calls))]
    by_call = {call.id: stage for call, stage in zip(calls, stages, strict=True)}
    by_call |= {CallId(name, 0): stages[index] for name, index in anchors.items()}
    split = StageSplit(count, by_call | {END: count - 1})
    largest, best = (
        max(sum(costs[a:b]) for a, b in pairwise([0, *each, len(calls)]))
        for each in (starts, balance(costs, list(obstacles), count) if causes else starts)
    )
    if largest > _UNEVEN * best:
        split.warning = (
            f"One of the {count} pipeline stages has {largest / sum(costs):.0%} of the model's "
            f"cost, because it cannot be split elsewhere. {causes[0]}"
        )
    weights = find_placed_weights(model)
    for names in weights:
        holders: set[int] = set()  # One for all names of a tied weight.
        split.holders |= dict.fromkeys(names, holders)
    for each in traces:
        split.add_trace(each, may_place=True)
    called = split.layers
    for names in weights:
        holders = split.holders[names[0]]
        for name in (name for name in map(fqn.parent_name, names) if name):
            holders.update(*(called[outer] for outer in called if fqn.is_within(name, outer)))
        holders |= set() if holders else {0}
    return split


def balance(costs: Sequence[float], allowed: Sequence[int], count: int) -> list[int]:
    """Return where each stage but the first starts: the largest cost is least, then the spread."""
    totals, bounds = [0.0, *accumulate(costs)], [0, *allowed, len(costs)]

    def search(limit: float, *, is_max: bool) -> tuple[float, list[int]]:
        best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
        for _ in range(count):
            reached: dict[int, tuple[float, list[int]]] = {}
            for start, (score, starts) in best.items():
                for stop in (stop for stop in bounds if stop > start):
                    if (cost := totals[stop] - totals[start]) > limit:
                        break
                    new = max(score, cost) if is_max else score + cost**2
                    if new < reached.get(stop, (inf,))[0]:
                        reached[stop] = new, [*starts, start]
            best = reached
        return best[len(costs)]

    return search(search(inf, is_max=True)[0], is_max=False)[1][1:]


def _overlaps(layer: str, names: Collection[str]) -> bool:
    return any(fqn.is_within(layer, name) or fqn.is_within(name, layer) for name in names)


def _anchor_uncalled(trace: PipelineTrace) -> dict[str, int]:
    """Return, for each layer that the trace has not called, the call whose stage it shares."""
    model, indices = trace.proxy.template, {c.id.layer: i for i, c in enumerate(trace.calls)}
    anchors, index = {}, 0
    for name in layers.find_layers(model):
        if name in indices:
            index = indices[name]
        elif inner := [i for layer, i in indices.items() if fqn.is_within(layer, name)]:
            anchors[name] = index = inner[0]
        else:
            parent = traversal.join_name(fqn.parent_name(name), "")
            is_repeated = name.removeprefix(parent).isdigit()
            has_siblings = is_repeated and any(layer.startswith(parent) for layer in indices)
            anchors[name] = 0 if _ENCODER.search(name) and not has_siblings else index
    return anchors


def _find_obstacle(trace: PipelineTrace, start: int) -> str | None:
    """Return why no stage can begin with the call at an index, if none can."""
    calls = trace.calls
    for name, (first, last) in (trace.state | trace.buffers).items():
        if start and first <= start < last:
            kind = "buffer" if name in trace.buffers else "attribute"
            return (
                f"The {kind} {name} is read before {calls[start].id.layer} and changed after it. "
                "Pass it to the model as an input, or change it outside forward()."
            )
    for value in _find_sources(calls, start, len(calls)):
        if value.path == "":
            return (
                f"A tensor leaves {calls[value.position - 1].id.layer} through a hook, a global or "
                f"an object, and is needed from {calls[start].id.layer or 'the output'} on. "
                f"{_SIDE_CHANNEL_HINT}"
            )
    return None


def _find_sources(calls: Sequence[Call], start: int, stop: int) -> Iterator[Value]:
    """Yield the weights and the earlier calls' values that a stage of these calls needs."""
    received = set(calls[start].inputs.values()) if start else set()
    # Each with whether it is used once the stage has been given its first call's arguments.
    pending = [(value, True) for call in calls[start : stop + 1] for value in call.inputs.values()]
    pending += [(value, True) for call in calls[start:stop] for value in call.others]
    pending += [(v, i > start) for i, call in enumerate(calls[: stop + 1]) for v in call.reads]
    seen = set()
    while pending:
        value, is_after = pending.pop()
        if value in seen or (is_after and value in received):
            continue
        seen.add(value)
        pending += [(parent, value.position > start) for parent in value.parents]
        if value.weight is not None or (value.path is not None and value.position <= start):
            yield value
