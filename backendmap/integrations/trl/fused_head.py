"""TRL's fused head on a sharded model: TRL's own forward pass, with a kernel that takes shards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from trl.trainer import utils

from backendmap._compat.compile import dynamo_disable, dynamo_skip
from backendmap._compat.nn import COMPILED_CALL
from backendmap.adapters.trainable import adapted_layers
from backendmap.integrations.accelerate.accelerator import is_placed
from backendmap.integrations.peft.classes import get_active_module
from backendmap.integrations.trl.patches import replaced_globals
from backendmap.integrations.trl.reference import AdapterDisabled
from backendmap.integrations.trl.single_call import shift_labels
from backendmap.model import module_state
from backendmap.parallel.log_probs import VocabShard, check_head, token_log_probs
from backendmap.parallel.pipeline.pipeline import get_pipeline


def add_fused_lm_head(model: Any, *args: Any, **kwargs: Any) -> None:
    """Do what TRL's function of this name does, for a plain or a sharded model."""
    if isinstance(model, AdapterDisabled):
        return  # It calls the policy, which has one.
    check_head(get_active_module(model.get_output_embeddings()))
    utils.add_fused_lm_head(model, *args, **kwargs)
    # TRL itself would read the head's weight past an adapter.
    if is_placed(model) or adapted_layers(model):
        module_state.wrap_method(model, "forward", partial(_forward, model))


def _forward(model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("fused_lm_head"):
        return forward(*args, **kwargs)
    if (pipeline := get_pipeline(model)) is None:
        return _fused_forward(model, forward, args, kwargs)
    # TRL calls the backbone itself, past the model's forward, where the stages would begin.
    with _passing_through_head(model):
        return pipeline.forward(
            lambda *a, **k: _fused_forward(model, forward, a, k), *args, **kwargs
        )


@contextmanager
def _passing_through_head(model: Any) -> Iterator[None]:
    """Give the backbone's output to a call of the head that returns it. A stage may begin there."""
    head = model.get_output_embeddings()

    def pass_through(_: nn.Module, args: Any, output: Any) -> None:
        output.last_hidden_state = head(output.last_hidden_state)

    with (
        module_state.replaced_attrs(head, {COMPILED_CALL: lambda hidden: hidden}),
        model.base_model.register_forward_hook(pass_through),
    ):
        yield


@dynamo_skip
def _fused_forward(model: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    kernel, dims = _Kernel(model.get_output_embeddings()), module_state.get_dims(model)
    # TRL reads the head's weight three times, and BMTrain would gather it for each.
    with module_state.replaced_attrs(model, {"get_output_embeddings": kernel.get_head}):
        if dims is None or dims.size("tp", "cp") == 1:
            return forward(*args, **kwargs)
        is_shifted = kwargs.get("shift_labels") is not None
        if not is_shifted:
            # Or TRL would cut the last position off a sequence that no rank has in one piece.
            kwargs["shift_labels"] = shift_labels(kwargs["labels"])
        kernel.targets = kwargs["shift_labels"].flatten()
        # With Triton, TRL would pick the labelled positions out of that sequence.
        with replaced_globals(utils, _ChunkedLogProbFunction=kernel, _use_triton=lambda _: False):
            output = forward(*args, **kwargs)
    # Copies, since FSDP2 warns of a view among a model's outputs.
    end = None if is_shifted else -1
    return replace(output, **{n: v[:, :end].clone() for n, v in output.items() if v.dim() > 1})


@dataclass
class _Kernel:
    """Stands for TRL's ``ChunkedLogProbFunction`` in one call of a model."""

    layer: nn.Module
    head: Any = None
    targets: Any = None

    @dynamo_disable
    def get_head(self) -> VocabShard:
        self.head = VocabShard.of(get_active_module(self.layer))
        return self.head

    @dynamo_disable
    def apply(
        self,
        hidden: Tensor,
        _weight: Tensor,
        _bias: Tensor | None,
        _targets: Tensor,
        temperature: float,
        _chunk_size: int,
        softcap: float | None,
        scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        if support_ids is not None or score_ids is not None:
            raise NotImplementedError(
                "The fused head takes no support_ids or score_ids under tp or cp. Compute them "
                "from the model's logits, or use dp alone."
            )
        found = token_log_probs(
            hidden,
            self.head,
            self.targets.to(hidden.device),
            outputs=outputs,
            scale=scale,
            softcap=softcap,
            temperature=temperature,
            skip_ignored=True,
        )
        mean_logits = None if found.mean_logits is None else found.mean_logits.detach()
        return (
            found.log_probs,
            found.entropy,
            found.log_sum_sq_probs,
            mean_logits,
            found.is_top1,
            None,
        )
