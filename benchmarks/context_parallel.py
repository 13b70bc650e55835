"""Context parallelism: memory, speed and balance, beside one process and two peers."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
from ranks import DEVICE, DTYPE, IS_SIMULATED, can_time, launch
from report import Row, report
from timing import median_seconds
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import backendmap as bm
from backendmap.parallel import CPInput, ParamId, parallelize
from backendmap.parallel.context import tensor
from backendmap.parallel.context.attention import kernels

TOKENS, HEADS, WIDTH, RUNS = 8192, 4, 64, 21
if IS_SIMULATED:
    TOKENS, WIDTH, RUNS = 256, 16, 1


def llama() -> nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=HEADS * WIDTH,
        intermediate_size=3 * HEADS * WIDTH,
        num_hidden_layers=4,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS // 2,
    )
    return transformers.LlamaForCausalLM(config).to(bm.device())


def peak_bytes(*, reset: bool = False) -> int:
    """Return the most memory in use on the device. A reset lowers that to what is in use now."""
    if DEVICE != "cpu" and not IS_SIMULATED:
        if reset:
            torch.accelerator.reset_peak_memory_stats()
        return torch.accelerator.max_memory_allocated()
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def peak_megabytes(attention: str) -> float:
    """What a forward and backward pass add to a process that has weights and gradients."""
    model = parallelize(llama(), cp=bm.world_size(), attention=attention)
    ids = torch.randint(2048, (1, TOKENS), device=bm.device())
    for tokens in (ids[:, : TOKENS // 8], ids):
        before = peak_bytes(reset=True)
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    return (peak_bytes() - before) / 1e6


def memory() -> Iterator[Row]:
    # Has the allocator give a freed tensor back at once.
    with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536", BACKENDMAP_SHARE_GPUS="1"):
        (alone,) = launch(peak_megabytes, 1, args=("auto",))
        for ranks in (2, 4):
            for attention in ("ring", "auto"):
                ours = max(launch(peak_megabytes, ranks, args=(attention,)))
                label = f"activations, {attention}, {ranks} ranks / one process"
                yield label, ours, alone, "MB", 1.25 / ranks


class LocalShards(nn.Module):
    """Keeps this rank's shards, so that attention alone is timed."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.shards = [each.detach().requires_grad_() for each in (q, k, v)]


def operands() -> list[Tensor]:
    torch.manual_seed(0)
    shape = 1, TOKENS, HEADS, WIDTH
    return [torch.randn(shape, dtype=DTYPE, device=bm.device()) for _ in range(3)]


def both_passes(attend: Callable[..., Tensor], given: list[Tensor]) -> Callable[[], Any]:
    gradient = torch.ones(given[0].shape, dtype=given[0].dtype, device=bm.device())
    return lambda: torch.autograd.grad(tensor.to_local(attend(*given)), given, gradient)


