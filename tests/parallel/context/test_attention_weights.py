"""Edge cases of attention: hooks on its weights, rows that see no key, and subclasses."""

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from tests.parallel.context.test_attention import QKV, qkv
from tests.parallel.context.test_decoders import assert_same_loss, padded
from tests.parallel.context.test_eager_attention import build, without_pairs
from tests.support.oracle import assert_same_gradients
from tests.support.ranks import on_ranks
from tests.support.sequences import Call, split


@on_ranks("hf", 2)
def test_a_hook_on_used_weights_that_need_a_gradient_is_not_skipped():
    def attend(q, k, v):
        out = (weights := (q @ k.mT).softmax(-1)) @ v
        if weights.requires_grad:
            weights.register_hook(lambda gradient: 3 * gradient)
        return out

    model = split(Call(attend, 4), QKV)
    with without_pairs():
        with pytest.raises(NotImplementedError, match=r"Call register_hook\(\) before"):
            model(*qkv(6, 6))
        model.requires_grad_(False)(*qkv(6, 6))


@on_ranks("hf", 2)
@pytest.mark.thorough
@pytest.mark.parametrize("attention", ["ring", "ulysses"])
def test_left_padding_under_falcons_alibi_has_the_gradients_of_the_math_kernel(attention):
    plain, inputs = build("falcon", alibi=True), padded()
    model = split(plain, attention=attention)
    with sdpa_kernel(SDPBackend.MATH):
        (expected := plain(**inputs).loss).backward()
    (found := model(**inputs).loss).backward()
    assert_close(found, expected)
    assert_same_gradients(model, plain, rtol=1e-4, atol=1e-5)


@on_ranks("hf", 2)
@pytest.mark.thorough
@pytest.mark.parametrize("layers", [1, 2])
def test_a_subclass_of_an_attention_keeps_its_soft_cap(layers):
    plain = build("gemma2", num_hidden_layers=2)

    class Mine(type(plain.model.layers[0].self_attn)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    plain._supports_sdpa = plain.model._supports_sdpa = True  # As in earlier transformers.
    for layer in plain.model.layers[:layers]:
        layer.self_attn.__class__ = Mine
    assert_same_loss(split(plain), plain, **padded())
