"""Build one MLP from one config file on each backend, and compare the outputs with native torch's.

python examples/same_mlp.py                    # each of the five backends that is installed
python examples/same_mlp.py megatron --ranks 3
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import nn

import backendmap as bm
from backendmap.registry import (
    ConfigBundle,
    LinearConfig,
    LinearRegistry,
    ModuleConfig,
    NormConfig,
    NormRegistry,
)

BACKENDS = ["hf", "bmt", "megatron", "deepspeed", "bitsandbytes"]


class MLP(ModuleConfig):
    norm: ConfigBundle[NormConfig]
    up: ConfigBundle[LinearConfig]
    down: ConfigBundle[LinearConfig]


def run(config: MLP) -> tuple[torch.Tensor, list[str | None], bool]:
    """Return the output, the linears' implementations, and whether they are quantised."""
    torch.manual_seed(0)
    model = nn.Sequential(
        NormRegistry.instantiate_config(config.norm),
        LinearRegistry.instantiate_config(config.up),
        nn.GELU(),
        LinearRegistry.instantiate_config(config.down),
    ).to(bm.device())
    inputs = torch.randn(8, config.up.config.in_features).to(bm.device())
    chosen = [LinearRegistry.explain(bundle).chosen for bundle in (config.up, config.down)]
    lossy = any(bm.describe(layer).quantization for _, layer in bm.find(model, "linear"))
    return model(inputs).detach().cpu(), chosen, lossy


def is_installed(backend: str) -> bool:
    try:
        return backend in bm.backends() and bool(bm.BackendMapping(backend).load("linear"))
    except bm.BackendNotInstalledError:
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backends", nargs="*")
    parser.add_argument("--config", default=Path(__file__).with_name("mlp.toml"))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    config = MLP.load(arguments.config)
    expected, _, _ = run(config)  # In a process that started no backend, "auto" is native torch.
    agree = True
    for backend in arguments.backends or filter(is_installed, BACKENDS):
        options = {"tp_size": arguments.ranks} if backend == "megatron" else {}
        results = bm.launch(run, arguments.ranks, backend, arguments.device, (config,), **options)
        _, chosen, lossy = results[0]
        error = max((output - expected).norm() / expected.norm() for output, _, _ in results)
        agree &= bool(error < (0.2 if lossy else 1e-5))
        print(f"{backend:13} relative error {error:.1e}   {', '.join(map(str, chosen))}")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
