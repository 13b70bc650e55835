"""Train a causal language model on long sequences, with tp, cp and dp, on one node or several.

    torchrun --nproc-per-node 2 examples/long_context.py --cp 2

The tokens are random, so it shows what fits and how fast it runs. docs/how-to/nodes.md has the
command for several nodes.
"""

import argparse
import time

import torch
import transformers

import backendmap as bm
from backendmap.parallel import parallelize


def train(options: argparse.Namespace) -> None:
    bm.init("hf", timeout=options.timeout)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    vocab_size = model.config.vocab_size
    model = parallelize(model.train(), tp=options.tp, cp=options.cp, dp=options.dp)
    optimizer = bm.optimizer(model, torch.optim.AdamW, lr=options.lr)

    replica = bm.parallel_dims(model).rank("dp")
    generator = torch.Generator().manual_seed(0)
    for step in range(1, options.steps + 1):
        start = time.perf_counter()
        batch = torch.randint(vocab_size, (options.batch, options.length), generator=generator)
        ids = batch.chunk(options.dp)[replica].to(bm.device())
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        bm.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = bm.average(loss).item()
        if bm.rank() == 0:
            print(f"step {step}: loss {mean:.6f}, {time.perf_counter() - start:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    for size in ("tp", "cp", "dp"):
        parser.add_argument(f"--{size}", type=int, default=1)
    parser.add_argument("--length", type=int, default=1024, help="tokens in a sequence")
    parser.add_argument("--batch", type=int, help="sequences in a step; by default one a replica")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--timeout", type=float, default=600, help="seconds to wait for a rank")
    options = parser.parse_args()
    options.batch = options.batch or options.dp
    if min(options.dp, options.batch, options.length - 1) < 1 or options.batch % options.dp:
        parser.error("--length must be 2 or more, and --batch a positive multiple of --dp.")
    train(options)


if __name__ == "__main__":
    main()
