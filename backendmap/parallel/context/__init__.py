"""Context parallelism: each rank computes a part of the sequence."""
