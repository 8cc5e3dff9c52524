"""What a Python worker does while it is timed.

A job returns what it loaded, whose pages are then read on the clock, or else its own measurement
in seconds.
"""

import os
import random
import time
from collections.abc import Callable, Iterable
from typing import Any

import gguf
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.flight as flight
import safetensors
import safetensors.torch
import torch

import tensord

Loaded = Iterable[Any]


def load(endpoint: str, path: str, dtype: str, mode: str) -> Loaded:
    checkpoint = tensord.connect(endpoint).open(path)
    wanted = None if dtype == "stored" else dtype
    if mode in ("single", "shuffled"):
        names = checkpoint.keys()
        if mode == "shuffled":
            random.Random(1).shuffle(names)
        return [checkpoint.get(name, dtype=wanted, framework="torch") for name in names]
    dim = {"rows": 0, "columns": -1}.get(mode)
    shards = {} if dim is None else {"*": tensord.Shard(dim=dim, rank=0, world_size=2)}
    return checkpoint.load(dtype=wanted, shards=shards, framework="torch").values()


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


def safetensors_stored(path: str) -> Loaded:
    return safetensors.torch.load_file(path).values()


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


def runai_f32(path: str) -> Loaded:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        return [tensor.float() for _, tensor in streamer.get_tensors()]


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
