import os

import pytest
import torch
from support import BUILD

# The C++ tests keep their kernels in the same place.
os.environ.setdefault("SNELL_CACHE_DIR", str(BUILD / "test-cache"))


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)
