"""Checks that the ranks of a tensor-parallel group have the same inputs, up to rounding."""

from typing import Any

import torch
from megatron.core import tensor_parallel as tp
from torch import nn

from backendmap.plugin import Group

_FINGERPRINT = "_input_fingerprint"
_CURE = "Give them the same batch, and for dropout the same seed."


def _fingerprint(x: torch.Tensor) -> torch.Tensor:
    flat = x.detach().flatten().float()
    checksum = (flat * torch.arange(len(flat), device=flat.device).cos()).sum()
    count = checksum.new_full((), len(flat))  # A copy from the host would wait for the GPU.
    return torch.stack([checksum, -checksum, count, -count, flat.norm()])


def _agree(fingerprints: torch.Tensor, group: Any) -> torch.Tensor:
    """Collective: return whether the ranks agree on each fingerprint."""
    Group.of(group).all_reduce(fingerprints, "max")
    highest, lowest, most, fewest, norm = fingerprints.unbind(-1)
    return ~(highest + lowest > 1e-3 * norm) & (most == -fewest)


def check_replicated(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Collective: return a layer's input. Raise if it differs across the layer's group."""
    if layer.tp_group.size() > 1:
        torch._assert_async(
            _agree(_fingerprint(x), layer.tp_group),
            f"The ranks of a tensor-parallel group have different inputs. {_CURE}",
        )
    return x


def record_inputs(layer: nn.Module) -> None:
    """Have one of Megatron's own layers sum up its inputs' fingerprints, if it takes full ones."""
    if _FINGERPRINT in vars(layer) or vars(layer).get("is_expert"):
        return
    if type(layer) in (tp.ColumnParallelLinear, tp.VocabParallelEmbedding):
        group = vars(layer)["tp_group"]
        if group is not None and group.size() > 1:
            vars(layer)[_FINGERPRINT] = 0
            layer.register_forward_pre_hook(_record, with_kwargs=True)


def _record(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    x = args[0] if args else kwargs["input_"]
    vars(layer)[_FINGERPRINT] = vars(layer)[_FINGERPRINT] + _fingerprint(x)


def check_recorded_inputs(model: nn.Module, device: torch.device) -> None:
    """Collective: raise on all ranks if a layer's inputs have differed since the last check."""
    by_group: dict[Any, dict[str, torch.Tensor]] = {}
    for name, layer in model.named_modules():
        if (state := vars(layer)).get(_FINGERPRINT) is not None:
            total, state[_FINGERPRINT] = torch.zeros(5, device=device) + state[_FINGERPRINT], 0
            by_group.setdefault(state["tp_group"], {})[name or "the model"] = total
    for group, totals in by_group.items():
        differs = (~_agree(torch.stack(list(totals.values())), group)).int()
        Group.of(torch.distributed.group.WORLD).all_reduce(differs, "max")
        if differs.any():
            raise RuntimeError(
                "The ranks of a tensor-parallel group gave different inputs to "
                f"{list(totals)[int(differs.argmax())]}. {_CURE}"
            )
