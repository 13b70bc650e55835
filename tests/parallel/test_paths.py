"""Replicas that take different paths through a sharded model, and passes that fail."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap.distributed import exec_order
from tests.support import models
from tests.support.habits import (
    assert_steps_alike,
    backward_alike,
    llama,
    lm_loss,
    next_token_loss,
    on_layouts,
    sgd,
    sharded,
)
from tests.support.models import batch
from tests.support.oracle import assert_same_state

HINT = "find_unused_parameters=True"


class Routed(nn.Module):
    """Runs the layers, experts and head that each call names."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 7)
        self.layers = nn.ModuleList(models.Layer() for _ in range(3))
        self.layers[2].up = Experts()
        self.heads = nn.ModuleDict({name: nn.Linear(7, 13) for name in "abc"})
        self.scale = nn.Parameter(torch.tensor(0.7))

    def forward(self, ids, layers=(0, 1, 2), expert=0, head="a", recompute=False):
        x, self.layers[2].up.chosen = self.embed(ids), expert
        for layer in (self.layers[index] for index in layers):
            x = checkpoint(layer, x, use_reentrant=False) if recompute else layer(x)
        return self.heads[head](x) * (self.scale if head == "a" else 1)


class Experts(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(7, 11) for _ in range(3))

    def forward(self, x):
        return self[self.chosen](x)


def routed():
    torch.manual_seed(0)
    return Routed().to(bm.device(), torch.float64)


def on_paths(*paths):
    return lambda model, ids, replica: next_token_loss(model(ids, **paths[replica]), ids)


PATHS = [
    ({"layers": (1, 2)}, {"layers": (0, 2)}, {}),
    ({"layers": ()}, {}, {"layers": (2,)}),
    ({"layers": (2, 1, 0)}, {"layers": (0, 0, 1)}, {"layers": (1, 0, 1, 2)}),
    ({"expert": 0}, {"expert": 1}, {"expert": 1}),
    ({"head": "a"}, {"head": "b"}, {"head": "b"}),
    ({"layers": (0, 2), "recompute": True}, {"layers": (1,), "recompute": True}, {}),
]


@on_layouts({"dp": 3})
def test_replicas_on_different_paths_train_as_one_process(layout):
    plain = routed()
    model = sharded(plain, **layout, find_unused_parameters=True)
    optimizers = sgd(model, plain)
    for paths in PATHS:
        assert_steps_alike(model, plain, on_paths(*paths), optimizers, steps=1)
    for paths in PATHS:  # Accumulated, and then clipped.
        backward_alike(model, plain, loss=on_paths(*paths))
    assert_close(bm.clip_grad_norm_(model, 1), nn.utils.clip_grad_norm_(plain.parameters(), 1))
    assert_steps_alike(model, plain, on_paths(*PATHS[0]), optimizers, steps=1)


@on_layouts("dp")
def test_by_default_different_paths_raise_and_leave_nothing_behind(layout):
    plain = routed()
    model = sharded(plain, **layout)
    for paths, name in ((PATHS[0], r"layers\.0"), (PATHS[1], r"layers\.0"), (PATHS[4], "heads")):
        with pytest.raises(RuntimeError, match=f"{name}.*{HINT}"):
            on_paths(*paths)(model, batch(0), bm.rank()).backward()
        model.zero_grad()
        assert_same_state(model, plain)
    shared = {"layers": (2, 0, 0), "head": "b", "expert": 2}
    assert_steps_alike(model, plain, on_paths(shared, shared))


def opt():
    config = transformers.OPTConfig(
        vocab_size=53, hidden_size=24, word_embed_proj_dim=24, ffn_dim=29, num_hidden_layers=2,
        num_attention_heads=3, layerdrop=0.5, dropout=0,
    )  # fmt: skip
    return transformers.OPTForCausalLM(config)


def dropping_a_layer(model, ids, replica):
    torch.manual_seed(next(seed for seed in range(99) if dropped(seed) == [replica]))
    return lm_loss(model, ids)


def dropped(seed):
    torch.manual_seed(seed)
    return [layer for layer in range(2) if torch.rand([]) < 0.5]


def llava():
    small = {"hidden_size": 24, "intermediate_size": 29, "num_attention_heads": 3}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **small, num_hidden_layers=2, image_size=4, patch_size=4
        ),
        text_config=transformers.LlamaConfig(**small, num_hidden_layers=2, vocab_size=53),
        image_token_index=52,
    )
    return transformers.LlavaForConditionalGeneration(config)


def with_one_image(model, ids, replica):
    if replica:
        return lm_loss(model, ids)
    ids = ids.clone()
    ids[0, 0] = 52
    pixels = torch.arange(48, dtype=torch.float64, device=ids.device).view(1, 3, 4, 4).sin()
    return next_token_loss(model(ids, pixel_values=pixels).logits, ids)


@on_layouts("dp")
@pytest.mark.parametrize(("build", "loss"), [(opt, dropping_a_layer), (llava, with_one_image)])
def test_layerdrop_and_a_batch_without_an_image(layout, build, loss):
    torch.manual_seed(0)
    plain = build().to(bm.device(), torch.float64).train()
    with pytest.raises(RuntimeError, match=rf"model\..*{HINT}"):
        loss(sharded(plain, **layout), batch(0), bm.rank())
    assert_steps_alike(sharded(plain, **layout, find_unused_parameters=True), plain, loss)


@on_layouts({"tp": 2, "dp": 2})
def test_tensor_parallel_replicas_take_different_paths(layout):
    torch.manual_seed(0)
    plain = opt().to(bm.device(), torch.float64).train()
    model = sharded(plain, **layout, find_unused_parameters=True)
    assert_steps_alike(model, plain, dropping_a_layer)


