"""The command line and adapters, with sources and targets in a real S3 server."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from typer.testing import CliRunner

from backendmap import checkpoint
from backendmap.cli import app
from tests.checkpoint.stored import save
from tests.support import models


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
