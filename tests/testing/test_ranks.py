"""The kit's processes are restarted after a rank fails alone, and never leave a test hanging."""

import os

import backendmap as bm
from backendmap.testing.process_pool import RankPool


def only_rank_one_fails():
    assert bm.rank() == 0, "the fault"
    bm.average(0.0)


def only_rank_one_dies():
    if bm.rank() == 1:
        os._exit(7)
    bm.average(0.0)


def test_a_rank_that_leaves_the_others_waiting_is_reported():
    ranks = RankPool("hf", 2, "cpu", {})
    assert ranks.run(only_rank_one_fails).startswith("Rank 1 of 2: the fault")
    assert "Rank 1 of 2 died with exit code 7" in ranks.run(only_rank_one_dies)
    assert ranks.run(bm.average, 1.0) is None
    assert ranks.close() is None
