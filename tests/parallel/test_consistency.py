"""The ranks of a replica stay on the same inputs, weights and RNG state."""

import itertools
import random
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel import digests, parallelize
from tests.support import handwritten, zoo
from tests.support.models import batch
from tests.support.pairs import assert_replicas_generate_alike, of_all, pair
from tests.support.ranks import on_ranks

DIFFERENT = "Ranks 0 and 1 were given different inputs"


class Timed(handwritten.Between):
    def forward(self, past_values, time=1.0):
        return super().forward(past_values * time)


@on_ranks("hf", 2)
def test_different_inputs_are_an_error():
    model, timed = pair(handwritten.model("flat"))[0], pair(Timed().to(bm.device()))[0]
    x = torch.randn(2, 2, 5, 24).to(bm.device())
    for call, *inputs in [
        (model, batch(bm.rank())),
        (model, batch(0)[: 1 + bm.rank()]),
        (timed, x[bm.rank()]),
        (timed, x[0], 1.0 + bm.rank()),
        (timed, x[0], bm.rank() == 1),
    ]:
        with pytest.raises(ValueError, match=DIFFERENT):
            call(*inputs)
    timed(x[0] * (1 + 1e-6 * bm.rank()))


@given(st.integers(0, 999), st.sampled_from([2, 50, 9999]), st.sampled_from([0, 1000]))
def test_floats_are_told_apart_whatever_their_offset_and_neighbours(seed, count, offset):
    generator = torch.Generator().manual_seed(seed)
    one = offset + torch.randn(count, generator=generator)
    other = one + 0.1 + torch.rand(count, generator=generator)
    large = 1e4 * torch.randn(99, generator=generator)
    first, rounded, second = (
        digests.input_digest([("a", large), ("b", x), ("c", torch.empty(0))])
        for x in (one, one * (1 + 2e-7), other)
    )
    assert digests.digests_match(first, rounded)
    assert not digests.digests_match(first, second)


@on_ranks("hf", 2)
def test_a_part_of_a_model_of_transformers_is_checked_too():
    model, plain = pair(zoo.build(zoo.ZOO["t5"], decoder_start_token_id=1))
    for call in (model.encoder, model.generate):
        with pytest.raises(ValueError, match=DIFFERENT):
            call(batch(0)[:, : 3 + bm.rank()])
    with pytest.raises(ValueError, match=DIFFERENT):
        model.generate(batch(0), max_new_tokens=2 + bm.rank())
    with pytest.raises(NotImplementedError, match="own heads alone"):
        model.encoder(batch(0), output_attentions=True)
    assert_close(model.encoder(batch(0))[0], plain.encoder(batch(0))[0])


