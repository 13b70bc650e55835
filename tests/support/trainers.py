"""Tiny models and data for the trainers, and their stock classes in one process as the oracle."""

import os
import random
import re
from contextlib import ExitStack, contextmanager
from math import prod
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from tests.support.ranks import Spec, marks_on

VOCABULARY = 53
PAD, EOS = 0, 1
_TIMINGS = ("runtime", "per_second", "preparation_time", "total_flos", "step_time")
_OPTIONS = {"sp": "sequence_parallel", "lp": "loss_parallel"}
# Within `alone`, backendmap gives the CPU. The stock trainers can have CUDA there, but not "sim".
_IS_CUDA = bm.device().type == "cuda"
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def _show_the_simulated_device():
    """Accelerate, transformers and safetensors have lists of the devices that they know."""
    from accelerate import DistributedType, PartialState
    from peft import peft_model
    from transformers import training_args

    def prepare_backend(state, *_):
        if "LOCAL_RANK" not in os.environ:
            return None, DistributedType.NO
        state.device = bm.device()
        return "gloo", DistributedType.MULTI_CPU

    PartialState._prepare_backend = prepare_backend
    training_args.is_torch_bf16_gpu_available = lambda: True
    peft_model.infer_device = lambda: "cpu"  # Where it reads an adapter's file to.
    torch.accelerator.empty_cache = lambda: None  # Its allocator has no cache.


if bm.device().type == "sim":
    _show_the_simulated_device()


def on_layouts(quick=(), thorough=(), devices=("cpu", "gpu")):
    """Run a test with each `layout`, such as "tp2-lp" or "bmt-dp2"; `thorough` ones on request."""
    cases = []
    for name in (*quick, *thorough):
        words = name.split("-")
        backend = words.pop(0) if words[0] == "bmt" else "hf"
        layout = {_OPTIONS[word]: True for word in words if word in _OPTIONS}
        layout |= {word[:-1]: int(word[-1]) for word in words if word not in _OPTIONS}
        # Accelerate starts torch.distributed beside BMTrain, so no other test gets these ranks.
        options = (("tp_size", layout.get("tp", 1)), ("timeout", 61)) if backend == "bmt" else ()
        size = prod(layout.get(axis, 1) for axis in ("pp", "dp", "cp", "tp"))
        for device in devices:
            marks = marks_on(backend, device) or [pytest.mark.thorough] * (name in thorough)
            spec = Spec(backend, size, device, options)
            cases.append(pytest.param(spec, layout, id=f"{name}-{device}", marks=marks))
    parametrize = pytest.mark.parametrize(("ranks", "layout"), cases, indirect=["ranks"])
    return lambda test: pytest.mark.usefixtures("ranks")(parametrize(test))


def tiny(model_type="llama", task="CausalLM", **settings):
    """A model whose sizes divide unevenly, with no parameter left at zero."""
    import transformers

    defaults = {
        "vocab_size": VOCABULARY,
        "hidden_size": 24,
        "intermediate_size": 29,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "max_position_embeddings": 64,
        "tie_word_embeddings": True,
        "pad_token_id": PAD,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    config = transformers.AutoConfig.for_model(model_type, **defaults | settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def tokenizer():
    """Reads the words "w2" to "w52" as those ids."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = {"<pad>": PAD, "<eos>": EOS} | {f"w{i}": i for i in range(2, VOCABULARY)}
    core = Tokenizer(models.WordLevel(words, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def rows(count, seed=0):
    """Rows of 9 to 12 tokens, of which 1 to 7 have no label."""
    draw = random.Random(seed)
    tokens = [draw.choices(range(2, VOCABULARY), k=draw.randint(9, 12)) for _ in range(count)]
    masked = [draw.randint(1, 7) for _ in range(count)]
    return [
        {"input_ids": ids, "labels": [-100] * n + ids[n:]}
        for ids, n in zip(tokens, masked, strict=True)
    ]


def collate(samples):
    def padded(values, value):
        return torch.tensor([row + [value] * (12 - len(row)) for row in values])

    ids = [sample["input_ids"] for sample in samples]
    return {
        "input_ids": padded(ids, PAD),
        "attention_mask": padded([[1] * len(row) for row in ids], 0),
        "labels": padded([sample["labels"] for sample in samples], -100),
    }


def arguments(cls, folder, dp=1, batch=4, **options):
    """Quiet arguments of the class `cls`, in float32, for a global batch of `batch` rows."""
    defaults = {
        "use_cpu": bm.device().type == "cpu" and not _IS_CUDA,
        "per_device_train_batch_size": batch // dp,
        "per_device_eval_batch_size": batch // dp,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,  # Or else the rounding of a gradient near zero moves its weight.
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    if not hasattr(cls, "activation_checkpointing"):  # Its name in an older transformers.
        options = {re.sub("^activation(?=_check)", "gradient", k): v for k, v in options.items()}
    return cls(output_dir=str(folder), **defaults | options)


@contextmanager
def alone():
    """Have Accelerate and the stock trainers take this rank for the only process."""
    from accelerate.state import AcceleratorState, GradientState, PartialState

    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ))
        for name in _RANK_VARIABLES:
            os.environ.pop(name, None)
        stack.enter_context(patch("torch.distributed.is_initialized", lambda: False))
        for cls in (AcceleratorState, GradientState, PartialState):
            stack.enter_context(patch.dict(cls._shared_state, clear=True))
        yield


class Outcome(NamedTuple):
    logs: list
    weights: dict


def outcome(trainer, *, plain=False):
    """What a trainer has logged, without its timings, and its model's full weights."""
    logs = [
        {key: value for key, value in log.items() if not key.endswith(_TIMINGS)}
        for log in trainer.state.log_history
    ]
    weights = trainer.model.state_dict() if plain else bm.full_state_dict(trainer.model)
    return Outcome(logs, {name: weight.cpu() for name, weight in weights.items()})


def assert_same_outcome(found, expected, tolerance=1e-4):
    assert len(found.logs) == len(expected.logs) > 1
    for log, expected_log in zip(found.logs, expected.logs, strict=True):
        assert log == pytest.approx(expected_log, rel=tolerance, abs=tolerance), (log, expected_log)
    assert_close(found.weights, expected.weights, rtol=tolerance, atol=tolerance)
