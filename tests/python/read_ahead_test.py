"""safe_open's batches of small tensors, which a caller must notice only by their speed."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from support import assert_same, save

# Sorted, "t10" comes before "t2", so the two orders differ. Every tenth tensor holds integers.
ARRAYS = {f"t{i}": np.full(8, i % 2000, np.float16 if i % 10 else np.int32) for i in range(3000)}
NAMES = list(ARRAYS)


@pytest.fixture
def path(daemon, root):
    return save(root / "m.safetensors", ARRAYS)


def calls(daemon):
    return daemon.client.stats()["calls_total"]


def check_and_overwrite(file, names):
    kept = []
    for name in names:
        kept.append(file.get_tensor(name))
        assert_same(kept[-1], ARRAYS[name])
        kept[-1][:] = -1
    return kept


@pytest.fixture
def begun(path):
    """A file whose first hundred tensors have been read, so that the next ones are waiting."""
    file = tensord.safe_open(path, "numpy")
    check_and_overwrite(file, NAMES[:100])
    return file


@pytest.mark.parametrize("order", ["keys", "offset_keys"])
@pytest.mark.parametrize("dtype", [None, "f32"])
def test_gets_in_order_take_few_calls(daemon, client, path, order, dtype):
    file = tensord.safe_open(path, "numpy", dtype=dtype, client=client)
    before = calls(daemon)
    for name in getattr(file, order)():
        is_cast = dtype and ARRAYS[name].dtype == np.float16
        assert_same(file.get_tensor(name), ARRAYS[name].astype("f4") if is_cast else ARRAYS[name])
    assert calls(daemon) - before < 50


@pytest.mark.parametrize("names", [NAMES[:20], random.Random(1).sample(NAMES, 500)])
def test_few_or_scattered_gets_fetch_nothing_else(daemon, path, names):
    check_and_overwrite(tensord.safe_open(path, "numpy", client=daemon.client), names)
    assert daemon.client.stats()["delivered_bytes_total"] == sum(ARRAYS[n].nbytes for n in names)


@pytest.mark.parametrize(("later_bytes", "most_ahead"), [(64 << 10, 4 << 20), (65 << 10, 0)])
def test_little_is_fetched_ahead_and_nothing_outlives_the_file(
    daemon, root, later_bytes, most_ahead
):
    sizes = [1] * 40 + [later_bytes] * 200
    arrays = {f"t{i}": np.zeros(size, np.uint8) for i, size in enumerate(sizes)}
    path = save(root / "m.safetensors", arrays)
    with tensord.safe_open(path, "numpy", client=daemon.client) as file:
        for name in file.offset_keys()[:40]:
            file.get_tensor(name)
        assert daemon.client.stats()["delivered_bytes_total"] <= 40 + most_ahead
    assert daemon.client.stats()["held_bytes"] == 0


def test_a_tensor_that_was_written_to_is_never_handed_out_again(begun):
    kept = check_and_overwrite(begun, [NAMES[200], NAMES[200], *NAMES, *NAMES])
    assert len({array.ctypes.data for array in kept}) == len(kept)


def test_a_waiting_tensor_does_not_answer_for_a_slice(begun):
    assert_same(begun.get_slice("t101")[:2], ARRAYS["t101"][:2])


def test_a_damaged_tensor_fails_only_its_own_get(daemon, root):
    path = root / "m.npz"
    arrays = {name: np.random.default_rng(1).integers(9, size=4000) for name in NAMES[:100]}
    np.savez_compressed(path, **arrays)
    data = bytearray(path.read_bytes())
    # The member's compressed size, in the directory, is 26 bytes before its name. With half of it,
    # the array's header can still be read, so the damage shows only when its data is.
    at = data.rindex(b"t60.npy") - 26
    data[at : at + 4] = (int.from_bytes(data[at : at + 4], "little") // 2).to_bytes(4, "little")
    path.write_bytes(data)
    file = tensord.safe_open(path, "numpy")
    for name, array in arrays.items():
        if name == "t60":
            with pytest.raises(tensord.BadCheckpointError):
                file.get_tensor(name)
        else:
            assert_same(file.get_tensor(name), array)


def test_threads_and_a_forked_child_each_get_their_own(begun):
    child = os.fork()
    if child == 0:
        try:
            check_and_overwrite(begun, NAMES[100:])
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(check_and_overwrite, [begun] * 4, [NAMES[100:]] * 4))
    assert len({array.ctypes.data for kept in results for array in kept}) == 4 * len(NAMES[100:])
