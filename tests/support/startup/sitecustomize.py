"""Python runs this in each process of the tests, because tox puts its folder on the path."""

import gc

# At the usual 700, collecting takes a quarter of the time to import torch and transformers.
gc.set_threshold(100_000)
