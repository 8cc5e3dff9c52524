"""Workers, daemons and the state of the machine."""

import contextlib
import ctypes
import json
import mmap
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

REPOSITORY = Path(__file__).resolve().parents[2]
BUILD = REPOSITORY / "build"
_PR_SET_PDEATHSIG = 1
_PR_SET_THP_DISABLE = 41
_libc = ctypes.CDLL(None)


class WorkerError(Exception):
    pass


def wait_until(condition: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(condition)
        time.sleep(0.002)


@contextlib.contextmanager
def running(
    command: Sequence[object], huge_pages: bool = True, **options: Any
) -> Iterator[subprocess.Popen[str]]:
    def prepare() -> None:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        _libc.prctl(_PR_SET_THP_DISABLE, int(not huge_pages), 0, 0, 0)

    words = [str(word) for word in command]
    with subprocess.Popen(words, text=True, preexec_fn=prepare, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Worker:
    """A process that is ready for its job, and keeps what it loads."""

    def __init__(self, send: IO[str], receive: IO[str], pid: int | None = None) -> None:
        self._send, self._receive = send, receive
        ready = self._line().split()
        self.pid = pid or int(ready[1])

    def _line(self) -> str:
        if line := self._receive.readline():
            return line
        raise WorkerError

    def go(self) -> None:
        print(file=self._send, flush=True)

    def seconds(self) -> float:
        return float(self._line())

    def digest(self) -> int:
        self.go()
        return int(self._line())


Start = Callable[[], contextlib.AbstractContextManager[Worker]]


def cpp(*words: object, build: Path = BUILD) -> Start:
    @contextlib.contextmanager
    def start() -> Iterator[Worker]:
        command = [build / "bin/tensord-bench", *words]
        with running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdin and process.stdout
            yield Worker(process.stdin, process.stdout, process.pid)

    return start


@contextlib.contextmanager
def finished(start: Start) -> Iterator[Worker]:
    with start() as worker:
        worker.go()
        worker.seconds()
        yield worker


def run_once(start: Start) -> None:
    with finished(start):
        pass


class Zygote:
    def __init__(
        self, stack: contextlib.ExitStack, build: Path, path: Path, **environment: str
    ) -> None:
        self._path = path
        search = f"{build / 'python'}:{REPOSITORY / 'tests'}"
        command = [sys.executable, "-m", "bench.zygote", path]
        stack.enter_context(running(command, env=os.environ | environment | {"PYTHONPATH": search}))

    def __call__(
        self, job: str, *arguments: object, rehearsal: Sequence[object] | None = None
    ) -> Start:
        """`rehearsal` is the arguments for a first, untimed run, which pages the code in."""

        @contextlib.contextmanager
        def start() -> Iterator[Worker]:
            wait_until(self._path.exists)
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(str(self._path))
                with connection.makefile("rw") as lines:
                    request = json.dumps([job, arguments, rehearsal], default=str)
                    print(request, file=lines, flush=True)
                    worker = Worker(lines, lines)
                    try:
                        yield worker
                    finally:
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(worker.pid, signal.SIGKILL)
                        wait_until(lambda: not Path(f"/proc/{worker.pid}").exists())

        return start


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Daemon:
    def __init__(
        self,
        stack: contextlib.ExitStack,
        build: Path,
        path: Path,
        *arguments: object,
        huge_pages: bool = True,
    ) -> None:
        self.address = free_address()
        self.local, self.remote = f"unix:{path}", f"grpc://{self.address}"
        self.tensorctl = [build / "bin/tensorctl", "--endpoint", self.local, "--json"]
        command = [build / "bin/tensord", *arguments, "--socket", path, "--log-level", "warn"]
        command += ["--listen", self.address, "--insecure"]
        self.pid = stack.enter_context(running(command, huge_pages)).pid
        self.ctl("--wait", 60, "stats")

    def ctl(self, *words: object) -> Any:
        return json.loads(
            subprocess.check_output([str(word) for word in (*self.tensorctl, *words)])
        )

    def forget(self) -> None:
        # The hold of a remote worker ends a moment after the worker.
        while files := self.ctl("files")["files"]:
            for file in files:
                self.ctl("unload", file["checkpoint"])
        self.ctl("evict")  # What workers have shared belongs to no checkpoint.


def slow_link(address: str, bytes_per_second: float) -> str:
    """The address of a relay that passes a server's replies on no faster than that."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = address.split(":")

    def pump(source: socket.socket, target: socket.socket) -> None:
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        free_at = 0.0
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                free_at = max(free_at, time.monotonic() - 0.005) + len(data) / bytes_per_second
                time.sleep(max(0, free_at - time.monotonic()))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def accept() -> None:
        while True:
            client, _ = listener.accept()
            server = socket.create_connection((host, int(port)))
            for ends in ((client, server), (server, client)):
                threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"127.0.0.1:{listener.getsockname()[1]}"


def refresh_memory(size: int) -> None:
    """Touches and frees memory: in a virtual machine, the first touch of idle memory is slow."""
    with mmap.mmap(-1, size + (64 << 20), mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::4096] = bytes(len(range(0, len(memory), 4096)))


def files_of(checkpoint: Path) -> list[Path]:
    return (
        sorted(filter(Path.is_file, checkpoint.iterdir())) if checkpoint.is_dir() else [checkpoint]
    )


def size_of(checkpoint: Path) -> int:
    return sum(path.stat().st_size for path in files_of(checkpoint))


def bytes_in_page_cache(checkpoint: Path) -> int:
    command = ["fincore", "--bytes", "--noheadings", "--output=RES", *files_of(checkpoint)]
    return sum(map(int, subprocess.check_output(command).split()))


def drop_from_page_cache(checkpoint: Path) -> None:
    """Returns once no page is left. One that is still mapped or being read takes another try."""

    def drop() -> bool:
        for path in files_of(checkpoint):
            with path.open("rb") as file:
                with contextlib.suppress(OSError):  # A read-only mount has nothing to write.
                    os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return bytes_in_page_cache(checkpoint) == 0

    wait_until(drop)


def bring_into_page_cache(checkpoint: Path) -> None:
    for path in files_of(checkpoint):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory[::4096]


def proportional_bytes(pid: int) -> int:
    """The PSS of a process and its children, but for files, which the page cache has anyway."""
    fields = dict(
        line.split()[:2] for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    )
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    own = (int(fields["Pss_Anon:"]) + int(fields["Pss_Shmem:"])) << 10
    return own + sum(proportional_bytes(int(child)) for child in children)
