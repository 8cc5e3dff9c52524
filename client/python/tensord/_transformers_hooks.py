"""The places where tensord enters transformers' loader.

They are installed once and stay. Each does nothing unless its own thread is inside `Load.active`:
for `tensord.transformers.from_pretrained` or, under `patch`, for transformers' own.
"""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from . import _devices, _fallback, _sharing
from ._checkpoint import Checkpoint, Opener
from ._deferred import Deferred, Recorder
from ._dequantisers import Dequantiser
from ._errors import UnsupportedError
from ._hooking import by_name, hook, takes
from ._names import some
from ._patch import is_patched, shares_gpu

_MODULE = "transformers.modeling_utils"
_KNOWN_MAJOR = "5"

_current: contextvars.ContextVar["Load | None"] = contextvars.ContextVar("load", default=None)


class Load:
    """One call of `from_pretrained`, as `patch` makes it. Files that the daemon will not serve are
    left to transformers."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.dequantiser = Dequantiser(recorder)
        self.model: Any = None
        self.loaded: dict[int, torch.Tensor] | None = None
        """By id, the parameters that were read and not initialised, once any have been."""
        self.client: Opener | None = None
        self.is_refused = False
        self._index: str | None = None
        self._served: dict[str, Checkpoint] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def private_weights(self, model: Any) -> dict[str, torch.Tensor]:
        """What transformers has read or computed by itself, but not what it has drawn at random."""
        tensors = {
            name: tensor
            for name, tensor in _sharing.named_tensors(model, attributes=False).items()
            if self.loaded is None
            or id(tensor) in self.loaded
            or not isinstance(tensor, torch.nn.Parameter)
        }
        return {name: tensors[name] for name in self.recorder.private_sizes(tensors.items())}

    def find_shards(self, real: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        self._index = arguments["index_filename"]
        return real(**arguments)

    def find_files(self, real: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        self._index = None
        files, shards = real(**arguments)
        # transformers reads a GGUF file with a reader of its own. The shards are one checkpoint,
        # so that they are of one version, and so that a weight can be made of several.
        if files and not arguments.get("gguf_file"):
            found = self.open(self._index or files[0])
            self._served.update(() if found is None else dict.fromkeys(files, found))
        return files, shards

    def open(self, path: str) -> Checkpoint | None:
        with _fallback.or_warn():
            self.client = self.client or _fallback.default_client()
            return _fallback.open_whole(path, self.client)
        self.is_refused = True
        return None

    def load_weights(self, real: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        self.model, files = arguments["model"], arguments["checkpoint_files"] or []
        is_served = arguments["state_dict"] is None and any(map(self._served.__contains__, files))
        if is_served:
            with _fallback.or_warn() if self.recorder.goes_on else contextlib.nullcontext():
                arguments["state_dict"] = self._state_dict(files)
            if (quantiser := arguments["load_config"].hf_quantizer) is not None:
                # Unless they decode them, they hand tensors to other libraries' kernels.
                decodes = getattr(quantiser.quantization_config, "dequantize", False)
                self.recorder.eager = not decodes
                _hook_dequantisers()
        try:
            result = _fallback.unpatched(real, **arguments)
        finally:
            self.recorder.check()
        if is_served:
            self.recorder.forget((arguments["state_dict"] or {}).values())
            self.recorder.finish()
            _devices.unshare_buffers(self.model)

        report = result[0] if isinstance(result, tuple) else result  # It is alone in version 5.0.
        absent = {*report.missing_keys, *(name for name, *_ in report.mismatched_keys)}
        parameters = self.model.named_parameters(remove_duplicate=False)
        loaded = {id(weight): weight for name, weight in parameters if name not in absent}
        self.loaded = (self.loaded or {}) | loaded
        return result

    def _state_dict(self, files: list[str]) -> dict[str, torch.Tensor]:
        state: dict[str, torch.Tensor] = {}
        for source in dict.fromkeys(self._served.get(file, file) for file in files):
            if isinstance(source, str):
                state |= _read([source])
                continue
            own = [file for file in files if self._served.get(file) is source]
            state |= self.recorder.tensors(source, functools.partial(_read, own))
            # A weight that cannot be served is not missed if it is tied to one that can.
            skipped = source.skipped()
            for tie in getattr(self.model, "all_tied_weights_keys", {}).items():
                for name, other in (tie, tie[::-1]):
                    if name in skipped and other in source:
                        state.pop(name, None)
        return state


def _read(files: list[str]) -> dict[str, torch.Tensor]:
    read = functools.partial(_fallback.unpatched, sys.modules[_MODULE].load_state_dict)
    return {name: tensor for file in files for name, tensor in read(file).items()}


def _patched(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`from_pretrained`, and `load_adapter`."""
    if not is_patched() or _current.get() is not None:
        return real(*args, **kwargs)
    if problem := unknown_loader():
        _fallback.warn_once(problem)
        return _fallback.unpatched(real, *args, **kwargs)
    load = Load(Recorder(share_gpu=shares_gpu(), on_failure=_fallback.warn_once))
    with load.active():
        result = real(*args, **kwargs)
    if load.model is not None and not load.is_refused and load.recorder.failure is None:
        with _fallback.or_warn():
            share(load.private_weights(load.model), load.client or _fallback.default_client())
    return result


