"""The logical view of a model: its layers and weights as plain PyTorch would have them."""
