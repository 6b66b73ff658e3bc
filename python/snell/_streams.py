"""DLPack's handshake for an array on a GPU, which the extension calls for each that it is given."""

import sys
from typing import Any


def make_stream_wait(stream: int, array: Any) -> None:
    """Has the array's library order Snell's CUDA stream after the work that it has queued."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        # PyTorch exports only tensors that are on the current device and need no gradient.
        with torch.cuda.device_of(array):
            array.detach().__dlpack__(stream=stream)
    elif hasattr(array, "__dlpack__"):  # A bare capsule has nobody to ask.
        array.__dlpack__(stream=stream)
