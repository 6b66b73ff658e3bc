"""ATen's ops in Snell's terms. This package is not a stable interface."""

from snell.aten import attention, basic  # noqa: F401 - They fill the table.
from snell.aten.decomposition import decompositions
from snell.aten.table import DTYPES, TABLE, Context, Unsupported, lower

__all__ = ["DTYPES", "TABLE", "Context", "Unsupported", "decompositions", "lower"]
