"""The entry point that `torch.compile` calls."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from snell._core import Error
from snell._reports import add_report
from snell._torch.assembly import Assembly, Runner
from snell._torch.call import Call
from snell._torch.lowering import Lowering
from snell._torch.options import Options, parse_options
from snell._torch.overlap import guard_overlaps
from snell._torch.partition import Partition
from snell._torch.precision import guard_convolution_precision, has_cudnn_convolution
from snell._torch.saving import split_joint_graph
from snell._torch.sizes import equate_lookalikes
from snell._torch.tracing import tracing_for_snell
from snell.aten import decompositions

#: Fewer inputs than this may have the same shape by chance.
MANY_ALIKE = 4

_warned: set[str] = set()


def compile_aten(module: GraphModule, options: Options) -> Callable[..., Any]:
    """Compiles a functional graph of ATen ops, whose nodes have example values."""
    start = time.perf_counter()
    with _disable_current_modes():
        partition = Partition(module)
        for name, reason in partition.fallbacks.items():
            if not options.fallback:
                raise Error(f"cannot compile {name}, and fallback is off: {reason}")
            if name not in _warned:
                _warned.add(name)
                warnings.warn(f"snell: PyTorch runs {name}: {reason}", stacklevel=1)
        report = add_report(list(partition.fallbacks))

        def make_runner(lowered: Lowering) -> Runner:
            call = Call(lowered, options, report)
            return call.interpret if options.interpret else call.run

        assembled = Assembly(partition, make_runner).build(module)
    report._seconds += time.perf_counter() - start
    return assembled.forward


def _share_symbols(module: GraphModule) -> None:
    """PyTorch gives each layer of a KV cache its own symbol, and each would need its kernels."""
    alike = defaultdict(list)
    for node in module.graph.find_nodes(op="placeholder"):
        x = node.meta.get("example_value")
        if isinstance(x, torch.Tensor) and not x.is_nested:
            hints = [size if isinstance(size, int) else size.node.hint for size in x.shape]
            alike[x.dtype, tuple(hints)].append(x.shape)
    for shapes in alike.values():
        if len(shapes) >= MANY_ALIKE:
            for sizes in zip(*shapes, strict=True):
                equate_lookalikes(size for size in sizes if not isinstance(size, int))


def compile_captured(module: GraphModule, inputs: Sequence[Any], options: Options) -> Any:
    """Compiles a graph as Dynamo captured it, and its gradient if that is needed."""
    _share_symbols(module)
    changes_inputs = follows_cudnn = False

    def compile_boxed(aten_module: GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
        nonlocal changes_inputs, follows_cudnn
        follows_cudnn |= has_cudnn_convolution(aten_module)
        if (tracing := TracingContext.try_get()) and tracing.fw_metadata:
            changes_inputs |= any(each.mutates_data for each in tracing.fw_metadata.input_info)
        function = compile_aten(aten_module, options)

        def run(arguments: list[Any]) -> Any:
            given = tuple(arguments)
            arguments.clear()
            return function(*given)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    trace_and_compile = aot_autograd(
        fw_compiler=compile_boxed,
        partition_fn=split_joint_graph,
        decompositions=decompositions(),  # type: ignore[arg-type]
        keep_inference_input_mutations=True,
    )
    with tracing_for_snell():
        compiled = trace_and_compile(module, inputs)
    if follows_cudnn:
        guard_convolution_precision()
    return guard_overlaps(compiled, module, inputs) if changes_inputs else compiled


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    **_: object,
) -> Any:
    return compile_captured(module, inputs, parse_options(mode, options))


# torch.compiler.reset() calls this.
backend.reset = _warned.clear  # type: ignore[attr-defined]
