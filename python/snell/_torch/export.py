"""A whole model as one graph, with its weights inside."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from snell import _core as s
from snell import aten
from snell._torch import nodes
from snell._torch.assertions import require_number
from snell._torch.bounds import settle_bounds
from snell._torch.lowering import Lowering
from snell._torch.nodes import example
from snell._torch.size_of_one import Trace, allow_size_of_one
from snell._torch.sizes import expression
from snell._torch.tracing import tracing_for_snell

Inputs = Sequence[Any] | Mapping[str, Any]


def export_graph(model: Callable[..., Any], inputs: Inputs, dynamic_shapes: Any) -> s.Graph:
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)  # type: ignore[no-untyped-call]
    trace, program = _trace(module, *_without_repeats((args, kwargs)), dynamic_shapes)
    signature = program.graph_signature
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = dict(zip(placeholders, signature.input_specs, strict=True))
    names = {node: spec.target or node.name for node, spec in specs.items()}
    arguments = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    weights: dict[str, Any] = {**program.state_dict, **program.constants}
    constants = {node: weights[spec.target] for node, spec in specs.items() if spec.target}
    given = _name_inputs(arguments, program.call_spec.in_spec, module)
    values = pytree.tree_leaves(program.graph.output_node().args, lambda x: x is None)
    results = list(zip(signature.output_specs, values, strict=True))
    returned = [value for spec, value in results if spec.kind == OutputKind.USER_OUTPUT]
    changed = {spec.target: value for spec, value in results if spec.kind != OutputKind.USER_OUTPUT}
    updates = {node: changed[name] for node, name in names.items() if name in changed}

    symbols = _symbols(given)
    sizes: list[Any] = [size for node in given for size in example(node).shape]
    unstated = [symbol for symbol in symbols if not _starts_at_two(symbol, program, dynamic_shapes)]
    for environment in {size.node.shape_env for size in sizes if not isinstance(size, int)}:
        settle_bounds(environment, symbols)
        allow_size_of_one(trace, program.graph_module, environment, unstated)
    lowered = Lowering(nodes.main_device(program.graph.nodes), (), constants, symbols, True)
    try:
        for node, name in given.items():
            lowered.declare(node, name, lowered.row_major(example(node)))
        for node in updates:
            if node in constants:
                lowered.declare_state(node, names[node], constants[node])
    except aten.Unsupported as error:
        raise s.Error(f"cannot export {given.get(node, names[node])}: {error}") from error
    _lower_all(program, lowered)
    for node, value in updates.items():
        lowered.graph.update(lowered.value(node), lowered.value(value))
    for name, value in _name_outputs(returned, program.call_spec.out_spec).items():
        lowered.graph.output(name, _as_tensor(lowered, name, value))
    for expr in lowered.sizes.symbols:
        if not expr.is_Symbol:
            raise s.Error(f"cannot export the size {expr}: a graph has no such arithmetic")
    return s._with_guarded_updates(lowered.graph) if updates else lowered.graph


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _without_repeats(tree: Any) -> tuple[Any, Any]:
    """Tracing would take a tensor that is given twice for one input."""
    seen: set[int] = set()

    def distinct(x: torch.Tensor) -> torch.Tensor:
        if id(x) in seen:
            return x.detach().clone()
        seen.add(id(x))
        return x

    return pytree.tree_map_only(torch.Tensor, distinct, tree)  # type: ignore[no-any-return]


def _trace(
    module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any
) -> tuple[Trace, ExportedProgram]:
    """The model as it is written, and as it is decomposed for Snell."""

    def export() -> ExportedProgram:
        with torch.no_grad(), tracing_for_snell():
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)

    trace = Trace(module, export)
    with torch.no_grad(), tracing_for_snell():
        defaults = torch.export.default_decompositions().materialize()
        composites = {op: function for op, function in defaults.items() if op._can_decompose()}  # type: ignore[attr-defined]
        return trace, trace.program.run_decompositions(composites | aten.decompositions())


def _starts_at_two(symbol: sympy.Symbol, program: ExportedProgram, dynamic_shapes: Any) -> bool:
    """Whether the user may have said so. PyTorch gives `Dim.AUTO` the same range unasked."""
    stated = any((getattr(dim, "min", 0) or 0) >= 2 for dim in pytree.tree_leaves(dynamic_shapes))
    allowed = program.range_constraints.get(symbol)
    return stated and (allowed is None or bool(allowed.lower >= 2))


def _symbols(inputs: Mapping[Node, str]) -> dict[sympy.Symbol, str]:
    """Each is named after the first axis that has it."""
    names: dict[sympy.Symbol, str] = {}
    for node, argument in inputs.items():
        for axis, size in enumerate(map(expression, example(node).shape)):
            for symbol in size.free_symbols:
                name = f"{argument}.size({axis})"
                names.setdefault(symbol, name if size.is_Symbol else f"{symbol} in {name}")
    return names


def _lower_all(program: ExportedProgram, lowered: Lowering) -> None:
    declared = len(lowered.inputs)
    for node in program.graph.nodes:
        try:
            if node.target is torch.ops.aten._assert_scalar.default:
                require_number(lowered, node)
            elif node.op == "call_function" and (nodes.devices(node) or nodes.is_assertion(node)):
                lowered.add(node)
            if len(lowered.inputs) > declared:
                raise aten.Unsupported(f"it needs the Python value {lowered.inputs[-1].name}")
        except aten.Unsupported as error:
            raise s.Error(f"cannot export {node.target}: {error}") from error


def _keys(path: pytree.KeyPath) -> list[Any]:
    return [dataclasses.astuple(key)[0] for key in path]  # type: ignore[call-overload]


def _name_inputs(values: list[Node], structure: Any, module: torch.nn.Module) -> dict[Node, str]:
    """The tensors among the arguments. PyTorch's own names for them are in lower case."""
    args, kwargs = pytree.tree_unflatten(range(len(values)), structure)
    by_name = {**inspect.signature(module.forward).bind_partial(*args).arguments, **kwargs}
    return {
        values[position]: "_".join(map(str, _keys(path)))
        for path, position in pytree.tree_leaves_with_path(by_name)
        if isinstance(example(values[position]), torch.Tensor)
    }


def _name_outputs(values: list[Any], structure: Any) -> dict[str, Any]:
    names = {}
    positions = pytree.tree_unflatten(range(len(values)), structure)
    for path, position in pytree.tree_leaves_with_path(positions):
        parts = _keys(path)
        if not parts or isinstance(parts[0], int):
            parts.insert(0, "output")
        if values[position] is not None:
            names["_".join(map(str, parts))] = values[position]
    return names


def _as_tensor(lowered: Lowering, name: str, value: Any) -> s.Tensor:
    if isinstance(value, Node):
        if isinstance(example(value), torch.SymFloat | torch.SymBool):
            raise s.Error(f"cannot export the output {name}: it is a Python value")
        value = lowered.value(value)
    return value if isinstance(value, s.Tensor) else s.full(lowered.graph, [], value)
