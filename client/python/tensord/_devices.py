"""Tensors on other devices than the CPU: shared where the daemon and the caller allow it, and else
private copies in PyTorch's own allocator."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from . import _native
from ._errors import InvalidArgumentError, PrivateCopyWarning
from ._frameworks import TORCH_NAMES, Array

Device: TypeAlias = Any
"""Whatever torch.device takes."""

Gpu: TypeAlias = tuple[str, bool]
"""For the C++ client: a GPU's name, and whether to take only what is there already."""

_read_only: weakref.WeakSet[Any] = weakref.WeakSet()
"""The storages that lie in the daemon's memory on a GPU."""


def other_device(wanted: Device, framework: str = "torch") -> Device:
    """A torch.device, or None for the CPU."""
    if wanted is None or wanted == "cpu":
        return None
    if framework not in TORCH_NAMES:
        raise InvalidArgumentError(f'NumPy has only the device "cpu", not {wanted!r}')
    import torch

    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError) as error:
        raise InvalidArgumentError(f"{wanted!r} is no device here: {error}") from None
    return None if device.type == "cpu" and not is_gpu(device) else device


def is_gpu(device: Device) -> bool:
    return bool(device.type == "cuda")


def numbered(gpu: Device) -> Device:
    """It starts CUDA, so PyTorch has its say on a missing driver or a forked process."""
    import torch

    current = torch.cuda.current_device()
    return torch.device(gpu.type, current if gpu.index is None else gpu.index)


def from_gpu(
    checkpoint: _native.Checkpoint, device: Device, read_only: bool, fetch: Callable[[Gpu], Any]
) -> Any:
    """The tensor, list or dict that `fetch` gets from the daemon's memory on `device`, or private
    copies of it. None if the caller must upload its own."""
    if device is None or not is_gpu(device):
        return None
    reason = "the daemon was not started with --gpu, or is not on this host"
    if checkpoint.has_gpus():
        from torch.utils._pytree import tree_leaves, tree_map

        try:
            shared = fetch((f"cuda:{numbered(device).index}", not read_only))
        except _native.NotShared as error:
            reason = str(error)
        else:
            _read_only.update(each.untyped_storage() for each in tree_leaves(shared))
            return shared if read_only else tree_map(writable, shared)
    if read_only:
        message = f"tensord: this process keeps weights of its own on {device}: {reason}"
        warnings.warn(message, PrivateCopyWarning, stacklevel=3)
    return None


def is_read_only(tensor: Array) -> bool:
    return bool(_read_only) and tensor.untyped_storage() in _read_only


def writable(tensor: Array) -> Array:
    """The tensor or, if a write to it would end the process's CUDA context, a private copy."""
    return tensor.detach().clone() if is_read_only(tensor) else tensor


def unshare_buffers(module: Any) -> None:
    """A module writes to its buffers as it runs, with no word from its user."""
    import torch

    for buffer in module.buffers() if _read_only else ():
        if type(buffer) is torch.Tensor and not buffer.is_sparse and is_read_only(buffer):
            buffer.data = writable(buffer)
