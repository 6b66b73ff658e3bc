"""Whether an exported graph also holds where a dynamic size is 1.

PyTorch traces for sizes from 2 up, and keeps no guard for a condition such as `size > 1`. A batch
of one is too useful to refuse, so 1 is allowed where the model would run the same ops for it.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import combinations, product
from typing import Any
from unittest import mock

import sympy
import torch
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_arg
from torch.utils._sympy.value_ranges import ValueRanges

from snell._torch import nodes
from snell._torch.bounds import always_holds
from snell._torch.nodes import example
from snell._torch.sizes import expression

aten = torch.ops.aten
Substitute = Callable[[sympy.Basic], sympy.Basic]

#: The modules that trace a model. Their branches on sizes choose strides and shapes, not values.
TRACERS = ("torch._", "torch.fx.", "torch.export.", "torch.utils.", "snell.")
COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
#: Ops that change nothing if their result has their operand's shape.
RESHAPES = (aten.alias, aten.contiguous, aten.expand, aten.reshape, aten.slice, aten.view)
#: The model is traced again for each combination of the sizes that it branches on.
MOST_BRANCHING_SIZES = 3


@contextmanager
def _recording_conditions(at_one: Substitute | None) -> Iterator[set[sympy.Basic]]:
    """Collects what the model finds true whenever it compares sizes.

    With `at_one`, the model is given the answers that it would get with those sizes at 1.
    """
    conditions: set[sympy.Basic] = set()

    def recording(usual: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def compare(a: Any, b: Any) -> Any:
            result = usual(a, b)
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not isinstance(result, torch.SymBool) or caller.startswith(TRACERS):
                return result
            environment: Any = result.node.shape_env
            expr, hints = expression(result), environment.backed_var_to_val
            if not expr.free_symbols <= hints.keys():
                return result  # It depends on data, so it can only be asserted.
            asked = expr if at_one is None else at_one(expr)
            holds = bool(asked.xreplace(hints))
            conditions.add(expr if holds else sympy.Not(expr))
            return result if asked == expr else holds

        return compare

    with ExitStack() as stack:
        for kind, name in product((torch.SymInt, torch.SymFloat), COMPARISONS):
            stack.enter_context(mock.patch.object(kind, name, recording(getattr(kind, name))))
        yield conditions


class Trace:
    """A model's ops as it calls them, before any decomposition, and the conditions for that."""

    def __init__(
        self, export: Callable[[], ExportedProgram], at_one: Substitute | None = None
    ) -> None:
        self.export = export
        with _recording_conditions(at_one) as self.conditions:
            self.program = export()


def allow_size_of_one(
    trace: Trace, decomposed: GraphModule, environment: ShapeEnv, symbols: Iterable[sympy.Symbol]
) -> None:
    """Lowers the least value of each symbol from 2 to 1, where that is safe."""
    ranges, hints = environment.var_to_range, environment.backed_var_to_val

    def lower_to_one(symbol: sympy.Symbol) -> None:
        ranges[symbol] = ValueRanges(1, ranges[symbol].upper)

    def ops_accept(ones: list[sympy.Symbol]) -> bool:
        sizes = hints | dict.fromkeys(ones, sympy.S.One)
        return _holds_at(trace.program.graph_module, sizes) and _holds_at(decomposed, sizes)

    accepted: list[sympy.Symbol] = []
    branching: list[sympy.Symbol] = []
    for symbol in symbols:
        if ranges[symbol].lower != 2 or not ops_accept([symbol]):
            continue
        if accepted and not ops_accept([*accepted, symbol]):
            continue
        accepted.append(symbol)
        if _conditions_hold(trace, environment, [symbol]):
            lower_to_one(symbol)
        else:
            branching.append(symbol)
    harmless: list[sympy.Symbol] = []
    for symbol in branching[:MOST_BRANCHING_SIZES]:
        groups = (g for count in range(len(harmless) + 1) for g in combinations(harmless, count))
        if all(_runs_the_same_ops(trace, environment, [*group, symbol]) for group in groups):
            harmless.append(symbol)
    for symbol in harmless:
        lower_to_one(symbol)


