"""Which nodes Snell computes, which PyTorch runs, and in what order."""

import operator
from dataclasses import dataclass, field

import sympy
import torch
from torch.fx import GraphModule, Node

from snell._torch import nodes
from snell._torch.layout import dense_order
from snell._torch.lowering import Lowering
from snell._torch.nodes import Origin, example
from snell.aten import DTYPES, Unsupported

aten = torch.ops.aten


@dataclass
class Stage:
    """PyTorch runs some nodes, and then Snell computes a segment."""

    eager: list[Node] = field(default_factory=list)
    segment: list[Node] = field(default_factory=list)


class Partition:
    """A node is supported if lowering it succeeds. A stage ends where PyTorch needs its results."""

    def __init__(self, module: GraphModule) -> None:
        self.device = nodes.main_device(module.graph.nodes)
        self.stages = [Stage()]
        #: Nodes that belong to no stage, and are repeated on whichever side needs them: views,
        #: arithmetic on sizes, and work on another device.
        self.floating: set[Node] = set()
        #: Results of Snell's ops that may hold anything, such as the seed of no dropout.
        self.unspecified: set[Node] = set()
        #: Copies into inputs, which the last segment does.
        self.updates: list[Node] = []
        #: What PyTorch does after the last segment: other changes to inputs, and on a GPU the
        #: assertions, since Snell's own checks would all share one message there.
        self.epilogue: list[Node] = []
        #: Why each op that Snell should have done is left to PyTorch.
        self.fallbacks: dict[str, str] = {}
        self.constants: dict[Node, torch.Tensor] = {}
        self.origins: dict[sympy.Symbol, Origin] = {}

        self._symbols: dict[sympy.Symbol, str] = {}
        self._stage_of: dict[Node, Stage] = {}
        self._eager: set[Node] = set()
        self._trial = self.lowering()
        for node in module.graph.nodes:
            if node.op == "get_attr":
                value = operator.attrgetter(node.target)(module)
                if isinstance(value, torch.Tensor):
                    self.constants[node] = value
            if node.op != "output":
                self._place(node)
        self.updates = [node for node in self.epilogue if self._updates_in_place(node)]
        self.epilogue = [node for node in self.epilogue if node not in self.updates]
        del self._trial

    def lowering(self) -> Lowering:
        return Lowering(self.device, self.floating, self.constants, self._symbols)

    def sources(self, node: Node) -> set[Node]:
        """The nodes outside `floating` whose values it is made from."""
        found: set[Node] = set()
        seen: set[Node] = set()
        pending = list(node.all_input_nodes)
        while pending:
            operand = pending.pop()
            if operand not in self.floating:
                found.add(operand)
            elif operand not in seen and not nodes.is_size_query(operand):
                seen.add(operand)
                pending += operand.all_input_nodes
        return found

    def _place(self, node: Node) -> None:
        if node.op != "call_function":
            self._run_eagerly(node)
        elif nodes.is_item(node):
            self._follow(node, node.all_input_nodes[0])
        elif nodes.is_arithmetic(node):
            self.floating.add(node)
        elif nodes.is_mutation(node) or (nodes.is_assertion(node) and self.device.type != "cpu"):
            _bypass(node)
            self.epilogue.append(node)
        elif node.target is aten._assert_tensor_metadata.default:
            self.floating.add(node)  # Tracing has checked it, and nothing will need it.
        elif not nodes.devices(node) and not self._is_opaque(node):
            self._run_eagerly(node)
        else:
            self._try_lowering(node)

    def _is_opaque(self, node: Node) -> bool:
        """Whether it does work on tensors, though it returns none."""
        reads = any(map(nodes.devices, node.all_input_nodes))
        return reads and node.target is not aten._local_scalar_dense.default

    def _try_lowering(self, node: Node) -> None:
        elsewhere = any(device != self.device for device in nodes.devices(node))
        if elsewhere and any(self.device in nodes.devices(each) for each in node.all_input_nodes):
            return self._run_eagerly(node)
        try:
            self._trial.add(node)
        except Unsupported as error:
            if not elsewhere and node.target is not aten.as_strided.default:
                self.fallbacks.setdefault(_name(node), str(error))
            return self._run_eagerly(node)
        if elsewhere or nodes.is_view(node):
            self.floating.add(node)
        else:
            self._compute(node, self.stages[-1])

    def _follow(self, item: Node, op: Node) -> None:
        if op in self.floating:
            self.floating.add(item)
        elif op not in self._stage_of:
            self._run_eagerly(item)
        elif self._trial.add(item) is None:
            self.unspecified.add(item)
        else:
            self._compute(item, self._stage_of[op])

    def _compute(self, node: Node, stage: Stage) -> None:
        stage.segment.append(node)
        self._stage_of[node] = stage

    def _run_eagerly(self, node: Node) -> None:
        if any(self._stage_of.get(source) is self.stages[-1] for source in self.sources(node)):
            self.stages.append(Stage())
        self.stages[-1].eager.append(node)
        self._eager.add(node)
        for symbol, origin in nodes.origins(node):
            self.origins.setdefault(symbol, origin)
            self._symbols[symbol] = symbol.name

    def _updates_in_place(self, node: Node) -> bool:
        if node.target is not aten.copy_.default:
            return False
        target, source = node.args[:2]
        if not isinstance(target, Node) or not isinstance(source, Node):
            return False
        return (
            target.op == "placeholder"
            and example(target).device == self.device
            and self.device.type in ("cpu", "cuda")
            and {example(target).dtype, example(source).dtype} <= DTYPES.keys()
            and dense_order(example(target)) is not None
            and not self._is_viewed_eagerly(target)
        )

    def _is_viewed_eagerly(self, node: Node) -> bool:
        """If so, a segment may be given its memory a second time, under another name."""
        views = filter(nodes.is_view, node.users)
        return any(view in self._eager or self._is_viewed_eagerly(view) for view in views)


def _bypass(change: Node) -> None:
    """Lets a change to an input wait until the end, by having nothing read its result."""
    for user in list(change.users):
        target, value = change.all_input_nodes[0], change.all_input_nodes[-1]
        user.replace_input_with(change, target if user.op == "output" else value)


def _name(node: Node) -> str:
    """An op's name, also where PyTorch has wrapped it to track its effects."""
    wrapped = [each for each in node.args[:2] if isinstance(each, torch._ops.OpOverload)]
    return str(wrapped[0] if wrapped else node.target)
