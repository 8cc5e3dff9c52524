"""Loads of a checkpoint that is in the page cache."""

import contextlib
import importlib.util
import subprocess
from functools import partial
from pathlib import Path

from ..builds import Build, size_as
from ..launch import cpp, run_once, running, size_of, wait_until
from ..race import Entrant, Entrants
from ..stage import Stage
from .rivals import FLOAT, RUNAI, of_limit

SLICE = "get_slice + .float()"
DECODE = "a decode into private huge pages"


def _first_and_later(stage: Stage, path: Path, dtype: str, mode: str, build: Build) -> Entrants:
    load = (build.daemon.local, path, dtype, partial(stage.reset, path), mode)
    return build.loads("first", *load) | build.loads("later", *load, later=True)


def f32(stage: Stage, model: str) -> None:
    path = stage.model(model)
    reset = partial(stage.reset, path)

    def ours(build: Build) -> Entrants:
        small_pages = (build.small_pages.local, path, "f32", reset)
        return (
            _first_and_later(stage, path, "f32", "batch", build)
            | build.loads("single", build.daemon.local, path, "f32", reset, "single")
            | build.loads("embedded", "embedded:", path, "f32", reset)
            | build.loads("small first", *small_pages)
            | build.loads("small later", *small_pages, later=True)
        )

    rivals = stage.peer(FLOAT, "safetensors_f32", path)
    rivals[DECODE] = Entrant([cpp("copy", path, "f32")], reset, needs=size_as("f32", path))
    add = partial(stage.add, stage.race(ours, rivals))
    add("Later worker, f32", "later", FLOAT, 12)
    for setting, target, single_target in (("default", 4, 4), ("huge pages", 1.3, 1)):
        rival = f"{FLOAT}/{setting}"
        add("First worker, f32", "first", rival, target)
        case = "First worker, f32, one tensor at a time"
        add(case, "single", rival, None if model == "small" else single_target)
    add("First worker, f32", "first", DECODE)
    add("Embedded, f32", "embedded", FLOAT)
    add("No huge pages, first worker", "small first", f"{FLOAT}/default", 1)
    add("No huge pages, later worker", "small later", f"{FLOAT}/default", 1.5)


def together(stage: Stage, model: str) -> None:
    path = stage.model(model)
    reset = partial(stage.reset, path)
    times = stage.race(
        lambda build: build.loads("ours", build.daemon.local, path, "f32", reset, workers=4),
        stage.peer(FLOAT, "safetensors_f32", path, workers=4),
    )
    stage.add(times, "Four workers at once, f32", "ours", FLOAT, 8)


def stored(stage: Stage, model: str) -> None:
    path = stage.model(model)
    reset, copy = partial(stage.reset, path), "a copy into huge pages"
    copy_fits = model != "large"  # In memory, beside the page cache.

    def ours(build: Build) -> Entrants:
        direct = build.loads("direct", build.direct.local, path, "stored", reset, needs=0)
        return direct | (
            _first_and_later(stage, path, "stored", "batch", build) if copy_fits else {}
        )

    load_file = stage.python("safetensors_stored", path, rehearsal=[stage.tiny])
    rivals = {
        "load_file": Entrant([load_file], reset, values="stored"),
        "a bare mapping": Entrant([cpp("map", path)], reset),
    }
    if copy_fits:
        rivals[copy] = Entrant([cpp("copy", path, "bf16")], reset, needs=size_of(path))
    add = partial(stage.add, stage.race(ours, rivals))
    add("Later worker, stored dtype", "later", "load_file", 2)
    add("Later worker, stored dtype", "later", "a bare mapping")
    add("First worker under --direct", "direct", "load_file", 1.5)
    add("First worker under --direct", "direct", "a bare mapping")
    add("First worker, stored dtype", "first", copy, of_limit(model, 0.8))
    add("First worker, stored dtype", "first", "load_file")


def shards(stage: Stage, model: str) -> None:
    path = stage.model(model)
    for mode in ("rows", "columns"):
        times = stage.race(
            partial(_first_and_later, stage, path, "f32", mode),
            stage.peer(SLICE, "safetensors_shard", path, mode, values=f"f32 {mode}"),
        )
        stage.add(times, f"First worker, half the {mode}, f32", "first", f"{SLICE}/default", 2)
        stage.add(times, f"Later worker, half the {mode}, f32", "later", SLICE, 12)


def safe_open(stage: Stage, model: str) -> None:
    path, rival = stage.model(model), "safetensors' safe_open"

    def ours(build: Build) -> Entrants:
        local = build.daemon.local
        start = build.python("each_tensor", path, local, rehearsal=[stage.tiny, local])
        return {
            "ours/Python": Entrant([start], partial(stage.reset, path), "stored", size_of(path))
        }

    times = stage.race(ours, stage.peer(rival, "each_tensor", path, values="stored"))
    stage.add(times, "Each tensor through safe_open", "ours", rival, 2)


def others(stage: Stage, model: str) -> None:
    path = stage.model(model)
    rivals = stage.peer("fastsafetensors", "fastsafetensors_f32", path, optional=True)
    rivals |= stage.peer(RUNAI, "runai", path, "f32", optional=True)
    with contextlib.ExitStack() as stack:
        if package := importlib.util.find_spec("vineyard"):
            server = Path(package.origin or "").parent / "bdist/vineyardd"
            socket = stage.scratch / f"vineyard-{model}"
            options = ["--meta=local", "--rpc=false", f"--size={3 * size_of(path)}"]
            command = [server, f"--socket={socket}", *options]
            stack.enter_context(running(command, stderr=subprocess.DEVNULL))
            wait_until(socket.exists)
            for source in (path, stage.tiny):
                run_once(stage.python("vineyard_put", socket, source))
            start = stage.python("vineyard_get", socket, path, rehearsal=[socket, stage.tiny])
            rivals["vineyard"] = Entrant([start], values="f32")
        else:
            stage.results.notes.append("vineyard is not installed.")
        times = stage.race(partial(_first_and_later, stage, path, "f32", "batch"), rivals)
    stage.add(times, "First worker, f32", "first", "fastsafetensors")
    stage.add(times, "First worker, f32", "first", RUNAI)
    stage.add(times, "Later worker, f32", "later", "vineyard")
