"""The programs of some of 1,024 ranks, each built alone on torch's fake process group, match."""

from collections import Counter

import pytest
import torch

from tests.support.dry_run import LENGTH, MICROBATCHES, assert_programs_match, dry_run
from tests.support.processes import python

LLAMA_3_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "vocab_size": 256,
}
STAGE = 256


def dry_runs(folder, ranks, sizes):
    programs = {}
    for rank in sorted(ranks):
        programs[rank] = dry_run(folder, rank, sizes, programs)
    return programs


def count_activations(program, kind, peer, width):
    size = ((LENGTH * width * 4,), torch.uint8)
    return sum((e.kind, e.peer, e.tensors) == (kind, peer, (size,)) for e in program.events)


@pytest.mark.thorough
def test_sampled_ranks_of_llama_3_70b_issue_matching_collectives(tmp_path):
    # In each stage, two ranks of a replica, and a rank of another that shares weights with one.
    programs = dry_runs(
        tmp_path, [STAGE * stage + each for stage in range(4) for each in (0, 7, 255)], LLAMA_3_70B
    )
    assert_programs_match(programs)
    column = [programs[STAGE * stage + 7] for stage in range(4)]
    norms = (2 * 80 + 1) * 8192  # Each tp rank has them whole.
    held = sum(sum(program.weights.values()) for program in column)
    assert held == ((70_553_706_496 - norms) // 8 + norms) // 32
    for stage, program in enumerate(column):
        rank = STAGE * stage + 7
        layers = sum(name.endswith("down_proj.weight") for name in program.weights)
        assert 19 <= layers <= 21
        calls = Counter((event.kind, event.group[0]) for event in program.events)
        is_outer = stage in (0, 3)
        tp, dp = tuple(range(rank - 7, rank + 1)), tuple(range(rank, rank + STAGE - 7, 8))
        assert calls["allreduce", tp] == MICROBATCHES * (4 * layers + is_outer)
        assert calls["reduce_scatter_base", dp] == MICROBATCHES * (layers + is_outer)
        for peer in {rank - STAGE, rank + STAGE} & programs.keys():
            for kind in ("send", "recv"):
                assert count_activations(program, kind, peer, 8192) == MICROBATCHES


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Rank 0, a rank of its replica, and the next stage."""
    return dry_runs(tmp_path_factory.mktemp("ranks"), (0, 1, STAGE), SMALL)


def test_the_first_ranks_of_a_small_llama_match_and_no_changed_program_does(small):
    assert_programs_match(small)
    assert count_activations(small[STAGE], "recv", 0, 64) == MICROBATCHES

    def assert_differs(rank, kind, change, message):
        events = list(small[rank].events)
        index = max(
            i for i, e in enumerate(events) if e.kind == kind and e.peer in (None, 0, STAGE)
        )
        events[index : index + 1] = change(events[index])
        with pytest.raises(AssertionError, match=message):
            assert_programs_match(small | {rank: small[rank]._replace(events=events)})

    for change in (
        lambda event: [],
        lambda event: [event, event],
        lambda event: [event._replace(tensors=(((3,), event.tensors[0][1]),))],
        lambda event: [event._replace(tensors=((event.tensors[0][0], torch.half),))],
        lambda event: [event._replace(group=(event.group[0], 9))],
    ):
        assert_differs(1, "allreduce", change, "Ranks 0 and 1 differ")
        assert_differs(0, "send", change, "Rank 256 does not receive rank 0's")
        assert_differs(0, "recv", change, "Rank 0 does not receive rank 256's")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("rank", "sizes", "length"), [(1, SMALL, LENGTH + 1), (8, SMALL | {"vocab_size": 264}, LENGTH)]
)
def test_a_rank_with_another_batch_or_model_does_not_match(small, tmp_path, rank, sizes, length):
    other = dry_run(tmp_path, rank, sizes, {}, length)
    with pytest.raises(AssertionError, match=f"Ranks 0 and {rank} differ"):
        assert_programs_match({0: small[0], rank: other})


def test_a_pipelined_model_refuses_a_call_on_the_fake_group():
    code = """
        import pytest, torch, backendmap as bm
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        model = bm.parallel.parallelize(model, pp=2)
        with pytest.raises(NotImplementedError, match="fake process group delivers none"):
            bm.forward_backward(model, {"input": torch.ones(1, 2)})
    """
    python(code, fork=True)
