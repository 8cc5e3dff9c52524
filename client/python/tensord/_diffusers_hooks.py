"""The places where `patch` enters diffusers: a model's `from_pretrained`, and its reading of a
file. A pipeline calls the first, or transformers' own, for each of its parts."""

import contextvars
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import _devices, _fallback, _sharing
from ._deferred import Recorder
from ._errors import UnsupportedError
from ._hooking import by_name, hook, takes
from ._patch import is_patched, shares_gpu


class _Load:
    def __init__(self) -> None:
        self.recorder = Recorder(share_gpu=shares_gpu(), on_failure=_fallback.warn_once)
        self.has_failed = False


_current: contextvars.ContextVar[_Load | None] = contextvars.ContextVar("load", default=None)


def _from_pretrained(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not is_patched():
        return real(*args, **kwargs)
    load = _Load()
    # Quantisers hand tensors to other libraries, and to their kernels.
    load.recorder.eager = kwargs.get("quantization_config") is not None
    token = _current.set(load)
    try:
        result = real(*args, **kwargs)
    finally:
        _current.reset(token)
    load.recorder.finish()
    if not load.has_failed and load.recorder.failure is None:
        tensors = _sharing.named_tensors(result[0] if isinstance(result, tuple) else result)
        private = [tensors[name] for name in load.recorder.private_sizes(tensors.items())]
        with _fallback.or_warn():
            _sharing.share(_sharing.unaliased(private), _fallback.default_client())
    return result


def _load_state_dict(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    load, given = _current.get(), by_name(real, args, kwargs)
    path, read = (
        given["checkpoint_file"],
        functools.partial(_fallback.unpatched, real, *args, **kwargs),
    )
    if load is None or not isinstance(path, str | os.PathLike):
        return real(*args, **kwargs)
    if str(given.get("map_location", "cpu")) != "cpu" or os.fspath(path).endswith(".gguf"):
        return read()
    with _fallback.or_warn():
        return load.recorder.tensors(_fallback.open_whole(path, _fallback.default_client()), read)
    load.has_failed = True
    return read()


def _load_weights(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What comes next looks at each weight, which would fetch them one at a time."""
    result = real(*args, **kwargs)
    if (load := _current.get()) is not None:
        load.recorder.finish_on_gpus()
        _devices.unshare_buffers(by_name(real, args, kwargs)["model"])
    return result


def _warm_up(real: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """It would take memory for the whole model on the GPU, and keep it."""
    if (load := _current.get()) is None or not shares_gpu() or load.recorder.eager:
        real(*args, **kwargs)


def _warn_of_version(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if is_patched():
        version = sys.modules["diffusers"].__version__
        _fallback.warn_once(
            UnsupportedError(f"tensord does not know the loader of diffusers {version}")
        )
    return _fallback.unpatched(real, *args, **kwargs)


@functools.cache
def install(module: ModuleType) -> None:
    is_known = sys.modules["diffusers"].__version__.startswith("0.") and takes(
        module, "load_state_dict", "checkpoint_file"
    )
    if is_known:
        hook(module, "load_state_dict", _load_state_dict)
    if is_known and takes(getattr(module, "ModelMixin", None), "_load_pretrained_model", "model"):
        hook(module.ModelMixin, "_load_pretrained_model", _load_weights)
    if is_known and takes(module, "_caching_allocator_warmup"):
        hook(module, "_caching_allocator_warmup", _warm_up)
    if takes(getattr(module, "ModelMixin", None), "from_pretrained"):
        hook(
            module.ModelMixin, "from_pretrained", _from_pretrained if is_known else _warn_of_version
        )
