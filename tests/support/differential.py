"""Programs that combine a small model, a user's habits and a layout, beside one process.

`run` executes the same program twice on each rank: on the parallelized model with its replica's
batch, and on the plain model with the mean loss of all batches.
"""

import copy
import re
from dataclasses import dataclass
from functools import partial
from math import prod

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap.parallel import CPInput, CPOutput, infer_plan, parallelize
from tests.support.mixtures import Sparse

WIDTH, VOCABULARY, STEPS = 6, 13, 2


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 7),
            nn.Linear(7, WIDTH),
        )

    def forward(self, x):
        return x + self.down(self.between(self.up(self.norm(x))))

    def between(self, hidden):
        return hidden.tanh()


class Scaled(MLP):
    """Has a parameter for each hidden feature."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(7))

    def between(self, hidden):
        return hidden.tanh() * self.gain


class Centered(MLP):
    """Mixes its hidden features, so it cannot be sharded."""

    def between(self, hidden):
        return (hidden - hidden.mean(-1, keepdim=True)).tanh()


class Attention(nn.Module):
    """Three heads that share one KV head."""

    def __init__(self):
        super().__init__()
        self.q, self.out = nn.Linear(WIDTH, 6), nn.Linear(6, WIDTH, bias=False)
        self.k, self.v = nn.Linear(WIDTH, 2, bias=False), nn.Linear(WIDTH, 2)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, 2)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Multihead(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, 3)
        self.gate = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        h = self.norm(x).transpose(0, 1)
        return x + self.attention(h, h, h, need_weights=False)[0].transpose(0, 1) * self.gate(x)


class FusedExperts(Sparse):
    def __init__(self, form="stacked"):
        super().__init__(form, count=3, top_k=2, dropout=0.0)

    def forward(self, x):
        return x + super().forward(x)


class ListedExperts(FusedExperts):
    def __init__(self):
        super().__init__("list")


DENSE, SPARSE = (MLP, Scaled, Centered, Attention, Multihead), (FusedExperts, ListedExperts)
LAYERS = {cls.__name__: cls for cls in DENSE + SPARSE}


class Body(nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.enter, self.leave = nn.Identity(), nn.Identity()
        self.layers = nn.ModuleList(LAYERS[kind]() for kind in kinds)
        self.order, self.reentrant = range(len(kinds)), None

    def forward(self, ids):
        x = self.enter(self.embed(ids))
        for layer in (self.layers[index] for index in self.order):
            is_plain = self.reentrant is None or not x.requires_grad
            x = layer(x) if is_plain else checkpoint(layer, x, use_reentrant=self.reentrant)
        return self.leave(x)


class Model(nn.Module):
    def __init__(self, kinds, tied):
        super().__init__()
        self.body, self.head = Body(kinds), nn.Linear(WIDTH, VOCABULARY, bias=not tied)
        self.temperature = nn.Parameter(torch.tensor(0.9))
        if tied:
            self.head.weight = self.body.embed.weight

    def forward(self, ids):
        return self.head(self.body(ids)) * self.temperature


CP_PLAN = {"body.enter": {"input": CPInput(1)}, "body.leave": CPOutput(1)}

# What is done to the model before it is sharded, or after.
SETUP = ["mask hook", "norm hook", "freeze", "lora", "early optimizer", "late hook", "late lora"]
# How the loss is made.
LOSSES = [
    *("own head", "penalty", "two calls", "checkpoint", "reentrant", "paths", "reorder"),
    "late reorder",
]
# What happens between the passes, and around the step.
ROUTINE = [
    *("accumulate", "two backwards", "torch clip", "our clip", "clip value", "keep zeros"),
    *("model.zero_grad", "evaluate", "inference mode", "idle forward", "fail forward"),
    *("fail backward", "ema", "reload", "load full", "thaw", "clamp", "scaler", "cast"),
]
LORAS = {"lora", "late lora"}
# A pipeline makes one call and one backward pass for each micro-batch, through its layers in order.
NOT_PIPELINED = {*LOSSES, "two backwards", "idle forward"} - {"checkpoint"}
# These hooks are not linear, and would get each micro-batch's gradient.
NOT_PIPELINED |= {"norm hook", "late hook"}
SCHEDULES = ["1F1B", "GPipe", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble"]
OPTIMIZERS = ["sgd", "adamw", "foreach", "ours", "closure", "by hand"]


@dataclass(frozen=True)
class Program:
    kinds: tuple
    tied: bool
    optimizer: str
    habits: frozenset
    find_unused_parameters: bool
    seed: int


def programs(layout):
    left_out = NOT_PIPELINED if "pp" in layout else set()
    choices = ([n for n in names if n not in left_out] for names in (SETUP, LOSSES, ROUTINE))
    habits = (st.sets(st.sampled_from(names), max_size=3) for names in choices)
    kinds = st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=2).map(tuple)
    if "ep" in layout:
        kinds = kinds.filter(lambda names: any(LAYERS[name] in SPARSE for name in names))
    return st.builds(
        Program,
        kinds,
        st.booleans(),
        st.sampled_from(OPTIMIZERS),
        st.tuples(*habits).map(lambda sets: frozenset().union(*sets)),
        st.booleans(),
        st.integers(0, 9),
    )


def check_program(pool_of, backend, layout, program):
    """Run a program on a layout's ranks."""
    options = {"tp_size": layout["tp"]} if backend == "bmt" and "tp" in layout else {}
    pool = pool_of(
        backend, prod(layout.get(axis, 1) for axis in ("tp", "cp", "dp", "pp")), **options
    )
    try:
        pool.run(run, {"program": program, "backend": backend, "layout": layout})
    except BaseException:
        print(program)  # A rank's failure is shown without hypothesis's notes.
        raise


