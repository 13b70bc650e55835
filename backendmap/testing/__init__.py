"""The conformance kit: a backend's whole contract as pytest tests. See docs/backends.md."""

from backendmap.testing.suite import Conformance

__all__ = ["Conformance"]
