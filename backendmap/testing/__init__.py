"""The conformance kit: a backend's full contract as pytest tests. See docs/reference/plugins.md."""

from backendmap.testing.suite import Conformance

__all__ = ["Conformance"]
