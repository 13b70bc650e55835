"""`forward_backward` at ``pp=2``, beside the same Llama split by hand into torch's stages."""

import copy
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from ranks import DEVICE, DTYPE, can_time, launch
from report import Row, report
from timing import seconds
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class

import backendmap as bm
from backendmap.parallel import parallelize
from backendmap.parallel.pipeline.pipeline import get_pipeline

RANKS, MICROBATCHES, WORDS = 2, 4, 2048
SCHEDULES = "1F1B", "GPipe", "Interleaved1F1B", "InterleavedZeroBubble"
# Layers, width, the tokens of a micro-batch, runs, and schedules.
SIZES = {
    "cpu": [
        (4, 64, 16, 31, SCHEDULES),
        (4, 512, 256, 11, SCHEDULES),
        (4, 1024, 256, 5, ("1F1B", "InterleavedZeroBubble")),
    ],
    "sim": [(4, 64, 16, 1, SCHEDULES)],
}.get(DEVICE, [(12, 768, 1024, 31, SCHEDULES), (16, 2048, 4096, 11, SCHEDULES)])


def llama(layers: int, width: int) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=11 * width // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).to(bm.device(), DTYPE).train()


class Stage(nn.Module):
    """The named modules of a Llama, in a row. It builds no mask."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(map(model.get_submodule, names))
        self.is_layer = [".layers." in name for name in names]
        self.rotary = model.model.rotary_emb

    def forward(self, x: Tensor) -> Tensor:
        angles = None
        for part, is_layer in zip(self.parts, self.is_layer, strict=True):
            if is_layer and angles is None:
                angles = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
            x = part(x, position_embeddings=angles) if is_layer else part(x)
        return x


def split_by_hand(model: Any, like: Any, schedule: str, ids: Tensor) -> Callable[[], None]:
    """Return a step of torch's schedule, on the stages of a pipeline, with static shapes."""
    count, tokens, stages = len(like.ranks), ids.shape[1], []

    def example(width: int) -> Tensor:
        return torch.empty(1, tokens, width, dtype=DTYPE, device=ids.device, requires_grad=True)

    for index in (index for index, rank in enumerate(like.ranks) if rank == bm.rank()):
        names = [
            name for name, _ in model.named_modules() if like.split.layers.get(name) == {index}
        ]
        width = model.config.hidden_size
        shapes = {
            "input_args": example(width) if index else ids[:1],
            "output_args": example(WORDS if index == count - 1 else width),
        }
        stages.append(PipelineStage(Stage(model, names), index, count, ids.device, **shapes))

    def loss_fn(logits: Tensor, labels: Tensor) -> Tensor:
        return model.loss_function(logits, labels, WORDS) / MICROBATCHES

    own = stages if len(stages) > 1 else stages[0]
    runner = get_schedule_class(schedule)(own, MICROBATCHES, loss_fn=loss_fn, scale_grads=False)

    def step() -> None:
        model.zero_grad()
        runner.step(*[ids] * stages[0].is_first, target=ids, return_outputs=False)

    return step


def both_steps(schedule: str, layers: int, width: int, tokens: int) -> list[Callable[[], None]]:
    """Return our step and the peer's, once they have given the same gradients."""
    theirs = llama(layers, width)
    ours = parallelize(copy.deepcopy(theirs), pp=RANKS, schedule=schedule)
    ids = torch.randint(WORDS, (MICROBATCHES, tokens)).to(bm.device())

    def our_step() -> None:
        ours.zero_grad()
        bm.forward_backward(ours, {"input_ids": ids, "labels": ids}, MICROBATCHES)

    steps = [our_step, split_by_hand(theirs, get_pipeline(ours), schedule, ids)]
    for step in steps:
        step()
    found, expected = (
        {name: p.grad for name, p in model.named_parameters() if p.numel() and p.grad is not None}
        for model in (ours, theirs)
    )
    assert expected
    torch.testing.assert_close(found, expected)
    return steps


def on_each_rank() -> list[Row]:
    torch.set_num_threads(1)
    rows = []
    for layers, width, tokens, runs, schedules in SIZES:
        for schedule in schedules:
            times = seconds(both_steps(schedule, layers, width, tokens), runs)
            theirs = 1e3 * statistics.median(times[1])
            # The machine's speed drifts by more than the target, so compare neighbouring steps.
            ratio = statistics.median(own / other for own, other in zip(*times, strict=True))
            label = f"{schedule}, width {width}, {MICROBATCHES} x {tokens} tokens / by hand"
            rows.append((label, ratio * theirs, theirs, "ms", 1.05))
    return rows


def pipeline() -> Iterator[Row]:
    if can_time(RANKS):
        yield from launch(on_each_rank, RANKS)[0]


if __name__ == "__main__":
    report(pipeline)
