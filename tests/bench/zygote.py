"""Imports the libraries once, and forks a fresh worker for each connection to a socket.

The workers speak the protocol of tensord-bench, after a first line that names the job.
"""

import contextlib
import ctypes
import gc
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np
import torch

from . import jobs, library_jobs
from .launch import BUILD

_pages = ctypes.CDLL(str(BUILD / "lib/libbench_pages.so"))
_pages.read_ranges.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool]
_pages.read_ranges.restype = ctypes.c_uint64


def _address(array: Any) -> int:
    return int(array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data)


def _ranges(arrays: Iterable[Any]) -> np.ndarray:
    return np.array([(_address(array), array.nbytes) for array in arrays], np.uintp)


def _read(ranges: np.ndarray, whole: bool) -> int:
    """Reads a byte of each page or, for a digest, the whole."""
    return int(_pages.read_ranges(ranges.ctypes.data, len(ranges), whole))


def work(lines: IO[str], job: Callable[..., Any], arguments: list[Any], rehearsal: Any) -> None:
    if rehearsal is not None:
        rehearsed = job(*rehearsal)
        rehearsed = [] if isinstance(rehearsed, float) else list(rehearsed)
        _read(_ranges(rehearsed), whole=False)
        del rehearsed
    print("ready", os.getpid(), file=lines, flush=True)
    lines.readline()

    start = time.perf_counter()
    result = job(*arguments)
    seconds = time.perf_counter() - start
    seconds, kept = (result, []) if isinstance(result, float) else (seconds, list(result))
    # Finding the addresses is no part of any rival's work, so the clock stops for it.
    ranges = _ranges(kept)
    if kept:
        start = time.perf_counter()
        _read(ranges, whole=False)
        seconds += time.perf_counter() - start
    print(seconds, file=lines, flush=True)
    for _ in lines:
        print(_read(ranges, whole=True), file=lines, flush=True)


def main(path: str) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for optional in ("fastsafetensors", "runai_model_streamer", "vineyard", "tensord.torch"):
        with contextlib.suppress(ImportError):
            __import__(optional)
    gc.freeze()
    listener = socket.create_server(path, family=socket.AF_UNIX)
    while True:
        connection, _ = listener.accept()
        lines = connection.makefile("rw", buffering=1)
        name, arguments, rehearsal = json.loads(lines.readline())
        if hasattr(library_jobs, name):
            library_jobs.import_libraries()
            gc.freeze()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            try:
                work(
                    lines,
                    getattr(jobs, name, None) or getattr(library_jobs, name),
                    arguments,
                    rehearsal,
                )
            except Exception as error:
                print(f"worker: {error!r}", file=sys.stderr)
            os._exit(0)
        lines.close()
        connection.close()


if __name__ == "__main__":
    main(sys.argv[1])
