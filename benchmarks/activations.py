"""A rank's peak activation memory with sequence and loss parallelism, on the simulated device.

It is the peak of a forward and a backward pass, above the weights and their gradients. The device
counts each byte that a tensor holds, so the figures do not depend on the machine.
"""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from report import Row, report
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as dtensor
from torch.nn import functional

import backendmap as bm
from backendmap.parallel import parallelize

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))

from tests.support import accelerator, simdevice  # noqa: E402

MIB, ROWS, LENGTH = 1 << 20, 2, 1024
# Llama 2's depth and proportions, at a 16th of its width. In one process, the layers then hold
# about two thirds of the peak.
SIZES = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 32}
TARGETS = {2: 0.55, 4: 0.30}


def llama() -> Any:
    config = transformers.LlamaConfig(
        vocab_size=32_000, num_attention_heads=8, use_cache=False, **SIZES
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).to(bm.device())


def by_one_process(model: Any, ids: torch.Tensor) -> Callable[[], torch.Tensor]:
    def step() -> torch.Tensor:
        # Without the output, which would keep the logits through the backward pass.
        loss = model(ids, labels=ids).loss
        loss.backward()
        return loss

    return step


def by_us(model: Any, ids: torch.Tensor) -> Callable[[], torch.Tensor]:
    options = {"sequence_parallel": True, "loss_parallel": True}
    return by_one_process(parallelize(model, tp=bm.world_size(), **options), ids)


def by_torch(model: Any, ids: torch.Tensor) -> Callable[[], torch.Tensor]:
    """One all-gather for each block, and the head's shards straight into the loss."""
    mesh, tokens = init_device_mesh(bm.device().type, (bm.world_size(),)), Shard(1)
    columns = [f"self_attn.{x}_proj" for x in "qkv"] + ["mlp.gate_proj", "mlp.up_proj"]
    for layer in model.model.layers:
        plan = {
            "input_layernorm": dtensor.SequenceParallel(),
            "post_attention_layernorm": dtensor.SequenceParallel(),
            "self_attn": dtensor.PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": tokens},
                desired_input_kwarg_layouts={"hidden_states": Replicate()},
            ),
            "mlp": dtensor.PrepareModuleInput(
                input_layouts=(tokens,), desired_input_layouts=(Replicate(),)
            ),
            **{name: dtensor.ColwiseParallel() for name in columns},
            "self_attn.o_proj": dtensor.RowwiseParallel(output_layouts=tokens),
            "mlp.down_proj": dtensor.RowwiseParallel(output_layouts=tokens),
        }
        dtensor.parallelize_module(layer, mesh, plan)
    plan = {
        "model.embed_tokens": dtensor.RowwiseParallel(
            input_layouts=Replicate(), output_layouts=tokens
        ),
        "model.norm": dtensor.SequenceParallel(),
        "lm_head": dtensor.ColwiseParallel(input_layouts=tokens, use_local_output=False),
    }
    dtensor.parallelize_module(model, mesh, plan)

    def step() -> torch.Tensor:
        # transformers' own forward would count the positions on this rank's tokens.
        hidden = model.model.embed_tokens(ids)
        angles = model.model.rotary_emb(hidden, torch.arange(LENGTH, device=ids.device)[None])
        for layer in model.model.layers:
            hidden = layer(hidden, position_embeddings=angles)
        targets = functional.pad(ids[:, 1:], (0, 1), value=-100).flatten()
        with dtensor.loss_parallel():
            loss = functional.cross_entropy(
                model.lm_head(model.model.norm(hidden)).flatten(0, 1), targets
            )
            loss.backward()
        return loss.full_tensor()

    return step


def measure(prepare: Callable[..., Any]) -> tuple[float, float, float]:
    """Return the peak and what the layers have saved, in MiB, and the loss."""
    model, saved = llama(), []
    step = prepare(model, torch.randint(32_000, (ROWS, LENGTH)).to(bm.device()))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    # Not by a hook, for which sequence parallelism would gather.
    norm = model.model.norm.forward
    model.model.norm.forward = lambda x: saved.append(simdevice.counts()["bytes_held"]) or norm(x)
    simdevice.reset()
    before = simdevice.counts()["bytes_held"]
    loss = step().item()
    return (simdevice.counts()["peak_bytes"] - before) / MIB, (saved[0] - before) / MIB, loss


def measure_each(*prepares: Callable[..., Any]) -> list[tuple[float, float, float]]:
    return [measure(prepare) for prepare in prepares]


def launch_simulated(function: Callable[..., Any], ranks: int, *args: Any) -> list[Any]:
    # Each new process gets the device from the tests' start-up file.
    paths = [str(ROOT / "tests/support/startup"), os.environ.get("PYTHONPATH", "")]
    os.environ.update({"PYTHONPATH": os.pathsep.join(paths), accelerator.VARIABLE: "sim"})
    accelerator.add_simulated_device()
    return bm.launch(function, ranks, args=args, device="sim")


def largest(ranks: int, *prepares: Callable[..., Any]) -> list[list[float]]:
    found = launch_simulated(measure_each, ranks, *prepares)
    return [list(map(max, zip(*each, strict=True))) for each in zip(*found, strict=True)]


def activations() -> Iterator[Row]:
    ((peak, layers, loss),) = largest(1, by_one_process)
    for ranks, target in TARGETS.items():
        ours, theirs = largest(ranks, by_us, by_torch)
        assert all(abs(each[2] - loss) < 1e-4 for each in (ours, theirs))
        yield f"peak, `tp={ranks}` / one process", ours[0], peak, "MiB", target
        yield f"peak, `tp={ranks}` / torch's DTensor", ours[0], theirs[0], "MiB", 1
        yield f"the layers alone, `tp={ranks}` / one process", ours[1], layers, "MiB", target
        yield f"the layers alone, `tp={ranks}` / torch's DTensor", ours[1], theirs[1], "MiB", 1


if __name__ == "__main__":
    report(activations)
