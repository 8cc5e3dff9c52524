"""The real daemon against each format's own reader, on a real model and on large files."""

import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")
h5py = pytest.importorskip("h5py")
torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")
hub = pytest.importorskip("huggingface_hub")

BIN = Path(os.environ.get("TENSORD_BIN", Path(__file__).resolve().parents[2] / "build" / "bin"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Daemon:
    def __init__(self, root):
        self.root = root
        self.endpoint = f"unix:{root}/sock"

    def run(self, *words):
        command = [BIN / "tensorctl", "--endpoint", self.endpoint, *words]
        return subprocess.run(command, capture_output=True, timeout=120, check=False)

    def output(self, *words):
        done = self.run(*words)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def assert_serves(self, file, wanted):
        """`wanted` has every tensor of the file, as f32."""
        listing = json.loads(self.output("ls", file, "--json"))
        shapes = {tensor["name"]: tuple(tensor["shape"]) for tensor in listing["tensors"]}
        assert shapes == {name: value.shape for name, value in wanted.items()}
        for name, value in wanted.items():
            same = self.output("get", file, name, "--dtype", "f32", "--raw") == value.tobytes()
            assert same, name


@pytest.fixture
def daemon(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("root"))
    process = subprocess.Popen([BIN / "tensord", daemon.root, "--socket", daemon.root / "sock"])
    try:
        deadline = time.monotonic() + 10
        while daemon.run("files").returncode != 0:
            assert time.monotonic() < deadline, "the daemon did not start"
            time.sleep(0.02)
        yield daemon
    finally:
        process.terminate()
        process.wait()
        shutil.rmtree(daemon.root)


@pytest.fixture(scope="module")
def weights():
    try:
        return safetensors_torch.load_file(hub.hf_hub_download(MODEL, "model.safetensors"))
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be had: {error}")


def widened(tensors):
    return {name: tensor.float().numpy() for name, tensor in tensors.items()}


def test_model_as_safetensors(daemon, weights):
    path = daemon.root / "model.safetensors"
    safetensors_torch.save_file(weights, path)
    daemon.assert_serves(path.name, widened(safetensors_torch.load_file(path)))


def test_model_as_pytorch(daemon, weights):
    path = daemon.root / "model.pt"
    embedding = weights["model.embed_tokens.weight"]
    torch.save({**weights, "lm_head.weight": embedding, "transposed": embedding.T}, path)
    daemon.assert_serves(path.name, widened(torch.load(path)))


def test_model_as_hdf5(daemon, weights):
    path = daemon.root / "model.h5"
    paths = {name: name.replace(".", "/") for name in weights}
    with h5py.File(path, "w") as file:
        for name, tensor in weights.items():
            compression = "gzip" if ".0." in name else "lzf" if ".1." in name else None
            file.create_dataset(paths[name], data=tensor.half().numpy(), compression=compression)
    with h5py.File(path) as file:
        wanted = {name: file[paths[name]][()].astype(np.float32) for name in weights}
    daemon.assert_serves(path.name, wanted)


def test_model_as_gguf(daemon, weights):
    path = daemon.root / "model.gguf"
    kinds = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4", "BF16", "F16"]
    writer = gguf.GGUFWriter(path, "llama")
    for number, (name, tensor) in enumerate(weights.items()):
        kind = gguf.GGMLQuantizationType[kinds[number % len(kinds)]]
        writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tensors = gguf.GGUFReader(path).tensors
    daemon.assert_serves(
        path.name, {t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors}
    )


def test_zip_over_4_gb(daemon):
    """PyTorch leaves holes for the data here, so the file takes no time and no disk."""
    path = daemon.root / "large.pt"
    large = torch.empty(4100, 1 << 20, dtype=torch.uint8)
    with torch.serialization.skip_data():
        torch.save({"large": large, "after": torch.empty(4)}, path)
    reader = torch._C.PyTorchFileReader(str(path))
    after = reader.get_record_offset("data/1")
    assert after > 1 << 32
    with path.open("r+b") as file:
        file.seek(reader.get_record_offset("data/0") + large.numel() - 3)
        file.write(b"end")
        file.seek(after)
        file.write(np.arange(4, dtype="<f4").tobytes())

    wanted = torch.load(path, mmap=True)
    assert bytes(wanted["large"][-1, -4:].tolist()) == b"\0end"
    assert daemon.output("get", path.name, "large", "--slice", "4099,-4:", "--raw") == b"\0end"
    assert daemon.output("get", path.name, "after", "--raw") == wanted["after"].numpy().tobytes()


@pytest.mark.parametrize("shape", [(4200, 4100), (2, 4200, 4100)])
def test_large_transposed_array_in_a_deflated_archive(daemon, shape):
    """The array is more than one slab of 128 MiB, and so is each row of the second."""
    array = np.arange(np.prod(shape), dtype=np.int64).reshape(shape[::-1]).T
    path = daemon.root / "arrays.npz"
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("w.npy", "w") as member,
    ):
        np.save(member, array)
    for text, index in [("...", np.s_[...]), ("...,1::3,5:", np.s_[..., 1::3, 5:])]:
        served = daemon.output("get", path.name, "w", "--slice", text, "--raw")
        assert zlib.crc32(served) == zlib.crc32(array[index].tobytes())


def test_the_codebooks_are_what_their_script_prints():
    script = Path(__file__).resolve().parents[2] / "store" / "tensor" / "make_codebooks.py"
    printed = subprocess.check_output([sys.executable, script], text=True)
    assert printed == script.with_name("codebooks.h").read_text()
