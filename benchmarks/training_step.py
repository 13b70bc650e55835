"""A step through `convert` and `optimizer`, beside one written for BMTrain or FSDP2 directly.

The arguments name the backends. The default is each that runs on the device.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from ranks import DEVICE, DTYPE, can_time, launch, most_ranks
from report import Row, report
from timing import seconds
from torch import Tensor, nn
from torch.nn import functional

import backendmap as bm
from backendmap.distributed import process_group
from backendmap.parallel import parallelize

# Layers, width, sequences and tokens of a rank's batch, runs, and the target.
SIZES = {
    "cpu": [(4, 128, 2, 64, 151, 1.05), (4, 512, 2, 128, 21, 1.02)],
    "sim": [(2, 64, 2, 16, 1, 1.02)],
}.get(DEVICE, [(12, 768, 8, 1024, 101, 1.02), (16, 2048, 8, 1024, 41, 1.02)])
# For the host's time, a model with so little arithmetic that the time is Python's and dispatch's.
HOST_SIZE = (4, 64, 1, 2, 51)
ADAMW = {"lr": 1e-4, "fused": DEVICE != "sim"}
WORDS = 2048
Step = Callable[[], Tensor]


def decoder(
    base: type[nn.Module], parameter: Callable[[Tensor], Any], layers: int, width: int
) -> Any:
    """One model, with the same values, on the classes of torch or of BMTrain."""
    torch.manual_seed(0)

    class Weighted(base):
        def __init__(self, function: Callable[..., Tensor], *shape: int) -> None:
            super().__init__()
            values = torch.randn(shape, device=bm.device(), dtype=DTYPE)
            self.function, self.weight = function, parameter(values / 50 + (len(shape) == 1))

        def forward(self, x: Tensor) -> Tensor:
            return self.function(x, self.weight)

    linear = partial(Weighted, functional.linear)
    norm = partial(Weighted, lambda x, weight: functional.rms_norm(x, [width], weight), width)

    class Layer(base):
        def __init__(self) -> None:
            super().__init__()
            self.before_attention, self.before_mlp = norm(), norm()
            self.q, self.k, self.v, self.out = (linear(width, width) for _ in range(4))
            self.gate, self.up = (linear(3 * width, width) for _ in range(2))
            self.down = linear(width, 3 * width)

        def forward(self, x: Tensor) -> Tensor:
            y = self.before_attention(x)
            qkv = (f(y).unflatten(-1, (-1, 64)).transpose(1, 2) for f in (self.q, self.k, self.v))
            y = functional.scaled_dot_product_attention(*qkv, is_causal=True)
            x = x + self.out(y.transpose(1, 2).flatten(2))
            y = self.before_mlp(x)
            return x + self.down(functional.silu(self.gate(y)) * self.up(y))

    class Decoder(base):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = Weighted(functional.embedding, WORDS, width)
            self.layers = nn.ModuleList(Layer() for _ in range(layers))
            self.head = linear(WORDS, width)

        def forward(self, ids: Tensor) -> Tensor:
            x = self.embedding(ids[:, :-1])
            # BMTrain's list calls its layers itself.
            for layer in self.layers if isinstance(self.layers, nn.ModuleList) else [self.layers]:
                x = layer(x)
            logits = self.head(x)
            return functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())

    return Decoder()


def step(model: nn.Module, optimizer: torch.optim.Optimizer, ids: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = model(ids)
    loss.backward()
    optimizer.step()
    return loss.detach()


def on_fsdp(size: tuple[int, int], ids: Tensor, *, parallelized: bool = False) -> list[Step]:
    from torch.distributed.fsdp import fully_shard

    def sharded(model: Any) -> nn.Module:
        for module in (*model.layers, model):
            fully_shard(module)
        return model

    ours = bm.convert(decoder(nn.Module, nn.Parameter, *size), to="hf")
    ours = parallelize(ours, dp=bm.world_size()) if parallelized else sharded(ours)
    theirs = sharded(decoder(nn.Module, nn.Parameter, *size))
    return [
        partial(step, ours, bm.optimizer(ours, torch.optim.AdamW, **ADAMW), ids),
        partial(step, theirs, torch.optim.AdamW(theirs.parameters(), **ADAMW), ids),
    ]


def on_bmtrain(size: tuple[int, int], ids: Tensor) -> list[Step]:
    import bmtrain as bmt

    ours = bm.convert(decoder(nn.Module, nn.Parameter, *size), to="bmt")
    theirs = decoder(bmt.DistributedModule, bmt.DistributedParameter, *size)
    blocks = [bmt.Block(layer, use_checkpoint=False) for layer in theirs.layers]
    theirs.layers = bmt.TransformerBlockList(blocks)
    manager = bmt.optim.OptimManager(loss_scale=None)
    manager.add_optimizer(torch.optim.AdamW(theirs.parameters(), **ADAMW))

    def their_step() -> Tensor:
        manager.zero_grad()
        loss = theirs(ids)
        manager.backward(loss)
        manager.step()
        return loss.detach()

    return [partial(step, ours, bm.optimizer(ours, torch.optim.AdamW, **ADAMW), ids), their_step]


# By the end of a row's label: the backend, and what builds the two steps.
PEERS = {
    " / FSDP2": ("hf", on_fsdp),
    ", `parallelize` / FSDP2": ("hf", partial(on_fsdp, parallelized=True)),
    " / BMTrain": ("bmt", on_bmtrain),
}


def compare(
    peer: str, layers: int, width: int, sequences: int, tokens: int, runs: int, **options: Any
) -> tuple[float, float]:
    """Return the milliseconds of our step and of the peer's."""
    generator = torch.Generator().manual_seed(bm.rank())
    ids = torch.randint(WORDS, (sequences, tokens + 1), generator=generator).to(bm.device())
    steps = PEERS[peer][1]((layers, width), ids)
    for _ in range(3):
        losses = [each() for each in steps]
        torch.testing.assert_close(*losses, rtol=1e-5 if ids.is_cpu else 1e-2, atol=0)
    times = seconds(steps, runs, **options)
    theirs = 1e3 * statistics.median(times[1])
    # The machine's speed drifts by more than the target, so compare neighbouring steps.
    return theirs * statistics.median(a / b for a, b in zip(*times, strict=True)), theirs


def on_each_rank(peer: str) -> list[Row]:
    torch.set_num_threads(1)
    rows: list[Row] = []
    for layers, width, sequences, tokens, runs, target in SIZES:
        label = f"{layers} layers of width {width}, {sequences * tokens} tokens a rank{peer}"
        rows.append((label, *compare(peer, layers, width, sequences, tokens, runs), "ms", target))
    if DEVICE == "cpu":
        # gloo works on its own threads. Without spinning, this one uses no time while it waits.
        with patch.object(process_group, "_has_own_core", lambda: False):
            times = compare(peer, *HOST_SIZE, clock=time.thread_time)
        rows.append((f"host time of {HOST_SIZE[0]} layers{peer}", *times, "ms", None))
    return rows


def training_step() -> Iterator[Row]:
    chosen = sys.argv[1:] or (["hf", "bmt"] if DEVICE in ("cpu", "cuda") else ["hf"])
    for peer, (backend, _) in PEERS.items():
        # On one rank, `parallelize` does not use FSDP2.
        if backend in chosen and ("parallelize" not in peer or can_time(2)):
            yield from launch(on_each_rank, most_ranks(2), backend, args=(peer,))[0]


if __name__ == "__main__":
    report(training_step)
