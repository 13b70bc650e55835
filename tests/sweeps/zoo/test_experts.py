"""Every architecture of the two lists that has experts, at dp=2 and ep=2 on real processes."""

import copy
import re
import warnings

import pytest
import torch

import backendmap as bm
from backendmap.model import traversal
from backendmap.parallel import parallelize
from tests.support import zoo
from tests.support.oracle import assert_same_state
from tests.support.ranks import on_ranks
from tests.sweeps.zoo.test_zoo import ALL, MIXTURES

# By the names that transformers gives them, which backendmap does not read.
EXPERT_WEIGHT = re.compile(
    r"\.experts\.(?!router|bias$)|\.(in|out)put_linear\.weight|mlp\.(down|up)_embed"
)
RATE = 1e4
# Its experts are single neurons, in embeddings.
REFUSED = {"doge-sparse"}


@pytest.fixture(scope="module")
def shares(tmp_path_factory):
    return tmp_path_factory.mktemp("shares")


def step(model, batches):
    """Return each batch's logits, after a step of SGD on the mean of their losses."""
    outputs = [model(**inputs).logits for inputs in batches]
    for logits in outputs:
        torch.manual_seed(0)
        ((logits * torch.randn_like(logits)).mean() / len(batches)).backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return outputs


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", MIXTURES)
def test_outputs_and_gradients_are_those_of_one_process(name, shares):
    warnings.simplefilter("ignore")
    plain, inputs = zoo.build(ALL[name]), zoo.inputs_for(ALL[name])
    if name in REFUSED:
        (shares / name).write_text("0")
        with pytest.raises(ValueError, match="ep needs experts"):
            parallelize(plain, dp=2, ep=2, example_inputs=inputs)
        return
    model = parallelize(copy.deepcopy(plain), dp=2, ep=2, example_inputs=inputs)
    sizes = {n: p.numel() for n, p in plain.named_parameters() if EXPERT_WEIGHT.search(n)}
    sizes = {n: size for n, size in sizes.items() if ".shared_" not in n}
    placed = sum(size for n, size in sizes.items() if traversal.get_ref(model, n)._is_ep_sharded)
    if bm.rank() == 0:
        (shares / name).write_text(str(placed / sum(sizes.values())))

    # The second replica has another batch and length than the experts were found on, and padding.
    others = {key: value[:1, :11].flip(1) for key, value in inputs.items()}
    others["attention_mask"] = (torch.arange(11, device=bm.device()) < 9).long()[None]
    expected = step(plain, [inputs, others])[bm.rank()]
    (found,) = step(model, [(inputs, others)[bm.rank()]])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4 * expected.abs().mean().item())
    # The steps are long, so that a weight's rounding does not hide an error in its gradient.
    largest = max(
        p.grad.abs().max().item() for p in plain.parameters() if p.grad is not None and p.numel()
    )
    assert_same_state(model, plain, rtol=1e-3, atol=1e-5 * RATE * largest)


@pytest.mark.parametrize("entries", [zoo.ZOO, zoo.OTHERS], ids=["zoo", "others"])
def test_most_mixtures_have_most_of_their_experts_placed(entries, shares):
    found = {
        name: float((shares / name).read_text())
        for name in MIXTURES
        if name.removesuffix("-sparse") in entries
    }
    low = {name: round(share, 2) for name, share in found.items() if share < 0.9}
    print(f"{len(found) - len(low)} of {len(found)} have 90% of their experts placed. Not: {low}")
    assert len(low) <= 0.1 * len(found)
