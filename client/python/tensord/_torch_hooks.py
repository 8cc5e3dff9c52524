"""The two places where `patch` enters PyTorch: `torch.load` and `load_state_dict`.

Both run with all their own checks and hooks. What they have made is then shared by its content.
This module is imported with PyTorch, so it imports the rest only when a hook has work.
"""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import torch

from ._hooking import hook
from ._patch import is_patched


class _Loaded:
    """Tells weights that come from a served file from those that a program copies as it trains."""

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._is_fresh = False

    def note(self, tensors: Iterable[torch.Tensor]) -> None:
        self._storages.update(tensor.untyped_storage() for tensor in tensors)
        self._is_fresh = True

    def is_source_of(self, tensors: Iterable[torch.Tensor]) -> bool:
        """The first state dict after a file counts in any case: it may have been converted."""
        was_fresh, self._is_fresh = self._is_fresh, False
        return was_fresh or any(tensor.untyped_storage() in self._storages for tensor in tensors)


loaded = _Loaded()


def _tensors_in(loaded_object: Any) -> list[torch.Tensor]:
    """In containers and modules, which a pickle can nest without end."""
    from ._sharing import dense_parts, named_tensors

    found: list[torch.Tensor] = []
    unvisited, seen = [loaded_object], set()
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, torch.Tensor):
            found += dense_parts(value)
        elif isinstance(value, dict | list | tuple | torch.nn.Module) and id(value) not in seen:
            seen.add(id(value))
            inner = named_tensors(value) if isinstance(value, torch.nn.Module) else value
            unvisited += reversed([*inner.values()] if isinstance(inner, dict) else inner)
    return found


def _load(real: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    result = real(f, *args, **kwargs)
    path = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    if not is_patched() or not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        return result
    from . import _fallback, _sharing

    if tensors := _tensors_in(result):
        with _fallback.or_warn():
            _fallback.count_file(path)
            client = _fallback.default_client()
            _fallback.open_same(path, client)
            if not kwargs.get("mmap"):  # That asks for nothing to be read yet.
                _sharing.share(_sharing.unaliased(tensors), client)
            loaded.note(tensors)
    return result


def _load_state_dict(
    real: Callable[..., Any], module: torch.nn.Module, state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    if not is_patched() or not isinstance(state_dict, Mapping):
        return real(module, state_dict, *args, **kwargs)
    from . import _devices, _fallback, _native, _sharing
    from ._copy_elision import CopyElision

    given = _tensors_in(list(state_dict.values()))
    if not loaded.is_source_of(given):
        result = real(module, state_dict, *args, **kwargs)
        _devices.unshare_buffers(module)
        return result
    assigns = kwargs.get("assign") or any(args[1:])
    with CopyElision({} if assigns else _sharing.named_tensors(module), state_dict):
        result = real(module, state_dict, *args, **kwargs)
    _devices.unshare_buffers(module)
    missing = set(result.missing_keys)
    own = [each for name, each in _sharing.named_tensors(module).items() if name not in missing]
    with _fallback.or_warn():
        _sharing.share(_sharing.unaliased(own, given), _fallback.default_client())
    _native.trim_heap()
    return result


@functools.cache
def install(module: ModuleType) -> None:
    hook(module, "load", _load)
    hook(module.nn.Module, "load_state_dict", _load_state_dict)
