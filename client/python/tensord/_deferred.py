"""Tensors that are not fetched until it is known in what form they are wanted.

Someone else's loader runs on deferred tensors. What it does to one is recorded if the daemon can do
the same, and so the outcome is shared. Any other use fetches the tensor, which turns into a plain
one in place, and then goes on in this process. Either way the values are those that PyTorch gives.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ._checkpoint import Checkpoint, TensorInfo
from ._dtensor import local_part
from ._errors import Error, InvalidArgumentError, UnsupportedError
from ._frameworks import dtype_name
from ._request import Request, index_text

TORCH_DTYPES = {
    name: dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and (name := dtype_name(dtype)) and not name.startswith("q")
}
"""By tensord's names, the dtypes in which a tensor can arrive."""

CAST_TARGETS = (torch.float32, torch.float16, torch.bfloat16)


@dataclasses.dataclass(eq=False)
class _Plan:
    """The memory that one or more deferred tensors stand for, and how to ask for it."""

    checkpoint: Checkpoint
    request: Request
    is_cast: bool = False
    """A second cast would round differently from one made of the stored values."""
    base: _Plan | None = None
    """What this is a slice of. A write to either must show in the other."""
    refusal: str | None = None
    """Why the daemon cannot serve it."""
    value: torch.Tensor | None = None

    @property
    def is_open(self) -> bool:
        """Whether the daemon still knows the values: once fetched, they may be written to."""
        return self.value is None and (self.base is None or self.base.is_open)


