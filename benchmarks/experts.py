"""A step of a Qwen3-MoE on 2 ranks, beside transformers' own expert parallelism."""

import copy
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from ranks import DEVICE, DTYPE, IS_SIMULATED, can_time, launch
from report import Row, report
from timing import median_seconds
from transformers.distributed import DistributedConfig

import backendmap as bm
from backendmap.parallel import parallelize

RANKS, TOP_K = 2, 8
# The width, the experts, and the sequences and tokens of the global batch. As in Qwen3-30B-A3B, a
# token has 8 of 128 experts, each 3/8 as wide as the model.
SIZES = {"cpu": [(128, 128, 16, 256), (256, 128, 16, 256)]}.get(
    DEVICE, [(1024, 128, 4, 2048), (2048, 128, 4, 2048)]
)
LAYERS, WORDS, RUNS = 2, 1024, 7
# With an empty plan, the ranks of a common batch shard only the experts.
OURS: dict[str, dict[str, Any]] = {
    "dp": {"dp": RANKS},
    "tp": {"tp": RANKS},
    "tp, empty plan": {"tp": RANKS, "plan": {}},
}
# For each layout, the set-ups that transformers documents. They run its grouped kernels: its loop
# over 128 experts is far slower.
KEPT = dict.fromkeys(["model.embed_tokens", "model.layers.*"], "keep_full_weight")
WAYS = "all_to_all", "all_reduce"
THEIRS: dict[str, dict[str, dict[str, Any]]] = {
    "dp": {
        "fsdp": {"fsdp_size": RANKS},
        "keep_full_weight": {"fsdp_size": RANKS, "fsdp_plan": KEPT},
    },
    "tp": {way: {"tp_size": RANKS, "ep_implementation": way} for way in WAYS},
    "tp, empty plan": {
        way: {"tp_size": RANKS, "tp_plan": {}, "ep_implementation": way} for way in WAYS
    },
}


def qwen3_moe(width: int, experts: int) -> Any:
    config = transformers.Qwen3MoeConfig(
        vocab_size=WORDS,
        hidden_size=width,
        moe_intermediate_size=3 * width // 8,
        num_experts=experts,
        num_experts_per_tok=TOP_K,
        norm_topk_prob=True,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    torch.manual_seed(0)
    return transformers.Qwen3MoeForCausalLM(config).to(DTYPE)


def train(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """A forward and a backward pass, with the reduction of the gradients."""
    model.zero_grad()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.detach()


def megabytes_sent(call: Any) -> float:
    """Return what all ranks write to their sockets in a call. Only gloo's traffic shows there."""

    def written() -> int:
        return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])

    before = written()
    bm.average(call())  # It ends when all ranks have received everything.
    return RANKS * bm.average(torch.tensor((written() - before) / 1e6)).item()


def on_each_rank(folder: str, width: int, sequences: int, tokens: int) -> list[Row]:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    load = partial(transformers.Qwen3MoeForCausalLM.from_pretrained, folder, dtype=DTYPE)
    plain = load().to(bm.device()).train()
    ids = torch.randint(WORDS, (sequences, tokens), generator=torch.Generator().manual_seed(0))
    ids = ids.to(bm.device())
    expected, rows = train(plain, ids), list[Row]()
    for layout, options in OURS.items():
        models = [parallelize(copy.deepcopy(plain), ep=RANKS, **options)]
        for setup in THEIRS[layout].values():
            config = DistributedConfig(ep_size=RANKS, **setup)
            models.append(load(distributed_config=config, experts_implementation="grouped_mm"))
        batch = ids.chunk(RANKS)[bm.rank()] if layout == "dp" else ids
        calls = [partial(train, model.train(), batch) for model in models]
        for call in calls:
            tolerance = 1e-4 if torch.float32 == DTYPE else 1e-2
            torch.testing.assert_close(bm.average(call()), expected, rtol=tolerance, atol=0)
        measures = [("step", "ms", [1e3 * each for each in median_seconds(calls, RUNS)], 0.8)]
        if DEVICE == "cpu":
            measures.append(("sent", "MB", list(map(megabytes_sent, calls)), 1))
        for measure, unit, (ours, *theirs), limit in measures:
            best, name = min(zip(theirs, THEIRS[layout], strict=True))
            label = f"{measure}, width {width}, {layout} / transformers {name}"
            rows.append((label, ours, best, unit, limit))
    return rows


def expert_parallel() -> Iterator[Row]:
    if "ep_implementation" not in DistributedConfig.__dataclass_fields__:
        print("Not measured: this transformers cannot send tokens to experts.", flush=True)
        return
    for width, experts, *batch in SIZES if can_time(RANKS) and not IS_SIMULATED else ():
        with tempfile.TemporaryDirectory() as folder:
            qwen3_moe(width, experts).save_pretrained(folder)
            yield from launch(on_each_rank, RANKS, args=(folder, width, *batch))[0]


if __name__ == "__main__":
    report(expert_parallel)
