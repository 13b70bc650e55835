"""Workarounds for operations that torch's DTensor lacks or computes wrongly."""
