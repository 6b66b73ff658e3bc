"""What Snell changes in PyTorch while a graph is traced, and puts back for other backends."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch.fx.node import _side_effectful_functions

from snell._torch.attention import COMPOSITE, UNFUSED, in_place_of_unfused
from snell.aten.decomposition import multilabel_margin_loss
from snell.aten.interpolation import RESIZERS

aten = torch.ops.aten
Kernel = Callable[..., Any]
MULTILABEL = aten.multilabel_margin_loss_forward.default

#: Ops that only raise an error. PyTorch would remove them, since nothing uses their results.
CHECKS = {aten._assert_async.default, aten._linalg_check_errors.default}


def _one_hot(ids: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """As a scatter, which checks its indices. PyTorch 2.11 traces a comparison, which does not."""
    if isinstance(num_classes, int) and num_classes == -1:
        return aten.one_hot.default._op_dk(COMPOSITE, ids, num_classes)  # type: ignore[no-any-return]
    return ids.new_zeros((*ids.shape, num_classes)).scatter(-1, ids.unsqueeze(-1), 1)


def _resize(
    op: OpOverload, usual: Callable[..., Any], x: torch.Tensor, size: Any, *options: Any
) -> Any:
    """Calls `op` for its `vec` overload, which takes either a size or scale factors."""
    if not x.is_floating_point():
        return usual(x, size, *options)
    *align_corners, scales = options
    size = upsample_compute_output_size(x.shape, size, scales)  # type: ignore[no-untyped-call]
    return op(x, size, *align_corners, *(scales or ()))


def _empty_resize_gradient(
    grad: torch.Tensor, output_size: object, input_size: Sequence[int], *_: object
) -> torch.Tensor:
    """Most of PyTorch's own shape functions for these gradients refuse symbolic sizes."""
    layout = suggest_memory_format(grad)
    return torch.empty(input_size, dtype=grad.dtype, device=grad.device, memory_format=layout)


@contextmanager
def _traced_as(op: OpOverload, changes: Mapping[DispatchKey, Kernel | None]) -> Iterator[None]:
    """For an op that PyTorch takes apart before it consults a backend's decompositions.

    None removes the Python kernel for that key, so that the C++ kernel runs.
    """
    kernels = dict(op.py_kernels)
    for key, function in changes.items():
        if function is None:
            op.py_kernels.pop(key, None)
        else:
            op.py_kernels[key] = function
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()


@contextmanager
def _resizing_kept_whole() -> Iterator[None]:
    """PyTorch would turn interpolation into indexing, whose gradient is slow scatters."""
    keys = (COMPOSITE, DispatchKey.Autograd)
    with ExitStack() as stack:
        for name in RESIZERS:
            forward, backward = getattr(aten, name), getattr(aten, f"{name}_backward").default
            resize = partial(_resize, forward.default, forward.vec.py_kernels[COMPOSITE])
            stack.enter_context(_traced_as(forward.vec, dict.fromkeys(keys, resize)))
            stack.enter_context(_traced_as(forward.default, dict.fromkeys(keys)))
            stack.enter_context(_traced_as(backward, {DispatchKey.Meta: _empty_resize_gradient}))
        yield


@contextmanager
def tracing_for_snell() -> Iterator[None]:
    added = CHECKS - _side_effectful_functions
    _side_effectful_functions.update(added)
    try:
        with (
            _traced_as(UNFUSED, {COMPOSITE: in_place_of_unfused}),
            _traced_as(aten.one_hot.default, {COMPOSITE: _one_hot}),
            _traced_as(MULTILABEL, {DispatchKey.Autograd: multilabel_margin_loss}),
            _resizing_kept_whole(),
        ):
            yield
    finally:
        _side_effectful_functions.difference_update(added)
