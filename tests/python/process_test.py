"""Forks, spawns, threads, Ctrl-C and exits."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from support import output_of, run_worker, save, start_worker


@pytest.fixture
def path(root):
    return save(root / "m.safetensors", {f"t{i}": np.full(64, i, np.float16) for i in range(50)})


def freeze(daemon):
    """Calls then wait, for as long as the test likes."""
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.process.pid, os.WUNTRACED)


@pytest.mark.parametrize("transport", ["unix", "embedded"])
def test_forked_children_use_the_parents_checkpoint(daemon, path, transport):
    code = """
        import os, sys, tensord
        checkpoint = tensord.connect(sys.argv[1]).open(sys.argv[2])
        kept = checkpoint.get("t7")
        children = []
        for _ in range(3):
            children.append(os.fork())
            if children[-1] == 0:
                kept += 1
                break
        for i in list(range(50)) * 4:
            assert (checkpoint.get(f"t{i}", dtype="f32") == i).all()
        if all(children):
            print([os.waitpid(child, 0)[1] for child in children], kept[0])
    """
    assert run_worker(code, daemon.endpoints[transport], path) == "[0, 0, 0] 7.0"


def test_grpc_raises_in_a_forked_child(daemon, path):
    code = """
        import os, sys, tensord
        checkpoint = tensord.connect(sys.argv[1], wait=20).open(sys.argv[2])
        kept = checkpoint.get("t7")
        if os.fork() == 0:
            for action in (checkpoint.load, lambda: tensord.connect(sys.argv[1])):
                try:
                    action()
                except tensord.UnsupportedError as error:
                    print("spawn" in str(error))
            print(kept[0], tensord.numpy.load_file(sys.argv[2])["t8"][0])
            sys.exit()
        print(os.wait()[1], checkpoint.get("t9")[0])
    """
    output = run_worker(code, daemon.endpoints["grpc"], path)
    assert output.split() == ["True", "True", "7.0", "8.0", "0", "9.0"]


def test_spawned_workers_take_a_checkpoint(client, path):
    checkpoint = client.open(path)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert (pool.apply_async(checkpoint.get, ["t7"]).get(timeout=60) == 7).all()


def test_threads_share_a_checkpoint(client, path):
    checkpoint = client.open(path)
    numbers = list(range(50)) * 8
    with ThreadPoolExecutor(8) as pool:
        got = pool.map(lambda i: checkpoint.get(f"t{i}", dtype="f32")[-1], numbers)
    assert list(got) == numbers


@pytest.mark.parametrize("transport", ["unix", "grpc"])
def test_a_timeout_ends_a_wait(daemon, path, transport):
    client = daemon.connect(transport)
    checkpoint = client.open(path)
    freeze(daemon)
    with pytest.raises(tensord.DeadlineExceededError):
        checkpoint.get("t1", timeout=0.05)
    client.timeout = 0.05
    with pytest.raises(tensord.DeadlineExceededError):
        checkpoint.keys()
    daemon.process.send_signal(signal.SIGCONT)
    assert checkpoint.get("t2", timeout=60)[0] == 2


@pytest.mark.parametrize("transport", ["unix", "grpc"])
def test_other_threads_run_and_ctrl_c_interrupts(daemon, path, transport):
    code = """
        import os, signal, sys, threading, tensord
        signal.signal(signal.SIGINT, signal.default_int_handler)
        checkpoint = tensord.connect(sys.argv[1], wait=20).open(sys.argv[2])
        os.kill(int(sys.argv[3]), signal.SIGSTOP)
        while open(f"/proc/{sys.argv[3]}/stat").read().split()[2] != "T":
            pass
        try:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            checkpoint.load()
        except KeyboardInterrupt:
            os.kill(int(sys.argv[3]), signal.SIGCONT)
            print("interrupted", checkpoint.get("t7")[0])
    """
    output = run_worker(code, daemon.endpoints[transport], path, daemon.process.pid)
    assert output == "interrupted 7.0"


@pytest.mark.parametrize("transport", ["unix", "grpc", "embedded"])
def test_exit_is_clean_while_a_thread_is_in_a_call(daemon, path, transport):
    code = """
        import sys, threading, tensord
        checkpoint = tensord.connect(sys.argv[1], wait=20).open(sys.argv[2])
        started = threading.Event()
        def work():
            while checkpoint.load():
                started.set()
        threading.Thread(target=work, daemon=True).start()
        print(started.wait())
    """
    workers = [start_worker(code, daemon.endpoints[transport], path) for _ in range(3)]
    assert [output_of(worker) for worker in workers] == ["True"] * 3
