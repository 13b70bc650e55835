"""Pipeline parallelism: each stage runs the model's own ``forward``, and only its own layers."""
