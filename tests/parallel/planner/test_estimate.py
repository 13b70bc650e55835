"""`estimate` beside arithmetic, and beside what plain torch holds."""

import copy
import warnings
from functools import cache, partial

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap import adapters
from backendmap.parallel import estimate, parallelize
from tests.support import peaks
from tests.support.ranks import on_cpu_ranks

WIDTH, HIDDEN, DEPTH = 16, 48, 6
WEIGHTS = 4 * DEPTH * 2 * WIDTH * HIDDEN


class Stack(nn.Module):
    def __init__(self, widths=(HIDDEN,) * DEPTH):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, n, False), nn.GELU(), nn.Linear(n, WIDTH, False))
            for n in widths
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.sum()


def stack(rows=4096, **options):
    with torch.device("meta"):
        return estimate(Stack(), {"x": torch.empty(rows, WIDTH)}, **options)


def saved_bytes(model, batch):
    """Return the bytes that autograd saves in plain torch, without the weights."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(**batch)  # Alive, so that no address is used twice.
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    assert output is not None
    return sum(size for address, size in storages.items() if address not in weights)


def test_the_categories_add_up_and_a_foreach_step_holds_five_copies():
    found = stack(rows=1)
    assert (found.weights, found.gradients) == (WEIGHTS, WEIGHTS)
    assert (found.optimizer_state, found.buffers) == pytest.approx((2 * WEIGHTS, WEIGHTS), abs=8)
    parts = found.weights, found.gradients, found.optimizer_state, found.activations, found.buffers
    assert found.peak_bytes == sum(parts)
    assert str(found).startswith("184.4 kB at the peak: 36.9 kB of weights")


@pytest.mark.parametrize(
    ("optimizer", "state"),
    [
        (None, 0),
        (torch.optim.SGD, 0),
        (partial(torch.optim.SGD, momentum=0.9), 1),
        (partial(torch.optim.Adam, amsgrad=True, fused=True), 3),
    ],
)
def test_an_optimizers_state_is_its_own(optimizer, state):
    assert stack(rows=1, optimizer=optimizer).optimizer_state == pytest.approx(
        state * WEIGHTS, abs=8
    )


@pytest.mark.parametrize(
    ("options", "divisor"),
    [
        ({"tp": 4}, 4),
        ({"dp": 4}, 4),
        ({"dp": 4, "dp_replicate": 2}, 2),
        ({"tp": 2, "dp": 2, "pp": 2}, 8),
    ],
)
def test_a_rank_holds_its_share_of_the_weights(options, divisor):
    assert stack(**options).weights == WEIGHTS // divisor


def test_the_fullest_rank_has_the_longer_shards_and_the_padding():
    assert stack(tp=5).weights == 4 * DEPTH * 2 * WIDTH * 10
    assert stack(dp=5).weights == 4 * DEPTH * (10 * WIDTH + 4 * HIDDEN)


def test_mixed_precision_has_float32_masters_of_the_trained_weights_alone():
    model, batch = Stack().bfloat16(), {"x": torch.ones(2, WIDTH, dtype=torch.bfloat16)}
    model.layers[:3].requires_grad_(False)
    found = estimate(model, batch, precision="bf16-mixed")
    assert found.weights == WEIGHTS // 2 + WEIGHTS // 4
    assert found.optimizer_state == pytest.approx(WEIGHTS, abs=8)


@pytest.mark.parametrize("widths", [(HIDDEN,) * 12, (8, 48, 48, 48, 200, 48, 48, 8) * 2])
def test_the_activations_are_what_autograd_saves_and_one_layers_gradients(widths):
    model, batch = Stack(widths), {"x": torch.ones(512, WIDTH)}
    saved = saved_bytes(model, batch)
    assert saved <= estimate(model, batch).activations <= saved + 4 * 512 * (2 * WIDTH + HIDDEN)


def test_an_adapter_on_a_row_leaves_the_features_between_blocks_whole():
    model, rank = Stack(), 8
    adapters.add_lora(model, r=rank)
    # Each layer saves its input, two tensors of its share of the features, and two of LoRA's.
    saved = 4 * 4096 * DEPTH * (WIDTH + 2 * HIDDEN // 4 + 2 * rank)
    found = estimate(model, {"x": torch.empty(4096, WIDTH)}, tp=4).activations
    assert saved <= found <= saved + 4 * 4096 * (3 * WIDTH + HIDDEN)


def test_micro_batches_and_pipelines_hold_a_share_of_the_activations():
    layer = 4 * 4096 * (WIDTH + 2 * HIDDEN)

    def layers_held(**options):
        return round(stack(**options).activations / layer - 0.4)

    assert layers_held(microbatches=2) == DEPTH // 2
    # Of 3 layers and 6 micro-batches, 1F1B holds two on the first stage, and GPipe all.
    assert layers_held(pp=2, microbatches=6) == 3 * 2 // 6
    assert layers_held(pp=2, microbatches=6, schedule="gpipe") == 3


def test_a_checkpoint_leaves_each_layer_its_input_whoever_calls_it():
    class Checkpointed(Stack):
        def forward(self, x):
            for layer in self.layers:
                x = x + checkpoint(layer, x, use_reentrant=False)
            return x.sum()

    own = estimate(Checkpointed(), {"x": torch.empty(4096, WIDTH, device="meta")}).activations
    assert own == stack(activation_checkpointing=True).activations
    inputs = 4 * 4096 * DEPTH * WIDTH
    assert inputs + 4 * 4096 * 2 * HIDDEN < own <= inputs + 4 * 4096 * (3 * HIDDEN + 2 * WIDTH)


def test_each_link_carries_the_bytes_of_arithmetic():
    tokens = 4 * 4096 * WIDTH
    sent = stack(tp=2, dp=4, dp_replicate=2, pp=2, microbatches=2).link_bytes
    # The second stage all-reduces in both passes of 3 layers, and each sends the whole on 2 ranks.
    assert (sent["tp"], sent["pp"], sent["cp"], sent["ep"]) == (6 * tokens, tokens, 0, 0)
    # For each micro-batch: two gathers and a reduction on 2 ranks, then an all-reduce of a shard.
    assert (sent["dp"], sent["dp_replicate"]) == (2 * 3 * WEIGHTS // 8, 2 * WEIGHTS // 8)


@cache
def llama():
    return peaks.build("llama")


def test_a_ring_sends_keys_values_and_their_gradients_and_divides_the_activations():
    batch, keys = peaks.make_batch((2, 4096)), 4 * 2 * 4096 * 2 * 32
    found = estimate(llama(), batch, cp=4, attention="ring", device="cuda")
    assert found.link_bytes["cp"] == 6 * 3 * keys * 3 // 4 + 2 * found.weights * 3 // 4
    whole = estimate(llama(), batch, device="cuda").activations
    assert whole / 4 <= found.activations < whole / 3.8


def test_a_long_batch_on_a_large_model_needs_no_memory_and_no_dense_mask():
    sizes = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 4}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
    batches = (peaks.make_batch(shape) for shape in ((32, 8192), (256, 1024)))
    long, short = (estimate(model, batch, device="cuda").peak_bytes for batch in batches)
    assert long == pytest.approx(short, rel=1e-3)
    assert long > 4 * 32 * 8192 * 32000  # The logits, in float32.


def test_the_model_its_hooks_lists_and_the_generator_are_left_alone():
    model, seen = copy.deepcopy(llama()).eval(), []
    model.lm_head.register_forward_hook(lambda _, __, output: seen.append(output))
    before = copy.deepcopy(model.state_dict()), model.config.to_dict(), torch.get_rng_state()
    options = {"precision": "bf16-mixed", "activation_checkpointing": True}
    estimate(model, peaks.make_batch((2, 16)), cp=2, dp=2, **options)
    assert (seen, model.training, model.model.gradient_checkpointing) == ([], False, False)
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert model.config.to_dict() == before[1]
    assert torch.equal(torch.get_rng_state(), before[2])


def test_a_model_that_needs_its_batch_size_and_reads_its_data_is_estimated():
    class Rigid(Stack):
        def forward(self, x, keep):
            x = x.view(6, WIDTH)[keep]
            return super().forward(x if x.isfinite().all() else x * 1)

    batch = {"x": torch.ones(6, WIDTH), "keep": torch.arange(6) < 4}
    assert estimate(Rigid(), batch, dp=2).weights == WEIGHTS // 2


def test_a_batch_without_labels_is_warned_of():
    with pytest.warns(UserWarning, match="add the labels"):
        estimate(llama(), {"input_ids": torch.ones(1, 8, dtype=torch.long)})
    with warnings.catch_warnings(action="error"):
        stack()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tp": 0}, ValueError, "tp as an integer, 1 or more"),
        ({"dp": 4, "dp_replicate": 3}, ValueError, "divides dp=4"),
        ({"ep": 2}, ValueError, "pass, for example, dp=2, ep=2"),
        ({"dp": 2, "ep": 2}, ValueError, "ep needs experts"),
        ({"cp": 2}, ValueError, "cp_plan"),
        ({"sequence_parallel": True}, ValueError, "tp is 1"),
        ({"loss_parallel": "yes"}, TypeError, "True or False"),
        ({"precision": "bf16"}, ValueError, '"bf16-mixed"'),
        ({"microbatches": 5}, ValueError, "4 rows"),
        ({"pp": 2, "schedule": "2F2B"}, ValueError, "Unknown schedule"),
        ({"pp": 2, "schedule": "DualPipeV"}, ValueError, "Pass microbatches=4"),
        ({"pp": 20}, NotImplementedError, "Pass a smaller pp"),
        ({"optimizer": "adamw"}, TypeError, "a class such as torch.optim.AdamW"),
        ({"optimizer": torch.optim.LBFGS}, ValueError, "None to leave it out"),
    ],
)
def test_what_parallelize_would_refuse_is_refused_with_the_cure(options, error, message):
    with pytest.raises(error, match=message):
        stack(rows=4, **options)


def test_a_model_that_cannot_be_estimated_says_why():
    with pytest.raises(ValueError, match=r"does not train on example_inputs.*Pass a batch"):
        estimate(Stack(), {"x": torch.ones(2, 3)})
    with pytest.raises(ValueError, match=r"nn\.ModuleList"):
        estimate(nn.Linear(3, 3), {"input": torch.ones(2, 3)}, activation_checkpointing=True)


@pytest.mark.thorough
def test_a_model_of_peft_trains_its_adapters_alone():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(peaks.build("llama"), config)
    found = estimate(model, peaks.make_batch((2, 16)), tp=2, activation_checkpointing=True)
    assert found.optimizer_state == pytest.approx(2 * 4 * 6 * 2 * 4 * 64, abs=8)
    assert found.weights < 0.55 * sum(parameter.nbytes for parameter in model.parameters())
    assert isinstance(
        model.base_model.model.model.layers[0].self_attn.q_proj, peft.tuners.lora.Linear
    )


@pytest.mark.thorough
@on_cpu_ranks("hf", 2)
def test_one_rank_of_a_running_group_estimates_alone():
    model = parallelize(Stack(), tp=2)
    if bm.rank() == 1:
        assert stack(tp=4, dp=2, pp=2).weights == WEIGHTS // 16
        with pytest.raises(ValueError, match="already parallelized"):
            estimate(model, {"x": torch.ones(2, WIDTH)})
    model(torch.ones(2, WIDTH)).backward()
