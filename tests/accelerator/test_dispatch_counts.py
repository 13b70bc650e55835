"""How often a layer of experts waits for the device under `ep`, and what it sends."""

import torch

import backendmap as bm
from tests.accelerator.test_counts import FLOAT, calls, traffic, waits
from tests.support.habits import sharded
from tests.support.mixtures import mixture, on_ep

TOKENS, WIDTH, TOP_K, INT = 12, 16, 3, 4
# Experts 0 to 2 are the first rank's. So 4 tokens need it alone, and 8 need both ranks.
CHOICES = [[0, 1, 2], [2, 3, 4], [5, 0, 1]] * 4


def experts_step(experts):
    hidden, weights = (
        torch.ones(TOKENS, width, device=bm.device(), requires_grad=True)
        for width in (WIDTH, TOP_K)
    )
    index = torch.tensor(CHOICES).to(bm.device())
    return lambda: experts(hidden, index, weights).sum().backward()


def qwen3(**layout):
    sizes = {"num_local_experts": 6, "num_experts_per_tok": TOP_K, "moe_intermediate_size": 8}
    plain = mixture("qwen3_moe", torch.float32, **sizes, experts_implementation="grouped_mm")
    return sharded(plain, **layout)


@on_ep(
    "hf dp=2 ep=2", thorough=("hf tp=2 ep=2", "hf cp=2 ep=2", "hf tp=2 dp=2 ep=4"), devices=["sim"]
)
def test_a_step_waits_once_for_each_layer_of_experts(layout):
    def step(model):
        model(ids, labels=ids).loss.backward()

    ids = (torch.arange(32) * 7 % 53).view(2, 16).to(bm.device())
    model = qwen3(**layout)
    others = {axis: size for axis, size in layout.items() if axis != "ep"}
    dense = sharded(mixture("qwen3", torch.float32), **others)
    for _ in range(2):
        step(model), step(dense)
    layers = model.config.num_hidden_layers
    # The check of the inputs may arrive in one of those waits.
    assert layers <= waits(step, model) <= waits(step, dense) + layers


@on_ep("hf dp=2 ep=2", devices=["sim"])
def test_a_token_is_sent_once_to_each_rank_that_has_any_of_its_experts(layout):
    step = experts_step(qwen3(**layout).model.layers[0].mlp.experts)
    step()
    sent, received = 4 + 2 * 8, 2 * (TOKENS, 8)[bm.rank()]
    # Tokens, indices and weights go, and results come back. Their gradients go the other way.
    rows = sent * (2 * WIDTH + 2 * TOP_K) + received * (2 * WIDTH + TOP_K)
    found = traffic(step)
    assert (found["all_to_all"], found["all_to_all_bytes"]) == (7, FLOAT * rows)


@on_ep("hf tp=2 ep=2", devices=["sim"])
def test_ranks_that_have_the_same_tokens_send_only_results(layout):
    step = experts_step(qwen3(**layout).model.layers[0].mlp.experts)
    step()
    sent, received = (4 + 2 * 8) // 2, (TOKENS, 8)[bm.rank()]
    # The results, and the gradients of the tokens and of the weights, are summed and gathered.
    features = FLOAT * (2 * WIDTH + TOP_K)
    expected = calls("all_to_all", 4, sent * (TOP_K + 1) * INT + received * features)
    assert traffic(step) == expected + calls("all_gather", 3, TOKENS // 2 * features)
