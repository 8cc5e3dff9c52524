"""From a path as a worker knows it to a checkpoint of the daemon's."""

import os

from ._checkpoint import Checkpoint, Opener
from ._client import Path, connect
from ._errors import CheckpointNotFoundError, PermissionDeniedError


def open_path(
    path: Path | Checkpoint, client: Opener | None, variant: str | None = None
) -> Checkpoint:
    """Opens the file that the worker sees at `path`, or else what the daemon calls so."""
    if isinstance(path, Checkpoint):
        return path
    client = client or connect()
    if not os.path.exists(path):
        try:
            return client.open(path, variant=variant)
        except PermissionDeniedError as error:
            raise CheckpointNotFoundError(f"this process has no such file, and {error}") from None
    try:
        return client.open(os.path.abspath(path), variant=variant)
    except PermissionDeniedError:
        # A link from elsewhere may lead under the roots.
        if os.path.realpath(path) == os.path.abspath(path):
            raise
        return client.open(os.path.realpath(path), variant=variant)
