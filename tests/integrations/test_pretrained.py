"""`from_pretrained` and `save_pretrained` beside transformers' own, in one process."""

import json
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap.checkpoint.io.reader import FileReader
from backendmap.core.errors import CheckpointError
from backendmap.integrations.transformers import from_pretrained
from backendmap.parallel import parallelize
from tests.support import models, processes
from tests.support.habits import on_layouts
from tests.support.oracle import assert_descends_alike, assert_same_state
from tests.support.placements import local
from tests.support.ranks import on_cpu_ranks, on_ranks
from tests.support.saved import on_first_rank

EXACT = {"rtol": 0, "atol": 0}
EAGER = {"mixtral": {"experts_implementation": "eager"}}
Auto = transformers.AutoModelForCausalLM


def store(folder, name="llama", change=lambda model: model, **options):
    """Save a plain model, and return its class."""
    model = change(models.transformer(name).cpu())
    on_first_rank(lambda: model.save_pretrained(folder, **options))
    return type(model)


def rewrite(folder, change):
    file = folder / "model.safetensors"

    def run():
        save_file(change({k: v.clone() for k, v in load_file(file).items()}), file)

    on_first_rank(run)


def load(folder, **options):
    return from_pretrained(folder, bm.core.discovery.active_backend, **options)


def assert_loads_alike(folder, cls, layout, **options):
    torch.manual_seed(0)
    plain = cls.from_pretrained(folder, **options).to(bm.device())
    torch.manual_seed(bm.rank())
    model = load(folder, model_class=cls, **layout, **options)
    assert_same_state(model, plain, **EXACT)
    assert_close(*([*each.buffers()] for each in (model, plain)), **EXACT)
    assert model.config.to_dict() == plain.config.to_dict()
    assert model.all_tied_weights_keys == plain.all_tied_weights_keys
    assert len([*model.parameters()]) == len([*plain.parameters()])
    assert not any(module.training for module in model.modules())
    return model, plain


def contents(folder):
    def read(path):
        return load_file(path) if path.suffix == ".safetensors" else json.loads(path.read_text())

    return {path.name: read(path) for path in folder.iterdir()}


def assert_saves_alike(folder, model, plain, **options):
    # So that these weights too are gathered a few rows at a time.
    with patch("backendmap.integrations.transformers.pretrained_saving._GATHER_BYTES", 2000):
        model.save_pretrained(folder / "ours", **options)
    on_first_rank(lambda: plain.save_pretrained(folder / "theirs", **options))
    ours, theirs = contents(folder / "ours"), contents(folder / "theirs")
    assert ours.keys() == theirs.keys()
    for name in ours:
        if name.endswith(".json"):
            assert ours[name] == theirs[name]
        else:
            assert_close(ours[name], theirs[name], **EXACT)
    bm.average(0)


def assert_round_trip(folder, name, layout):
    cls = store(folder / "source", name, max_shard_size="9KB")
    model, plain = assert_loads_alike(folder / "source", cls, layout, **EAGER.get(name, {}))
    assert_saves_alike(folder, model, plain, max_shard_size="7KB")
    dims = bm.parallel_dims(model)

    def share(rows):
        return rows.chunk(dims.size("dp"))[dims.rank("dp")]

    assert_descends_alike(model, plain, models.transformer_loss, share=share)


@on_layouts({"tp": 2, "dp": 2})
def test_a_model_loads_saves_and_trains_as_transformers_own(tmp_path, layout):
    assert_round_trip(tmp_path, "llama", layout)


@pytest.mark.thorough
@on_layouts("tp", {"dp": 3})
@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_each_architecture_loads_saves_and_trains_alike(tmp_path, layout, name):
    assert_round_trip(tmp_path, name, layout)


@on_layouts("cp", backends=("hf",))
def test_with_context_parallelism_alone_the_folder_is_complete_on_return(tmp_path, layout):
    assert_round_trip(tmp_path, "llama", layout)


