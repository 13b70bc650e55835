"""Inferring a plan once for all ranks. It is a third of what a small model's test costs."""

import pickle
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import backendmap as bm
from backendmap import parallel
from backendmap.distributed import exchange, session
from backendmap.parallel.infer import inference


def parallelize(model, *args, **kwargs):
    """`parallelize`, in which 3 ranks or more take the plan that the first infers.

    On 2 ranks each infers its own, so those tests show that the plans agree.
    """
    shared = patch.object(inference, "infer", partial(_from_first_rank, inference.infer))
    with shared if bm.world_size() > 2 else nullcontext():
        return parallel.parallelize(model, *args, **kwargs)


def _from_first_rank(infer, *args):
    try:
        outcome = infer(*args) if bm.rank() == 0 else None
    except Exception as error:
        outcome = RuntimeError(f"Rank 0 inferred no plan: {error!r}")
    outcome = pickle.loads(exchange.gather_bytes(pickle.dumps(outcome), session.world())[0])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
