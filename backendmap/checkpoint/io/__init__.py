"""Tensor files: reading boxes of a tensor, and writing so that a crash loses nothing."""
