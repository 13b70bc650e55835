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
# With the lists' configs, these have no layer of experts.
SPARSE = {
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "flint": {"mlp_only_layers": [0]},
    "doge": {"is_moe": True, "num_experts": 16},
}
ALL |= {
    f"{name}-sparse": ALL[name] | {"config": ALL[name]["config"] | config, "experts": True}
    for name, config in SPARSE.items()
}
MIXTURES = [name for name, entry in ALL.items() if entry["experts"] and name not in SPARSE]
EXPERT_WEIGHTS = re.compile(r"experts\.|mlp\.(in|out)put_linear|mlp\.(down|up)_embed")
# The attention of one is made of experts, and that of the other has a mask that mixes its heads.
NO_LINEAR_ATTENTION = {"jetmoe", "doge-sparse"}


@pytest.fixture(scope="module")
def shares(tmp_path_factory):
    return tmp_path_factory.mktemp("shares")


def expert_share(model, reference):
    """The part of the experts' weights of which this rank holds little more than half."""
    sizes = {n: p.numel() for n, p in reference.named_parameters() if EXPERT_WEIGHTS.search(n)}
    halved = (size for n, size in sizes.items() if model.get_parameter(n).numel() < 0.6 * size)
    return sum(halved) / sum(sizes.values())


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
        if name in MIXTURES:
            (shares / f"{name}.experts").write_text(json.dumps(expert_share(model, reference)))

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


def test_most_mixtures_have_most_of_their_experts_sharded(shares):
    found = {name: json.loads((shares / f"{name}.experts").read_text()) for name in MIXTURES}
    low = {name: round(share, 2) for name, share in found.items() if share < 0.9}
    print(f"{len(found) - len(low)} of {len(found)} mixtures have 90% sharded experts. Not: {low}")
    assert len(low) <= 0.1 * len(found)
