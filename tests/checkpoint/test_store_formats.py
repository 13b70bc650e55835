"""The command line and adapters, with sources and targets in a real S3 server."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from typer.testing import CliRunner

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.cli import app
from backendmap.parallel import parallelize
from tests.checkpoint.stored import model_of, run_on, save
from tests.support import models, s3


def invoke(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


@pytest.mark.parametrize("to", ["backendmap", "hf", "dcp", "pt"])
def test_each_format_is_written_to_a_store_and_read_from_it(store, tmp_path, to):
    checkpoint.save(f"{store.url}/run", model := models.net())
    target, options = f"{store.url}/new.{to}", ("--max-shard-size", "4KB")
    invoke("convert", f"{store.url}/run", target, "--to", to, *options)
    assert "exists" in invoke("convert", f"{store.url}/run", target, exit_code=1).stderr
    report = json.loads(invoke("inspect", target, "--check", "--json").stdout)
    assert report["format"] == to.replace("hf", "huggingface")
    invoke("convert", target, tmp_path / "back", "--to", "hf")
    expected = dict(model.state_dict())
    assert_close(load_file(tmp_path / "back/model.safetensors"), expected, rtol=0, atol=0)
    if to == "pt":
        (tmp_path / "file").write_bytes(store.get("new.pt"))
        assert_close(torch.load(tmp_path / "file"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("to", "last"),
    [("backendmap", "rank0"), ("hf", "model.safetensors.index.json"), ("dcp", ".metadata")],
)
def test_a_conversion_that_fails_at_its_last_file_leaves_nothing(store, proxy, tmp_path, to, last):
    save(tmp_path, 1)
    proxy.reset(lambda request: 403 if request.is_of("PUT", f"/{last}") else None)
    options = "--to", to, "--max-shard-size", "20KB"
    assert "credentials" in invoke("convert", tmp_path, store.url, *options, exit_code=1).stderr
    assert last in [request.path for request in proxy.requests if request.method == "PUT"][-1]
    assert not store.sizes()


def test_a_refusal_inside_a_zip_file_is_not_called_corruption(store, proxy, tmp_path):
    torch.save({"weight": torch.ones(1 << 16)}, tmp_path / "a.pt")
    store.upload(tmp_path)
    proxy.reset(lambda each: None if "=0-" in each.headers.get("range", "=0-") else 403)
    error = invoke("inspect", f"{store.url}/a.pt", exit_code=1).stderr
    assert "credentials" in error
    assert "corrupt" not in error


def test_the_commands_name_a_home_folder_that_does_not_exist(tmp_path):
    save(tmp_path, 1)
    for arguments in (["inspect"], ["plan"], ["convert", tmp_path]):
        assert "no such user" in invoke(*arguments, "~nobody-such/x", exit_code=1).stderr


def adapted(alpha):
    model = adapters.add_lora(model_of(0.01, layers=9), r=2, alpha=alpha)
    for name, factor in model.named_parameters():
        if "lora" in name:
            factor.data.fill_(alpha / 100)
    return model


def assert_adapter(url, alpha):
    model, x = adapters.load(model_of(0.01, layers=9), url), torch.ones(64)
    assert torch.equal(model(x), adapted(alpha)(x))


def save_sharded_adapter(url):
    adapters.save(parallelize(adapted(3), dp=bm.world_size()), url)
    model = adapters.load(parallelize(model_of(0.01, layers=9), dp=bm.world_size()), url)
    assert_close(model(torch.ones(1, 64)), adapted(3)(torch.ones(1, 64)))


def test_an_adapter_goes_through_a_store_with_one_request_for_its_weights(store, proxy, pool_of):
    run_on(pool_of("hf", 3), proxy, save_sharded_adapter, store.url)
    assert store.sizes().keys() == {"adapter_config.json", "adapter_model.safetensors"}
    proxy.reset()
    assert_adapter(store.url, 3)
    assert sum(request.is_of("GET", ".safetensors") for request in proxy.requests) == 1


def test_a_pickled_adapter_loads_from_a_store(store, tmp_path):
    adapters.save(adapted(3), tmp_path)
    torch.save(load_file(tmp_path / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_model.safetensors").unlink()
    store.upload(tmp_path)
    assert_adapter(store.url, 3)


@pytest.mark.parametrize("step", [("PUT", "adapter_config"), ("POST", ".safetensors?uploadId")])
def test_a_failed_save_leaves_the_earlier_adapter(store, proxy, step):
    adapters.save(adapted(3), store.url)
    proxy.reset(lambda request: 403 if request.is_of(*step) else None)
    with pytest.raises(PermissionError):
        adapters.save(adapted(5), store.url)
    assert_adapter(store.url, 3)
    assert not store.uploads()


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_an_adapter_never_gets_the_config_of_another_save(store, proxy, method):
    def follows_the_config(request):
        has_config = any(each.is_of("GET", "adapter_config") for each in proxy.requests)
        return has_config and request.is_of(method, ".safetensors")

    adapters.save(adapted(3), store.url)
    proxy.reset(s3.once(follows_the_config, partial(adapters.save, adapted(5), store.url)))
    assert_adapter(store.url, 5)
