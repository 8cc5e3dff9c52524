"""Model weights from one copy in shared memory.

    tensord.patch()  # Libraries' own loaders now share their weights.

    checkpoint = tensord.connect().open("smollm2")
    weights = checkpoint.load(dtype="f32", framework="torch")

Under `tensorctl run` every Python process imports this package. So NumPy, PyTorch and the compiled
client are imported only with the first name that needs them.
"""

import importlib
from typing import TYPE_CHECKING

from ._patch import patch

__all__ = [
    "BadCheckpointError",
    "CancelledError",
    "ChangedError",
    "Checkpoint",
    "CheckpointNotFoundError",
    "Client",
    "DeadlineExceededError",
    "Derived",
    "Error",
    "InternalError",
    "InvalidArgumentError",
    "LimitError",
    "LoadedFile",
    "OutOfMemoryError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "PrivateCopyWarning",
    "QuantisedWeight",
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
    "patch",
    "safe_open",
]

if TYPE_CHECKING:
    from . import numpy as numpy
    from . import torch as torch
    from . import transformers as transformers
    from ._checkpoint import Checkpoint, QuantisedWeight, TensorInfo
    from ._client import Client, LoadedFile, connect
    from ._derived import Derived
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

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name in ("numpy", "torch", "transformers"):
            return importlib.import_module(f".{name}", __name__)
        if name == "__version__":
            return importlib.import_module("._native", __name__).VERSION
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for home in ("_errors", "_derived", "_request", "_checkpoint", "_client", "_safe_open"):
            found = vars(importlib.import_module(f".{home}", __name__))
            globals().update((each, found[each]) for each in __all__ if each in found)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
