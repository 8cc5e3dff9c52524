"""What the cases share: the checkpoints, the builds under test, and the table that they fill."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from huggingface_hub import hf_hub_download

from .builds import Build, size_as
from .launch import (
    BUILD,
    REPOSITORY,
    Zygote,
    bring_into_page_cache,
    cpp,
    drop_from_page_cache,
    run_once,
)
from .race import OTHER, Entrant, Entrants, Results, Row

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The models that are another one, saved in so many shards.
SHARDED = {"sharded": ("llama", 30), "scattered": ("tenfold", 300)}
#: The models whose turns take long, and which get fewer.
SLOW = ("small", "tenfold", "large")
SIMULATOR = REPOSITORY.parent / "shared/slowdisk/mount"

T = TypeVar("T")


class Stage:
    def __init__(self, stack: contextlib.ExitStack, rounds: int | None, other: Path | None) -> None:
        """With `other`, the folder of another build, that build takes the place of the rivals."""
        self._stack, self._rounds, self._model = stack, rounds, ""
        self.results = Results()
        self.folder = BUILD / "bench"
        self.folder.mkdir(exist_ok=True)
        self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.tiny = self.folder / "tiny.safetensors"
        roots = [self.folder, self.scratch]
        self._build = Build(stack, BUILD, roots, self.tiny)
        self.other = Build(stack, other, roots, self.tiny) if other else None
        self.python = self._build.python
        self.huge_python = Zygote(stack, BUILD, self.scratch / "huge", THP_MEM_ALLOC_ENABLE="1")
        self.model("tiny")

    def begin(self, model: str) -> Results:
        """Starts the results of one case on one model."""
        self._model, self.results = model, Results()
        return self.results

    def model(self, kind: str) -> Path:
        """A checkpoint, which is written on first use and kept for later runs.

        It is dropped from the page cache, where earlier readers may have left it in small pages.
        """
        path = self.folder / (kind if kind in SHARDED else f"{kind}.safetensors")
        if not path.exists():
            partial = path.with_suffix(".partial")
            if kind == "real":
                shutil.copyfile(hf_hub_download(REAL_MODEL, "model.safetensors"), partial)
            elif kind in SHARDED:
                whole, count = SHARDED[kind]
                run_once(self.python("split", self.model(whole), count, partial))
            else:
                run_once(cpp("write", kind, partial))
            partial.rename(path)
        self.chill(path)
        return path

    def mount_point(self) -> Path:
        """A new folder under the daemons' roots, which is unmounted at the end."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        self._stack.callback(subprocess.run, ["fusermount3", "-uz", folder])
        return folder

    def simulated(self, source: Path, network: bool) -> tuple[Path, Callable[[], None]]:
        """A checkpoint as a simulated hard disk or network mount shows it, and what makes it cold.

        The simulator reads from the page cache, so that only its own delays count.
        """
        mount = self.mount_point()
        subprocess.run([SIMULATOR, self.folder, mount, *["network"] * network], check=True)
        path = mount / source.name

        def chill() -> None:
            self.chill(path)
            bring_into_page_cache(source)

        return path, chill

    def forget(self) -> None:
        self._build.forget()
        if self.other:
            self.other.forget()

    def reset(self, path: Path) -> None:
        """No daemon knows anything, and the checkpoint is in the page cache."""
        self.forget()
        bring_into_page_cache(path)

    def chill(self, path: Path) -> None:
        """No daemon knows anything, and none of the checkpoint is in the page cache."""
        self.forget()
        drop_from_page_cache(path)

    def peer(
        self,
        name: str,
        job: str,
        path: Path,
        *arguments: object,
        values: str = "f32",
        workers: int = 1,
        optional: bool = False,
        rehearse: bool = True,
        tiny: Path | None = None,
    ) -> Entrants:
        """A peer on a cached checkpoint, by default and with PyTorch's huge pages.

        It rehearses on `tiny`, which by default is the model of that name.
        """
        rehearsal = (tiny or self.tiny, *arguments) if rehearse else None
        return {
            f"{name}/{setting}": Entrant(
                [zygote(job, path, *arguments, rehearsal=rehearsal)] * workers,
                lambda: self.reset(path),
                values,
                size_as(values, path) * workers,
                optional,
            )
            for setting, zygote in (("default", self.python), ("huge pages", self.huge_python))
        }

    def of_each_build(self, make: Callable[[Build], dict[str, T]]) -> dict[str, T]:
        """What `make` gives for this build, each item followed by the other build's."""
        ours = make(self._build)
        if not self.other:
            return ours
        others = make(self.other)
        pairs = (((name, ours[name]), (OTHER + name, others[name])) for name in ours)
        return dict(item for pair in pairs for item in pair)

    def race(
        self, ours: Callable[[Build], Entrants], rivals: Entrants, rounds: int | None = None
    ) -> dict[str, float]:
        """Each entrant's time. Ours are called "NAME/INTERFACE"."""
        entrants = {
            # An older build's C++ worker may lack a job.
            name: replace(entrant, optional=True) if name.startswith(OTHER) else entrant
            for name, entrant in self.of_each_build(ours).items()
        }
        rounds = self._rounds or rounds or (3 if self._model in SLOW else 5)
        return self.results.race(entrants if self.other else entrants | rivals, rounds)

    def add(
        self,
        figures: Mapping[str, float],
        case: str,
        ours: str,
        rival: str,
        target: float | None = None,
        unit: str = "s",
    ) -> None:
        """A row of the figures called "`ours`/INTERFACE" against the best called "`rival`..."."""
        mine = {k.split("/")[1]: v for k, v in figures.items() if k.startswith(f"{ours}/")}
        theirs = [v for k, v in figures.items() if rival in (k, k.split("/")[0])]
        rows = self.results.rows
        if self.other:
            for interface, figure in mine.items():
                if others := figures.get(f"{OTHER}{ours}/{interface}"):
                    row = Row(
                        case,
                        self._model,
                        {interface: figure},
                        OTHER + interface,
                        others,
                        None,
                        unit,
                    )
                    if row not in rows:
                        rows.append(row)
        elif mine and theirs:
            name = rival.replace("/", ", ")
            rows.append(Row(case, self._model, mine, name, min(theirs), target, unit))
