"""The rows of the table. Each function races some entrants on one model."""

import contextlib
import importlib.util
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .launch import (
    REPOSITORY,
    Daemon,
    Start,
    bring_into_page_cache,
    cpp,
    drop_from_page_cache,
    finished,
    free_address,
    proportional_bytes,
    running,
    slow_link,
    wait_until,
)
from .race import Entrant, Row
from .stage import Stage

FLOAT = "safetensors + .float()"
SLICE = "get_slice + .float()"
DECODE = "a decode into private huge pages"


def f32(stage: Stage, model: str) -> None:
    path, daemon, small = stage.model(model), stage.daemon, stage.small_pages
    reset = partial(stage.reset, path)

    def warm(which: Daemon) -> None:
        reset()
        which.ctl("warm", path, "--dtype", "f32")

    times = stage.results.race(
        stage.ours("first", daemon.local, path, "f32", reset)
        | stage.ours("later", daemon.local, path, "f32", partial(warm, daemon), builds=False)
        | stage.ours("single", daemon.local, path, "f32", reset, "single")
        | stage.ours("embedded", "embedded:", path, "f32", reset)
        | stage.peer(FLOAT, "safetensors_f32", path)
        | {DECODE: Entrant(cpp("copy", path, "f32"), reset, needs=2 * path.stat().st_size)}
        | stage.ours("small first", small.local, path, "f32", reset)
        | stage.ours("small later", small.local, path, "f32", partial(warm, small), builds=False)
    )
    add = partial(stage.results.add, model=model, times=times)
    add("Later worker, f32", ours="later", rival=FLOAT, target=12)
    for case, ours in (
        ("First worker, f32", "first"),
        ("The same, one tensor at a time", "single"),
    ):
        add(case, ours=ours, rival=f"{FLOAT}/default", target=4)
        add(case, ours=ours, rival=f"{FLOAT}/huge pages", target=1)
    add("First worker, f32", ours="first", rival=DECODE, target=None)
    add("Embedded, f32", ours="embedded", rival=FLOAT, target=None)
    add("No huge pages, first worker", ours="small first", rival=f"{FLOAT}/default", target=1)
    add("No huge pages, later worker", ours="small later", rival=f"{FLOAT}/default", target=1.5)


def together(stage: Stage, model: str) -> None:
    path = stage.model(model)
    times = stage.results.race(
        stage.ours("ours", stage.daemon.local, path, "f32", partial(stage.reset, path), workers=4)
        | stage.peer(FLOAT, "safetensors_f32", path, workers=4)
    )
    stage.results.add("Four workers at once, f32", model, times, "ours", FLOAT, 8)


def stored(stage: Stage, model: str) -> None:
    path, daemon = stage.model(model), stage.daemon
    reset, size = partial(stage.reset, path), path.stat().st_size
    load_file = stage.python("safetensors_stored", path, rehearsal=[stage.tiny])
    entrants = stage.ours("direct", stage.direct.local, path, "stored", reset, builds=False)
    entrants["load_file"] = Entrant(load_file, reset, values="stored")
    entrants["a bare mapping"] = Entrant(cpp("map", path), reset)
    if model != "large":  # Its copy and the page cache do not fit in memory together.
        warm = partial(daemon.ctl, "warm", path)
        entrants |= stage.ours("first", daemon.local, path, "stored", reset)
        entrants |= stage.ours("later", daemon.local, path, "stored", warm, builds=False)
        entrants["a copy into huge pages"] = Entrant(cpp("copy", path, "bf16"), reset, needs=size)
    add = partial(stage.results.add, model=model, times=stage.results.race(entrants))
    add("Later worker, stored dtype", ours="later", rival="load_file", target=2)
    add("Later worker, stored dtype", ours="later", rival="a bare mapping", target=None)
    add("First worker under --direct", ours="direct", rival="load_file", target=1.5)
    add("First worker under --direct", ours="direct", rival="a bare mapping", target=None)
    add("First worker, stored dtype", ours="first", rival="a copy into huge pages", target=0.8)
    add("First worker, stored dtype", ours="first", rival="load_file", target=None)


