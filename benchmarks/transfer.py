"""`transfer` from dp to tp, and `iter_state_dict`, beside DTensor's gather of each tensor."""

from collections.abc import Iterator
from functools import partial

import torch
import transformers
from ranks import DTYPE, IS_SIMULATED, can_time, launch
from report import Row, report
from timing import median_seconds
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import backendmap as bm
from backendmap.parallel import parallelize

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


def on_each_rank() -> list[Row]:
    ranks = bm.world_size()
    source, target = parallelize(build(0), dp=ranks), parallelize(build(1), tp=ranks)
    theirs = fully_shard(build(0), mesh=init_device_mesh(bm.device().type, (ranks,)))
    # The peer's slices are found beforehand, and it casts before it gathers.
    boxes = {
        name: next(box for box in bm.layout_of(target, name) if box.rank == bm.rank()).index
        for name, _ in theirs.named_parameters()
    }
    rows = []
    for dtype in dict.fromkeys([DTYPE, torch.bfloat16]):
        shards = {name: p.detach().clone().to(dtype) for name, p in target.named_parameters()}

        @torch.no_grad()
        def gather_and_slice(shards: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
            for name, parameter in theirs.named_parameters():
                shards[name].copy_(parameter.to(dtype).full_tensor()[boxes[name]])

        calls = (
            partial(bm.transfer, source, target.to(dtype)),
            partial(gather_and_slice, shards, dtype),
        )
        ours, peer = median_seconds(list(calls), 7)
        assert all(p.detach().equal(shards[name]) for name, p in target.named_parameters())
        label = f"`dp={ranks}` to `tp={ranks}`, into {str(dtype).removeprefix('torch.')}"
        rows.append((f"{label} / gathering and slicing", 1e3 * ours, 1e3 * peer, "ms", 0.5))

    def stream() -> None:
        for _ in bm.iter_state_dict(source):
            pass

    @torch.no_grad()
    def gather_each() -> None:
        for parameter in theirs.parameters():
            parameter.full_tensor()

    ours, peer = median_seconds([stream, gather_each], 7)
    label = f"`iter_state_dict` at `dp={ranks}` / `full_tensor` of each"
    return [*rows, (label, 1e3 * ours, 1e3 * peer, "ms", 1.05)]


def transfer() -> Iterator[Row]:
    for ranks in (2, 4):
        if can_time(ranks):
            yield from launch(on_each_rank, ranks)[0]


if __name__ == "__main__":
    report(transfer)
