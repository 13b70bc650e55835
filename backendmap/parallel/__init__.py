"""Tensor, context and data parallelism for a model, from a declarative plan."""

from backendmap.parallel.api import infer_plan, parallelize
from backendmap.parallel.context.attention.registry import AttentionConfig, AttentionRegistry
from backendmap.parallel.context.plan import CPInput, CPOutput, ParamId
from backendmap.parallel.plan import ParallelPlan, TransformerMetadata, TransformerRegistry
from backendmap.parallel.tensor.styles import ParallelStyle, register_style
from backendmap.parallel.verification.api import Report, verify

__all__ = [
    "AttentionConfig",
    "AttentionRegistry",
    "CPInput",
    "CPOutput",
    "ParallelPlan",
    "ParallelStyle",
    "ParamId",
    "Report",
    "TransformerMetadata",
    "TransformerRegistry",
    "infer_plan",
    "parallelize",
    "register_style",
    "verify",
]
