"""Whether an exported graph also holds where a dynamic size is 1.

PyTorch traces for sizes from 2 up, and keeps no guard for a condition such as `size > 1`. A batch
of one is too useful to refuse, so 1 is allowed where the model would run the same ops for it.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from snell._torch.questions import TRACERS, Question, Questions
from snell._torch.sizes import expression

aten = torch.ops.aten
Substitute = Callable[[sympy.Basic], sympy.Basic]
Sizes = Mapping[sympy.Symbol, sympy.Integer]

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
        self,
        module: torch.nn.Module,
        export: Callable[[], ExportedProgram],
        at_one: Substitute | None = None,
        ones: Sequence[sympy.Symbol] = (),
    ) -> None:
        self.module, self.export, self.ones = module, export, ones
        questions = Questions(ones)
        with _recording_conditions(at_one) as self.conditions, questions.inside(module):
            self.program = export()
        self.questions = questions.asked


def allow_size_of_one(
    trace: Trace, decomposed: GraphModule, environment: ShapeEnv, symbols: Iterable[sympy.Symbol]
) -> None:
    """Lowers the least value of each symbol from 2 to 1, where that is safe."""
    ranges, hints = environment.var_to_range, environment.backed_var_to_val

    def lower_to_one(symbol: sympy.Symbol) -> None:
        ranges[symbol] = ValueRanges(1, ranges[symbol].upper)

    def ops_accept(ones: list[sympy.Symbol]) -> bool:
        sizes = hints | dict.fromkeys(ones, sympy.S.One)
        written = trace.program.graph_module
        return (
            _holds_at(written, sizes)
            and _holds_at(decomposed, sizes)
            and _overwritten(written, sizes) == _overwritten(written, hints)
        )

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
        groups = _subsets(harmless)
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
    ) and all(_answer_holds(each, trace, environment, ones) for each in trace.questions)


def _answer_holds(
    question: Question, trace: Trace, environment: ShapeEnv, ones: list[sympy.Symbol]
) -> bool:
    """Whether the trace was given the answer for these sizes at 1, and any others that may be."""
    own = {each for each in question.hints if environment.replace(each) in ones}
    if not own and not trace.ones:
        return True
    others = [
        each for each in question.hints.keys() - own if environment.var_to_range[each].lower <= 1
    ]
    given = question.answer(trace.ones)[0]
    return all(question.answer({*own, *more}) == (given, True) for more in _subsets(others))


def _subsets(symbols: Sequence[sympy.Symbol]) -> Iterator[tuple[sympy.Symbol, ...]]:
    return (each for count in range(len(symbols) + 1) for each in combinations(symbols, count))


def _runs_the_same_ops(trace: Trace, environment: ShapeEnv, ones: list[sympy.Symbol]) -> bool:
    """Many branches make no difference, such as one that skips expanding a batch of 1 to 1."""
    at_one = _at_one(environment, ones)
    try:
        other = Trace(trace.module, trace.export, at_one, ones)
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


def _shape_at(node: Node, values: Sizes) -> list[Any]:
    return [expression(size).xreplace(values) for size in example(node).shape]


def _run_at(module: GraphModule, values: Sizes) -> Interpreter:
    """Runs it on tensors with no elements, and keeps each node's value."""

    def stand_in(node: Node) -> Any:
        x = example(node)
        if not isinstance(x, torch.Tensor):
            return x
        return torch.empty(list(map(int, _shape_at(node, values))), dtype=x.dtype, device=x.device)

    interpreter = Interpreter(module, garbage_collect_values=False)
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        interpreter.run(*map(stand_in, module.graph.find_nodes(op="placeholder")))
    return interpreter


def _overwritten(module: GraphModule, values: Sizes) -> set[tuple[Node, Node]]:
    """Each op that writes in place, with each earlier tensor in which the change can be seen.

    `reshape` and `contiguous` may copy at one size and share their operand's memory at another.
    """
    writes = list(filter(nodes.is_mutation, module.graph.nodes))
    results = _run_at(module, values).env if writes else {}
    memory = {x: y.untyped_storage() for x, y in results.items() if isinstance(y, torch.Tensor)}
    return {
        (write, node)
        for write in writes
        for node in memory
        if memory[node] is memory.get(write)
        and node < write
        and (node.op == "placeholder" or any(user > write for user in node.users))
    }


def _holds_at(module: GraphModule, values: Sizes) -> bool:
    """Whether every op accepts these sizes, and gives the shape that was traced."""
    try:
        interpreter = _run_at(module, values)
    except (RuntimeError, IndexError, ValueError):
        return False
    # On fake tensors, PyTorch 2.11 selects any index.
    for node in module.graph.find_nodes(op="call_function", target=aten.select.int):
        x, axis, index = interpreter.fetch_args_kwargs_from_env(node)[0]
        if isinstance(index, int) and not -x.size(axis) <= index < x.size(axis):
            return False
    return all(
        list(value.shape) == _shape_at(node, values)
        for node, value in interpreter.env.items()
        if isinstance(value, torch.Tensor) and isinstance(example(node), torch.Tensor)
    )
