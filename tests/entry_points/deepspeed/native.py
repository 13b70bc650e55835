"""Engines, made as DeepSpeed's own users make them."""

import deepspeed
import torch


def engine(model, stage=3, lr=0.1, zero=None, params=None, **config):
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
            **(zero or {}),
        },
        **config,
    }
    trained = params or [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = None if lr is None else torch.optim.SGD(trained, lr=lr)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
