"""A graph that changes an input holds only for inputs that overlap as they did when it was traced.

PyTorch does not check that on later calls.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import combinations
from operator import itemgetter
from typing import Any

import torch

storage_of: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


def _span(x: torch.Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size())


def overlaps(tensors: Sequence[torch.Tensor]) -> set[tuple[tuple[int, int], ...]]:
    """For each storage in which some overlap, the position and the offset of all that share it.

    The traced graph makes those anew from the storage, at the offsets that they had then.
    """
    storages = list(map(storage_of, tensors))
    if len(set(storages)) == len(storages):
        return set()
    sharing = defaultdict(list)
    for position, storage in enumerate(storages):
        sharing[storage].append(position)
    found = set()
    for group in (group for group in sharing.values() if len(group) > 1):
        spans = [_span(tensors[position]) for position in group]
        if any(a.start in b or b.start in a for a, b in combinations(spans, 2)):
            found.add(tuple((at, int(tensors[at].storage_offset())) for at in group))
    return found


def guard_overlaps(
    compiled: Callable[..., Any], eager: Callable[..., Any], examples: Sequence[Any]
) -> Callable[..., Any]:
    plain = (torch.Tensor, torch.nn.Parameter)
    positions = [
        position
        for position, x in enumerate(examples)
        if type(x) in plain and x.layout == torch.strided
    ]
    if len(positions) < 2:
        return compiled
    tensors = itemgetter(*positions)
    traced = overlaps(tensors(examples))

    def run(*inputs: Any) -> Any:
        if overlaps(tensors(inputs)) == traced:
            return compiled(*inputs)
        warnings.warn(
            "snell: PyTorch runs this call, since it changes an input, and its inputs do not "
            "overlap as and where they did in the first call",
            stacklevel=1,
        )
        return eager(*inputs)

    return run
