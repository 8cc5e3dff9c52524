"""Measures tensord on a GPU, with a bf16 Llama of 16 GB that it writes itself.

Each load is timed in a fresh process, after CUDA has started and until the GPU has the weights. The
entrants take turns, and a figure is the median of its rounds. With the stand-in for the driver the
model is small, and nothing is printed but whether the values and the sharing are right.
"""

import hashlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch

import rig
import tensord
from rig import DEVICE, STAND_IN
from support import Daemon, output_of

ROUNDS = 1 if STAND_IN else 3
WORKERS = 4
WIDTH, LAYERS, VOCABULARY = (1024, 8, 8192) if STAND_IN else (4096, 32, 128256)


def write(folder):
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 7 // 2,
        num_hidden_layers=LAYERS,
        num_key_value_heads=8,
        vocab_size=VOCABULARY,
    )
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="100GB")


def timed(entrant, file, endpoint):
    rig.synchronise()
    size = Path(file).stat().st_size
    if entrant == "pinned":
        source = torch.zeros(size // 16, dtype=torch.uint8, pin_memory=not STAND_IN)
        loaded = source.to(DEVICE, copy=True)
        rig.synchronise()
    start = time.perf_counter()
    if entrant == "pinned":
        for _ in range(16):
            loaded.copy_(source, non_blocking=True)
    elif entrant == "safetensors":
        loaded = safetensors.torch.load_file(file, device="cpu" if STAND_IN else "cuda")
    else:
        how = {"client": tensord.connect(endpoint), "read_only": entrant == "shared"}
        loaded = tensord.torch.load_file(file, DEVICE, **how)
    rig.synchronise()
    print(time.perf_counter() - start)


def serve(folder, endpoint=None):
    """Starts CUDA, loads, and runs the model twice, each at a line on standard input."""
    import transformers

    if endpoint:
        os.environ["TENSORD_ENDPOINT"] = endpoint
        tensord.patch(share_gpu=True)
    rig.synchronise()
    input("ready\n")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map={"": DEVICE})
    rig.synchronise()
    input("loaded\n")
    for _ in range(2):
        with torch.no_grad():
            logits = model(torch.arange(1, 17, device=DEVICE)[None]).logits.float().cpu()
        assert logits.isfinite().all()
        input(hashlib.sha256(logits.numpy()).hexdigest() + "\n")


def next_lines(workers, go_on=True):
    for worker in workers if go_on else ():
        print(file=worker.stdin, flush=True)
    lines = [worker.stdout.readline().strip() for worker in workers]
    assert all(lines), "a worker has failed"
    return lines


def race(daemon, file):
    times = {}
    for _ in range(ROUNDS):
        daemon.client.evict()
        for row, entrant in [
            ("A bare pinned copy", "pinned"),
            ("safetensors", "safetensors"),
            ("First worker", "shared"),
            ("Later worker", "shared"),
            ("Later worker, private copy", "private"),
        ]:
            worker = rig.start(__file__, "timed", entrant, file, daemon.endpoints["unix"])
            times.setdefault(row, []).append(float(output_of(worker)))
    return {row: statistics.median(each) for row, each in times.items()}


def crowd(daemon, folder):
    """The GPU memory that the workers' weights take, and whether their logits are right."""
    daemon.client.evict()
    workers = [rig.start(__file__, "serve", folder)]
    workers += [
        rig.start(__file__, "serve", folder, daemon.endpoints["unix"]) for _ in range(WORKERS)
    ]
    plain, ours = workers[:1], workers[1:]
    try:
        next_lines(workers, go_on=False)
        before = rig.used_bytes()
        next_lines(ours)
        taken = rig.used_bytes() - before
        digests = next_lines(ours)
        daemon.process.kill()
        daemon.process.wait()
        digests += next_lines(ours)
        next_lines(plain)
        return taken, set(digests) == set(next_lines(plain))
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def main():
    with tempfile.TemporaryDirectory(prefix="tensord-") as name:
        root = Path(name)
        output_of(rig.start(__file__, "write", root / "model"))
        file = root / "model" / "model.safetensors"
        size = file.stat().st_size
        with Daemon(root, "--gpu", "0") as daemon:
            times = race(daemon, file)
            taken, are_equal = crowd(daemon, root / "model")
    print(f"Logits equal plain transformers', also after kill -9 of the daemon: {are_equal}")
    if STAND_IN:
        print(f"The stand-in, which is no GPU, holds the model once: {round(taken / size) == 1}")
        return 0 if are_equal and round(taken / size) == 1 else 1
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {size / 1e9:.2f} GB")
    print(f"GPU memory for {WORKERS} workers: {taken / size:.3f} copies (target: 1.02)")
    for row, seconds in times.items():
        print(f"{row}: {seconds * 1e3:.0f} ms, {size / seconds / 1e9:.1f} GB/s")
    for row, rival, target in [
        ("Later worker", "safetensors", 20),
        ("First worker", "safetensors", 4),
        ("First worker", "A bare pinned copy", 0.8),
    ]:
        ratio = times[rival] / times[row]
        verdict = "met" if ratio >= target else "MISSED"
        print(f"{row} against {rival.lower()}: {ratio:.2f}x (target: {target}x, {verdict})")
    return 0 if are_equal else 1


if __name__ == "__main__":
    jobs = {"write": write, "timed": timed, "serve": serve}
    sys.exit(jobs[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main())
