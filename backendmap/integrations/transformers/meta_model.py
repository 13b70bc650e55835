"""A Hugging Face model built from its config alone, on the meta device until it is loaded."""

from __future__ import annotations

import json
import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backendmap.core import config_files
from backendmap.core.discovery import import_required
from backendmap.core.messages import point_out_misspelling, suggest
from backendmap.core.paths import expand_home

if TYPE_CHECKING:
    from torch import nn

MAX_CONFIG_MIB = 16
# By how their keys end, the counts of which transformers makes an object each.
_MAX_COUNTS = {
    ("layer", "layers", "blocks", "depth", "depths", "experts"): 10_000,
    ("num_labels",): 1_000_000,
}

_CONFIG = "config.json"


def build_meta_model(source: str) -> nn.Module:
    """Build the model that a hub name or a folder describes. No weights and no code are fetched."""
    path = _find_config_file(source)
    settings = _read_config(path)
    known = import_required("transformers.CONFIG_MAPPING")
    model_type = settings.get("model_type")
    if not isinstance(model_type, str):
        hint = point_out_misspelling(["model_type"], settings.keys() - {"model_type"})
        raise ValueError(f'{path} has no "model_type". Name a model saved by transformers.{hint}')
    settings["model_type"] = model_type = model_type.strip().lower()
    if model_type not in known:
        hint = suggest(model_type, list(known))
        raise ValueError(
            f"{path}: transformers has no model type {model_type!r}, and code that comes with a "
            f"model is never run. Upgrade transformers if the type is new.{hint}"
        )
    try:
        return _build_from_settings(path, settings)
    except KeyError as error:
        # transformers looks a value such as hidden_act's up in a table, and names only the value.
        for key, value in config_files.walk_table(settings):
            if (value,) == error.args:
                raise ValueError(
                    f"{path}: transformers knows no {key:.80} {value!r:.80}. Check its spelling."
                ) from None
        raise


def _build_from_settings(path: Path, settings: dict[str, Any]) -> nn.Module:
    meta = import_required("torch.device")("meta")
    import transformers

    # transformers reads only UTF-8 without a byte order mark, so it gets a clean copy.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _CONFIG).write_text(json.dumps(settings))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with meta:
        if not config.architectures:
            return transformers.AutoModel.from_config(config, trust_remote_code=False)
        name = str(config.architectures[0]).strip()
        cls = getattr(transformers, name, None)
        if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
            raise ValueError(
                f'{path}: transformers has no model class {name!r}. Correct "architectures", '
                "or remove it to see the base model."
            )
        return getattr(transformers, name)._from_config(config)


def load_weights(model: Any, source: str | None) -> nn.Module:
    """Rebuild a meta model in float32, with the safetensors of ``source`` or random weights."""
    import torch

    if source is not None:
        path = expand_home(source)
        where = str(path.parent if path.is_file() else path) if path.exists() else source.strip()
        options = {"config": model.config, "use_safetensors": True, "dtype": torch.float32}
        return type(model).from_pretrained(where, **options)
    torch.manual_seed(0)
    loaded = type(model)._from_config(model.config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in loaded.parameters():
            # Biases that start at zero hide errors.
            parameter.add_(torch.randn_like(parameter), alpha=0.02 * (parameter.dim() < 2))
    return loaded


def _find_config_file(source: str) -> Path:
    path = expand_home(source)
    if path.is_file():
        return path
    if path.is_dir():
        if not (path / _CONFIG).is_file():
            raise ValueError(f"{path} has no {_CONFIG}. Name a folder from save_pretrained().")
        return path / _CONFIG
    if path.is_absolute() or source.startswith("."):
        raise ValueError(f"There is no folder {source}.")
    download = import_required("transformers.utils.cached_file")
    try:
        return Path(download(source.strip(), _CONFIG))
    except Exception as error:
        raise ValueError(
            f"{source} is not a folder, and its {_CONFIG} did not come from the hub: {error}"
        ) from error


def _read_config(path: Path) -> dict[str, Any]:
    settings = config_files.read_config(path, "JSON", json.loads, MAX_CONFIG_MIB)
    for key, value in config_files.walk_table(settings):
        limit = next((n for ends, n in _MAX_COUNTS.items() if key.endswith(ends)), math.inf)
        if isinstance(value, int | float) and value > limit:
            raise ValueError(f"{path}: {key:.80} is {value!s:.40}, and the limit is {limit}.")
    return settings