def shards(stage: Stage, model: str) -> None:
    path, local = stage.model(model), stage.daemon.local
    for mode in ("rows", "columns"):
        times = stage.results.race(
            stage.ours("first", local, path, "f32", partial(stage.reset, path), mode)
            | stage.ours("later", local, path, "f32", lambda: None, mode, builds=False)
            | stage.peer(SLICE, "safetensors_shard", path, mode, values=mode)
        )
        add = partial(stage.results.add, model=model, times=times)
        add(f"First worker, half the {mode}, f32", ours="first", rival=f"{SLICE}/default", target=2)
        add(f"Later worker, half the {mode}, f32", ours="later", rival=SLICE, target=12)


def cold(stage: Stage, model: str) -> None:
    path = stage.model(model)

    def chill() -> None:
        stage.forget()
        drop_from_page_cache(path)

    size = path.stat().st_size
    load_file = stage.python("safetensors_stored", path, rehearsal=[stage.tiny])
    entrants = stage.ours("direct", stage.direct.local, path, "stored", chill)
    if model != "large":
        entrants |= stage.ours("copy", stage.daemon.local, path, "stored", chill)
    for entrant in entrants.values():
        entrant.needs = size * (1 if model == "large" else 2)
    entrants["O_DIRECT, 8 threads"] = Entrant(cpp("read-direct", path), chill)
    entrants["load_file"] = Entrant(load_file, chill, values="stored", needs=size)
    add = partial(stage.results.add, model=model, times=stage.results.race(entrants))
    for case, ours in (("Cold SSD, stored dtype", "copy"), ("Cold SSD, --direct", "direct")):
        add(case, ours=ours, rival="O_DIRECT, 8 threads", target=0.8)
        add(case, ours=ours, rival="load_file", target=1)


def slow_disk(stage: Stage, model: str) -> None:
    mounter = REPOSITORY.parent / "shared/slowdisk/mount"
    if not mounter.exists():
        stage.results.notes.append("The simulated hard disk is not beside the checkout.")
        return
    mount = stage.scratch / f"disk-{model}"
    mount.mkdir()
    subprocess.run([mounter, stage.folder, mount], check=True)
    stage.stack.callback(subprocess.run, ["fusermount3", "-uz", mount])
    source = stage.model(model)
    path = mount / source.name
    local = stage.daemon.local

    def chill() -> None:
        stage.reset(source)
        drop_from_page_cache(path)

    read = "one sequential read"
    peer = stage.huge_python("safetensors_f32", path, rehearsal=[stage.tiny])
    times = stage.results.race(
        stage.ours("one", local, path, "f32", chill)
        | stage.ours("four", local, path, "f32", chill, workers=4)
        | stage.ours("shuffled", local, path, "f32", chill, "shuffled")
        | stage.ours("direct", stage.direct.local, path, "stored", chill)
        | {read: Entrant(cpp("read", path), chill), FLOAT: Entrant(peer, chill, values="f32")},
        rounds=1,
    )
    add = partial(stage.results.add, model=model, times=times)
    add("Hard disk, f32", ours="one", rival=FLOAT, target=None)
    add("Hard disk, f32", ours="one", rival=read, target=0.91)
    add("Hard disk, f32, four workers", ours="four", rival=read, target=0.91)
    add("Hard disk, f32, one at a time, shuffled", ours="shuffled", rival=read, target=0.91)
    add("Hard disk, --direct", ours="direct", rival=read, target=0.91)


def remote(stage: Stage, model: str) -> None:
    path, daemon, address = stage.model(model), stage.daemon, free_address()
    size, reset = path.stat().st_size, partial(stage.reset, path)

    def flight(to: str, dtype: str) -> Entrant:
        start = stage.python("flight_load", to, dtype, rehearsal=[to, "small"])
        return Entrant(start, reset, values=dtype, needs=size * (2 if dtype == "f32" else 1))

    with finished(stage.huge_python("flight_serve", address, path, ["stored", "f32"])):
        times = stage.results.race(
            stage.ours("stored", daemon.remote, path, "stored", reset)
            | stage.ours("f32", daemon.remote, path, "f32", reset)
            | {"bare TCP": Entrant(cpp("tcp", path), reset, needs=size)}
            | {"Flight": flight(address, "stored"), "Flight, f32": flight(address, "f32")}
        )
        if model == "real":
            ours, theirs = (slow_link(to, 250e6) for to in (daemon.address, address))
            times |= stage.results.race(
                stage.ours("slow", f"grpc://{ours}", path, "f32", reset)
                | {"Flight on that link": flight(theirs, "f32")},
                rounds=1,
            )
    add = partial(stage.results.add, model=model, times=times)
    add("gRPC, stored dtype", ours="stored", rival="bare TCP", target=0.9)
    add("gRPC, stored dtype", ours="stored", rival="Flight", target=1)
    add("gRPC, bf16 as f32", ours="f32", rival="Flight, f32", target=1.5)
    add("gRPC, bf16 as f32, at 2 Gbit/s", ours="slow", rival="Flight on that link", target=1.9)


