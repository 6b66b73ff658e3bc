"""What pip installs with the package's extras."""

from pathlib import Path

import pytest
from packaging.requirements import Requirement

tomllib = pytest.importorskip("tomllib")


def test_the_cuda_extra_brings_nvrtc_for_both_kinds_of_driver():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    wanted = [Requirement(text) for text in project["optional-dependencies"]["cuda"]]
    versions = {each.name: each.specifier for each in wanted if not each.marker}
    assert "12.9" in versions["nvidia-cuda-nvrtc-cu12"]
    assert "13.0" in versions["nvidia-cuda-nvrtc"] and "14.0" not in versions["nvidia-cuda-nvrtc"]
