"""What a Python worker does while it is timed.

A job returns what it loaded, whose pages are then read on the clock, or else its own measurement
in seconds.
"""

import json
import os
import random
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import gguf
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.flight as flight
import safetensors
import safetensors.torch
import torch
from format.quantisers import quantise_model

import tensord

from .launch import files_of

Loaded = Iterable[Any]


def _wanted(dtype: str) -> str | None:
    return None if dtype == "stored" else dtype


def _get_each(checkpoint: tensord.Checkpoint, names: list[str], dtype: str) -> Loaded:
    wanted = _wanted(dtype)
    return [checkpoint.get(name, dtype=wanted, framework="torch") for name in names]


def load(endpoint: str, path: str, dtype: str, mode: str) -> Loaded:
    checkpoint = tensord.connect(endpoint).open(path)
    if mode in ("single", "shuffled"):
        names = checkpoint.keys()
        if mode == "shuffled":
            random.Random(1).shuffle(names)
        return _get_each(checkpoint, names, dtype)
    dim = {"rows": 0, "columns": -1}.get(mode)
    shards = {} if dim is None else {"*": tensord.Shard(dim=dim, rank=0, world_size=2)}
    return checkpoint.load(dtype=_wanted(dtype), shards=shards, framework="torch").values()


def load_sorted(endpoint: str, path: str, dtype: str) -> Loaded:
    checkpoint = tensord.connect(endpoint).open(path)
    return _get_each(checkpoint, sorted(checkpoint.keys()), dtype)


def _dims(rules: Iterable[str]) -> dict[str, int]:
    """From each GLOB=DIM."""
    return {glob: int(dim) for glob, dim in (rule.split("=") for rule in rules)}


def load_rank(endpoint: str, path: str, dtype: str, rank: int, ranks: int, *rules: str) -> Loaded:
    shards = {
        glob: tensord.Shard(dim=dim, rank=rank, world_size=ranks)
        for glob, dim in _dims(rules).items()
    }
    checkpoint = tensord.connect(endpoint).open(path)
    return checkpoint.load(dtype=_wanted(dtype), shards=shards, framework="torch").values()


def each_tensor(path: str, endpoint: str | None = None) -> Loaded:
    """Through tensord's `safe_open` or, with no endpoint, through that of safetensors."""
    if endpoint:
        opened = tensord.safe_open(path, "pt", client=tensord.connect(endpoint))
    else:
        opened = safetensors.safe_open(path, "pt")
    with opened as file:
        return [file.get_tensor(name) for name in file.keys()]  # noqa: SIM118


def command(*words: str) -> Loaded:
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
    return []


def list_names(endpoint: str, path: str) -> Loaded:
    assert tensord.connect(endpoint).open(path).keys()
    return []


def _mean_seconds(action: Callable[[], object], repeats: int) -> float:
    action()
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    return (time.perf_counter() - start) / repeats


def get(endpoint: str, path: str, name: str) -> float:
    checkpoint = tensord.connect(endpoint).open(path)
    return _mean_seconds(lambda: checkpoint.get(name).item(0), 3000)


def _safetensors_files(path: str) -> list[str]:
    return [str(file) for file in files_of(Path(path)) if file.suffix == ".safetensors"]


def safetensors_stored(path: str) -> Loaded:
    files = map(safetensors.torch.load_file, _safetensors_files(path))
    return [tensor for tensors in files for tensor in tensors.values()]


def safetensors_f32(path: str) -> Loaded:
    return [tensor.float() for tensor in safetensors_stored(path)]