def share(tensors: dict[str, torch.Tensor], client: Opener) -> None:
    _sharing.share(_sharing.unaliased(tensors.values()), client)


def _materialize(
    real: Callable[..., Any], pool: Any, tensor: Any, *args: Any, **kwargs: Any
) -> Any:
    """Threads would only take turns at recording. With a device to copy to, they have real work."""
    device = args[0] if args and isinstance(tensor, Deferred) else None
    is_recorded = device is not None and tensor._recorder.defers_on(
        torch.device(device), tensor._plan.checkpoint
    )
    return real(None if is_recorded else pool, tensor, *args, **kwargs)


def _warm_up(real: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """It would take memory for the whole model on the GPU, and keep it."""
    if (load := _current.get()) is None or not load.recorder.shares_on_gpu:
        real(*args, **kwargs)


def _decode(parts: tuple[str, ...], real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a function that takes a weight's tensors as `parts`, and returns the weight."""
    if (load := _current.get()) is None:
        return real(*args, **kwargs)
    given = by_name(real, args, kwargs)
    inputs = {name: given.pop(name) for name in parts}
    dtypes = [each for each in given.values() if isinstance(each, torch.dtype)]
    return load.dequantiser.decode(lambda own: real(**given, **own), inputs, (real, *dtypes))


def _decompress(
    real: Callable[..., Any], operation: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """compressed-tensors' dense layers. It decodes experts into stacks that it has allocated."""
    name, model = kwargs.get("full_layer_name"), kwargs.get("model")
    if (load := _current.get()) is None or "weight_scale" not in inputs or not name or not model:
        return real(operation, inputs, *args, **kwargs)

    def one(own: Any) -> Any:
        return real(operation, own, *args, **kwargs)[name]

    scheme = id(getattr(operation, "scheme", None))
    kind = (real, scheme, model.get_parameter(name).dtype)
    return {name: load.dequantiser.decode(one, dict(inputs), kind)}


_DEQUANTISERS = [
    ("finegrained_fp8", "Fp8Dequantize", "_dequantize_one", ("quantized", "scales")),
    ("mxfp4", None, "convert_moe_packed_tensors", ("blocks", "scales")),
    ("compressed_tensors", "CompressedTensorsDequantize", "convert", ()),
]
"""An integration of transformers', a class in it, a function, and where that takes the tensors."""


def _hook_dequantisers() -> None:
    """A quantiser has imported its own by now."""
    for integration, *place in _DEQUANTISERS:
        if module := sys.modules.get(f"transformers.integrations.{integration}"):
            _hook_dequantiser(module, *place)


@functools.cache
def _hook_dequantiser(
    module: ModuleType, kind: str | None, name: str, parts: tuple[str, ...]
) -> None:
    owner: Any = getattr(module, kind, None) if kind else module
    if takes(owner, name, *parts):
        hook(owner, name, functools.partial(_decode, parts) if parts else _decompress)


def _step(method: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (load := _current.get()) is None:
        return real(*args, **kwargs)
    return getattr(load, method)(real, by_name(real, args, kwargs))


def _steps(module: ModuleType) -> list[tuple[Any, str, str, tuple[str, ...]]]:
    """Each function, the method of Load that takes its calls, and the parameters that it reads."""
    model = getattr(module, "PreTrainedModel", None)
    reads = ("model", "state_dict", "checkpoint_files", "load_config")
    return [
        (module, "get_checkpoint_shard_files", "find_shards", ("index_filename",)),
        (module, "_get_resolved_checkpoint_files", "find_files", ("is_remote_code",)),
        (model, "_load_pretrained_model", "load_weights", reads),
    ]


def unknown_loader() -> UnsupportedError | None:
    version = sys.modules["transformers"].__version__
    steps = _steps(sys.modules[_MODULE])
    lacking = [name for owner, name, _, reads in steps if not takes(owner, name, *reads)]
    if version.partition(".")[0] == _KNOWN_MAJOR and not lacking:
        return None
    why = f"which differs in {some(lacking)}" if lacking else f"only that of {_KNOWN_MAJOR}.x"
    return UnsupportedError(f"tensord does not know the loader of transformers {version}, {why}")


@functools.cache
def install(module: ModuleType) -> None:
    for name in ("from_pretrained", "load_adapter"):
        if takes(getattr(module, "PreTrainedModel", None), name):
            hook(module.PreTrainedModel, name, _patched)
    if unknown_loader():
        return
    for owner, name, method, _ in _steps(module):
        hook(owner, name, functools.partial(_step, method))
    if takes(module, "caching_allocator_warmup"):
        hook(module, "caching_allocator_warmup", _warm_up)
    core = sys.modules.get("transformers.core_model_loading")
    if core is not None and takes(core, "spawn_materialize", "thread_pool", "tensor", "device"):
        hook(core, "spawn_materialize", _materialize)
