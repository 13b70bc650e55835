"""``estimate`` and ``suggest``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from backendmap.optim.precision import check_precision
from backendmap.parallel.api import PlanLike, check_not_parallelized
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.infer.example_inputs import as_keywords
from backendmap.parallel.planner.layout import Layout
from backendmap.parallel.planner.optimizer_costs import OptimizerClass
from backendmap.parallel.planner.planner import Planner
from backendmap.parallel.planner.results import Estimate
from backendmap.parallel.planner.step import Batch
from backendmap.parallel.planner.step_time import Network
from backendmap.parallel.sequence.apply import check_sequence_parallel


def estimate(model, example_inputs, plan=None, optimizer=torch.optim.AdamW, **kw) -> Estimate:
    layout = Layout(**kw)
    with fake_weights.deterministic_cpu():
        planner = Planner(model, Batch.of(as_keywords(model, example_inputs)), plan, optimizer, Network())
        if layout.tp > 1:
            planner.resolve(layout.tp, layout.ep)
        return planner.estimate(layout, planner.batch.rows)