def safetensors_shard(path: str, mode: str) -> Loaded:
    parts = []
    with safetensors.safe_open(path, "pt") as file:
        for name in file.offset_keys():
            whole = file.get_slice(name)
            shape = whole.get_shape()
            if mode == "rows" or len(shape) == 1:
                parts.append(whole[: (shape[0] + 1) // 2].float())
            else:
                parts.append(whole[:, : (shape[1] + 1) // 2].float())
    return parts


def safetensors_names(path: str) -> Loaded:
    assert safetensors.safe_open(path, "pt").keys()
    return []


def load_then_fork(path: str, workers: int) -> Loaded:
    """As gunicorn --preload does. The children read every page, and end with their parent."""
    tensors = safetensors_f32(path)
    done, signal_done = os.pipe()
    parent_gone, _kept_open = os.pipe()
    for _ in range(workers):
        if os.fork() == 0:
            os.close(_kept_open)
            for tensor in tensors:
                tensor.numpy().reshape(-1)[::1024].sum()
            os.write(signal_done, b".")
            os.read(parent_gone, 1)
            os._exit(0)
    for _ in range(workers):
        os.read(done, 1)
    return tensors


def fastsafetensors_f32(path: str) -> Loaded:
    from fastsafetensors import fastsafe_open

    with fastsafe_open(path, device="cpu", nogds=True) as file:
        return [file.get_tensor(name).float() for name in file.keys()]  # noqa: SIM118


def _stream(path: str) -> Iterator[tuple[str, torch.Tensor]]:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(_safetensors_files(path))
        yield from streamer.get_tensors()


def runai(path: str, dtype: str) -> Loaded:
    return [tensor.float() if dtype == "f32" else tensor for _, tensor in _stream(path)]


def runai_rank(path: str, dtype: str, rank: int, ranks: int, *rules: str) -> Loaded:
    """Each rank streams the whole checkpoint, and copies out its own part."""
    dims, parts = _dims(rules), []
    for name, tensor in _stream(path):
        dim = next((dim for glob, dim in dims.items() if fnmatchcase(name, glob)), None)
        part = tensor if dim is None else tensor.chunk(ranks, dim)[rank]
        kept = torch.empty(part.shape, dtype=torch.float32 if dtype == "f32" else part.dtype)
        parts.append(kept.copy_(part))
    return parts


def vineyard_put(socket: str, path: str) -> Loaded:
    import vineyard

    client = vineyard.connect(socket)
    model = client.put(tuple(tensor.numpy() for tensor in safetensors_f32(path)))
    client.persist(model)
    client.put_name(model, path)
    return []


def vineyard_get(socket: str, path: str) -> Loaded:
    import vineyard

    client = vineyard.connect(socket)
    _keep.append(client)
    return list(client.get(client.get_name(path)))


_keep: list[object] = []


def torch_f32(path: str, mmap: bool) -> Loaded:
    return [tensor.contiguous().float() for tensor in torch.load(path, mmap=mmap).values()]


def h5py_f32(path: str) -> Loaded:
    with h5py.File(path) as file:
        return [dataset[()].astype(np.float32) for dataset in file.values()]


def gguf_f32(path: str) -> Loaded:
    return [gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors]


def quantise(path: str, scheme: str, out: str) -> Loaded:
    quantise_model(path, scheme, Path(out))
    return []


def dequantise(path: str, scheme: str, dtype: str) -> float:
    """The scheme's own library, on codes that are already in its memory."""
    decoders = quantise_model(path, scheme, quickly=True)
    wanted = {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
    start = time.perf_counter()
    weights = [decode().to(wanted) for decode in decoders.values()]
    seconds = time.perf_counter() - start
    del weights
    return seconds


def convert(path: str, kind: str, out: str) -> Loaded:
    """Saves a model in another format."""
    tensors = safetensors.torch.load_file(path)
    if kind == "pt":
        torch.save(tensors, out)
    elif kind == "transposed":
        torch.save({name: t.t().contiguous().t() for name, t in tensors.items()}, out)
    elif kind == "h5":
        with h5py.File(out, "w") as file:
            for name, tensor in tensors.items():
                file[name] = tensor.half().numpy()
    else:
        writer = gguf.GGUFWriter(out, "llama")
        q4_0 = gguf.GGMLQuantizationType.Q4_0
        for name, tensor in tensors.items():
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), q4_0), raw_dtype=q4_0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return []


def split(path: str, count: int, out: str) -> Loaded:
    """Saves a model as transformers does: shards of consecutive tensors, and an index."""
    folder, shard_of = Path(out), {}
    folder.mkdir(exist_ok=True)
    with safetensors.safe_open(path, "pt") as file:
        for number, names in enumerate(np.array_split(file.offset_keys(), count), 1):
            shard = f"model-{number:05}-of-{count:05}.safetensors"
            tensors = {name: file.get_tensor(name) for name in names.tolist()}
            safetensors.torch.save_file(tensors, folder / shard)
            shard_of |= dict.fromkeys(tensors, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return []


TORCH_DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8_e4m3": torch.float8_e4m3fn,
    "f8_e5m2": torch.float8_e5m2,
    "f64": torch.float64,
    "i8": torch.int8,
    "i64": torch.int64,
}


def kernel(dtype: str, count: int, repeats: int) -> float:
    torch.set_num_threads(1)
    if dtype in TORCH_DTYPES:
        stored = torch.full((count,), 0.3).to(TORCH_DTYPES[dtype])
        out = torch.empty(count)
        return _mean_seconds(lambda: out.copy_(stored), repeats)
    kind = gguf.GGMLQuantizationType[dtype.upper()]
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.full((count // 4096, 4096 // length * size), 0x31, np.uint8)
    return _mean_seconds(lambda: gguf.dequantize(blocks, kind), repeats)


class _FlightServer(flight.FlightServerBase):  # type: ignore[misc]
    """Serves a model from memory, tensor by tensor, in batches of at most 2 MiB."""

    def __init__(self, address: str, path: str, dtypes: list[str]) -> None:
        super().__init__(f"grpc://{address}")
        self._tables = {"small": self._table([torch.zeros(1024)])}
        for dtype in dtypes:
            loader = safetensors_f32 if dtype == "f32" else safetensors_stored
            self._tables[dtype] = self._table(loader(path))

    @staticmethod
    def _table(tensors: Loaded) -> Any:
        chunks = [pa.array(tensor.view(-1).view(torch.uint8).numpy()) for tensor in tensors]
        batches = pa.table([pa.chunked_array(chunks)], ["bytes"]).to_batches(2 << 20)
        return pa.Table.from_batches(batches)

    def do_get(self, context: object, ticket: Any) -> Any:
        return flight.RecordBatchStream(self._tables[ticket.ticket.decode()])


def flight_serve(address: str, path: str, dtypes: list[str]) -> Loaded:
    _keep.append(_FlightServer(address, path, dtypes))
    return []


def flight_load(address: str, dtype: str) -> Loaded:
    table = flight.connect(f"grpc://{address}").do_get(flight.Ticket(dtype)).read_all()
    return [chunk.to_numpy() for chunk in table.column(0).chunks]


def flight_get(address: str) -> float:
    client = flight.connect(f"grpc://{address}")
    ticket = flight.Ticket("small")
    return _mean_seconds(lambda: client.do_get(ticket).read_all(), 3000)
