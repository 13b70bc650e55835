"""Every architecture of the two lists, with an inferred plan, on 2 real processes."""

import copy
import json
import re
import warnings

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel import parallelize
from tests.support import zoo
from tests.support.oracle import assert_same_gradients
from tests.support.ranks import on_ranks

ALL = zoo.ZOO | zoo.OTHERS
# Its attention is made of experts.
NO_LINEAR_ATTENTION = {"jetmoe"}


@pytest.fixture(scope="module")
def shares(tmp_path_factory):
    return tmp_path_factory.mktemp("shares")


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", ALL)
def test_outputs_and_gradients_are_those_of_one_process(name, shares):
    warnings.simplefilter("ignore")
    reference, inputs = zoo.build(ALL[name]), zoo.inputs_for(ALL[name])
    sizes = zoo.block_linears(reference)
    model = parallelize(copy.deepcopy(reference), tp=2, example_inputs=inputs)
    sharded = {n for n, size in sizes.items() if model.get_submodule(n).weight.numel() < size}
    if bm.rank() == 0:
        share = sum(sizes[n] for n in sharded) / max(sum(sizes.values()), 1)
        (shares / name).write_text(json.dumps(share))

    # Another batch and length than the plan was made on, with padding.
    others = {
        key: value[:1, :11] if value.dim() == 2 else value[:1] for key, value in inputs.items()
    }
    if "input_ids" in others:
        others["attention_mask"] = (torch.arange(11, device=bm.device()) < 9).long()[None]
    for given in (inputs, others):
        found, expected = (each(**given).logits for each in (model, reference))
        assert_close(found, expected, rtol=1e-4, atol=1e-4 * expected.abs().mean().item())
        for logits in (found, expected):
            torch.manual_seed(0)
            (logits * torch.randn_like(logits)).mean().backward()
    largest = max(
        p.grad.abs().max().item()
        for p in reference.parameters()
        if p.grad is not None and p.numel()
    )
    assert_same_gradients(model, reference, rtol=1e-3, atol=1e-5 * largest)

    if ALL[name]["experts"] and name not in NO_LINEAR_ATTENTION:
        outputs = [
            n for n in sizes if re.search(r"att(n|ention)\.(o|o_proj|out_proj|dense)$", n, re.I)
        ]
        assert set(outputs) <= sharded
        assert sharded


@pytest.mark.parametrize("entries", [zoo.ZOO, zoo.OTHERS], ids=["zoo", "others"])
def test_most_dense_models_have_most_of_their_blocks_sharded(entries, shares):
    dense = [name for name, entry in entries.items() if not entry["experts"]]
    found = {name: json.loads((shares / name).read_text()) for name in dense}
    low = {name: round(share, 2) for name, share in found.items() if share < 0.9}
    print(f"{len(dense) - len(low)} of {len(dense)} dense models are 90% sharded. Not: {low}")
    assert len(low) <= 0.1 * len(dense)
