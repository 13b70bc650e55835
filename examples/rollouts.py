"""Reinforcement learning's loop: generate at tp=2, train at dp=2, and transfer the weights between.

    python examples/rollouts.py --steps 3

The reward is a toy: the share of a completion's characters that are vowels. Completions above the
mean are made more likely, as in GRPO.
"""

import argparse

import torch
import transformers

import backendmap as bm
from backendmap import adapters
from backendmap.integrations.transformers import from_pretrained

PROMPT = "The answer is"


def reward(text: str) -> float:
    return sum(character in "aeiou" for character in text) / max(len(text), 1)


def train(options: argparse.Namespace) -> list[float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    policy = from_pretrained(options.model, dtype=torch.float32, dp=options.ranks)
    sampler = from_pretrained(options.model, dtype=torch.float32, tp=options.ranks)
    if options.lora:
        adapters.add_lora(policy, r=options.lora, seed=0)
    optimizer = bm.optimizer(policy, torch.optim.AdamW, lr=options.lr)
    prompts = tokenizer([PROMPT] * options.samples, return_tensors="pt").to(bm.device())
    start, replica = prompts["input_ids"].shape[1], bm.parallel_dims(policy).rank("dp")

    history = []
    for step in range(1, options.steps + 1):
        torch.manual_seed(step)
        lengths = {"min_new_tokens": options.length, "max_new_tokens": options.length}
        ids = sampler.generate(**prompts, do_sample=True, **lengths)
        rewards = torch.tensor([reward(text) for text in tokenizer.batch_decode(ids[:, start:])])

        # All ranks have all samples, and each replica trains on its share.
        own = ids.chunk(options.ranks)[replica]
        advantages = (rewards - rewards.mean()).chunk(options.ranks)[replica].to(bm.device())
        logits = policy(own[:, :-1], use_cache=False).logits[:, start - 1 :]
        log_probs = logits.log_softmax(-1).gather(-1, own[:, start:, None]).sum((1, 2))
        loss = -(advantages * log_probs).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        bm.transfer(policy, sampler, merge_adapters=True)

        history.append(rewards.mean().item())
        if bm.rank() == 0:
            print(f"step {step}: reward {history[-1]:.4f}", flush=True)
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", help='"cpu"; by default the accelerator, if there is one')
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--samples", type=int, default=8, help="completions in a step")
    parser.add_argument("--length", type=int, default=8, help="tokens in a completion")
    parser.add_argument("--lora", type=int, help="the rank of a LoRA, which is merged on the way")
    parser.add_argument("--lr", type=float, default=1e-4)
    options = parser.parse_args()
    if min(options.ranks, options.samples, options.length) < 1 or options.samples % options.ranks:
        parser.error("--length must be positive, and --samples a positive multiple of --ranks.")
    bm.launch(train, options.ranks, device=options.device, args=(options,))


if __name__ == "__main__":
    main()
