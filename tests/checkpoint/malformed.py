"""Writes a malformed file of each kind that backendmap parses, and opens it under a memory cap."""

import io
import json
import pickle
import resource
import sys
import zipfile
from pathlib import Path

import torch

from backendmap import adapters, checkpoint
from backendmap.checkpoint import reading
from backendmap.parallel import ParallelPlan
from backendmap.registry import ConfigBundle, LinearConfig, ModuleConfig

SPARE_BYTES, CPU_SECONDS = 420 << 20, 60
INDEX = json.loads(Path(__file__).with_name("format1").joinpath("index.json").read_text())
TOO_LARGE = "too much memory to parse.*BACKENDMAP_PARSE_MIB"


class Block(ModuleConfig):
    linears: list[ConfigBundle[LinearConfig]]


class Allocation:
    def __reduce__(self):
        return bytearray, (1 << 32,)


def open_pickle(path):
    return reading.open_checkpoint(path.parent if path.name == ".metadata" else path, pickles=True)


READERS = {
    "index.json": checkpoint.read,
    "model.safetensors": checkpoint.read,
    "model.safetensors.index.json": checkpoint.read,
    "adapter_config.json": lambda path: adapters.load(torch.nn.Linear(1, 1), path.parent),
    "plan.json": ParallelPlan.load,
    "block.json": Block.load,
    "block.toml": Block.load,
    "model.pt": open_pickle,
    ".metadata": open_pickle,
}


def repeated(table, item, count):
    """Return the table's JSON, with the item that many times in place of "..."."""
    return json.dumps(table).replace('"..."', ",".join([item] * count))


def keys(count, value=0):
    return {f"{number:x}": value for number in range(count)}


def safetensors(header, size=0):
    text = header if isinstance(header, str) else json.dumps(header)
    return len(text).to_bytes(8, "little") + text.encode() + bytes(size)


def spans(size, *offsets):
    entries = ({"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for a, b in offsets)
    return safetensors(dict(zip("ab", entries, strict=False)), size)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def packed_again(compression):
    source = zipfile.ZipFile(io.BytesIO(saved({"a": torch.rand(99), "b": torch.rand(99)})))
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    return file.getvalue()


def doubled(kind):
    """Return 2**60 numbers in 60 objects."""
    value = 0
    for _ in range(60):
        value = kind([value, value])
    return value


def cycle():
    value = {}
    value["self"] = value
    return value


# By name: the file, a function that returns its contents, and the error.
CASES = {
    "empty files": (
        "index.json",
        lambda: repeated({**INDEX, "files": ["..."]}, "{}", 10**6),
        r"'files\.0\.name': Field required",
    ),
    "empty tensors": (
        "index.json",
        lambda: json.dumps({**INDEX, "tensors": keys(500_000, {})}),
        r"'tensors\.0\.dtype': Field required",
    ),
    "unknown keys": ("index.json", lambda: json.dumps(INDEX | keys(500_000)), "Unknown key '0'"),
    "bad sizes": (
        "index.json",
        lambda: repeated({**INDEX, "layouts": [[[0, ["..."], []]]]}, '""', 10**6),
        r"'layouts\.0\.0\.1\.0'",
    ),
    "many objects": ("index.json", lambda: "[" + "{}," * 20_000_000, TOO_LARGE),
    "many lines": ("index.json", lambda: "{" + "  \n" * 3_000_000 + "x", "line 3000001"),
    "same offsets": ("model.safetensors", lambda: spans(4, (0, 4), (0, 4)), "'a' and 'b' overlap"),
    "overlap": ("model.safetensors", lambda: spans(6, (2, 6), (0, 4)), "'b' and 'a' overlap"),
    "hole": ("model.safetensors", lambda: spans(6, (0, 2), (4, 6)), "before 'b' are in no tensor"),
    "tail": ("model.safetensors", lambda: spans(6, (0, 4)), "last bytes are in no tensor"),
    "large header": ("model.safetensors", lambda: safetensors("[" + "{}," * 20_000_000), TOO_LARGE),
    "many shards": (
        "model.safetensors.index.json",
        lambda: json.dumps({"weight_map": {key: key for key in keys(300_000)}}),
        "0 is missing",
    ),
    "misspelt map": (
        "model.safetensors.index.json",
        lambda: '{"weight-map": {}}',
        "Did you mean 'weight_map'",
    ),
    "many patterns": (
        "adapter_config.json",
        lambda: json.dumps({"peft_type": "LORA", "rank_pattern": keys(500_000, 2)}),
        "over 50,000 entries",
    ),
    "bad segments": (
        "plan.json",
        lambda: repeated({"a": {"style": "row", "sizes": {"n": ["..."]}}}, "0", 2 * 10**6),
        r"sizes\.n\.0",
    ),
    "empty bundles": (
        "block.json",
        lambda: repeated({"linears": ["..."]}, "{}", 300_000),
        r"linears\.0\.name is missing",
    ),
    "dotted inline key": (
        "block.toml",
        lambda: "a = {" + "a." * 200_000 + "a = 1}",
        "200,000 dots",
    ),
    "dotted keys": (
        "block.toml",
        lambda: "".join(f"{key}{'.a' * 999} = 1\n" for key in keys(400)),
        "999 dots",
    ),
    "dotted header": (
        "block.toml",
        lambda: f"[a{'.a' * 999}]\n" + "".join(f"{key}=1\n" for key in keys(100_000)),
        "999 dots",
    ),
    "shared lists": ("model.pt", lambda: saved(doubled(list)), TOO_LARGE),
    "cycle": ("model.pt", lambda: saved(cycle()), "contain themselves"),
    "allocation": ("model.pt", lambda: saved(Allocation()), TOO_LARGE),
    "expanded": ("model.pt", lambda: saved({"a": torch.ones(1).expand(1 << 40)}), "expanded far"),
    "compressed": ("model.pt", lambda: packed_again(zipfile.ZIP_DEFLATED), "is compressed"),
    "moved": ("model.pt", lambda: packed_again(zipfile.ZIP_STORED), "not where torch.save puts"),
    "shared tuples": (".metadata", lambda: pickle.dumps(doubled(tuple)), TOO_LARGE),
    "deep key": (".metadata", lambda: b"})" + b"\x85" * 10**6 + b"Ns.", "nested too deeply"),
    "far memo": (".metadata", lambda: b"Nr\xff\xff\xff\x7f.", TOO_LARGE),
}


def main(root):
    """Print the error of each case. Running out of memory or CPU time ends the process."""
    # A CUDA build of torch has mapped gigabytes already.
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    report = {}
    for case, (name, make, _) in CASES.items():
        path, data = root / case / name, make()
        path.parent.mkdir()
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        del data
        report[case] = "It was accepted."
        try:
            READERS[name](path)
        except ValueError as error:
            report[case] = str(error)
        path.unlink()
    print(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
