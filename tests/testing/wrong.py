"""Backends like the template, each with a bug."""

from dataclasses import replace

import torch
from torch import nn

from backendmap.layout import ShardMetadata
from backendmap.plugin import Piece, Runtime, Storage
from backendmap.registry import LinearBuilder
from backendmap_template.framework import ShardedLinear


class Replicated(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight.detach().clone(), weight.requires_grad), bias

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias)


class Transposed(Replicated):
    """Keeps a square weight as (in, out), and has no Storage that says so."""

    def forward(self, x):
        square = len(set(self.weight.shape)) == 1
        return nn.functional.linear(x, self.weight.T if square else self.weight, self.bias)


class Cached(Replicated):
    def forward(self, x):
        weight = vars(self).setdefault("cache", self.weight.detach().clone())
        return nn.functional.linear(x, weight, self.bias)


class Copied(Replicated): ...


class Trainable(Replicated):
    def __init__(self, weight, bias):
        super().__init__(weight.detach().requires_grad_(), bias)


class Gapped(ShardedLinear): ...


class Summed(ShardedLinear):
    def __init__(self, weight, bias):
        super().__init__(weight, bias)
        if self.weight.requires_grad:
            self.weight.register_hook(lambda mean: mean * torch.distributed.get_world_size())


class Sticky(Replicated): ...


class Chatty(Replicated): ...


class Widening(Replicated):
    def forward(self, x):
        return super().forward(x).float()


class Picky(Replicated):
    """Has no bug, but takes only multiples of 16, and keeps a buffer of its own."""

    def __init__(self, weight, bias):
        super().__init__(weight, bias)
        self.register_buffer("scratch", torch.zeros(1))


class Rounded(Picky):
    """The same, for a suite that sets `size_multiple`."""


def builder(layer):
    def from_plain(cls, plain, options):
        return layer(plain.weight, plain.bias)

    def objection(cls, config):
        is_refused = issubclass(layer, Picky) and config.in_features % 16
        return "needs multiples of 16" if is_refused else None

    return type(
        f"{layer.__name__}Builder",
        (LinearBuilder,),
        {"from_plain": classmethod(from_plain), "objection": classmethod(objection)},
    )


LAYERS = [Transposed, Cached, Copied, Trainable, Gapped, Summed, Sticky, Chatty, Widening]
LAYERS += [Picky, Rounded]
globals().update({f"{layer.__name__}Builder": builder(layer) for layer in LAYERS})


class InPlaceBuilder(LinearBuilder):
    @classmethod
    def from_plain(cls, plain, options):
        plain.weight = nn.Parameter(plain.weight.detach().clone())
        return plain


class WrongStorage(Storage):
    def is_logical(self, layer, name):
        return name != "scratch"

    def piece(self, layer, name, tensor):
        if isinstance(layer, Chatty):
            torch.distributed.all_reduce(torch.zeros(1))
        if isinstance(layer, Copied):
            return Piece.whole(tensor, tensor.clone())
        if not isinstance(layer, ShardedLinear) or name != "weight":
            return None
        piece = Piece.split(tensor, 0, [layer.out_features], torch.distributed.group.WORLD)
        if isinstance(layer, Gapped) and layer.out_features == 11:
            boxes = {0: [ShardMetadata((0, 0), (5, 7))], 1: [ShardMetadata((6, 0), (5, 7))]}
            (box,) = boxes[torch.distributed.get_rank()]
            return replace(piece, parts=[(box, tensor.detach()[:5])], boxes=lambda: boxes)
        return piece


class WrongRuntime(Runtime):
    interchangeable = tuple(LAYERS)

    def adopt(self, model, **options):
        model = super().adopt(model, **options)
        if self.backend == "copied":
            model.head.weight = nn.Parameter(model.head.weight.detach().clone())
        return model

    def release(self, module):
        if not isinstance(module, Sticky):
            super().release(module)
