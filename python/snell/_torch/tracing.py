"""What Snell changes in PyTorch while a graph is traced, and puts back for other backends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.fx.node import _side_effectful_functions

from snell._torch.attention import COMPOSITE, UNFUSED, in_place_of_unfused
from snell.aten.decomposition import multilabel_margin_loss

aten = torch.ops.aten
MULTILABEL = aten.multilabel_margin_loss_forward.default

#: Ops that only raise an error. PyTorch would remove them, since nothing uses their results.
CHECKS = {aten._assert_async.default, aten._linalg_check_errors.default}


def _one_hot(ids: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """As a scatter, which checks its indices. PyTorch 2.11 traces a comparison, which does not."""
    if isinstance(num_classes, int) and num_classes == -1:
        return aten.one_hot.default._op_dk(COMPOSITE, ids, num_classes)  # type: ignore[no-any-return]
    return ids.new_zeros((*ids.shape, num_classes)).scatter(-1, ids.unsqueeze(-1), 1)


@contextmanager
def _traced_as(op: OpOverload, key: DispatchKey, function: Callable[..., Any]) -> Iterator[None]:
    """For an op that PyTorch takes apart before it consults a backend's decompositions."""
    kernels = dict(op.py_kernels)
    op.py_kernels[key] = function
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()


@contextmanager
def tracing_for_snell() -> Iterator[None]:
    added = CHECKS - _side_effectful_functions
    _side_effectful_functions.update(added)
    try:
        with (
            _traced_as(UNFUSED, COMPOSITE, in_place_of_unfused),
            _traced_as(aten.one_hot.default, COMPOSITE, _one_hot),
            _traced_as(MULTILABEL, DispatchKey.Autograd, multilabel_margin_loss),
        ):
            yield
    finally:
        _side_effectful_functions.difference_update(added)
