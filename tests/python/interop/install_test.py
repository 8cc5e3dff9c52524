"""What pip installs, in an environment that also has the peers."""

import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap

import h5py
import pytest

from support import FIXTURES, REPOSITORY, Daemon

PEERS = "torch, grpc, h5py, pyarrow, pyarrow.flight"
USE_BOTH = """
    import sys
    import {first}

    def use_tensord():
        import tensord
        assert tensord.__file__.startswith(sys.prefix), tensord.__file__
        for endpoint in sys.argv[2:]:
            arrays = tensord.connect(endpoint, wait=20).open(sys.argv[1]).load()
        return arrays

    if "tensord" in sys.modules:
        use_tensord()
    import {second}

    with h5py.File(sys.argv[1]) as file:
        assert torch.equal(torch.from_numpy(file["w"][()]), torch.tensor(use_tensord()["w"]))
    with pyarrow.flight.FlightServerBase("grpc://127.0.0.1:0") as server:
        with grpc.insecure_channel(f"127.0.0.1:{{server.port}}") as channel:
            grpc.channel_ready_future(channel).result(timeout=20)
        use_tensord()
"""


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment, **options)
    return done.stdout.decode()


def git_url(folder):
    """A repository with the working tree's files, committed or not."""
    listed = run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY
    )
    for name in listed.split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in [["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Test", "--no-gpg-sign"]]:
        run("git", *step, cwd=folder)
    return f"git+file://{folder}"


def wheel(folder):
    """It is built by pip from the checkout."""
    run(REPOSITORY / "deploy" / "build-wheel", folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module", params=[git_url, wheel])
def programs(request, tmp_path_factory):
    """The bin folder of a new environment, which sees this one's packages after its own."""
    venv = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    packages = sysconfig.get_path("purelib", vars={"base": venv})
    with open(f"{packages}/peers.pth", "w") as file:
        file.write(sysconfig.get_path("purelib"))
    source = request.param(tmp_path_factory.mktemp("source"))
    run(venv / "bin" / "python", "-m", "pip", "install", "-q", source)
    return venv / "bin"


@pytest.fixture
def daemon(programs, root):
    with Daemon(root, program=programs / "tensord") as running:
        yield running


def test_the_programs_find_the_hdf5_helper(programs, daemon, root):
    path = shutil.copy(FIXTURES / "earliest.h5", root)
    names = daemon.client.open(path).keys()
    assert names
    for endpoint in daemon.endpoints.values():
        listing = run(programs / "tensorctl", "--endpoint", endpoint, "ls", path)
        assert all(name in listing for name in names)


def test_run_finds_the_patch(programs, daemon):
    code = "import sys; print(sys.modules['tensord._patch'].is_patched())"
    assert run(programs / "tensorctl", "run", "--", programs / "python", "-c", code) == "True\n"


@pytest.mark.parametrize("order", [(PEERS, "tensord"), ("tensord", PEERS)], ids=["last", "first"])
def test_it_works_beside_the_peers(programs, daemon, root, order):
    with h5py.File(root / "m.h5", "w") as file:
        file.create_dataset("w", data=[1.0, 2.0], compression="gzip")
    code = textwrap.dedent(USE_BOTH).format(first=order[0], second=order[1])
    run(programs / "python", "-c", code, root / "m.h5", *daemon.endpoints.values(), timeout=300)
