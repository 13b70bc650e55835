"""`GRPOTrainer` on real ranks. With fixed completions, TRL's own class is the oracle."""

import pytest
from accelerate.utils import gather_object

import backendmap as bm
from tests.support import trainers, trl_runs
from tests.support.trainers import on_layouts
from tests.support.trl_runs import Run

# These are means over micro-batches, into which each replica shuffles its own rows.
BY_MICRO_BATCH = ("kl", "entropy")


@on_layouts(["cp2-dp2"], ["tp2", "cp2", "dp2", "tp2-cp2", "tp2-dp2", "bmt-dp2"])
def test_a_run_matches_one_process(layout, tmp_path):
    """A group spans two replicas. Of the last 4 rows of an evaluation, they get 3 and 1."""
    Run("GRPO", eval_rows=5).assert_matches_stock(tmp_path, layout)


@on_layouts([], ["tp2-dp2"])
@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_accumulation_matches_and_a_replica_may_have_nothing_to_evaluate(
    layout, loss_type, tmp_path
):
    config = {"gradient_accumulation_steps": 2, "loss_type": loss_type, "log_completions": True}
    Run("GRPO", config).assert_matches_stock(tmp_path, layout, BY_MICRO_BATCH)


@on_layouts([], ["tp2-cp2"])
@pytest.mark.parametrize(
    "config",
    [
        {"batch": 2, "generation_batch_size": 8, "num_iterations": 2},
        {"steps_per_generation": 2, "entropy_coef": 0.1, "top_entropy_quantile": 0.6},
        {"sync_ref_model": True, "ref_model_sync_steps": 1},
    ],
    ids=str,
)
def test_other_settings_match(layout, config, tmp_path):
    Run("GRPO", config).assert_matches_stock(tmp_path, layout)


@on_layouts([], ["tp2-dp2"])
@pytest.mark.parametrize("kind", ["ours", "peft"])
def test_a_disabled_lora_is_the_reference(layout, kind, tmp_path):
    run = Run("GRPO", edit=trl_runs.add_lora)
    if kind == "peft":
        run = Run("GRPO", options=lambda _: {"peft_config": trl_runs.peft_config()})
    reference = run.assert_matches_stock(tmp_path, layout).ref_model
    assert reference is None or not list(reference.parameters())


@on_layouts([], ["tp2-dp2"])
def test_reward_models_may_be_plain_or_parallelized(layout, tmp_path):
    def options(shard):
        judges = [trainers.tiny(task="SequenceClassification", num_labels=1) for _ in range(2)]
        for name, judge in zip("ab", judges, strict=True):
            judge.config.name_or_path = name
        tokenizers = [trainers.tokenizer()] * 2
        return {
            "reward_funcs": [judges[0], shard(judges[1])],
            "reward_processing_classes": tokenizers,
        }

    Run("GRPO", options=options).assert_matches_stock(tmp_path, layout)


@on_layouts(["tp2-dp2"], ["cp2-dp2", "tp2-cp2", "bmt-dp2"])
def test_a_replicas_ranks_sample_alike_and_replicas_differently(layout, tmp_path):
    sampled = []

    def unsteady(completion_ids, **_):
        sampled.append(completion_ids)
        return [len(ids) * (-1) ** bm.rank() + ids[0] for ids in completion_ids]

    # All replicas get the same prompt.
    config = {"batch": 4, "num_generations": 4, "max_completion_length": 5, "eval_strategy": "no"}
    run = Run("GRPO", config, options=lambda _: {"reward_funcs": unsteady, "rollout_func": None})
    trainer = run.trainer(tmp_path, layout, max_steps=2)
    trainer.train()
    norm = bm.read(trainer.model, "model.norm.weight").tolist()
    everyones = gather_object([(bm.parallel_dims(trainer.model).rank("dp"), sampled, norm)])
    for replica, completions, weight in everyones:
        assert (completions == sampled) == (replica == trainer.accelerator.process_index)
        assert weight == norm


@on_layouts([], ["tp2", "tp2-cp2"])
def test_one_replica_samples_what_one_process_does(layout, tmp_path):
    run = Run("GRPO", {"max_completion_length": 5}, options=lambda _: {"rollout_func": None})
    run.assert_matches_stock(tmp_path, layout)


@on_layouts([], ["tp2-dp2"])
def test_a_run_that_samples_resumes(layout, tmp_path):
    run = Run("GRPO", {"max_completion_length": 5}, options=lambda _: {"rollout_func": None})
    run.assert_resumes(tmp_path, layout)


@on_layouts([], ["tp2"])
def test_a_batch_that_only_the_number_of_processes_makes_whole_is_refused(layout, tmp_path):
    with pytest.raises(ValueError, match="With dp=1, generation_batch_size is 3"):
        Run("GRPO", {"batch": 3}).trainer(tmp_path, layout)


@on_layouts([], ["tp2-dp2"])
def test_a_stream_of_prompts_matches(layout, tmp_path):
    stream = trl_runs.dataset(["prompt"], 24).to_iterable_dataset()
    Run("GRPO", options=lambda _: {"train_dataset": stream}).assert_matches_stock(tmp_path, layout)
