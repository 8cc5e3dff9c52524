"""Sparing `load_state_dict` the copies whose outcome the daemon can give.

It could not be told from a copy that was then shared by its content, but takes no time.
"""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from . import _native, _sharing
from ._checkpoint import Checkpoint
from ._errors import Error
from ._plans import can_cast
from ._request import Request


class _Origin(NamedTuple):
    checkpoint: Checkpoint
    name: str
    layout: tuple[Any, ...]


_origins = WeakIdKeyDictionary()


def note_origin(tensor: torch.Tensor, checkpoint: Checkpoint, name: str) -> None:
    """For a tensor that has just come from the daemon, as it is stored."""
    _origins[tensor] = _Origin(checkpoint, name, _layout(tensor))


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _intact_origin(tensor: object) -> _Origin | None:
    """None if anything has written to it, which the kernel knows even if PyTorch does not."""
    origin: _Origin | None = _origins.get(tensor) if isinstance(tensor, torch.Tensor) else None
    if origin is None or not isinstance(tensor, torch.Tensor) or _layout(tensor) != origin.layout:
        return None
    is_intact = _native.shared_bytes((tensor.data_ptr(), tensor.nbytes)) == tensor.nbytes
    return origin if is_intact else None


class CopyElision(TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, the copy of an entry of `state` to the tensor of that name in `own`
    points that tensor at shared memory instead."""

    def __init__(self, own: Mapping[str, torch.Tensor], state: Mapping[str, Any]) -> None:
        super().__init__()
        self._ready: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        if not os.access("/proc/self/pagemap", os.R_OK):
            return
        alone = {id(each) for each in _sharing.unaliased(own.values())}
        batches: dict[Checkpoint, list[tuple[torch.Tensor, torch.Tensor, Request]]] = {}
        for name, tensor in own.items():
            source = state.get(name)
            origin = _intact_origin(source) if id(tensor) in alone else None
            if origin is not None and _fits(source, tensor):
                request = Request(origin.name, tensor.dtype, scaled=False)
                batches.setdefault(origin.checkpoint, []).append((tensor, source, request))
        for checkpoint, batch in batches.items():
            with contextlib.suppress(Error):  # Then they are copied after all.
                values = checkpoint.get_many([each for *_, each in batch], framework="torch")
                for (tensor, source, _), value in zip(batch, values, strict=True):
                    self._ready[id(tensor)] = source, value

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.copy_ and len(args) == 2 and id(args[0]) in self._ready:
            tensor, (source, value) = args[0], self._ready.pop(id(args[0]))
            # A load hook has had its turn, and may have changed either.
            is_same = args[1] is source and _intact_origin(source) and value.dtype == tensor.dtype
            if is_same and _fits(source, tensor) and _sharing.unaliased([tensor]):
                _sharing.point_at(tensor, value.untyped_storage(), value.storage_offset())
                if not tensor.is_inference():
                    torch.autograd.graph.increment_version(tensor)
                return tensor
        return function(*args, **(kwargs or {}))


def _fits(source: Any, tensor: torch.Tensor) -> bool:
    return (
        source.shape == tensor.shape
        and tensor.is_contiguous()
        and _sharing.can_move(tensor)
        and (source.dtype == tensor.dtype or can_cast(source.dtype, tensor.dtype))
    )
