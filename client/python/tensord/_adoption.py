"""Turning a loader's copies into a module's tensors into changes of where those tensors point."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ._deferred import Deferred, Recorder, make_plain
from ._devices import Device, writable
from ._dtensor import from_part, is_dtensor, local_part, select_part
from ._sharing import named_tensors
from ._undo import can_repoint, repoint

# All that `load_state_dict` asks of a tensor before it copies to it.
_CHECKS = (torch.Tensor.shape.__get__, torch.Tensor.is_meta.__get__)


class Adoption(TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, `tensor.copy_(source)` points a module's tensor at the source's values.

    The copies wait, so that one batch fetches them all: until `flush`, or until a hook uses one of
    the tensors. Tensors that overlap, or are on another device, are written in place as usual.

    Args:
        floating: The dtype for floating tensors. By default each keeps its own.
        device: Where all tensors are to be, if not where they are.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        recorder: Recorder,
        floating: torch.dtype | None,
        device: Device,
    ) -> None:
        super().__init__()
        self.recorder = recorder
        self._floating = floating
        self._device = device
        self._ties, self._overlapping = _find_ties(list(named_tensors(module).values()))
        self._waiting: dict[int, torch.Tensor] = {}
        self._loaded: set[int] = set()

    def memory_of(self, tensor: object) -> int:
        """A number that tied tensors have in common."""
        tie = self._ties.get(id(tensor))
        return id(tie[0] if tie else tensor)

    def has_loaded(self, tensor: object) -> bool:
        """Whether something was copied to a tensor, or to one that it is tied to."""
        return self.memory_of(tensor) in self._loaded

    def flush(self) -> None:
        """Carries out the copies that wait."""
        waiting, self._waiting = self._waiting, {}
        self.recorder.fetch(waiting.values())
        for key, part in waiting.items():
            if not all(isinstance(each, torch.nn.Parameter) for each in self._ties[key]):
                part = writable(part)
            for tensor in self._ties[key]:
                repoint(tensor, from_part(part, tensor) if is_dtensor(tensor) else part)
                if not tensor.is_inference():
                    torch.autograd.graph.increment_version(tensor)

    def move_the_rest(self, module: torch.nn.Module) -> None:
        """What the checkpoint lacks must be on the device too, for the module to run."""
        if self._device is None:
            return
        for tensor in named_tensors(module, attributes=False).values():
            if not self.has_loaded(tensor) and can_repoint(tensor) and not tensor.is_meta:
                repoint(tensor, tensor.detach().to(self._device))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _CHECKS:
            return function(*args, **kwargs)
        if function is torch.Tensor.copy_ and len(args) > 1 and self._adopt(*args[:2]):
            return args[0]
        # What `load_state_dict` calls when torch.__future__ says to swap tensors.
        if function is torch.Tensor.module_load and self._adopt(*args[:2]):
            self.flush()
            return args[0].detach()
        self._flush_for((args, kwargs))
        if function == torch.Tensor.data.__set__:  # PyTorch tells the new data nothing of this.
            make_plain(args)
        return function(*args, **kwargs)

    def _flush_for(self, used: Any) -> None:
        if self._waiting and any(self.memory_of(t) in self._waiting for t in tree_leaves(used)):
            self.flush()

    def _adopt(self, tensor: torch.Tensor, source: Any) -> bool:
        if isinstance(tensor, torch.nn.Parameter):  # A hook may have made a new one.
            self._ties.setdefault(id(tensor), [tensor])
        if id(tensor) not in self._ties or not isinstance(source, torch.Tensor):
            return False
        self._flush_for(source)
        key = self.memory_of(tensor)
        self._loaded.add(key)
        if not can_repoint(tensor) or is_dtensor(source) or source.shape != tensor.shape:
            return False
        dtype = self._floating if self._floating and tensor.is_floating_point() else tensor.dtype
        held = local_part(tensor)
        is_here = held.is_cpu or held.is_meta
        is_copied = self._device is None and (key in self._overlapping or not is_here)
        if source.is_meta or (dtype == tensor.dtype and is_copied):
            return False
        if is_dtensor(tensor):
            source = select_part(source, tensor)
        device = self._device or ("cpu" if is_here else held.device)
        if isinstance(source, Deferred) and (is_here or self._device) and held.is_contiguous():
            self._waiting[key] = source.contiguous().to(device, dtype, copy=True)
        else:
            with torch.inference_mode(False), torch.no_grad():
                private = torch.empty_like(held, dtype=dtype, device=device)
                self._waiting[key] = private.copy_(source)
        return True


def _find_ties(tensors: list[torch.Tensor]) -> tuple[dict[int, list[torch.Tensor]], set[int]]:
    """By a tensor's id, those that are the same elements; and the ties that partly overlap."""
    ties = {id(tensor): [tensor] for tensor in tensors}
    same: dict[Any, list[torch.Tensor]] = {}
    for tensor in tensors:
        is_dense = can_repoint(tensor) and not is_dtensor(tensor)
        if is_dense and not torch.nn.parameter.is_lazy(tensor) and tensor.data_ptr():
            elements = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            ties[id(tensor)] = same.setdefault(elements, [])
            ties[id(tensor)].append(tensor)

    overlapping: set[int] = set()
    reach, furthest = 0, 0
    for (start, dtype, shape, strides), tie in sorted(same.items(), key=lambda each: each[0][0]):
        if 0 in shape:
            continue
        if start < reach:
            overlapping |= {furthest, id(tie[0])}
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if (end := start + (last + 1) * dtype.itemsize) > reach:
            reach, furthest = end, id(tie[0])
    return ties, overlapping
