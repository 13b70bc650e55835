"""Tensor parallelism: what a plan means for one model, and the layers that carry it out."""
