"""PEFT's own wrappers, on a model that is parallelized before or after they are added."""
