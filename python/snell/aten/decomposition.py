"""Which of PyTorch's own decompositions run before the table is consulted."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._ops import OperatorBase

from snell.aten.table import TABLE

aten = torch.ops.aten

BEYOND_CORE = [
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten.native_batch_norm,
    aten.native_group_norm,
]


@cache
def decompositions() -> dict[OperatorBase, Callable[..., Any]]:
    known = _core_aten_decompositions_post_autograd() | get_decompositions(BEYOND_CORE)
    return {op: function for op, function in known.items() if op not in TABLE}
