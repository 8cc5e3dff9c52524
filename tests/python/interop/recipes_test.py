"""The files and the commands of docs/recipes.md, with no daemon but the one that they start."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM

import tensord
from support import BIN, REPOSITORY, assert_same
from tiny_models import save_adapter, save_llama, save_model, save_pipeline, tiny_config

PAGE = (REPOSITORY / "docs" / "recipes.md").read_text()


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Shell:
    """A user's folder and environment."""

    def __init__(self, folder):
        self.folder, self.socket = folder, folder / "tensord" / "on-demand.sock"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = str(probe.getsockname()[1])
        self.environment = os.environ | {
            "PATH": f"{BIN}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(Path(tensord.__file__).parents[1]),
            "XDG_RUNTIME_DIR": str(folder),
            "TENSORD_ENDPOINT": f"unix:{self.socket}",  # And not a daemon of this machine's.
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def run(self, commands):
        commands = re.sub(r"\b(8000|29500)\b", self.port, commands)
        with (self.folder / "output").open("w") as output:  # A server would keep a pipe open.
            options = {"cwd": self.folder, "env": self.environment, "timeout": 300}
            subprocess.run(["bash", "-ec", commands], stdout=output, check=True, **options)
        return (self.folder / "output").read_text()

    def follow(self, title):
        section = PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
        for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", section, re.S):
            (self.folder / name).write_text(code)
        return self.run("\n".join(re.findall(r"```sh\n(.*?)```", section, re.S)))

    def stats(self):
        return tensord.connect(f"unix:{self.socket}").stats()


@pytest.fixture
def shell(root):
    shell = Shell(root)
    yield shell
    eventually(lambda: not shell.socket.exists())


def private_bytes(output):
    return [int(size) for size in re.findall(r"shared_bytes=[1-9]\d+, private_bytes=(\d+)", output)]


def test_gunicorn_and_a_rollout(shell, root, minilm):
    shutil.copytree(minilm, root / "models" / "v1")
    model = SentenceTransformer(str(minilm), device="cpu")
    old, size = model.encode("hello"), sum(weight.nbytes for weight in model.parameters())
    for weight in model.parameters():
        weight.data = weight * 1.25
    model.save(str(root / "models" / "v2"))
    new = model.encode("hello")
    assert new != pytest.approx(old, abs=1e-3)

    def answers(wanted):
        with urllib.request.urlopen(f"http://127.0.0.1:{shell.port}/?hello") as reply:
            return json.load(reply) == pytest.approx(wanted, abs=1e-5)

    try:
        shell.follow("gunicorn with sentence-transformers")
        assert answers(old)
        eventually(lambda: shell.stats()["saved_bytes"] > size)
        assert shell.stats()["cached_bytes"] < 1.05 * size

        shell.follow("Rolling out a new version")
        eventually(lambda: answers(new) and shell.stats()["held_bytes"] < 1.05 * size)
        shell.run("tensorctl evict models/v1")
        assert shell.stats()["cached_bytes"] < 1.05 * size
    finally:
        os.kill(int((root / "app.pid").read_text()), signal.SIGTERM)


def test_onnx_runtime(shell, root):
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = onnx.load(source)
    served = tensord.connect("embedded:").open(source).load()
    for each in model.graph.initializer:
        assert_same(served.pop(each.name), onnx.numpy_helper.to_array(each))
    for node in (node for node in model.graph.node if node.op_type == "Constant"):
        assert_same(served.pop(node.output[0]), onnx.numpy_helper.to_array(node.attribute[0].t))
    assert not served

    (root / "models" / "minilm").mkdir(parents=True)
    onnx.save(model, root / "models" / "minilm" / "model.onnx", save_as_external_data=True)
    tokens = np.array([[101, 7592, 102]])
    inputs = {"input_ids": tokens, "attention_mask": tokens**0, "token_type_ids": tokens * 0}
    wanted = onnxruntime.InferenceSession(source).run(None, inputs)[0][0, 0]
    assert json.loads(shell.follow("ONNX Runtime")) == pytest.approx(wanted, abs=1e-4)


def test_diffusers(shell, root):
    save_pipeline(root / "models" / "diffusion")
    assert private_bytes(shell.follow("diffusers")) == [0]
    assert (root / "cat.png").exists()


def test_peft_and_the_check(shell, root):
    save_adapter(save_llama(root / "models" / "llama"), root / "models" / "adapter")
    assert private_bytes(shell.follow("PEFT")) == [0]
    assert private_bytes(shell.follow("Checking that sharing works")) == [0]


def test_torchrun(shell, root):
    folder = save_model(AutoModelForCausalLM, tiny_config("mixtral"), root / "models" / "mixtral")
    assert private_bytes(shell.follow("Tensor parallelism with torchrun")) == [0, 0]
    whole = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert shell.stats()["decoded_bytes_total"] < 1.01 * tensord.torch.report(whole).private_bytes
    wanted = whole(torch.tensor([[1, 5, 2, 7]])).logits
    for rank in range(2):
        torch.testing.assert_close(torch.load(root / f"logits-{rank}.pt"), wanted)


def test_another_sitecustomize_still_runs_and_a_missing_package_is_named(shell, root):
    (root / "sitecustomize.py").write_text("print('theirs')")
    (root / "torch.py").touch()
    shell.environment["PYTHONPATH"] = str(root)
    output = shell.run("tensorctl run -- python -c 'import torch' 2>&1")
    assert "theirs" in output
    assert "lacks the package tensord" in output
