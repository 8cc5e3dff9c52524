"""From a path as a worker knows it to a checkpoint of the daemon's."""

import os

from ._checkpoint import Checkpoint, Opener
from ._client import Path, connect
from ._errors import CheckpointNotFoundError, PermissionDeniedError


def open_path(
    path: Path | Checkpoint, client: Opener | None, variant: str | None = None
) -> Checkpoint:
    """As `Client.open`, but a file that is nowhere raises what any other loader would."""
    if isinstance(path, Checkpoint):
        return path
    try:
        return (client or connect()).open(path, variant=variant)
    except PermissionDeniedError as error:
        if os.path.exists(path):
            raise
        raise CheckpointNotFoundError(f"this process has no such file, and {error}") from None
