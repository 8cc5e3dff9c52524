"""A real daemon, worker processes, and checkpoints written with NumPy alone."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np

import tensord

REPOSITORY = Path(__file__).resolve().parent.parent.parent
BIN = Path(os.environ.get("TENSORD_BIN", REPOSITORY / "build" / "bin"))
FIXTURES = REPOSITORY / "tests" / "format" / "fixtures"
TRANSPORTS = ["unix", "grpc", "embedded"]

DTYPES = {
    "BOOL": np.bool_,
    **{f"U{bits}": getattr(np, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(np, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(np, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "C64": np.complex64,
}
CASTS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


class Daemon:
    """Serves `root` on a socket in it, and on a loopback port."""

    def __init__(self, root, *flags, access=("--insecure",), program=BIN / "tensord"):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.root = root
        self.endpoints = {
            "unix": f"unix:{root}/sock",
            "grpc": f"grpc://{self.address}",
            "embedded": "embedded:",
        }
        self.command = [program, root, "--socket", root / "sock", "--listen", self.address]
        self.command += ["--log-level", "warn", *access, *flags]

    def __enter__(self):
        self.process = subprocess.Popen(self.command)
        try:
            self.client = tensord.connect(self.endpoints["unix"], wait=20)
        except tensord.Error:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    def connect(self, transport):
        return tensord.connect(self.endpoints[transport], wait=20)


def save(path, arrays, metadata=None):
    """Writes a safetensors file, and renames it over any that is there."""
    names = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
    header = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, array in arrays.items():
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": names[array.dtype], "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(array.tobytes() for array in arrays.values())
    return draft.replace(path)


def random_array(random, dtype, shape):
    """Any bit patterns that the dtype has, so infinities, NaNs and subnormals too."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    data = random.integers(2 if dtype is np.bool_ else 256, size=size, dtype=np.uint8)
    return data.view(dtype).reshape(shape)


def random_index(random, shape):
    def bound(size):
        return None if random.random() < 0.3 else int(random.integers(-size - 2, size + 3))

    items = [
        int(random.integers(-size, size))
        if size and random.random() < 0.25
        else slice(bound(size), bound(size), int(random.integers(1, 4)))
        for size in shape
    ]
    first, last = sorted(random.integers(len(shape) + 1, size=2))
    return (*items[:first], ..., *items[last:]) if random.random() < 0.4 else tuple(items[:last])


def assert_same(got, wanted):
    """Bit for bit, except that any NaN equals any NaN."""
    wanted = np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if got.tobytes() != wanted.tobytes():
        with np.errstate(invalid="ignore"):
            is_nan = got != got
            assert (is_nan == (wanted != wanted)).all()
        assert got[~is_nan].tobytes() == wanted[~is_nan].tobytes()


def is_shared(address):
    """Whether the address lies in a segment of the daemon's."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= address < end:
            return "/memfd:" in line
    return False


def start_worker(code, *arguments):
    """A fresh Python, which finds the same tensord as this one."""
    environment = {**os.environ, "PYTHONPATH": str(Path(tensord.__file__).parents[1])}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def output_of(worker):
    try:
        output, _ = worker.communicate(timeout=300)
    finally:
        worker.kill()
    assert worker.returncode == 0, output
    return output.strip()


def run_worker(code, *arguments):
    return output_of(start_worker(code, *arguments))
