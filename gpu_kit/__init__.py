"""Runs the `gpu` tests and the benchmarks on a machine with no network.

See docs/internals/gpu.md.
"""

from pathlib import Path

ROOT = Path(__file__).parents[1]
