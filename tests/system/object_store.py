"""The Python side of the script object-store. TENSORD_ENDPOINT names the daemon."""

import os
import sys
import time
from pathlib import Path

import safetensors.torch
import torch
from bench import jobs
from bench.launch import drop_from_page_cache, files_of, refresh_memory, size_of

import tensord

SHARDS = 30


def split(path: str, folder: str) -> None:
    jobs.split(path, SHARDS, folder)


def compare(served: str, original: str) -> None:
    expected = {}
    for file in files_of(Path(original)):
        if file.suffix == ".safetensors":
            expected |= safetensors.torch.load_file(file)
    checkpoint = tensord.connect().open(served)
    for dtype in (torch.bfloat16, torch.float32):
        loaded = checkpoint.load(dtype=dtype, framework="torch")
        assert loaded.keys() == expected.keys()
        for name, tensor in expected.items():
            assert torch.equal(loaded[name], tensor.to(dtype)), f"{name} differs as {dtype}"


def race(*paths: str) -> None:
    """Prints the time of a cold load in the stored dtype, by each loader in turn."""
    client = tensord.connect()
    loaders = {
        "tensord": lambda path: jobs.load(os.environ["TENSORD_ENDPOINT"], path, "stored", "batch"),
        "Run:ai's streamer": lambda path: jobs.runai(path, "stored"),
    }
    for path in paths:
        size = size_of(Path(path))
        for name, load in loaders.items():
            for file in client.files():
                client.unload(file.path)
            drop_from_page_cache(Path(path))
            refresh_memory(2 * size)
            start = time.perf_counter()
            tensors = load(path)
            seconds = time.perf_counter() - start
            del tensors
            print(f"{Path(path).name}, {size / 1e6:.0f} MB, cold: {name}, {seconds:.2f} s")


if __name__ == "__main__":
    {"split": split, "compare": compare, "race": race}[sys.argv[1]](*sys.argv[2:])
