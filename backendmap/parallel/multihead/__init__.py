"""Tensor parallelism for ``nn.MultiheadAttention``, whose projections are not layers."""
