"""bitsandbytes' optimizers for float64 models, whose gradients round alike on every layout."""

from functools import cache, partial

import torch


@cache
def bitsandbytes_optim():
    """Its CUDA kernels lack float64, so they get float32 copies."""
    import bitsandbytes  # Slow, and most ranks can do without it.

    functional = vars(bitsandbytes.functional)
    for name in ("optimizer_update_32bit", "optimizer_update_8bit_blockwise"):
        functional[name] = partial(_update_in_float32, functional[name])
    return bitsandbytes.optim


def _update_in_float32(update, name, grad, param, *args, **kwargs):
    if not (param.is_cuda and param.dtype == torch.float64):
        return update(name, grad, param, *args, **kwargs)
    update(name, grad.float(), single := param.float(), *args, **kwargs)
    return param.copy_(single)
