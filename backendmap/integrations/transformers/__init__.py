"""Hugging Face transformers. Importing this package imports neither it nor torch."""
