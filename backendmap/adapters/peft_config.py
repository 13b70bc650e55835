"""Reading and writing PEFT's adapter_config.json."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from backendmap.adapters import tokens
from backendmap.adapters.inject_planner import check_lora
from backendmap.adapters.layers import Lora, get_loras
from backendmap.adapters.targets import has_suffix
from backendmap.core import config_files
from backendmap.core.messages import point_out_misspelling
from backendmap.core.paths import AnyPath
from backendmap.model.description import is_transposed
from backendmap.model.integration import get_integration
from backendmap.model.storage import ParamRef

# PEFT has no BitFit, and would silently drop a new bias. It rejects this type instead.
BITFIT_TYPE, BITFIT_VERSION = "BITFIT", 1

_FLAGS = ("use_rslora", "use_dora", "lora_bias", "ensure_weight_tying")
_NUMBERS = (
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern"),
    *("bitfit_version", tokens.OPTION),
)
_USED_KEYS = {
    *("peft_type", "bias", "modules_to_save", "init_lora_weights", "target_parameters"),
    *_FLAGS,
    *_NUMBERS,
}
# The tensors show which layers were chosen. The rest does not bear on a trained adapter's output.
_IGNORED_KEYS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
    # These count only with their init_lora_weights.
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_KNOWN_KEYS = _USED_KEYS | _IGNORED_KEYS
# PEFT's other initializations change the base weights too.
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
# PEFT ties adapters only if its config names one of these.
_EMBEDDING_NAMES = ("embed_tokens", "lm_head")
_MAX_REPEATS = 3
_MAX_PATTERNS = 50_000


@dataclass(frozen=True)
class PeftConfig:
    """The contents of an adapter_config.json.

    Attributes:
        old_names: what the file calls each layer or tensor that has been renamed since.
    """

    path: AnyPath
    table: dict[str, Any]
    old_names: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: AnyPath) -> PeftConfig:
        """Read and validate a config. Raise for an option that is not implemented."""
        given = config_files.read_config(path, "JSON", config_files.parse_json, 16)
        try:
            given = config_files.normalize_keys(given, _KNOWN_KEYS)
            # PEFT has a default for a number that is missing, but none for a null.
            kept = {k: v for k, v in given.items() if v is not None or k in ("r", "lora_alpha")}
            kept |= {key: _as_numbers(kept[key]) for key in _NUMBERS if key in kept}
            config = cls(path, kept)
            config._check()
        except (NotImplementedError, ValueError) as error:
            raise type(error)(f"{path}: {error}") from None
        return config

    def _get_normalized(self, key: str, default: object) -> Any:
        value = self.table.get(key, default)
        return value.strip().lower() if isinstance(value, str) else value

    @property
    def is_bitfit(self) -> bool:
        return self._get_normalized("peft_type", None) == BITFIT_TYPE.lower()

    def has(self, option: str) -> bool:
        """Whether an option is turned on."""
        return bool(self.table.get(option))

    @property
    def trains_lora_b(self) -> bool:
        """MiCA leaves it frozen."""
        return self._get_normalized("init_lora_weights", True) != "mica"

    def _names(self, name: str) -> list[str]:
        """Return a name of the model's, and that in the file if it differs."""
        return list(dict.fromkeys([name, self.old_names.get(name, name)]))

    def _is_listed(self, name: str, suffixes: Iterable[str]) -> bool:
        return any(has_suffix(own, end) for end in suffixes for own in self._names(name))

    @property
    def token_indices(self) -> Any:
        """Return ``trainable_token_indices``, with today's names of the layers."""
        given = self.table.get(tokens.OPTION)
        if not isinstance(given, dict):
            return given

        def rename(end: str) -> str:
            return next((new for new, old in self.old_names.items() if has_suffix(old, end)), end)

        return {rename(end): indices for end, indices in given.items()}

    @property
    def ties_loras(self) -> bool:
        """Whether PEFT gives a tied head the embedding's LoRA, even if the file has none for it."""
        targets = self.table.get("target_modules", ())
        saved = self.table.get("modules_to_save", ())
        has_copy, has_lora = (
            any(name.rpartition(".")[2] in _EMBEDDING_NAMES for name in names)
            for names in (saved, targets if _is_list_of_str(targets) else ())
        )
        return self.has("ensure_weight_tying") and has_lora and not has_copy

    def _check(self) -> None:
        table = self.table
        if "peft_type" not in table:
            hint = point_out_misspelling(["peft_type"], table) or ' Add "peft_type": "LORA".'
            raise ValueError(f'"peft_type" is missing.{hint}')
        unsupported = [key for key, value in table.items() if value and key not in _KNOWN_KEYS]
        hint = " Remove a key that PEFT does not have either." * bool(unsupported)
        hint += point_out_misspelling(sorted(_KNOWN_KEYS - table.keys()), unsupported)
        if self._get_normalized("peft_type", None) != "lora" and not self.is_bitfit:
            unsupported, hint = ["peft_type"], f' It reads the types "LORA" and "{BITFIT_TYPE}".'
        unsupported += ["init_lora_weights"] * (
            self._get_normalized("init_lora_weights", True) not in _SUPPORTED_INITS
        )
        unsupported += ["bias"] * (
            self._get_normalized("bias", "none") not in ("none", "all", "lora_only")
        )
        if unsupported:
            shown = ", ".join(f"{key!r:.60} = {table[key]!r:.60}" for key in unsupported[:5])
            raise NotImplementedError(
                f"backendmap does not implement {shown}.{hint} For another method or option of "
                "PEFT, load the adapter with PEFT, and merge it."
            )
        if table.get("bitfit_version", BITFIT_VERSION) != BITFIT_VERSION:
            raise ValueError("it has a newer format. Upgrade backendmap.")
        for key in _FLAGS:
            if not isinstance(table.get(key, False), bool):
                raise ValueError(f'Expected "{key}" as true or false.')
        if self.has("use_dora") and self.has("lora_bias"):
            raise ValueError('PEFT allows only one of "use_dora" and "lora_bias". Turn one off.')
        if self.has(tokens.OPTION):
            tokens.check_indices(table[tokens.OPTION])
        for key in ("modules_to_save", "target_parameters"):
            if not _is_list_of_str(table.get(key, [])):
                raise ValueError(f'Expected "{key}" as a list of names.')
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
        if len(patterns) > _MAX_PATTERNS:
            raise ValueError(f'"{key}" has over {_MAX_PATTERNS:,} entries. Use fewer patterns.')
        for pattern in patterns:
            # Python's matcher can backtrack forever on nested quantifiers.
            bare = re.sub(r"\\.", "x", pattern)
            choices = sum(map(bare.count, "*+{")) + (bare.count("?") + bare.count("(")) // 3
            if len(pattern) > 500 or choices > _MAX_REPEATS or re.search(r"\)[*+{]", bare):
                raise ValueError(f"{pattern!r:.80} in {key} repeats too much. List the names.")
            try:
                re.compile(rf"(.*\.)?({pattern})$")
            except (OverflowError, re.error) as error:
                raise ValueError(f"{pattern!r:.80} in {key} is no pattern: {error}.") from None
        return patterns

    def _layer_option(self, name: str, key: str, patterns: str, count: int) -> Any:
        table = self.table.get(patterns, {})
        matches = (
            v
            for own in self._names(name)
            for p, v in table.items()
            if re.match(rf"(.*\.)?({p})$", own)
        )
        return next(matches, table.get(name, count * self.table.get(key, 8)))

    def rank_and_alpha(self, name: str, count: int = 1) -> tuple[int, float]:
        """Return those of a layer or a parameter, with the patterns and rsLoRA's scale applied.

        Args:
            count: how many of the targets have been fused into it, which multiplies the defaults.
        """
        rank = self._layer_option(name, "r", "rank_pattern", count)
        alpha = self._layer_option(name, "lora_alpha", "alpha_pattern", count)
        return rank, alpha * math.sqrt(rank) if self.table.get("use_rslora") else alpha

    @property
    def dropout(self) -> float:
        return float(self.table.get("lora_dropout", 0.0))

    def targets_parameter(self, name: str) -> bool:
        """Whether ``target_parameters`` has this parameter."""
        return self._is_listed(name, self.table.get("target_parameters", ()))

    def may_convert(self, parameter: str, layers: list[str]) -> bool:
        """Whether PEFT may turn some of ``target_modules`` into this parameter.

        It does so with "all-linear", a pattern, and names that were linears under transformers 4.
        """
        targets = self.table.get("target_modules", [])
        return not _is_list_of_str(targets) or any(
            has_suffix(parameter, end) or not any(has_suffix(n, end) for n in layers)
            for end in targets
        )

    @property
    def trains_biases(self) -> bool:
        return self.is_bitfit or self._get_normalized("bias", "none") != "none"

    def is_redundant(self, key: str) -> bool:
        """Whether a key is a duplicate that loading skips.

        With ``bias="all"``, PEFT also writes a copied module's bias under its inner names. With
        the embeddings, it writes the rows that trained tokens have replaced.
        """
        if ".token_adapter.trainable_tokens_original" in key:
            return True
        inner = {"modules_to_save", "original_module"} & set(key.split("."))
        return bool(inner) and self.in_modules_to_save(key)

    def excludes(self, name: str) -> bool:
        """Whether a list of ``target_modules`` lacks this layer. PEFT would skip its tensors."""
        suffixes = self.table.get("target_modules")
        return _is_list_of_str(suffixes) and not self._is_listed(name, suffixes or ())

    def in_modules_to_save(self, name: str) -> bool:
        """Whether PEFT trained a copy of the module that holds this tensor."""
        return self.copied_module(name) is not None

    def copied_module(self, name: str) -> str | None:
        """Return the outermost module of ``modules_to_save`` that holds this tensor, if any."""
        found = [
            own[: own.index(f"{end}.") + len(end)]
            for own in (f"{each}." for each in self._names(name))
            for end in self.table.get("modules_to_save", ())
            if f"{end}." in own
        ]
        return min(found, key=len, default=None)


