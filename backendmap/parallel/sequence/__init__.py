"""Sequence parallelism: activations between tensor-parallel blocks, sharded by token."""