def run(program, backend, layout):
    """Assert that all that the program sees is as in one process, or is a stated error."""
    replicas = layout.get("dp", 1)
    ours = (PipelinedRun if "pp" in layout else Run)(
        program, replicas, partial(_parallelize, program, layout)
    )
    try:
        ours.train()
    except (RuntimeError, NotImplementedError, ValueError) as error:
        if not any(re.search(text, str(error)) for text in _refusals(program, backend, layout)):
            raise
        return
    theirs = Run(program, replicas)
    theirs.train()
    assert [label for label, _ in ours.seen] == [label for label, _ in theirs.seen]
    for (label, found), (_, expected) in zip(ours.seen, theirs.seen, strict=True):
        assert_close(found, expected, msg=lambda text, label=label: f"{label}: {text}")


def _refusals(program, backend, layout):
    if "paths" in program.habits and "dp" in layout and not program.find_unused_parameters:
        yield r"body\.layers\.\d.*find_unused_parameters=True"
    if "paths" in program.habits and {"dp", "ep"} <= layout.keys():
        yield "must run the same layers of experts|replicas differ in the experts"
    has_frozen_shards = {"tp", "ep"} & layout.keys() and {"freeze", *LORAS} & program.habits
    if "penalty" in program.habits and (backend == "bmt" or has_frozen_shards):
        yield "is sharded.*weight_decay" + "|different meshes" * ("ep" in layout)
    if "sequence_parallel" in layout and {"MLP", "Attention"}.isdisjoint(program.kinds):
        yield "the plan has none"
    if "cast" in program.habits and backend == "bmt":
        yield "cannot change its dtype"
    if (LORAS & program.habits or "ep" in layout) and backend == "bmt":
        yield "Use load_full_state_dict"


_plans = {}


def _parallelize(program, layout, model):
    key = program.kinds, program.tied
    if "tp" in layout and key not in _plans:
        _plans[key] = infer_plan(Model(*key), {"ids": _batch(0)}).tp_plan
    sparse = (at for at, kind in enumerate(program.kinds) if LAYERS[kind] in SPARSE)
    cp_plan = CP_PLAN | {f"body.layers.{at}": "tokenwise" for at in sparse}
    return parallelize(
        model,
        **layout,
        plan=bm.parallel.ParallelPlan(tp_plan=_plans.get(key, {}), cp_plan=cp_plan),
        example_inputs={"ids": _batch(0)},
        find_unused_parameters=program.find_unused_parameters,
        schedule=SCHEDULES[
            program.seed % (5 if len(program.kinds) + 2 >= 2 * layout.get("pp", 9) else 2)
        ],
    )