def _as_numbers(value: Any) -> Any:
    """Return a JSON value with 2 for each 2.0 or "2". What is no number stays as it is."""
    if isinstance(value, dict):
        return {key: _as_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_numbers, value))
    with suppress(ValueError):
        value = float(value) if isinstance(value, str) else value
    return config_files.as_integer(value)


def _is_list_of_str(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def build_config(
    named: dict[str, nn.Module],
    adapter_name: str,
    modules_to_save: list[str],
    *,
    has_experts: bool,
    biases: bool,
    new_biases: bool,
    token_indices: dict[str, list[int]],
    ties_tokens: bool,
) -> dict[str, Any]:
    """Return the contents of adapter_config.json for one of a model's adapters."""
    model: Any = named[""]
    loras = {
        lora.target_name(n): lora
        for n, layer in named.items()
        for lora in get_loras(layer, adapter_name)
    }
    layers = {name for name, lora in loras.items() if isinstance(lora, Lora)}
    parameters = sorted(loras.keys() - layers)
    table: dict[str, Any] = {"peft_type": "LORA", "task_type": None, "inference_mode": True}
    if new_biases or not loras:
        table |= {"peft_type": BITFIT_TYPE, "bitfit_version": BITFIT_VERSION}
    table |= get_integration(model).adapter_config(model)
    if not loras:
        return table
    ((rank, _),) = Counter(lora.rank for lora in loras.values()).most_common(1)
    ((alpha, _),) = Counter(lora.alpha for lora in loras.values()).most_common(1)
    exact = {f"^{re.escape(name)}": lora for name, lora in loras.items()}
    # Only those in use, since an older PEFT warns of options that it does not know.
    options: dict[str, Any] = {
        "use_dora": any(lora.use_dora for lora in loras.values()),
        "lora_bias": any(lora.has_bias for lora in loras.values()),
        "ensure_weight_tying": ties_tokens or any(lora.is_tied for lora in loras.values()),
        tokens.OPTION: token_indices,
    }
    table |= {key: value for key, value in options.items() if value}
    return table | {
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": max(lora.dropout for lora in loras.values()),
        "target_modules": _target_modules(list(named), layers, has_experts),
        **({"target_parameters": parameters} if parameters else {}),
        "rank_pattern": {name: lora.rank for name, lora in exact.items() if lora.rank != rank},
        "alpha_pattern": {name: lora.alpha for name, lora in exact.items() if lora.alpha != alpha},
        "fan_in_fan_out": not parameters
        and all(is_transposed(ParamRef("", named[name], "weight")) for name in layers),
        "bias": "all" if biases else "none",
        "modules_to_save": modules_to_save or None,
    }


def _target_modules(names: list[str], chosen: set[str], has_experts: bool) -> list[str] | str:
    """Return the shortest form by which PEFT finds just these layers."""
    # PEFT would take a shared expert's "up_proj" for the fused experts as well.
    shortest = chosen if has_experts else {name.rpartition(".")[2] for name in chosen}
    for suffixes in (shortest, chosen):
        dotted = tuple(f".{end}" for end in suffixes)
        if {name for name in names if name in suffixes or name.endswith(dotted)} == chosen:
            return sorted(suffixes)
    return "|".join(map(re.escape, sorted(chosen)))
