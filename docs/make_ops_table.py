"""Rewrites the table in ops.md from the backend's own."""

from itertools import groupby
from pathlib import Path

from snell.aten import TABLE
from snell.aten.decomposition import BEYOND_CORE

PAGE = Path(__file__).with_name("ops.md")
MARK = "<!-- The rest is written by make_ops_table.py. -->\n"


def table() -> str:
    lowered = {op.overloadpacket.__name__ for op in TABLE if op.namespace == "aten"}
    names = sorted({*lowered, *BEYOND_CORE.split()}, key=lambda name: (name.strip("_"), name))
    rows = groupby(names, lambda name: name.strip("_")[0])
    lines = [f"| {letter} | `{' '.join(group)}` |\n" for letter, group in rows]
    return "\n| | ATen ops |\n|---|---|\n" + "".join(lines)


def page() -> str:
    return PAGE.read_text().partition(MARK)[0] + MARK + table()


if __name__ == "__main__":
    PAGE.write_text(page())
