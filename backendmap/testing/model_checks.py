"""Checks of a whole model. The plain model in one process is the oracle."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

import backendmap as bm
from backendmap.core import ownership
from backendmap.core.discovery import PLAIN
from backendmap.layers import tree
from backendmap.registry import ConfigBundle, layer_configs
from backendmap.registry.layers import REGISTRIES
from backendmap.registry.table import AUTO
from backendmap.testing.abilities import check, undeclared
from backendmap.testing.comparing import is_close, is_near, lossy_writes, require, require_close
from backendmap.testing.oracle import allowed_error, follow, is_quantized

if TYPE_CHECKING:
    from backendmap.testing.suite import Conformance

_FROZEN = ("down.weight", "gate.bias")
_SIZES = "If it needs round sizes, set size_multiple."
_TIE = ("embed.weight", "head.weight")


class Net(nn.Module):
    """Has a tie, frozen weights, a bare parameter, a buffer, and a layer that it never uses."""

    def __init__(self, make: Callable[..., nn.Module], multiple: int) -> None:
        super().__init__()
        words, width, odd = 24 * multiple, 12 * multiple, 7 * multiple
        self.embed = make("embedding", words, width)
        self.norm = make("layer_norm", width)
        self.up = make("linear", width, odd)
        self.gate = make("linear", odd, odd)
        self.down = make("linear", odd, width, bias=False)
        self.spare = make("linear", width, width)
        self.final = make("rms_norm", width)
        self.head = make("linear", width, words, bias=False)
        self.temperature = nn.Parameter(torch.tensor([0.3 / multiple]))
        self.register_buffer("shift", torch.randn(width))
        for name in _FROZEN:
            tree.slot_at(self, name).raw.requires_grad_(False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embed(ids) + self.shift
        x = x + self.down(self.gate(self.up(self.norm(x)).tanh()).relu_())
        return self.head(self.final(x)) * self.temperature


def _plain_net(suite: Conformance, *, tied: bool = True) -> Any:
    torch.manual_seed(0)
    net: Any = Net(bm.BackendMapping(PLAIN).build, suite.size_multiple)
    if tied:
        net.head.weight = net.embed.weight
    return net.to(bm.device())


def _built_net(suite: Conformance) -> Any:
    mapping, plain = bm.BackendMapping(suite.backend), ownership.mapping(PLAIN)
    own = []

    def make(kind: str, *args: Any, **kwargs: Any) -> nn.Module:
        layer = plain.build(kind, *args, **kwargs)
        if kind not in mapping:
            return layer
        bundle: ConfigBundle[Any] = ConfigBundle(AUTO, layer_configs.from_layer(kind, layer))
        if REGISTRIES[kind]._choose(bundle, suite.backend).chosen is None:
            return layer
        own.append(kind)
        return mapping.build(kind, *args, **kwargs)

    torch.manual_seed(0)
    net = Net(make, suite.size_multiple)
    require("linear" in own, f"No implementation takes a linear of the kit's model. {_SIZES}")
    return net.to(bm.device())


def _converted(suite: Conformance, model: nn.Module | None = None) -> Any:
    model = bm.convert(model or _plain_net(suite), suite.backend)
    fault = f"convert() took no layer of the kit's model. The backend needs a builder. {_SIZES}"
    require(bm.detect(model) == suite.backend, fault)
    return model


def _converts(suite: Conformance) -> bool:
    return "convert" not in suite.lacks and not undeclared(suite.backend, "convert")


def _models(suite: Conformance) -> Iterator[tuple[str, Any, Any]]:
    """Yield each way to the backend, the model, and a plain one with what ``read`` gives."""
    for way in ("built", "converted") if _converts(suite) else ("built",):
        model = _built_net(suite) if way == "built" else _converted(suite)
        plain = follow(model, _plain_net(suite, tied=way == "converted"))
        yield f"A {way} model", model, plain


def _batch(step: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(step)
    return torch.randint(24, (2 * bm.world_size(), 5), generator=generator).to(bm.device())


def _loss(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(1, 1).flatten())


def _step(suite: Conformance, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    _loss(model, suite.share(_batch(0))).backward()
    optimizer.step()
    optimizer.zero_grad()


@check("ties")
def a_tie_is_one_tensor(suite: Conformance) -> None:
    model: Any
    if _converts(suite):
        names, model = _TIE, _converted(suite)
    else:
        names, model = ("spare.weight", "twin.weight"), _built_net(suite)
        model.twin = _built_net(suite).spare
        tree.slot_at(model, names[1]).replace(tree.slot_at(model, names[0]).raw)
    state = bm.full_state_dict(model)
    require(state[names[0]] is state[names[1]], f"{' and '.join(names)} are no longer tied.")
    with lossy_writes():
        bm.write(model, names[0], torch.randn(bm.read(model, names[0]).shape))
    first, second = (bm.read(model, name) for name in names)
    require(is_close(first, second), f"A write to {names[0]} does not reach its tie {names[1]}.")


@check("frozen")
def frozen_weights_stay_as_they_are(suite: Conformance) -> None:
    for label, model, _ in _models(suite):
        with lossy_writes():
            bm.load_full_state_dict(model, bm.full_state_dict(model))
        for name in _FROZEN:
            thawed = tree.slot_at(model, name).raw.requires_grad
            require(not thawed, f"{label}: {name} was frozen, and now requires a gradient.")
        if "training" in suite.lacks:
            continue
        before = bm.full_state_dict(model)
        _step(suite, model, bm.optimizer(model, torch.optim.AdamW, lr=0.1, weight_decay=0.1))
        after = bm.full_state_dict(model)
        for name in (*_FROZEN, "spare.weight"):
            require(is_close(after[name], before[name]), f"{label}: a step moved the idle {name}.")
        require(
            not is_close(after["up.bias"], before["up.bias"]), f"{label}: a step moved nothing."
        )


@check("training")
def steps_equal_those_of_one_process(suite: Conformance) -> None:
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    for label, model, plain in _models(suite):
        ours = bm.optimizer(model, torch.optim.SGD, **options)  # type: ignore[arg-type]
        theirs = torch.optim.SGD(plain.parameters(), **options)  # type: ignore[arg-type]
        for step in range(3):
            for batch in (_batch(step), _batch(step + 10)):
                found, expected = _loss(model, suite.share(batch)), _loss(plain, batch)
                fault = (
                    f"{label}, step {step}: the mean loss is not one process's. If some ranks "
                    "need the same batch, override share()."
                )
                require_close(bm.average(found), expected, suite.tolerance, fault)
                found.backward()
                expected.backward()
            # SGD without clipping shows a gradient of the wrong scale.
            if step == 2:
                norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
                fault = f"{label}: the gradient's norm is not one process's."
                require_close(bm.clip_grad_norm_(model, 0.1), norm, suite.tolerance, fault)
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
            for name, value in plain.state_dict().items():
                fault = (
                    f"{label}, step {step}: {name} is not one process's. Its gradient must be "
                    "that of the mean of the ranks' losses, not of their sum."
                )
                require_close(bm.read(model, name), value, suite.tolerance, fault)


@check("convert")
def a_converted_model_is_the_same_model(suite: Conformance) -> None:
    source, model = _plain_net(suite), _plain_net(suite)
    calls: list[None] = []
    model.up.register_forward_hook(lambda *_: calls.append(None))
    for attempt in ("Converted", "Converted twice"):
        model = _converted(suite, model)
        state, expected = bm.full_state_dict(model), source.state_dict()
        require(list(state) == list(expected), f"{attempt}, its names are {list(state)}.")
        for name, value in expected.items():
            error = allowed_error(suite, model, name)
            require(is_near(state[name], value, error), f"{attempt}, it has another {name}.")
        plain = _plain_net(suite)
        plain.load_state_dict(state)
        calls.clear()
        with torch.no_grad():
            fault = f"{attempt}, its output is not the plain model's."
            require_close(model(_batch(0)), plain(_batch(0)), suite.tolerance, fault)
        require(len(calls) == 1, f"{attempt}, a layer's hook runs {len(calls)} times.")


@check("convert")
def a_model_comes_back_plain(suite: Conformance) -> None:
    model = _converted(suite)
    with torch.no_grad():
        output = model(_batch(0))
    state, plain = bm.full_state_dict(model), _plain_net(suite)
    lossy = {name for name in state if is_quantized(model, name)}
    back: Any = bm.convert(model, to=PLAIN)
    for name, expected in plain.named_modules():
        found, where = back.get_submodule(name), f"Back on hf, {name or 'the model'}"
        require(type(found) is type(expected), f"{where} is a {type(found)}.")
        changed = sorted(vars(found).keys() ^ vars(expected).keys())
        require(not changed, f"{where} differs from the plain one in the attributes {changed}.")
    for name, expected in plain.named_parameters():
        found, where = back.get_parameter(name), f"Back on hf, {name}"
        require(type(found) is nn.Parameter, f"{where} is a {type(found)}.")
        require_close(found, state[name], 0, f"{where} has changed.")
        trains = expected.requires_grad and name not in lossy
        require(found.requires_grad == trains, f"{where} has requires_grad={not trains}.")
    require(back.head.weight is back.embed.weight, "Back on hf, the head is no longer tied.")
    pickled = pickle.dumps(back)
    if suite.backend != PLAIN:
        for package in ownership.mapping(suite.backend)._declared._packages:
            require(package.encode() not in pickled, f"Back on hf, its pickle needs {package}.")
    for twin in (back, copy.deepcopy(back)):
        require_close(twin(_batch(0)), output, suite.tolerance, "Back on hf, the output differs.")
