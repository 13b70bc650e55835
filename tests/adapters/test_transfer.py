"""Each kind of adapter, merged on its way to another model, against PEFT in one process."""

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from tests.adapters import with_peft
from tests.adapters.test_sharded_options import CLOSE, assert_same_logits, by_peft
from tests.adapters.with_peft import CASES, llama
from tests.support import transfers
from tests.support.planning import parallelize
from tests.support.trainers import on_layouts

UNTIED = ("dora", "untied")
pytestmark = pytest.mark.filterwarnings("ignore:The config ties")


def load_all(model, folder, cases):
    plains = {case: by_peft(llama(), folder / case, **CASES[case]) for case in cases}
    for case in cases:
        adapters.load(model, folder / case, case)
    return plains


def blank(case):
    return transfers.other(llama(tie_word_embeddings=case not in UNTIED))


def assert_streams(model, plain, case):
    tensors, target = dict(bm.iter_state_dict(model)), blank(case)
    assert tensors.keys() == dict(target.named_parameters()).keys()
    target.load_state_dict(tensors, strict=False)
    with_peft.assert_same_logits(target, plain)


@pytest.mark.parametrize("case", CASES)
def test_in_one_process(case, tmp_path):
    plain = with_peft.make(llama(), tmp_path, **CASES[case])
    model = adapters.load(llama(), tmp_path)
    bm.transfer(model, target := blank(case), merge_adapters=True)
    with_peft.assert_same_logits(target, plain)
    assert_streams(model, plain, case)
    with_peft.assert_same_logits(model, plain)
    if case in UNTIED:
        with pytest.raises(ValueError, match="tied in the target"):
            bm.transfer(model, llama(), merge_adapters=True)


@on_layouts([], ["tp3", "dp2", "pp2", "tp2-dp2"])
def test_the_active_one_goes_to_another_layout_and_generates_alike(layout, tmp_path):
    model = parallelize(llama(), **layout)
    other = {"dp" if "tp" in layout else "tp": bm.world_size()}
    ids, options = torch.tensor([with_peft.TOKENS], device=bm.device()), {"max_new_tokens": 4}
    for case, plain in load_all(model, tmp_path, CASES).items():
        adapters.set_adapter(model, case)
        bm.transfer(model, target := parallelize(blank(case), **other), merge_adapters=True)
        assert_same_logits(target, plain)
        assert_streams(model, plain, case)
        if "pp" not in layout:
            assert_close(model.generate(ids, **options), plain.generate(ids, **options), **CLOSE)
