"""Model weights from one copy in shared memory.

    checkpoint = tensord.connect().open("smollm2")
    weights = checkpoint.load(dtype="f32", framework="torch")

`tensord.torch` and `tensord.transformers` are imported on first use, and PyTorch with them.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import _native
from . import numpy as numpy
from ._checkpoint import Checkpoint, TensorInfo
from ._client import Client, LoadedFile, connect
from ._errors import (
    BadCheckpointError,
    CancelledError,
    ChangedError,
    CheckpointNotFoundError,
    DeadlineExceededError,
    Error,
    InternalError,
    InvalidArgumentError,
    LimitError,
    OutOfMemoryError,
    OutOfRangeError,
    PermissionDeniedError,
    PrivateCopyWarning,
    SkippedWarning,
    StorageError,
    TensorNotFoundError,
    UnauthenticatedError,
    UnavailableError,
    UnsupportedError,
)
from ._request import Request, Shard
from ._safe_open import safe_open

__version__ = _native.VERSION

__all__ = [
    "BadCheckpointError",
    "CancelledError",
    "ChangedError",
    "Checkpoint",
    "CheckpointNotFoundError",
    "Client",
    "DeadlineExceededError",
    "Error",
    "InternalError",
    "InvalidArgumentError",
    "LimitError",
    "LoadedFile",
    "OutOfMemoryError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "PrivateCopyWarning",
    "Request",
    "Shard",
    "SkippedWarning",
    "StorageError",
    "TensorInfo",
    "TensorNotFoundError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnsupportedError",
    "connect",
    "safe_open",
]

if TYPE_CHECKING:
    from . import torch as torch
    from . import transformers as transformers
else:

    def __getattr__(name: str) -> ModuleType:
        if name in ("torch", "transformers"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
