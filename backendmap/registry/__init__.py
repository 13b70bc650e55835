"""Registries that pick an implementation for a config. Importing this imports no framework."""

from backendmap.registry.builders import EmbeddingBuilder, LinearBuilder, NormBuilder
from backendmap.registry.config import ConfigBundle, ModuleConfig
from backendmap.registry.layer_configs import EmbeddingConfig, LinearConfig, NormConfig
from backendmap.registry.layers import EmbeddingRegistry, LinearRegistry, NormRegistry
from backendmap.registry.module import ModuleBase
from backendmap.registry.selection import Choice
from backendmap.registry.table import ModuleRegistry

__all__ = [
    "Choice",
    "ConfigBundle",
    "EmbeddingBuilder",
    "EmbeddingConfig",
    "EmbeddingRegistry",
    "LinearBuilder",
    "LinearConfig",
    "LinearRegistry",
    "ModuleBase",
    "ModuleConfig",
    "ModuleRegistry",
    "NormBuilder",
    "NormConfig",
    "NormRegistry",
]
