"""SmolLM2 with its sequence sharded, beside one process."""

import gc

import pytest
import torch
import transformers

import backendmap as bm
from tests.support.ranks import on_ranks
from tests.support.sequences import split
from tests.sweeps.pretrained.test_pretrained import TEXTS

NAME = "HuggingFaceTB/SmolLM2-135M"


def distance(found, expected):
    def norm(tensors):
        return torch.stack([tensor.double().norm() for tensor in tensors]).norm()

    return float(norm(map(torch.sub, found, expected)) / norm(expected))


@on_ranks("hf", 2, 3)
@pytest.mark.parametrize("attention", ["ring", "ulysses"])
def test_losses_gradients_and_three_steps_are_those_of_one_process(attention):
    def load():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        return loaded.to(bm.device())

    def kept(tensors):
        return [tensor.detach().clone() for tensor in tensors if bm.rank() == 0]

    def trained(model):
        start = kept(model.parameters())
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
        for step in range(3):
            text = " ".join(TEXTS[step:] + TEXTS[:step])
            ids = tokenizer(text, return_tensors="pt").input_ids[:, :97].to(bm.device())
            assert ids.shape == (1, 97)
            losses.append(model(input_ids=ids, labels=ids).loss)
            losses[-1].backward()
            if not step:
                gradients = kept(parameter.grad for parameter in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        changes = [
            old.sub_(new.detach()) for old, new in zip(start, model.parameters(), strict=False)
        ]
        return kept(losses), gradients, changes

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    found, errors = trained(split(load(), attention=attention)), [None]
    gc.collect()
    if bm.rank() == 0:
        errors = [list(map(distance, found, trained(load())))]
        shown = "losses {:.1e}, gradients {:.1e}, change of the weights {:.1e}".format(*errors[0])
        print(f"cp={bm.world_size()}, {attention}: {shown}", flush=True)
    torch.distributed.broadcast_object_list(errors)
    assert errors[0][0] < 1e-5
    assert errors[0][1] < 1e-4
    # A step is 1e-4 of a weight or less, so float32 rounds it to a few digits.
    assert errors[0][2] < 1e-3
