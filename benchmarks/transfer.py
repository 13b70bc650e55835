"""`transfer` from dp to tp, and `iter_state_dict`, beside DTensor's `redistribute`."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
import torch.distributed as dist
import transformers
from ranks import DTYPE, IS_SIMULATED, can_time, launch
from report import Row, report
from timing import median_seconds
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

import backendmap as bm
from backendmap.parallel import parallelize

# What the peers keep in flight, like our `bucket_size`.
BUCKET_BYTES = 64 << 20
WIDTH, LAYERS = (32, 1) if IS_SIMULATED else (1024, 4)


def build(seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=8 * WIDTH,
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 7 // 2,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    return transformers.LlamaForCausalLM(config).to(bm.device(), DTYPE)


def in_buckets(
    parameters: Iterable[DTensor], start: Callable[[DTensor], Callable[[], object]]
) -> None:
    """Start the collectives of a bucket's parameters together, and then finish them."""
    pending, total = [], 0
    for parameter in parameters:
        if total + parameter.nbytes > BUCKET_BYTES:
            while pending:
                pending.pop(0)()
            total = 0
        pending.append(start(parameter))
        total += parameter.nbytes
    while pending:
        pending.pop(0)()


def start_redistribute(source: DTensor, shard: torch.Tensor, placement: Placement) -> Callable:
    moved = source.to(shard.dtype).redistribute(placements=[placement], async_op=True)
    return lambda: shard.copy_(moved.to_local())


def start_by_hand(source: DTensor, shard: torch.Tensor, placement: Placement) -> Callable:
    """Send only what is needed, as DTensor does on GPUs. On CPUs it gathers each weight instead."""
    local, ranks = source.to_local(), bm.world_size()
    if placement == Shard(0):
        return partial(shard.copy_, local)
    if placement == Replicate():
        return dist.all_gather(list(shard.chunk(ranks)), local.to(shard.dtype), async_op=True).wait
    columns = local.unflatten(1, (ranks, -1)).transpose(0, 1)
    sent = torch.empty(columns.shape, dtype=shard.dtype, device=shard.device).copy_(columns)
    return dist.all_to_all_single(shard.view(sent.shape), sent, async_op=True).wait


def placement_of(full: torch.Tensor, shard: torch.Tensor) -> Placement:
    dims = (dim for dim, size in enumerate(shard.shape) if size != full.shape[dim])
    return next(map(Shard, dims), Replicate())


@torch.no_grad()
def on_each_rank() -> list[Row]:
    ranks = bm.world_size()
    source, target = parallelize(build(0), dp=ranks), parallelize(build(1), tp=ranks)
    theirs = fully_shard(build(0), mesh=init_device_mesh(bm.device().type, (ranks,)))
    parameters, rows = list(theirs.parameters()), []

    def move(start: Callable, shards: list[torch.Tensor]) -> Callable[[], None]:
        """Return the peer's transfer. The placements are found beforehand."""
        pairs = zip(parameters, shards, strict=True)
        targets = {id(full): (shard, placement_of(full, shard)) for full, shard in pairs}
        return partial(in_buckets, parameters, lambda full: start(full, *targets[id(full)]))

    for dtype in dict.fromkeys([DTYPE, torch.bfloat16]):
        peers = {
            "DTensor's `redistribute`": start_redistribute,
            "all-to-alls by hand": start_by_hand,
        }
        own = [p.detach() for p in target.to(dtype).parameters()]
        results = [[torch.zeros(p.shape, dtype=dtype, device=p.device) for p in own] for _ in peers]
        calls = [partial(bm.transfer, source, target), *map(move, peers.values(), results)]
        ours, *times = median_seconds(calls, 7)
        assert all(all(map(torch.equal, own, shards)) for shards in results)
        label = f"`dp={ranks}` to `tp={ranks}`, into {str(dtype).removeprefix('torch.')}"
        for name, peer, limit in zip(peers, times, (1, None), strict=True):
            rows.append((f"{label} / {name}", 1e3 * ours, 1e3 * peer, "ms", limit))

    def stream() -> None:
        for _ in bm.iter_state_dict(source):
            pass

    def gather_each() -> None:
        for parameter in parameters:
            parameter.full_tensor()

    def start_gather(parameter: DTensor) -> Callable:
        return parameter.redistribute(placements=[Replicate()], async_op=True).to_local().wait

    ours, *times = median_seconds(
        [stream, gather_each, partial(in_buckets, parameters, start_gather)], 7
    )
    label = f"`iter_state_dict` at `dp={ranks}` / DTensor's gather of each"
    return [*rows, (label, 1e3 * ours, 1e3 * min(times), "ms", 1.05)]


def transfer() -> Iterator[Row]:
    for ranks in (2, 4):
        if can_time(ranks):
            yield from launch(on_each_rank, ranks)[0]


if __name__ == "__main__":
    report(transfer)
