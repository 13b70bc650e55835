"""Context parallelism's attention on an accelerator: its kernels, its memory and its waits."""

import math
import warnings
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import backendmap as bm
from backendmap.integrations.transformers import masks
from backendmap.parallel.context.attention import kernel_choice, kernels
from backendmap.parallel.context.attention.args import Tile
from tests.parallel.context.test_attention import QKV, attend, check, mask_of, qkv
from tests.parallel.context.test_decoders import padded
from tests.parallel.context.test_eager_attention import build
from tests.support import simdevice, zoo
from tests.support.ranks import on_ranks
from tests.support.sequences import Call, ids_of, split

on_sim = on_ranks("hf", 2, devices=["sim"])
aten = torch.ops.aten


@pytest.mark.parametrize("cls", [kernels.Flash, kernels.MemoryEfficient, kernels.Overrideable])
def test_the_calls_of_each_kernel_fit_torchs_signatures(cls):
    q, k = (torch.empty(2, heads, 9, 16, dtype=torch.half, device="meta") for heads in (4, 2))
    tile = Tile((), (), (0, 0), True, q.new_empty(2, 1, 1, 9) if cls.takes_bias else None)
    out, lse = cls(0.25).forward(q, k, k, tile)
    backward = partial(cls(0.25).backward, (out, q, k, k, out, lse), tile)
    if cls is kernels.Overrideable and torch.__version__ < "2.12":
        # It has no meta kernel there. The dispatcher says so only if the arguments fit.
        with pytest.raises(NotImplementedError, match="operator for privateuse1 backends"):
            backward()
        return
    gradients = backward()
    assert [each.shape for each in (out, lse, *gradients)] == [
        *(q.shape, q.shape[:3], q.shape, k.shape, k.shape)
    ]


@pytest.mark.gpu
@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "has_bias", "expected"),
    [
        (torch.bfloat16, False, kernels.Flash),
        (torch.bfloat16, True, kernels.MemoryEfficient),
        (torch.half, True, kernels.MemoryEfficient),
        (torch.float32, False, kernels.MemoryEfficient),
    ],
)
def test_cuda_does_not_fall_back_to_unfused_attention(dtype, has_bias, expected):
    q, k = (torch.ones(2, heads, 9, 64, dtype=dtype, device="cuda") for heads in (4, 2))
    assert kernel_choice._find_kernel(q, k, k, has_bias=has_bias) is expected


@contextmanager
def kernel_of_the_device(base):
    """Define the operator as a device's package would. Yield the tiles' lengths that it gets."""
    lengths = []

    def forward(q, k, v, bias=None, dropout=0.0, causal=False, debug=False, *, scale=None):
        lengths.append(q.shape[2])
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, dropout, causal, attn_mask=bias, scale=scale
        )
        return out, base and lse / math.log(base), None, None, 0, 0, None, None, None

    def backward(grad, q, k, v, bias, _, out, lse, *rest, scale=None):
        options = {"attn_mask": bias, "scale": scale}
        return *aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, lse * math.log(base), *rest[4:6], **options
        ), None

    kernel_choice._is_correct.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        name = "_scaled_dot_product_fused_attention_overrideable"
        library.impl(name, forward, "PrivateUse1")
        library.impl(f"{name}_backward", backward, "PrivateUse1")
        yield lengths
    kernel_choice._is_correct.cache_clear()


def check_with_and_without_masks():
    check(*qkv(), is_causal=True)
    for kind in ("left padding", "very negative", "nothing seen"):
        check(*qkv(), mask=mask_of(kind))


@on_sim
def test_a_device_without_a_kernel_gives_torchs_numbers():
    check_with_and_without_masks()


@on_sim
def test_a_devices_own_kernel_computes_every_tile():
    with kernel_of_the_device(math.e), warnings.catch_warnings():
        warnings.filterwarnings("error", "The attention kernel")
        check_with_and_without_masks()
        with patch.object(kernels.Kernel, "forward", side_effect=AssertionError):
            check_with_and_without_masks()


@on_sim
def test_a_kernel_whose_logarithm_has_another_base_is_passed_over():
    with kernel_of_the_device(2) as lengths:
        with pytest.warns(UserWarning, match="does not give the log-sum-exp"):
            check_with_and_without_masks()
        lengths.clear()
        check_with_and_without_masks()
        assert not lengths


@on_sim
def test_a_kernel_that_returns_no_logarithm_is_passed_over():
    with kernel_of_the_device(None) as lengths:
        check_with_and_without_masks()
        assert len(lengths) == 2  # The samples, without a bias and with one.


