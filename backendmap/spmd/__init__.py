"""Real tensors with layouts: stating them, checking them, and moving between them."""
