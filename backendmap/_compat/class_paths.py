"""The dotted paths of torch's classes that lie in private modules. Nothing here imports torch."""

ACTIVATION_WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper"
COMPILED_MODULE = "torch._dynamo.eval_frame.OptimizedModule"
COMPOSABLE_DDP = "torch.distributed._composable.replicate.DDP"
SHARD_METADATA = "torch.distributed._shard.metadata.ShardMetadata"
SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.ShardedTensor"

# For each private wrapper, the name of the child that it wraps.
WRAPPED_CHILDREN = {COMPILED_MODULE: "_orig_mod", ACTIVATION_WRAPPER: "_checkpoint_wrapped_module"}
