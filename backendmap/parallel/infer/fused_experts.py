"""Finding and validating how tensor parallelism can shard a module of fused experts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch
from torch import nn

from backendmap.core.fqn import PlanError
from backendmap.model import signature
from backendmap.parallel.expert.block import Boundary, ExpertBlock, FeatureLayout
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.infer import expert_calls, partial_sums, user_code
from backendmap.parallel.infer.expert_boundary import check_no_checkpoint, find_boundary
from backendmap.parallel.infer.expert_shard import Example, FusedExperts, computing, is_close
from backendmap.parallel.infer.proxy_model import ProxyModel
from backendmap.parallel.infer.tracer import Trace

_NO_LAYOUT = "its code does not run on a shard of its stacked weights"
_NOT_ADDITIVE = "the outputs for shards of its stacked weights do not add up to its own"


class FusedSearch:
    """What is found for one module, and holds for all that look alike. Names are relative to it."""

    def __init__(self, experts: FusedExperts) -> None:
        self._experts = experts

    @cached_property
    def layer(self) -> ExpertLayer | None:
        """The description for expert parallelism; None unless these are shown to be experts."""
        by_features = self._by_features
        layout = by_features.layout if isinstance(by_features, ExpertBlock) else None
        if self._experts.count < 2:
            return None
        layer = expert_calls.describe_fused(self._experts, layout)
        return layer if layer.call or (layout and len(self._experts.weights) > 1) else None

    def block(self) -> ExpertBlock:
        """Return the sharding of the features, or else of the experts, or raise the reason."""
        found = self._by_features
        # A single weight is an expert's only if it is called as one. It may be one for each head.
        if isinstance(found, ExpertBlock) and (len(self._experts.weights) > 1 or self.layer):
            return found
        layer = self.layer
        if layer is None or layer.call is None or layer.call.form != "routed":
            raise found if isinstance(found, PlanError) else PlanError("", _NO_LAYOUT)
        layout = FeatureLayout(layer.count, dict.fromkeys(layer.tensors, (0, 1)))
        boundary = Boundary(readers=dict.fromkeys((*layer.tensors, *layer.shared), ""))
        width = layer.call.width
        return ExpertBlock("", "experts", boundary, (True,), width, layout, (), layer, True)

    @cached_property
    def _by_features(self) -> ExpertBlock | PlanError:
        error = PlanError("", _NO_LAYOUT)
        for layout in self._experts.layouts():
            try:
                candidates = list(self._valid_candidates(layout))
            except Exception:  # The model's code may raise anything on shapes that do not fit.
                continue
            error = PlanError("", _NOT_ADDITIVE)
            if user_code.has_branches(self._experts.module):
                # A branch that no example takes may add its input, which only a mean counts once.
                candidates.sort(key=lambda candidate: candidate.combine == "sum")
            for candidate in candidates:
                try:
                    return self._check_operations(candidate)
                except PlanError as unsound:
                    error = unsound
            if candidates:
                break
        return error

    @cached_property
    def _other_routings(self) -> list[Example]:
        return expert_calls.other_routings(self._experts)

    def _run(self, module: nn.Module, examples: list[Example]) -> list[torch.Tensor]:
        outputs = []
        for example in examples:
            with computing(module, training=example.training):
                outputs += signature.tensors_in(module(**example.copy_values()))
        return outputs

    def _valid_candidates(self, layout: FeatureLayout) -> Iterator[ExpertBlock]:
        """Yield the ways in which the outputs of two uneven shards give that of all features."""
        experts, width = self._experts, self._experts.width(layout)
        whole, examples = experts.build(layout, range(width)), list(experts.examples)
        expected = self._run(whole, examples)
        # An index past the last, or a token beyond a capacity, may return its input.
        for example in self._other_routings:
            with suppress(Exception):
                expected += self._run(whole, [example])
                examples.append(example)
        # At an odd place, so that features that belong together in pairs are parted.
        parts = range(3 if width > 4 else 1), range(3 if width > 4 else 1, width)

        def run_shards(factors: Mapping[str, float]) -> list[tuple[torch.Tensor, ...]]:
            outputs = (self._run(experts.build(layout, part, factors), examples) for part in parts)
            return list(zip(expected, *outputs, strict=True))

        block = ExpertBlock("", "sum", Boundary(), (), 0, layout)
        biases = [n for n, _ in experts.module.named_parameters() if n not in layout.tensors]
        results = run_shards(dict.fromkeys(biases, 0.5))
        if len(expected) == len(examples):
            if all(a.shape == full.shape and is_close(a + b, full) for full, a, b in results):
                yield block
            elif not biases and all(is_close(torch.cat(ab, -1), full) for full, *ab in results):
                yield replace(block, combine="gather")
        for row in reversed(experts.weights):
            with suppress(RuntimeError):
                means = ((full, (a + b) / 2) for full, a, b in run_shards({row: 2}))
                if all(is_close(mean.to(full.dtype), full) for full, mean in means):
                    yield replace(block, combine="mean", rows=(row,))
                    return

    def _check_operations(self, block: ExpertBlock) -> ExpertBlock:
        """Complete a block from traces at the true size. Raise if other values could break it."""
        layout = block.layout
        assert layout is not None
        try:
            traces, narrower = (self._trace(layout, layout.features - n) for n in (0, 1))
        except Exception as error:
            cause = f"on a shard, its code raises {type(error).__name__}: {error!s:.200}"
            raise PlanError("", cause) from None
        boundary = find_boundary(traces, "", layout.tensors)
        check_no_checkpoint(traces[0], "")
        if boundary.replicated and block.combine != "mean":
            raise PlanError("", _NOT_ADDITIVE)
        is_sum = block.combine == "sum"
        biases = [name for name in boundary.readers if is_sum and name not in layout.tensors]
        outputs, draws = set(), set[bool]()
        for trace, other in zip(traces, narrower, strict=True):
            (call,) = trace.calls_of[""]
            sharded, sums = partial_sums.follow_features(trace, other, layout.tensors)
            divided = {trace.storages[name] for name in biases}
            partial = partial_sums.follow_partial_sums(trace, call, sums, sharded, divided)
            is_unused = not all(map(trace.log.readers.get, divided))
            if is_sum and (is_unused or partial_sums.adds_replicated(trace, call, partial)):
                raise PlanError("", _NOT_ADDITIVE)
            partial_sums.check_stay_inside(trace, call, sharded | partial, boundary.replicated)
            results = [view.storage for view in call.outputs]
            if sharded.isdisjoint(results) == (block.combine == "gather"):
                raise PlanError("", "it returns a rank's own features")
            outputs.add(tuple(each in sharded | partial for each in results))
            draws.update(a != b for a, b in zip(trace.draws, other.draws, strict=True))
        if len(draws) > 1:
            raise PlanError("", "it draws random numbers both for a rank's features and for all")
        # Where the outputs differ between calls, all are averaged.
        differs = outputs.pop() if len(outputs) == 1 else ()
        width = next((v.shape[-1] for v in call.outputs if v.storage in sharded | partial), 0)
        if not width or (block.combine == "gather" and not boundary.is_closed):
            raise PlanError("", _NOT_ADDITIVE)
        return replace(block, boundary=boundary, outputs=differs, width=width, forks_rng=any(draws))

    def _trace(self, layout: FeatureLayout, features: int) -> list[Trace]:
        proxy = ProxyModel(self._experts.build_on_meta(layout, features))
        return [Trace(proxy, e.values, training=e.training) for e in self._experts.examples]
