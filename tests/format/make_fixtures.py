#!/usr/bin/env python3
"""Writes fixtures/ with the real libraries, and fixtures/expected.tsv with what they read back.

Needs torch, safetensors, h5py, keras, gguf, onnx and ml_dtypes. A line of expected.tsv has a file,
a tensor's name, its dtype, its shape, and the CRC-32 of its bytes as stored and as f32 ("-" for
none). For an entry that must be skipped, it has "skipped" and a word of the reason instead.
"""

import argparse
import collections
import io
import json
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

os.environ["KERAS_BACKEND"] = "torch"

import gguf
import h5py
import keras
import ml_dtypes
import numpy as np
import onnx
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.jit._serialization import load as load_script
from torch.jit._trace import trace

FOLDER = Path(__file__).resolve().parent / "fixtures"
RANDOM = np.random.default_rng(0)
ROWS: list[str] = []

Point = collections.namedtuple("Point", "x y")


class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner: object) -> None:
        self.inner = inner


class Command:
    """Runs a command if it is ever unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return os.system, ("touch unpickled",)


def dtype_name(dtype: object) -> str:
    name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
    for long, short in [("float8_", "f8_"), ("float", "f"), ("uint", "u"), ("int", "i")]:
        name = name.replace(long, short)
    return name.replace("complex", "c").removesuffix("fn").replace("e8m0fnu", "e8m0")


def add_row(file: str, name: str, dtype: str, shape: Any, stored: Any, wide: Any) -> None:
    sums = ["-" if data is None else str(zlib.crc32(data.tobytes())) for data in (stored, wide)]
    ROWS.append("\t".join([file, name, dtype, str([int(size) for size in shape]), *sums]))


def expect(file: str, tensors: Mapping[str, Any], **skipped: str) -> None:
    for name, value in tensors.items():
        if not isinstance(value, torch.Tensor):
            stored = value.astype(value.dtype.newbyteorder("<"))
            wide = None if value.dtype.kind == "c" else value.astype("<f4")
            add_row(file, name, dtype_name(value.dtype), value.shape, stored, wide)
        elif value.is_quantized:
            dtype = str(value.dtype).removeprefix("torch.")
            stored, wide = value.int_repr().numpy(), value.dequantize().numpy()
            add_row(file, name, dtype, value.shape, stored, wide)
        else:
            plain = value.detach().resolve_conj().resolve_neg()
            stored = torch.empty(plain.numel(), dtype=plain.dtype).copy_(plain.flatten())
            wide = None if plain.is_complex() else plain.float().numpy()
            raw = stored.view(torch.uint8).numpy()
            add_row(file, name, dtype_name(plain.dtype), plain.shape, raw, wide)
    ROWS.extend("\t".join([file, name, "skipped", word]) for name, word in skipped.items())


def numbers(*shape: int, dtype: Any = np.float32) -> Any:
    return np.asarray(RANDOM.uniform(0, 100, shape)).astype(dtype)


def deflate(source: str, target: str) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def torch_dtypes() -> None:
    names = "float32 float64 float16 bfloat16 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
    names += " bool complex64 complex128 float8_e4m3fn float8_e5m2"
    tensors = {name: (torch.rand(2, 3) * 50).to(getattr(torch, name)) for name in names.split()}
    torch.save(tensors, "dtypes.pt")
    expect("dtypes.pt", torch.load("dtypes.pt"))


def torch_views() -> None:
    base = torch.randn(4, 5, 6)
    pairs = torch.randn(3, dtype=torch.complex64)
    views = {
        "base": base,
        "tied": base,
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1:, ::2, 1::3],
        "expanded": base[0, 0].expand(3, 6),
        "windows": base.flatten()[:20].unfold(0, 6, 2),
        "scalar": base[1, 2, 3],
        "empty": base[:0],
        "conjugate": pairs.conj(),
        "negative": pairs.clone().conj().imag,
    }
    torch.save(views, "views.pt")
    torch.save(views, "views-legacy.pt", _use_new_zipfile_serialization=False)
    deflate("views.pt", "views-deflated.pt")
    for file in ("views.pt", "views-legacy.pt", "views-deflated.pt"):
        expect(file, torch.load(file, weights_only=False))


def torch_objects() -> None:
    ring: list[object] = [torch.randn(2)]
    ring.append(ring)
    tagged = torch.randn(2)
    tagged.extra = torch.randn(1)  # type: ignore[attr-defined]
    state: dict[Any, Any] = {
        "args": argparse.Namespace(rate=0.1, mean=torch.randn(3), tags={"a"}, big=1 << 80),
        "layers": [torch.nn.Parameter(torch.randn(2)), (None, torch.randn(1))],
        "state": {7: torch.randn(2), -300: torch.randn(2), 0.5: torch.randn(1)},
        "point": Point(1, torch.randn(2)),
        "slots": Slotted(torch.randn(2)),
        "ring": ring,
        "tagged": tagged,
        "command": Command(),
        "a.b": torch.randn(1),
        "a": {"b": torch.randn(2)},
        "array": numbers(3, 4),
        "fortran": np.asfortranarray(numbers(3, 4, dtype=">i2")),
        "permuted": numbers(2, 3, 4).transpose(1, 2, 0),
        "brain": numbers(4, dtype=ml_dtypes.bfloat16),
        "none": numbers(0, 2),
        "words": np.array(["a", "b"]),
        "meta": torch.empty(2, device="meta"),
        "sparse": torch.eye(2).to_sparse(),
    }
    tensors = {
        "args.mean": state["args"].mean,
        "layers.0": state["layers"][0],
        "layers.1.1": state["layers"][1][1],
        **{f"state.{key}": value for key, value in state["state"].items()},
        "point.1": state["point"].y,
        "slots.inner": state["slots"].inner,
        "ring.0": ring[0],
        "tagged.extra": tagged.extra,  # type: ignore[attr-defined]
        "a.b#2": state["a"]["b"],
        **{
            key: state[key]
            for key in ["a.b", "tagged", "array", "fortran", "permuted", "brain", "none"]
        },
    }
    # Protocol 1 cannot write a class with slots.
    older = {key: value for key, value in state.items() if key != "slots"}
    for protocol in range(1, 6):
        file = f"protocol{protocol}.pt"
        is_zip = protocol in (2, 5)
        torch.save(
            older if protocol == 1 else state,
            file,
            pickle_protocol=protocol,
            _use_new_zipfile_serialization=is_zip,
        )
        wanted = {k: v for k, v in tensors.items() if protocol > 1 or k != "slots.inner"}
        expect(file, wanted, words="strings", meta="meta", sparse="sparse")
    deflate("protocol2.pt", "protocol2-deflated.pt")
    expect("protocol2-deflated.pt", tensors, words="strings", meta="meta", sparse="sparse")


def torch_quantised() -> None:
    values = torch.randn(6, 40)
    scales = torch.rand(40, dtype=torch.float64) / 10 + 0.01
    tensors = {
        "tensor": torch.quantize_per_tensor(values, 0.03, 100, torch.quint8),
        "wide": torch.quantize_per_tensor(values, 1e-8, -3, torch.qint32),
        "channels": torch.quantize_per_channel(values, scales, torch.arange(40), 1, torch.qint8),
        "fractions": torch.quantize_per_channel(
            values, scales[:6].float(), torch.rand(6) * 99, 0, torch.quint8
        ),
    }
    nibbles = torch.quantize_per_tensor(values, 0.1, 0, torch.quint4x2)
    torch.save({**tensors, "nibbles": nibbles}, "quantised.pt")
    expect("quantised.pt", tensors, nibbles="QUInt4x2")


def torch_modules() -> None:
    shared = torch.nn.Linear(3, 3)
    model = torch.nn.Sequential(shared, torch.nn.BatchNorm1d(3), shared).eval()
    torch.save(model, "module.pt")
    expect("module.pt", model.state_dict())

    constant = torch.randn(3)

    class Shifted(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.linear = torch.nn.Linear(3, 3)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return torch.add(self.linear(x), constant)

    trace(Shifted(), torch.randn(3)).save("traced.pt")
    script = {**load_script("traced.pt").state_dict(), "CONSTANTS.c0": constant}
    # The debugging records name the paths of the machine that wrote them.
    with zipfile.ZipFile("traced.pt") as old, zipfile.ZipFile("script.pt", "w") as new:
        for member in old.infolist():
            if not member.filename.endswith(".debug_pkl"):
                new.writestr(member, old.read(member))
    os.remove("traced.pt")
    expect("script.pt", script)

    bare = torch.randn(2, 2)
    torch.save(bare, "bare.pt")
    expect("bare.pt", {"tensor": bare})
    torch.save({"epoch": 3}, "nothing.pt")


def shards() -> None:
    tensors = {"a": torch.randn(2), "b": torch.randn(3)}
    files = {name: f"pytorch_model-0000{n}-of-00002.bin" for n, name in enumerate(tensors, 1)}
    for name, file in files.items():
        torch.save({name: tensors[name]}, file)
    Path("pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}) + "\n")
    expect("pytorch_model.bin.index.json", tensors)
    safetensors.torch.save_file(tensors, "plain.safetensors", {"format": "pt"})
    expect("plain.safetensors", tensors)


def numpy_files() -> None:
    arrays = {
        "c": numbers(4, 5, 6),
        "fortran": np.asfortranarray(numbers(4, 5, 6, dtype=np.float64)),
        "big": numbers(3, 4, dtype=">f2"),
        "complex": (numbers(3) + 1j * numbers(3)).astype(">c8"),
        "flags": numbers(5) > 50,
        "scalar": numbers(dtype=np.uint64),
        "empty": numbers(0, 3),
    }
    others: dict[str, Any] = {
        "words": np.array(["a"]),
        "records": np.zeros(2, [("a]'", "<f4"), ("b", "<i4", (2,))]),
        "brain": numbers(2, dtype=ml_dtypes.bfloat16),
        "objects": np.array([None, 1]),
        "layer": {"kernel": arrays["c"]},
    }
    np.savez("stored.npz", **arrays, **others)
    np.savez_compressed("deflated.npz", **arrays, **others)
    for file in ("stored.npz", "deflated.npz"):
        tensors = {**arrays, "layer.kernel": arrays["c"]}
        expect(
            file, tensors, words="strings", records="records", brain="bfloat16", objects="Python"
        )
    for version in (1, 2, 3):
        with open(f"version{version}.npy", "wb") as out:
            np.lib.format.write_array(out, arrays["fortran"][:2].T, (version, 0))
        expect(f"version{version}.npy", {"tensor": np.load(f"version{version}.npy")})


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_blocks(file: str, names: str, random: np.random.Generator) -> None:
    """Any bytes are a valid block, and random ones use every field in full."""
    writer = gguf.GGUFWriter(file, "test")
    for name in names.split():
        kind = gguf.GGMLQuantizationType[name]
        length, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (4, 512 // length * size), dtype=np.uint8)
        if length == 32:  # A subnormal scale, and an infinite one.
            blocks[0, :2], blocks[1, :2] = (1, 0), (0, 0xFC)
        writer.add_tensor(name.lower(), blocks, raw_dtype=kind)
        wide = None
        if name != "Q8_K":  # Neither the package nor tensord decodes it.
            with np.errstate(all="ignore"):
                wide = gguf.dequantize(blocks, kind)
            wide[np.isnan(wide)] = np.nan
        add_row(file, name.lower(), name.lower(), (4, 512), blocks, wide)
    finish(writer)


def gguf_files() -> None:
    tensors = {"a": numbers(2, 3), "b": numbers(5, dtype=np.float16), "c": numbers(2, dtype="i4")}
    kinds: dict[str, dict[str, Any]] = {
        "little.gguf": {},
        "big.gguf": {"endianess": gguf.GGUFEndian.BIG},
        "split.gguf": {"split_max_tensors": 2, "small_first_shard": True},
    }
    for file, options in kinds.items():
        writer = gguf.GGUFWriter(file, "test", **options)
        if file != "split.gguf":
            writer.add_custom_alignment(64)
        writer.add_int16("count", -7)
        writer.add_float32("rate", 0.1)
        writer.add_bool("flag", True)
        writer.add_array("tokens", ['a"\n', "é"])
        writer.add_array("nested", [[1, 2], [3]])
        for name, value in tensors.items():
            writer.add_tensor(name, value)
        finish(writer)
        expect(file.replace("split", "split-00001-of-00003"), tensors)


def datasets(group: h5py.Group) -> Iterator[tuple[str, Any]]:
    found: list[tuple[str, h5py.HLObject]] = []
    group.visititems(lambda path, item: found.append((path, item)))
    for path, item in found:
        if isinstance(item, h5py.Dataset):
            value = np.asarray(item[()])
            is_brain = item.attrs.get("dtype") == "bfloat16"
            yield path.replace("/", "."), value.view(ml_dtypes.bfloat16) if is_brain else value


def hdf5_file(file: str, **options: Any) -> None:
    with h5py.File(file, "w", **options) as out:
        out.attrs["backend"] = "none"
        out["a/b/kernel:0"] = numbers(3, 4)
        out["big"] = numbers(3, dtype=">f8")
        out["half"] = numbers(3, dtype="f2")
        out["flags"] = numbers(4) > 50
        out["complex"] = (numbers(2) + 1j).astype("c8")
        out["scalar"] = np.int16(-5)
        out["empty"] = numbers(0, 2)
        cube = numbers(5, 6, 7, dtype=">i2")
        out.create_dataset("chunked", data=cube, chunks=(2, 4, 3))
        out.create_dataset("gzip", data=cube, chunks=(3, 6, 4), compression="gzip", shuffle=True)
        out.create_dataset("lzf", data=cube // 50, compression="lzf")
        out.create_dataset("summed", data=np.full(8, 0x5A5A5A5A, "i4"), fletcher32=True)
        out.create_dataset("unwritten", (2, 3), "f4", fillvalue=1.5)
        out.create_dataset("vectors", (4,), ("f4", (2, 3)), chunks=(3,))[...] = numbers(4, 2, 3)
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        out.create_dataset("compact", data=numbers(2, 2), dcpl=compact)
        narrow = h5py.h5t.STD_I16LE.copy()
        narrow.set_precision(12)
        h5py.h5d.create(out.id, b"narrow", narrow, h5py.h5s.create_simple((3,)))
        out["narrow"][...] = [-5, 0, 2000]
        tensors = dict(datasets(out))

        out["soft"] = h5py.SoftLink("/big")
        out["twin"] = out["big"]
        out["a/loop"] = out["a"]
        out["dangling"] = h5py.SoftLink("/nowhere")
        out["linked"] = h5py.ExternalLink("keras.weights.h5", "/layers/dense/vars/0")
        out["relayed"] = h5py.SoftLink("/linked")
        out.create_dataset("outside", (4,), "u1", external=[("version1.npy", 0, 4)])
        layout = h5py.VirtualLayout((4,), "f4")
        layout[:] = h5py.VirtualSource("keras.weights.h5", "/layers/dense/vars/1", (4,))
        out.create_virtual_dataset("virtual", layout)
        out.create_dataset("filtered", (4,), "f4", compression=300, allow_unknown_filter=True)
        out["words"] = "text"
        out["records"] = np.zeros(2, "f4,i4")
        out["null"] = h5py.Empty("f4")
    reasons = {
        "a.loop": "another name",
        "dangling": "soft link",
        "linked": "external link",
        "relayed": "soft link",
        "outside": "external storage",
        "virtual": "virtual",
        "filtered": "filter 300",
        "words": "strings",
        "records": "compound",
        "null": "null",
    }
    expect(file, {**tensors, "soft": tensors["big"], "twin": tensors["big"]}, **reasons)


def keras_files() -> None:
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4, dtype="bfloat16"), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((5,)), *layers])
    model.save_weights("keras.weights.h5")
    model.save("stored.keras")
    deflate("stored.keras", "deflated.keras")
    with h5py.File("keras.weights.h5") as file:
        tensors = dict(datasets(file))
    for name in ("keras.weights.h5", "stored.keras", "deflated.keras"):
        expect(name, tensors)
    model.save_weights("sharded.weights.json", max_shard_size=64 / 2**30)
    expect("sharded.weights.json", tensors)


def onnx_files() -> None:
    helper, as_tensor = onnx.helper, onnx.numpy_helper.from_array
    values = np.random.default_rng(2).integers(-100, 100, (3, 5))
    kinds = "float16 float32 float64 int8 int16 int32 int64 uint8 uint32 uint64 bool complex64"
    arrays = {name: values.astype(name) for name in kinds.split()}
    arrays |= {"bfloat16": values.astype(ml_dtypes.bfloat16), "empty": np.ones((0, 2), "f4")}
    listed = [
        helper.make_tensor(f"listed.{name}", as_tensor(a).data_type, a.shape, a.flatten())
        for name, a in {**arrays, "long": np.arange(17000).astype("u1") % 130}.items()
    ]
    stored = [as_tensor(array, name) for name, array in arrays.items()] + listed
    text = helper.make_tensor("text", onnx.TensorProto.STRING, [1], [b"a"])
    inner = as_tensor(arrays["float32"] + 1, "inner")
    branch = helper.make_graph([], "branch", [], [], [inner])
    nodes = [
        helper.make_node("If", ["c"], ["r"], then_branch=branch),
        helper.make_node("Constant", [], ["tensor"], value=as_tensor(arrays["int16"])),
        helper.make_node("Constant", [], ["ints"], value_ints=[1, -2, 300]),
        helper.make_node("Constant", [], ["float"], value_float=1.5),
    ]
    sparse = helper.make_sparse_tensor(
        as_tensor(np.ones(1, "f4"), "sparse"), as_tensor(np.zeros(1, "i8")), [4]
    )
    graph = helper.make_graph(nodes, "g", [], [], [*stored, text], sparse_initializer=[sparse])
    local = helper.make_node("Constant", [], ["local"], value=as_tensor(arrays["int8"]))
    function = helper.make_function("own", "f", [], ["local"], [local], [])
    model = helper.make_model(graph, functions=[function])
    wanted = {each.name: onnx.numpy_helper.to_array(each) for each in [*stored, inner]}
    wanted |= {"tensor": arrays["int16"], "ints": np.array([1, -2, 300]), "local": arrays["int8"]}
    expect("model.onnx", wanted | {"float": np.array(1.5, "f4")}, text="text", sparse="sparse")
    onnx.save(model, "model.onnx")

    model = helper.make_model(helper.make_graph([], "g", [], [], stored[:3]))
    options = {"save_as_external_data": True, "location": "external.data", "size_threshold": 0}
    onnx.save(model, "external.onnx", **options)
    expect("external.onnx", {each.name: arrays[each.name] for each in stored[:3]})


def torch_newest_dtypes() -> None:
    patterns = torch.arange(256, dtype=torch.uint8)
    tensors = {"e5m3": patterns[:-1].view(torch.float8_e5m3fnu)}
    tensors["pairs"] = torch.arange(8.0).bfloat16().view(torch.bcomplex32)
    bits = {name: patterns[:4].clone() for name in ("bits8", "bits1x8", "bits2x4", "bits4x2")}
    bits["bits16"] = patterns[:4].clone().view(torch.uint16)
    opaque = {name: each.view(getattr(torch, name)) for name, each in bits.items()}
    torch.save(tensors | opaque, "newest.pt")
    expect("newest.pt", tensors | bits)


def distributed_state() -> dict[str, tuple[torch.Tensor, list[Any]]]:
    """With how each is spread over 2 by 2 ranks. Some ranks get nothing of the short ones."""
    cube = torch.arange(210.0).reshape(5, 6, 7)
    return {
        "grid": (cube, [Shard(0), Shard(2)]),
        "rows": (cube[0].bfloat16(), [Shard(0), Shard(0)]),
        "short": (torch.tensor([[1, 2, 3]]), [Shard(0), Shard(1)]),
        "whole": (cube[1, 0], [Replicate(), Replicate()]),
    }


def save_rank(rank: int, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=4, rank=rank)
    mesh = init_device_mesh("cpu", (2, 2))
    model = {k: distribute_tensor(v, mesh, how) for k, (v, how) in distributed_state().items()}
    others = {"scalar": torch.tensor(2.5), "step": 7, "pair": (1, torch.ones(2))}
    dcp.save({"model": model, **others}, checkpoint_id=".")
    torch.distributed.destroy_process_group()


def torch_distributed() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(save_rank, (f"{folder}/store",), nprocs=4)
    wanted = {f"model.{name}": torch.empty_like(v) for name, (v, _) in distributed_state().items()}
    wanted["scalar"] = torch.empty(())
    dcp.load(wanted, checkpoint_id=".", no_dist=True)
    expect(".metadata", wanted | {"pair.1": torch.ones(2)})


class Exported(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
        self.second.weight = self.first.weight
        self.register_buffer("turned", torch.randn(3, 2).bfloat16().T)
        self.register_buffer("unsaved", torch.arange(2), persistent=False)

    def forward(self, x: torch.Tensor) -> Any:
        return self.first(x) + self.second(x) + self.turned.sum() + self.unsaved


def torch_exported() -> None:
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Exported(), (torch.ones(3),)), saved)
    program = torch.export.load(saved)
    # The graph names the paths of the machine that wrote it.
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile("program.pt2", "w") as new:
        for member in old.infolist():
            new.writestr(member, b"{}" if "/models/" in member.filename else old.read(member))
    expect("program.pt2", program.state_dict | program.constants)


def pipeline_tar() -> None:
    """Its first component has a tensor in two shards, and the later one counts."""
    save, first, later = safetensors.torch.save, torch.randn(2), torch.randn(2)
    components = {"unet": ["diffusers", "U"], "vae": ["diffusers", "V"], "off": [None, None]}
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    files = {
        "model_index.json": json.dumps(components | {"gone": ["a", "B"], "size": 3}).encode(),
        "unet/diffusion_pytorch_model.safetensors.index.json": json.dumps(index).encode(),
        "unet/1.safetensors": save({"a": first, "b": first + 1}),
        "unet/2.safetensors": save({"b": later}),
        "vae/diffusion_pytorch_model.safetensors": save({"a": later}),
    }
    with tarfile.open("pipeline.tar", "w") as archive:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    expect("pipeline.tar", {"unet.a": first, "unet.b": later, "vae.a": later}, gone="missing")
    ROWS.append("pipeline.tar\tunet.b\tshadowed")


def tar_file(file: str, dialect: int, folder: str, *members: str) -> None:
    """It has the tensors of its first member."""
    with tarfile.open(file, "w", format=dialect) as archive:
        for name in members:
            header = tarfile.TarInfo(folder + name)
            header.size = Path(name).stat().st_size
            with open(name, "rb") as data:
                archive.addfile(header, data)
    rows = [row.removeprefix(members[0]) for row in ROWS if row.startswith(members[0] + "\t")]
    ROWS.extend(file + row for row in rows)


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    os.chdir(FOLDER)
    torch.manual_seed(0)
    torch_dtypes()
    torch_views()
    torch_objects()
    torch_quantised()
    torch_modules()
    shards()
    numpy_files()
    names = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 IQ2_XXS"
    gguf_blocks("blocks.gguf", names, RANDOM)
    gguf_files()
    keras_files()
    hdf5_file("earliest.h5")
    hdf5_file("userblock.h5", userblock_size=512, libver=("v110", "v110"))
    names = "IQ1_S IQ1_M IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4 Q8_K"
    gguf_blocks("small-blocks.gguf", names, np.random.default_rng(1))
    tar_file("pytorch.nemo", tarfile.PAX_FORMAT, "./", "views.pt")
    tar_file("safetensors.tar", tarfile.GNU_FORMAT, "long" * 40 + "/", "plain.safetensors")
    tar_file("hdf5.tar", tarfile.USTAR_FORMAT, "long" * 30 + "/", "keras.weights.h5")
    parts = [f"split-{part:05}-of-00003.gguf" for part in (1, 2, 3)]
    tar_file("gguf.tar", tarfile.PAX_FORMAT, "modèle/", *parts)
    onnx_files()
    torch_newest_dtypes()
    torch_distributed()
    torch_exported()
    pipeline_tar()
    Path("expected.tsv").write_text("\n".join(ROWS) + "\n")


if __name__ == "__main__":
    main()
