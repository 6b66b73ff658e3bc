"""ATen's ops in Snell's terms. This package is not a stable interface."""

from snell.aten import (  # noqa: F401 - They fill the table.
    attention,
    creation,
    elementwise,
    indexing,
    interpolation,
    layers,
    reductions,
    transformer,
    views,
    windows,
)
from snell.aten.decomposition import decompositions
from snell.aten.overflow import overflow_in
from snell.aten.table import DTYPES, TABLE, Context, Unsupported, lower

__all__ = ["DTYPES", "TABLE", "Context", "Unsupported", "decompositions", "lower", "overflow_in"]
