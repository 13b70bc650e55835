"""One rank's program on torch's fake process group, and whether the programs of several match.

The model is parallelized on the meta device. FSDP2 refuses to run there, so for the step it gets
memory that nothing writes to: a meta kernel stands in for each operation on a large tensor.
"""

import pickle
import random
import sys
from collections import Counter, defaultdict
from contextlib import contextmanager
from itertools import combinations, zip_longest
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import backendmap as bm
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.exec_order import ShardedUnit
from backendmap.distributed.process_group import to_bytes
from backendmap.parallel import api, parallelize
from backendmap.parallel.pipeline import stage
from tests.support.placements import local
from tests.support.processes import run

LAYOUT, WORLD = {"pp": 4, "tp": 8, "dp": 32}, 1024
MICROBATCHES, LENGTH = 4, 16
_LARGE = 1 << 20
# They make a weight's gradient of small operands.
_EXPANDING = torch.ops.aten.mm.default, torch.ops.aten.embedding_dense_backward.default


class Event(NamedTuple):
    """A collective, a send or a receive.

    Attributes:
        group: its ranks, and how many groups of the same ranks were made before it.
        tensors: the shape and dtype of each operand and result.
        detail: the reduction, the root, and the integers that the hosts compare.
        peer: the global rank at the other end.
        tag: None on the device's group, where NCCL matches by order alone.
    """

    kind: str
    group: tuple
    tensors: tuple
    detail: tuple = ()
    peer: int | None = None
    tag: int | None = None


class Program(NamedTuple):
    """What one rank holds and does.

    Attributes:
        weights: how many elements it has of each weight, if any.
        messages: what it has sent to other hosts, by their rank and the tag.
    """

    weights: dict
    events: list
    messages: dict


class _Recorder(TorchDispatchMode):
    def __init__(self, inbox):
        super().__init__()
        self.inbox, self.messages, self.events, self.groups = inbox, {}, [], {}
        self.between_hosts = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if func.namespace == "c10d":
            names = (argument.name for argument in func._schema.arguments)
            self._record(func._opname.strip("_"), dict(zip(names, args, strict=False)), tensors)
        is_large = func in _EXPANDING or any(t.is_cpu and t.numel() > _LARGE for t in tensors)
        if func.is_view or FakeTensor in types or not is_large:
            return func(*args, **kwargs)
        return _without_values(func, args, kwargs)

    def _record(self, kind, given, tensors):
        group = dist.ProcessGroup.unbox(given["process_group"])
        ranks = self.groups.setdefault(group.group_name, dist.get_process_group_ranks(group))
        event = Event(kind, group.group_name, tuple((tuple(t.shape), t.dtype) for t in tensors))
        if kind in ("send", "recv"):
            # Only the size must match: torch 2.11 receives its own scalar as a vector.
            flat = tuple(((t.numel(),), t.dtype) for t in tensors)
            peer = ranks[given["dst" if kind == "send" else "src"]]
            event = event._replace(tensors=flat, peer=peer)
            if group.group_name == self.between_hosts:
                event = event._replace(tag=given["tag"])
                self._deliver(event, tensors[0])
            elif kind == "recv" and tensors[0].dtype == torch.int32:
                tensors[0].fill_(1)  # The stages of torch vote for static shapes.
        else:
            reduction = given["reduce_op"].op() if "reduce_op" in given else None
            is_compared = kind == "allreduce" and tensors[0].dtype == torch.int64
            # That of `compare_calls` begins with the hash of the call, such as a plan.
            compared = tensors[0].tolist()[:3] if is_compared else None
            event = event._replace(detail=(reduction, given.get("root_rank"), compared))
        self.events.append(event)

    def _deliver(self, event, tensor):
        """A message that is not there stays zeros. From a later stage, that is "all is well"."""
        if event.kind == "send":
            self.messages[event.peer, event.tag] = to_bytes(tensor)
        elif data := self.inbox.get((event.peer, event.tag)):
            tensor.copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def named_events(self):
        """Return the events, with names for the groups that are the same on all of their ranks."""
        names, made = {}, Counter()
        for name in sorted(self.groups, key=int):
            ranks = tuple(self.groups[name])
            names[name] = ranks, made[ranks]
            made[ranks] += 1
        return [event._replace(group=names[event.group]) for event in self.events]


