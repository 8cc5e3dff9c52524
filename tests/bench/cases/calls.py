"""The cost of the transports: whole loads over gRPC, and single calls."""

from functools import partial

from ..builds import Build, size_as
from ..launch import cpp, finished, free_address, run_once, size_of, slow_link
from ..race import Entrant, Entrants
from ..stage import Stage
from .rivals import of_limit


def remote(stage: Stage, model: str) -> None:
    path, address = stage.model(model), free_address()
    reset, slowed = partial(stage.reset, path), partial(slow_link, bytes_per_second=250e6)

    def ours(build: Build) -> Entrants:
        stored = build.loads("stored", build.daemon.remote, path, "stored", reset)
        return stored | build.loads("f32", build.daemon.remote, path, "f32", reset)

    def ours_slowed(build: Build) -> Entrants:
        return build.loads("slow", f"grpc://{slowed(build.daemon.address)}", path, "f32", reset)

    def flight(to: str, dtype: str) -> Entrant:
        start = stage.python("flight_load", to, dtype, rehearsal=[to, "small"])
        return Entrant([start], reset, dtype, size_as(dtype, path))

    rivals = {
        "bare TCP": Entrant([cpp("tcp", path)], reset, needs=size_of(path)),
        "Flight": flight(address, "stored"),
        "Flight, f32": flight(address, "f32"),
    }
    with finished(stage.huge_python("flight_serve", address, path, ["stored", "f32"])):
        times = stage.race(ours, rivals)
        if model == "real":
            rivals = {"Flight on that link": flight(slowed(address), "f32")}
            times |= stage.race(ours_slowed, rivals, rounds=1)
    add = partial(stage.add, times)
    add("gRPC, stored dtype", "stored", "bare TCP", of_limit(model, 0.9))
    add("gRPC, stored dtype", "stored", "Flight", 1)
    add("gRPC, bf16 as f32", "f32", "Flight, f32", 1.5)
    add("gRPC, bf16 as f32, at 2 Gbit/s", "slow", "Flight on that link", 1.9)


def latency(stage: Stage, model: str) -> None:
    path, sparse, address = stage.model(model), stage.model("sparse"), free_address()
    reset = partial(stage.reset, path)

    def ours(build: Build) -> Entrants:
        daemon, entrants = build.daemon, {}
        for name, endpoint in (("local", daemon.local), ("remote", daemon.remote)):
            entrants[f"{name}/C++"] = Entrant([build.cpp("get", endpoint, path, "t7")])
            entrants[f"{name}/Python"] = Entrant([build.python("get", endpoint, path, "t7")])
        for interface, start in build.listers(path).items():
            entrants[f"first/{interface}"] = Entrant([start], reset)
            entrants[f"again/{interface}"] = Entrant([start], partial(run_once, start))
        entrants["sparse"] = Entrant([build.cpp("get-once", daemon.local, sparse, "t1")], reset)
        return entrants

    names = stage.python("safetensors_names", path, rehearsal=[stage.tiny])
    rivals = {
        "a Unix socket round trip": Entrant([cpp("round-trip")]),
        "Flight": Entrant([stage.python("flight_get", address)]),
        "safe_open + keys": Entrant([names], reset),
    }
    with finished(stage.python("flight_serve", address, path, [])):
        times = stage.race(ours, rivals)
    add = partial(stage.add, times)
    add("Warm 4 KB get, local", "local", "a Unix socket round trip")
    add("Warm 4 KB get, gRPC", "remote", "Flight", 2)
    add("Open and list, first", "first", "safe_open + keys", 2)
    add("Open and list, again", "again", "safe_open + keys", 5)
    stage.results.notes.append(
        f"Connecting, opening a sparse 1 TB checkpoint and getting 4 KB of it takes "
        f"{times['sparse'] * 1e3:.1f} ms."
    )
