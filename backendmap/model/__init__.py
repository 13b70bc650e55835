"""The logical model: its layers and weights as native, unsharded PyTorch would have them."""
