"""The manual's table of ATen ops is the backend's own."""

import runpy
from pathlib import Path


def test_the_table_is_current() -> None:
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs/make_ops_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run docs/make_ops_table.py"
