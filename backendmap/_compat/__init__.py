"""All that depends on the version of torch, of Python or of backendmap itself.

Every use of a private name of torch is in this package; ``scripts/check_boundaries.py`` enforces
that. ``features.py`` lists them by feature, so that a missing one disables only its own, and
``tests/compat/test_contracts.py`` checks what each does.
"""