@on_sim
def test_unfused_attention_holds_a_bounded_number_of_scores():
    heads, length, limit = 6, 512, 1 << 16
    inputs = [x.requires_grad_() for x in qkv(heads, 2, length, length, dtype=torch.float32)]
    model = split(Call(partial(attend, is_causal=True)), QKV, attention="ring")
    with patch.object(kernels, "MAX_SCORES", limit):
        simdevice.reset()
        before = simdevice.counts()["bytes_held"]
        model(*inputs).sum().backward()
    # A few tiles and copies of the inputs. This rank's scores alone are 24 times the limit.
    assert simdevice.counts()["peak_bytes"] - before < 4 * (4 * limit + 8 * inputs[0].numel())


@on_sim
def test_dropout_uses_the_devices_generator_in_both_passes():
    eye = torch.eye(40, dtype=torch.float64, device=bm.device()).repeat(1, 2, 1, 1)
    model = split(Call(partial(attend, dropout_p=0.25)), QKV, attention="ring")
    v = eye.clone().requires_grad_()
    weights = model(0 * eye, 0 * eye, v)
    weights.sum().backward()
    assert_close(v.grad[..., 0], weights.detach().sum(2))
    assert len((weights > 0).flatten(0, 2).unique(dim=0)) == 80
    assert not torch.equal(model(0 * eye, 0 * eye, eye), weights)


def waits_of(model, *args, **kwargs):
    for _ in range(2):
        simdevice.reset()
        out = model(*args, **kwargs)
        getattr(out, "logits", out).sum().backward()
    return simdevice.counts()["host_syncs"]


@on_sim
@pytest.mark.parametrize(
    ("options", "more"),
    [({"dropout_p": 0.1}, 0), ({"mask": "window"}, 0), ({"mask": "very negative"}, 1)],
)
def test_attention_waits_only_for_an_additive_mask(options, more):
    options = {name: mask_of(value) if name == "mask" else value for name, value in options.items()}
    model = split(Call(partial(attend, **options)), QKV, check_inputs=False)
    assert waits_of(model, *(x.requires_grad_() for x in qkv())) == more


@on_sim
@pytest.mark.parametrize("window", [None, 4])
def test_padding_and_windows_add_no_wait_and_packing_one(window):
    plain = zoo.build((zoo.ZOO | zoo.OTHERS)["mistral"], sliding_window=window)
    model, ids = split(plain, check_inputs=False), ids_of(2)
    positions = torch.cat([torch.arange(length) for length in (3, 9, 5)])[None].to(ids.device)
    padding = torch.ones_like(ids)
    padding[0, :5] = padding[1, -3:] = 0
    for inputs, more in (({"attention_mask": padding}, 0), ({"position_ids": positions}, 1)):
        inputs |= {"input_ids": ids, "use_cache": False}
        assert_close(model(**inputs).logits, plain(**inputs).logits)
        assert waits_of(model, **inputs) <= waits_of(plain, **inputs) + more


@on_sim
@pytest.mark.parametrize("name", ["gemma2", pytest.param("bloom", marks=pytest.mark.thorough)])
def test_a_soft_cap_and_alibi_add_no_wait_and_padding_a_few_to_a_step(name):
    plain = build(name, num_hidden_layers=4)
    model, inputs = split(plain, check_inputs=False), padded() | {"labels": None}
    assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert waits_of(model, ids_of(2)) <= waits_of(plain, ids_of(2))
    assert waits_of(model, **inputs) <= waits_of(plain, **inputs) + 3


@given(st.data())
def test_a_window_that_the_host_calls_uniform_is_so(data):
    from transformers import masking_utils as utils

    queries, keys, reach, offset = (data.draw(st.integers(1, 9)) for _ in range(4))
    functions = [
        utils.causal_mask_function,
        utils.bidirectional_mask_function,
        utils.sliding_window_causal_mask_function(reach),
        utils.sliding_window_bidirectional_mask_function(reach),
    ]
    padding = data.draw(st.none() | st.lists(st.booleans(), min_size=keys, max_size=keys))
    options = {
        "mask_function": data.draw(st.sampled_from(functions)),
        "attention_mask": padding and torch.tensor([padding, [True] * keys]),
        "allow_is_causal_skip": False,
    } | {"batch_size": 2, "q_length": queries, "kv_length": keys, "q_offset": offset - 1}
    rows, columns = (range(n)[data.draw(st.integers(0, n - 1)) :][:reach] for n in (queries, keys))
    window = utils.sdpa_mask(**options)[:, 0, rows][:, :, columns]
    found = masks._band_uniformity(utils.sdpa_mask, options)(rows, columns)
    assert found == (True if window.all() else None if window.any() else False)


def test_another_mask_is_not_taken_for_a_band():
    from transformers import masking_utils as utils

    chunked = utils.chunked_causal_mask_function(4, torch.zeros(1, dtype=torch.long))
    assert not masks._is_band(chunked)
    assert not masks._is_band(utils.or_masks(utils.causal_mask_function, chunked))