def save_on_both_ranks_and_then_on_the_first(folder):
    plain = models.transformer("llama")
    model = bm.parallel.parallelize(models.transformer("llama"), cp=2)
    (folder / "file").touch()
    with pytest.raises((OSError, RuntimeError)):
        model.save_pretrained(folder / "file/inside")
    if bm.rank() == 0:
        model.save_pretrained(folder)
        assert_same_state(Auto.from_pretrained(folder), plain, **EXACT)


def test_with_context_parallelism_alone_the_first_rank_may_save_by_itself(tmp_path):
    bm.launch(save_on_both_ranks_and_then_on_the_first, 2, args=(tmp_path,), device="cpu")


@on_layouts({"dp": 3})
def test_each_rank_reads_its_share_of_the_bytes_even_of_fused_experts(tmp_path, layout):
    settings = {"hidden_size": 48, "intermediate_size": 96, "num_local_experts": 6}
    config = transformers.MixtralConfig(
        vocab_size=99, num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=3, **settings
    )
    torch.manual_seed(0)
    source = Auto.from_config(config)
    on_first_rank(lambda: source.save_pretrained(tmp_path / "source"))
    counts = []
    read_into, map_window = FileReader.read_into, FileReader.map_window
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(
            FileReader, "read_into", lambda r, b, at: counts.append(len(b)) or read_into(r, b, at)
        )
        monkeypatch.setattr(
            FileReader, "map_window", lambda r, at, n: counts.append(n) or map_window(r, at, n)
        )
        model = load(tmp_path / "source")
    size = (tmp_path / "source/model.safetensors").stat().st_size
    assert 0.3 < sum(counts) / size < 0.37
    assert bm.parallel_dims(model).size("dp") == 3
    assert_same_state(model, source, **EXACT)
    plain = Auto.from_pretrained(tmp_path / "source")
    assert_saves_alike(tmp_path, model, plain, max_shard_size="100KB")
    assert_saves_alike(tmp_path, model, plain, save_original_format=False, variant="fused")


@on_layouts({"tp": 2, "dp": 2})
def test_with_a_precision_and_copies_the_weights_are_float32(tmp_path, layout):
    store(tmp_path / "source", change=lambda model: model.bfloat16())
    options = {"precision": "bf16-mixed", "dp_replicate": 2, **layout}
    with pytest.raises(ValueError, match="keeps float32 weights"):
        load(tmp_path / "source", dtype=torch.bfloat16, **options)
    model = load(tmp_path / "source", **options)
    plain = Auto.from_pretrained(tmp_path / "source", dtype=torch.float32).to(bm.device())
    assert sum(local(p).numel() for p in model.parameters()) > plain.num_parameters() / 3
    with torch.autocast(bm.device().type, torch.bfloat16):
        expected = plain(models.batch(0)).logits
    assert_close(model(models.batch(0)).logits, expected.float(), rtol=0, atol=0.02)
    assert_saves_alike(tmp_path, model, plain)


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_full_precision_leaves_the_dtype_to_the_files_or_the_caller(tmp_path, dtype):
    store(tmp_path, change=lambda model: model.bfloat16())
    assert load(tmp_path, dtype=dtype, precision="32-true").dtype == (dtype or torch.bfloat16)


@on_layouts({"tp": 2, "dp": 2})
def test_a_new_head_is_that_of_one_process_with_the_first_seed(tmp_path, layout):
    store(tmp_path)
    cls = transformers.AutoModelForSequenceClassification
    model, plain = assert_loads_alike(tmp_path, cls, layout, num_labels=3, pad_token_id=0)
    assert_close(model(models.batch(0)).logits, plain(models.batch(0)).logits)


@on_ranks("hf", 2)
def test_the_options_and_attributes_are_transformers_own(tmp_path):
    def change(model):
        model.generation_config.max_new_tokens = 3
        return model.bfloat16()

    cls = store(tmp_path / "sub", change=change, variant="v")
    options = {"subfolder": "sub", "variant": "v", "attn_implementation": "eager"}
    model, info = load(tmp_path, **options, rms_norm_eps=0.5, output_loading_info=True)
    assert isinstance(model, cls)
    assert (model.dtype, model.name_or_path) == (torch.bfloat16, str(tmp_path))
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)
    assert model.generation_config.max_new_tokens == 3
    assert not any(info.values())
    assert_loads_alike(tmp_path, Auto, {}, **options, dtype="float64")
    resized = {"vocab_size": 60, "ignore_mismatched_sizes": True}
    assert_loads_alike(tmp_path, Auto, {}, **options, **resized)


