"""Hugging Face models whose parameters live in shared memory."""

import copy
import os
import re
import warnings
from typing import Any

import torch
import transformers

from . import _native
from ._checkpoint import Checkpoint
from ._client import Client, Path, connect
from ._errors import CheckpointNotFoundError, InvalidArgumentError, PrivateCopyWarning
from ._frameworks import DTypeLike, dtype_name
from ._paths import open_path
from ._request import Request

__all__ = ["from_pretrained"]

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def from_pretrained(
    model_class: Any,
    name_or_path: Path,
    *,
    dtype: DTypeLike = "auto",
    checkpoint: Path | Checkpoint | None = None,
    client: Client | None = None,
    config: Any = None,
    revision: str | None = None,
    cache_dir: Path | None = None,
    subfolder: str = "",
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """What `model_class.from_pretrained` returns, with the weights in shared memory.

    Nothing is downloaded. Where transformers makes new weights of the stored ones, as it does of
    Mixtral's experts, a PrivateCopyWarning gives their names and their size.

    Args:
        model_class: An Auto class, such as AutoModelForCausalLM, or a model's own class.
        name_or_path: A folder, or the id of a model in the local Hugging Face cache. The config and
            the generation config come from there.
        dtype: f32, f16 or bf16. "auto" is the config's, or else that of the stored weights.
        checkpoint: The daemon's name for the weights, where that is not the same folder.
        client: By default, `tensord.connect()`.
        options: These and the other arguments are as in `model_class.from_pretrained`.
    """
    for option in ("variant", "gguf_file"):
        if options.get(option):
            raise InvalidArgumentError(f"{option}= does not apply. Name the file with checkpoint=.")
    folder = _find_folder(name_or_path, revision, cache_dir, subfolder)
    if checkpoint is None:
        checkpoint = open_path(folder, client)
    elif not isinstance(checkpoint, Checkpoint):
        checkpoint = (client or connect()).open(checkpoint)
    if not isinstance(config, transformers.PreTrainedConfig):
        reader = getattr(model_class, "config_class", None) or transformers.AutoConfig
        config, options = reader.from_pretrained(
            config or folder,
            return_unused_kwargs=True,
            trust_remote_code=trust_remote_code,
            **options,
        )
        options.pop("trust_remote_code", None)
        options.pop("name_or_path", None)
    dtype = _choose_dtype(dtype, config, checkpoint)

    skeleton = _build_skeleton(model_class, config, dtype, trust_remote_code)
    requests = _requests_for(skeleton, checkpoint, dtype)
    tensors = checkpoint.get_many(requests, framework="torch")
    if skeleton.can_generate() and "generation_config" not in options:
        options["generation_config"] = _read_generation_config(folder)
    wants_report = options.pop("output_loading_info", False)
    # Only a model's own class takes a state dict, and it copies each tensor of another dtype.
    model, report = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict={r.name: tensor for r, tensor in zip(requests, tensors, strict=True)},
        dtype=dtype,
        output_loading_info=True,
        **options,
    )
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    _warn_of_copies(model, tensors, set(report["missing_keys"]))
    return (model, report) if wants_report else model


def _find_folder(
    name_or_path: Path, revision: str | None, cache_dir: Path | None, subfolder: str
) -> str:
    if os.path.isdir(name_or_path):
        return os.path.join(name_or_path, subfolder)
    try:
        config: str = transformers.utils.cached_file(
            os.fspath(name_or_path),
            transformers.CONFIG_NAME,
            revision=revision,
            cache_dir=cache_dir,
            subfolder=subfolder,
            local_files_only=True,
        )
    except (OSError, ValueError) as error:
        raise CheckpointNotFoundError(
            f'"{name_or_path}" is neither a folder nor a model in the Hugging Face cache. '
            f'If it is a model\'s id, run "hf download {name_or_path}" first.'
        ) from error
    return os.path.dirname(config)


def _choose_dtype(dtype: DTypeLike, config: Any, checkpoint: Checkpoint) -> torch.dtype:
    name = dtype_name(config.dtype if dtype in (None, "auto") else dtype)
    if name is None:
        name = next((t.dtype for t in checkpoint.tensors() if t.dtype in _DTYPES), "f32")
    if name not in _DTYPES:
        raise InvalidArgumentError(f"a shared model's dtype is f32, f16 or bf16, not {name}")
    return _DTYPES[name]


def _build_skeleton(model_class: Any, config: Any, dtype: torch.dtype, trusted: bool) -> Any:
    """The model without memory. It tells its class, and which dtype each weight must have."""
    config = copy.deepcopy(config)
    with torch.device("meta"):
        if issubclass(model_class, transformers.PreTrainedModel):
            return model_class._from_config(config, dtype=dtype)
        return model_class.from_config(config, dtype=dtype, trust_remote_code=trusted)


def _requests_for(skeleton: Any, checkpoint: Checkpoint, dtype: torch.dtype) -> list[Request]:
    """Each tensor in the dtype that transformers would cast it to."""
    if getattr(skeleton.config, "quantization_config", None):
        return [Request(name) for name in checkpoint]  # The quantiser decides.
    # From `_keep_in_fp32_modules` and its like. A pattern may match anywhere in a name.
    plan = {
        re.compile(pattern.replace("*", ".*")): planned
        for pattern, planned in skeleton._get_dtype_plan(dtype).items()
    }
    prefix = f"{skeleton.base_model_prefix}."
    declared = {
        name.removeprefix(prefix): tensor.dtype
        for name, tensor in skeleton.state_dict().items()
        if tensor.dtype in _DTYPES.values()
    }

    def target(name: str) -> torch.dtype:
        usual = declared.get(name.removeprefix(prefix), dtype)
        return next((planned for pattern, planned in plan.items() if pattern.search(name)), usual)

    return [
        Request(tensor.name, target(tensor.name) if _native.is_weight(tensor.dtype) else None)
        for tensor in checkpoint.tensors()
    ]


def _read_generation_config(folder: str) -> Any:
    """Older models keep these settings in their main config."""
    if os.path.exists(os.path.join(folder, transformers.utils.GENERATION_CONFIG_NAME)):
        return transformers.GenerationConfig.from_pretrained(folder)
    if os.path.exists(os.path.join(folder, transformers.CONFIG_NAME)):
        return transformers.GenerationConfig.from_pretrained(
            folder, config_file_name=transformers.CONFIG_NAME, _from_model_config=True
        )
    return None


def _warn_of_copies(model: Any, shared: list[torch.Tensor], initialised: set[str]) -> None:
    addresses = {tensor.untyped_storage().data_ptr() for tensor in shared}
    copies = {
        name: parameter.nbytes
        for name, parameter in model.named_parameters()
        if parameter.is_cpu
        and name not in initialised
        and parameter.untyped_storage().data_ptr() not in addresses
    }
    if total := sum(copies.values()):
        warnings.warn(
            f"transformers made {total:,} bytes of weights that are private to this process: "
            f"{', '.join(copies)}. To share them too, save the model once with "
            "save_pretrained(folder, save_original_format=False) and load that.",
            PrivateCopyWarning,
            stacklevel=3,
        )
