"""Inferring and validating plans, on a proxy model that has none of the real weights."""
