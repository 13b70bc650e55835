"""What a folder's config says about the files that hold the weights."""

from __future__ import annotations

import sys
from typing import Any


def pop_main_file(config: dict[str, Any]) -> object:
    """Remove and return the name that replaces ``model.safetensors``, if there is one."""
    return config.pop("transformers_weights", None)


def extra_files(config: dict[str, Any]) -> tuple[str, ...]:
    """Return the further files of the config's class. Only an imported transformers is asked."""
    classes = getattr(sys.modules.get("transformers"), "CONFIG_MAPPING", {})
    model_type = config.get("model_type")
    is_known = isinstance(model_type, str) and model_type in classes
    return getattr(classes[model_type], "extra_files", ()) if is_known else ()
