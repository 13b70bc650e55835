"""The checkpoint formats of other tools."""