@on_ranks("hf", 2)
def test_layers_that_transformers_keeps_in_float32_stay_so(tmp_path):
    cls = store(tmp_path, "t5")
    model = assert_loads_alike(tmp_path, cls, {}, dtype=torch.float16)[0]
    assert {p.dtype for p in model.parameters()} == {torch.float16, torch.float32}


@on_ranks("hf", 2)
def test_keys_are_renamed_skipped_and_tied_as_transformers_does(tmp_path):
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    store(tmp_path)
    rewrite(tmp_path, lambda w: w | {head: w[embedding].clone(), "spare": torch.ones(2)})
    assert_loads_alike(tmp_path, Auto, {})
    assert load(tmp_path, output_loading_info=True)[1]["unexpected_keys"] == {"spare"}
    rewrite(tmp_path, lambda w: w | {head: w[head] + (torch.arange(53) == 52)[:, None]})
    with pytest.warns(UserWarning, match="stay apart"):
        assert_loads_alike(tmp_path, Auto, {})
    rewrite(
        tmp_path, lambda w: {k.replace("mlp", "ffn"): v for k, v in w.items() if k != embedding}
    )
    model, plain = assert_loads_alike(tmp_path, Auto, {}, key_mapping={"ffn": "mlp"})
    assert_saves_alike(tmp_path, model, plain)


@on_ranks("hf", 2)
def test_a_file_of_torch_save_loads(tmp_path):
    model = models.transformer("gpt2").cpu()
    on_first_rank(lambda: model.config.save_pretrained(tmp_path))
    on_first_rank(lambda: torch.save(model.state_dict(), tmp_path / "pytorch_model.bin"))
    assert_loads_alike(tmp_path, Auto, {})
    assert type(load(tmp_path)).__name__.endswith("GPT2Model")


@on_ranks("hf", 2)
def test_a_name_and_a_revision_are_found_in_the_cache_of_the_hub(tmp_path):
    repository = tmp_path / "models--team--tiny"
    store(repository / "snapshots" / ("a" * 40), "gpt2")
    cls = store(repository / "snapshots" / ("b" * 40))
    on_first_rank((repository / "refs").mkdir)
    on_first_rank(lambda: (repository / "refs/main").write_text("a" * 40))
    on_first_rank(lambda: (repository / "refs/next").write_text("b" * 40))
    model = load("team/tiny", revision="next", cache_dir=tmp_path, local_files_only=True)
    assert isinstance(model, cls)
    assert model.name_or_path == "team/tiny"
    assert_same_state(model, models.transformer("llama"), **EXACT)


@on_ranks("hf", 2)
def test_what_cannot_be_loaded_is_refused_by_name_on_every_rank(tmp_path):
    base, other = tmp_path / "base", tmp_path / "other"
    store(base)
    refused = {"device_map": 0, "tp_plan": "auto", "gguf_file": "a", "weights_only": False}
    for name, value in refused.items():
        with pytest.raises(NotImplementedError, match=name):
            load(base, **{name: value} if bm.rank() else {})
    with pytest.raises(NotImplementedError, match="quantised with gptq"):
        load(base, quantization_config={"quant_method": "gptq"})
    with pytest.raises(NotImplementedError, match="not 'megatron'"):
        from_pretrained(base, "megatron")
    with pytest.raises(ValueError, match="Leave out device='xla'"):
        load(base, device="xla")
    with pytest.raises(TypeError, match="tpp"):
        load(base, tpp=2)
    with pytest.raises(ValueError, match="need 3 ranks"):
        load(base, tp=3)
    store(other)
    rewrite(other, lambda w: w | {"model.norm.weight": w["model.norm.weight"] + 1})
    with pytest.raises(ValueError, match="the same files"):
        load([base, other][bm.rank()])
    file = other / "model.safetensors"
    on_first_rank(lambda: file.write_bytes(file.read_bytes()[:-4]))
    with pytest.raises(CheckpointError, match="truncated"):
        load([base, other][bm.rank()])
    # transformers is as it was.
    assert_close(
        Auto.from_pretrained(base).state_dict(), models.transformer("llama").cpu().state_dict()
    )


