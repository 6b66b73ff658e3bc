"""What a user does first, against an installed package."""

import importlib
import sys
from pathlib import Path

import torch

model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Softmax(-1))
x = torch.randn(8, 64)
with torch.no_grad():
    compiled = torch.compile(model, backend="snell", options={"search_seconds": 3})
    torch.testing.assert_close(compiled(x), model(x))

# Only now, so that PyTorch has had to find the backend by its entry point.
snell = importlib.import_module("snell")
package = Path(snell.__path__[0])
assert package.is_relative_to(sys.prefix)
assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
assert any(kernel.measured_seconds for kernel in snell.reports()[0].kernels), "no worker was found"
