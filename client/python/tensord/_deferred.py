"""Tensors that are not fetched until it is known in what form they are wanted.

Someone else's loader runs on deferred tensors. What it does to one is recorded if the daemon can do
the same, and so the outcome is shared. Any other use fetches the tensor, which turns into a plain
one in place, and then goes on in this process. Either way the values are those that PyTorch gives.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _devices, _plans
from ._checkpoint import Checkpoint, QuantisedWeight, TensorInfo
from ._derived import Derived
from ._errors import Error, UnsupportedError
from ._plans import CPU, RECORDERS, TORCH_DTYPES, Plan
from ._request import Request
from ._sharing import dense_parts

Stored = Callable[[], Mapping[str, torch.Tensor]]
"""Reads a checkpoint without the daemon."""


class Deferred(torch.Tensor):  # type: ignore[misc]
    """A tensor that has a shape, strides, a dtype and a device, and no memory yet."""

    _recorder: Recorder
    _plan: Plan

    def __new__(cls, recorder: Recorder, plan: Plan) -> Deferred:
        strides = plan.place and plan.place.strides
        self: Deferred = torch.Tensor._make_wrapper_subclass(
            cls, plan.shape, strides, dtype=plan.dtype, device=plan.device
        )
        self._recorder, self._plan = recorder, plan
        recorder._waiting[id(self)] = weakref.ref(self)
        return self

    # Loaders ask these of every tensor, and the way through __torch_function__ takes far longer.

    @property
    def shape(self) -> torch.Size:
        if self._plan.refusal is not None:
            make_plain(self)
        return torch.Size(self._plan.shape)

    def is_floating_point(self) -> bool:
        return bool(self._plan.dtype.is_floating_point)

    def detach(self) -> torch.Tensor:
        return Deferred(self._recorder, self._plan)

    def __getitem__(self, index: Any) -> torch.Tensor:
        is_alias = index is Ellipsis and self._plan.can_go_on and "_is_param" not in vars(self)
        return self.detach() if is_alias else super().__getitem__(index)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function in _NEED_NO_VALUES and args and args[0]._plan.refusal is None:
                return function(*args, **kwargs)
            if args and (recorded := _record(function, args[0], args[1:], kwargs)) is not None:
                return recorded
        for tensor in tree_leaves(_written_by(function, args, kwargs)):
            if isinstance(tensor, Deferred):
                tensor._plan.owner.is_written = True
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
        value = self._plan.value
        assert value is not None
        del self._recorder, self._plan
        # This flag is how torch.nn.Parameter marks a tensor of a subclass.
        is_parameter = self.__dict__.pop("_is_param", False)
        self.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor
        torch._C._swap_tensor_impl(self, value.detach().requires_grad_(self.requires_grad))


def _written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    return (args[:1] or kwargs) if is_in_place else kwargs.get("out")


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
        read_only: As in `Checkpoint.get`, for tensors on the CPU.
        share_gpu: The same for those on a GPU.
        on_failure: If given, it is told when the daemon fails, and the load goes on without it.
    """

    def __init__(
        self,
        *,
        read_only: bool = False,
        share_gpu: bool = False,
        on_failure: Callable[[Error], None] | None = None,
    ) -> None:
        self.eager = False
        """Whether `to` fetches its result, for code that takes a tensor's memory unseen."""
        self.failure: Error | None = None
        """The daemon's first."""
        self._read_only = read_only
        self._share_gpu = share_gpu
        self._on_failure = on_failure
        self._lock = threading.RLock()
        self._waiting: dict[int, weakref.ref[Deferred]] = {}
        self._shared: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._stored: dict[Checkpoint, Stored] = {}
        self._decoders: dict[tuple[Checkpoint, str], Callable[[], torch.Tensor]] = {}

    @property
    def goes_on(self) -> bool:
        """Whether the load goes on if the daemon fails."""
        return self._on_failure is not None

    @property
    def shares_on_gpu(self) -> bool:
        """Whether weights that go to a GPU are likely to take none of this process's memory."""
        has_gpus = any(checkpoint._native.has_gpus() for checkpoint in self._stored)
        return self._share_gpu and not self.eager and has_gpus

    def defers_on(self, device: torch.device, checkpoint: Checkpoint) -> bool:
        """Whether a tensor that is sent there stays deferred, for the daemon to provide there."""
        if not _devices.is_gpu(device):
            return bool(device.type == "cpu")
        return not self.eager and (self._share_gpu or checkpoint._native.has_gpus())

    def tensors(self, checkpoint: Checkpoint, stored: Stored = dict) -> dict[str, torch.Tensor]:
        """Every entry by name. Any use of one that the daemon skipped raises, with the reason.

        Args:
            stored: For the case of `on_failure`.
        """
        self._stored[checkpoint] = functools.cache(stored)
        entries = {info.name: self._of_stored(checkpoint, info) for info in checkpoint.tensors()}
        for name, reason in checkpoint.skipped().items():
            refusal = f'{checkpoint.path}: "{name}" is needed, but cannot be served: {reason}'
            plan = Plan(checkpoint, Derived(name), (), torch.uint8, refusal=refusal)
            entries.setdefault(name, Deferred(self, plan))
        return entries

    def decoded(
        self,
        codes: Plan,
        weight: QuantisedWeight,
        dtypes: Iterable[torch.dtype],
        decode: Callable[[], torch.Tensor],
    ) -> Deferred:
        """A quantised weight, rounded to each of `dtypes` in turn.

        Args:
            decode: Gives the same without the daemon, for the case of `on_failure`.
        """
        self._decoders[codes.checkpoint, weight.name] = decode
        plan = Plan(codes.checkpoint, Derived(weight.name), weight.shape, torch.float32)
        plan.is_scaled, plan.device = True, codes.device
        for dtype in dtypes:
            plan = plan.then(plan.derived.cast(dtype), plan.shape, dtype)
        return Deferred(self, plan)

    def compute(self, plan: Plan) -> torch.Tensor:
        """Without the daemon, what it would give for a plan that has memory of its own."""
        if plan.is_scaled:
            value = _plans.compute(plan, lambda name: self._decoders[plan.checkpoint, name]())
        else:
            value = _plans.compute(plan, self._stored[plan.checkpoint]().__getitem__)
        return value.to(plan.device)

    def fetch(self, tensors: Iterable[torch.Tensor], *, keep_views: bool = False) -> None:
        """Turns these into plain tensors, in one round trip for each checkpoint.

        Args:
            keep_views: Fetch the whole of what a view was taken from, as it may yet be written to.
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
        self.fetch(self._still_waiting())

    def finish_on_gpus(self) -> None:
        """Fetches those that have been sent to a GPU."""
        self.fetch(each for each in self._still_waiting() if each._plan.device != CPU)

    def check(self) -> None:
        """Raises the first failure to fetch, which a loader may have caught or reworded."""
        if self.failure is not None and not self.goes_on:
            raise self.failure

    def private_sizes(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, int]:
        """By name, the bytes of the tensors on the CPU whose memory is not the daemon's."""
        sizes: dict[str, int] = {}
        for name, tensor in tensors:
            for part in dense_parts(tensor):
                if part.untyped_storage() not in self._shared:
                    sizes[name] = sizes.get(name, 0) + part.nbytes
        return sizes

    def _still_waiting(self) -> list[Deferred]:
        alive = (reference() for reference in list(self._waiting.values()))
        return [tensor for tensor in alive if tensor is not None]

    def _of_stored(self, checkpoint: Checkpoint, info: TensorInfo) -> Deferred:
        derived, shape, dtype = Derived(info.name), info.shape, TORCH_DTYPES.get(info.dtype)
        if dtype is None:  # A quantised tensor stands for the numbers that it encodes.
            derived, dtype = derived.cast("f32"), torch.float32
        if info.dtype == "f4":  # PyTorch counts these in pairs.
            shape = (*shape[:-1], shape[-1] // 2)
        return Deferred(self, Plan(checkpoint, derived, shape, dtype))

    def _evaluate(self, plans: list[Plan], keep_views: bool) -> None:
        """A contiguous view is fetched by itself, unless what it is a view of is wanted too."""
        wanted = set(plans)
        whole = [
            plan.owner if keep_views or plan.owner in wanted or not plan.is_contiguous else plan
            for plan in plans
            if not plan.is_fetched
        ]
        # A tensor made in inference mode could not serve as a parameter outside it.
        with torch.inference_mode(False):
            try:
                self._ask(whole)
            except Error as error:
                if not self.goes_on:
                    self.failure = self.failure or error
                    raise
                self._do_without(error, plans)
            for plan in plans:
                if plan.value is None and (place := plan.place) and place.owner.value is not None:
                    offset = place.owner.value.storage_offset() + place.offset
                    plan.value = place.owner.value.as_strided(plan.shape, place.strides, offset)

    def _ask(self, plans: list[Plan]) -> None:
        batches: dict[tuple[Checkpoint, torch.device], list[Plan]] = {}
        for plan in dict.fromkeys(plans):
            if plan.refusal is not None:
                raise UnsupportedError(plan.refusal)
            batches.setdefault((plan.checkpoint, plan.device), []).append(plan)
        for (checkpoint, device), batch in batches.items():
            if self.failure is not None and self.goes_on:
                raise self.failure
            requests = [_request(plan) for plan in batch]
            read_only = self._read_only if device == CPU else self._share_gpu
            values = checkpoint.get_many(requests, device=device, read_only=read_only)
            with self._lock:
                for plan, value in zip(batch, values, strict=True):
                    if plan.value is None:
                        value = _devices.writable(value) if plan.is_written else value
                        place = plan.place  # Strides that step nowhere still steer some kernels.
                        plan.value = value.as_strided(plan.shape, place.strides) if place else value
                        self._shared.add(value.untyped_storage())

    def _do_without(self, error: Error, plans: list[Plan]) -> None:
        """Computes all that is recorded, before anyone can write to what it is computed from."""
        assert self._on_failure is not None
        with self._lock:
            self.failure = self.failure or error
            for plan in plans + [tensor._plan for tensor in self._still_waiting()]:
                if not plan.is_fetched:
                    plan.owner.value = self.compute(plan.owner)
        self._on_failure(error)


def _request(plan: Plan) -> Request:
    """By name where that says it all, which is quicker. PyTorch's casts know of no scales."""
    if plan.is_scaled:
        return Request(plan.derived)
    match plan.derived.steps:
        case [(_, str(name))]:
            return Request(name)
        case [(_, str(name)), ("cast", dtype)]:
            return Request(name, dtype, scaled=False)
    return Request(plan.derived, scaled=False)


def _can_record(tensor: object) -> bool:
    return (
        isinstance(tensor, Deferred)
        and tensor._plan.can_go_on
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def _record(function: Any, first: Any, rest: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The outcome as deferred tensors, or None."""
    is_list = isinstance(first, (list, tuple))
    tensors = first if is_list else (first,)
    if not tensors or not all(map(_can_record, tensors)):
        return None
    recorder, plan = tensors[0]._recorder, tensors[0]._plan
    if function in _CASTS:
        return _to(first, *_CASTS[function], *rest, **kwargs)
    record = RECORDERS.get(function)
    if record is None or plan.dtype == _PACKED or not _OTHER_SPELLINGS.isdisjoint(kwargs):
        return None
    outcome = record([each._plan for each in first] if is_list else plan, *rest, **kwargs)
    if isinstance(outcome, tuple):
        return None if None in outcome else tuple(Deferred(recorder, each) for each in outcome)
    if outcome is plan and function is torch.Tensor.contiguous:
        return first
    return outcome and Deferred(recorder, outcome)


def _to(tensor: Deferred, *args: Any, copy: bool = False, **kwargs: Any) -> torch.Tensor | None:
    try:
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    except (TypeError, RuntimeError):
        return None
    recorder, plan = tensor._recorder, tensor._plan
    dtype = dtype or plan.dtype
    if memory_format not in (None, torch.preserve_format):
        return None
    device = plan.device if device is None else device
    if not recorder.defers_on(device, plan.checkpoint):
        # The daemon's memory is let go as soon as the device has the values.
        passing = Deferred(recorder, _plans.copy(plan, plan.dtype) or plan)
        recorder.fetch([passing])
        return torch.Tensor.to(passing, device, dtype)
    device = _devices.numbered(device) if _devices.is_gpu(device) else CPU
    if copy or dtype != plan.dtype or device != plan.device:
        if (dtype != plan.dtype == _PACKED) or (made := _plans.moved(plan, device, dtype)) is None:
            return None
        tensor = Deferred(recorder, made)
    if recorder.eager:
        recorder.fetch([tensor])
    return tensor


_PACKED = TORCH_DTYPES.get("f4")
_WRITING = "setitem iadd isub imul idiv itruediv ifloordiv imod ipow"
_ASSIGNMENTS = {f"__{name}__" for name in _WRITING.split()}
_OTHER_SPELLINGS = {"out", "axis"}

_CASTS: dict[Any, tuple[torch.dtype, ...]] = {
    torch.Tensor.to: (),
    torch.Tensor.float: (torch.float32,),
    torch.Tensor.half: (torch.float16,),
    torch.Tensor.bfloat16: (torch.bfloat16,),
}

_PROPERTIES = "shape ndim dtype device layout nbytes is_cpu is_cuda is_meta requires_grad grad_fn"
_METHODS = (
    "size stride dim numel element_size is_floating_point is_complex is_contiguous requires_grad_ "
    "__len__"
)
_NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.Tensor.requires_grad.__set__,
    torch.is_floating_point,
}
