"""Runs rivals interleaved, and keeps what each measured."""

import contextlib
import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .launch import Start, WorkerError, refresh_memory


@dataclass
class Entrant:
    start: Start
    prepare: Callable[[], object] = lambda: None
    #: How many workers start together. The time is that of the last to finish.
    workers: int = 1
    #: Entrants with the same word here must get the same values.
    values: str | None = None
    #: About how much fresh memory it takes.
    needs: int = 0
    #: For a rival that the rows can do without.
    optional: bool = False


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
    rounds: int = 1
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def race(self, entrants: Mapping[str, Entrant], rounds: int | None = None) -> dict[str, float]:
        """Each entrant's median, over rounds in which all take a turn."""
        times: dict[str, list[float]] = {name: [] for name in entrants}
        digests: dict[str, int] = {}
        for round_number in range(rounds or self.rounds):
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
                if entrant.values and digest is not None:
                    assert digests.setdefault(entrant.values, digest) == digest, f"{name} differs"
                times[name].append(seconds)
                print(f"  {name}: {seconds * 1e3:.4g} ms", file=sys.stderr)
        return {name: statistics.median(all_times) for name, all_times in times.items()}

    def add(
        self,
        case: str,
        model: str,
        times: Mapping[str, float],
        ours: str,
        rival: str,
        target: float | None,
    ) -> None:
        """A row of the entrants called "`ours`/INTERFACE" against the best called "`rival`..."."""
        mine = {k.split("/")[1]: v for k, v in times.items() if k.startswith(f"{ours}/")}
        theirs = [v for k, v in times.items() if k.split("/")[0] == rival or k == rival]
        if mine and theirs:
            self.rows.append(Row(case, model, mine, rival.replace("/", ", "), min(theirs), target))


def _run(entrant: Entrant, wants_digest: bool) -> tuple[float, int | None]:
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(entrant.start()) for _ in range(entrant.workers)]
        entrant.prepare()
        refresh_memory(entrant.needs and min(entrant.needs * 5 // 4 + (1 << 30), 13 << 30))
        for worker in workers:
            worker.go()
        seconds = max(worker.seconds() for worker in workers)
        return seconds, workers[-1].digest() if wants_digest else None
