import shutil
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support import TRANSPORTS, Daemon  # noqa: E402


@pytest.fixture
def root():
    """pytest's own folders have paths too long for a socket."""
    folder = Path(tempfile.mkdtemp(prefix="tensord-"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def daemon(root, monkeypatch):
    """Serves `root`, and is the default endpoint of this process and its workers."""
    with Daemon(root) as running:
        monkeypatch.setenv("TENSORD_ENDPOINT", running.endpoints["unix"])
        yield running


@pytest.fixture(params=TRANSPORTS)
def client(daemon, request):
    return daemon.connect(request.param)
