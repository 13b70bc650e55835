"""All that depends on the version of torch, of Python or of backendmap itself.

Every use of a private name of torch is in this package; ``scripts/check_boundaries.py`` enforces
that. Most are looked up when they are called, so a missing one disables only its own feature.
"""
