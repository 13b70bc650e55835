"""Every architecture of the two lists with sequence parallelism, on 2 real processes."""

import copy
import json
import warnings

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel import parallelize
from backendmap.parallel.sequence.state import get_sp_state
from tests.support import zoo
from tests.support.oracle import assert_same_gradients
from tests.support.ranks import on_ranks

ALL = zoo.ZOO | zoo.OTHERS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return tmp_path_factory.mktemp("outcomes")


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", ALL)
def test_outputs_and_gradients_are_those_of_one_process(name, outcomes):
    warnings.simplefilter("ignore")
    reference, inputs = zoo.build(ALL[name]), zoo.inputs_for(ALL[name])
    try:
        model = parallelize(
            copy.deepcopy(reference), tp=2, example_inputs=inputs, sequence_parallel=True
        )
    except ValueError as error:
        if "the plan has none" not in str(error):
            raise
        (outcomes / f"{name}-{bm.rank()}").write_text(json.dumps([0, "it has no block"]))
        return

    # Then an odd number of tokens, with padding, and with the hidden states returned.
    others = {k: v[:1, :11] if v.dim() == 2 else v[:1] for k, v in inputs.items()}
    if "input_ids" in others:
        others["attention_mask"] = (torch.arange(11, device=bm.device()) < 9).long()[None]
    for given in (others | {"output_hidden_states": True}, inputs):
        found, expected = (each(**given) for each in (model, reference))
        for key in expected.keys() & {"logits", "hidden_states", "decoder_hidden_states"}:
            for ours, theirs in zip(found[key], expected[key], strict=True):
                assert_close(ours, theirs, rtol=1e-4, atol=1e-4 * theirs.abs().mean().item())
        state = get_sp_state(model)
        outcome = state.entries[True] / max(state.entries.total(), 1), " ".join(state.causes)
        for output in (found, expected):
            torch.manual_seed(0)
            (output.logits * torch.randn_like(output.logits)).mean().backward()
    gradients = (p.grad for p in reference.parameters() if p.grad is not None and p.numel())
    largest = max(gradient.abs().max().item() for gradient in gradients)
    assert_same_gradients(model, reference, rtol=1e-3, atol=1e-5 * largest)
    (outcomes / f"{name}-{bm.rank()}").write_text(json.dumps(outcome))


def test_most_models_give_their_blocks_shards(outcomes):
    found = {path.name[:-2]: json.loads(path.read_text()) for path in outcomes.glob("*-0")}
    low = {name: (round(share, 2), why) for name, (share, why) in found.items() if share < 0.5}
    print(f"{len(found) - len(low)} of {len(found)} models give most blocks a shard. Not: {low}")
    assert len(low) <= 0.2 * len(found)
