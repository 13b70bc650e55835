"""Checkpoints whose every value is one number, so that a mix of two shows."""

import torch
from torch import nn

from backendmap import checkpoint
from tests.support import s3


def model_of(number, width=64, layers=4):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    for weight in model.parameters():
        weight.data.fill_(number)
    return model


def save(path, number, width=64, **options):
    return checkpoint.save(path, model_of(number, width), extra=number, **options)


def number_of(weights):
    (number,) = torch.cat([weight.flatten() for weight in weights.values()]).unique().tolist()
    return number


def number_in(path, width=64):
    number = checkpoint.load(path, model := model_of(-1, width))
    assert number_of(model.state_dict()) == number
    return number


def is_data_read(request):
    return request.is_of("GET", ".safetensors")


def is_commit(request):
    return request.is_of("PUT", "/index.json")


def in_store(variables, function, args):
    with s3.configured(variables):
        function(*args)


def run_on(pool, proxy, function, *args):
    """Call a function on each rank of a pool, with the proxy as its store."""
    pool.run(
        in_store, {"variables": s3.environment(proxy.port), "function": function, "args": args}
    )
