"""Tensors in files: reading boxes of them, and writing so that a crash loses nothing."""
