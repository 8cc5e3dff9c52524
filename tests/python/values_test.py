"""Values, slices, shards and casts against NumPy, over every transport."""

import ml_dtypes
import numpy as np
import pytest

import tensord
from support import CASTS, DTYPES, FIXTURES, assert_same, random_array, random_index, save
from tensord import Request, Shard


def cast(array, dtype):
    with np.errstate(all="ignore"):
        return array if dtype is None else array.astype(np.float32).astype(CASTS[dtype])


def part(array, shard):
    per_rank = -(-array.shape[shard.dim] // shard.world_size)
    indices = np.arange(array.shape[shard.dim])[shard.rank * per_rank :][:per_rank]
    return array.take(indices, shard.dim)


def test_every_dtype_as_stored(client, root):
    random = np.random.default_rng(1)
    arrays = {
        f"{name}{shape}": random_array(random, dtype, shape)
        for name, dtype in DTYPES.items()
        for shape in [(), (0, 3), (5, 7)]
    }
    checkpoint = client.open(save(root / "all.safetensors", arrays))
    loaded = checkpoint.load()
    assert list(loaded) == checkpoint.keys() == list(arrays)
    for name, array in arrays.items():
        assert_same(loaded[name], array)
        assert_same(checkpoint.get(name), array)


def test_random_slices_shards_and_casts(client, root):
    random = np.random.default_rng(2)
    arrays = {
        f"{name}.{rank}": random_array(random, dtype, random.integers(1, 12, size=rank))
        for name, dtype in DTYPES.items()
        for rank in (1, 2, 4)
        if name != "C64"
    }
    checkpoint = client.open(save(root / "all.safetensors", arrays))
    requests, wanted = [], []
    for name, array in list(arrays.items()) * 6:
        dtype = [None, *CASTS][random.integers(4)]
        index = random_index(random, array.shape)
        ranks = int(random.integers(1, 6))
        dim = int(random.integers(-array.ndim, array.ndim))
        shard = Shard(dim=dim, rank=int(random.integers(ranks)), world_size=ranks)
        requests += [Request(name, dtype, index=index), Request(name, dtype, shard=shard)]
        wanted += [cast(np.asarray(array[index]), dtype), cast(part(array, shard), dtype)]
    for request, array in zip(requests, wanted, strict=True):
        assert_same(checkpoint.get(**request._asdict()), array)
    for got, array in zip(checkpoint.get_many(requests), wanted, strict=True):
        assert_same(got, array)


def test_units_and_sections(client, root):
    fused = np.arange(20 * 3, dtype=np.float32).reshape(20, 3)
    checkpoint = client.open(save(root / "m.safetensors", {"qkv": fused}))
    got = checkpoint.get("qkv", shard=Shard(0, 1, 2, unit=2, sections=[12, 4, 4]))
    assert_same(got, fused[[*range(6, 12), 14, 15, 18, 19]])
    assert_same(checkpoint.get("qkv", shard=Shard(0, 1, 2, unit=4)), fused[12:])


def test_spellings_of_an_index_and_a_dtype(daemon, root):
    array = np.arange(24, dtype=np.float16).reshape(4, 6)
    checkpoint = daemon.client.open(save(root / "m.safetensors", {"w": array}))
    for index in [0, np.int64(-1), ..., (), np.s_[: 10**30, -(10**30) :]]:
        assert_same(checkpoint.get("w", index), array[index])
    assert_same(checkpoint.get("w", "1:3, ::2"), array[1:3, ::2])
    for dtype in ["f32", "F32", "float32", np.float32, np.dtype("float32")]:
        assert checkpoint.get("w", dtype=dtype).dtype == np.float32
    assert checkpoint.get("w", dtype=ml_dtypes.bfloat16).dtype == ml_dtypes.bfloat16
    for index in [True, [0], np.array([1]), (0, None), 1.0, np.s_[::-1]]:
        with pytest.raises(tensord.InvalidArgumentError):
            checkpoint.get("w", index)


def test_a_batch_filters_shards_and_casts(client, root):
    weight = np.arange(24, dtype=np.float16).reshape(4, 6)
    steps = np.arange(3)
    arrays = {"a.q": weight, "a.o": weight, "b.q": weight, "steps": steps, "/Constant": steps}
    checkpoint = client.open(save(root / "m.safetensors", arrays))
    assert list(checkpoint.load(include="a.*")) == ["a.q", "a.o"]
    assert list(checkpoint.load(include=["*.q", "steps"], exclude=["b.*"])) == ["a.q", "steps"]
    assert "/Constant" not in checkpoint.load(drop_onnx_helpers=True)

    loaded = checkpoint.load(dtype="f32", shards={"*.o": Shard(1, 1, 2), "a.*": Shard(0, 1, 2)})
    assert_same(loaded["a.q"], cast(weight[2:], "f32"))
    assert_same(loaded["a.o"], cast(weight[:, 3:], "f32"))
    assert_same(loaded["b.q"], cast(weight, "f32"))
    assert_same(loaded["steps"], steps)
    assert_same(checkpoint.load(dtype="f32", cast_integers=True)["steps"], cast(steps, "f32"))


def test_packed_dtypes_come_as_the_bytes_in_the_file():
    checkpoint = tensord.connect("embedded:").open(FIXTURES / "blocks.gguf")
    tensor = next(tensor for tensor in checkpoint.tensors() if tensor.dtype == "q4_k")
    blocks = checkpoint.get(tensor.name)
    assert blocks.dtype == np.uint8
    assert blocks.shape == (*tensor.shape[:-1], tensor.shape[-1] // 256 * 144)
    assert blocks.tobytes() in (FIXTURES / "blocks.gguf").read_bytes()
    assert checkpoint.get(tensor.name, dtype="f32").shape == tensor.shape


def test_integers_are_never_handed_out_without_their_scale():
    checkpoint = tensord.connect("embedded:").open(FIXTURES / "quantised.pt")
    tensor = next(tensor for tensor in checkpoint.tensors() if tensor.dtype == "qint8")
    with pytest.raises(tensord.UnsupportedError, match=r"qint8.*f32"):
        checkpoint.get(tensor.name)
    assert checkpoint.get(tensor.name, dtype="f32").shape == tensor.shape
