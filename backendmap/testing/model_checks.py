"""Checks of an entire model. The reference is the native model in one process."""

from __future__ import annotations

import copy
import pickle
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

import backendmap as bm
from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.model import traversal
from backendmap.testing.asserts import is_close, is_near, lossy_writes, require, require_close
from backendmap.testing.capabilities import check
from backendmap.testing.models import (
    FROZEN,
    batch,
    built_net,
    can_convert,
    convert_model,
    iter_models,
    loss,
    native_net,
    step,
)
from backendmap.testing.reference import allowed_error, is_quantized

if TYPE_CHECKING:
    from backendmap.testing.suite import Conformance

_TIE = ("embed.weight", "head.weight")


@check("ties")
def a_tie_is_one_tensor(suite: Conformance) -> None:
    model: Any
    if can_convert(suite):
        names, model = _TIE, convert_model(suite)
    else:
        names, model = ("spare.weight", "tied.weight"), built_net(suite)
        model.tied = built_net(suite).spare
        traversal.get_ref(model, names[1]).replace(traversal.get_ref(model, names[0]).raw)
    state = bm.full_state_dict(model)
    require(state[names[0]] is state[names[1]], f"{' and '.join(names)} are no longer tied.")
    with lossy_writes():
        bm.write(model, names[0], torch.randn(bm.read(model, names[0]).shape))
    first, second = (bm.read(model, name) for name in names)
    require(is_close(first, second), f"A write to {names[0]} does not reach its tie {names[1]}.")


@check("frozen")
def frozen_weights_stay_as_they_are(suite: Conformance) -> None:
    for label, model, _ in iter_models(suite):
        with lossy_writes():
            bm.load_full_state_dict(model, bm.full_state_dict(model))
        for name in FROZEN:
            is_trainable = traversal.get_ref(model, name).raw.requires_grad
            require(not is_trainable, f"{label}: {name} was frozen, and now requires a gradient.")
        if "training" in suite.lacks:
            continue
        before = bm.full_state_dict(model)
        step(suite, model, bm.optimizer(model, torch.optim.AdamW, lr=0.1, weight_decay=0.1))
        after = bm.full_state_dict(model)
        for name in (*FROZEN, "spare.weight"):
            require(
                is_close(after[name], before[name]),
                f"{label}: a step moved the frozen or unused {name}.",
            )
        require(
            not is_close(after["up.bias"], before["up.bias"]), f"{label}: a step moved nothing."
        )


@check("training")
def steps_equal_those_of_one_process(suite: Conformance) -> None:
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    for label, model, native in iter_models(suite):
        ours = bm.optimizer(model, torch.optim.SGD, **options)  # type: ignore[arg-type]
        theirs = torch.optim.SGD(native.parameters(), **options)  # type: ignore[arg-type]
        for number in range(3):
            for ids in (batch(number), batch(number + 10)):
                found, expected = loss(model, suite.share(ids)), loss(native, ids)
                message = (
                    f"{label}, step {number}: the mean loss is not one process's. If some ranks "
                    "need the same batch, override share()."
                )
                require_close(bm.average(found), expected, suite.tolerance, message)
                found.backward()
                expected.backward()
            # SGD without clipping shows a gradient of the wrong scale.
            if number == 2:
                norm = nn.utils.clip_grad_norm_(native.parameters(), 0.1)
                message = f"{label}: the gradient's norm is not one process's."
                require_close(bm.clip_grad_norm_(model, 0.1), norm, suite.tolerance, message)
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
            for name, value in native.state_dict().items():
                message = (
                    f"{label}, step {number}: {name} is not one process's. Its gradient must be "
                    "that of the mean of the ranks' losses, not of their sum."
                )
                require_close(bm.read(model, name), value, suite.tolerance, message)


@check("convert")
def a_converted_model_is_the_same_model(suite: Conformance) -> None:
    source, model = native_net(suite), native_net(suite)
    calls: list[None] = []
    model.up.register_forward_hook(lambda *_: calls.append(None))
    for attempt in ("Converted", "Converted twice"):
        model = convert_model(suite, model)
        state, expected = bm.full_state_dict(model), source.state_dict()
        require(list(state) == list(expected), f"{attempt}, its names are {list(state)}.")
        for name, value in expected.items():
            error = allowed_error(suite, model, name)
            require(is_near(state[name], value, error), f"{attempt}, it has another {name}.")
        native = native_net(suite)
        native.load_state_dict(state)
        calls.clear()
        with torch.no_grad():
            message = f"{attempt}, its output is not the native model's."
            require_close(model(batch(0)), native(batch(0)), suite.tolerance, message)
        require(len(calls) == 1, f"{attempt}, a layer's hook runs {len(calls)} times.")


@check("convert")
def a_model_converts_back_to_native(suite: Conformance) -> None:
    model = convert_model(suite)
    with torch.no_grad():
        output = model(batch(0))
    state, native = bm.full_state_dict(model), native_net(suite)
    lossy = {name for name in state if is_quantized(model, name)}
    back: Any = bm.convert(model, to=NATIVE_BACKEND)
    for name, expected in native.named_modules():
        found, where = back.get_submodule(name), f"Back on hf, {name or 'the model'}"
        require(type(found) is type(expected), f"{where} is a {type(found)}.")
        changed = sorted(vars(found).keys() ^ vars(expected).keys())
        require(not changed, f"{where} differs from the native one in the attributes {changed}.")
    for name, expected in native.named_parameters():
        found, where = back.get_parameter(name), f"Back on hf, {name}"
        require(type(found) is nn.Parameter, f"{where} is a {type(found)}.")
        require_close(found, state[name], 0, f"{where} has changed.")
        trains = expected.requires_grad and name not in lossy
        require(found.requires_grad == trains, f"{where} has requires_grad={not trains}.")
    require(back.head.weight is back.embed.weight, "Back on hf, the head is no longer tied.")
    pickled = pickle.dumps(back)
    if suite.backend != NATIVE_BACKEND:
        for package in dispatch.get_mapping(suite.backend)._declared._packages:
            require(package.encode() not in pickled, f"Back on hf, its pickle needs {package}.")
    for candidate in (back, copy.deepcopy(back)):
        require_close(
            candidate(batch(0)), output, suite.tolerance, "Back on hf, the output differs."
        )
