"""A training step with `parallelize`, beside torch's, transformers' and hand-written layers."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers
from ranks import can_time, launch
from report import Row, report
from timing import median_seconds
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor import parallel as dtensor
from torch.distributed.tensor.debug import CommDebugMode

import backendmap as bm
from backendmap.parallel import parallelize

RANKS, VOCABULARY = 2, 512
COLUMNS = [*(f"self_attn.{x}_proj" for x in "qkv"), "mlp.gate_proj", "mlp.up_proj"]
ROWS = ["self_attn.o_proj", "mlp.down_proj"]
# For each width: the runs, and how many times as fast as the best peer a step should be.
WIDTHS = {256: (41, 1.7), 1024: (15, 1.2)}


def llama(width: int, layers: int) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).to(bm.device())


def token_ids(rows: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(VOCABULARY, (rows, length), generator=generator).to(bm.device())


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


def by_hand(model: Any) -> nn.Module:
    """Megatron's method with no checks: one all-reduce in place for each block and direction."""
    for layer in model.model.layers:
        for name in (*COLUMNS, *ROWS):
            linear = layer.get_submodule(name)
            shard = linear.weight.detach().chunk(RANKS, int(name in ROWS))[bm.rank()]
            linear.weight = nn.Parameter(shard.contiguous().clone())
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.register_forward_hook(lambda _, __, y: SumGradient.apply(y))
        for name in ROWS:
            layer.get_submodule(name).register_forward_hook(lambda _, __, y: SumOutput.apply(y))
    return model


def prepare_inputs(model: Any) -> nn.Module:
    """Make each block's input a DTensor once, so that its columns share an all-reduce."""
    whole = Replicate()
    for layer in model.model.layers:
        plan = {
            "self_attn": dtensor.PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": whole},
                desired_input_kwarg_layouts={"hidden_states": whole},
            ),
            "mlp": dtensor.PrepareModuleInput(input_layouts=whole, desired_input_layouts=whole),
        }
        dtensor.parallelize_module(layer, layer.mlp.up_proj.weight.device_mesh, plan)
    return model


def by_torch(model: Any, *, vocabulary: bool = True) -> nn.Module:
    """The plan of torch's tutorial, without sequence parallelism."""
    plan = {f"model.layers.*.{name}": dtensor.ColwiseParallel() for name in COLUMNS}
    plan |= {f"model.layers.*.{name}": dtensor.RowwiseParallel() for name in ROWS}
    if vocabulary:
        plan["model.embed_tokens"] = dtensor.RowwiseParallel(input_layouts=Replicate())
        plan["lm_head"] = dtensor.ColwiseParallel(output_layouts=Replicate())
    mesh = init_device_mesh(bm.device().type, (RANKS,))
    return prepare_inputs(dtensor.parallelize_module(model, mesh, plan))


def by_transformers(model: Any, *, training: bool = True) -> nn.Module:
    """Its own plan. Without autograd that computes on local tensors, unless it gets a DTensor."""
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        model.save_pretrained(folder[0])
        dist.barrier()
        config = transformers.distributed.DistributedConfig(tp_size=RANKS)
        loaded = type(model).from_pretrained(folder[0], distributed_config=config)
        dist.barrier()
    return prepare_inputs(loaded) if training else loaded


def by_us(model: nn.Module) -> nn.Module:
    return parallelize(model, tp=RANKS)


PEERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "torch": by_torch,
    "torch, whole vocabulary": partial(by_torch, vocabulary=False),
    "transformers": by_transformers,
}


def compute_loss(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def train(model: Any, ids: torch.Tensor) -> torch.Tensor:
    model.zero_grad()
    (loss := compute_loss(model, ids)).backward()
    return loss.detach()


def check_backward_collectives(model: Any, ids: torch.Tensor) -> None:
    """Assert that there are two for each layer, and one for the head if that is sharded."""
    loss = compute_loss(model, ids)
    with CommDebugMode() as mode:
        loss.backward()
    head = model.lm_head.weight
    is_sharded = hasattr(head, "placements") or len(head) < VOCABULARY
    assert mode.get_total_counts() == 2 * len(model.model.layers) + is_sharded


def on_each_rank(width: int) -> list[Row]:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    reference, ids = llama(width, layers=4), token_ids(2, 64)
    ways = {"ours": by_us, "by hand": by_hand, **PEERS}
    models = {name: way(copy.deepcopy(reference)).train() for name, way in ways.items()}
    expected = train(reference, ids), reference.model.layers[0].input_layernorm.weight.grad
    for model in models.values():
        found = train(model, ids), model.model.layers[0].input_layernorm.weight.grad
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
        check_backward_collectives(model, ids)
    runs, speedup = WIDTHS[width]
    seconds = median_seconds([partial(train, model, ids) for model in models.values()], runs)
    ms = {name: 1e3 * each for name, each in zip(models, seconds, strict=True)}
    peer = min(PEERS, key=ms.__getitem__)
    return [
        (f"width {width} / {peer}", ms["ours"], ms[peer], "ms", 1 / speedup),
        (f"width {width} / by hand", ms["ours"], ms["by hand"], "ms", 1.05),
    ]


def tensor_parallel() -> Iterator[Row]:
    for width in WIDTHS if can_time(RANKS) else ():
        yield from launch(on_each_rank, RANKS, args=(width,))[0]


if __name__ == "__main__":
    report(tensor_parallel)