@on_cpu_ranks("bmt", 3)
def test_a_converted_model_saves_alike_and_another_backend_is_refused(tmp_path):
    model, plain = bm.convert(models.transformer("bert"), to="bmt"), models.transformer("bert")
    assert_saves_alike(tmp_path, model, plain)
    with pytest.raises(ValueError, match='Pass backend="bmt"'):
        from_pretrained(tmp_path / "ours")
    assert "save_pretrained" not in vars(bm.convert(model, to="hf"))


@on_ranks("hf", 2)
def test_a_save_replaces_the_files_of_an_earlier_one_or_changes_nothing(tmp_path):
    store(tmp_path)
    model = load(tmp_path)
    bm.write(model, "model.norm.weight", torch.zeros(24))
    model.save_pretrained(tmp_path, max_shard_size="9KB")
    assert not Auto.from_pretrained(tmp_path).model.norm.weight.any()
    before = sorted(tmp_path.iterdir())
    with pytest.raises(NotADirectoryError, match="is a file"):
        model.save_pretrained(tmp_path / "config.json")
    with pytest.raises(NotImplementedError, match="push_to_hub"):
        model.save_pretrained(tmp_path, push_to_hub=True)
    with pytest.raises(OSError, match="too long"):
        model.save_pretrained(tmp_path, variant="v" * 300)
    assert sorted(tmp_path.iterdir()) == before
    model.save_pretrained(tmp_path)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"config.json", "generation_config.json", "model.safetensors"}


@on_ranks("hf", 2)
@pytest.mark.parametrize("whose", ["ours", "transformers'"])
def test_a_model_with_a_lora_saves_the_adapter_that_transformers_loads(tmp_path, whose):
    import peft

    store(tmp_path / "base")
    model = load(tmp_path / "base", tp=2)
    if whose == "ours":
        adapters.add_lora(model, r=2)
    else:
        model.add_adapter(peft.LoraConfig(r=2))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter)
    model.save_pretrained(tmp_path / "adapter")
    assert not (tmp_path / "adapter/model.safetensors").exists()
    plain = Auto.from_pretrained(tmp_path / "adapter").to(bm.device())
    assert_close(model(models.batch(0)).logits, plain(models.batch(0)).logits)
    with pytest.raises(NotImplementedError, match="Load its base model"):
        load(tmp_path / "adapter")


def save_on_the_first_rank(folder):
    model = parallelize(models.transformer("llama"), dp=2)
    if bm.rank() == 0:
        with pytest.raises(RuntimeError, match=r"Only 1 of 2 ranks called save_pretrained\(\)"):
            model.save_pretrained(folder)


def test_a_save_on_one_rank_alone_is_an_error(tmp_path):
    bm.launch(save_on_the_first_rank, 2, args=(tmp_path,), device="cpu")
    assert not any(tmp_path.iterdir())


def load_without_a_backend(folder, backend):
    model = from_pretrained(folder, backend, tp=2, device="cpu")
    assert (bm.detect(model), bm.parallel_dims(model).size("tp")) == (backend, 2)
    assert_same_state(model, models.transformer("llama"), **EXACT)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["hf", "bmt"])
def test_under_torchrun_the_backend_is_started(tmp_path, backend):
    models.transformer("llama").save_pretrained(tmp_path)
    script = tmp_path / "script.py"
    call = f"load_without_a_backend({str(tmp_path)!r}, {backend!r})"
    script.write_text(f"from {__name__} import load_without_a_backend\n{call}\n")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    processes.run(*torchrun, script, path=[processes.ROOT])


def test_a_lone_process_gets_the_plain_model(tmp_path):
    (plain := models.transformer("bert")).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path)
    assert type(model) is type(plain)
    assert_close(model(models.batch(0)).logits, plain(models.batch(0)).logits, **EXACT)


def test_importing_the_package_imports_no_framework():
    code = "import sys, backendmap.integrations.transformers; print('torch' in sys.modules)"
    assert processes.python(code) == "False"
