"""What a forward pass saves for its gradient: what Snell would store in one program of both."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

from torch._functorch import compile_utils, partitioners
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

from snell import _core as s
from snell._torch import nodes
from snell._torch.call import allows_tf32, snell_device
from snell._torch.partition import Partition
from snell._torch.recomputation import with_what_cannot_be_recomputed
from snell.aten import Unsupported


def _recomputed(module: GraphModule, weights: set[str]) -> set[Node]:
    """The nodes that Snell computes and that its plan for the whole graph does not keep."""
    partition = Partition(module)
    computed = {node for stage in partition.stages for node in stage.segment}
    lowered = partition.lowering()
    values: dict[Node, s.Tensor] = {}
    made: dict[Node, range] = {}
    for node in module.graph.nodes:
        if node in computed or (node in partition.floating and nodes.devices(node)):
            first = s._node_count(lowered.graph)
            value = lowered.add(node)
            made[node] = range(first, s._node_count(lowered.graph))
            if isinstance(value, s.Tensor):
                values[node] = value
    for node, value in values.items():
        if any(user not in made and not nodes.is_arithmetic(user) for user in node.users):
            lowered.graph.output(node.name, value)
    device = partition.device
    shapes = s._stored_shapes(lowered.graph, [*weights], snell_device(device), allows_tf32(device))

    def count(shape: Any) -> int:
        return math.prod(s._evaluate(shape, lowered.sizes.typical))

    def is_kept(node: Node) -> bool:
        # To make one of an op's results again, all of them would have to be made.
        if nodes.is_item(node) and not nodes.is_view(node):
            return True
        # The plan may store it before its last step, such as a rounding.
        return s._number_of(values[node]) in shapes or any(
            count(shapes[number]) == count(values[node].shape)
            for number in made[node]
            if number in shapes
        )

    return made.keys() - set(filter(is_kept, values))


def _choose(
    module: GraphModule, usual: Callable[..., Any], graph: Graph, info: Any, memory_budget: float
) -> list[Node]:
    """PyTorch still chooses where the user has a say, and where an input may have changed."""
    is_plain = memory_budget == 1 and not any(
        "recompute" in node.meta or nodes.is_mutation(node) for node in graph.nodes
    )
    saved = None
    if is_plain and nodes.main_device(graph.nodes).type in ("cpu", "cuda"):
        weights = {node.name for node in info.static_lifetime_input_nodes}
        with suppress(Unsupported), _disable_current_modes():
            saved = _frontier(graph, info, _recomputed(module, weights))
    if saved is None:
        saved = usual(graph, info, memory_budget=memory_budget)
    return with_what_cannot_be_recomputed(graph, info, saved)


def _frontier(graph: Graph, info: Any, recomputed: set[Node]) -> list[Node]:
    """The nearest forward values that the gradient can be made from."""
    inputs = set(info.inputs)
    needed, saved = set(info.required_bw_nodes), []
    for node in reversed(graph.nodes):
        if node not in needed or node.op in ("output", "get_attr"):
            continue
        op = node.all_input_nodes[0] if nodes.is_item(node) else node
        is_forward = node in inputs or info.is_required_fw(op)
        if is_forward and node not in recomputed:
            saved.append(node)
        else:
            needed.update(node.all_input_nodes)
    return saved[::-1]


def split_joint_graph(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own partitioner, but for its choice of what to save."""
    choose = partial(_choose, module, partitioners.choose_saved_values_set)
    # PyTorch merges equal calls unless the op is in this list, which lacks many random ops.
    draws = [compile_utils.get_aten_target(x) for x in module.graph.nodes if nodes.is_random(x)]
    with (
        mock.patch.object(partitioners, "choose_saved_values_set", choose),
        mock.patch.object(compile_utils, "rand_ops", [*compile_utils.rand_ops, *draws]),
    ):
        return partitioners.min_cut_rematerialization_partition(module, *args, **kwargs)
