"""The one place where `patch` enters safetensors: `safetensors.torch.load_file`."""

import contextlib
import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import _devices
from ._checkpoint import Checkpoint
from ._client import Path
from ._errors import Error, UnsupportedError
from ._hooking import by_name, hook
from ._patch import is_patched, shares_gpu
from ._torch_hooks import loaded


def _open(path: Path) -> tuple[Checkpoint, list[str]]:
    import safetensors

    from . import _fallback

    if not hasattr(safetensors.safe_open, "offset_keys"):
        raise UnsupportedError(f"tensord does not know safetensors {safetensors.__version__}")
    # The library checks the file, and raises what it always has.
    with safetensors.safe_open(path, "pt") as file:
        names = file.offset_keys()
    _fallback.count_file(path)
    return _fallback.open_whole(path, _fallback.default_client()), names


def _on_cpu(path: Path) -> dict[str, Any] | None:
    from . import _fallback
    from ._copy_elision import note_origin

    with _fallback.or_warn():
        checkpoint, names = _open(path)
        tensors = checkpoint.get_many(names, framework="torch")
        loaded.note(tensors)
        for name, tensor in zip(names, tensors, strict=True):
            note_origin(tensor, checkpoint, name)
        return dict(zip(names, tensors, strict=True))
    return None


def _on_device(path: Path, wanted: _devices.Device) -> dict[str, Any] | None:
    """A program that has not asked to share loses nothing without the daemon, and is not warned."""
    from . import _fallback

    with _fallback.or_warn() if shares_gpu() else contextlib.suppress(Error):
        device = _devices.other_device(wanted)
        if device is None or not _devices.is_gpu(device):
            return None
        checkpoint, names = _open(path)
        if shares_gpu() or checkpoint._native.has_gpus():
            tensors = checkpoint.get_many(names, device=device, read_only=shares_gpu())
            return dict(zip(names, tensors, strict=True))
    return None


def _load_file(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = by_name(real, args, kwargs)
    path, device = given.get("filename"), given.get("device", "cpu")
    if is_patched() and isinstance(path, str | os.PathLike):
        tensors = _on_cpu(path) if str(device) == "cpu" else _on_device(path, device)
        if tensors is not None:
            return tensors
    return real(*args, **kwargs)


@functools.cache
def install(module: ModuleType) -> None:
    hook(module, "load_file", _load_file)
