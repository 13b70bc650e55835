"""Showing that a loss comes from the shards of the vocabulary."""

from unittest.mock import patch

from backendmap.parallel.loss.operands import LogitOperands


def never_gathered():
    """Return a context in which building the full logits of `loss_parallel` fails the test."""
    return patch.object(LogitOperands, "gather", side_effect=AssertionError("built the logits"))
