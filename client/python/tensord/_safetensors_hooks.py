"""The one place where `patch` enters safetensors: `safetensors.torch.load_file`."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ._hooking import by_name, hook
from ._patch import is_patched
from ._torch_hooks import loaded


def _load_file(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = by_name(real, args, kwargs)
    path, device = given.get("filename"), str(given.get("device", "cpu"))
    if is_patched() and device == "cpu" and isinstance(path, str | os.PathLike):
        import safetensors

        from . import _fallback

        # The library checks the file, and raises what it always has.
        with safetensors.safe_open(path, "pt") as file:
            names = file.offset_keys()
        with _fallback.or_warn():
            _fallback.count_file(path)
            checkpoint = _fallback.open_whole(path, _fallback.default_client())
            tensors = checkpoint.get_many(names, framework="torch")
            loaded.note(tensors)
            return dict(zip(names, tensors, strict=True))
    return real(*args, **kwargs)


@functools.cache
def install(module: ModuleType) -> None:
    hook(module, "load_file", _load_file)
