"""Splitting a model over ranks, by a plan that is data."""

from backendmap.parallel.entry import infer_plan, parallelize
from backendmap.parallel.metadata import TransformerMetadata, TransformerRegistry
from backendmap.parallel.verification import Report, verify

__all__ = [
    "Report",
    "TransformerMetadata",
    "TransformerRegistry",
    "infer_plan",
    "parallelize",
    "verify",
]
