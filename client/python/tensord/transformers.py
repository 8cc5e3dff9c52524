"""Hugging Face models whose parameters live in shared memory."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import modeling_utils

from . import _transformers_hooks as hooks
from ._checkpoint import Checkpoint, Opener
from ._client import Client, Path, connect
from ._deferred import Recorder
from ._devices import Device, other_device
from ._errors import (
    CheckpointNotFoundError,
    Error,
    InvalidArgumentError,
    PermissionDeniedError,
    PrivateCopyWarning,
)
from ._frameworks import dtype_name
from ._names import some
from ._paths import open_path
from ._plans import TORCH_DTYPES

__all__ = ["from_pretrained"]

# While it builds a model, transformers changes the default dtype and its own classes for the whole
# process, so two loads at once would spoil each other.
_one_at_a_time = threading.RLock()


def _unlock_in_child() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


class _StrictLoad(hooks.Load):
    """The first files that transformers looks for are the model's, and must come from the daemon.
    Later ones, such as an adapter's, do if the daemon serves them.

    Args:
        named: What stands in for the model's files, which then need not exist.
    """

    def __init__(self, client: Opener, named: Checkpoint | None, read_only: bool) -> None:
        super().__init__(Recorder(share_gpu=read_only))
        self.client: Opener = client
        self.has_started = False
        """Whether transformers has looked for the model's files."""
        self._named = named
        self._main: Checkpoint | None = None

    def find_files(self, real: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        is_main, self.has_started = not self.has_started, True
        if is_main and self._named is not None:
            return self._stand_in(self._named)
        # All that this changes is that the Hub is not asked to convert a pickle to safetensors.
        arguments["is_remote_code"] = True
        try:
            return super().find_files(real, arguments)
        except OSError as error:
            if not is_main or isinstance(error, Error):
                raise
            raise CheckpointNotFoundError(
                f"{error} If the weights are elsewhere, name them with checkpoint=."
            ) from error

    def open(self, path: str) -> Checkpoint | None:
        if self._main is None:
            self._main = open_path(path, self.client)
            return self._main
        with contextlib.suppress(PermissionDeniedError, CheckpointNotFoundError):
            return None if self._named is not None else open_path(path, self.client)
        return None

    def load_weights(self, real: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        files = arguments["checkpoint_files"] or [""]
        main = self._served.get(files[0]) if arguments["state_dict"] is None else None
        result = super().load_weights(real, arguments)
        if main is not None and main is self._main and not self.loaded:
            raise InvalidArgumentError(
                f"no weight of {type(self.model).__name__} is in {main.path}. The model has "
                f"{some(dict(self.model.named_parameters()))}. The checkpoint has {some(main)}. "
                "If only the names differ, pass key_mapping=."
            )
        return result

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


def from_pretrained(
    model_class: Any,
    name_or_path: Path,
    *model_args: Any,
    checkpoint: Path | Checkpoint | None = None,
    device: Device = None,
    read_only: bool = False,
    client: Client | None = None,
    **options: Any,
) -> Any:
    """Calls `model_class.from_pretrained`, which gets its weights from shared memory.

    Unlike `patch`, it downloads nothing, and raises if the daemon cannot serve the model, or if the
    checkpoint has none of its weights. A PrivateCopyWarning names any weights that transformers has
    computed and that the daemon would not take.

    Args:
        model_class: An Auto class, such as AutoModelForCausalLM, or a model's own class.
        name_or_path: A folder, or the id of a model in the local Hugging Face cache.
        checkpoint: The daemon's name for the weights, or an open checkpoint, of any format. It
            takes the place of the folder's weight files, which need not exist.
        device: Such as "cuda:0". It is short for a `device_map` with only that.
        read_only: Share the weights that go to a GPU. A write to one ends the CUDA context.
        client: By default, `tensord.connect()`.
        options: As in `model_class.from_pretrained`. A dtype may also be "f32", "f16" or "bf16".
    """
    _forbid_downloads(options)
    if (device := other_device(device)) is not None:
        if options.get("device_map") is not None:
            raise InvalidArgumentError("device= and device_map= both say where the weights go")
        options["device_map"] = {"": device}
    for option in options.keys() & {"dtype", "torch_dtype"}:
        options[option] = TORCH_DTYPES.get(dtype_name(options[option]) or "", options[option])
    if problem := hooks.unknown_loader():
        raise problem
    load = _prepare(checkpoint, client, options, read_only)
    try:
        with _one_at_a_time, load.active():
            hooks.install(modeling_utils)
            result = model_class.from_pretrained(name_or_path, *model_args, **options)
    except (OSError, ValueError) as error:
        if not load.has_started and not _is_here(name_or_path, options):
            raise CheckpointNotFoundError(
                f'"{name_or_path}" is neither a folder nor a model in the Hugging Face cache. '
                f'If it is a model\'s id, run "hf download {name_or_path}" first.'
            ) from error
        raise
    if checkpoint is not None and load.loaded is None:
        raise InvalidArgumentError(
            f'{model_class.__name__} read the weights of "{name_or_path}" by itself, and none '
            "came from checkpoint=. Name a folder that has only the config files."
        )
    _share_the_rest(result[0] if isinstance(result, tuple) else result, load)
    return result


def _forbid_downloads(options: dict[str, Any]) -> None:
    if options.get("force_download"):
        raise InvalidArgumentError("force_download= does not apply: nothing is downloaded")
    options["local_files_only"] = True
    # The Auto classes look for an adapter with these arguments alone.
    options["adapter_kwargs"] = {
        "cache_dir": options.get("cache_dir"),
        **(options.get("adapter_kwargs") or {}),
        "local_files_only": True,
    }


def _prepare(
    checkpoint: Path | Checkpoint | None,
    client: Client | None,
    options: dict[str, Any],
    read_only: bool,
) -> _StrictLoad:
    if checkpoint is None:
        return _StrictLoad(client or connect(), None, read_only)
    variant, is_open = options.get("variant"), isinstance(checkpoint, Checkpoint)
    if options.get("gguf_file") or (variant and is_open):
        raise InvalidArgumentError(
            f"{'variant' if variant else 'gguf_file'}= and checkpoint= both choose the weights. "
            "Name the file in checkpoint=."
        )
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = (client or connect()).open(checkpoint, variant=variant)
    return _StrictLoad(checkpoint.client, checkpoint, read_only)


def _is_here(name_or_path: Path | None, options: dict[str, Any]) -> bool:
    """Whether the name is a path, or the id of a cached model or adapter."""
    if name_or_path is None or os.path.exists(name_or_path):
        return True
    where = {key: options[key] for key in options.keys() & {"revision", "cache_dir", "subfolder"}}
    for file in (transformers.CONFIG_NAME, transformers.utils.ADAPTER_CONFIG_NAME):
        try:
            name = os.fspath(name_or_path)
            if transformers.utils.cached_file(name, file, local_files_only=True, **where):
                return True
        except (OSError, ValueError):
            continue
    return False


def _share_the_rest(model: Any, load: _StrictLoad) -> None:
    private = load.private_weights(model)
    try:
        hooks.share(private, load.client)
    except Error as error:
        if names := [
            name for name, each in private.items() if isinstance(each, torch.nn.Parameter)
        ]:
            warnings.warn(
                f"transformers made weights that stay private: {some(names)}. {error}",
                PrivateCopyWarning,
                stacklevel=3,
            )
