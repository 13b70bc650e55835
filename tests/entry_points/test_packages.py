"""What holds for the source of every plugin in entry_points/."""

import ast
from importlib import import_module

import pytest

from tests.support.processes import ROOT

PUBLIC = ["backendmap", "backendmap.layout", "backendmap.plugin", "backendmap.registry"]
PLUGINS = sorted((ROOT / "entry_points").glob("*/backendmap_*/__init__.py"))


@pytest.mark.parametrize("plugin", PLUGINS, ids=lambda path: path.parent.name)
def test_a_plugin_uses_only_public_names(plugin):
    for file in plugin.parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "backendmap":
                assert node.module in PUBLIC
                assert {name.name for name in node.names} <= set(import_module(node.module).__all__)
            elif isinstance(node, ast.Import):
                assert not any(name.name.startswith("backendmap.") for name in node.names)
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "bm":
                assert node.attr in import_module("backendmap").__all__


def lines(*patterns):
    files = [file for pattern in patterns for file in (ROOT / "entry_points").glob(pattern)]
    assert files
    return sum(len(file.read_text().splitlines()) for file in files)


def test_the_plugins_to_copy_are_short():
    assert lines("example/backendmap_example/__init__.py") < 10
    assert lines("template/backendmap_template/*.py", "template/test_*.py") < 150
    assert lines("torchao/backendmap_torchao/*.py") < 150
