"""Shared weights for any PyTorch module, and a stand-in for `safetensors.torch`."""

import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import _sharing
from ._adoption import Adoption
from ._checkpoint import Checkpoint
from ._client import Client, Path, connect
from ._deferred import Recorder
from ._devices import Device, other_device
from ._errors import Error, InvalidArgumentError, PrivateCopyWarning
from ._frameworks import DTypeLike, dtype_name
from ._names import some
from ._paths import open_path
from ._plans import CAST_TARGETS, TORCH_DTYPES
from ._safe_open import safe_open
from ._sharing import Report
from ._state_dict import StateDict, state_dict_for
from ._undo import Undo

__all__ = ["IncompatibleKeys", "Report", "load_file", "load_into", "report", "share"]

_SIZE_MISMATCH = re.compile(
    r"size mismatch for (\S+): copying a param with shape torch.Size\((.*?)\) from checkpoint, "
    r"the shape in current model is torch.Size\((.*?)\)"
)


class IncompatibleKeys(NamedTuple):
    """How a module and a checkpoint differ."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def share(module: torch.nn.Module, *, client: Client | None = None) -> Report:
    """Moves the module's private tensors into shared memory, and returns what `report` would.

    Equal tensors are stored once, whichever worker or model has them. Strides, ties and Parameter
    objects stay, and a later write is seen by this process alone. If this raises, as when the
    budget is full, some tensors have moved, and the module has the values that it had.

    Args:
        client: By default, `tensord.connect()`.
    """
    tensors = _sharing.named_tensors(module)
    _sharing.share(tensors.values(), client or connect())
    return _sharing.report(tensors)


def report(module: torch.nn.Module) -> Report:
    """How much of the module is in shared memory. A page that a write has copied is private."""
    return _sharing.report(_sharing.named_tensors(module))


def load_file(
    filename: Path,
    device: Device = "cpu",
    *,
    backend: str = "mmap",
    dtype: DTypeLike = None,
    variant: str | None = None,
    read_only: bool = False,
    client: Client | None = None,
) -> dict[str, torch.Tensor]:
    """Every tensor of a checkpoint of any format. The arguments are those of `safe_open`."""
    how: dict[str, Any] = {"dtype": dtype, "variant": variant, "read_only": read_only}
    return safe_open(filename, "torch", device, backend=backend, client=client, **how).get_tensors()


def load_into(
    module: torch.nn.Module,
    checkpoint: Path | Checkpoint,
    *,
    strict: bool = True,
    prefix: str = "",
    dtype: DTypeLike = None,
    rename: Callable[[str], str] | None = None,
    device: Device = None,
    read_only: bool = False,
    client: Client | None = None,
) -> IncompatibleKeys:
    """Calls `module.load_state_dict`, which points the module's tensors into shared memory.

    The module's load hooks run, and its parameters and buffers stay the same objects, on the meta
    device too. Tied weights stay tied, and the checkpoint needs only one of their names. A DTensor
    gets this rank's part. If this raises, the module is as it was.

    Args:
        checkpoint: An open one, or a path as in `safe_open`.
        strict: Raise if the module or the checkpoint has a name that the other lacks. Otherwise,
            warn if less than half of the module is loaded.
        prefix: Load only the names that start so, such as "model.", and without it.
        dtype: f32, f16 or bf16 for every floating tensor. By default each keeps the module's dtype.
        rename: From the module's name for a tensor to the checkpoint's, after the prefix.
        device: Where the module is to be, such as "cuda:0". By default no tensor moves.
        read_only: As in `Checkpoint.get`: a write to a weight then kills the process, or ends its
            CUDA context. Only such weights are shared on a GPU, and buffers never are.
        client: By default, `tensord.connect()`.
    """
    floating = None if dtype is None else TORCH_DTYPES.get(dtype_name(dtype) or "")
    if dtype is not None and floating not in CAST_TARGETS:
        raise InvalidArgumentError(f"dtype= is f32, f16 or bf16, not {dtype!r}")
    opened = open_path(checkpoint, client)
    recorder = Recorder(read_only=read_only, share_gpu=read_only)
    adoption = Adoption(module, recorder, floating, other_device(device))
    state = state_dict_for(module, opened, recorder, prefix, rename, adoption.memory_of)
    with Undo(module):
        missing, unexpected = _run_loader(module, state, adoption, opened)
        own = module.state_dict(keep_vars=True)
        keys = IncompatibleKeys(
            [name for name in missing if not adoption.has_loaded(own.get(name))],
            [name for name in unexpected if name not in state.optional] + state.left_out,
        )
        if strict and any(keys):
            raise InvalidArgumentError(
                f"{opened.path} does not fit the module. Missing: {some(keys.missing_keys)}. "
                f"Unexpected: {some(keys.unexpected_keys)}. Pass prefix= or rename= to match "
                "the names, or strict=False."
            )
        state.clear()
        adoption.flush()
        recorder.finish()
        adoption.move_the_rest(module)
        # A warning may be set to raise.
        _warn_if_mostly_missing(own, keys, opened)
        _warn_of_what_is_not_shared(module, keys, recorder)
    return keys


def _run_loader(
    module: torch.nn.Module, state: StateDict, adoption: Adoption, checkpoint: Checkpoint
) -> IncompatibleKeys:
    # An override of `load_state_dict` may take no `strict`, and may return nothing.
    takes = inspect.signature(module.load_state_dict).parameters.values()
    has_strict = any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in takes)
    reports = [IncompatibleKeys([], [])]
    watcher = torch.nn.Module.register_load_state_dict_post_hook(
        module, lambda _, found: reports.append(found)
    )
    try:
        with watcher, adoption, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*to a meta parameter in the current model")
            returned = module.load_state_dict(state, **({"strict": False} if has_strict else {}))
    except RuntimeError as error:
        if isinstance(error, Error) or "in loading state_dict" not in str(error):
            raise
        reasons = _SIZE_MISMATCH.sub(
            r'"\1" has the shape \2, but the module expects \3', str(error)
        )
        raise InvalidArgumentError(f"{checkpoint.path}: {reasons}") from None
    finally:
        adoption.recorder.check()
    return IncompatibleKeys(*returned) if isinstance(returned, tuple) else reports[-1]


def _warn_if_mostly_missing(
    own: dict[str, Any], keys: IncompatibleKeys, checkpoint: Checkpoint
) -> None:
    sizes = {
        id(tensor): tensor.numel() * tensor.element_size()
        for tensor in own.values()
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor)
    }
    total = sum(sizes.values())
    missing = {id(own.get(name)) for name in keys.missing_keys}
    loaded = sum(size for key, size in sizes.items() if key not in missing)
    if 2 * loaded < total:
        warnings.warn(
            f"{checkpoint.path} has only {loaded:,} of the module's {total:,} bytes. Missing: "
            f"{some(keys.missing_keys)}. Unexpected: {some(keys.unexpected_keys)}. If the "
            "names differ, pass prefix= or rename=.",
            stacklevel=3,
        )


def _warn_of_what_is_not_shared(
    module: torch.nn.Module, keys: IncompatibleKeys, recorder: Recorder
) -> None:
    missing = set(keys.missing_keys)
    parameters = [each for each in module.named_parameters() if each[0] not in missing]
    buffers = [each for each in module.named_buffers() if each[0] not in missing]
    if empty := [name for name, tensor in parameters + buffers if tensor.is_meta]:
        warnings.warn(
            f"these got no values from the checkpoint, and are still on the meta device: "
            f"{some(empty)}. Give them their values before the module runs.",
            stacklevel=3,
        )
    copies = recorder.private_sizes(parameters)
    if total := sum(copies.values()):
        warnings.warn(
            f"{total:,} bytes of weights are private to this process: {some(copies)}. A load hook "
            "computed them, or the daemon cannot give their dtype or their layout. "
            "tensord.torch.share(module) shares them too.",
            PrivateCopyWarning,
            stacklevel=3,
        )
