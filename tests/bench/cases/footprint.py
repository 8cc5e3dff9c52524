"""The memory that loads take, in copies of the model."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..builds import Build, size_as
from ..launch import Start, bytes_in_page_cache, finished, proportional_bytes
from ..race import Prepare
from ..stage import Stage
from .rivals import FLOAT


def _taken(
    start: Start,
    idle: Start,
    workers: int,
    prepare: Prepare,
    elsewhere: Callable[[], int] = lambda: 0,
) -> int:
    """What the workers take beyond as many that have loaded next to nothing, and `elsewhere`."""

    def total(each: Start, besides: Callable[[], int]) -> int:
        prepare()
        with contextlib.ExitStack() as stack:
            pids = [stack.enter_context(finished(each)).pid for _ in range(workers)]
            return besides() + sum(map(proportional_bytes, pids))

    return total(start, elsewhere) - total(idle, lambda: 0)


def _our_copies(
    stage: Stage, path: Path, dtype: str, workers: int, is_cold: bool, build: Build
) -> dict[str, float]:
    """Those of the workers and the daemon and, if the load is cold, of the page cache too."""
    daemon = build.daemon

    def elsewhere() -> int:
        own = proportional_bytes(daemon.pid)
        page_cache = bytes_in_page_cache(path) if is_cold else 0
        stats = daemon.ctl("stats")
        unmapped: int = stats["cached_bytes"] - stats["held_bytes"]
        return own + page_cache + unmapped

    prepare = partial(stage.chill if is_cold else stage.reset, path)
    loaders, idlers = (
        build.loaders("load", daemon.local, p, dtype, "batch") for p in (path, stage.tiny)
    )
    copy = size_as(dtype, path)
    return {
        f"ours/{name}": _taken(loaders[name], idlers[name], workers, prepare, elsewhere) / copy
        for name in loaders
    }


def memory(stage: Stage, model: str) -> None:
    path = stage.model(model)
    copies = stage.of_each_build(partial(_our_copies, stage, path, "f32", 8, False))
    private, forked = f"{FLOAT}, twice that of four", "load, then fork"
    if not stage.other:
        reset, copy = partial(stage.reset, path), size_as("f32", path)
        # Eight private copies of the larger model do not fit in memory.
        job = partial(stage.huge_python, "safetensors_f32")
        copies[private] = 2 * _taken(job(path), job(stage.tiny), 4, reset) / copy
        job = partial(stage.huge_python, "load_then_fork")
        copies[forked] = _taken(job(path, 8), job(stage.tiny, 8), 1, reset) / copy
    for rival in (private, forked):
        stage.add(copies, "Memory of eight workers, f32", "ours", rival, unit="copies")


def cold_memory(stage: Stage, model: str) -> None:
    path = stage.model(model)
    copies = stage.of_each_build(partial(_our_copies, stage, path, "stored", 1, True))
    case = "Memory after a cold load, with the page cache"
    stage.add(copies | {"the model": 1}, case, "ours", "the model", 1 / 1.1, "copies")
