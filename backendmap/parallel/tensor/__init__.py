"""Tensor parallelism: binding a plan to a model, and the styles that run its sharded layers."""
