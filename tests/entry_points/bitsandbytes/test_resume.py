"""A quantised base is the same after a checkpoint as before it."""

import pytest
from torch.testing import assert_close

import backendmap as bm
from backendmap import checkpoint
from tests.entry_points.bitsandbytes.test_qlora import DOUBLE_QUANT, quantized, store

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.filterwarnings("ignore::backendmap.LossyWriteWarning"),
]


def test_a_load_does_not_quantise_a_weights_own_values_again(tmp_path):
    store(tmp_path / "base")
    before = bm.full_state_dict(model := quantized(tmp_path / "base", bits=DOUBLE_QUANT))
    checkpoint.save(tmp_path / "run", model)
    checkpoint.load(tmp_path / "run", model)
    assert_close(bm.full_state_dict(model), before, rtol=0, atol=0)
