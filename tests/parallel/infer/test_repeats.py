"""Equal layers are validated once, a layer that differs by itself, and the cost grows linearly."""

import itertools
import random
import sys
from collections import Counter
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from backendmap.parallel import infer_plan
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.resolve import resolve_plan

LAYERS, ODD, WIDTH = 5, 2, 16
INPUTS = {"x": torch.ones(2, 3, 8)}
PLAN = {"layers.*.up": "column", "layers.*.down": "row"}


class Layer(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8)

    def forward(self, x, *args):
        return x + self.down(self.inner(self.act(self.up(x)), *args))

    def inner(self, h):
        return h


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = self.step(index, layer, x)
        return x

    def step(self, index, layer, x):
        return layer(x)


@contextmanager
def counting_calls(*functions):
    """Count calls from outside. A counter in the model would make its layers differ."""
    names, counts = {f.__code__: f for f in functions}, Counter()

    def count(frame, event, _):
        if frame.f_code in names:
            counts[names[frame.f_code]] += 1

    before = sys.gettrace()
    sys.settrace(count)
    try:
        yield counts
    finally:
        sys.settrace(before)


def unsharded(model, inputs=INPUTS):
    rows = {block.row for block in resolve_plan(model, None, inputs, 2).bound_plan.blocks}
    return {i for i in range(len(model.layers)) if f"layers.{i}.down" not in rows}


def mix(h, when):
    return h.softmax(-1) if when else h


# Each odd layer differs only in training or on a rank, so the trace of all layers shows nothing.


def stack_of(cls, change=lambda layer, is_odd: None, stack=Stack):
    layers = [cls() for _ in range(LAYERS)]
    for index, layer in enumerate(layers):
        change(layer, index == ODD)
    return stack(layers)


class Flagged(Layer):
    flag = False

    def inner(self, h):
        return mix(h, self.training and self.flag)


class Configured(Layer):
    def inner(self, h):
        return mix(h, self.training and self.config.options["mix"][0])


class Indexed(Layer):
    def inner(self, h):
        return mix(h, self.training and self.layer_idx == ODD)


class Buffered(Layer):
    def inner(self, h):
        size = self.sizes.tolist()[self.training]
        return h * h.unflatten(-1, (-1, size)).softmax(-1).flatten(-2)


class Calling(Layer):
    def inner(self, h):
        return self.function(h, self.training)


class Subclass(Layer):
    def inner(self, h):
        return mix(h, self.training)


class Told(Layer):
    def inner(self, h, flag):
        return mix(h, self.training and bool(flag))


def by_attribute():
    return stack_of(Flagged, lambda layer, odd: setattr(layer, "flag", odd))


def by_config():
    def change(layer, odd):
        layer.config = SimpleNamespace(options={"mix": [odd]})

    return stack_of(Configured, change)


def by_slot():
    class Config:
        __slots__ = ("__dict__", "options")

    def change(layer, odd):
        layer.config = Config()
        layer.config.options = {"mix": [odd]}

    return stack_of(Configured, change)


def by_index():
    indices = itertools.count()
    return stack_of(Indexed, lambda layer, _: setattr(layer, "layer_idx", next(indices)))


def by_buffer():
    def change(layer, odd):
        layer.register_buffer("sizes", torch.tensor([1, WIDTH if odd else 1]))

    return stack_of(Buffered, change)


def by_closure():
    def change(layer, odd):
        layer.function = lambda h, training: mix(h, training and odd)

    return stack_of(Calling, change)


def by_default_argument():
    def change(layer, odd):
        layer.function = lambda h, training, odd=odd: mix(h, training and odd)

    return stack_of(Calling, change)


def by_partial():
    def function(odd, h, training):
        return mix(h, training and odd)

    return stack_of(Calling, lambda layer, odd: setattr(layer, "function", partial(function, odd)))


def by_hook():
    def change(layer, odd):
        layer.act.register_forward_hook(lambda act, _, h: mix(h, act.training and odd))

    return stack_of(Layer, change)


def by_class():
    return Stack([Subclass() if index == ODD else Layer() for index in range(LAYERS)])


def by_argument(convert=bool):
    class Telling(Stack):
        def step(self, index, layer, x):
            return layer(x, convert(index == ODD))

    return stack_of(Told, stack=Telling)


