"""Inferring a plan once for all ranks. It is a third of what a small model's test costs."""

import pickle
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import backendmap as bm
from backendmap import parallel
from backendmap.distributed import collectives, state
from backendmap.parallel.infer import infer
from backendmap.parallel.infer.infer import infer_tp_plan


def parallelize(model, *args, **kwargs):
    """`parallelize`, in which 3 ranks or more take the plan that the first infers.

    On 2 ranks each infers its own, so those tests show that the plans agree.
    """
    shared = patch.object(infer, "infer_tp_plan", partial(_from_first_rank, infer_tp_plan))
    with shared if bm.world_size() > 2 else nullcontext():
        return parallel.parallelize(model, *args, **kwargs)


def _from_first_rank(infer, *args):
    try:
        outcome = infer(*args) if bm.rank() == 0 else None
    except Exception as error:
        outcome = RuntimeError(f"Rank 0 inferred no plan: {error!r}")
    outcome = pickle.loads(collectives.all_gather_bytes(pickle.dumps(outcome), state.world())[0])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
