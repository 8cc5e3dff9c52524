"""Loads that have to read: from the SSD, and from a simulated hard disk or network mount."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..builds import Build, rank_arguments, size_as
from ..launch import BUILD, cpp, running, size_of, wait_until
from ..race import Entrant, Entrants, Prepare
from ..report import INTERFACES
from ..stage import SIMULATOR, Stage
from .rivals import FLOAT, RUNAI, of_limit

#: Of the simulated network mount.
LINK_BYTES_PER_SECOND = 1.25e9
ROUND_TRIP_SECONDS = 0.005

#: The threads, and the MiB in each read, of which the best is the SSD's limit.
SSD_READERS = [(2, 32), (4, 8), (8, 4), (16, 2)]


def _with_simulator(case: Callable[[Stage, str], None]) -> Callable[[Stage, str], None]:
    @functools.wraps(case)
    def run(stage: Stage, model: str) -> None:
        if SIMULATOR.exists():
            case(stage, model)
        else:
            stage.results.notes.append("The simulator of slow storage is not beside the checkout.")

    return run


def _safetensors(stage: Stage, path: Path, chill: Prepare) -> Entrants:
    start = stage.huge_python("safetensors_f32", path, rehearsal=[stage.tiny])
    return {FLOAT: Entrant([start], chill, "f32", size_as("f32", path))}


def cold(stage: Stage, model: str) -> None:
    path = stage.model(model)
    chill, size = partial(stage.chill, path), size_of(path)
    fresh, reused = "O_DIRECT into fresh huge pages", "O_DIRECT into reused buffers"
    copy_fits = model != "large"  # In memory, beside the page cache.

    def ours(build: Build) -> Entrants:
        entrants = build.loads("direct", build.direct.local, path, "stored", chill)
        if copy_fits:
            entrants |= build.loads(
                "copy", build.daemon.local, path, "stored", chill, needs=2 * size
            )
        return entrants

    load_file = stage.python("safetensors_stored", path, rehearsal=[stage.tiny])
    rivals = {
        reused: Entrant([cpp("read-direct", path)], chill),
        "load_file": Entrant([load_file], chill, "stored", size),
    }
    for threads, mebibytes in SSD_READERS if copy_fits else []:
        start = cpp("read-to-huge-pages", path, threads, mebibytes << 20)
        rivals[f"{fresh}/{threads} x {mebibytes} MiB"] = Entrant([start], chill, needs=size)
    add = partial(stage.add, stage.race(ours, rivals, rounds=3))
    add("Cold SSD, stored dtype", "copy", fresh, of_limit(model, 0.9))
    add("Cold SSD, stored dtype", "copy", "load_file", 1)
    add("Cold SSD, --direct", "direct", reused, of_limit(model, 0.8))
    add("Cold SSD, --direct", "direct", "load_file", 1)


@_with_simulator
def slow_disk(stage: Stage, model: str) -> None:
    path, chill = stage.simulated(stage.model(model), network=False)
    read = "one sequential read"

    def ours(build: Build) -> Entrants:
        load = (build.daemon.local, path, "f32", chill)
        return (
            build.loads("one", *load)
            | build.loads("four", *load, workers=4)
            | build.loads("shuffled", *load, "shuffled")
            | build.loads("direct", build.direct.local, path, "stored", chill)
        )

    rivals = {read: Entrant([cpp("read", path)], chill)} | _safetensors(stage, path, chill)
    add = partial(stage.add, stage.race(ours, rivals, rounds=1))
    add("Hard disk, f32", "one", FLOAT)
    add("Hard disk, f32", "one", read, of_limit(model, 0.98))
    add("Hard disk, f32, four workers", "four", read, of_limit(model, 0.91))
    add("Hard disk, f32, one at a time, shuffled", "shuffled", read, of_limit(model, 0.91))
    add("Hard disk, --direct", "direct", read, of_limit(model, 0.91))


@_with_simulator
def network(stage: Stage, model: str) -> None:
    path, chill = stage.simulated(stage.model(model), network=True)
    link = {"the link": size_of(path) / LINK_BYTES_PER_SECOND}
    for dtype in ("f32", "stored"):
        for crowd, mode, workers in (
            ("", "batch", 1),
            (", four workers", "batch", 4),
            (", four ranks", "ranks", 4),
        ):
            case = f"Network mount, {'f32' if dtype == 'f32' else 'stored dtype'}{crowd}"
            rivals = {RUNAI: _streamers(stage, path, chill, dtype, mode, workers)}
            if (dtype, workers) == ("f32", 1):
                rivals |= _safetensors(stage, path, chill)
            ours = partial(_local_loads, path, dtype, chill, mode, workers)
            add = partial(stage.add, stage.race(ours, rivals, rounds=1) | link, case, "ours")
            add("the link", 0.9)
            add(RUNAI, 1)
            add(FLOAT)

    # The exported file goes to memory, so that no disk's writing is measured.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        times = stage.race(partial(_other_ways, path, chill, Path(folder)), {}, rounds=1)
    add = partial(stage.add, times | link)
    add("Network mount, f32, one at a time, by name", "sorted", "the link", 0.8)
    add("Network mount, tensorctl export", "export", "the link", 0.8)
    add("Network mount, through gRPC", "grpc", "the link", 0.8)
    add("Network mount, --direct", "direct", "the link")
    add("Network mount, tensorctl warm, f32", "warm", "the link")


def _local_loads(
    path: Path, dtype: str, prepare: Prepare, mode: str, workers: int, build: Build
) -> Entrants:
    return build.loads("ours", build.daemon.local, path, dtype, prepare, mode, workers)


def _streamers(
    stage: Stage, path: Path, chill: Prepare, dtype: str, mode: str, workers: int
) -> Entrant:
    if mode == "ranks":
        job, values, arguments = "runai_rank", f"{dtype} ranks", rank_arguments(workers)
    else:
        job, values, arguments = "runai", dtype, [[]] * workers
    starts = [
        stage.huge_python(job, path, dtype, *each, rehearsal=[stage.tiny, dtype, *each])
        for each in arguments
    ]
    return Entrant(starts, chill, values, size_as(dtype, path) * workers, optional=True)


def _other_ways(path: Path, chill: Prepare, folder: Path, build: Build) -> Entrants:
    output = folder / "exported.safetensors"

    def prepare() -> None:
        output.unlink(missing_ok=True)
        chill()

    return (
        build.tensorctl("export", prepare, size_of(path), "export", path, "-o", output)
        | build.tensorctl("warm", prepare, size_as("f32", path), "warm", path, "--dtype", "f32")
        | build.loads("sorted", build.daemon.local, path, "f32", prepare, "sorted")
        | build.loads("grpc", build.daemon.remote, path, "stored", prepare)
        | build.loads("direct", build.direct.local, path, "stored", prepare)
    )


@_with_simulator
def opening(stage: Stage, model: str) -> None:
    path, chill = stage.simulated(stage.model(model), network=True)

    def ours(build: Build) -> Entrants:
        return {
            f"ours/{name}": Entrant([start], chill) for name, start in build.listers(path).items()
        }

    times = stage.race(ours, {}, rounds=3)
    trips = {name: seconds / ROUND_TRIP_SECONDS for name, seconds in times.items()}
    case = "Network mount, opening 300 shards"
    stage.add(trips | {"a few": 10}, case, "ours", "a few", 1, "round trips")


def hung(stage: Stage, model: str) -> None:
    path, folder, mount = stage.model(model), stage.scratch / f"hung-{model}", stage.mount_point()
    folder.mkdir()
    (folder / "model.safetensors").symlink_to(stage.model("real"))
    stuck, hang, hanging = mount / "model.safetensors", folder / "hang", folder / "hanging"

    @contextlib.contextmanager
    def stuck_load(build: Build) -> Iterator[None]:
        hanging.unlink(missing_ok=True)
        with build.cpp("load", build.daemon.local, stuck, "f32", "batch")() as worker:
            hang.touch()
            try:
                worker.go()
                wait_until(hanging.exists)
                time.sleep(0.1)  # For every thread that it can take to get stuck as well.
                yield
            finally:
                hang.unlink()
            worker.seconds()

    def ours(prepare: Prepare, build: Build) -> Entrants:
        alone = build.loads("alone", build.daemon.local, path, "f32", prepare)
        return alone | {
            name.replace("alone", "beside"): replace(entrant, beside=partial(stuck_load, build))
            for name, entrant in alone.items()
        }

    with running([BUILD / "tests/faulty_fs", folder, mount]):
        wait_until(stuck.exists)
        for source, prepare in (("Cold SSD", stage.chill), ("Page cache", stage.reset)):
            times = stage.race(partial(ours, partial(prepare, path)), {}, rounds=3)
            for interface in INTERFACES:
                own = {name: seconds for name, seconds in times.items() if name.endswith(interface)}
                case = f"{source}, f32, beside a load on a hung mount"
                stage.add(own, case, "beside", f"alone/{interface}", 1 / 1.1)
        stage.forget()
