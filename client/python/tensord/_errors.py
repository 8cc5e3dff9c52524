"""One exception class for each of the C++ client's error codes."""

import inspect
import warnings
from typing import ClassVar


class Error(Exception):
    """Any failure of tensord. Each subclass is also the built-in exception that suits it."""

    code: ClassVar[str]
    """The cause, as the daemon's log, its metrics and its gRPC trailer spell it."""

    # KeyError's own would quote the message.
    __str__ = Exception.__str__


class InvalidArgumentError(Error, ValueError):
    """The request makes no sense, or does not suit the checkpoint."""

    code = "invalid_argument"


class OutOfRangeError(Error, IndexError):
    """A slice or a shard does not fit the tensor."""

    code = "out_of_range"


class CheckpointNotFoundError(Error, FileNotFoundError):
    """The daemon has no checkpoint of that name."""

    code = "checkpoint_not_found"


class TensorNotFoundError(Error, KeyError):
    """The checkpoint has no tensor of that name."""

    code = "tensor_not_found"


class BadCheckpointError(Error, ValueError):
    """The file is damaged, incomplete, or no checkpoint at all."""

    code = "bad_checkpoint"


class UnsupportedError(Error, NotImplementedError):
    """The format, the dtype or the transport cannot do that."""

    code = "unsupported"


class ChangedError(Error, OSError):
    """The version asked for is gone. Open the checkpoint again."""

    code = "changed"


class StorageError(Error, OSError):
    """A file could not be read."""

    code = "io"


class PermissionDeniedError(Error, PermissionError):
    """The path is outside the daemon's roots, or the caller may not do that."""

    code = "permission_denied"


class UnauthenticatedError(Error, PermissionError):
    """The token is missing or wrong."""

    code = "unauthenticated"


class OutOfMemoryError(Error, MemoryError):
    """The request does not fit the daemon's budget, or the machine."""

    code = "out_of_memory"


class LimitError(Error, RuntimeError):
    """Some other limit was reached. The message names it."""

    code = "limit"


class UnavailableError(Error, ConnectionError):
    """No daemon answers."""

    code = "unavailable"


class DeadlineExceededError(Error, TimeoutError):
    """The call did not end within its timeout."""

    code = "deadline_exceeded"


class CancelledError(Error, RuntimeError):
    """The call was given up, as when the daemon is stopping."""

    code = "cancelled"


class InternalError(Error, RuntimeError):
    """A fault in tensord."""

    code = "internal"


BY_CODE = {error.code: error for error in Error.__subclasses__()}


class PrivateCopyWarning(UserWarning):
    """Some of a model's weights are this process's own, and not shared."""


class SkippedWarning(UserWarning):
    """A batch has left out entries that cannot be served."""


def warn_of_skipped(message: str) -> None:
    """Unless the message is empty, warns at the line that called into this package."""
    if not message:
        return
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, SkippedWarning, stacklevel=level)
