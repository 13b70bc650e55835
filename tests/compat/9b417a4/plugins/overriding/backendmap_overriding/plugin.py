"""Each override adds its name to CALLED. Most then call the method that they override."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from backendmap.plugin import Group, Piece, Runtime, Storage
from backendmap.registry import LinearBuilder
from backendmap_template.framework import Gather

CALLED = set()


class Parameter(nn.Parameter):
    pass


class Linear(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.out_features = len(weight)
        share = -(-len(weight) // dist.get_world_size())
        self.rows = slice(dist.get_rank() * share, (dist.get_rank() + 1) * share)
        self.weight = Parameter(weight.detach()[self.rows].clone(), weight.requires_grad)
        self.bias = bias
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        weight = Gather.apply(self.weight, self.rows, self.out_features)
        return nn.functional.linear(x, weight, self.bias)


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args):
        return self.module(*args)


class Builder(LinearBuilder):
    @classmethod
    def objection(cls, config):
        CALLED.add("objection")
        return super().objection(config)

    @classmethod
    def from_plain(cls, plain, options):
        CALLED.add("from_plain")
        return Linear(plain.weight, plain.bias)


@dataclass(frozen=True)
class World(Group):
    device: torch.device

    @property
    def rank(self):
        return dist.get_rank()

    @property
    def size(self):
        return dist.get_world_size()

    def all_reduce(self, tensor, op="sum"):
        CALLED.add("all_reduce")
        dist.all_reduce(tensor, getattr(dist.ReduceOp, "PRODUCT" if op == "prod" else op.upper()))

    def broadcast(self, tensor, root=0):
        CALLED.add("broadcast")
        dist.broadcast(tensor, root)


class OverridingStorage(Storage):
    def inner(self, module):
        CALLED.add("inner")
        return module.module if isinstance(module, Wrapper) else super().inner(module)

    def transposed(self, layer):
        CALLED.add("transposed")
        return super().transposed(layer)

    def scale(self, layer):
        CALLED.add("scale")
        return super().scale(layer)

    def is_logical(self, layer, name):
        CALLED.add("is_logical")
        return name != "steps" and super().is_logical(layer, name)

    def piece(self, layer, name, tensor):
        CALLED.add("piece")
        if isinstance(layer, Linear) and name == "weight":
            return Piece.split(tensor, 0, [layer.out_features], dist.group.WORLD)
        return super().piece(layer, name, tensor)

    def written(self, layer, name, whole):
        CALLED.add("written")
        super().written(layer, name, whole)

    def local(self, tensor):
        CALLED.add("local")
        return super().local(tensor)


class OverridingRuntime(Runtime):
    interchangeable = (Linear,)

    def choose_device(self, requested):
        CALLED.add("choose_device")
        return super().choose_device(requested)

    def start(self, device, timeout, **options):
        CALLED.add("start")
        super().start(device, timeout, **options)

    def world(self):
        CALLED.add("world")
        group = super().world()
        return group and World(group.device)

    def check_adopt(self, model, **options):
        CALLED.add("check_adopt")
        super().check_adopt(model, **options)

    def adopt(self, model, **options):
        CALLED.add("adopt")
        return Wrapper(super().adopt(model, **options))

    def check_release(self, name, module):
        CALLED.add("check_release")
        super().check_release(name, module)

    def release(self, module):
        CALLED.add("release")
        super().release(module)

    def prepare(self, model):
        CALLED.add("prepare")
        return super().prepare(model)

    def copies(self, layer, name):
        CALLED.add("copies")
        return super().copies(layer, name)

    def expose(self, model):
        CALLED.add("expose")
        super().expose(model)

    def finish_backward(self, model):
        CALLED.add("finish_backward")
        super().finish_backward(model)

    def finish_step(self, model):
        CALLED.add("finish_step")
        super().finish_step(model)

    def check_edit(self, model):
        CALLED.add("check_edit")
        super().check_edit(model)

    def finish_edit(self, model):
        CALLED.add("finish_edit")
        super().finish_edit(model)