class Deferred(torch.Tensor):  # type: ignore[misc]
    """A tensor on the CPU that has a shape and a dtype, and no memory yet."""

    _recorder: Recorder
    _plan: _Plan

    def __new__(cls, recorder: Recorder, plan: _Plan, shape: Any, dtype: torch.dtype) -> Deferred:
        self: Deferred = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        self._recorder, self._plan = recorder, plan
        recorder._waiting[id(self)] = self
        return self

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(first := args[0], Deferred):
            if first._plan.refusal is not None:
                raise first._recorder._refuse(first._plan)
            with torch._C.DisableTorchFunctionSubclass():
                if function in _NEED_NO_VALUES:
                    return function(*args, **kwargs)
                record = _RECORDED.get(function)
                if record and first._plan.is_open and not first.requires_grad:
                    recorded = record(*args, **kwargs)
                    if recorded is not None:
                        return recorded
        make_plain((args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only around `__torch_function__`. PyTorch is using the objects, so they stay."""

        def value(tensor: Deferred) -> Any:
            tensor._recorder._evaluate([tensor._plan], keep_views=True)
            return tensor._plan.value

        args, kwargs = tree_map_only(Deferred, value, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _become_plain(self) -> None:
        """Keeps the object and its attributes, so that whoever holds it has the real tensor."""
        assert self._plan.value is not None
        plain = self._plan.value.detach().requires_grad_(self.requires_grad)
        del self._recorder, self._plan
        # This flag is how torch.nn.Parameter marks a tensor of a subclass.
        is_parameter = self.__dict__.pop("_is_param", False)
        self.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor
        torch._C._swap_tensor_impl(self, plain)


def make_plain(tree: Any) -> None:
    """Fetches the deferred tensors in nested lists and dicts, for use in this process."""
    deferred = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Deferred)]
    by_recorder: dict[Recorder, list[Deferred]] = {}
    for tensor in deferred:
        by_recorder.setdefault(tensor._recorder, []).append(tensor)
    for recorder, tensors in by_recorder.items():
        recorder.fetch(tensors, keep_views=True)


class Recorder:
    """The deferred tensors of one load. Different threads may work on different tensors.

    Args:
        read_only: As in `Checkpoint.get`.
    """

    def __init__(self, *, read_only: bool = False) -> None:
        self.eager = False
        """Whether `to` fetches its result, for code that takes a tensor's memory unseen."""
        self._read_only = read_only
        self._lock = threading.Lock()
        self._waiting: weakref.WeakValueDictionary[int, Deferred] = weakref.WeakValueDictionary()
        self._shared: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._failure: Error | None = None

    def tensors(self, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
        """Every entry by name. Any use of one that the daemon skipped raises, with the reason."""
        entries = {info.name: self._stored(checkpoint, info) for info in checkpoint.tensors()}
        for name, reason in checkpoint.skipped().items():
            plan = _Plan(checkpoint, Request(name), refusal=reason)
            entries.setdefault(name, Deferred(self, plan, (), torch.uint8))
        return entries

    def fetch(self, tensors: Iterable[torch.Tensor], *, keep_views: bool = False) -> None:
        """Turns these into plain tensors, in one round trip for each checkpoint.

        Args:
            keep_views: Fetch the whole of what a slice was taken from, as it may yet be written to.
        """
        deferred = {id(tensor): tensor for tensor in tensors if isinstance(tensor, Deferred)}
        self._evaluate([tensor._plan for tensor in deferred.values()], keep_views)
        self.forget(deferred.values())
        for tensor in deferred.values():
            tensor._become_plain()

    def forget(self, tensors: Iterable[torch.Tensor]) -> None:
        """Leaves out of `finish` tensors that nobody will use."""
        for tensor in tensors:
            self._waiting.pop(id(tensor), None)

    def finish(self) -> None:
        """Fetches every deferred tensor that anyone still holds."""
        self.check()
        self.fetch(self._waiting.values())

    def check(self) -> None:
        """Raises the first failure to fetch, which a loader may have caught or reworded."""
        if self._failure is not None:
            raise self._failure

    def private_sizes(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, int]:
        """By name, the bytes of the dense tensors on the CPU whose memory is not the daemon's."""
        parts = ((name, local_part(tensor)) for name, tensor in tensors)
        return {
            name: part.nbytes
            for name, part in parts
            if part.is_cpu
            and part.layout == torch.strided
            and part.untyped_storage() not in self._shared
        }

    def _stored(self, checkpoint: Checkpoint, info: TensorInfo) -> Deferred:
        shape, dtype = info.shape, TORCH_DTYPES.get(info.dtype)
        if dtype is None:  # A quantised tensor stands for the numbers that it encodes.
            return Deferred(
                self, _Plan(checkpoint, Request(info.name, "f32")), shape, torch.float32
            )
        if info.dtype == "f4":  # PyTorch counts these in pairs.
            shape = (*shape[:-1], shape[-1] // 2)
        return Deferred(self, _Plan(checkpoint, Request(info.name)), shape, dtype)

    def _refuse(self, plan: _Plan) -> Error:
        error = UnsupportedError(
            f'{plan.checkpoint.path}: "{plan.request.name}" is needed, but cannot be served: '
            f"{plan.refusal}"
        )
        self._failure = self._failure or error
        return error

    def _evaluate(self, plans: list[_Plan], keep_views: bool) -> None:
        wanted = set(plans)
        views = {
            plan: plan.base
            for plan in plans
            if plan.base and (keep_views or plan.base in wanted or not plan.base.is_open)
        }
        whole = dict.fromkeys(views.get(plan, plan) for plan in plans if plan.value is None)
        for checkpoint, batch in self._batches(plan for plan in whole if plan.value is None):
            try:
                # A tensor made in inference mode could not serve as a parameter outside it.
                with torch.inference_mode(False):
                    values = checkpoint.get_many(
                        [plan.request for plan in batch],
                        framework="torch",
                        read_only=self._read_only,
                    )
            except Error as error:
                self._failure = self._failure or error
                raise
            with self._lock:
                for plan, value in zip(batch, values, strict=True):
                    if plan.value is None:
                        plan.value = value
                        self._shared.add(value.untyped_storage())
        for plan, base in views.items():
            if plan.value is None and base.value is not None:
                plan.value = base.value[plan.request.index]

    def _batches(self, plans: Iterable[_Plan]) -> Iterator[tuple[Checkpoint, list[_Plan]]]:
        batches: dict[Checkpoint, list[_Plan]] = {}
        for plan in plans:
            if plan.refusal is not None:
                raise self._refuse(plan)
            batches.setdefault(plan.checkpoint, []).append(plan)
        yield from batches.items()


# Each of the following records one operation, or returns None if the daemon cannot do it.


def _alias(tensor: Deferred) -> Deferred:
    return Deferred(tensor._recorder, tensor._plan, tensor.shape, tensor.dtype)


def _index(tensor: Deferred, index: Any) -> Deferred | None:
    if index is Ellipsis:
        return _alias(tensor)
    plan, items = tensor._plan, index if isinstance(index, tuple) else (index,)
    if plan.request.index is not None or dtype_name(tensor.dtype) == "f4":
        return None
    try:
        index_text(items)
    except InvalidArgumentError:
        return None
    shape = torch.empty(tensor.shape, device="meta")[items].shape
    if shape == tensor.shape:
        return _alias(tensor)
    part = dataclasses.replace(plan, request=plan.request._replace(index=items), base=plan)
    return Deferred(tensor._recorder, part, shape, tensor.dtype)


def _copy(tensor: Deferred, dtype: torch.dtype) -> Deferred | None:
    plan = dataclasses.replace(tensor._plan, base=None)
    if dtype != tensor.dtype:
        is_real = not tensor.is_complex() and dtype_name(tensor.dtype) != "f4"
        if plan.is_cast or not is_real or dtype not in CAST_TARGETS:
            return None
        plan.request, plan.is_cast = plan.request._replace(dtype=dtype), True
    return Deferred(tensor._recorder, plan, tensor.shape, dtype)


def _to(tensor: Deferred, *args: Any, copy: bool = False, **kwargs: Any) -> torch.Tensor | None:
    try:
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    except (TypeError, RuntimeError):
        return None
    if memory_format not in (None, torch.preserve_format):
        return None
    dtype = dtype or tensor.dtype
    if device is not None and device.type != "cpu":
        # The daemon's memory is let go as soon as the device has the values.
        passing = _copy(tensor, tensor.dtype)
        tensor._recorder.fetch([passing])
        return torch.Tensor.to(passing, device, dtype)
    result = _copy(tensor, dtype) if copy or dtype != tensor.dtype else tensor
    if tensor._recorder.eager:
        tensor._recorder.fetch([result])
    return result


def _contiguous(tensor: Deferred, memory_format: Any = torch.contiguous_format) -> Deferred | None:
    if memory_format != torch.contiguous_format:
        return None
    return tensor if tensor._plan.base is None else _copy(tensor, tensor.dtype)


_RECORDED: dict[Any, Callable[..., torch.Tensor | None]] = {
    torch.Tensor.detach: _alias,
    torch.Tensor.data.__get__: _alias,
    torch.Tensor.__getitem__: _index,
    torch.Tensor.contiguous: _contiguous,
    torch.Tensor.to: _to,
    torch.Tensor.float: lambda tensor, **options: _to(tensor, torch.float32, **options),
    torch.Tensor.half: lambda tensor, **options: _to(tensor, torch.float16, **options),
    torch.Tensor.bfloat16: lambda tensor, **options: _to(tensor, torch.bfloat16, **options),
}

_PROPERTIES = "shape ndim dtype device layout nbytes is_cpu is_cuda is_meta requires_grad grad_fn"
_METHODS = "size dim numel element_size is_floating_point is_complex requires_grad_ __len__"
_NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.Tensor.requires_grad.__set__,
}
