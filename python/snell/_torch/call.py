"""A lowered segment, called on PyTorch's tensors: in their memory, and on their stream."""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

import torch
from torch._C._dynamo import guards
from torch.utils.dlpack import from_dlpack

from snell import _core as s
from snell._reports import Part, Report
from snell._torch.first_inputs import FirstInputs
from snell._torch.lowering import Lowering
from snell._torch.options import Options
from snell.aten import DTYPES

Ints = tuple[int, ...]
Tensors = tuple[torch.Tensor, ...]
Allocation = tuple[Ints, Ints, torch.dtype]
#: The most bytes that PyTorch takes for the message of an assertion on a GPU.
LONGEST_MESSAGE = 250
KEPT_LAUNCHES = 256

address = torch._C.TensorBase.data_ptr

#: What starts PyTorch's threads. It is 0 in a build without OpenMP, and in a forked process, which
#: would wait for threads that only its parent has.
openmp_team = (
    ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value
    or 0
)
os.register_at_fork(after_in_child=lambda: globals().update(openmp_team=0))


class OutOfRangeError(s.Error, IndexError):
    """PyTorch raises IndexError from some of its ops for this, and RuntimeError from others."""


def allocator(device: torch.device) -> Callable[[Ints, Ints, torch.dtype], torch.Tensor]:
    """PyTorch's own, by the shortest way. The one for CUDA uses the current device."""
    if device.type == "cpu":
        return guards._empty_strided_cpu  # type: ignore[attr-defined, no-any-return]
    if torch.cuda.device_count() == 1:
        return guards._empty_strided_cuda  # type: ignore[attr-defined, no-any-return]
    return lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=device)


def snell_device(device: torch.device) -> s.Device:
    return s.Device(str(device), torch.get_num_threads())


def allows_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


def bytes_(count: int) -> Allocation:
    return (count,), (1,), torch.uint8


