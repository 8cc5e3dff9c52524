"""Fetches small tensors in batches, for a caller that asks for one after another.

A round trip to the daemon takes several times as long as delivering a small tensor does. So once a
caller has gone through some small tensors in the checkpoint's own order, or in sorted order, those
that follow are fetched together, and wait here until they are asked for.
"""

from collections import deque
from collections.abc import Callable

from ._checkpoint import Checkpoint
from ._errors import Error
from ._frameworks import Array, framework_named

_RUN = 32  # How many small tensors must be asked for in order, before any is fetched ahead.
_SMALL_BYTES = 64 << 10
_BATCH_BYTES = 4 << 20
_BATCH_TENSORS = 1024


class ReadAhead:
    """Holds at most one batch. `get_one` must give what a batch with this `dtype` would.

    Threads and forked children may share it without a lock: an array leaves through one atomic
    `dict.pop`, so only one caller gets it, and any other race can only spoil a guess.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        framework: str,
        dtype: str | None,
        get_one: Callable[[str], Array],
    ) -> None:
        self.checkpoint = checkpoint
        self._framework = framework_named(framework)
        self._dtype = dtype
        self._get_one = get_one
        self._recent: deque[str] = deque(maxlen=_RUN)
        self._ready: dict[str, Array] = {}
        # The names in each order that is recognised, and each name's place in that order.
        self._orders: list[tuple[list[str], dict[str, int]]] = []
        self._has_failed = False

    def get(self, name: str) -> Array:
        array = self._ready.pop(name, None)
        if array is None and (names := self._expected_from(name)):
            self._ready = self._fetch(names)
            array = self._ready.pop(name, None)
        if array is None:
            array = self._get_one(name)
            if array.nbytes > _SMALL_BYTES:
                self._recent.clear()
                return array
        self._recent.append(name)
        return array

    def _expected_from(self, name: str) -> list[str]:
        """`name` and those that follow it, if it continues the order of the recent gets."""
        recent = list(self._recent)
        if len(recent) < _RUN or self._has_failed:
            return []
        if not self._orders:
            own = self.checkpoint.keys()
            self._orders = [(o, {n: i for i, n in enumerate(o)}) for o in (own, sorted(own))]
        for names, places in self._orders:
            at = places.get(name, 0)
            if at >= _RUN and names[at - _RUN : at] == recent:
                return names[at : at + _BATCH_TENSORS]
        return []

    def _fetch(self, names: list[str]) -> dict[str, Array]:
        timeout = self.checkpoint.client.timeout
        try:
            return self.checkpoint._native.get_small(
                timeout, self._framework, names, self._dtype, _SMALL_BYTES, _BATCH_BYTES
            )
        except Error:
            # The fault may lie with a tensor that nobody wants, so go back to single gets.
            self._has_failed = True
            return {}
