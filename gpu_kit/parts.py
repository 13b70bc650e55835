"""The parts of a run, the most valuable first, and which tests each has."""

import re
from dataclasses import dataclass

# A framework's name in the ids of its tests, and the module that it is imported as.
FRAMEWORKS = {
    "bmt": "bmtrain",
    "deepspeed": "deepspeed",
    "megatron": "megatron.core",
    "bitsandbytes": "bitsandbytes",
    "lightning": "lightning",
    "trl": "trl.trainer.sft_trainer",
}


@dataclass(frozen=True)
class Part:
    """Tests, or one benchmark.

    Attributes:
        paths: files and folders of tests, in the order in which they run. A test that several
            parts list belongs to the one with the longest path.
        framework: the part has only tests of this framework; the default is those of none.
        models: models of the hub that must be at hand.
        benchmark: a script of `benchmarks/`, and its arguments.
    """

    name: str
    paths: tuple[str, ...] = ()
    framework: str | None = None
    models: tuple[str, ...] = ()
    benchmark: str | None = None


def _under(folder: str, names: str) -> tuple[str, ...]:
    return tuple(f"{folder}/{name}" for name in names.split())


_EXAMPLE_MODELS = ("HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2")
_OTHER_MODELS = ("EleutherAI/pythia-70m", "google-t5/t5-small", "google-bert/bert-base-uncased")

PARTS = (
    Part("layouts", _under("tests", "accelerator parallel/test_parallelize.py")),
    Part("attention", _under("tests/parallel", "context/test_attention.py context tensor")),
    Part("training", _under("tests", "checkpoint adapters optim backends/hf")),
    Part("bmt", ("tests/backends/bmt",), "bmt"),
    Part("habits", ("tests/parallel",)),
    Part("deepspeed", ("tests",), "deepspeed"),
    Part("megatron", ("tests",), "megatron"),
    Part("bitsandbytes", ("tests",), "bitsandbytes"),
    Part("peft", ("tests/integrations",)),
    Part("bmt-habits", ("tests",), "bmt"),
    Part("others", ("tests",)),
    Part("bench-step", benchmark="training_step.py hf"),
    Part("bench-context", benchmark="context_parallel.py"),
    Part("bench-checkpoints", benchmark="checkpoints.py"),
    Part("bench-bmt", framework="bmt", benchmark="training_step.py bmt"),
    Part("bench-tensor", benchmark="tensor_parallel.py"),
    Part("bench-redistribution", benchmark="redistribution.py"),
    Part("zoo", ("tests/sweeps/zoo",)),
    Part("operations", ("tests/sweeps/operations",)),
    Part("example", ("tests/examples/test_finetune.py",), models=_EXAMPLE_MODELS),
    Part("bmt-example", ("tests/examples/test_finetune.py",), "bmt", _EXAMPLE_MODELS),
    Part("pretrained", ("tests/sweeps/pretrained",), models=_EXAMPLE_MODELS + _OTHER_MODELS),
    Part("bench-memory", benchmark="memory.py"),
    Part("bench-trainer", benchmark="trainer.py"),
    Part("lightning", ("tests/integrations/lightning",), "lightning"),
    Part("trl", ("tests/integrations/trl",), "trl"),
    Part("bench-experts", benchmark="experts.py"),
    Part("bench-pipeline", benchmark="pipeline.py"),
    Part("bench-transfer", benchmark="transfer.py"),
    Part("bench-estimates", benchmark="estimates.py"),
)


def find_part(name_or_number: str) -> Part:
    for number, part in enumerate(PARTS, 1):
        if name_or_number in (part.name, str(number)):
            return part
    known = ", ".join(f"{number} {part.name}" for number, part in enumerate(PARTS, 1))
    raise ValueError(f"There is no part {name_or_number!r}. Choose from {known}.")


def framework_of(test: str) -> str | None:
    """Return the framework that a test's folder or parameters name."""
    # The sweeps' parameters name architectures, such as "megatron-bert".
    words = [] if test.startswith("tests/sweeps/") else re.findall(r"\w+", test)
    return next((word for word in words if word in FRAMEWORKS), None)


def part_of(test: str) -> Part:
    """Return the part of a test, given pytest's id of it."""
    file, framework = test.partition("::")[0], framework_of(test)
    listed = {path: part for part in PARTS if part.framework == framework for path in part.paths}
    return listed[max((path for path in listed if f"{file}/".startswith(f"{path}/")), key=len)]
