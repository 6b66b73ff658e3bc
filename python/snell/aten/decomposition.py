"""Which of PyTorch's own decompositions run before the table is consulted."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._ops import OperatorBase
from torch.fx.experimental.symbolic_shapes import statically_known_true

from snell.aten.table import LONGEST_SORT, TABLE

aten = torch.ops.aten

#: Those that PyTorch leaves out of its core set, and that are as good as a lowering would be.
BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional _native_batch_norm_legit _native_batch_norm_legit_functional
    batch_norm_backward dist grid_sampler_2d ldexp narrow_copy native_batch_norm permute_copy
    tril_indices triu_indices unbind_copy view_copy
"""


def _bound(size: Any) -> Any:
    """Leaves a sorting op as it is, under guards that give its axis an upper bound.

    The passes of a sort are laid out for that bound. It is 8 to 16 times the first size, so that
    few calls compile again. Where several symbols make the size, each may grow 4 to 8 times.
    """
    hinted = isinstance(size, torch.SymInt) and size.node.has_hint()
    if hinted and not statically_known_true(size <= LONGEST_SORT):
        environment, symbols = size.node.shape_env, size.node.expr.free_symbols
        room = 8 if len(symbols) == 1 else 4
        for symbol in sorted(symbols, key=str):
            first = int(environment.backed_var_to_val[symbol])
            environment.evaluate_expr(symbol <= room << first.bit_length())
    return NotImplemented


def _bounds_axis(place: int | None) -> Callable[..., Any]:
    """`place` is that of the axis among the arguments after the tensor."""

    def guard(x: torch.Tensor, *args: Any, dim: int = -1, **_: Any) -> Any:
        axis = args[place] if place is not None and place < len(args) else dim
        return _bound(x.size(axis) if x.dim() > 0 else 1)

    return guard


SORTS = {
    aten.sort.default: _bounds_axis(0),
    aten.sort.stable: _bounds_axis(None),
    aten.topk.default: _bounds_axis(1),
    aten.kthvalue.default: _bounds_axis(1),
    aten.median.dim: _bounds_axis(0),
    aten.nanmedian.dim: _bounds_axis(0),
    aten.mode.default: _bounds_axis(0),
    aten.median.default: lambda x: _bound(x.numel()),
    aten.nanmedian.default: lambda x: _bound(x.numel()),
}


def _only_for_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(*args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
        if dtype is not None and not dtype.is_floating_point:
            return NotImplemented
        return function(*args, dtype=dtype, **kwargs)

    return decompose


@cache
def decompositions() -> dict[OperatorBase, Callable[..., Any]]:
    packets = [getattr(aten, name) for name in BEYOND_CORE.split()]
    known = _core_aten_decompositions_post_autograd() | get_decompositions(packets)
    # These would truncate to other integers than eager's.
    for op, function in get_decompositions([aten.linspace, aten.logspace]).items():
        known[op] = _only_for_floats(function)
    return {op: function for op, function in known.items() if op not in TABLE} | SORTS
