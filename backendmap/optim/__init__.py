"""Optimizer steps and clipping that equal those of a single process."""
