"""One checkout's build of tensord: its daemons, and the workers that load through them."""

import contextlib
import tempfile
from pathlib import Path

from .launch import Daemon, Start, Zygote, cpp, run_once, size_of
from .race import Entrant, Entrants, Prepare

#: How tensor parallelism cuts a Llama, as GLOB=DIM. The first match applies, and norms stay whole.
TENSOR_PARALLEL = ["*.o_proj.*=1", "*.down_proj.*=1", "*_proj.*=0", "*embed*=0", "lm_head.*=0"]


def rank_arguments(ranks: int) -> list[list[object]]:
    """What the jobs `load_rank` and `runai_rank` take after the dtype, for each rank."""
    return [[rank, ranks, *TENSOR_PARALLEL] for rank in range(ranks)]


def size_as(dtype: str, checkpoint: Path) -> int:
    """The size of a bf16 checkpoint once it is loaded as "f32" or as "stored"."""
    return size_of(checkpoint) * (2 if dtype == "f32" else 1)


class Build:
    def __init__(
        self, stack: contextlib.ExitStack, folder: Path, roots: list[Path], tiny: Path
    ) -> None:
        self._folder, self._tiny = folder, tiny
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.python = Zygote(stack, folder, sockets / "python")
        self.daemon = Daemon(stack, folder, sockets / "plain", *roots)
        self.direct = Daemon(stack, folder, sockets / "direct", *(f"--direct={r}" for r in roots))
        self.small_pages = Daemon(stack, folder, sockets / "small", *roots, huge_pages=False)

    def forget(self) -> None:
        for daemon in (self.daemon, self.direct, self.small_pages):
            daemon.forget()

    def cpp(self, *words: object) -> Start:
        return cpp(*words, build=self._folder)

    def listers(self, path: Path) -> dict[str, Start]:
        """Workers that open a checkpoint and list its tensors, by interface."""
        local = self.daemon.local
        return {
            "C++": self.cpp("list", local, path),
            "Python": self.python("list_names", local, path, rehearsal=[local, self._tiny]),
        }

    def loaders(self, job: str, endpoint: str, path: Path, *rest: object) -> dict[str, Start]:
        """Workers for a job that both interfaces have, by interface."""
        return {
            "C++": self.cpp(job.replace("_", "-"), endpoint, path, *rest),
            "Python": self.python(
                job, endpoint, path, *rest, rehearsal=(endpoint, self._tiny, *rest)
            ),
        }

    def loads(
        self,
        name: str,
        endpoint: str,
        path: Path,
        dtype: str,
        prepare: Prepare,
        mode: str = "batch",
        workers: int = 1,
        needs: int | None = None,
        later: bool = False,
    ) -> Entrants:
        """A load from each interface.

        Args:
            mode: One of the job `load`, or "sorted", or "ranks" for a shard in each worker.
            needs: The fresh memory that it takes. By default, one copy.
            later: Whether another worker has loaded the same, and gone.
        """
        if mode == "ranks":
            job, arguments = "load_rank", rank_arguments(workers)
        elif mode == "sorted":
            job, arguments = "load_sorted", [[]] * workers
        else:
            job, arguments = "load", [[mode]] * workers
        loaders = [self.loaders(job, endpoint, path, dtype, *each) for each in arguments]
        values = f"{dtype} {mode}" if mode in ("rows", "columns", "ranks") else dtype
        if needs is None:
            needs = 0 if later else size_as(dtype, path)

        def before() -> None:
            prepare()
            if later:
                run_once(loaders[0]["C++"])

        return {
            f"{name}/{interface}": Entrant(
                [each[interface] for each in loaders], before, values, needs
            )
            for interface in loaders[0]
        }

    def tensorctl(self, name: str, prepare: Prepare, needs: int, *words: object) -> Entrants:
        start = self.python("command", *self.daemon.tensorctl, *words)
        return {f"{name}/C++": Entrant([start], prepare, needs=needs)}
