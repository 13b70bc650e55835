"""Tensor, context, data, expert and pipeline parallelism for a model, from a declarative plan."""

from backendmap.parallel.api import infer_plan, parallelize
from backendmap.parallel.context.attention.registry import AttentionConfig, AttentionRegistry
from backendmap.parallel.context.plan import CPInput, CPOutput, ParamId
from backendmap.parallel.plan import ParallelPlan, TransformerMetadata, TransformerRegistry
from backendmap.parallel.planner.api import estimate, suggest
from backendmap.parallel.planner.results import Estimate, Suggestion
from backendmap.parallel.tensor.styles import ParallelStyle, register_style
from backendmap.parallel.verification.api import Report, verify

__all__ = [
    "AttentionConfig",
    "AttentionRegistry",
    "CPInput",
    "CPOutput",
    "Estimate",
    "ParallelPlan",
    "ParallelStyle",
    "ParamId",
    "Report",
    "Suggestion",
    "TransformerMetadata",
    "TransformerRegistry",
    "estimate",
    "infer_plan",
    "parallelize",
    "register_style",
    "suggest",
    "verify",
]
