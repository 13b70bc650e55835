"""docs/api.md is the record of the public interface, and the code keeps to it."""

import re

import pytest

import backendmap
from backendmap import adapters, cli, layout, registry
from tests.docs import api

RECORDED = api.PAGE.read_text(encoding="utf-8")


def test_no_public_signature_is_changed_or_gone():
    lost = api.broken(api.signatures(RECORDED), api.signatures(api.render()))
    assert lost == [], f"Users rely on these. If that is meant, run `{api.COMMAND} --breaking`."


def test_the_reference_has_every_name_and_summary_of_the_code():
    assert api.render() == RECORDED, f"docs/api.md is stale. Run `{api.COMMAND}`."


def test_each_name_has_a_summary_and_comes_up_on_its_page():
    for module, name, obj, page in api.public():
        text = (api.PAGE.parent / page.partition("#")[0]).read_text(encoding="utf-8")
        assert obj.__doc__, f"{module}.{name} has no docstring."
        assert re.search(rf"\b{name}\b", text), f"Explain {module}.{name} in {page}."


@pytest.mark.parametrize(
    ("owner", "attribute", "value", "lost"),
    [
        (adapters, "__all__", ["remove"], "backendmap.adapters: merge(model)"),
        (backendmap, "rank", lambda group: 0, "backendmap: rank()"),
        (
            layout.Mesh,
            "coordinate",
            lambda self, at: 0,
            "backendmap.layout: Mesh .coordinate(rank)",
        ),
        (registry.ModuleBase, "priority", 1, "backendmap.registry: ModuleBase .priority = 0"),
        (cli.app, "registered_commands", cli.app.registered_commands[1:], "doctor --json"),
    ],
    ids=["name", "argument", "method", "default", "command"],
)
def test_a_change_is_noticed(monkeypatch, owner, attribute, value, lost):
    monkeypatch.setattr(owner, attribute, value)
    gone = api.signatures(RECORDED) - api.signatures(api.render())
    assert any(signature.endswith(lost) for signature in gone)
