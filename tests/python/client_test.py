"""Connecting, listing, versions and errors."""

import pickle
import re
import subprocess

import numpy as np
import pytest

import tensord
from support import FIXTURES, REPOSITORY, Daemon, run_worker, save

ONES = {"w": np.ones((2, 3), np.float16)}
ZEROS = {"w": np.zeros((2, 3), np.float16)}


def test_what_a_checkpoint_says(client, root):
    path = save(root / "m.safetensors", {**ONES, "größe": np.array(7)}, {"by": "me"})
    checkpoint = client.open(path)
    assert (checkpoint.format, checkpoint.path) == ("safetensors", str(path))
    assert (list(checkpoint), len(checkpoint)) == (["w", "größe"], 2)
    assert checkpoint.tensors() == [("w", "f16", (2, 3), None), ("größe", "i64", (), None)]
    assert checkpoint.info("w").shape == (2, 3)
    assert ["w" in checkpoint, "v" in checkpoint, 0 in checkpoint] == [True, False, False]
    assert (checkpoint.metadata(), checkpoint.skipped()) == ({"by": "me"}, {})
    checkpoint.verify()


def test_skipped_entries_come_with_their_reason(client, root):
    np.savez(root / "m.npz", w=np.ones(2), words=np.array(["a"]))
    checkpoint = client.open(root / "m.npz")
    assert checkpoint.keys() == ["w"]
    ((name, reason),) = checkpoint.skipped().items()
    assert name == "words"
    with pytest.raises(tensord.Error, match=re.escape(reason)):
        checkpoint.get("words")


def test_a_batch_warns_of_what_it_leaves_out(client, root, recwarn):
    np.savez(root / "m.npz", w=np.ones(2), words=np.array(["a"]))
    checkpoint = client.open(root / "m.npz")
    assert list(checkpoint.load(include="w")) == ["w"]
    assert not recwarn
    for everything in (
        checkpoint.load,
        lambda: tensord.numpy.load_file(root / "m.npz", client=client),
        tensord.safe_open(root / "m.npz", "numpy", client=client).keys,
    ):
        with pytest.warns(tensord.SkippedWarning, match='"words" .*strings') as said:
            assert list(everything()) == ["w"]
        assert [warning.filename for warning in said] == [__file__]


def test_a_tied_tensor_names_its_original():
    checkpoint = tensord.connect("embedded:").open(FIXTURES / "views.pt")
    tied = next(tensor for tensor in checkpoint.tensors() if tensor.alias_of)
    np.testing.assert_array_equal(checkpoint.get(tied.name), checkpoint.get(tied.alias_of))


def test_warming_and_managing(daemon, root):
    client = daemon.client
    save(root / "m.safetensors", ONES)
    assert client.checkpoints() == ["m.safetensors"]
    checkpoint = client.load("m.safetensors", alias="current")
    assert client.open("current").version == checkpoint.version

    before, reports = client.stats(), []
    assert checkpoint.warm(dtype="f32", progress=lambda *sizes: reports.append(sizes)) == 24
    assert reports[-1] == (24, 24)
    assert client.stats()["cached_bytes"] > before["cached_bytes"]
    (file,) = client.files()
    assert (file.aliases, file.tensors, file.version) == (["current"], 1, checkpoint.version)
    assert client.unload("current") == file.decoded_bytes > 0


def test_what_a_callback_raises_comes_out(client, root):
    checkpoint = client.open(save(root / "m.safetensors", ONES))
    with pytest.raises(ZeroDivisionError):
        checkpoint.warm(progress=lambda done, total: 1 / 0)
    assert checkpoint.get("w").all()


def test_a_pickled_checkpoint_is_the_same_version(daemon, root):
    for transport in ["unix", "grpc"]:
        client = daemon.connect(transport)
        client.timeout = 30
        old = client.open(save(root / "m.safetensors", ONES))
        new = client.open(save(root / "m.safetensors", ZEROS))
        copy = pickle.loads(pickle.dumps(old))
        assert copy.version == old.version != new.version
        assert (copy.client.endpoint, copy.client.timeout) == (daemon.endpoints[transport], 30)
        assert copy.get("w").all()
        assert not new.get("w").any()
        assert new.get("w", version=old.version).all()


def test_each_failure_is_a_builtin_too(client, root):
    path = save(root / "m.safetensors", ONES)
    (root / "bad.safetensors").write_bytes(path.read_bytes()[:-1])
    checkpoint = client.open(path)
    for builtin, words, action in [
        (FileNotFoundError, "absent", lambda: client.open(root / "absent")),
        (ValueError, "incomplete", lambda: client.open(root / "bad.safetensors")),
        (FileNotFoundError, r"\\xff", lambda: client.open(root / "\udcff")),
        (KeyError, 'm.safetensors.*"v"', lambda: checkpoint.get("v")),
        (KeyError, '"v"', lambda: checkpoint.info("v")),
        (IndexError, "2", lambda: checkpoint.get("w", 2)),
        (ValueError, "f33", lambda: checkpoint.load(dtype="f33")),
        (ValueError, "jax", lambda: checkpoint.get("w", framework="jax")),
        (ValueError, "seconds", lambda: checkpoint.get("w", timeout=float("nan"))),
        (TimeoutError, "deadline", lambda: checkpoint.get("w", timeout=0)),
        (ValueError, "no endpoint", lambda: tensord.connect("http://localhost")),
        (ConnectionError, "nobody", lambda: tensord.connect(f"unix:{root}/nobody")),
    ]:
        with pytest.raises(builtin, match=words) as caught:
            action()
        assert isinstance(caught.value, tensord.Error)
        assert str(caught.value) == caught.value.args[0]
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy)) == (caught.type, str(caught.value))

    with path.open("ab") as file:
        file.write(b"!")
    with pytest.raises(tensord.ChangedError):
        checkpoint.get("w")


def test_every_error_code_has_its_class():
    header = (REPOSITORY / "include" / "tensord" / "error.h").read_text()
    codes = re.findall(r"^  (\w+),", header, re.MULTILINE)
    exported = [getattr(tensord, name) for name in tensord.__all__]
    assert sorted(each.code for each in exported if hasattr(each, "code")) == sorted(codes)


def test_a_token_under_tls(root):
    key, cert, token = root / "key.pem", root / "cert.pem", root / "token"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *names, "-keyout", key, "-out", cert], check=True)
    token.write_text("a token that is long enough")
    save(root / "m.safetensors", ONES)
    access = ["--token-file", token, "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", cert]
    with Daemon(root, access=access) as daemon:
        endpoint = f"grpcs://{daemon.address}"
        tls = {"tls_ca": cert, "tls_cert": cert, "tls_key": key}
        client = tensord.connect(endpoint, wait=20, token_file=token, **tls)
        assert pickle.loads(pickle.dumps(client)).open("m.safetensors").get("w").all()
        with pytest.raises(tensord.UnauthenticatedError):
            tensord.connect(endpoint, **tls)


def test_a_client_waits_out_a_restart(root):
    with Daemon(root) as daemon:
        checkpoint = daemon.client.open(save(root / "m.safetensors", ONES))
    with daemon:
        assert checkpoint.get("w").all()


def test_importing_leaves_torch_alone():
    code = "import sys, tensord; print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    assert run_worker(code) == "[]"
