"""The rows of trainable tokens mean nothing without their ids, which no tensor holds."""

import pytest
import torch

import backendmap as bm
from backendmap import adapters, checkpoint
from tests.support.habits import llama


def adapted(*ids):
    return adapters.add_lora(llama(), "q_proj", trainable_token_indices=list(ids))


def test_the_rows_go_only_to_the_same_ids(tmp_path):
    model, name = adapted(1, 5), "model.embed_tokens.trainable_tokens_delta"
    bm.write(model, name, torch.ones_like(bm.read(model, name)))
    checkpoint.save(tmp_path, model)
    with pytest.raises(ValueError, match=r"are \[5, 1\], and were \[1, 5\]"):
        checkpoint.load(tmp_path, adapted(5, 1))
    with pytest.raises(ValueError, match="trainable tokens"):
        bm.transfer(model, adapted(5, 1))
    checkpoint.load(tmp_path, loaded := adapted(1, 5))
    assert bm.read(loaded, name).eq(1).all()
