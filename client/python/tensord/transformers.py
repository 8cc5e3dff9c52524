"""Hugging Face models whose parameters live in shared memory."""

import os
import warnings
from typing import Any

import transformers

from ._checkpoint import Checkpoint
from ._client import Client, Path, connect
from ._deferred import TORCH_DTYPES
from ._errors import CheckpointNotFoundError, InvalidArgumentError, PrivateCopyWarning
from ._frameworks import dtype_name
from ._transformers_hooks import Load

__all__ = ["from_pretrained"]


def from_pretrained(
    model_class: Any,
    name_or_path: Path,
    *model_args: Any,
    checkpoint: Path | Checkpoint | None = None,
    client: Client | None = None,
    **options: Any,
) -> Any:
    """Calls `model_class.from_pretrained`, which gets its weights from shared memory.

    Nothing is downloaded. Where transformers makes new weights of the stored ones, as it does of
    Mixtral's experts, a PrivateCopyWarning gives their names and their size. If the checkpoint has
    none of the model's weights, this raises InvalidArgumentError.

    Args:
        model_class: An Auto class, such as AutoModelForCausalLM, or a model's own class.
        name_or_path: A folder, or the id of a model in the local Hugging Face cache.
        checkpoint: The daemon's name for the weights, or an open checkpoint, of any format. It
            takes the place of the folder's weight files, which need not exist.
        client: By default, `tensord.connect()`.
        options: As in `model_class.from_pretrained`. A dtype may also be "f32", "f16" or "bf16".
    """
    _forbid_downloads(options)
    for option in options.keys() & {"dtype", "torch_dtype"}:
        options[option] = TORCH_DTYPES.get(dtype_name(options[option]) or "", options[option])
    load = _prepare(checkpoint, client, options)
    try:
        with load.active():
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
    _warn_of_copies(result[0] if isinstance(result, tuple) else result, load)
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
    checkpoint: Path | Checkpoint | None, client: Client | None, options: dict[str, Any]
) -> Load:
    if checkpoint is None:
        return Load(client or connect(), None)
    variant, is_open = options.get("variant"), isinstance(checkpoint, Checkpoint)
    if options.get("gguf_file") or (variant and is_open):
        raise InvalidArgumentError(
            f"{'variant' if variant else 'gguf_file'}= and checkpoint= both choose the weights. "
            "Name the file in checkpoint=."
        )
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = (client or connect()).open(checkpoint, variant=variant)
    return Load(checkpoint.client, checkpoint)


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


def _warn_of_copies(model: Any, load: Load) -> None:
    copies = load.recorder.private_sizes(
        (name, parameter)
        for name, parameter in model.named_parameters()
        if load.loaded is None or id(parameter) in load.loaded
    )
    if total := sum(copies.values()):
        warnings.warn(
            f"transformers made {total:,} bytes of weights that are private to this process: "
            f"{', '.join(copies)}. To share them too, save the model once with "
            "save_pretrained(folder, save_original_format=False) and load that.",
            PrivateCopyWarning,
            stacklevel=3,
        )