def latency(stage: Stage, model: str) -> None:
    path, daemon, address = stage.model(model), stage.daemon, free_address()
    sparse, reset = stage.model("sparse"), partial(stage.reset, path)
    entrants = {
        "a Unix socket round trip": Entrant(cpp("round-trip")),
        "Flight": Entrant(stage.python("flight_get", address)),
        "safe_open + keys": Entrant(
            stage.python("safetensors_names", path, rehearsal=[stage.tiny]), reset
        ),
    }
    for name, endpoint in (("local", daemon.local), ("remote", daemon.remote)):
        entrants[f"{name}/C++"] = Entrant(cpp("get", endpoint, path, "t7"))
        entrants[f"{name}/Python"] = Entrant(stage.python("get", endpoint, path, "t7"))
    listers = {
        "C++": cpp("list", daemon.local, path),
        "Python": stage.python(
            "list_names", daemon.local, path, rehearsal=[daemon.local, stage.tiny]
        ),
    }
    for interface, start in listers.items():
        entrants[f"first/{interface}"] = Entrant(start, reset)
        entrants[f"again/{interface}"] = Entrant(start)
    entrants["sparse"] = Entrant(cpp("get-once", daemon.local, sparse, "t1"), reset)
    with finished(stage.python("flight_serve", address, path, [])):
        times = stage.results.race(entrants)
    add = partial(stage.results.add, model=model, times=times)
    add("Warm 4 KB get, local", ours="local", rival="a Unix socket round trip", target=1 / 3)
    add("Warm 4 KB get, gRPC", ours="remote", rival="Flight", target=2)
    add("Open and list, first", ours="first", rival="safe_open + keys", target=2)
    add("Open and list, again", ours="again", rival="safe_open + keys", target=5)
    stage.results.notes.append(
        f"Connecting, opening a sparse 1 TB checkpoint and getting 4 KB of it takes "
        f"{times['sparse'] * 1e3:.1f} ms."
    )


def memory(stage: Stage, model: str) -> None:
    path, daemon = stage.model(model), stage.daemon
    copy = 2 * path.stat().st_size

    def copies(start: Start, idle: Start, workers: int, with_daemon: bool = False) -> float:
        """What the workers take beyond as many that have loaded next to nothing."""
        totals = []
        for each in (idle, start):
            stage.reset(path)
            with contextlib.ExitStack() as stack:
                pids = [stack.enter_context(finished(each)).pid for _ in range(workers)]
                totals.append(sum(map(proportional_bytes, pids)))
                if with_daemon and each is start:
                    stats = daemon.ctl("stats")
                    totals[-1] += proportional_bytes(daemon.pid)
                    totals[-1] += stats["cached_bytes"] - stats["held_bytes"]
        return (totals[1] - totals[0]) / copy

    loaders, idlers = (stage.loaders(daemon.local, p, "f32", "batch") for p in (path, stage.tiny))
    ours = {name: copies(loaders[name], idlers[name], 8, with_daemon=True) for name in loaders}
    # Eight private copies of the larger model do not fit in memory.
    job = partial(stage.huge_python, "safetensors_f32")
    private = 2 * copies(job(path), job(stage.tiny), 4)
    job = partial(stage.huge_python, "load_then_fork")
    forked = copies(job(path, 8), job(stage.tiny, 8), 1)
    for rival, theirs in ((f"{FLOAT}, twice that of four", private), ("load, then fork", forked)):
        case = "Memory of eight workers, f32"
        stage.results.rows.append(Row(case, model, ours, rival, theirs, None, "copies"))