def _without_values(func, args, kwargs):
    """Run an operation's meta kernel, and return its operands or new tensors as it does."""
    operands = {}

    def to_meta(tensor):
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        operands[id(meta)] = tensor
        return meta

    def from_meta(meta):
        if id(meta) in operands:
            return operands[id(meta)]
        new = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype)
        return new if new.numel() > _LARGE else new.zero_()

    args, kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    kwargs |= {"device": "meta"} if "device" in kwargs else {}
    return tree_map_only(torch.Tensor, from_meta, func(*args, **kwargs))


@contextmanager
def _planning(*arguments):
    """Plans are validated by value, so with the real kernels."""
    with collective_check(*arguments) as check, _disable_current_modes():
        yield check


def _record_program(rank, sizes, length, inbox):
    import transformers

    dist.init_process_group("fake", rank=rank, world_size=WORLD, store=FakeStore())
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    with _Recorder(inbox) as recorder, patch.object(api, "collective_check", _planning):
        model = parallelize(model, **LAYOUT)
        assert all(param.is_meta for param in model.parameters())
        held = {name: local(param).numel() for name, param in model.named_parameters()}
        recorder.between_hosts = bm.parallel_dims(model)._control_group("pp").handle.group_name
        ids = torch.arange(MICROBATCHES * length).view(MICROBATCHES, length)
        model.to_empty(device="cpu")
        with (
            # A step refuses a group that delivers nothing, and the recorder does deliver.
            patch.object(stage, "is_fake_world", lambda: False),
            # It compares the values of weights, within one rank.
            patch.object(ShardedUnit, "check_not_edited"),
        ):
            bm.forward_backward(model, {"input_ids": ids, "labels": ids}, MICROBATCHES)
    return Program(
        {name: count for name, count in held.items() if count},
        recorder.named_events(),
        recorder.messages,
    )


def dry_run(folder, rank, sizes, earlier, length=LENGTH):
    """Return a rank's program for a Llama, given the programs of earlier stages by their ranks."""
    inbox = {
        (sender, tag): data
        for sender, program in earlier.items()
        for (receiver, tag), data in program.messages.items()
        if receiver == rank
    }
    (file := folder / "program").write_bytes(pickle.dumps((rank, sizes, length, inbox)))
    run("-c", f"import {__name__} as module; module.main()", file, fork=True)
    return pickle.loads(file.read_bytes())


def main():
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps(_record_program(*pickle.loads(file.read_bytes()))))


def assert_programs_match(programs):
    """Any two ranks make the collectives that have both in one order, and receive what is sent."""
    for one, other in combinations(programs, 2):
        shared = (
            [e for e in programs[rank].events if e.peer is None and {one, other} <= {*e.group[0]}]
            for rank in (one, other)
        )
        _assert_same(*shared, f"Ranks {one} and {other} differ in collective")
    links = defaultdict(lambda: {"send": [], "recv": []})
    for rank, program in programs.items():
        for event in (event for event in program.events if event.peer in programs):
            ends = (rank, event.peer) if event.kind == "send" else (event.peer, rank)
            links[ends, event.group, event.tag][event.kind].append(event.tensors)
    for ((sender, receiver), *_), link in links.items():
        _assert_same(*link.values(), f"Rank {receiver} does not receive rank {sender}'s message")


def _assert_same(first, second, message):
    for index, (one, other) in enumerate(zip_longest(first, second)):
        assert one == other, f"{message} {index}: {one} and {other}"
