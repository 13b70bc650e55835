"""The cost of imports, type checks and `find`, each beside its baseline in one run."""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path

import torch
from report import Row, report
from torch import nn

import backendmap as bm


class LookupThenIsinstance:
    """The baseline for `check_type`: a cached lookup in one method, `isinstance` in another."""

    def __init__(self, paths: dict[str, str]) -> None:
        self.paths = paths
        self.classes: dict[str, type] = {}

    def lookup(self, kind: str) -> type:
        if kind not in self.classes:
            module, _, name = self.paths[kind].rpartition(".")
            self.classes[kind] = getattr(import_module(module), name)
        return self.classes[kind]

    def check_type(self, obj: object, kind: str) -> bool:
        return isinstance(obj, self.lookup(kind))


def cold_seconds(statement: str, setup: str = "pass") -> float:
    code = f"{setup}; from time import perf_counter as c; t = c(); {statement}; print(c() - t)"
    return float(subprocess.check_output([sys.executable, "-I", "-c", code]))


def imports() -> Iterator[Row]:
    for name in ("hf", "bmt"):
        statements = f"import backendmap; backendmap.BackendMapping({name!r})", "import einops"
        runs = [[cold_seconds(statement) for statement in statements] for _ in range(21)]
        ours, peer = (1e3 * statistics.median(column) for column in zip(*runs, strict=True))
        yield f"import and make the `{name}` mapping / `import einops`", ours, peer, "ms", 1


def plugins() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as none, tempfile.TemporaryDirectory() as many:
        for number in range(200):
            info = Path(many, f"plugin{number}-1.0.dist-info")
            info.mkdir()
            (info / "METADATA").write_text(f"Name: plugin{number}\nVersion: 1.0\n")
            entry = f"[backendmap.backends]\nplugin{number} = plugin{number}:CLASSES\n"
            (info / "entry_points.txt").write_text(entry)
            Path(many, f"plugin{number}.py").write_text('CLASSES = {"linear": "torch.nn.Linear"}')
        # Python lists site-packages as it starts, so have it list these folders beforehand too.
        listed = "import importlib.util; importlib.util.find_spec('absent')"
        paths = [f"import sys; sys.path.append({folder!r}); {listed}" for folder in (many, none)]
        cold_seconds("import backendmap; assert len(backendmap.backends()) >= 202", paths[0])
        statement = "import backendmap; backendmap.BackendMapping('hf')"
        runs = [[cold_seconds(statement, path) for path in paths] for _ in range(101)]
    # Noise is larger than any difference, and only ever adds time.
    ours, peer = (1e3 * min(column) for column in zip(*runs, strict=True))
    yield "import and make the `hf` mapping: 200 plugins / none", ours, peer, "ms", 1.1


def type_checks() -> Iterator[Row]:
    bm.init("bmt", device="cpu")
    build = bm.BackendMapping("bmt").build
    cases = [
        ("hf", "linear", "hit", nn.Linear(1, 1)),
        ("hf", "linear", "miss", nn.ReLU()),
        ("hf", "parameter", "miss", torch.ones(1)),
        ("bmt", "linear", "hit", build("linear", 1, 1)),
        ("bmt", "layer_norm", "hit", build("layer_norm", 1)),
    ]
    for backend, kind, outcome, obj in cases:
        mapping = bm.BackendMapping(backend)
        timers = []
        for subject in (mapping, LookupThenIsinstance(mapping.backend_mapping)):
            assert subject.check_type(obj, kind) == (outcome == "hit")
            names = {"subject": subject, "obj": obj, "kind": kind}
            timers.append(timeit.Timer("subject.check_type(obj, kind)", globals=names))
        timers.append(timeit.Timer("isinstance(obj, cls)", globals=names | {"cls": mapping[kind]}))
        runs = [[timer.timeit(100_000) for timer in timers] for _ in range(25)]
        ours, peer, bare = (1e4 * min(column) for column in zip(*runs, strict=True))
        label = f"`check_type`, {backend} {kind}, {outcome}"
        yield f"{label} / lookup and `isinstance`", ours, peer, "ns", 1
        if (backend, kind) == ("hf", "linear"):
            yield f"{label} / `isinstance` alone", ours, bare, "ns", None


def find_with_torch(model: nn.Module, _: str) -> list[tuple[str, nn.Module]]:
    return [(name, each) for name, each in model.named_modules() if isinstance(each, nn.Linear)]


def find_seconds_per_module(count: int, find: Callable = bm.find) -> float:
    def block() -> nn.Module:
        return nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.LayerNorm(1), nn.Linear(1, 1))

    model = nn.Sequential(*(block() for _ in range(count // 5)))
    times = []
    for _ in range(5):
        start = time.perf_counter()
        found = find(model, "linear")
        times.append(time.perf_counter() - start)
    assert len(found) == count // 5 * 2
    return min(times) / count


def finding() -> Iterator[Row]:
    small, large = (1e6 * find_seconds_per_module(count) for count in (1_000, 100_000))
    peer = 1e6 * find_seconds_per_module(1_000, find_with_torch)
    yield "`find`, time a module / `named_modules` and `isinstance`", small, peer, "µs", None
    yield "`find`, time a module: 100,000 modules / 1,000", large, small, "µs", 1.5


if __name__ == "__main__":
    report(imports, plugins, type_checks, finding)
