"""Whose memory an array is, and how long it lasts."""

import gc

import numpy as np
import pytest

from support import is_shared, run_worker, save


@pytest.fixture
def path(root):
    arrays = {"small": np.ones(8, np.float32), "large": np.ones((512, 512), np.float32)}
    return save(root / "m.safetensors", arrays)


def test_arrays_point_into_shared_memory(daemon, path):
    for array in daemon.client.open(path).load(dtype="f16").values():
        assert is_shared(array.ctypes.data)
        assert array.ctypes.data % 64 == 0
        assert array.flags.c_contiguous


@pytest.mark.parametrize("name", ["small", "large"])
def test_a_write_is_seen_by_nobody_else(client, path, name):
    checkpoint = client.open(path)
    written, earlier = checkpoint.get(name), checkpoint.get(name)
    written += 1
    assert (written == 2).all()
    for other in [earlier, checkpoint.get(name), checkpoint.get(name, 0), checkpoint.load()[name]]:
        assert (other == 1).all()
    code = "import sys, tensord; print(tensord.numpy.load_file(sys.argv[1])[sys.argv[2]].max())"
    assert run_worker(code, path, name) == "1.0"


def test_read_only_cannot_be_undone(client, path):
    checkpoint = client.open(path)
    for array in [
        checkpoint.get("large", read_only=True),
        checkpoint.load(read_only=True)["large"],
        *checkpoint.get_many(["small"], read_only=True),
    ]:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 2
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
        assert memoryview(array.base).readonly


def test_a_view_outlives_everything(daemon, path):
    row = daemon.connect("unix").open(path).get("large")[3]
    path.write_bytes(b"")
    daemon.process.kill()
    daemon.process.wait()
    gc.collect()
    assert (row == 1).all()


def test_memory_goes_with_the_last_array(daemon, path):
    array = daemon.client.open(path).get("large")
    assert daemon.client.evict() == 0
    size = array.nbytes
    del array
    assert daemon.client.evict() >= size


@pytest.mark.parametrize("enabled", [True, False])
def test_a_batch_leaves_the_collector_as_it_was(daemon, path, enabled):
    gc.enable() if enabled else gc.disable()
    try:
        daemon.client.open(path).load()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_100_000_tensors_with_1024_descriptors(daemon, root):
    rows = np.arange(100_000, dtype=np.float32).repeat(16).reshape(-1, 16)
    path = save(root / "many.safetensors", {f"t{i}": row for i, row in enumerate(rows)})
    code = """
        import resource, sys, tensord
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        checkpoint = tensord.connect().open(sys.argv[1])
        singly = {name: checkpoint.get(name) for name in checkpoint}
        for arrays in (singly, checkpoint.load()):
            print(sum(array[-1] == int(name[1:]) for name, array in arrays.items()))
    """
    assert run_worker(code, path).split() == ["100000", "100000"]
