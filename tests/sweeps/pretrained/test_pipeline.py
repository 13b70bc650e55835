"""SmolLM2, whose embedding is tied to its head, in a pipeline beside one process."""

import gc

import torch
import transformers

import backendmap as bm
from backendmap.integrations.transformers import from_pretrained
from tests.support.trainers import on_layouts
from tests.sweeps.pretrained.test_context import NAME, distance
from tests.sweeps.pretrained.test_pretrained import TEXTS

STEPS = 5


def batches():
    """Four padded rows a step, of another length each time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    for step in range(STEPS):
        words = " ".join(TEXTS).split()[step:]
        rows = [" ".join(words[9 * row : 9 * row + 5 + row + step]) for row in range(4)]
        batch = dict(tokenizer(rows, return_tensors="pt", padding=True).to(bm.device()))
        yield batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def train(model, step, clip):
    optimizer, losses, norms = torch.optim.AdamW(model.parameters(), lr=1e-4), [], []
    for batch in batches():
        losses.append(step(batch))
        norms.append(clip())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


@on_layouts(["pp3", "pp2-tp2"])
def test_five_adamw_steps_are_those_of_one_process(layout):
    model = from_pretrained(NAME, dtype=torch.float32, **layout)
    found = train(
        model,
        lambda batch: bm.forward_backward(model, batch, microbatches=3),
        lambda: bm.clip_grad_norm_(model, 1.0),
    )
    weights, errors = bm.full_state_dict(model), [None]
    gc.collect()
    if bm.rank() == 0:
        plain = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        start = {name: value.clone() for name, value in plain.state_dict().items()}

        def step(batch):
            (loss := plain.to(bm.device())(**batch).loss).backward()
            return loss.detach()

        expected = train(plain, step, lambda: torch.nn.utils.clip_grad_norm_(plain.parameters(), 1))
        changes = (
            [state[name].cpu() - old for name, old in start.items()]
            for state in (weights, plain.state_dict())
        )
        errors = [[*map(distance, found, expected), distance(*changes)]]
        shown = "losses {:.1e}, norms {:.1e}, change of the weights {:.1e}".format(*errors[0])
        print(f"{layout}: {shown}", flush=True)
    torch.distributed.broadcast_object_list(errors)
    assert errors[0][0] < 1e-5
    assert errors[0][1] < 1e-4
    assert errors[0][2] < 1e-4
