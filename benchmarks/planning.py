"""Planning, validating and indexing Llama 3 70B for 1,024 ranks, beside a fixed budget.

The model is on the meta device. One fresh process does what each rank would do for itself, and what
rank 0 would do for all. Then how the time grows with the number of layers, if no two are alike.
"""

import copy
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import torch
from report import Row, report
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from backendmap.checkpoint import commit, metadata, save_planner
from backendmap.checkpoint.checksums import FileRecord
from backendmap.checkpoint.io.lazy_tensor import Shape
from backendmap.checkpoint.metadata import MetadataBuilder, PlannedTensor
from backendmap.checkpoint.state import Checkpoint, OptimizerState
from backendmap.distributed.partition import DimPartition
from backendmap.layout import device_mesh, shards_of
from backendmap.layout.boxes import Box
from backendmap.parallel import infer_plan
from backendmap.parallel.resolve import ResolvedPlan, resolve_plan
from backendmap.parallel.tensor.apply import tensor_partitions

TP, DP = 8, 128
RUNS = 3
SECONDS, MEGABYTES = 5, 2_000
FEW, MANY = 4, 40
MOMENTS = (("exp_avg", "float32"), ("exp_avg_sq", "float32"))
SIZES = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@cache
def shards_by_rank(
    shape: Shape, dim: int, partition: DimPartition | None
) -> list[save_planner.TensorShards]:
    """Return each rank's shard of a weight under tensor parallelism and then FSDP2."""
    shards = [save_planner.TensorShards(())] * (TP * DP)
    for tp_rank in range(TP):
        (indices,) = partition.ranges[tp_rank] if partition else [range(shape[dim])]
        local_shape = (*shape[:dim], len(indices), *shape[dim + 1 :])
        for replica, shard in enumerate(shards_of(local_shape, device_mesh((DP,)), "S[0]")):
            offsets = list(shard.shard_offsets)
            offsets[dim] += indices.start
            box = Box(tuple(offsets), shard.shard_sizes)
            shards[replica * TP + tp_rank] = save_planner.TensorShards((box,), MOMENTS)
    return shards


def build_index(model: torch.nn.Module, resolved: ResolvedPlan, path: Path) -> bytes:
    """Return the index of the weights and AdamW's moments, by the steps of ``checkpoint.save``."""
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    found = tensor_partitions(resolved.bound_plan, resolved.model_info, TP)
    partitions = {name: (dim, partition) for name, dim, partition in found}
    by_weight = [
        shards_by_rank(shape, *partitions.get(name, (0, None))) for name, shape in shapes.items()
    ]
    messages = [save_planner.pack_shards(shards, 0) for shards in zip(*by_weight, strict=True)]
    merged, _ = save_planner.merge_shards(messages)
    items = [
        save_planner.WriteItem(global_shards, name, key, shape, 4, spread=True)
        for (name, shape), global_shards in zip(shapes.items(), merged, strict=True)
        for key in (None, *global_shards.elements)
    ]
    state: OptimizerState[PlannedTensor] = OptimizerState("AdamW", [{"params": list(shapes)}])
    contents: Checkpoint[PlannedTensor] = Checkpoint(path, metadata.FORMAT, {}, optimizer=state)
    for item, layout in zip(items, save_planner.dedup_save_plans(items, TP * DP), strict=True):
        home = state.elements.setdefault(item.name, {}) if item.key else contents.weights
        home[item.key or item.name] = PlannedTensor(torch.float32, item.shape, layout, {})
    records = [FileRecord(commit.file_name(r, "0" * 16), 0, "0" * 16) for r in range(TP * DP)]
    return MetadataBuilder(contents).text(records)


def measure_once(*, infer_first: bool) -> tuple[float, float]:
    """Return the CPU seconds, and the process's peak resident MB.

    Args:
        infer_first: whether ``infer_plan`` comes first, and its plan is validated again for
            ``TP`` ranks. Without a plan, ``parallelize`` infers and validates one in the same runs.
    """
    torch.set_num_threads(1)
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SIZES))
    start = time.process_time()
    resolved = resolve_plan(model, infer_plan(model) if infer_first else None, None, TP)
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / metadata.NAME
        path.write_bytes(build_index(model, resolved, path.parent))
        contents = metadata.read_metadata(path)
    seconds = time.process_time() - start
    assert not resolved.bound_plan.replicated
    assert not resolved.warnings
    assert sum(tensor.nbytes for _, tensor in contents.tensors()) == 3 * 4 * 70_553_706_496
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(kilobytes) * 1024 / 1e6


def uneven_llama(layers: int) -> torch.nn.Module:
    """Return a small Llama in which each layer's MLP has a width of its own."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 200}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes, **heads))
    for index, layer in enumerate(model.model.layers):
        config = copy.copy(model.config)
        config.intermediate_size += 8 * index
        layer.mlp = LlamaMLP(config)
    return model


def time_inference(model: torch.nn.Module) -> float:
    """Return the CPU milliseconds of ``infer_plan``."""
    start = time.process_time()
    assert not infer_plan(model).replicated
    return (time.process_time() - start) * 1e3


def different_widths() -> Iterator[Row]:
    torch.set_num_threads(1)
    models = uneven_llama(FEW), uneven_llama(MANY)
    time_inference(models[0])
    runs = [tuple(map(time_inference, models)) for _ in range(RUNS)]
    few, many = map(statistics.median, zip(*runs, strict=True))
    yield f"{MANY} layers of different widths / {FEW}", many, few, "ms", MANY / FEW


def planning() -> Iterator[Row]:
    for name, infer_first in (
        ("plan, validate and index", False),
        ("the same after `infer_plan`", True),
    ):
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            runs = [
                pool.submit(measure_once, infer_first=infer_first).result() for _ in range(RUNS)
            ]
        seconds, peaks = zip(*runs, strict=True)
        yield f"{name}, time / budget", statistics.median(seconds), SECONDS, "s", 1
        yield f"{name}, peak memory / budget", max(peaks), MEGABYTES, "MB", 1


if __name__ == "__main__":
    report(planning, different_widths)
