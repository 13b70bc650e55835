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
# Each set-up that transformers documents, with its grouped kernels: its loop is far slower.
KEPT = dict.fromkeys(["model.embed_tokens", "model.layers.*"], "keep_full_weight")
THEIRS: dict[str, dict[str, Any]] = {
    "fsdp": {"fsdp_size": RANKS},
    "fsdp, keep_full_weight": {"fsdp_size": RANKS, "fsdp_plan": KEPT},
    **{
        f"{name}, {way}": {"tp_size": RANKS, "tp_plan": plan, "ep_implementation": way}
        for name, plan in (("tp", None), ("tp, empty plan", {}))
        for way in ("all_to_all", "all_reduce")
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
    own = ids.chunk(RANKS)[bm.rank()]
    calls = {}
    for name, options in OURS.items():
        model = parallelize(copy.deepcopy(plain), ep=RANKS, **options)
        calls[name] = partial(train, model, own if name == "dp" else ids)
    for name, options in THEIRS.items():
        config = DistributedConfig(ep_size=RANKS, **options)
        model = load(distributed_config=config, experts_implementation="grouped_mm").train()
        calls[f"transformers {name}"] = partial(train, model, own if "fsdp" in name else ids)
    expected = train(plain, ids)
    for call in calls.values():
        tolerance = 1e-4 if torch.float32 == DTYPE else 1e-2
        torch.testing.assert_close(bm.average(call()), expected, rtol=tolerance, atol=0)
    times = median_seconds(list(calls.values()), RUNS)
    ms = {name: 1e3 * seconds for name, seconds in zip(calls, times, strict=True)}
    peers = [name for name in calls if name not in OURS]
    sent = {name: megabytes_sent(call) for name, call in calls.items() if DEVICE == "cpu"}
    rows: list[Row] = []
    # Ranks with a common batch do more: they send attention's activations, or each computes all.
    common = [name for name in OURS if name != "dp"], [p for p in peers if "fsdp" not in p]
    for sides in ((["dp"], peers), common):
        for measure, unit, figures, limit in (("step", "ms", ms, 0.8), ("sent", "MB", sent, 1)):
            if figures:
                ours, theirs = (min(side, key=figures.__getitem__) for side in sides)
                label = f"{measure}, width {width}, {ours} / {theirs}"
                rows.append((label, figures[ours], figures[theirs], unit, limit))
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
