"""A daemon with very many segments, holders or open checkpoints, against fixed marks."""

import subprocess

from ..launch import BUILD
from ..race import Row
from ..stage import Stage


def _figures(job: str) -> list[tuple[str, float]]:
    output = subprocess.check_output([BUILD / "bin/tensord-crowd", job], text=True)
    return [(name, float(value)) for name, value in (x.split("\t") for x in output.splitlines())]


def busy(stage: Stage, model: str) -> None:
    stage.results.rows += [
        Row(f"Slowest warm get, during {name}", model, {"C++": seconds}, "5 ms", 5e-3, 1)
        for name, seconds in _figures("busy")
    ]


def idle(stage: Stage, model: str) -> None:
    stage.results.rows += [
        Row(f"Idle daemon, {name}", model, {"C++": percent}, "0.5%", 0.5, 1, "% of a core")
        for name, percent in _figures("idle")
    ]


def adoption(stage: Stage, model: str) -> None:
    stage.results.rows += [
        Row(f"Restart, adopting {name}", model, {"C++": seconds}, "1 s", 1, 1)
        for name, seconds in _figures("adopt")
    ]
