"""Snell, a search-based compiler for deep learning.

`torch.compile(model, backend="snell")` needs no import. This package holds the backend's reports,
`export`, and the graph API, whose ops take PyTorch's names and meanings.
"""

from snell._core import *  # noqa: F403
from snell._core import _VERSION
from snell._export import export as export
from snell._reports import Report as Report
from snell._reports import reports as reports

__version__ = _VERSION
