"""Python runs this in each process of the tests, because tox puts its folder on the path."""

import gc
import os
import sys

# At the usual 700, collecting takes a quarter of the time to import torch and transformers.
gc.set_threshold(100_000)

# As torch loads the package of an out-of-tree accelerator into every process.
if os.environ.get("BACKENDMAP_TEST_ACCELERATOR") == "sim":
    sys.path.append(os.path.abspath(f"{__file__}/../../../.."))
    from tests.support.accelerator import add_simulated_device

    add_simulated_device()
