"""The one place where `patch` enters safetensors: `safetensors.torch.load_file`."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ._errors import UnsupportedError
from ._hooking import by_name, hook
from ._patch import is_patched
from ._torch_hooks import loaded


def _load_file(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = by_name(real, args, kwargs)
    path, device = given.get("filename"), str(given.get("device", "cpu"))
    if is_patched() and device == "cpu" and isinstance(path, str | os.PathLike):
        import safetensors

        from . import _fallback
        from ._copy_elision import note_origin

        with _fallback.or_warn():
            if not hasattr(safetensors.safe_open, "offset_keys"):
                raise UnsupportedError(
                    f"tensord does not know safetensors {safetensors.__version__}"
                )
            # The library checks the file, and raises what it always has.
            with safetensors.safe_open(path, "pt") as file:
                names = file.offset_keys()
            _fallback.count_file(path)
            checkpoint = _fallback.open_whole(path, _fallback.default_client())
            tensors = checkpoint.get_many(names, framework="torch")
            loaded.note(tensors)
            for name, tensor in zip(names, tensors, strict=True):
                note_origin(tensor, checkpoint, name)
            return dict(zip(names, tensors, strict=True))
    return real(*args, **kwargs)


@functools.cache
def install(module: ModuleType) -> None:
    hook(module, "load_file", _load_file)