def others(stage: Stage, model: str) -> None:
    path, daemon = stage.model(model), stage.daemon
    warm = partial(daemon.ctl, "warm", path, "--dtype", "f32")
    entrants = (
        stage.ours("first", daemon.local, path, "f32", partial(stage.reset, path))
        | stage.ours("later", daemon.local, path, "f32", warm, builds=False)
        | stage.peer("fastsafetensors", "fastsafetensors_f32", path, optional=True)
        | stage.peer("runai-model-streamer", "runai_f32", path, optional=True)
    )
    with contextlib.ExitStack() as stack:
        if package := importlib.util.find_spec("vineyard"):
            server = Path(package.origin or "").parent / "bdist/vineyardd"
            socket = stage.scratch / f"vineyard-{model}"
            size = 3 * path.stat().st_size
            command = [
                server,
                "--meta=local",
                "--rpc=false",
                f"--socket={socket}",
                f"--size={size}",
            ]
            stack.enter_context(running(command, stderr=subprocess.DEVNULL))
            wait_until(socket.exists)
            for source in (path, stage.tiny):
                stack.enter_context(finished(stage.python("vineyard_put", socket, source)))
            start = stage.python("vineyard_get", socket, path, rehearsal=[socket, stage.tiny])
            entrants["vineyard"] = Entrant(start, values="f32")
        else:
            stage.results.notes.append("vineyard is not installed.")
        add = partial(stage.results.add, model=model, times=stage.results.race(entrants))
    add("First worker, f32", ours="first", rival="fastsafetensors", target=None)
    add("First worker, f32", ours="first", rival="runai-model-streamer", target=None)
    add("Later worker, f32", ours="later", rival="vineyard", target=None)


def formats(stage: Stage, model: str) -> None:
    for kind, case, rival, job, settings, target in (
        ("pt", "PyTorch", "torch.load + .float()", "torch_f32", [False], 2),
        ("pt", "PyTorch", "the same with mmap=True", "torch_f32", [True], None),
        ("transposed", "PyTorch, transposed", ".contiguous().float()", "torch_f32", [True], 1),
        ("h5", "HDF5 in f16", "h5py + astype", "h5py_f32", [], 2),
        ("gguf", "GGUF in Q4_0", "gguf.dequantize", "gguf_f32", [], 4),
    ):
        path = stage.folder / f"{model}.{kind}"
        if not path.exists():
            with finished(stage.python("convert", stage.model(model), kind, path)):
                bring_into_page_cache(path)
        entrants = stage.ours("ours", stage.daemon.local, path, "f32", partial(stage.reset, path))
        entrants |= stage.peer(rival, job, path, *settings, rehearse=False)
        for entrant in entrants.values():
            entrant.needs = 2 * stage.model(model).stat().st_size
        times = stage.results.race(entrants)
        stage.results.add(f"First worker, f32, from {case}", model, times, "ours", rival, target)


def kernels(stage: Stage, model: str) -> None:
    casts = ["f16", "bf16", "f8_e4m3", "f8_e5m2", "f64", "i8", "i64"]
    blocks = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
    blocks += ["iq4_nl", "iq4_xs", "mxfp4"]
    count, repeats = (1 << 15, 200) if model == "in cache" else (1 << 25, 5)
    entrants = {"memcpy of as many bytes": Entrant(cpp("kernel", "copy", count, repeats))}
    for dtype in casts + blocks:
        rival = "torch's cast" if dtype in casts else "gguf.dequantize"
        entrants[f"{dtype}/C++"] = Entrant(cpp("kernel", dtype, count, repeats))
        entrants[f"{rival}/{dtype}"] = Entrant(stage.huge_python("kernel", dtype, count, repeats))
    times = stage.results.race(entrants)
    add = partial(stage.results.add, model=model, times=times)
    for dtype in casts:
        add(f"Kernel, {dtype}", ours=dtype, rival=f"torch's cast/{dtype}", target=1)
    worst = min(blocks, key=lambda q: times[f"gguf.dequantize/{q}"] / times[f"{q}/C++"])
    add("Kernel, the worst of 13 for GGUF", ours=worst, rival=f"gguf.dequantize/{worst}", target=1)
    if model != "in cache":
        for dtype in ("f16", "bf16"):
            add(f"Kernel, {dtype}", ours=dtype, rival="memcpy of as many bytes", target=0.8)


USUAL = ["real", "llama", "small"]

Case = Callable[[Stage, str], None]

#: Each case, and the models that it runs on.
CASES: dict[Case, list[str]] = {
    f32: [*USUAL, "tenfold"],
    together: USUAL,
    stored: [*USUAL, "tenfold", "large"],
    shards: [*USUAL, "tenfold"],
    memory: USUAL,
    others: ["real", "llama"],
    cold: [*USUAL, "tenfold", "large"],
    slow_disk: USUAL,
    remote: [*USUAL, "tenfold"],
    latency: ["small"],
    formats: ["real"],
    kernels: ["in cache", "out of cache"],
}