def _at_one(environment: ShapeEnv, ones: list[sympy.Symbol]) -> Substitute:
    return lambda expr: environment.replace(expr).xreplace(dict.fromkeys(ones, sympy.S.One))


def _conditions_hold(trace: Trace, environment: ShapeEnv, ones: list[sympy.Symbol]) -> bool:
    """With these sizes at 1, and the others anywhere within their bounds."""
    return all(
        always_holds(_at_one(environment, ones)(each), environment.var_to_range)
        for each in map(environment.replace, trace.conditions)
        if each.free_symbols & set(ones)
    )


def _runs_the_same_ops(trace: Trace, environment: ShapeEnv, ones: list[sympy.Symbol]) -> bool:
    """Many branches make no difference, such as one that skips expanding a batch of 1 to 1."""
    at_one = _at_one(environment, ones)
    try:
        other = Trace(trace.export, at_one)
    except Exception:  # Ops that suit only a size of 1 cannot be traced with the examples.
        return False
    new = (at_one(each) for each in other.conditions - trace.conditions)
    return (
        all(always_holds(each, environment.var_to_range) for each in new)
        and _conditions_hold(other, environment, ones)
        and _same_programs(trace.program, other.program, at_one)
    )


def _same_programs(a: ExportedProgram, b: ExportedProgram, substitute: Substitute) -> bool:
    return (
        _calls(a.graph_module, substitute) == _calls(b.graph_module, substitute)
        and a.call_spec.out_spec == b.call_spec.out_spec
        and a.constants.keys() == b.constants.keys()
        and all(torch.equal(x, b.constants[name]) for name, x in a.constants.items())
    )


def _calls(module: GraphModule, substitute: Substitute) -> list[Any]:
    """Its nodes in a form that can be compared, without those that do nothing at these sizes."""

    def shape(node: Node) -> list[sympy.Basic]:
        return [substitute(expression(size)) for size in example(node).shape]

    calls: list[Any] = []
    names: dict[Node, Any] = {}
    for node in module.graph.nodes:
        is_reshape = getattr(node.target, "overloadpacket", None) in RESHAPES
        if nodes.is_arithmetic(node):
            names[node] = substitute(expression(example(node)))
        elif is_reshape and shape(node) == shape(node.all_input_nodes[0]):
            names[node] = names[node.all_input_nodes[0]]
        elif node.target is not aten._assert_tensor_metadata.default:
            names[node] = f"%{len(calls)}"
            inner = getattr(module, node.target) if node.op == "get_attr" else None
            what = _calls(inner, substitute) if isinstance(inner, GraphModule) else node.target
            operands = map_arg((node.args, node.kwargs), names.__getitem__)
            # An inner graph's inputs are named after nodes, so inputs are told apart by position.
            calls.append((None if node.op == "placeholder" else what, operands))
    return calls


def _holds_at(module: GraphModule, values: Mapping[sympy.Symbol, sympy.Integer]) -> bool:
    """Whether every op accepts these sizes, and gives the shape that was traced."""

    def shape(node: Node) -> list[Any]:
        return [expression(size).xreplace(values) for size in example(node).shape]

    def stand_in(node: Node) -> Any:
        x = example(node)
        if not isinstance(x, torch.Tensor):
            return x
        return torch.empty(list(map(int, shape(node))), dtype=x.dtype, device=x.device)

    interpreter = Interpreter(module, garbage_collect_values=False)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
            interpreter.run(*map(stand_in, module.graph.find_nodes(op="placeholder")))
    except (RuntimeError, IndexError, ValueError):
        return False
    # On fake tensors, PyTorch 2.11 selects any index.
    for node in module.graph.find_nodes(op="call_function", target=aten.select.int):
        x, axis, index = interpreter.fetch_args_kwargs_from_env(node)[0]
        if isinstance(index, int) and not -x.size(axis) <= index < x.size(axis):
            return False
    return all(
        list(value.shape) == shape(node)
        for node, value in interpreter.env.items()
        if isinstance(value, torch.Tensor) and isinstance(example(node), torch.Tensor)
    )
