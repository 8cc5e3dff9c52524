"""The checkpoints, daemons and interpreters that the cases share."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import hf_hub_download

from .launch import (
    BUILD,
    Daemon,
    Start,
    Zygote,
    bring_into_page_cache,
    cpp,
    drop_from_page_cache,
    finished,
)
from .race import Entrant, Results

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Stage:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.stack = stack
        self.results = Results()
        self.folder = BUILD / "bench"
        self.folder.mkdir(exist_ok=True)
        self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.python = Zygote(stack, self.scratch / "python")
        self.huge_python = Zygote(stack, self.scratch / "huge", THP_MEM_ALLOC_ENABLE="1")
        roots = [self.folder, self.scratch]
        self.daemon = Daemon(stack, self.scratch / "plain", *roots)
        self.direct = Daemon(stack, self.scratch / "direct", *(f"--direct={r}" for r in roots))
        self.small_pages = Daemon(stack, self.scratch / "small", *roots, huge_pages=False)
        self.tiny = self.model("tiny")

    def model(self, kind: str) -> Path:
        """A checkpoint, which is written on first use and kept for later runs.

        It is dropped from the page cache, where earlier readers may have left it in small pages.
        """
        path = self.folder / f"{kind}.safetensors"
        if not path.exists():
            partial = path.with_suffix(".partial")
            if kind == "real":
                shutil.copyfile(hf_hub_download(REAL_MODEL, "model.safetensors"), partial)
            else:
                with finished(cpp("write", kind, partial)):
                    pass
            partial.rename(path)
        self.forget()
        drop_from_page_cache(path)
        return path

    def forget(self) -> None:
        for daemon in (self.daemon, self.direct, self.small_pages):
            daemon.forget()

    def reset(self, path: Path) -> None:
        """No daemon knows anything, and the file is in the page cache."""
        self.forget()
        bring_into_page_cache(path)

    def loaders(self, endpoint: str, path: Path, dtype: str, mode: str) -> dict[str, Start]:
        arguments = (endpoint, path, dtype, mode)
        return {
            "C++": cpp("load", *arguments),
            "Python": self.python("load", *arguments, rehearsal=(endpoint, self.tiny, dtype, mode)),
        }

    def ours(
        self,
        name: str,
        endpoint: str,
        path: Path,
        dtype: str,
        prepare: Callable[[], object],
        mode: str = "batch",
        workers: int = 1,
        builds: bool = True,
    ) -> dict[str, Entrant]:
        """A load from each interface. `builds` says whether it takes fresh memory."""
        values = mode if mode in ("rows", "columns") else dtype
        needs = path.stat().st_size * (2 if values == "f32" else 1) if builds else 0
        return {
            f"{name}/{interface}": Entrant(start, prepare, workers, values, needs)
            for interface, start in self.loaders(endpoint, path, dtype, mode).items()
        }

    def peer(
        self,
        name: str,
        job: str,
        path: Path,
        *arguments: object,
        values: str | None = "f32",
        workers: int = 1,
        optional: bool = False,
        rehearse: bool = True,
    ) -> dict[str, Entrant]:
        """A peer by default, and with PyTorch's huge pages."""
        rehearsal = (self.tiny, *arguments) if rehearse else None
        return {
            f"{name}/{setting}": Entrant(
                zygote(job, path, *arguments, rehearsal=rehearsal),
                lambda: self.reset(path),
                workers,
                values,
                path.stat().st_size * (2 if values == "f32" else 1) * workers,
                optional,
            )
            for setting, zygote in (("default", self.python), ("huge pages", self.huge_python))
        }
