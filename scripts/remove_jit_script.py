"""Lets model-center and megatron-core import on torch 2.16, which has no ``torch.jit.script``.

It edits their installed files. The few functions that they scripted then run as plain Python.
"""

from importlib.util import find_spec
from pathlib import Path

FILES = {
    "model_center": ("layer/feedforward.py", "layer/layernorm.py"),
    "megatron": ("core/jit.py",),
}

for package, names in FILES.items():
    for folder in getattr(find_spec(package), "submodule_search_locations", ()):
        for file in filter(Path.exists, (Path(folder, name) for name in names)):
            file.write_text(file.read_text().replace("torch.jit.script", "(lambda plain: plain)"))
