"""The typed API for sharded tensors: annotate, check and redistribute them, and run kernels."""
