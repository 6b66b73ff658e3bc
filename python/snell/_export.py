"""`snell.export`, which loads PyTorch only when it is called."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def export(
    model: Callable[..., Any],
    example_inputs: Sequence[Any] | Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
) -> None:
    """Writes a PyTorch model and its weights as a graph file, which runs with no Python.

    `example_inputs` holds the model's arguments, in order or by name. `dynamic_shapes` is as for
    `torch.export.export`. The graph's inputs take the arguments' names. Its outputs are "output",
    or "output_0" and so on for a tuple, or the keys of a dict.
    """
    from snell._torch.export import export_graph

    export_graph(model, example_inputs, dynamic_shapes).save(path)
