"""The results as a table in Markdown and a chart in SVG."""

import math
from dataclasses import replace
from html import escape

from .race import Row

INTERFACES = ("C++", "Python")

_PRETRAINED = ("real", "mixtral", "qwen3_moe")

#: The case, model and rival of each row in docs/performance.md.
PUBLISHED = [
    ("First worker, f32", "real", "safetensors + .float(), default"),
    ("First worker, f32", "llama", "safetensors + .float(), default"),
    ("First worker, f32", "llama", "safetensors + .float(), huge pages"),
    ("First worker, f32", "llama", "Run:ai's streamer"),
    ("Later worker, f32", "llama", "safetensors + .float()"),
    ("Later worker, f32", "llama", "vineyard"),
    ("Four workers at once, f32", "llama", "safetensors + .float()"),
    *(("First worker, from_pretrained, f32", model, "transformers") for model in _PRETRAINED),
    *(("Later worker, from_pretrained, f32", model, "transformers") for model in _PRETRAINED),
    ("First worker, from_pretrained, stored dtype", "real", "transformers"),
    ("Later worker, from_pretrained, stored dtype", "real", "transformers"),
    ("Later worker, load_state_dict, f32", "llama", "load_file"),
    ("Later worker, load_state_dict, f32", "llama", "torch.load"),
    ("share, of weights that are new", "llama", "5 GB a second"),
    ("share, of weights that the daemon has", "llama", "5 GB a second"),
    ("First worker, stored dtype", "llama", "load_file"),
    ("Later worker, stored dtype", "llama", "load_file"),
    ("No huge pages, first worker", "llama", "safetensors + .float(), default"),
    ("Each tensor through safe_open", "small", "safetensors' safe_open"),
    ("First worker, f32, from GGUF in Q4_0", "real", "gguf.dequantize"),
    *(
        (f"First worker, bf16, from {scheme}", "real", rival)
        for scheme in ("FP8", "packed int4", "AWQ")
        for rival in ("the scheme's library", "tensord, from the bf16 file")
    ),
    ("Cold SSD, stored dtype", "llama", "load_file"),
    ("Hard disk, f32", "llama", "safetensors + .float()"),
    ("Network mount, f32", "sharded", "safetensors + .float()"),
    ("Network mount, f32", "sharded", "Run:ai's streamer"),
    ("Network mount, f32, four ranks", "sharded", "Run:ai's streamer"),
    ("gRPC, stored dtype", "llama", "Flight"),
    ("Memory of eight workers, f32", "llama", "safetensors + .float(), twice that of four"),
    ("Memory of eight workers, f32", "llama", "load, then fork"),
    ("Peak memory of four workers in from_pretrained, f32", "mixtral", "the model"),
    *(
        (f"Slowest warm get, during {what}", "crowd", "5 ms")
        for what in ("other warm gets", "scrapes", "refusals", "evictions")
    ),
    *((f"Idle daemon, {way}", "1,000 files", "0.5%") for way in ("local", "over gRPC")),
    ("Restart, adopting 5,000 segments", "crowd", "1 s"),
]


def published(rows: list[Row]) -> list[Row]:
    """The rows of PUBLISHED, without their targets."""
    found = {(row.case, row.model, row.rival): replace(row, target=None) for row in rows}
    if missing := [" | ".join(key) for key in PUBLISHED if key not in found]:
        raise SystemExit("\n".join(["Nothing was written. Measure these rows first:", *missing]))
    return [found[key] for key in PUBLISHED]


def _amount(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:.2f} {unit}"
    scale, name = (1e6, "µs") if value < 1e-3 else (1e3, "ms") if value < 0.9995 else (1, "s")
    return f"{value * scale:.3g} {name}"


def _ratio(row: Row, interface: str) -> str:
    ratio = row.theirs / row.ours[interface]
    if row.unit == "%":  # Of these, more is better.
        ratio = 1 / ratio
    text = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
    return f"**{text}, missed**" if row.target and ratio < row.target else text


def table(rows: list[Row]) -> str:
    """It has a column of targets if any row has one."""
    lines = [["Case", "Model", "Rival or limit", "Its figure", *INTERFACES, "Target"], ["---"] * 7]
    for row in rows:
        ours = [
            f"{_amount(row.ours[name], row.unit)} ({_ratio(row, name)})" if name in row.ours else ""
            for name in INTERFACES
        ]
        target = f"{row.target:.2g}x" if row.target else ""
        theirs = _amount(row.theirs, row.unit)
        lines.append([row.case, row.model, row.rival, theirs, *ours, target])
    columns = 7 if any(row.target for row in rows) else 6
    return "".join(f"| {' | '.join(cells[:columns])} |\n" for cells in lines)


def chart(rows: list[Row]) -> str:
    """How many times faster than its rival each timed row is, on a logarithmic scale."""
    rows = [row for row in rows if row.unit == "s" and row.model != "crowd"]
    middle, top, step = 640, 50, 26
    height = top + step * len(rows) + 10

    def x(ratio: float) -> float:
        return middle + 110 * math.log10(max(ratio, 0.05))

    def text(at: float, y: float, words: str, anchor: str = "start", fill: str = "#222") -> str:
        place = f'x="{at:.0f}" y="{y}" text-anchor="{anchor}" fill="{fill}"'
        return f"<text {place}>{escape(words)}</text>"

    def box(left: float, y: float, width: float, depth: float, fill: str) -> str:
        return f'<rect x="{left:.0f}" y="{y}" width="{width:.0f}" height="{depth}" fill="{fill}"/>'

    colours = dict(zip(INTERFACES, ("#1f5fa8", "#d98a1f"), strict=True))
    parts = [box(0, 0, 880, height, "#fff")]
    parts.append(text(10, 20, "tensord's speed as a multiple of each rival's"))
    parts += [text(740 + 50 * i, 20, name, fill=colours[name]) for i, name in enumerate(INTERFACES)]
    for ratio in (0.1, 1, 10, 100):
        parts.append(box(x(ratio), top - 4, 1, height - top, "#ccc"))
        parts.append(text(x(ratio), top - 8, f"{ratio:g}x", "middle"))
    for number, row in enumerate(rows):
        y = top + step * number
        parts.append(text(10, y + 14, f"{row.case} ({row.model}), against {row.rival}"))
        for place, name in enumerate(INTERFACES):
            if name in row.ours:
                left, right = sorted((middle, x(row.theirs / row.ours[name])))
                parts.append(box(left, y + 2 + 9 * place, max(right - left, 1), 8, colours[name]))
    size = f'width="880" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