def _batch(seed):
    return torch.randint(VOCABULARY, (2, 5), generator=torch.Generator().manual_seed(seed))


def _fail(*_):
    raise torch.OutOfMemoryError("out of memory")


def _full(value):
    return value.full_tensor() if hasattr(value, "full_tensor") else value


class Run:
    """One execution of a program. Without `shard`, it is the plain model's."""

    def __init__(self, program, replicas, shard=None):
        self.program, self.replicas, self.shard = program, replicas, shard
        self.has, self.seen, self.batches = program.habits.__contains__, [], 100 * program.seed

    def train(self):
        self.set_up()
        for step in range(STEPS):
            self.interrupt(step)
            self.step()
            self.between_steps(step)
        self.seen.append(("weights", dict(bm.full_state_dict(self.model))))

    def set_up(self):
        torch.manual_seed(self.program.seed)
        model = self.model = Model(self.program.kinds, self.program.tied).double()
        first = next(model.body.layers[0].children())
        if self.has("mask hook"):
            model.head.weight.register_hook(lambda grad: grad * (torch.arange(13) > 3)[:, None])
        # One process would run it in the nested backward pass of each replica's batch.
        if self.has("norm hook") and not self.has("reentrant"):
            first.weight.register_hook(lambda grad: grad / (1 + grad.norm()))
        if self.has("lora"):
            self.add_lora()
        if self.has("freeze"):
            first.requires_grad_(False)
        is_early = self.has("early optimizer") and not self.has("late lora")
        if is_early:
            self.make_optimizer()
        if self.shard:
            self.model = self.shard(model)
        if self.has("late lora") and not self.has("lora"):
            self.add_lora()
        if self.has("late hook") and (last := self.parameters("body.layers")[-1]).requires_grad:
            is_linear = self.has("reentrant")  # As for the norm hook.
            last.register_hook(lambda grad: grad * 2 if is_linear else (grad * 30).tanh() / 10)
        if not is_early:
            self.make_optimizer()
        self.ema = copy.deepcopy(self.model) if self.has("ema") else None
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=self.has("scaler"))

    def parameters(self, prefix=""):
        return [
            param for name, param in bm.find(self.model, "parameter") if name.startswith(prefix)
        ]

    def add_lora(self):
        torch.manual_seed(0)
        names = [name for name, _ in bm.find(self.model, "linear") if name.startswith("body")]
        names = [name for name in names if not name.endswith("out_proj")]  # It is never called.
        bm.adapters.add_lora(self.model, names, r=2, also_train=["head"])

    def make_optimizer(self):
        kind, parameters = self.program.optimizer, self.model.parameters()
        if kind == "ours" and self.shard:
            self.optimizer = bm.optimizer(self.model, torch.optim.AdamW, lr=0.01, eps=1e-3)
        elif kind in ("ours", "adamw", "foreach"):
            self.optimizer = torch.optim.AdamW(
                parameters, 0.01, eps=1e-3, foreach=kind == "foreach"
            )
        else:
            self.optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.5, weight_decay=0.1)

    def loss(self):
        """Return this replica's loss, or in one process the mean of all."""
        self.batches += self.replicas
        if self.shard:
            loss = self.replica_loss(bm.parallel_dims(self.model).rank("dp"))
            self.seen.append(("loss", bm.average(_full(loss.detach()))))
            return loss
        loss = torch.stack([self.replica_loss(index) for index in range(self.replicas)]).mean()
        self.seen.append(("loss", loss.detach()))
        return loss

    def replica_loss(self, replica):
        model, seed, count = self.model, self.batches + replica, len(self.program.kinds)
        order = [*range(count)] if not self.has("reorder") else [count - 1, 0, 0]
        if self.has("late reorder") and self.batches > 100 * self.program.seed + self.replicas:
            order = order[1:] or [0, 0]
        if self.has("paths"):
            order = order[seed % 2 :][: 1 + seed % 3]
        model.body.order = order
        model.body.reentrant = self.has("reentrant") or (False if self.has("checkpoint") else None)
        loss = 0
        for ids in (_batch(seed + 50 * call) for call in range(1 + self.has("two calls"))):
            if self.has("own head"):
                logits = F.linear(model.body(ids), model.head.weight, model.head.bias)
            else:
                logits = model(ids)
            loss = loss + F.cross_entropy(logits.flatten(0, 1), ids.roll(1, 1).flatten())
        if self.has("penalty") and torch.is_grad_enabled():  # Otherwise it is a local read.
            loss = loss + 0.01 * sum(p.square().sum() for p in model.parameters())
        return loss

    def forward_backward(self):
        loss = self.scaler.scale(self.loss())
        if self.has("two backwards"):
            loss.backward(retain_graph=True)
        loss.backward()

    def backward(self):
        for _ in range(1 + self.has("accumulate")):
            self.forward_backward()
        self.scaler.unscale_(self.optimizer)
        if self.has("torch clip"):
            self.seen.append(
                ("norm", _full(nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)))
            )
        if self.has("our clip"):
            clip = bm.clip_grad_norm_ if self.shard else nn.utils.clip_grad_norm_
            self.seen.append(("norm", clip(self.model if self.shard else self.parameters(), 0.2)))
        if self.has("clip value"):
            nn.utils.clip_grad_value_(self.model.parameters(), 0.02)

    def step(self):
        if self.program.optimizer == "closure" and not self.has("scaler"):
            self.optimizer.step(self.backward)
        elif self.program.optimizer == "by hand" and not self.has("scaler"):
            self.backward()
            with torch.no_grad():
                for param in (p for p in self.model.parameters() if p.grad is not None):
                    param -= 0.1 * param.grad
        else:
            self.backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.zero_grad(set_to_none=not self.has("keep zeros"))

    def zero_grad(self, set_to_none=True):
        (self.model if self.has("model.zero_grad") else self.optimizer).zero_grad(set_to_none)

    def interrupt(self, step):
        """Passes that lead to no step."""
        if self.has("inference mode"):
            with torch.inference_mode():
                self.loss()
        if self.has("idle forward"):
            self.loss()
        for habit in filter(self.has, ("fail forward", "fail backward")):
            hook = _fail if habit == "fail forward" else self.fail_later
            with self.model.body.enter.register_forward_hook(hook):
                try:
                    self.failing_pass()
                except torch.OutOfMemoryError:
                    self.seen.append((habit, step))
            self.zero_grad()

    def failing_pass(self):
        self.replica_loss(0).backward()

    def fail_later(self, module, args, output):
        if output.requires_grad:
            output.register_hook(_fail)

    @torch.no_grad()
    def between_steps(self, step):
        model = self.model
        if self.has("evaluate"):
            model.body.order = [0]
            self.seen.append(("logits", model.eval()(_batch(step))))
            model.train()
        if self.has("clamp"):
            for param in model.parameters():
                param.clamp_(-0.5, 0.5)
        if self.ema is not None:
            for target, source in zip(self.ema.parameters(), model.parameters(), strict=True):
                target.mul_(0.5).add_(source, alpha=0.5)
            self.seen.append(("ema", self.ema(_batch(step))))
        if self.has("reload"):
            model.load_state_dict(copy.deepcopy(model.state_dict()))
        if self.has("load full"):
            model.load_state_dict({k: v * 0.9 for k, v in bm.full_state_dict(model).items()})
        if self.has("thaw"):
            model.requires_grad_(True)
        if self.has("cast") and step == STEPS - 1:
            model.float().double()


class PipelinedRun(Run):
    """Makes its passes with `forward_backward`, in micro-batches of one row."""

    def loss(self):
        self.batches += self.replicas
        loss = self.replica_loss(bm.parallel_dims(self.model).rank("dp"))
        self.seen.append(("loss", loss / self.scaler.get_scale()))

    forward_backward = loss

    def replica_loss(self, replica):
        body, ids = self.model.body, _batch(self.batches + replica)
        body.order = range(len(self.program.kinds))
        body.reentrant = False if self.has("checkpoint") else None
        scale = self.scaler.scale(torch.ones((), dtype=torch.float64))

        def loss_fn(logits, batch):
            return scale * F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

        return bm.forward_backward(
            self.model, {"ids": ids, "labels": ids.roll(1, 1)}, 2, loss_fn=loss_fn
        )

    def failing_pass(self):
        try:
            self.replica_loss(0)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            _fail()  # Another stage's error comes as a plain RuntimeError.
