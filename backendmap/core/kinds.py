"""What torch.nn calls the dimensions of each kind's weight."""

WEIGHT_DIMENSIONS = {
    "linear": ("out_features", "in_features"),
    "embedding": ("num_embeddings", "embedding_dim"),
}
