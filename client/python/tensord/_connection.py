"""What a client shares with the checkpoints that it opens."""

import os
from typing import Any

from . import _native


class Connection:
    """The link to a daemon, and the default timeout of calls over it. `Client` adds the calls."""

    def __init__(self, timeout: float | None, *options: Any) -> None:
        self.timeout = timeout
        """The limit in seconds on each call that is given none, its checkpoints' calls too."""
        self._native = _native.connect(timeout, *options)

    @property
    def endpoint(self) -> str | None:
        """As given or as in the environment. None stands for the default sockets."""
        return os.fsdecode(self._native.options()[0]) or None

    def _limit(self, timeout: float | None) -> float | None:
        return self.timeout if timeout is None else timeout
