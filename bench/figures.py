"""Draws the charts of the docs: the speeds from the tables of docs/performance.md, and the search's
curves from what snell-replay prints.

    python bench/figures.py speed > docs/speed.svg
    build/snell-replay bench/data/replay-cpu.tsv | python bench/figures.py search > docs/search.svg
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs/performance.md"
SECTIONS = {
    "Kernels on the GPU": "H200: kernels, against cuBLAS, cuDNN, Inductor or FlexAttention",
    "Models through `torch.compile`": "H200: models, against Inductor with CUDA graphs",
    "Beside llama.cpp on the CPU": "Two EPYC cores: against llama.cpp built for the machine",
}
COLOURS = {"Snell": "#2f7bd0", "PUCT": "#d08a2f", "random": "#888"}


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f"<text x='{x:.0f}' y='{y:.0f}' {style}>{escape(words)}</text>"


def picture(width: int, height: float, parts: list[str]) -> str:
    size = f"width='{width}' height='{height:.0f}'"
    head = (
        f"<svg xmlns='http://www.w3.org/2000/svg' {size} font-family='sans-serif' font-size='12'>"
    )
    return "\n".join([head, f"<rect {size} fill='white'/>", *parts, "</svg>"])


def speeds(section: str) -> Iterator[tuple[str, float]]:
    """From the section's first table."""
    body = PAGE.read_text(encoding="utf-8").split(f"## {section}\n")[1]
    table = body[body.index("\n| ") :].split("\n\n")[0].strip()
    head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    for row in rows:
        yield row[1], float(row[head.index("speed")].removesuffix("×"))


def speed_chart() -> str:
    left, unit, y = 260, 110, 0
    parts = []
    for section, title in SECTIONS.items():
        y += 28
        parts.append(text(8, y, title, "font-weight='bold'"))
        top = y + 6
        for name, speed in speeds(section):
            y += 17
            bar = f"x='{left}' y='{y - 10}' width='{speed * unit:.0f}' height='12'"
            parts += [
                text(left - 8, y, name, "text-anchor='end'"),
                f"<rect {bar} fill='{COLOURS['Snell']}'/>",
                text(left + max(speed, 1) * unit + 6, y, f"{speed:.2f}×"),
            ]
        parts.append(f"<path d='M{left + unit} {top}V{y + 4}' stroke='black'/>")
    parts.append(text(left + unit, y + 18, "the peer's speed", "text-anchor='middle'"))
    return picture(700, y + 28, parts)


def search_chart(problems: dict[str, dict[str, list[float]]]) -> str:
    width, height, top = 190, 150, 50
    most = max(curve[0] for curves in problems.values() for curve in curves.values())
    ceiling = max(math.ceil(most * 10), 11) / 10

    def level(value: float) -> float:
        return top + height * (ceiling - value) / (ceiling - 1)

    parts = [text(8, 16, "time of the best so far, over the best known")]
    for i, (way, colour) in enumerate(COLOURS.items()):
        parts.append(text(480 + 70 * i, 16, way, f"fill='{colour}' font-weight='bold'"))
    for value in (1, (1 + ceiling) / 2, ceiling):
        parts.append(text(8, level(value) + 4, f"{value:.2f}"))
        parts.append(f"<path d='M45 {level(value):.0f}H690' stroke='#ddd'/>")
    for i, (name, curves) in enumerate(problems.items()):
        left, count = 50 + 220 * i, len(curves["Snell"])
        parts.append(text(left, top - 8, name, "font-weight='bold'"))
        parts.append(text(left, top + height + 18, f"1 to {count} measurements"))
        for way, curve in curves.items():
            points = (f"{left + width * k / count:.0f},{level(v):.1f}" for k, v in enumerate(curve))
            style = f"fill='none' stroke-width='2' stroke='{COLOURS[way]}'"
            parts.append(f"<polyline {style} points='{' '.join(points)}'/>")
    return picture(700, top + height + 28, parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", choices=["speed", "search"])
    is_speed = parser.parse_args().chart == "speed"
    print(speed_chart() if is_speed else search_chart(json.load(sys.stdin)))
