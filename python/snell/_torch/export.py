"""A whole model as one graph, with its weights inside."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from snell import _core as s
from snell import aten
from snell._torch import nodes
from snell._torch.lowering import Lowering
from snell._torch.nodes import example
from snell._torch.sizes import expression


def export_graph(
    model: Callable[..., Any], inputs: Sequence[Any] | Mapping[str, Any], dynamic_shapes: Any
) -> s.Graph:
    program = _trace(model, inputs, dynamic_shapes)
    by_name = {node.name: node for node in program.graph.nodes}
    weights = {**program.state_dict, **program.constants}
    specs = {by_name[spec.arg.name]: spec for spec in program.graph_signature.input_specs}
    constants = {node: weights[spec.target] for node, spec in specs.items() if spec.target}
    given = [
        node
        for node, spec in specs.items()
        if spec.kind == InputKind.USER_INPUT and isinstance(example(node), torch.Tensor)
    ]
    sizes = [size for node in given for size in example(node).shape]
    symbols = {symbol for size in sizes for symbol in expression(size).free_symbols}
    _require_no_guards(program, sizes)
    lowered = Lowering(nodes.main_device(by_name.values()), (), constants, symbols)
    results = list(
        zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)  # type: ignore[arg-type]
    )
    changed = {spec.target: value for spec, value in results if spec.kind != OutputKind.USER_OUTPUT}
    updates = {
        node: changed[name]
        for node, spec in specs.items()
        if (name := spec.target or node.name) in changed
    }

    node = None
    try:
        for node in given:
            lowered.declare(node, node.name, lowered.row_major(example(node)))
        for node in [node for node in updates if node in constants]:
            lowered.declare_state(node, str(specs[node].target), constants[node])
        for node in program.graph.nodes:
            if node.op == "call_function" and nodes.devices(node):
                lowered.add(node)
            if len(lowered.inputs) > len(given):
                raise aten.Unsupported(f"it needs the Python value {lowered.inputs[-1].name}")
    except aten.Unsupported as error:
        raise s.Error(f"cannot export {node.target if node else 'the model'}: {error}") from error
    for expr in lowered.sizes.symbols:
        if not expr.is_Symbol:
            raise s.Error(f"cannot export the size {expr}: it is not a polynomial in the shapes")

    for node, value in updates.items():
        lowered.graph.update(lowered.value(node), lowered.value(value))
    returned = [value for spec, value in results if spec.kind == OutputKind.USER_OUTPUT]
    for name, value in _name_outputs(returned, program.call_spec.out_spec).items():
        lowered.graph.output(name, _as_tensor(lowered, name, value))
    return lowered.graph


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _trace(
    model: Callable[..., Any], inputs: Sequence[Any] | Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    with torch.no_grad():
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
        composites = {
            op: function
            for op, function in torch.export.default_decompositions().items()
            if op not in aten.TABLE or op._can_decompose()
        }
        return program.run_decompositions(composites | aten.decompositions())


def _require_no_guards(program: ExportedProgram, sizes: Sequence[Any]) -> None:
    """A graph checks the bounds of each symbol when it runs, and nothing else about them."""
    symbolic = next((size for size in sizes if isinstance(size, torch.SymInt)), None)
    if symbolic is None:
        return
    environment = symbolic.node.shape_env
    for guard in environment.guards:
        needed = environment.simplify(guard.expr)
        if environment._maybe_evaluate_static(needed, axioms=()) is None:
            raise s.Error(
                f"cannot export the model: it holds only where {needed}. "
                "Say so in dynamic_shapes, as in 2 * torch.export.Dim('half', max=64)"
            )


def _name_outputs(values: list[Any], structure: Any) -> dict[str, Any]:
    names = {}
    for path, position in pytree.tree_leaves_with_path(
        pytree.tree_unflatten(range(len(values)), structure)
    ):
        parts = [next(iter(vars(key).values())) for key in path]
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
