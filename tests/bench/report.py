"""The results as a table in Markdown and a chart in SVG."""

import math
from html import escape

from .race import Results, Row

INTERFACES = ("C++", "Python")


def _amount(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:.2f} {unit}"
    scale, name = (1e6, "µs") if value < 1e-3 else (1e3, "ms") if value < 0.9995 else (1, "s")
    return f"{value * scale:.3g} {name}"


def _ratio(row: Row, interface: str) -> str:
    ratio = row.theirs / row.ours[interface]
    text = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
    return f"**{text}, missed**" if row.target and ratio < row.target else text


def table(results: Results) -> str:
    lines = ["| Case | Model | Rival or limit | Its figure | C++ | Python | Target |"]
    lines.append("|---" * 7 + "|")
    for row in results.rows:
        ours = [
            f"{_amount(row.ours[name], row.unit)} ({_ratio(row, name)})" if name in row.ours else ""
            for name in INTERFACES
        ]
        target = f"{row.target:.2g}x" if row.target else ""
        cells = [row.case, row.model, row.rival, _amount(row.theirs, row.unit), *ours, target]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", *dict.fromkeys(results.notes)]) + "\n"


def chart(results: Results, model: str) -> str:
    """How many times faster than its rival each row of one model is, on a logarithmic scale."""
    rows = [row for row in results.rows if row.model == model and row.unit == "s"]
    middle, top, step = 610, 50, 26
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
    parts.append(
        text(10, 20, f"Speed against the rival, on the model '{model}'. | marks the target.")
    )
    parts += [text(740 + 50 * i, 20, name, fill=colours[name]) for i, name in enumerate(INTERFACES)]
    for ratio in (0.1, 1, 10, 100):
        parts.append(box(x(ratio), top - 4, 1, height - top, "#ccc"))
        parts.append(text(x(ratio), top - 8, f"{ratio:g}x", "middle"))
    for number, row in enumerate(rows):
        y = top + step * number
        parts.append(text(10, y + 14, f"{row.case}, against {row.rival}"))
        for place, name in enumerate(INTERFACES):
            left, right = sorted((middle, x(row.theirs / row.ours[name])))
            parts.append(box(left, y + 2 + 9 * place, max(right - left, 1), 8, colours[name]))
        if row.target:
            parts.append(box(x(row.target) - 1, y, 2, 21, "#222"))
    size = f'width="880" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
