"""`parallelize` beside torch's and transformers' tensor parallelism, and hand-written layers."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers
from ranks import IS_SIMULATED, can_time, launch
from report import Row, report
from timing import median_seconds
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import backendmap as bm
from backendmap.parallel import parallelize

RANKS = 2
COLUMNS = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
]
ROWS = ["self_attn.o_proj", "mlp.down_proj"]
# For each width: the runs, and how many times as fast as DTensor each job should be.
WIDTHS = {256: (41, {"train": 1.7, "decode": 2.5}), 1024: (15, {"train": 1.2, "decode": 1.5})}
if IS_SIMULATED:
    WIDTHS = {64: WIDTHS[256]}


def llama(width: int) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).to(bm.device())


class SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(gradient := gradient.contiguous())
        return gradient


class SumOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x.data)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def shard_only(model: Any) -> Any:
    """Shard the blocks, with no collectives. The results are wrong; the time is a lower bound."""
    for layer in model.model.layers:
        for name in (*COLUMNS, *ROWS):
            linear = layer.get_submodule(name)
            shard = linear.weight.detach().chunk(RANKS, int(name in ROWS))[bm.rank()]
            linear.weight = nn.Parameter(shard.contiguous().clone())
    return model


def by_hand(model: Any) -> nn.Module:
    """Megatron's method with no checks: one all-reduce in place for each block and direction."""
    for layer in shard_only(model).model.layers:
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.register_forward_hook(lambda _, __, y: SumGradient.apply(y))
        for name in ROWS:
            layer.get_submodule(name).register_forward_hook(lambda _, __, y: SumOutput.apply(y))
    return model


def by_torch(model: Any) -> nn.Module:
    mesh = init_device_mesh(bm.device().type, (RANKS,))
    for layer in model.model.layers:
        styles = {name: ColwiseParallel() for name in COLUMNS}
        parallelize_module(layer, mesh, styles | {name: RowwiseParallel() for name in ROWS})
    return model


def by_transformers(model: Any) -> nn.Module:
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        model.save_pretrained(folder[0])
        dist.barrier()
        config = transformers.distributed.DistributedConfig(tp_size=RANKS)
        loaded = type(model).from_pretrained(folder[0], distributed_config=config)
        dist.barrier()
    return loaded


def by_us(model: nn.Module, *, vocabulary: bool) -> nn.Module:
    blocks = {
        f"model.layers.*.{name}": "row" if name in ROWS else "column" for name in COLUMNS + ROWS
    }
    return parallelize(model, tp=RANKS, plan=None if vocabulary else blocks)


def train(model: Any, ids: torch.Tensor) -> torch.Tensor:
    model.zero_grad()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.detach()


@torch.no_grad()
def decode(model: Any, ids: torch.Tensor) -> torch.Tensor:
    result = model(input_ids=ids[:1, :8])
    name = "cache" if "cache" in result else "past_key_values"  # Its name in older transformers.
    for position in range(8, 16):
        step = ids[:1, position : position + 1]
        result = model(input_ids=step, **{name: result[name]})
    return result.logits


JOBS = {"train": train, "decode": decode}


def on_each_rank(width: int) -> list[Row]:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    reference = llama(width)
    ways: dict[str, Callable[[nn.Module], nn.Module]] = {
        "ours": partial(by_us, vocabulary=True),
        "ours, blocks only": partial(by_us, vocabulary=False),
        "torch": by_torch,
        "transformers": by_transformers,
        "by hand": by_hand,
        "no exchange": shard_only,
    }
    models = {name: way(copy.deepcopy(reference)) for name, way in ways.items()}
    ids = torch.randint(512, (2, 64), generator=torch.Generator().manual_seed(0)).to(bm.device())
    runs, targets = WIDTHS[width]
    rows: list[Row] = []
    for job, run in JOBS.items():
        calls = [partial(run, model.train(job == "train"), ids) for model in models.values()]
        for call in calls[:-1]:
            torch.testing.assert_close(call(), run(reference, ids), rtol=1e-4, atol=1e-4)
        ms = {name: 1e3 * t for name, t in zip(models, median_seconds(calls, runs), strict=True)}
        peer = min(("torch", "transformers"), key=ms.__getitem__)
        label, limit = f"{job}, width {width}", 1 / targets[job]
        rows += [
            (f"{label} / {peer}", ms["ours"], ms[peer], "ms", limit),
            (f"{label} / by hand", ms["ours"], ms["by hand"], "ms", 1.05),
            (f"{label}, blocks only / by hand", ms["ours, blocks only"], ms["by hand"], "ms", 1.05),
        ]
        if job == "decode":
            rows.append(
                (f"{label}, no exchange / {peer}", ms["no exchange"], ms[peer], "ms", limit)
            )
    held = torch.tensor(sum(p.nbytes for p in models["ours"].parameters()), device=bm.device())
    dist.all_reduce(held, dist.ReduceOp.MAX)
    ideal = sum(p.nbytes for p in reference.parameters()) / RANKS
    return [
        *rows,
        (f"weights on a rank, width {width} / half", held.item() / 1e6, ideal / 1e6, "MB", 1.1),
    ]


def tensor_parallel() -> Iterator[Row]:
    for width in WIDTHS if can_time(RANKS) else ():
        yield from launch(on_each_rank, RANKS, args=(width,))[0]


if __name__ == "__main__":
    report(tensor_parallel)
