"""Estimating the memory, traffic and time of a layout, and searching for one that fits."""
