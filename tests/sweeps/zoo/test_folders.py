"""Each architecture's folder, in each layout, against transformers' own `from_pretrained`."""

import pytest
import torch
from torch.testing import assert_close

from backendmap import checkpoint
from backendmap.integrations.transformers import from_pretrained
from tests.support import folders, saved, zoo

ENTRIES = zoo.ZOO | zoo.OTHERS


def assert_both_give(folder, entry, expected):
    checkpoint.load(folder, model := zoo.build(entry))
    for each in (model, from_pretrained(folder, model_class=type(model))):
        assert_close(each.state_dict(), expected.state_dict(), **folders.EXACT)


@pytest.mark.parametrize("name", ENTRIES)
def test_a_folder_gives_the_weights_of_transformers(tmp_path, name):
    source = saved.scrambled(zoo.build(entry := ENTRIES[name]))
    cls = type(source)
    for is_original in (False, True):
        source.save_pretrained(tmp_path, save_original_format=is_original)
        assert_both_give(tmp_path, entry, cls.from_pretrained(tmp_path))

    def chosen(key, weight):
        return weight.dim() == 2 and key.endswith(".weight") and weight.is_floating_point()

    # transformers dequantises only linears, so it is given the products.
    values = folders.to_float8(tmp_path, (5, 7), chosen=chosen)
    expected = cls.from_pretrained(
        None, config=source.config, state_dict=values, dtype=torch.float32
    )
    assert_both_give(tmp_path, entry, expected)
