"""The other formats, and the kernels that decode each dtype."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from format.quantisers import FOR_TIMING

from ..builds import Build, size_as
from ..launch import cpp, run_once
from ..race import Entrant, Entrants
from ..stage import Stage


def formats(stage: Stage, model: str) -> None:
    source = stage.model(model)
    needs = size_as("f32", source)

    def ours(path: Path, build: Build) -> Entrants:
        reset = partial(stage.reset, path)
        return build.loads("ours", build.daemon.local, path, "f32", reset, needs=needs)

    for kind, case, rival, job, settings, target in (
        ("pt", "PyTorch", "torch.load + .float()", "torch_f32", [False], 2),
        ("pt", "PyTorch", "the same with mmap=True", "torch_f32", [True], None),
        ("transposed", "PyTorch, transposed", ".contiguous().float()", "torch_f32", [True], 1),
        ("h5", "HDF5 in f16", "h5py + astype", "h5py_f32", [], 2),
        ("gguf", "GGUF in Q4_0", "gguf.dequantize", "gguf_f32", [], 4),
    ):
        path = stage.folder / f"{model}.{kind}"
        if not path.exists():
            run_once(stage.python("convert", source, kind, path))
        rivals = stage.peer(rival, job, path, *settings, rehearse=False)
        for entrant in rivals.values():
            entrant.needs = needs
        times = stage.race(partial(ours, path), rivals)
        stage.add(times, f"First worker, f32, from {case}", "ours", rival, target)


def quantised(stage: Stage, model: str) -> None:
    source = stage.model(model)
    library, plain = "the scheme's library", "tensord, from the bf16 file"

    def loads(name: str, path: Path, dtype: str, build: Build) -> Entrants:
        reset, needs = partial(stage.reset, path), size_as(dtype, source)
        entrants = build.loads(name, build.daemon.local, path, dtype, reset, needs=needs)
        return {key: replace(each, values=name) for key, each in entrants.items()}

    def ours(path: Path, dtype: str, build: Build) -> Entrants:
        return loads("ours", path, dtype, build) | loads(plain, source, dtype, build)

    installed = [scheme for scheme, (_, package) in FOR_TIMING.items() if find_spec(package)]
    for scheme in ("FP8", "packed int4", "NVFP4", *installed):
        path = stage.folder / f"{model} in {scheme}"
        if not path.exists():
            run_once(stage.python("quantise", source, scheme, path))
        for dtype in ("bf16", "f32"):
            rivals = stage.peer(library, "dequantise", source, scheme, dtype, rehearse=False)
            rivals = {key: replace(each, values=None) for key, each in rivals.items()}
            times = stage.race(partial(ours, path, dtype), rivals)
            add = partial(stage.add, times, f"First worker, {dtype}, from {scheme}", "ours")
            add(library, 4)
            add(plain, 0.7)


def kernels(stage: Stage, model: str) -> None:
    casts = ["f16", "bf16", "f8_e4m3", "f8_e5m2", "f64", "i8", "i64"]
    blocks = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
    blocks += ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl"]
    blocks += ["iq4_xs", "tq1_0", "tq2_0", "mxfp4", "nvfp4"]
    size = (1 << 15, 200) if model == "in cache" else (1 << 25, 5)
    memcpy = "memcpy of as many bytes"

    def ours(dtype: str, build: Build) -> Entrants:
        return {f"{dtype}/C++": Entrant([build.cpp("kernel", dtype, *size)])}

    for dtype in casts + blocks:
        rival = "torch's cast" if dtype in casts else "gguf.dequantize"
        rivals = {rival: Entrant([stage.huge_python("kernel", dtype, *size)])}
        if model != "in cache" and dtype in ("f16", "bf16"):
            rivals[memcpy] = Entrant([cpp("kernel", "copy", *size)])
        add = partial(
            stage.add, stage.race(partial(ours, dtype), rivals), f"Kernel, {dtype}", dtype
        )
        add(rival, 1)
        add(memcpy, 0.8)
