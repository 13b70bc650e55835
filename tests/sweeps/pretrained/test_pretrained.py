"""Real models from the hub, with no plan and no example, beside one process."""

import pytest
import torch
import transformers

import backendmap as bm
from backendmap.parallel import parallelize
from tests.support import zoo
from tests.support.ranks import on_ranks

MODELS = {
    "HuggingFaceTB/SmolLM2-135M": transformers.AutoModelForCausalLM,
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "EleutherAI/pythia-70m": transformers.AutoModelForCausalLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "google-bert/bert-base-uncased": transformers.AutoModelForMaskedLM,
}
TEXTS = [
    "The river rises in the hills and reaches the sea after two hundred miles of slow bends.",
    "A good map leaves out most things, so that the few that matter can be found at a glance.",
    "She measured the plank twice, cut it once, and found that it was still an inch too short.",
    "Bread needs only flour, water, salt and time, though it is the time that people leave out.",
    "When the power failed, the clocks stopped, and the whole street came out to see the stars.",
]


def results(model, batches):
    """The logits, the greedy tokens, and the losses of five steps."""
    with torch.no_grad():
        logits = model(input_ids=batches[0], labels=batches[0]).logits
        tokens = logits.argmax(-1)
        if model.can_generate():
            tokens = model.generate(batches[0], max_new_tokens=12, do_sample=False, pad_token_id=0)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-5), []
    for ids in batches:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return logits, tokens, torch.stack(losses)


def compared(name, dtype):
    """The errors of the logits and of the losses, and whether the tokens agree, on every rank."""

    def load():
        return MODELS[name].from_pretrained(name, dtype=dtype).to(bm.device())

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = [tokenizer(text, return_tensors="pt").input_ids.to(bm.device()) for text in TEXTS]
    model = load()
    sizes = zoo.block_linears(model)
    model = parallelize(model, tp=bm.world_size())
    for layer, size in sizes.items():
        assert model.get_submodule(layer).weight.numel() < size
    logits, tokens, losses = results(model, batches)
    found = [None]
    if bm.rank() == 0:
        expected = results(load(), batches)
        of_logits = float((logits - expected[0]).abs().max() / expected[0].abs().max())
        of_losses = float(((losses - expected[2]) / expected[2]).abs().max())
        label = f"{name}, {dtype}, tp={bm.world_size()}"
        print(f"{label}: logits {of_logits:.1e}, losses {of_losses:.1e}", flush=True)
        found = [(of_logits, of_losses, torch.equal(tokens, expected[1]))]
    torch.distributed.broadcast_object_list(found)
    return found[0]


@on_ranks("hf", 2, 3)
@pytest.mark.parametrize("name", MODELS)
def test_logits_tokens_and_losses_are_those_of_one_process(name):
    of_logits, of_losses, same_tokens = compared(name, torch.float32)
    assert of_logits < 1e-4
    assert same_tokens
    if "pythia" in name:
        # In float32 the losses of one plain process are themselves up to 1e-4 from the exact ones.
        assert compared(name, torch.float64)[1] < 1e-6
    else:
        assert of_losses < 1e-4
