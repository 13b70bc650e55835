"""Layer builders for native PyTorch."""

from __future__ import annotations

from importlib.util import find_spec

from torch import nn

from backendmap.registry import EmbeddingBuilder, LinearBuilder, LinearConfig, NormBuilder


class Identity:
    """Builder mixin that returns torch's layer unchanged."""

    @classmethod
    def from_plain(cls, plain: nn.Module, options: object) -> nn.Module:
        return plain


class Linear(Identity, LinearBuilder): ...


class Embedding(Identity, EmbeddingBuilder): ...


class Norm(Identity, NormBuilder): ...


class Conv1D(LinearBuilder):
    """Builds transformers' ``Conv1D``, a linear whose weight is stored as (in, out)."""

    priority = -1

    @classmethod
    def objection(cls, config: LinearConfig) -> str | None:
        if find_spec("transformers") is None:
            return "needs transformers, which is not installed"
        return None if config.bias else "always has a bias"

    @classmethod
    def from_plain(cls, plain: nn.Linear, options: object) -> nn.Module:
        from transformers import pytorch_utils

        layer = pytorch_utils.Conv1D(plain.out_features, plain.in_features)
        layer.weight = nn.Parameter(
            plain.weight.detach().T.contiguous(), plain.weight.requires_grad
        )
        layer.bias = plain.bias
        return layer
