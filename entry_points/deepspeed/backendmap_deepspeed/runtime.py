"""Starts DeepSpeed, and converts layers and models to and from ZeRO-3."""

import os
from datetime import timedelta
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator.real_accelerator import SUPPORTED_ACCELERATOR_LIST
from torch import nn

import backendmap as bm
from backendmap.plugin import Runtime
from backendmap.registry import EmbeddingBuilder, LinearBuilder, NormBuilder
from backendmap_deepspeed import call_order, driver


class ZeroRuntime(Runtime):
    """Runs models on ZeRO-3 without an engine."""

    accepts_empty_weights = True

    def start(self, device: torch.device, timeout: timedelta, **options: Any) -> None:
        if (found := deepspeed.get_accelerator().device_name()) != device.type:
            cure = (
                f"Set DS_ACCELERATOR={device.type}"
                if device.type in SUPPORTED_ACCELERATOR_LIST
                else f'It has no accelerator for {device.type!r}: pass device="{found}"'
            )
            raise RuntimeError(f"DeepSpeed has chosen {found}. {cure}.")
        super().start(device, timeout, **options)
        os.environ.setdefault("LOCAL_RANK", "0")
        # Only DeepSpeed's inference engine uses this all-reduce, which takes a minute to compile.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(timeout=timeout)
        call_order.form_cpu_group(timeout)

    def check_adopt(self, model: nn.Module, **options: Any) -> None:
        if options:
            raise TypeError(f"ZeRO-3 takes no option {', '.join(options)}.")
        _check_convertible(model)

    def adopt(self, model: nn.Module, **options: Any) -> nn.Module:
        """Collective: partition the model, with rank 0's weights and buffers."""
        world = self.world()
        assert world is not None
        for buffer in model.buffers():
            buffer.data = buffer.data.to(bm.device())
            first = buffer.contiguous()
            world.broadcast(first.view(-1).view(torch.uint8))
            buffer.data.copy_(first)
        return driver.partition(model)

    def release(self, module: nn.Module) -> None:
        driver.detach(module)
        driver.remove_zero_attributes(module)
        super().release(module)

    def expose(self, model: nn.Module) -> None:
        _refuse_engine(model, "Train with its backward() and step()")
        driver.expose(model)

    def finish_backward(self, model: nn.Module) -> None:
        call_order.check_same_call("a step or clipping")

    def check_edit(self, model: nn.Module) -> None:
        _refuse_engine(model, 'Do this before deepspeed.initialize(), or convert it to "hf" first')

    def finish_edit(self, model: nn.Module) -> None:
        for root in driver.find_roots(model):
            driver.partition(root)


def _refuse_engine(model: nn.Module, hint: str) -> None:
    if any(map(driver.has_engine, model.modules())):
        raise NotImplementedError(f"A DeepSpeed engine runs this model. {hint}.")


def _check_convertible(model: nn.Module) -> None:
    if not deepspeed.comm.is_initialized():
        raise RuntimeError('DeepSpeed is not started. Call backendmap.init("deepspeed") first.')
    _refuse_engine(model, 'Use it as it is, or convert it to "hf" first')
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (
            module.sparse or module.max_norm
        ):
            raise ValueError(f"{name or 'The model'}: ZeRO-3 has no sparse gradients or max_norm.")
    for name, layer in bm.find(model, "module"):
        if any(0 in shape for shape in bm.describe(layer).shapes.values()):
            raise ValueError(
                f"{name or 'The model'} has an empty weight, which ZeRO-3 cannot hold. Remove the "
                "layer, or replace it with nn.Identity()."
            )
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        raise ValueError("The model is on the meta device. Give it memory with to_empty() first.")


class ZeroBuilder:
    """Builder mixin that keeps torch's layer, and partitions its parameters with ZeRO-3."""

    @classmethod
    def from_plain(cls, plain: nn.Module, options: object) -> nn.Module:
        _check_convertible(plain)
        return driver.partition(plain) if any(True for _ in plain.parameters()) else plain


class Linear(ZeroBuilder, LinearBuilder): ...


class Embedding(ZeroBuilder, EmbeddingBuilder): ...


class Norm(ZeroBuilder, NormBuilder): ...
