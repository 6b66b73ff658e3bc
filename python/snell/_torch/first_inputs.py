"""The inputs of a graph's first call, for as long as their owner keeps them."""

import weakref
from collections.abc import Sequence

import torch


class FirstInputs:
    """It holds no memory. So weights can be found again, and activations are usually gone."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._places = [
            (weakref.ref(x.untyped_storage()), x.untyped_storage().nbytes(), x.storage_offset())
            for x in tensors
        ]

    def find(
        self, position: int, dtype: torch.dtype, count: int, device: torch.device
    ) -> torch.Tensor:
        """The input's memory as a vector, or zeros if it has been freed or resized."""
        reference, size, offset = self._places[position]
        storage = reference()
        if storage is None or storage.nbytes() != size:
            return torch.zeros(count, dtype=dtype, device=device)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, offset, (count,), (1,))
