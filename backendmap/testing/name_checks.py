"""Checks of a backend's class mapping and dotted paths."""

from __future__ import annotations

import json
import subprocess
import sys
from typing import TYPE_CHECKING

from torch import nn

import backendmap as bm
from backendmap.core import dispatch
from backendmap.core.imports import import_object
from backendmap.model import traversal
from backendmap.registry import ModuleBase
from backendmap.registry.layers import REGISTRIES
from backendmap.testing.asserts import require
from backendmap.testing.capabilities import check
from backendmap.testing.samples import ARGUMENTS, iter_samples

if TYPE_CHECKING:
    from backendmap.testing.suite import Conformance

_LIST_NEW_IMPORTS = """
import json, sys
sys.path[:] = json.loads(sys.argv[2])
import backendmap
before = set(sys.modules)
mapping = backendmap.BackendMapping(sys.argv[1])
for kind in mapping:
    mapping.check_type(object(), kind)
print()
print(json.dumps(sorted(sys.modules.keys() - before)))
"""


@check("laziness")
def declaring_imports_no_framework(suite: Conformance) -> None:
    command = [sys.executable, "-c", _LIST_NEW_IMPORTS, suite.backend, json.dumps(sys.path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    require(done.returncode == 0, f"Its mapping cannot be made in a new process:\n{done.stderr}")
    imported = set(json.loads(done.stdout.splitlines()[-1]))
    frameworks = {"torch", *dispatch.get_mapping(suite.backend)._declared._packages}
    require(
        not imported & frameworks,
        f"Merely making its mapping imports {', '.join(sorted(imported & frameworks))}. "
        "Name classes by dotted path, and keep imports out of the declaring package.",
    )


@check("type_checks")
def each_kind_loads_and_rejects_other_objects(suite: Conformance) -> None:
    mapping = bm.BackendMapping(suite.backend)
    for kind in mapping:
        mapping.load(kind)
        others = [None, object(), *([] if kind == "module" else [nn.ReLU()])]
        for other in others:
            require(not mapping.check_type(other, kind), f"{other!r} passes for its {kind}.")


@check("type_checks")
def each_declared_path_loads(suite: Conformance) -> None:
    declared = dispatch.get_mapping(suite.backend)._declared
    for which in ("storage", "runtime"):
        dispatch.get_component(suite.backend, which)
    keys = {registry.associated_class(): registry.key for registry in REGISTRIES.values()}
    for key, paths in declared._implementations.items():
        for path in paths.values():
            cls = import_object(path, suite.backend, declared._packages)
            require(
                isinstance(cls, type) and issubclass(cls, ModuleBase), f"{path} is no ModuleBase."
            )
            right = next((keys[base] for base in cls.__mro__ if base in keys), key)
            require(right == key, f"{path} is listed under {key!r}, and belongs under {right!r}.")
            served = right not in keys.values() or any(
                registry.key == key and kind in declared._classes
                for kind, registry in REGISTRIES.items()
            )
            require(served, f"{path} builds a {key}, but the backend names no class for that.")


@check("type_checks")
def each_layer_is_of_its_own_kind_alone(suite: Conformance) -> None:
    mapping = bm.BackendMapping(suite.backend)
    for sample in iter_samples(suite):
        layer = traversal.unwrap(sample.layer)
        kinds = [kind for kind in ARGUMENTS if kind in mapping and mapping.check_type(layer, kind)]
        require(
            kinds == [sample.kind],
            f"{sample.label}: check_type accepts this {type(layer).__name__} as {kinds}, and "
            f"should as {sample.kind!r} alone. Name its class in `also`. A class that serves "
            "several kinds needs `decide`, and a builder.",
        )
        found = bm.find(nn.Sequential(nn.ReLU(), sample.layer), sample.kind)
        require(found == [("1", layer)], f"{sample.label}: find() gives {found}, not this layer.")