@on_layouts("dp")
def test_any_module_may_be_called_first(layout):
    def in_parts(model, ids, _):
        hidden = model.model(ids).last_hidden_state
        return next_token_loss(model.lm_head(model.model.layers[1].mlp(hidden)), ids)

    plain = llama()
    assert_steps_alike(sharded(plain, **layout), plain, in_parts)


@on_layouts("dp")
def test_a_replica_that_makes_another_pass_than_the_others_raises(layout):
    model = sharded(routed(), **layout, find_unused_parameters=True)
    loss = model(batch(0)).sum()
    with pytest.raises(RuntimeError, match="same forward and backward passes"):
        loss.backward() if bm.rank() else model(batch(0))


@on_layouts("tp", "dp")
def test_a_retry_after_a_failure_on_all_ranks_gives_the_right_weights(layout):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    def in_backward(module, args, output):
        output.register_hook(out_of_memory)

    plain = llama()
    model = sharded(plain, **layout)
    optimizers = sgd(model, plain)
    for name in ("model.layers.0.mlp.up_proj", "model.embed_tokens", "lm_head"):
        for hook, zeroed in (
            (out_of_memory, model),
            (in_backward, model),
            (in_backward, optimizers[0]),
        ):
            lm_loss(model, batch(5)).backward()
            handle = model.get_submodule(name).register_forward_hook(hook)
            with handle, pytest.raises(torch.OutOfMemoryError):
                lm_loss(model, batch(6)).backward()
            zeroed.zero_grad(set_to_none=zeroed is model)
            assert_steps_alike(model, plain, optimizers=optimizers, steps=1)


@on_layouts("dp")
def test_a_layer_that_is_recomputed_twice_keeps_both_gradients(layout):
    def twice(model, ids, _):
        x = model.embed(ids)
        for _ in range(2):
            x = checkpoint(model.layers[0], x, use_reentrant=True)
        return next_token_loss(model.heads["a"](x), ids)

    plain = routed()
    assert_steps_alike(sharded(plain, **layout), plain, twice)


@on_layouts("dp")
def test_a_pass_like_the_last_is_compared_only_at_its_start_and_its_end(layout):
    model = sharded(routed(), **layout)
    model(batch(0)).sum().backward()
    with mock.patch.object(exec_order, "compare_calls", wraps=exec_order.compare_calls) as compare:
        model(batch(1)).sum().backward()
    assert compare.call_count == 2 * 2


@on_layouts("dp")
@pytest.mark.parametrize("paths", PATHS[:5], ids=["layers", "none", "order", "experts", "heads"])
def test_replicas_leave_the_order_of_their_earlier_steps(layout, paths):
    def after_usual_steps():
        plain = routed()
        model = sharded(plain, **layout)
        assert_steps_alike(model, plain, on_paths({}, {}))
        return model, plain

    for path in paths[:2]:
        assert_steps_alike(*after_usual_steps(), on_paths(path, path))
    model, plain = after_usual_steps()
    if "expert" in paths[0] and bm.detect(model) == "bmt":  # They are inside one Block.
        assert_steps_alike(model, plain, on_paths(*paths))
        return assert_steps_alike(*after_usual_steps(), on_paths({"expert": 1}, {"expert": 2}))
    with pytest.raises(RuntimeError, match=rf"(layers\.\d|heads\.).*{HINT}"):
        on_paths(*paths)(model, batch(0), bm.rank()).backward()
    model.zero_grad()
    assert_steps_alike(model, plain, on_paths({}, {}))


@on_layouts("dp")
@pytest.mark.parametrize("in_backward", [False, True])
def test_the_ranks_may_run_out_of_memory_in_different_layers(layout, in_backward):
    def fail(*_):
        raise torch.OutOfMemoryError

    plain = routed()
    model = sharded(plain, **layout)
    assert_steps_alike(model, plain, on_paths({}, {}))
    hook = (lambda _, __, output: output.register_hook(fail) and None) if in_backward else fail
    handle = model.layers[2 * bm.rank()].up.register_forward_hook(hook)
    with handle, pytest.raises(torch.OutOfMemoryError):
        model(batch(0)).sum().backward()
    model.zero_grad()
    assert_steps_alike(model, plain, on_paths({}, {}))


@on_layouts("dp")
def test_zero_grad_reshards_after_a_failed_pass_that_another_thread_has_dropped(layout):
    def fail(_):
        # A device's thread may hold the pass for longer than the one that gets the error.
        held.append(exec_order._passes.callback())
        raise torch.OutOfMemoryError

    plain, held = routed(), []
    model = sharded(plain, **layout)
    hook = model.layers[2].up.register_forward_hook(lambda *a: a[2].register_hook(fail) and None)
    with hook, pytest.raises(torch.OutOfMemoryError):
        model(batch(0)).sum().backward()
    with ThreadPoolExecutor() as thread:
        thread.submit(held.clear)
    model.zero_grad()
    assert_steps_alike(model, plain, on_paths({}, {}))


@on_layouts("dp", backends=["hf"])
def test_each_replica_calls_the_head_on_its_own_number_of_chunks(layout):
    def chunked(model, ids, replica):
        chunks = model.model(ids).last_hidden_state.chunk(2 + replica)
        return next_token_loss(torch.cat([model.lm_head(chunk) for chunk in chunks]), ids)

    plain = llama()
    model = sharded(plain, **layout)
    assert_steps_alike(model, plain, chunked)
    with torch.no_grad():
        assert_close(*(chunked(each, batch(0), bm.rank()) for each in (model, plain)))
        for parameter in (*model.parameters(), *plain.parameters()):
            parameter.data.mul_(2)
        hidden = torch.ones(24, dtype=torch.float64, device=bm.device())
        assert_close(model.lm_head(hidden), plain.lm_head(hidden))
