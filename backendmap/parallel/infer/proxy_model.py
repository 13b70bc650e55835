"""A proxy model: the model's own code with fake weights, on the CPU.

Its linears return fixed noise, whatever their input. So it costs little for a model of any size,
needs no real weight, and shows all that happens between one linear and the next.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from xxhash import xxh3_128_digest

from backendmap._compat.nn import clear_forward_hooks
from backendmap._compat.pytree import tree_map_only
from backendmap.checkpoint.io.reader import as_memoryview
from backendmap.model import adapter_state
from backendmap.model.integration import get_integrations
from backendmap.model.storage import ParamRef
from backendmap.parallel import clone
from backendmap.parallel.infer import expert_shapes, fake_weights, user_code
from backendmap.parallel.infer.result_memory import ResultMemory
from backendmap.parallel.tensor.model_info import ModelInfo, tensor_attributes

SelectFeatures = Callable[[torch.Tensor], torch.Tensor]

_SMALL, _FEW_BYTES = 1 << 16, 64 << 10
# An output of up to this many elements is computed once for all runs.
_FEW_OUTPUTS = 1 << 12
# Linears of one width take their outputs from one buffer of noise, each this much further along.
# It is a prime, so that no rearranging of tokens or heads makes one of another.
_SHIFT = 4099
# The starts wrap around at this other prime: a model may have thousands of experts.
_STARTS = 1_000_003


class ProxyModel:
    """A clone of a model with fake weights, ``template``, that each run clones again.

    Attributes:
        functions: the user's functions that a run may call.
        conditions: see ``user_code.find_conditions``.
        expert_owners: the modules whose call may enclose a layer of experts.
    """

    def __init__(self, model: nn.Module) -> None:
        self.fake_weights = fake_weights.FakeWeights()
        self.interner = TensorInterner()
        self.template = clone.clone_model(model, self._make_fake_tensor, _on_cpu)
        for integration in get_integrations():
            integration.use_eager_kernels(self.template)
        # An adapter follows its layer, however that is sharded.
        for module in self.template.modules():
            adapter_state.strip_adapters(module)
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False  # As when it is sharded.
        self.model_info = ModelInfo(self.template)
        self.expert_owners = expert_shapes.find_possible_owners(self.model_info)
        modules = self.model_info.modules.values()
        self.functions = list({f: None for m in modules for f in user_code.user_functions(m)})
        self.conditions = user_code.find_conditions(self.functions)
        for module in modules:
            for name, tensor in (*module._buffers.items(), *tensor_attributes(module)):
                # A condition is to take the branch that it takes in the model.
                if tensor is not None and name not in self.conditions:
                    _perturb_if_neutral(tensor)
        self._noises: dict[torch.Size, tuple[torch.Tensor, torch.Tensor]] = {}
        self._outputs: dict[tuple[str, torch.Size], torch.Tensor] = {}
        self._counts: Counter[int] = Counter()
        self._starts: dict[str, int] = {}
        for name, layer in self.model_info.layers.items():
            self._starts[name] = _SHIFT * self._counts[layer.shape[0]] % _STARTS
            self._counts[layer.shape[0]] += 1

    def _make_fake_tensor(self, ref: ParamRef) -> torch.Tensor:
        if not ref.is_parameter:
            return _on_cpu(ref.raw)
        piece = ref.piece()
        shape = piece.shape
        if not piece.dtype.is_floating_point:
            values = torch.ones(shape, dtype=piece.dtype)
            return nn.Parameter(values, requires_grad=piece.dtype.is_complex)
        if len(shape) < 2:
            # Positive, for code that takes a root or a logarithm.
            return nn.Parameter(1 + fake_weights.noise(shape, ref.path) / 2)
        if torch.Size(shape).numel() > _SMALL:
            return nn.Parameter(self.fake_weights.make(shape, ref.path))
        return nn.Parameter(fake_weights.noise(shape, ref.path) * max(shape[-1], 1) ** -0.5)

    def clone_template(self, *, training: bool, module: str = "") -> nn.Module:
        """Return a clone of the template, or of one module, that no earlier run has changed."""

        def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, nn.Parameter):
                return tensor
            # A large one shares its memory, but not the history that a write to a cache leaves.
            return tensor.data if tensor.numel() > _SMALL else tensor.clone()

        model = clone.reclone(self.model_info.modules[module], copy_tensor)
        for each in model.modules():
            vars(each)["training"] = training
        return model

    def make_output(
        self,
        name: str,
        like: torch.Tensor,
        select: SelectFeatures | None = None,
        memory: ResultMemory | None = None,
    ) -> torch.Tensor:
        """Return a linear's fixed noise, in a new tensor, for an input or output like ``like``.

        Args:
            select: picks the features that are wanted, from the last dimension of a tensor.
            memory: what provides the tensor's memory, in place of torch.
        """
        width = self.model_info.layers[name].shape[0]
        shape = torch.Size((*like.shape[:-1], width))
        if shape.numel() > _FEW_OUTPUTS:
            return self._compute_output(name, shape, select, memory).to(like.dtype)
        if (values := self._outputs.get((name, shape))) is None:
            values = self._outputs[name, shape] = self._compute_output(name, shape, None, None)
        values = values if select is None else select(values)
        return values.to(like.dtype, memory_format=torch.contiguous_format, copy=True)

    def _compute_output(
        self,
        name: str,
        shape: torch.Size,
        select: SelectFeatures | None,
        memory: ResultMemory | None,
    ) -> torch.Tensor:
        width = shape[-1]
        if shape not in self._noises:
            length = shape.numel() + min(_SHIFT * self._counts[width], _STARTS)
            # Features differ in scale, so that a statistic of some is not that of all.
            self._noises[shape] = (
                fake_weights.noise([length], str(shape)),
                torch.linspace(0.3, 1, width),
            )
        noise, scales = self._noises[shape]
        noise = noise.narrow(0, self._starts[name], shape.numel()).view(shape)
        if select is not None:
            noise, scales = select(noise), select(scales)
        values = memory.run(torch.ops.aten.mul.Tensor, noise, scales) if memory else noise * scales
        # Each feature passes a ReLU at least once.
        values.view(-1, values.shape[-1])[:1].abs_().add_(0.05)
        return values


@contextmanager
def remove_hooks_after(model: nn.Module) -> Iterator[nn.Module]:
    """Unhook a clone after its run. Its hooks form cycles, which would keep its tensors alive."""
    # A module that the run adds may be no copy.
    modules = list(model.modules())
    try:
        yield model
    finally:
        for module in modules:
            clear_forward_hooks(module)
            vars(module).pop("forward", None)


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    floats = tensor.is_floating_point()
    if not tensor.is_meta:
        return tensor.detach().to("cpu", torch.float32 if floats else tensor.dtype, copy=True)
    if floats:
        return 1 + fake_weights.noise(tensor.shape, "") / 2
    return torch.full(tensor.shape, tensor.dtype == torch.bool, dtype=tensor.dtype)


def _perturb_if_neutral(buffer: torch.Tensor) -> None:
    """Add noise to a buffer that is all 0 or all 1, since those values would hide its use."""
    is_small = buffer.layout == torch.strided and buffer.numel() <= _SMALL
    if is_small and buffer.is_floating_point() and any((buffer == x).all() for x in (0, 1)):
        buffer.data = buffer + 0.1 + fake_weights.noise(buffer.shape, "").abs() / 8


def prepare_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    """Return the inputs copied to the CPU, with all floats but masks requiring a gradient."""

    def copy_input(name: str, value: Any) -> Any:
        def convert(tensor: torch.Tensor) -> torch.Tensor:
            moved = _on_cpu(tensor)
            needs_grad = moved.is_floating_point() and "mask" not in name
            return moved.requires_grad_().clone() if needs_grad else moved

        # A run may change an object such as a cache.
        return tree_map_only(torch.Tensor, convert, clone.clone_inputs(value))

    return {name: copy_input(name, value) for name, value in inputs.items()}


class TensorInterner:
    """Deduplicates recorded tensors: linears share inputs, and traces share most values."""

    def __init__(self) -> None:
        self._interned: WeakValueDictionary[object, torch.Tensor] = WeakValueDictionary()

    def intern(self, tensor: torch.Tensor) -> None:
        """Make a tensor that will never be modified share the memory of an equal one."""
        is_dense_cpu = (
            type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
        )
        if not (is_dense_cpu and tensor.nbytes > _FEW_BYTES and tensor.is_contiguous()):
            return
        # Each of these flags would go along with the memory.
        if not (tensor.is_conj() or tensor.is_neg() or tensor.is_inference()):
            key = tensor.shape, tensor.dtype, xxh3_128_digest(as_memoryview(tensor))
            if (first := self._interned.setdefault(key, tensor)) is not tensor:
                tensor.data = first.data
