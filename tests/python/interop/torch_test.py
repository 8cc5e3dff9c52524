"""Tensors against PyTorch's and safetensors' own."""

import signal

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

import tensord
from support import DTYPES, Daemon, is_shared, random_array, random_index, save, start_worker

CASTS = [torch.float32, torch.float16, torch.bfloat16]


def assert_same(got, wanted):
    """Bit for bit, except that any NaN equals any NaN."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    got, wanted = got.reshape(-1), wanted.reshape(-1)
    if got.dtype in CASTS:
        assert torch.equal(got.isnan(), wanted.isnan())
        got, wanted = (tensor.masked_fill(tensor.isnan(), 0) for tensor in (got, wanted))
    as_bytes = (t.clone(memory_format=torch.contiguous_format) for t in (got, wanted))
    assert torch.equal(*(tensor.view(torch.uint8) for tensor in as_bytes))


def assert_same_dict(got, wanted):
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert_same(got[name], tensor)


def test_a_real_model_as_f32(client, smollm):
    stored = safetensors.torch.load_file(smollm / "model.safetensors")
    loaded = client.open(smollm).load(dtype="f32", framework="torch")
    assert loaded.keys() == stored.keys()
    for name, tensor in stored.items():
        assert torch.equal(loaded[name].view(torch.int32), tensor.float().view(torch.int32))


def test_every_dtype_and_every_cast(client, root):
    """Every value of the dtypes of up to 16 bits, and random bits for the others."""
    random = np.random.default_rng(3)
    every = np.arange(1 << 16, dtype=np.uint16)
    arrays = {
        name: every.view(dtype)
        if name != "BOOL" and np.dtype(dtype).itemsize <= 2
        else random_array(random, dtype, [1 << 16])
        for name, dtype in DTYPES.items()
    }
    arrays["F64 in range"] = random.normal(size=1 << 16)
    path = save(root / "all.safetensors", arrays)
    checkpoint = client.open(path)
    for name, tensor in safetensors.torch.load_file(path).items():
        assert_same(checkpoint.get(name, framework="torch"), tensor)
        assert_same(checkpoint.get(name, 5, framework="torch"), tensor[5])
        assert_same(checkpoint.get(name, "0:0", framework="torch"), tensor[:0])
        # Casts go through f32. For f64 alone, some versions of PyTorch round only once.
        source = tensor.float() if tensor.dtype == torch.float64 else tensor
        for dtype in [] if tensor.is_complex() else CASTS:
            assert_same(checkpoint.get(name, dtype=dtype, framework="torch"), source.to(dtype))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_dtypes_that_numpy_lacks(daemon, root):
    data = torch.arange(64, dtype=torch.uint8).reshape(2, 32)
    dtypes = [torch.float4_e2m1fn_x2, torch.complex32, torch.complex128]
    tensors = {str(dtype): data.clone().view(dtype) for dtype in dtypes}
    torch.save(tensors, root / "m.pt")
    assert_same_dict(tensord.torch.load_file(root / "m.pt"), tensors)


def test_random_slices_and_shards(client, root):
    random = np.random.default_rng(4)
    tensor = torch.randn(7, 10, 5, generator=torch.manual_seed(4)).bfloat16()
    safetensors.torch.save_file({"w": tensor}, root / "m.safetensors")
    checkpoint = client.open(root / "m.safetensors")
    for _ in range(100):
        dtype, index = CASTS[random.integers(3)], random_index(random, tensor.shape)
        options = {"dtype": dtype, "framework": "torch"}
        assert_same(checkpoint.get("w", index, **options), tensor[index].to(dtype))
        dim, ranks = int(random.integers(3)), int(random.integers(1, 7))
        for rank, chunk in enumerate(tensor.chunk(ranks, dim)):
            shard = tensord.Shard(dim, rank, ranks)
            assert_same(checkpoint.get("w", shard=shard, **options), chunk.to(dtype))


def test_a_write_is_private_or_if_read_only_fatal(daemon, root):
    path = save(root / "m.safetensors", {"w": np.ones(1 << 16, np.float32)})
    tensor = tensord.torch.load_file(path)["w"]
    assert is_shared(tensor.data_ptr())
    assert (tensor.add_(1) == 2).all()
    assert (tensord.torch.load_file(path)["w"] == 1).all()
    code = """
        import resource, sys, tensord
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        tensor = tensord.connect().open(sys.argv[1]).get("w", framework="torch", read_only=True)
        print(tensor.max().item(), flush=True)
        tensor += 1
    """
    with start_worker(code, path) as worker:
        assert (worker.stdout.read(), worker.wait()) == ("1.0\n", -signal.SIGSEGV)


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_safe_open_behaves_as_its_namesake(daemon, root, metadata):
    path = root / "m.safetensors"
    matrix = torch.arange(12.0).reshape(3, 4)
    tensors = {"b": matrix, "a": matrix.to(torch.int8), "é": matrix.half(), "B": matrix > 3}
    safetensors.torch.save_file(tensors, path, metadata)
    with tensord.safe_open(path, "pt") as ours, safetensors.safe_open(path, "pt") as theirs:
        for method in ["keys", "offset_keys", "metadata"]:
            assert getattr(ours, method)() == getattr(theirs, method)()
        for name in tensors:
            assert_same(ours.get_tensor(name), theirs.get_tensor(name))
            got, wanted = ours.get_slice(name), theirs.get_slice(name)
            assert (got.get_shape(), got.get_dtype()) == (wanted.get_shape(), wanted.get_dtype())
            for index in [..., 1, np.s_[1:99, ::3], np.s_[None, -1], [0, 2], torch.tensor([1])]:
                assert_same(got[index], wanted[index])
    assert_same_dict(tensord.torch.load_file(path), safetensors.torch.load_file(path))
    np.testing.assert_equal(tensord.numpy.load_file(path), safetensors.numpy.load_file(path))


def test_a_model_larger_than_the_budget_reaches_a_device(root, monkeypatch):
    arrays = {f"t{i}": np.full((1024, 1024), i, np.float16) for i in range(24)}
    path = save(root / "m.safetensors", arrays)
    with Daemon(root, "--cache-size", "32MiB") as daemon:
        options = {"dtype": "f32", "client": daemon.client}
        with pytest.raises(MemoryError, match="cache-size"):
            tensord.torch.load_file(path, torch.device("cpu"), **options)
        loaded = tensord.torch.load_file(path, "meta", **options)
        assert [(t.is_meta, t.dtype) for t in loaded.values()] == [(True, torch.float32)] * 24

        # The meta device keeps no values. This stands in for one that does.
        monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor.clone())
        loaded = tensord.torch.load_file(path, "meta", **options)
        assert [tensor.unique().item() for tensor in loaded.values()] == list(range(24))


class Rows(torch.utils.data.Dataset):
    def __init__(self, checkpoint):
        self.checkpoint = checkpoint

    def __len__(self):
        return self.checkpoint.info("rows").shape[0]

    def __getitem__(self, index):
        return self.checkpoint.get("rows", index, framework="torch")


def test_a_data_loader_forks(daemon, root):
    rows = np.arange(64, dtype=np.float32).reshape(16, 4)
    dataset = Rows(daemon.client.open(save(root / "m.safetensors", {"rows": rows})))
    loader = torch.utils.data.DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork")
    assert_same(torch.cat(list(loader)), torch.from_numpy(rows))
