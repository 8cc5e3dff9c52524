"""Loads through other libraries' own calls, under tensord.patch()."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from ..builds import Build, size_as
from ..launch import Start, free_address, run_once
from ..race import Entrant, Entrants
from ..stage import REAL_MODEL, Stage

_DOWNLOADS = {
    "real": REAL_MODEL,
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "timm": "timm/resnet50.a1_in1k",
}


def _folder(stage: Stage, model: str, is_tiny: bool = False) -> Path:
    """A model with its config files. A tiny one of the same kind serves for rehearsals."""
    folder = stage.folder / f"{model}-{'tiny' if is_tiny else 'pretrained'}"
    if not folder.exists():
        partial_folder = folder.with_suffix(".partial")
        if model in _DOWNLOADS and not is_tiny:
            wanted = ["*.json", "vocab.txt", "model.safetensors"]
            snapshot_download(_DOWNLOADS[model], allow_patterns=wanted, local_dir=partial_folder)
        else:
            kind = "llama" if model == "real" else model
            run_once(stage.python("save_model", partial_folder, kind, is_tiny))
        partial_folder.rename(folder)
    stage.chill(folder)
    return folder


def _loader(build: Build, folder: Path, tiny: Path, dtype: str) -> Start:
    local = build.daemon.local
    return build.python("pretrained", folder, dtype, local, rehearsal=[tiny, dtype, local])


def pretrained(stage: Stage, model: str) -> None:
    folder, tiny = _folder(stage, model), _folder(stage, model, is_tiny=True)

    def ours(dtype: str, build: Build) -> Entrants:
        start = _loader(build, folder, tiny, dtype)
        # The later worker's turn comes after the first's, and finds what that left.
        return {
            "first/Python": Entrant(
                [start], partial(stage.reset, folder), dtype, size_as(dtype, folder)
            ),
            "later/Python": Entrant([start], values=dtype),
        }

    is_mixture = model != "real"
    for dtype in ("f32", "stored"):
        rivals = stage.peer("transformers", "pretrained", folder, dtype, values=dtype, tiny=tiny)
        times = stage.race(partial(ours, dtype), rivals)
        case = f"from_pretrained, {'f32' if dtype == 'f32' else 'stored dtype'}"
        first, later = (1.5, 5) if is_mixture and dtype == "f32" else (None, 1)
        stage.add(times, f"First worker, {case}", "first", "transformers", first)
        stage.add(times, f"Later worker, {case}", "later", "transformers", later)


def state_dict(stage: Stage, model: str) -> None:
    def as_pickle(path: Path) -> Path:
        if not (pickled := path.with_suffix(".pt")).exists():
            run_once(stage.python("convert", path, "pt", pickled))
        return pickled

    def ours(path: Path, tiny: Path, build: Build) -> Entrants:
        local = build.daemon.local
        start = build.python("state_dict", path, local, rehearsal=[tiny, local])
        needs = size_as("f32", path)
        return {
            "first/Python": Entrant([start], partial(stage.reset, path), "f32", 2 * needs),
            "later/Python": Entrant([start], values="f32", needs=needs),
        }

    files = (stage.model(model), stage.tiny)
    for reader, (path, tiny) in {"load_file": files, "torch.load": map(as_pickle, files)}.items():
        rivals = stage.peer(reader, "state_dict", path, tiny=tiny)
        times = stage.race(partial(ours, path, tiny), rivals)
        stage.add(times, "First worker, load_state_dict, f32", "first", reader)
        stage.add(times, "Later worker, load_state_dict, f32", "later", reader)


def _peak(measure: Callable[[], int], action: Callable[[], object]) -> int:
    """How far `measure` rises while `action` runs."""
    sizes, done = [measure()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(measure())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        action()
    finally:
        done.set()
        watcher.join()
    return max(*sizes, measure()) - sizes[0]


def _meminfo(field: str) -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def starting_together(stage: Stage, model: str) -> None:
    folder, tiny = _folder(stage, model), _folder(stage, model, is_tiny=True)

    def copies(build: Build) -> dict[str, float]:
        with contextlib.ExitStack() as stack:
            start = _loader(build, folder, tiny, "f32")
            workers = [stack.enter_context(start()) for _ in range(4)]
            stage.reset(folder)

            def load() -> None:
                for worker in workers:
                    worker.go()
                for worker in workers:
                    worker.seconds()

            peak = _peak(lambda: _meminfo("AnonPages") + _meminfo("Shmem:"), load)
        return {"ours/Python": peak / size_as("f32", folder)}

    figures = stage.of_each_build(copies) | {"the model": 1}
    case = "Peak memory of four workers in from_pretrained, f32"
    stage.add(figures, case, "ours", "the model", 1 / 1.1, "copies")


def share(stage: Stage, model: str) -> None:
    path = stage.model(model)

    def ours(build: Build) -> Entrants:
        local = build.daemon.local
        start = build.python("share", path, local, rehearsal=[stage.tiny, local])
        return {
            "first/Python": Entrant(
                [start], partial(stage.reset, path), needs=size_as("f32", path)
            ),
            "later/Python": Entrant([start]),
        }

    times = stage.race(ours, {}) | {"5 GB a second": size_as("f32", path) / 5e9}
    stage.add(times, "share, of weights that are new", "first", "5 GB a second")
    stage.add(times, "share, of weights that the daemon has", "later", "5 GB a second", 1)


def shared_part(stage: Stage, model: str) -> None:
    library = {"real": "transformers", "two ranks": "rank", "merged LoRA": "merged"}.get(
        model, model
    )
    if model == "diffusers":
        folder = stage.folder / "diffusers-pretrained"
    else:
        folder = _folder(stage, {"rank": "mixtral", "merged": "real"}.get(library, model))
    port = free_address().split(":")[1]

    def percent(build: Build) -> dict[str, float]:
        kind = "transformers" if model in ("mixtral", "qwen3_moe") else library
        job = partial(build.python, "shared_part", build.daemon.local, kind, folder)
        starts = [job(rank, port) for rank in range(2)] if library == "rank" else [job()]
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(start()) for start in starts]
            for worker in workers:
                worker.go()
            return {"ours/Python": 100 * min(worker.seconds() for worker in workers)}

    figures = stage.of_each_build(percent) | {"99%": 99}
    stage.add(figures, "Weights shared", "ours", "99%", 1, "%")
