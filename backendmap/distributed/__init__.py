"""Processes, and the collectives between them."""