def native(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    return scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


def ours(attention: str, causal: bool) -> Callable[[], Any]:
    plan = {"": {ParamId(name): CPInput(1) for name in "qkv"}}
    module = parallelize(LocalShards(), cp=bm.world_size(), plan=plan, attention=attention)
    module(*operands())
    return both_passes(partial(native, is_causal=causal), module.shards)


def chunks() -> list[Tensor]:
    return [x.chunk(bm.world_size(), 1)[bm.rank()].clone().requires_grad_() for x in operands()]


def all_gather_attention(causal: bool) -> Callable[[], Any]:
    """Each rank has contiguous tokens, all-gathers K and V, and calls torch's attention once."""
    from torch.distributed import _functional_collectives as collectives
    from torch.nn.attention.bias import causal_lower_right

    # torch 2.13 renamed it.
    gather = getattr(collectives, "all_gather_single_autograd", None)
    gather = gather or collectives.all_gather_tensor_autograd
    own = TOKENS // bm.world_size()
    seen = own * (bm.rank() + 1) if causal else TOKENS
    mask = causal_lower_right(own, seen) if causal else None

    def attend(q: Tensor, *rest: Tensor) -> Tensor:
        # In four dimensions, torch 2.11 makes a gradient that its reduce-scatter refuses.
        gathered = (gather(x.flatten(2), 1, dist.group.WORLD) for x in rest)
        k, v = (x.unflatten(2, (HEADS, WIDTH))[:, :seen] for x in gathered)
        return native(q, k, v, attn_mask=mask)

    return both_passes(attend, chunks())


def diffusers_attention(way: str) -> Callable[[], Any]:
    from diffusers.models._modeling_parallel import ContextParallelConfig, ParallelConfig
    from diffusers.models.attention_dispatch import dispatch_attention_fn
    from torch.distributed.device_mesh import init_device_mesh

    context = ContextParallelConfig(**{f"{way}_degree": bm.world_size()})
    mesh = init_device_mesh(
        bm.device().type, context.mesh_shape, mesh_dim_names=context.mesh_dim_names
    )
    config = ParallelConfig(context_parallel_config=context)
    config.setup(bm.rank(), bm.world_size(), bm.device(), mesh=mesh)
    return both_passes(partial(dispatch_attention_fn, parallel_config=config), chunks())


def on_rank_zero(call: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: None if bm.rank() else call()


def attention_times(causal: bool) -> dict[str, float]:
    torch.set_num_threads(1)
    full = [each.requires_grad_() for each in operands()]
    calls = {way: ours(way, causal) for way in ("ring", "ulysses")}
    calls["all-gather"] = all_gather_attention(causal)
    if causal:
        calls["one process"] = on_rank_zero(both_passes(partial(native, is_causal=True), full))
    else:
        # Its ring needs a kernel that gives the log-sum-exp, and it has none for a CPU.
        calls["diffusers' Ulysses"] = diffusers_attention("ulysses")
    seconds = median_seconds(list(calls.values()), RUNS)
    return {name: 1e3 * each for name, each in zip(calls, seconds, strict=True)}


def speed() -> Iterator[Row]:
    for causal in (False, True) if can_time(2) else ():
        times = launch(attention_times, 2, args=(causal,))[0]
        for way in ("ring", "ulysses"):
            for peer in list(times)[2:]:
                label = f"{'causal' if causal else 'full'} attention, {way} / {peer}"
                yield label, times[way], times[peer], "ms", 1 / 1.6 if peer == "one process" else 1


def clock() -> float:
    if DEVICE == "cpu":
        return time.thread_time()
    # Not the whole device, whose other streams are busy with the ring's exchange.
    torch.accelerator.current_stream().synchronize()
    return time.perf_counter()


def ring_work() -> tuple[float, float]:
    """Return the pairs of a query and a key that this rank's kernels get, and their time."""
    torch.set_num_threads(1)
    call, counted = ours("ring", True), []
    call()  # The first call may try out kernels.

    def counting(self: Any, forward: Any, q: Tensor, k: Tensor, v: Tensor, tile: Any) -> Any:
        start, result = clock(), forward(self, q, k, v, tile)
        pairs = q.shape[2] * ((q.shape[2] + 1) / 2 if tile.causal else k.shape[2])
        counted[-1].append((pairs, clock() - start))
        return result

    for kernel in vars(kernels).values():
        if isinstance(kernel, type) and "forward" in vars(kernel):
            kernel.forward = partialmethod(counting, kernel.forward)
    for _ in range(RUNS):
        counted.append([])
        call()
    pairs = sum(count for count, _ in counted[0])
    return pairs / 1e6, 1e3 * statistics.median(sum(spent for _, spent in run) for run in counted)


def balance() -> Iterator[Row]:
    for ranks in filter(can_time, (2, 4)):
        pairs, times = zip(*launch(ring_work, ranks), strict=True)
        for what, unit, values in (("scores", "million", pairs), ("kernel time", "ms", times)):
            label = f"causal ring's {what}, {ranks} ranks: most / least"
            yield label, max(values), min(values), unit, 1.1


def step_times(tokens: int) -> list[float]:
    torch.set_num_threads(1)
    ids = torch.randint(2048, (1, tokens), generator=torch.Generator().manual_seed(0))
    ids = ids.to(bm.device())

    def step(model: nn.Module) -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()

    calls = [partial(step, parallelize(llama(), cp=2)), on_rank_zero(partial(step, llama()))]
    return [1e3 * each for each in median_seconds(calls, RUNS)]


def full_model() -> Iterator[Row]:
    for tokens in (TOKENS // 16, TOKENS // 2) if can_time(2) else ():
        label = f"a Llama's step on {tokens} tokens, 2 ranks / one process"
        yield label, *launch(step_times, 2, args=(tokens,))[0], "ms", 1


if __name__ == "__main__":
    report(memory, speed, balance, full_model)
