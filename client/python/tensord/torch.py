"""In place of `safetensors.torch`, and of `load_state_dict`."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from ._checkpoint import Checkpoint
from ._client import Client, Path
from ._errors import InvalidArgumentError
from ._frameworks import DTypeLike
from ._paths import open_path
from ._request import Request
from ._safe_open import Device, safe_open

__all__ = ["IncompatibleKeys", "load_file", "load_into"]

_CAST_TARGETS = (torch.float32, torch.float16, torch.bfloat16)


class IncompatibleKeys(NamedTuple):
    """How a module and a checkpoint differ."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_file(
    filename: Path,
    device: Device = "cpu",
    *,
    backend: str = "mmap",
    dtype: DTypeLike = None,
    client: Client | None = None,
) -> dict[str, torch.Tensor]:
    """Every tensor of a checkpoint of any format. The arguments are those of `safe_open`."""
    file = safe_open(filename, "torch", device, backend=backend, dtype=dtype, client=client)
    return file.get_tensors()


def load_into(
    module: torch.nn.Module,
    checkpoint: Path | Checkpoint,
    *,
    strict: bool = True,
    dtype: DTypeLike = None,
    rename: Callable[[str], str] | None = None,
    read_only: bool = False,
    client: Client | None = None,
) -> IncompatibleKeys:
    """Replaces a module's parameters and buffers with tensors in shared memory.

    The module may be on the meta device. Tied weights stay tied, and the checkpoint needs only one
    of their names. If this raises, the module is as it was. The parameters are new objects, so make
    an optimiser afterwards.

    Args:
        checkpoint: An open one, or a path as in `safe_open`.
        strict: Raise if the module or the checkpoint has a name that the other lacks.
        dtype: f32, f16 or bf16 for every floating tensor. By default each keeps the module's dtype.
        rename: From the module's name for a tensor to the checkpoint's.
        read_only: As in `Checkpoint.get`: a write to a weight then kills the process.
        client: By default, `tensord.connect()`.
    """
    checkpoint = open_path(checkpoint, client)
    stored_name = rename or (lambda name: name)
    slots = _slots(module)
    unused = dict.fromkeys(checkpoint)
    missing: list[str] = []
    found: list[_Slot] = []
    requests: list[Request] = []
    for slot in slots:
        present = [name for name in map(stored_name, slot.names) if name in checkpoint]
        for name in present:
            unused.pop(name, None)
        if present:
            found.append(slot)
            requests.append(_request_for(slot.tensor, checkpoint, present[0], dtype))
        else:
            missing += slot.names
    if strict and (missing or unused):
        raise InvalidArgumentError(
            f"{checkpoint.path} does not fit the module. Missing: {_some(missing)}. Unexpected: "
            f"{_some(list(unused))}. Pass rename= to match the names, or strict=False."
        )

    tensors = checkpoint.get_many(requests, framework="torch", read_only=read_only)
    state = {}
    for slot, request, tensor in zip(found, requests, tensors, strict=True):
        if request.dtype is None:
            tensor = tensor.to(slot.tensor.dtype)
        if isinstance(slot.tensor, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, slot.tensor.requires_grad)
        # `assign` takes a Parameter as it is, so one object under every name keeps the tie.
        state.update(dict.fromkeys(slot.names, tensor))
    module.load_state_dict(state, strict=False, assign=True)
    _warn_of_empty_buffers(module, missing)
    return IncompatibleKeys(missing, list(unused))


class _Slot(NamedTuple):
    """A tensor of a module's state. One that is tied has several names."""

    tensor: torch.Tensor
    names: list[str]


def _slots(module: torch.nn.Module) -> list[_Slot]:
    slots: dict[int, _Slot] = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor):
            slots.setdefault(id(value), _Slot(value, [])).names.append(name)
    return list(slots.values())


def _request_for(
    current: torch.Tensor, checkpoint: Checkpoint, name: str, dtype: DTypeLike
) -> Request:
    shape = checkpoint.info(name).shape
    if shape != tuple(current.shape):
        raise InvalidArgumentError(
            f'{checkpoint.path}: "{name}" has the shape {list(shape)}, '
            f"but the module expects {list(current.shape)}"
        )
    if dtype is not None and current.is_floating_point():
        return Request(name, dtype)
    return Request(name, current.dtype if current.dtype in _CAST_TARGETS else None)


def _warn_of_empty_buffers(module: torch.nn.Module, missing: list[str]) -> None:
    empty = [name for name, b in module.named_buffers() if b.is_meta and name not in missing]
    if empty:
        warnings.warn(
            f"these buffers are not part of the module's state, and are still on the meta device: "
            f"{_some(empty)}. Give them their values before the module runs.",
            stacklevel=3,
        )


def _some(names: list[str]) -> str:
    shown = 8
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more or "none"
