"""The three places where tensord enters transformers' loader.

They are installed once and stay. Each does nothing unless its own thread is inside `Load.active`.
"""

import contextlib
import contextvars
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers import modeling_utils

from ._checkpoint import Checkpoint, Opener
from ._deferred import Recorder
from ._errors import (
    CheckpointNotFoundError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnsupportedError,
)
from ._names import some
from ._paths import open_path

_current: contextvars.ContextVar["Load | None"] = contextvars.ContextVar("load", default=None)

# While it builds a model, transformers changes the default dtype and its own classes for the whole
# process, so two loads at once would spoil each other.
_one_at_a_time = threading.RLock()


def _unlock_in_child() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


class Load:
    """One call of `from_pretrained`.

    The first files that transformers looks for are the model's, and must come from the daemon.
    Later ones, such as an adapter's, do if the daemon serves them.

    Args:
        named: What stands in for the model's files, which then need not exist.
    """

    def __init__(self, client: Opener, named: Checkpoint | None) -> None:
        self.recorder = Recorder()
        self.has_started = False
        """Whether transformers has looked for the model's files."""
        self.loaded: dict[int, torch.Tensor] | None = None
        """By id, the parameters that were read and not initialised, once any have been."""
        self._client = client
        self._named = named
        self._index: str | None = None
        self._main: Checkpoint | None = None
        self._served: dict[str, Checkpoint] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _one_at_a_time:
            _install()
            token = _current.set(self)
            try:
                yield
            finally:
                _current.reset(token)

    def _find_shards(self, real: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        self._index = arguments["index_filename"]
        return real(**arguments)

    def _find_files(self, real: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        is_main, self.has_started = not self.has_started, True
        if is_main and self._named is not None:
            return self._stand_in(self._named)
        self._index = None
        # All that this changes is that the Hub is not asked to convert a pickle to safetensors.
        arguments["is_remote_code"] = True
        try:
            files, shards = real(**arguments)
        except OSError as error:
            if not is_main:
                raise
            raise CheckpointNotFoundError(
                f"{error} If the weights are elsewhere, name them with checkpoint=."
            ) from error
        # transformers reads a GGUF file with a reader of its own.
        if files and not arguments.get("gguf_file") and self._named is None:
            optional = () if is_main else (PermissionDeniedError, CheckpointNotFoundError)
            with contextlib.suppress(*optional):
                # One checkpoint for all the shards, so that they are of one version.
                checkpoint = open_path(self._index or files[0], self._client)
                self._served.update(dict.fromkeys(files, checkpoint))
                if is_main:
                    self._main = checkpoint
        return files, shards

    def _stand_in(self, checkpoint: Checkpoint) -> tuple[list[str], dict[str, Any]]:
        """A shard index of one file, which transformers has no reason to open."""
        file = f"{checkpoint.path} (served by tensord)"
        self._main = self._served[file] = checkpoint
        names = checkpoint.keys()
        if checkpoint.format == "safetensors":
            names.sort()  # As that library lists them: the first weight may decide the dtype.
        tensors = Recorder().tensors(checkpoint)
        dtype = modeling_utils.get_state_dict_dtype({name: tensors[name] for name in names})
        files = dict.fromkeys(names, file)
        return [file], {"dtype": dtype, "all_checkpoint_keys": names, "weight_map": files}

    def _load_weights(self, real: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        model, files = arguments["model"], arguments["checkpoint_files"] or []
        is_served = arguments["state_dict"] is None and any(map(self._served.__contains__, files))
        if is_served:
            arguments["state_dict"] = self._state_dict(model, files)
            # Quantisers hand tensors to other libraries, and to their kernels.
            self.recorder.eager = arguments["load_config"].hf_quantizer is not None
        try:
            result = real(**arguments)
        finally:
            self.recorder.check()
        if is_served:
            self.recorder.forget(arguments["state_dict"].values())
            self.recorder.finish()

        report = result[0] if isinstance(result, tuple) else result  # It is alone in version 5.0.
        absent = {*report.missing_keys, *(name for name, *_ in report.mismatched_keys)}
        parameters = dict(model.named_parameters(remove_duplicate=False))
        loaded = {id(weight): weight for name, weight in parameters.items() if name not in absent}
        main = self._main
        if is_served and not loaded and main is not None and main is self._served.get(files[0]):
            raise InvalidArgumentError(
                f"no weight of {type(model).__name__} is in {main.path}. The model has "
                f"{some(parameters)}. The checkpoint has {some(main)}. If only the names "
                "differ, pass key_mapping=."
            )
        self.loaded = (self.loaded or {}) | loaded
        return result

    def _state_dict(self, model: Any, files: list[str]) -> dict[str, torch.Tensor]:
        state: dict[str, torch.Tensor] = {}
        for source in dict.fromkeys(self._served.get(file, file) for file in files):
            if isinstance(source, str):
                state |= modeling_utils.load_state_dict(source)
                continue
            state |= self.recorder.tensors(source)
            # A weight that cannot be served is not missed if it is tied to one that can.
            skipped = source.skipped()
            for tie in getattr(model, "all_tied_weights_keys", {}).items():
                for name, other in (tie, tie[::-1]):
                    if name in skipped and other in source:
                        state.pop(name, None)
        return state


@functools.cache
def _install() -> None:
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (modeling_utils, "get_checkpoint_shard_files", Load._find_shards),
        (modeling_utils, "_get_resolved_checkpoint_files", Load._find_files),
        (modeling_utils.PreTrainedModel, "_load_pretrained_model", Load._load_weights),
    ]
    if lacking := [name for owner, name, _ in hooks if not hasattr(owner, name)]:
        raise UnsupportedError(
            f"tensord does not know the loader of transformers {transformers.__version__}, "
            f"which lacks {some(lacking)}"
        )
    for owner, name, hook in hooks:
        real = inspect.getattr_static(owner, name)
        if isinstance(real, staticmethod | classmethod):
            setattr(owner, name, type(real)(_diverted(real.__func__, hook)))
        else:
            setattr(owner, name, _diverted(real, hook))


def _diverted(real: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    """`real`, or during a load `hook`, which gets `real` and all the arguments by name."""
    names = list(inspect.signature(real).parameters)

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (load := _current.get()) is None:
            return real(*args, **kwargs)
        return hook(load, real, dict(zip(names, args, strict=False), **kwargs))

    return call
