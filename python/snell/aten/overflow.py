"""Numbers that are too large for an op's type, such as -1e9 to fill halves with.

Whether eager refuses one depends on the op, the type, the device and even the number of elements.
So eager is asked: it runs the op on small tensors. An op that it refuses is left to PyTorch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OperatorBase, OpOverload
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves


def _number_arguments(op: OperatorBase) -> list[str]:
    """The names of those that its schema calls a Scalar."""
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded in op.tags:
        return []
    return [x.name for x in op._schema.arguments if str(x.type) in ("number", "Optional[number]")]


def exceeds(number: Any, dtype: torch.dtype) -> bool:
    if not isinstance(number, int | float) or dtype == torch.bool or dtype.is_complex:
        return False
    if dtype.is_floating_point:
        return math.isfinite(number) and abs(number) > torch.finfo(dtype).max
    return not torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _small(value: Any) -> Any:
    """A real value in place of a traced one, with no size over 2."""
    if isinstance(value, torch.Tensor):
        return torch.zeros(_small(value.shape), dtype=value.dtype, device=value.device)
    if isinstance(value, list | tuple):
        return [min(x, 2) if isinstance(x, int) else _small(x) for x in value]
    return 2 if isinstance(value, torch.SymInt) else value


def overflow_in(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Eager's message, if it refuses a number among these traced arguments."""
    given = {**dict(zip((x.name for x in op._schema.arguments), args, strict=False)), **kwargs}
    numbers = [given[name] for name in _number_arguments(op) if name in given]
    types = [getattr(x, "dtype", x) for x in tree_leaves(given)] if numbers else []
    if not any(exceeds(x, t) for x in numbers for t in types if isinstance(t, torch.dtype)):
        return None
    try:
        with _disable_current_modes(), no_python_dispatcher():
            op(*map(_small, args), **{name: _small(x) for name, x in kwargs.items()})
    except (RuntimeError, IndexError, ValueError) as error:
        # Any other error may be due to the small tensors.
        return str(error).splitlines()[0] if "overflow" in str(error) else None
    return None


def unless_overflowing(op: OperatorBase, decompose: Callable[..., Any]) -> Callable[..., Any]:
    """The parts of an op may accept a number that the op refuses, so such an op is kept whole."""
    if not isinstance(op, OpOverload) or not _number_arguments(op):
        return decompose

    def checked(*args: Any, **kwargs: Any) -> Any:
        return NotImplemented if overflow_in(op, args, kwargs) else decompose(*args, **kwargs)

    return checked
