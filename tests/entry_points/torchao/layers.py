"""Layers that torchao itself has quantised."""

import copy

import torch
from torchao import quantization as ao

WEIGHT_ONLY = {
    "int8": ao.Int8WeightOnlyConfig(),
    "int8-tensor": ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()),
    "int8-group": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(4)),
    "float8": ao.Float8WeightOnlyConfig(),
    "float8-tensor": ao.Float8WeightOnlyConfig(granularity=ao.PerTensor()),
    "e5m2-group": ao.Float8WeightOnlyConfig(torch.float8_e5m2, granularity=ao.PerGroup(4)),
}


def for_tests(config):
    """By default a config changes inductor's settings and the precision of float32 products."""
    config = copy.copy(config)
    config.set_inductor_config = False
    return config


def quantized(model, config=WEIGHT_ONLY["int8"]):
    layers = (torch.nn.Linear, torch.nn.Embedding)
    ao.quantize_(model, for_tests(config), lambda layer, _: isinstance(layer, layers))
    return model
