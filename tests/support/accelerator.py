"""The accelerator that the `gpu` tests run on."""

import os

VARIABLE = "BACKENDMAP_TEST_ACCELERATOR"
ACCELERATOR = os.environ.get(VARIABLE) or "cuda"
# These frameworks run on no other accelerator than CUDA.
CUDA_ONLY = ("bmt", "megatron", "deepspeed", "bitsandbytes")


def add_simulated_device():
    """Give this process the simulated device, if its environment asks for that."""
    if os.environ.get(VARIABLE) == "sim":
        from tests.support import simdevice

        simdevice.register()
