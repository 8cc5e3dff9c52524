"""safe_open and load_file with NumPy."""

import numpy as np
import pytest

import tensord
from support import assert_same, save

ARRAYS = {"z": np.arange(12, dtype=np.float16).reshape(3, 4), "a": np.arange(3)}


@pytest.fixture
def path(daemon, root):
    (root / "models").mkdir()
    return save(root / "models" / "m.safetensors", ARRAYS)


def test_names_tensors_and_slices(path):
    with tensord.safe_open(path, framework="np") as file:
        assert (file.keys(), file.offset_keys(), file.metadata()) == (["a", "z"], ["z", "a"], None)
        assert_same(file.get_tensor("z"), ARRAYS["z"])
        part = file.get_slice("z")
        with pytest.raises(KeyError):
            file.get_slice("y")
    assert (part.get_shape(), part.get_dtype()) == ([3, 4], "F16")
    for index in [np.s_[1:, ::2], -1, None, np.s_[::-1], [2, 0]]:
        assert_same(part[index], ARRAYS["z"][index])
    with pytest.raises(tensord.InvalidArgumentError, match="closed"):
        file.keys()


def test_dtype_leaves_integers_alone(path):
    file = tensord.safe_open(path, "numpy", dtype="f32")
    loaded = tensord.numpy.load_file(path, dtype=np.float32)
    for name, dtype, spelled in [("z", np.float32, "F32"), ("a", np.int64, "I64")]:
        assert file.get_slice(name).get_dtype() == spelled
        for array in [loaded[name], file.get_tensor(name), file.get_slice(name)[:]]:
            assert_same(array, ARRAYS[name].astype(dtype))


def test_the_workers_own_path_comes_first(path, root, tmp_path, monkeypatch):
    save(root / "m.safetensors", {"other": np.ones(1)})
    monkeypatch.chdir(path.parent)
    assert list(tensord.numpy.load_file("m.safetensors")) == ["z", "a"]
    assert list(tensord.numpy.load_file(".")) == ["z", "a"]
    monkeypatch.chdir(tmp_path)
    assert list(tensord.numpy.load_file("m.safetensors")) == ["other"]
    (tmp_path / "link").symlink_to(path.parent)
    assert list(tensord.numpy.load_file("link/m.safetensors")) == ["z", "a"]


def test_refusals(path, tmp_path):
    with pytest.raises(FileNotFoundError):
        tensord.numpy.load_file(tmp_path / "m.safetensors")
    with pytest.raises(PermissionError, match="roots"):
        tensord.numpy.load_file(save(tmp_path / "m.safetensors", ARRAYS))
    with pytest.raises(ValueError, match="cuda"):
        tensord.safe_open(path, "numpy", "cuda")


def test_another_format_through_a_given_client(client, root):
    np.savez_compressed(root / "m.npz", **ARRAYS)
    loaded = tensord.numpy.load_file(root / "m.npz", client=client)
    for name, array in ARRAYS.items():
        assert_same(loaded[name], array)
