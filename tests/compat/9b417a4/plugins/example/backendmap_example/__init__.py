"""A names-only backend. This module imports nothing; the layers load when they are asked for."""

CLASSES = {
    "linear": "backendmap_example.layers.Dense",
    "layer_norm": "torch.nn.LayerNorm",
    "module": "torch.nn.Module",
    "parameter": "torch.nn.Parameter",
}
