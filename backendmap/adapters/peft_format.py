"""PEFT's adapter_config.json and its names for tensors. PEFT itself is never imported."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from backendmap.adapters.inject import check_lora
from backendmap.adapters.layers import Lora
from backendmap.core import config_files
from backendmap.model import traversal
from backendmap.model.description import is_transposed
from backendmap.model.integration import get_integration
from backendmap.model.storage import ParamRef

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
# PEFT has no BitFit, and would drop a new bias in silence. It refuses this type.
OWN_TYPE, OWN_VERSION = "BITFIT", 1

_FACTORS = {
    "lora_A.weight": ("lora_A", False),
    "lora_B.weight": ("lora_B", False),
    "lora_embedding_A": ("lora_A", True),
    "lora_embedding_B": ("lora_B", True),
}
_READ = {
    *("peft_type", "r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "bias", "modules_to_save", "init_lora_weights", "bitfit_version"),
}
# The tensors show which layers were chosen. The rest does not bear on a trained adapter's output.
_WITHOUT_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config"),
}
# The others change the base weights too.
_INITS = (True, False, "gaussian", "eva", "orthogonal")
_MAX_REPEATS = 3


def lora_key(path: str, name: str, is_lookup: bool) -> str:
    ending = next(end for end, meant in _FACTORS.items() if meant == (name, is_lookup))
    return PREFIX + traversal.join_name(path, ending)


def base_key(path: str, name: str, has_lora: bool) -> str:
    return PREFIX + traversal.join_name(path, f"base_layer.{name}" if has_lora else name)


def parse_key(key: str) -> tuple[str, str, bool | None]:
    """Return the layer, the tensor's name in it, and for a factor whether it is a lookup's."""
    dotted = "." + key.removeprefix(PREFIX)
    for ending, (name, is_lookup) in _FACTORS.items():
        if dotted.endswith(f".{ending}"):
            return dotted[1 : -len(ending) - 1], name, is_lookup
    path, _, name = dotted.rpartition(".")
    return path.removesuffix(".base_layer")[1:], name, None


@dataclass(frozen=True)
class PeftConfig:
    path: Path
    table: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> PeftConfig:
        given = config_files.read_config(path, "JSON", config_files.parse_json, 16)
        try:
            given = config_files.normalize_keys(given, _READ | _WITHOUT_EFFECT)
            # PEFT has a default for a number that is missing, but none for a null.
            kept = {k: v for k, v in given.items() if v is not None or k in ("r", "lora_alpha")}
            config = cls(path, kept)
            config._check()
        except (NotImplementedError, ValueError) as error:
            raise type(error)(f"{path}: {error}") from None
        return config

    def _word(self, key: str, default: object) -> Any:
        value = self.table.get(key, default)
        return value.strip().lower() if isinstance(value, str) else value

    @property
    def is_own(self) -> bool:
        return self._word("peft_type", None) == OWN_TYPE.lower()

    def _check(self) -> None:
        table = self.table
        if "peft_type" not in table:
            raise ValueError('"peft_type" is missing. Add "peft_type": "LORA".')
        odd = [key for key, value in table.items() if value and key not in _READ | _WITHOUT_EFFECT]
        hint = " Remove a key that PEFT does not have either." * bool(odd)
        if self._word("peft_type", None) != "lora" and not self.is_own:
            odd, hint = ["peft_type"], f' It reads the types "LORA" and "{OWN_TYPE}".'
        odd += ["init_lora_weights"] * (self._word("init_lora_weights", True) not in _INITS)
        odd += ["bias"] * (self._word("bias", "none") not in ("none", "all", "lora_only"))
        if odd:
            shown = ", ".join(f"{key!r:.60} = {table[key]!r:.60}" for key in odd[:5])
            raise NotImplementedError(
                f"backendmap does not implement {shown}.{hint} For another method or option of "
                "PEFT, load the adapter with PEFT, and merge it."
            )
        if table.get("bitfit_version", OWN_VERSION) != OWN_VERSION:
            raise ValueError("it has a newer format. Upgrade backendmap.")
        if not isinstance(table.get("use_rslora", False), bool):
            raise ValueError('Expected "use_rslora" as true or false.')
        if not _is_list_of_text(table.get("modules_to_save", [])):
            raise ValueError('Expected "modules_to_save" as a list of names.')
        rank, alpha = table.get("r", 8), table.get("lora_alpha", 8)
        check_lora(rank, alpha, table.get("lora_dropout", 0.0))
        for value in self._patterns("rank_pattern").values():
            check_lora(value, alpha, 0.0)
        for value in self._patterns("alpha_pattern").values():
            check_lora(rank, value, 0.0)

    def _patterns(self, key: str) -> dict[str, Any]:
        patterns = self.table.get(key, {})
        if not isinstance(patterns, dict):
            raise ValueError(f'Expected "{key}" as an object.')
        for pattern in patterns:
            # Python's matcher can take forever over repeats of repeats.
            bare = re.sub(r"\\.", "x", pattern)
            choices = sum(map(bare.count, "*+{")) + (bare.count("?") + bare.count("(")) // 3
            if len(pattern) > 500 or choices > _MAX_REPEATS or re.search(r"\)[*+{]", bare):
                raise ValueError(f"{pattern!r:.80} in {key} repeats too much. List the names.")
            try:
                re.compile(rf"(.*\.)?({pattern})$")
            except (OverflowError, re.error) as error:
                raise ValueError(f"{pattern!r:.80} in {key} is no pattern: {error}.") from None
        return patterns

    def _for(self, name: str, key: str, patterns: str) -> Any:
        table = self.table.get(patterns, {})
        matches = (v for p, v in table.items() if re.match(rf"(.*\.)?({p})$", name))
        return next(matches, table.get(name, self.table.get(key, 8)))

    def lora_for(self, name: str, is_lookup: bool) -> Lora:
        rank = self._for(name, "r", "rank_pattern")
        alpha = self._for(name, "lora_alpha", "alpha_pattern")
        alpha *= math.sqrt(rank) if self.table.get("use_rslora") else 1
        return Lora(rank, alpha, float(self.table.get("lora_dropout", 0.0)), is_lookup)

    @property
    def trains_biases(self) -> bool:
        return self.is_own or self._word("bias", "none") != "none"

    def is_spare(self, key: str) -> bool:
        """With ``bias="all"``, PEFT also writes a copied module's bias under its inner names."""
        inner = {"modules_to_save", "original_module"} & set(key.split("."))
        return bool(inner) and self.copies(key)

    def leaves_out(self, name: str) -> bool:
        """Whether a list of targets lacks this layer. PEFT would pass its tensors over."""
        ends = self.table.get("target_modules")
        return _is_list_of_text(ends) and not any(f".{name}".endswith(f".{e}") for e in ends or ())

    def copies(self, name: str) -> bool:
        """Whether PEFT trained a copy of the module that holds this tensor."""
        return any(f"{own}." in f"{name}." for own in self.table.get("modules_to_save", ()))


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def build_config(
    named: dict[str, nn.Module],
    loras: dict[str, Lora],
    copied: list[str],
    *,
    biases: bool,
    new_biases: bool,
) -> dict[str, Any]:
    model: Any = named[""]
    table: dict[str, Any] = {"peft_type": "LORA", "task_type": None, "inference_mode": True}
    if new_biases or not loras:
        table |= {"peft_type": OWN_TYPE, "bitfit_version": OWN_VERSION}
    table |= get_integration(model).adapter_config(model)
    if not loras:
        return table
    ((rank, _),) = Counter(lora.rank for lora in loras.values()).most_common(1)
    ((alpha, _),) = Counter(lora.alpha for lora in loras.values()).most_common(1)
    exact = {f"^{re.escape(name)}": lora for name, lora in loras.items()}
    return table | {
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": max(lora.dropout for lora in loras.values()),
        "target_modules": _target_modules(list(named), set(loras)),
        "rank_pattern": {name: lora.rank for name, lora in exact.items() if lora.rank != rank},
        "alpha_pattern": {name: lora.alpha for name, lora in exact.items() if lora.alpha != alpha},
        "fan_in_fan_out": all(is_transposed(ParamRef("", named[name], "weight")) for name in loras),
        "bias": "all" if biases else "none",
        "modules_to_save": copied or None,
    }


def _target_modules(names: list[str], chosen: set[str]) -> list[str] | str:
    """Return the shortest form by which PEFT finds just these layers."""
    for ends in ({name.rpartition(".")[2] for name in chosen}, chosen):
        dotted = tuple(f".{end}" for end in ends)
        if {name for name in names if name in ends or name.endswith(dotted)} == chosen:
            return sorted(ends)
    return "|".join(map(re.escape, sorted(chosen)))
