"""The kinds of layer in torch.nn, and torch's names for the dimensions of their weights."""

NORMS = ("layer_norm", "rms_norm")
LAYERS = ("linear", "embedding", *NORMS)

WEIGHT_DIMENSIONS = {
    "linear": ("out_features", "in_features"),
    "embedding": ("num_embeddings", "embedding_dim"),
}
