"""What a file of `torch.save` holds besides tensors, which the daemon does not list.

The worker reads the pickle itself, as data: every class and function that it names, but for a few
containers, is replaced by one that does nothing.
"""

import collections
import contextlib
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from ._checkpoint import Checkpoint
from ._errors import Error, UnsupportedError

EXTRA_STATE = "_extra_state"

_UNREADABLE = (OSError, EOFError, TypeError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile)


class Values(NamedTuple):
    """Each by the name that the daemon would give a tensor in its place."""

    plain: dict[str, Any]
    """Numbers, strings and the like, and extra state. Pass one to `restore` before using it."""
    metadata: dict[str, dict[str, Any]]
    """What `state_dict()` noted of each module, such as its version. The names end in a dot."""


class _Opaque:
    """Stands for an object that only code could rebuild."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def _ignore(self, *args: Any) -> None: ...

    __setstate__ = __setitem__ = append = extend = _ignore


class _Tensor(_Opaque):
    """Stands for a tensor, which the daemon serves."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name.startswith(("_rebuild_tensor", "_rebuild_param")):
            return _Tensor
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 writes bytes.
            return lambda text, _: str.encode(text, "latin1")
        return _HARMLESS.get((module.replace("__builtin__", "builtins"), name), _Opaque)

    def persistent_load(self, identifier: Any) -> _Opaque:
        return _Opaque()


_HARMLESS = {
    (each.__module__, each.__name__): each
    for each in (collections.OrderedDict, set, frozenset, complex, torch.Size, torch.device)
}


def read_values(checkpoint: Checkpoint) -> Values | None:
    """None unless this process finds the same version of the file, with a dict and no module."""
    for path in _files_at(Path(checkpoint.path)):
        with contextlib.suppress(Error, *_UNREADABLE):
            if _is_file_of(path, checkpoint):
                with path.open("rb") as file:
                    root = _unpickle(file)
                if _is_file_of(path, checkpoint):  # It may have been replaced meanwhile.
                    break
    else:
        return None
    if isinstance(root, _Opaque):
        return None
    values = Values({}, {})
    _collect(root, "", values, set())
    return values


def restore(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """A plain value with the tensors inside it, which are taken out of `tensors`."""
    if isinstance(value, _Tensor) and name in tensors:
        return tensors.pop(name)
    if isinstance(value, _Opaque | type):
        raise UnsupportedError(
            f'"{name}" is an object that only the checkpoint\'s own code could rebuild. '
            "Extra state may hold tensors, numbers, strings, and containers of those."
        )
    if isinstance(value, dict):
        items = dict.items(value)
        return type(value)((key, restore(each, f"{name}.{key}", tensors)) for key, each in items)
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(restore(each, f"{name}.{at}", tensors) for at, each in enumerate(value))
    return value


def _files_at(path: Path) -> list[Path]:
    """For a folder, the files of which the daemon may have chosen one."""
    if not path.is_dir():
        return [path]
    return sorted(path.glob("*"), key=lambda file: file.suffix not in (".bin", ".pt", ".pth"))


def _is_file_of(path: Path, checkpoint: Checkpoint) -> bool:
    return path.is_file() and checkpoint.client.open(path).version == checkpoint.version


def _unpickle(file: IO[bytes]) -> Any:
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    if not is_zip:
        # The legacy stream starts with a magic number, a version and a note on the writer.
        return [_Unpickler(file, encoding="latin1").load() for _ in range(4)][-1]
    with zipfile.ZipFile(file) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{folder}/data.pkl") as member:
            return _Unpickler(member, encoding="latin1").load()


def _collect(container: Any, prefix: str, values: Values, seen: set[int]) -> None:
    if id(container) in seen:
        return
    seen.add(id(container))
    if isinstance(noted := getattr(container, "_metadata", None), dict):
        for module, metadata in noted.items():
            values.metadata[f"{prefix}{module}." if module else prefix] = metadata
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        name = f"{prefix}{key}"
        is_extra_state = name.endswith(EXTRA_STATE)
        if is_extra_state or _is_flat(value):
            values.plain[name] = value
        elif isinstance(value, dict | list | tuple):
            _collect(value, f"{name}.", values, seen)


def _is_flat(value: Any) -> bool:
    """Whether it is a number, a string or the like, or a list of them."""
    items = value if isinstance(value, list | tuple) else [value]
    return not any(isinstance(item, dict | list | tuple | _Opaque | type) for item in items)
