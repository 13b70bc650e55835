"""The accelerator that the `gpu` tests run on."""

import os

VARIABLE = "BACKENDMAP_TEST_ACCELERATOR"
ACCELERATOR = os.environ.get(VARIABLE) or "cuda"
# These frameworks run on no other accelerator than CUDA.
CUDA_ONLY = ("bmt", "megatron", "deepspeed", "bitsandbytes", "lightning")
# Parts of the names of tests that need more than an out-of-tree device has.
CUDA_ONLY_TESTS = (
    "inductor",
    # Sparse tensors.
    "shira-",
    "test_a_weight_that_one_rank_used_moves_on_all[True",
    # Nested tensors, which the plain model makes.
    "test_a_transformer_trains_evaluates_and_converts_back",
    "zeros_only_where_torch_leaves_them[Pooling",
    # transformers, PEFT and safetensors have lists of the devices that they know.
    "test_transformers_own_tensor_parallelism",
    "test_several_adapters_are_loaded_added_and_mixed",
    "test_save_model_writes_what_one_process_loads[ours",
    "test_save_model_writes_what_one_process_loads[peft",
    "test_pefts_files_are_loaded_and_adapters_are_switched[True",
    "test_the_models_precision_wins_over_the_arguments",
    # The stock Trainer, alone, takes the CPU and its generator.
    "test_one_replica_samples_what_one_process_does",
)


def add_simulated_device():
    """Give this process the simulated device, if its environment asks for that."""
    if os.environ.get(VARIABLE) == "sim":
        from tests.support import simdevice

        simdevice.register()
