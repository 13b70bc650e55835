"""Context parallelism: memory, speed and balance, beside one process and three peers."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from pathlib import Path
from timeit import timeit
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
from torch.testing._internal.distributed.fake_pg import FakeStore

import backendmap as bm
from backendmap.parallel import CPInput, ParamId, parallelize
from backendmap.parallel.context import tensor
from backendmap.parallel.context.attention import kernels

TOKENS, HEADS, WIDTH, RUNS = 8192, 4, 64, 11
if IS_SIMULATED:
    TOKENS, WIDTH, RUNS = 256, 16, 1
ATTENTION_TOKENS = TOKENS // 2 if DEVICE == "cpu" else TOKENS
WAYS = "ring", "ulysses"


def llama(width: int = WIDTH) -> nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32 * width,
        hidden_size=HEADS * width,
        intermediate_size=3 * HEADS * width,
        num_hidden_layers=4,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS // 2,
    )
    # In float32, CUDA has no fused attention for shared KV heads, and the peer would hold scores.
    return transformers.LlamaForCausalLM(config).to(bm.device(), DTYPE)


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
    ids = torch.randint(32 * WIDTH, (1, TOKENS), device=bm.device())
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
    shape = 1, ATTENTION_TOKENS, HEADS, WIDTH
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


def chunks(zigzag: bool = False) -> list[Tensor]:
    """Return this rank's operands: one run of tokens, or a run from each end."""
    rank, ranks = bm.rank(), bm.world_size()
    own = (rank, -1 - rank) if zigzag else (2 * rank, 2 * rank + 1)
    halves = (each.chunk(2 * ranks, 1) for each in operands())
    return [torch.cat([each[at] for at in own], 1).requires_grad_() for each in halves]


def all_gather_attention(causal: bool) -> Callable[[], Any]:
    """Each rank all-gathers K and V, and calls torch's attention for each of its runs of tokens."""
    from torch.distributed import _functional_collectives as collectives
    from torch.nn.attention.bias import causal_lower_right

    # torch 2.13 renamed it.
    gather = getattr(collectives, "all_gather_single_autograd", None)
    gather = gather or collectives.all_gather_tensor_autograd
    rank, ranks = bm.rank(), bm.world_size()
    run = ATTENTION_TOKENS // (2 * ranks)

    def attend(q: Tensor, *rest: Tensor) -> Tensor:
        # In four dimensions, torch 2.11 makes a gradient that its reduce-scatter refuses.
        gathered = (gather(x.flatten(2), 1, dist.group.WORLD) for x in rest)
        k, v = (x.unflatten(2, (HEADS, WIDTH)) for x in gathered)
        if not causal:
            return native(q, k, v)
        k, v = (torch.cat([*x[::2], *x[::-2]], 1) for x in (k.split(run, 1), v.split(run, 1)))
        outputs = [
            native(own, k[:, :seen], v[:, :seen], attn_mask=causal_lower_right(run, seen))
            for own, seen in zip(
                q.split(run, 1), (run * (rank + 1), run * (2 * ranks - rank)), strict=True
            )
        ]
        return torch.cat(outputs, 1)

    return both_passes(attend, chunks(zigzag=causal))


def torch_ring(rotation: str, causal: bool) -> Callable[[], Any]:
    """The ring of torch's ``context_parallel``, given the CPU's kernel, which torch leaves out."""
    from torch.distributed.tensor.experimental._context_parallel import _attention as ring

    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    qkv = [each.detach().transpose(1, 2) for each in chunks(zigzag=causal)]
    gradient, group = torch.ones_like(qkv[0]), dist.group.WORLD

    def call() -> list[Tensor]:
        ring.set_rotate_method(rotation)
        ring._cp_options.enable_load_balance = causal
        out, lse = ring._templated_ring_attention(group, 2, kernel, *qkv, causal)
        gradients = ring._templated_ring_attention_backward(
            group, 2, backward, gradient, "grad_out", *qkv, out, lse, causal, dropout_p=0.0
        )
        return [each.transpose(1, 2) for each in gradients]

    return call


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
    calls = {way: ours(way, causal) for way in WAYS}
    calls["all-gather"] = all_gather_attention(causal)
    for rotation in ("allgather", "alltoall") if DEVICE == "cpu" else ():
        calls[rotation] = torch_ring(rotation, causal)
        torch.testing.assert_close(calls[rotation](), calls["all-gather"](), atol=1e-4, rtol=1e-4)
    if causal:
        calls["one process"] = on_rank_zero(both_passes(partial(native, is_causal=True), full))
    else:
        # Its ring needs a kernel that gives the log-sum-exp, and it has none for a CPU.
        calls["diffusers' Ulysses"] = diffusers_attention("ulysses")
    seconds = median_seconds(list(calls.values()), RUNS)
    times = {name: 1e3 * each for name, each in zip(calls, seconds, strict=True)}
    if DEVICE == "cpu":
        times["torch's ring"] = min(times.pop("allgather"), times.pop("alltoall"))
    return times


def speed() -> Iterator[Row]:
    for causal in (False, True) if can_time(2) else ():
        times = launch(attention_times, 2, args=(causal,))[0]
        for way in WAYS:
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


def step(model: nn.Module, ids: Tensor) -> None:
    model(ids, labels=ids, use_cache=False).loss.backward()


def step_times(tokens: int) -> list[float]:
    torch.set_num_threads(1)
    ids = torch.randint(32 * WIDTH, (1, tokens), generator=torch.Generator().manual_seed(0))
    ids = ids.to(bm.device())
    ours, alone = (partial(step, model, ids) for model in (parallelize(llama(), cp=2), llama()))
    runs = RUNS * 3 if tokens <= 1024 else -(-RUNS // 3)
    return [1e3 * each for each in median_seconds([ours, on_rank_zero(alone)], runs)]


def full_model() -> Iterator[Row]:
    for tokens in (TOKENS // 16, TOKENS // 2) if can_time(2) else ():
        label = f"a Llama's step on {tokens} tokens, 2 ranks / one process"
        yield label, *launch(step_times, 2, args=(tokens,))[0], "ms", 1


def host_time() -> Iterator[Row]:
    """Time one rank on torch's fake process group, with tensors too small to take any time."""
    if DEVICE != "cpu":
        return
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    ids = torch.arange(16)[None]
    calls = {way: partial(step, parallelize(llama(4), cp=2, attention=way), ids) for way in WAYS}
    calls["plain"] = partial(step, llama(4), ids[:, :8])
    runs = [[1e3 * timeit(call, number=1) for call in calls.values()] for _ in range(10 * RUNS)]
    dist.destroy_process_group()
    *ours, plain = map(statistics.median, zip(*runs, strict=True))
    for way, own in zip(WAYS, ours, strict=True):
        yield (
            f"host time of a step, {way}, no collectives / the plain model",
            own,
            plain,
            "ms",
            None,
        )


if __name__ == "__main__":
    report(memory, speed, balance, full_model, host_time)
