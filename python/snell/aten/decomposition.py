"""Which of PyTorch's own decompositions run before the table is consulted."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._ops import OperatorBase

from snell.aten.table import TABLE

#: Those that PyTorch leaves out of its core set, and that are as good as a lowering would be.
BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional _native_batch_norm_legit _native_batch_norm_legit_functional
    batch_norm_backward dist grid_sampler_2d ldexp narrow_copy native_batch_norm permute_copy
    tril_indices triu_indices unbind_copy view_copy
"""


@cache
def decompositions() -> dict[OperatorBase, Callable[..., Any]]:
    packets = [getattr(torch.ops.aten, name) for name in BEYOND_CORE.split()]
    known = _core_aten_decompositions_post_autograd() | get_decompositions(packets)
    return {op: function for op, function in known.items() if op not in TABLE}