def by_tensor_argument():
    return by_argument(lambda odd: torch.tensor(+odd))


def by_attribute_that_the_parent_sets():
    class Setting(Stack):
        def step(self, index, layer, x):
            layer.flag = self.training and index == ODD
            return layer(x)

    return stack_of(Flagged, stack=Setting)


def by_shared_variable():
    state = {}

    class Reading(Layer):
        def inner(self, h):
            return mix(h, self.training and state["index"] == ODD)

    class Writing(Stack):
        def step(self, index, layer, x):
            state["index"] = index
            return layer(x)

    state["index"] = 0
    return stack_of(Reading, stack=Writing)


def by_global():
    scope = {"mix": mix, "index": 0, "__name__": "script"}
    exec(f"def function(h, training): return mix(h, training and index == {ODD})", scope)

    class Writing(Stack):
        def step(self, index, layer, x):
            scope["index"] = index
            return layer(x)

    return stack_of(
        Calling, lambda layer, _: setattr(layer, "function", scope["function"]), Writing
    )


def by_iterator():
    state = {"flags": None}

    class Drawing(Layer):
        def inner(self, h):
            return mix(h, next(state["flags"]) == ODD and self.training)

    class Starting(Stack):
        def forward(self, x):
            state["flags"] = itertools.count()
            return super().forward(x)

    return stack_of(Drawing, stack=Starting)


def by_random_number():
    generator = random.Random(1)
    number = [generator.random() for _ in range(LAYERS)][ODD]

    class Drawing(Layer):
        def inner(self, h):
            return mix(h, random.random() == number and self.training)

    class Seeding(Stack):
        def forward(self, x):
            random.seed(1)
            return super().forward(x)

    return stack_of(Drawing, stack=Seeding)


def by_a_consumer_of_its_features():
    class Tapping(Stack):
        def step(self, index, layer, x):
            return layer(x) + 0 * (layer.up(x).mean() if self.training and index == ODD else 0)

    return stack_of(Layer, stack=Tapping)


def by_a_consumer_of_its_weight():
    class Decaying(Stack):
        def step(self, index, layer, x):
            is_odd = self.training and index == ODD
            return layer(x) + 0 * (layer.up.weight.norm() if is_odd else 0)

    return stack_of(Layer, stack=Decaying)


def by_a_consumer_of_its_second_output():
    class Returning(Layer):
        def forward(self, x):
            h = self.up(x)
            return x + self.down(h), h

    class Unpacking(Stack):
        def step(self, index, layer, x):
            x, h = layer(x)
            return x + (h.mean() if self.training and index == ODD else 0)

    return stack_of(Returning, stack=Unpacking)


def by_a_consumer_of_what_it_notes():
    class Noting(Layer):
        def inner(self, h):
            self.noted = h.shape[-1] / 2
            return h

    class Scaling(Stack):
        def step(self, index, layer, x):
            return layer(x) * (layer.noted if index == ODD else 1)

    return stack_of(Noting, lambda layer, _: setattr(layer, "noted", WIDTH / 2), Scaling)


def by_a_size_that_is_wrong_on_a_rank():
    class Scaled(Layer):
        def inner(self, h):
            return h * (h.shape[-1] if self.flag else WIDTH)

    return stack_of(Scaled, lambda layer, odd: setattr(layer, "flag", odd))


ODD_ONES = [value for name, value in list(globals().items()) if name.startswith("by_")]


@pytest.mark.parametrize("make", ODD_ONES)
def test_one_odd_layer_among_equal_ones_is_not_sharded(make):
    assert ODD in unsharded(make())


@pytest.mark.thorough
@pytest.mark.parametrize("make", ODD_ONES)
def test_a_given_plan_is_refused_for_one_odd_layer(make):
    with pytest.raises(ValueError, match=rf"layers\.[{ODD}{ODD + 1}]\."):
        resolve_plan(make(), PLAN, INPUTS, 2)


@pytest.mark.parametrize("make", [by_attribute, by_hook, by_argument])
def test_the_layers_around_an_odd_one_are_sharded(make):
    assert unsharded(make()) == {ODD}


