"""The values that the release pickled equal those that are made today. This needs no torch."""

import pickle

import pytest

import backendmap as bm
from tests.compat.release import PICKLES, VALUES

MADE = VALUES["without_torch"]()


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((PICKLES / "without_torch.pkl").read_bytes())


@pytest.mark.parametrize("name", MADE)
def test_a_stored_value_equals_a_new_one(stored, name):
    old, new = stored[name], MADE[name]
    assert type(old) is type(new)
    assert repr(old) == repr(new)
    if isinstance(new, Exception):
        assert getattr(old, "name", None) == getattr(new, "name", None)
    elif isinstance(new, bm.Backend):
        assert old.__reduce_ex__(2) == new.__reduce_ex__(2)
    else:
        assert old == new


def test_stored_values_answer_questions(stored):
    assert stored["BackendMapping"].backend_mapping["linear"] == "acme.layers.Dense"
    assert stored["Mesh"].coordinate(10) == (1, 1)
    assert stored["Mesh.submesh"].submesh("tp", 9).device_ids == (9, 10, 11)
    assert stored["DTensor"].get_symbolic_vars() == {"n"}
    assert stored["Layout"].pending_sum
    assert [shard.shard_offsets for shard in stored["Layout"].of_rank(8)] == [(4, 0)]
    assert stored["Copy"].source_index == (slice(2, 5), slice(0, 4))
    assert stored["ShardMetadata"].rank == 1
    assert stored["ConfigBundle[LinearConfig]"].config.out_features == 5
