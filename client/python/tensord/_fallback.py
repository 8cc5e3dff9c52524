"""What the hooks of `patch` have in common: a failure of tensord's is a warning, and no more."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._checkpoint import Checkpoint, Opener
from ._client import Client, Path, connect
from ._errors import (
    ChangedError,
    Error,
    LimitError,
    PrivateCopyWarning,
    UnavailableError,
    UnsupportedError,
)
from ._patch import is_suspended

MAX_FILES = 1024
"""How many files a process may share through `torch.load` and `load_file`. More are a data set."""

_warned_of: set[type[Error]] = set()
_files: set[str] = set()


def warn_once(error: Error) -> None:
    """Of each kind of cause, for the life of the process."""
    if type(error) not in _warned_of:
        _warned_of.add(type(error))
        message = f"tensord: this process keeps weights of its own: {error}"
        warnings.warn(message, PrivateCopyWarning, stacklevel=2)


@contextlib.contextmanager
def or_warn() -> Iterator[None]:
    try:
        yield
    except Error as error:
        warn_once(error)


def unpatched(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = is_suspended.set(True)
    try:
        return load(*args, **kwargs)
    finally:
        is_suspended.reset(token)


def default_client() -> Client:
    """A daemon that has been waited for in vain is not waited for again."""
    if not all(hasattr(torch._C, name) for name in ("_swap_tensor_impl", "_storage_Use_Count")):
        raise UnsupportedError(f"tensord does not know PyTorch {torch.__version__}")
    return connect(wait=0 if UnavailableError in _warned_of else None)


def count_file(path: Path) -> None:
    if len(_files) >= MAX_FILES and os.fspath(path) not in _files:
        raise LimitError(f"the process has loaded {MAX_FILES:,} files, which look like a data set")
    _files.add(os.fspath(path))


def open_same(path: Path, client: Opener) -> Checkpoint:
    """The daemon's checkpoint at `path`, if its files are the ones that this process sees there."""
    checkpoint = client.open(path)
    files = checkpoint._native.files()
    if not files or not all(_is_here(*file) for file in files):
        raise ChangedError(f"the daemon's {checkpoint.path} is not the one that this process sees")
    return checkpoint


def open_whole(path: Path, client: Opener) -> Checkpoint:
    """As `open_same`, and it must serve every entry."""
    checkpoint = open_same(path, client)
    if left_out := checkpoint._native.describe_skipped(None):
        raise UnsupportedError(left_out)
    return checkpoint


def _is_here(path: str, size: int, modified_ns: int) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    return (status.st_size, status.st_mtime_ns) == (size, modified_ns)