class Call:
    """It is compiled when it is first called, so that a search sees real indices and masks."""

    def __init__(self, lowered: Lowering, options: Options, report: Report) -> None:
        self.graph = lowered.graph
        self._device = lowered.device
        self._options = options
        self._report = report
        self._inputs = {port.name: port.layout for port in lowered.inputs}
        self._outputs = {port.name: port.layout for port in lowered.outputs}
        self._updated = {port.name for port in lowered.updated}
        # A search and the interpreter read symbols off shapes, so each gets an empty input.
        self._sizes = [f"size {expr}" for expr in lowered.sizes.symbols]
        for name, dim in zip(self._sizes, lowered.sizes.symbols.values(), strict=True):
            self.graph.input(name, [dim, 0], s.DType.U8)
        # On a GPU a failed check ends the CUDA context, so no input is left to protect.
        if self._updated and self._device.type == "cpu":
            self.graph = s._with_guarded_updates(self.graph)

        self._gpu = self._device.index if self._device.type == "cuda" else None
        self._empty = allocator(self._device)
        self._program: s.Program | None = None
        self._check_messages: list[str] = []
        self._any_failure = ""
        self._preparing = threading.Lock()
        self._launches: dict[Ints, s._Launch] = {}

    def run(self, symbols: Ints, inputs: Tensors) -> list[torch.Tensor]:
        launch = self._launches.get(symbols) or self._prepare(symbols, inputs)
        gpu = self._gpu
        stream = 0 if gpu is None else torch._C._cuda_getCurrentRawStream(gpu)
        outputs = launch.issue(inputs, stream, openmp_team)
        if outputs is None:
            return self._run_on_copies(symbols, inputs)
        if self._check_messages:
            verdict = outputs.pop()
            if gpu is not None:
                torch._assert_async(verdict, self._any_failure)
            elif verdict is not None:
                raise (OutOfRangeError if verdict == 0 else s.Error)(self._check_messages[verdict])
        return outputs

    def interpret(self, symbols: Ints, inputs: Tensors) -> list[torch.Tensor]:
        results = s.interpret(self.graph, self._buffers(symbols, inputs))
        outputs = [self._empty(*each) for each in self._allocations(symbols)]
        for name, output in zip(self._outputs, outputs, strict=True):
            result = from_dlpack(results[name])
            ctypes.memmove(address(output), address(result), result.nbytes)
        return outputs

    def _prepare(self, symbols: Ints, inputs: Tensors) -> s._Launch:
        with self._preparing:
            self._program = self._program or self._compile(symbols, inputs)
            if len(self._launches) >= KEPT_LAUNCHES:
                self._launches.clear()
            outputs = self._allocations(symbols)
            launch = s._Launch(self._program, symbols, outputs, self._empty, bytes_, address)
            self._launches[symbols] = launch
            return launch

    def _compile(self, symbols: Ints, inputs: Tensors) -> s.Program:
        start = time.perf_counter()
        program = s.compile(
            self.graph,
            search_seconds=self._options.search_seconds,
            device=snell_device(self._device),
            libraries=self._options.libraries,
            tf32=allows_tf32(self._device),
            examples=self._for_dry_runs(symbols, inputs) if self._options.search_seconds else None,
            check=self._options.check,
        )
        self._first_call = symbols, FirstInputs(inputs)
        self._report._parts.append(Part(program.report(), WeakMethod(self._measure)))
        self._report._seconds += time.perf_counter() - start
        self._check_messages = s._check_messages(program)
        self._any_failure = ", or ".join(dict.fromkeys(self._check_messages))[:LONGEST_MESSAGE]
        return program

    def _measure(self) -> s.ProgramReport:
        symbols, first = self._first_call
        inputs = tuple(
            first.find(position, layout.dtype, self._length(name, symbols), self._device)
            for position, (name, layout) in enumerate(self._inputs.items())
        )
        with self._preparing:
            assert self._program is not None
            return self._program.measure(self._for_dry_runs(symbols, inputs))

    def _for_dry_runs(self, symbols: Ints, inputs: Tensors) -> dict[str, Any]:
        """The inputs, with copies of those that a run changes."""
        buffers = self._buffers(symbols, inputs)
        for name, tensor in zip(self._inputs, inputs, strict=True):
            if name in self._updated:
                buffers[name] = self._span(name, tensor, symbols).clone().view(buffers[name].shape)
        if self._gpu is not None:
            torch.cuda.current_stream(self._device).synchronize()
        return buffers

    def _buffers(self, symbols: Ints, inputs: Tensors) -> dict[str, Any]:
        device = snell_device(self._device)
        buffers = {
            name: s._wrap(s.DType.U8, [value, 0], 0, device)
            for name, value in zip(self._sizes, symbols, strict=True)
        }
        for (name, layout), tensor in zip(self._inputs.items(), inputs, strict=True):
            shape = s._evaluate(layout.array_shape(), symbols)
            buffers[name] = s._wrap(DTYPES[layout.dtype], shape, address(tensor), device)
        return buffers

    def _allocations(self, symbols: Ints) -> list[Allocation]:
        return [
            (
                tuple(s._evaluate(layout.shape, symbols)),
                tuple(s._evaluate(layout.strides, symbols)),
                layout.dtype,
            )
            for layout in self._outputs.values()
        ]

    def _span(self, name: str, tensor: torch.Tensor, symbols: Ints) -> torch.Tensor:
        """The memory from an input's first element to its last."""
        return tensor.detach().as_strided((self._length(name, symbols),), (1,))

    def _length(self, name: str, symbols: Ints) -> int:
        return torch.Size(s._evaluate(self._inputs[name].array_shape(), symbols)).numel()

    def _run_on_copies(self, symbols: Ints, inputs: Tensors) -> list[torch.Tensor]:
        given = dict(zip(self._inputs, inputs, strict=True))
        spans = {
            name: self._span(name, tensor, symbols)
            for name, tensor in given.items()
            if address(tensor) % s._GPU_ALIGNMENT
        }
        given |= {name: span.clone() for name, span in spans.items()}
        outputs = self.run(symbols, tuple(given.values()))
        for name in self._updated & spans.keys():
            spans[name].copy_(given[name])
        return outputs
