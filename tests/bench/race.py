"""Runs rivals interleaved, and keeps what each measured."""

import contextlib
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from .launch import Start, WorkerError, refresh_memory

#: Under --against, what the names of the other build's entrants start with.
OTHER = "other build: "

Prepare = Callable[[], object]


@dataclass
class Entrant:
    #: The workers, which start together. The time is that of the last to finish.
    starts: Sequence[Start]
    prepare: Prepare = lambda: None
    #: Entrants with the same word here must get the same values.
    values: str | None = None
    #: About how much fresh memory it takes.
    needs: int = 0
    #: For one that the rows can do without.
    optional: bool = False
    #: What else goes on during its turn.
    beside: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


Entrants = dict[str, Entrant]


@dataclass
class Row:
    case: str
    model: str
    #: Seconds, or the unit named, by interface.
    ours: dict[str, float]
    rival: str
    theirs: float
    #: The least that `theirs / ours` should be.
    target: float | None
    unit: str = "s"


@dataclass
class Results:
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def race(self, entrants: Mapping[str, Entrant], rounds: int) -> dict[str, float]:
        """Each entrant's median, over rounds in which all take a turn."""
        times: dict[str, list[float]] = {name: [] for name in entrants}
        digests: dict[str, set[int]] = {}
        for round_number in range(rounds):
            for name in list(times):
                entrant = entrants[name]
                try:
                    seconds, digest = _run(entrant, round_number == 0 and bool(entrant.values))
                except WorkerError:
                    if not entrant.optional:
                        raise
                    self.notes.append(f"{name} did not run.")
                    del times[name]
                    continue
                if entrant.values and digest:
                    assert digests.setdefault(entrant.values, digest) == digest, f"{name} differs"
                times[name].append(seconds)
                print(f"  {name}: {seconds * 1e3:.4g} ms", file=sys.stderr)
        return {name: statistics.median(all_times) for name, all_times in times.items()}


def _run(entrant: Entrant, wants_digests: bool) -> tuple[float, set[int]]:
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(start()) for start in entrant.starts]
        entrant.prepare()
        stack.enter_context(entrant.beside())
        refresh_memory(entrant.needs and min(entrant.needs * 5 // 4 + (1 << 30), 13 << 30))
        for worker in workers:
            worker.go()
        seconds = max(worker.seconds() for worker in workers)
        return seconds, {worker.digest() for worker in workers if wants_digests}