def test_a_plan_for_one_of_equal_layers_is_validated_on_that_layer():
    plan = {f"layers.{ODD}.up": "column", f"layers.{ODD}.down": "row"}
    assert len(resolve_plan(stack_of(Layer), plan, INPUTS, 2).bound_plan.blocks) == 1
    with pytest.raises(ValueError, match=rf"layers\.{ODD}\.down"):
        resolve_plan(stack_of(Subclass), plan, INPUTS, 2)


def test_equal_layers_that_mix_features_in_training_are_all_left_whole():
    assert unsharded(stack_of(Subclass)) == set(range(LAYERS))


def test_layers_without_a_residual_connection_pair_up_across_their_borders():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(6)))
    blocks = resolve_plan(model, None, INPUTS["x"], 2).bound_plan.blocks
    assert [block.layers for block in blocks] == [[f"{i}.0", f"{i + 1}.0"] for i in (0, 2, 4)]


def test_an_error_in_a_repeated_layer_is_reported():
    model = llama(LAYERS)
    model.model.layers[ODD].self_attn.layer_idx = 99
    with pytest.raises(ValueError, match="does not run on example_inputs: IndexError"):
        infer_plan(model, {"input_ids": torch.ones(2, 3, dtype=torch.long)})


def llama(layers):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 31}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes, **heads)
    return transformers.LlamaForCausalLM(config)


class MixByIndex:
    def __call__(self, attention, args, kwargs):
        attention.o_proj.register_forward_pre_hook(
            lambda _, given: mix(given[0], attention.training and attention.layer_idx == ODD)
        )


def test_the_index_of_a_library_layer_counts_if_a_hook_may_read_it():
    model = llama(LAYERS)
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(MixByIndex(), with_kwargs=True)
    replicated = resolve_plan(model, None, None, 2).bound_plan.replicated
    assert f"model.layers.{ODD}.self_attn.o_proj" in replicated


@pytest.mark.parametrize(
    ("make", "inputs", "forward", "modes"),
    [
        (lambda count: Stack(Layer() for _ in range(count)), INPUTS, Layer.forward, 2),
        (llama, None, modeling_llama.LlamaMLP.forward, 3),
    ],
)
def test_a_further_equal_layer_is_traced_once_and_never_replayed(make, inputs, forward, modes):
    found = []
    for layers in (4, 9):
        model = make(layers)
        with counting_calls(forward, Trace.__init__) as counts:
            resolved = resolve_plan(model, None, inputs, 2)
        assert not resolved.bound_plan.replicated
        assert set(resolved.calls.values()) == {1}
        assert resolved.calls.keys() == resolved.model_info.layers.keys()
        assert counts[Trace.__init__] == modes + 1
        found.append(counts[forward])
    assert found[1] - found[0] == 9 - 4


@pytest.mark.parametrize("saves", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_layers_of_different_widths_cost_in_proportion_to_their_number(saves, monkeypatch):
    if not saves:
        monkeypatch.setattr("backendmap.parallel.infer.tracer._LARGE", 0)
    found = []
    for layers in (3, 12):
        model = Stack(Layer(WIDTH + 2 * index) for index in range(layers))
        with counting_calls(Layer.forward) as counts:
            assert not unsharded(model)
        found.append(counts[Layer.forward])
    assert found[1] <= 12 / 3 * found[0]


def test_a_block_is_searched_for_in_the_model_if_its_parent_reads_its_heads():
    class Heads(Layer):
        def __init__(self, heads):
            super().__init__(4 * heads)
            self.heads = heads

        def inner(self, h, count):
            return h.unflatten(-1, (count, 4)).softmax(-1).flatten(-2) * self.heads**0

    class Counting(Stack):
        def step(self, index, layer, x):
            return layer(x, layer.heads)

    assert not unsharded(Counting(map(Heads, (2, 6, 10))))


def test_a_large_model_has_the_same_plan_when_its_results_reuse_memory(monkeypatch):
    expected = infer_plan(llama(2)).tp_plan
    monkeypatch.setattr("backendmap.parallel.infer.tracer._LARGE", 0)
    monkeypatch.setattr("backendmap.parallel.infer.result_memory._FEW_BYTES", 0)
    with counting_calls(Trace.__init__) as counts:
        assert infer_plan(llama(LAYERS)).tp_plan == expected
    # Three modes, all layers, and one for the gradients of the first layer's blocks.
    assert counts[Trace.__init__] == 5
