"""FSDP2's parameter group, with a call before each of its collectives. Imports FSDP2."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.features import DATA_PARALLEL, find, require
from backendmap._compat.fsdp import param_groups

_PACKAGE = "torch.distributed.fsdp._fully_shard"
TrainingState = find(f"{_PACKAGE}._fsdp_common:TrainingState", DATA_PARALLEL)
ShardedState = find(f"{_PACKAGE}._fsdp_param:ShardedState", DATA_PARALLEL)
if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
else:
    FSDPParamGroup = find(f"{_PACKAGE}._fsdp_param_group:FSDPParamGroup", DATA_PARALLEL)


class Observer(Protocol):
    """What an `ObservedGroup` calls."""

    def request_all_gather(self) -> None: ...

    def request_reduce(self, used: Sequence[bool]) -> list[bool]: ...

    def after_unshard(self) -> None: ...

    def before_reshard(self) -> None: ...

    def communicating(self) -> Any: ...


class ObservedGroup(FSDPParamGroup):
    """Takes the place of one group's class. It also accepts parameters of several dtypes.

    FSDP2's own work is local, so it skips the ``__torch_function__`` of marked parameters.
    """

    observer: Observer
    state: Any
    fsdp_params: list[Any]

    @classmethod
    def install(cls, module: Any, observer: Observer) -> ObservedGroup:
        """Return the observed group of a module that ``fully_shard`` was given."""
        require(DATA_PARALLEL)
        state = module._get_fsdp_state()
        if groups := param_groups(state):
            (group,) = groups
            group.__class__ = cls
        else:  # A root whose parameters are all in its layers. FSDP2 does not see this group.
            group = object.__new__(cls)
            group.fsdp_params, group.modules = [], (module,)
            group._sharded_state = ShardedState.SHARDED
        group.observer, group.state = observer, state
        return group

    def count(self) -> int:
        return len(self.fsdp_params)

    def gather_in(self, dtypes: Sequence[torch.dtype]) -> None:
        """Give each gathered parameter a dtype of its own. Its gradient keeps the stored one."""
        for param, dtype in zip(self.fsdp_params, dtypes, strict=True):
            if dtype != param.sharded_param.dtype:
                param.mp_policy = MixedPrecisionPolicy(dtype, param.sharded_param.dtype)
                param.init_dtype_attrs(param.mp_policy)

    def shard_lengths(self) -> list[int]:
        """Return how many elements of each parameter, in turn, a rank hands to the all-gather."""
        return [param.padded_sharded_param_size.numel() for param in self.fsdp_params]

    def init_root(self) -> None:
        """Tell FSDP2 that this is the root, before it takes the first module called for that."""
        self.state._lazy_init()

    def reset_root(self) -> None:
        """Reshard the entire model, and forget the pass that was running.

        Older torch has no ``reset_iter_state``, and that of newer drops the accumulated gradients.
        """
        if not self.state._is_root:
            return
        shared = self.state._state_ctx
        for state in shared.all_states:
            state._training_state = TrainingState.IDLE
            for group in param_groups(state):
                _wait_for_collectives(group)
                group._training_state = TrainingState.IDLE
                group._to_sharded()
        self.state._comm_ctx.post_forward_order.clear()
        shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False

    def iter_names(self, index: int) -> Iterator[tuple[nn.Module, str]]:
        """Yield each module that holds a parameter, with the parameter's name on it."""
        info = self.fsdp_params[index]._module_info
        yield info.module, info.param_name
        yield from zip(info.shared_modules, info.shared_param_names, strict=True)

    def sharded_params(self) -> list[nn.Parameter]:
        return [param.sharded_param for param in self.fsdp_params]

    def unsharded_params(self) -> list[nn.Parameter]:
        """Return the gathered parameters, which exist from the first gather on."""
        return [p._unsharded_param for p in self.fsdp_params if hasattr(p, "_unsharded_param")]

    def iter_own_rows(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield this rank's rows of each gathered parameter, and the shard that they came from."""
        for param in self.fsdp_params:
            shard = param._sharded_local_tensor
            dim = next(each.dim for each in param.sharded_param.placements if each.is_shard())
            start = param.padded_sharded_param_size[dim] * self.mesh_info.shard_mesh_rank  # type: ignore[attr-defined]
            rows = slice(start, start + shard.shape[dim])
            yield param._unsharded_param.detach()[(*[slice(None)] * dim, rows)], shard

    def run(self, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Collective: call any method as FSDP2 calls the ``forward`` of the group's module."""
        args, kwargs = self.state._pre_forward(self.modules[0], args, kwargs)
        return self.state._post_forward(self.modules[0], args, method(*args, **kwargs))

    def start_backward(self) -> None:
        """Collective: do what FSDP2 does when a gradient reaches the group's output."""
        self.state._pre_backward(None)

    def unshard(self, async_op: bool = False) -> None:
        is_skipped = not self.unshard_in_backward and self._is_in(TrainingState.PRE_BACKWARD)
        if self._all_gather_result is None and not self.is_unsharded and not is_skipped:
            self.observer.request_all_gather()
            with self.observer.communicating():
                super().unshard(async_op)

    def wait_for_unshard(self) -> None:
        if self._all_gather_result is not None:
            # The gathered parameters are made once, and must not be inference tensors.
            is_enabled = torch.is_grad_enabled()
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(is_enabled),
                no_torch_function_subclass(),
            ):
                super().wait_for_unshard()
            for param in self.fsdp_params:
                if param.param_dtype is not None:
                    param._unsharded_param.grad_dtype = param.orig_dtype
            self.observer.after_unshard()

    def post_backward(self, *unused: Any) -> None:
        used = [self.reduce_grads and self._has_grad(param) for param in self.fsdp_params]
        if not any(used):
            return super().post_backward()
        by_dtype: dict[torch.dtype, list[Any]] = {}
        for param, is_used in zip(
            self.fsdp_params, self.observer.request_reduce(used), strict=True
        ):
            if is_used:
                by_dtype.setdefault(param.orig_dtype, []).append(param)
                if param.unsharded_param.grad is None:
                    param.unsharded_param.grad = self._zeros(param)
        with self.observer.communicating(), no_torch_function_subclass():
            for params in list(by_dtype.values())[:-1]:
                self._reduce(params)
            return super().post_backward()

    def finalize_backward(self) -> None:
        # Under reentrant checkpoints, FSDP2 misses the gradients of a layer's second recomputation.
        if self.is_unsharded and self.reshard_after_backward:
            self.post_backward()
            self._training_state = TrainingState.IDLE
        super().finalize_backward()

    def join_all_gather(self) -> None:
        """Collective: take part in the group's all-gather, and drop the result."""
        params = [copy.copy(param) for param in self.fsdp_params]
        for param in params:
            param.sharded_state = ShardedState.SHARDED
        group = self._with_params(params)
        group.unshard()
        _wait_for_collectives(group)

    def join_reduce(self, used: Sequence[bool]) -> None:
        """Collective: take part in the group's reduce-scatter, with gradients of zero."""
        by_dtype: dict[torch.dtype, list[Any]] = {}
        for param in (copy.copy(p) for p, flag in zip(self.fsdp_params, used, strict=True) if flag):
            param._unsharded_param = SimpleNamespace(grad=self._zeros(param))
            _drop_accumulated_grad(param)
            by_dtype.setdefault(param.orig_dtype, []).append(param)
        for params in by_dtype.values():
            _wait_for_collectives(self._reduce(params))

    def drop_grads(self) -> None:
        """Drop what a backward pass that raised has left out of the reach of ``zero_grad``."""
        for param in self.fsdp_params:
            _drop_accumulated_grad(param)
        # A module's zero_grad() sees only the parameters that the module holds at the time.
        is_hidden = self.is_unsharded and not self.state._is_root
        for param in (*self.unsharded_params(), *(self.sharded_params() if is_hidden else ())):
            param.grad = None

    def _is_in(self, training_state: Any) -> bool:
        return self._training_state == training_state

    def _has_grad(self, param: Any) -> bool:
        gathered = getattr(param, "_unsharded_param", None)
        return gathered is not None and (
            gathered.grad is not None
            or param.unsharded_accumulated_grad is not None
            or (getattr(self, "reduce_scatter_unused_params", False) and gathered.requires_grad)
        )

    def _zeros(self, param: Any) -> torch.Tensor:
        return torch.zeros(param._orig_size, dtype=param.orig_dtype, device=self.device)

    def _with_params(self, params: list[Any]) -> FSDPParamGroup:
        """Return an idle group of other parameters, which shares this one's streams."""
        group = object.__new__(FSDPParamGroup)
        vars(group).update(vars(self), fsdp_params=params, _post_forward_indices=[])
        vars(group).update(_reduce_scatter_param_indices=range(len(params)))  # From torch 2.15.
        group._all_gather_result, group._sharded_state = None, ShardedState.SHARDED
        group._training_state = TrainingState.IDLE
        group.reduce_grads, group.reshard_after_backward = True, False
        return group

    def _reduce(self, params: list[Any]) -> FSDPParamGroup:
        group = self._with_params(params)
        group.post_backward()
        return group

    def _to_sharded(self) -> None:
        self.observer.before_reshard()
        with no_torch_function_subclass():
            super()._to_sharded()

    def _init_mp_dtypes(self) -> None:
        for param in self.fsdp_params:
            param.init_dtype_attrs(param.mp_policy)
        self._orig_dtype = self._reduce_dtype = None

    def _register_post_backward_hook(self, args: Any, kwargs: Any) -> Any:
        # The root's weights may be used in several calls, and between them. They stay to the end.
        if self.state._is_root:
            return args, kwargs
        return super()._register_post_backward_hook(args, kwargs)


def _wait_for_collectives(group: Any) -> None:
    """Have the current stream wait for the group's reduction, and drop an unused all-gather."""
    group._wait_for_post_backward()
    FSDPParamGroup.finalize_backward(group)


def _drop_accumulated_grad(param: Any) -> None:
    vars(param)["unsharded_accumulated_grad"] = None  # From torch 2.15 it is a view of ``grad``.