@on_ranks("hf", 2)
@pytest.mark.parametrize("check_inputs", [True, False])
def test_sampling_agrees_from_a_filled_cache(check_inputs):
    model = pair(zoo.build(zoo.ZOO["llama"]), check_inputs=check_inputs)[0]
    cache = transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        model(batch(0)[:, :-1], past_key_values=cache)
    torch.manual_seed(bm.rank())
    options = {"do_sample": True, "max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0}
    assert torch.equal(*of_all(model.generate(batch(0), past_key_values=cache, **options)))


@on_ranks("hf", 2)
def test_a_static_cache_is_filled_in_chunks():
    options = {"cache_implementation": "static", "prefill_chunk_size": 2, "max_new_tokens": 3}
    pairs = pair(zoo.build(zoo.ZOO["llama"]))
    assert torch.equal(*(each.generate(batch(0), pad_token_id=0, **options) for each in pairs))


@on_ranks("hf", 2, devices=["cpu"])
def test_only_the_steps_after_the_chunks_are_compiled():
    model, _ = pair(zoo.build(zoo.ZOO["llama"]))
    config, lengths = transformers.CompileConfig(), []
    config._compile_all_devices = True

    def compiled(**inputs):
        lengths.append(inputs["input_ids"].shape[1])
        return model(**inputs)

    options = {"cache_implementation": "static", "prefill_chunk_size": 2, "compile_config": config}
    with mock.patch.object(torch, "compile", return_value=compiled):
        model.generate(batch(0), pad_token_id=0, min_new_tokens=3, max_new_tokens=3, **options)
    assert lengths == [1, 1]


@on_ranks("hf", 4)
@pytest.mark.parametrize(("name", "tp"), [("llama", 2), ("t5", 2), ("t5", 1)])
def test_replicas_generate_sequences_of_different_lengths(name, tp):
    assert_replicas_generate_alike(zoo.build(zoo.ZOO[name], decoder_start_token_id=1), tp)


class Chat(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = zoo.build(zoo.ZOO["llama"])

    def forward(self, ids):
        return self.lm(ids).logits

    def generate(self, ids, **options):
        return self.lm.generate(ids, max_new_tokens=2 + bm.rank(), pad_token_id=0, **options)


@on_ranks("hf", 2)
def test_a_replica_that_has_finished_generating_takes_no_idle_steps(tmp_path):
    model, plain = pair(Chat(), tp=1)
    for options in ({}, {"prefill_chunk_size": 2}):
        found, expected = (
            each.generate(batch(0), return_dict_in_generate=True, **options)
            for each in (model, plain)
        )
        assert torch.equal(found.sequences, expected.sequences)
        assert_close(*(e.past_key_values.layers[0].keys for e in (found, expected)))
    model.lm.save_pretrained(tmp_path)
    saved = type(plain.lm).from_pretrained(tmp_path).state_dict()
    assert_close(saved, plain.lm.state_dict(), check_device=False, check_dtype=False)
    assert "generate" not in vars(bm.convert(model, to="hf"))


class Noisy(handwritten.Between):
    """Draws as SpecAugment and LayerDrop do."""

    def forward(self, x):
        noise = random.gauss(0, 1) + numpy.random.randn() if self.training else 0
        return super().forward(x) + noise


@on_ranks("hf", 2)
def test_the_generators_of_python_and_numpy_follow_the_first_rank():
    torch.manual_seed(0)
    model, plain = pair(Noisy().to(bm.device()))
    x, outputs = torch.randn(3, 24).to(bm.device()), []
    for each, seed in ((model, bm.rank()), (plain, 0)):
        random.seed(seed)
        numpy.random.seed(seed)
        # Each now has a spare value from its pair.
        random.gauss(0, 1), numpy.random.randn()
        outputs.append([each(x), each(x)])
    assert_close(*outputs)


def initialized_as_shards(seed):
    with torch.device("meta"):
        model = handwritten.Between(hidden=12)
    model = parallelize(model, tp=2).to_empty(device=bm.device())
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape))
    return model


@on_ranks("hf", 2)
def test_weights_that_were_initialized_as_shards_are_noticed():
    x = torch.ones(3, 24, device=bm.device())
    with pytest.warns(match="Every rank's shard of the weights is the same"):
        initialized_as_shards(0)(x)
    model = initialized_as_shards(bm.rank())
    for _ in range(2):
        with pytest.raises(ValueError, match="differ in replicated weights"):
            model(x)
    torch.manual_seed(0)
    plain = handwritten.Between(hidden=12).to(bm.device())
    bm.load_full_state_dict(model, plain.state_dict())
    assert_close(model(x), plain(x))


@on_ranks("hf", 2)
def test_the_ranks_of_a_replica_run_out_of_time_together():
    model = pair(zoo.build(zoo.ZOO["llama"]))[0]
    # Only rank 1's clock runs, and by an hour at each reading.
    clock = SimpleNamespace(time=itertools.count(0, 3600 * bm.rank()).__next__)
    with mock.patch("transformers.generation.stopping_criteria.time", clock):
        tokens = model.generate(batch(0), max_time=1.0, max_new_tokens=5, pad_token_id=0)
    assert tokens.shape[1] == batch(0).shape[1] + 1


@on_ranks("template", 2)
def test_a_plugins_replica_takes_idle_steps_and_refuses_what_they_would_spoil():
    model, plain = pair(Chat(), tp=1)
    found, expected = (e.generate(batch(0), return_dict_in_generate=True) for e in (model, plain))
    assert torch.equal(found.sequences, expected.sequences)
    assert found.keys() == {"sequences"} < expected.keys()
    for name, value in [
        ("assistant_model", plain.lm),
        ("prefill_chunk_size", 2),
        ("past_key_values", transformers.DynamicCache()),
    ]:
        with pytest.raises(ValueError, match=f"cannot take {name} with dp=2"):
            model.generate(batch(0), **{name: value if bm.rank() else None})
