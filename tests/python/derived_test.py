"""Derived tensors and shared arrays, against NumPy."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import tensord
from support import assert_same, is_shared, run_worker, save
from tensord import Derived

Q, K = np.random.default_rng(3).normal(size=(2, 6, 4)).astype(ml_dtypes.bfloat16)


def test_derived_tensors(client, root):
    checkpoint = client.open(save(root / "model.safetensors", {"q": Q, "k": K}))
    fused = Derived.concat(["q", Derived("k")[::2]])
    wanted = np.concatenate([Q, K[::2]])
    assert_same(checkpoint.get(fused), wanted)
    assert_same(
        checkpoint.get(fused.transpose(), np.s_[1:, -1], dtype="f32"), wanted.T[1:, -1].astype("f")
    )
    assert_same(
        checkpoint.get(fused, shard=tensord.Shard(0, 1, 2, sections=(6, 3))), wanted[[3, 4, 5, 8]]
    )
    cube = Derived.stack(["q", "k"], -1).permute(2, 0, 1).reshape((4, -1)).cast(np.float16)
    got = checkpoint.get_many([cube, "q", tensord.Request(cube, "f32")])
    wanted = np.stack([Q, K]).reshape(4, -1).astype("f").astype("e")
    for array, each in zip(got, [wanted, Q, wanted.astype("f")], strict=True):
        assert_same(array, each)
    assert {pickle.loads(pickle.dumps(cube))} == {cube}

    with pytest.raises(tensord.InvalidArgumentError, match=r"\[6, 4\] and \[4, 6\]"):
        checkpoint.get(Derived.concat(["q", Derived("k").transpose()]))
    with pytest.raises(tensord.TensorNotFoundError, match='"v"'):
        checkpoint.get(Derived.stack(["q", "v"]))


def test_arrays_are_shared_by_content(daemon):
    cube = np.arange(24_000, dtype=">i4").reshape(20, 30, 40)
    arrays = [cube, cube.transpose(1, 2, 0), cube[::-2, :, 3], Q, np.float32(2), np.empty((0, 3))]
    for _ in range(2):
        shared = daemon.client.share(arrays)
        for got, array in zip(shared, arrays, strict=True):
            assert_same(got, array)
            assert is_shared(got.ctypes.data) or got.size == 0
    assert shared[1].strides == arrays[1].strides
    assert daemon.client.stats()["decoded_bytes_total"] == cube.nbytes + 1200 + Q.nbytes + 4
    shared[0][0, 0, 0] = 7
    assert shared[1][0, 0, 0] == 0
    assert not daemon.client.share([cube], read_only=True)[0].flags.writeable
    with pytest.raises(tensord.InvalidArgumentError, match="pointers"):
        daemon.client.share([np.array([None])])


def test_patch_imports_nothing_heavy():
    code = """
        import sys, tensord
        tensord.patch()
        print(*sorted({"numpy", "torch", "tensord._native"} & set(sys.modules)))
    """
    assert run_worker(code) == ""
