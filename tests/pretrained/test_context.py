"""SmolLM2 with its sequence split, beside one process."""

import pytest
import torch
import transformers

import backendmap as bm
from tests.pretrained.test_pretrained import TEXTS
from tests.support.ranks import on_ranks
from tests.support.sequences import split

NAME = "HuggingFaceTB/SmolLM2-135M"


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


@on_ranks("hf", 2, 3)
@pytest.mark.parametrize("attention", ["ring", "ulysses"])
def test_losses_gradients_and_three_steps_are_those_of_one_process(attention):
    def load():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        return loaded.to(bm.device())

    def flat(tensors):
        return torch.cat([tensor.detach().flatten() for tensor in tensors]).double()

    def trained(model):
        start = flat(model.parameters())
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
        for step in range(3):
            text = " ".join(TEXTS[step:] + TEXTS[:step])
            ids = tokenizer(text, return_tensors="pt").input_ids[:, :97].to(bm.device())
            assert ids.shape == (1, 97)
            losses.append(model(input_ids=ids, labels=ids).loss)
            losses[-1].backward()
            if not step:
                gradients = flat(parameter.grad for parameter in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        return flat(losses), gradients, flat(model.parameters()) - start

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    found, errors = trained(split(load(), attention=attention)), [None]
    if bm.rank() == 0:
        errors = [list(map(distance, found, trained(load())))]
        shown = "losses {:.1e}, gradients {:.1e}, change of the weights {:.1e}".format(*errors[0])
        print(f"cp={bm.world_size()}, {attention}: {shown}", flush=True)
    torch.distributed.broadcast_object_list(errors)
    assert errors[0][0] < 1e-5
    assert errors[0][1] < 1e-4
    # A step is 1e-4 of a weight or less, so float32 rounds it to a few digits.
    assert errors[0][2] < 1e-3
