"""One program in one precision, through eager, Snell and Inductor. It runs in a process of its own,
which tells its parent each stage that it enters."""

import math
import os
import runpy
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import snell
import torch
from program_results import Case
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

#: A result this near to eager's is right. One that is farther off gets a second judgement.
TOLERANCES = {"f32": 1e-4, "tf32": 2e-3, "bf16": 1e-2}
LEAST_SAMPLES, MOST_SAMPLES, SAMPLING_SECONDS = 3, 11, 0.3


@dataclass(frozen=True)
class Settings:
    device: str
    search_seconds: float
    inductor: bool
    #: An empty one, for the compilers' caches and whatever the program prints.
    folder: Path


class Refusal(Exception):  # noqa: N818
    """Its message says why a runner gets no time."""


def error_of(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The worst relative error of any result, by its Euclidean norm or by its largest element."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return math.inf
    worst = 0.0
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.numel() == 0:
            continue
        pieces = []
        # In pieces, since a whole result in f64 may not fit.
        for a, b in zip(*(torch.split(x.flatten(), 1 << 23) for x in (ours, theirs)), strict=True):
            a, b = a.double(), b.double()
            same = (a == b) | (a.isnan() & b.isnan())
            parts = (a - b).masked_fill(same, 0), b.nan_to_num(0, 0, 0)
            pieces.append(torch.stack([x.norm(order) for order in (2, math.inf) for x in parts]))
        norms = torch.stack(pieces).tolist()
        if not all(math.isfinite(norm) for row in norms for norm in row):
            return math.inf
        errors, sizes, peak_errors, peaks = zip(*norms, strict=True)
        for error, size in (
            (math.hypot(*errors), math.hypot(*sizes)),
            (max(peak_errors), max(peaks)),
        ):
            worst = max(worst, error / max(size, sys.float_info.min))
    return worst


class Program:
    def __init__(self, case: Case, settings: Settings) -> None:
        self._names = runpy.run_path(case.file)
        for name in ("Model", "get_inputs", "get_init_inputs"):
            if name not in self._names:
                raise Refusal(f"it does not define {name}")
        self._mode, self._device = case.mode, settings.device

    def make(self, wider: bool = False, device: str = "") -> tuple[nn.Module, list[Any]]:
        """The same model and inputs on every call. They are new, since a run may change them."""
        device = device or self._device
        torch.manual_seed(0)
        with torch.device(device):
            model = self._names["Model"](*self._names["get_init_inputs"]())
            inputs = list(self._names["get_inputs"]())
        model = model.to(device).eval()
        inputs = tree_map_only(Tensor, lambda x: x.to(device), inputs)
        is_half = self._mode == "bf16"
        types = [torch.bfloat16] * is_half + [torch.float32 if is_half else torch.float64] * wider
        for dtype in types:
            model, inputs = model.to(dtype), with_floats_as(dtype, inputs)
        return model, inputs

    def bytes_needed(self) -> int:
        """A guess from the sizes of its tensors, or 0 if it cannot run without data."""
        try:
            model, inputs = self.make(device="meta")
            tensors = [*model.parameters(), *inputs, *results_of(model, inputs)]
        except Exception:  # If it fails with data too, that is reported then.
            return 0
        return 3 * sum(x.nbytes for x in tensors if isinstance(x, Tensor))

    def may_round(self, model: nn.Module) -> bool:
        """By default, PyTorch lets a GPU round a convolution's operands to TF32."""
        return self._mode != "bf16" and self._device == "cuda" and bool(convolutions_in(model))

    def check(self, actual: list[Tensor], eager: list[Tensor], may_round: bool) -> None:
        tolerance = TOLERANCES["tf32" if may_round else self._mode]
        if [x.dtype for x in actual] != [x.dtype for x in eager]:
            raise Refusal("wrong: its results' types are not eager's")
        error = error_of(actual, eager)
        if error <= tolerance:
            return
        # Eager rounds too, so each is compared with the program in a wider type.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = results_of(*self.make(wider=True))
        ours, theirs = error_of(actual, exact), error_of(eager, exact)
        if may_round:  # cuDNN does not always use that permission.
            model, inputs = self.make()
            round_convolutions(model)
            theirs = max(theirs, error_of(results_of(model, inputs), exact))
        if not ours <= 3 * theirs + tolerance < math.inf:
            raise Refusal(f"wrong: its error is {ours:.1e}, and eager's {theirs:.1e}")


def convolutions_in(model: nn.Module) -> list[nn.modules.conv._ConvNd]:
    return [each for each in model.modules() if isinstance(each, nn.modules.conv._ConvNd)]


def round_convolutions(model: nn.Module) -> None:
    """Makes each of them round its weight and its input to TF32."""

    def rounded(x: Tensor) -> Tensor:
        return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    for each in convolutions_in(model):
        each.weight.copy_(rounded(each.weight))
        each.register_forward_pre_hook(lambda _, inputs: tree_map_only(Tensor, rounded, inputs))


def with_floats_as(dtype: torch.dtype, inputs: list[Any]) -> list[Any]:
    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if x.is_floating_point() else x

    return list(tree_map_only(Tensor, cast, inputs))


def results_of(function: Callable[..., Any], inputs: list[Any]) -> list[Tensor]:
    torch.manual_seed(1)
    return [x for x in tree_leaves(function(*inputs)) if isinstance(x, Tensor)]


def host_timer(call: Callable[[], object]) -> Callable[[], float]:
    def seconds() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return seconds


def gpu_timer(call: Callable[[], object]) -> Callable[[], float]:
    """Times the GPU's work alone: a kernel spins until the host has queued all the launches."""
    fastest_clock, longest_spin = 2.5e9, 0.1
    torch.cuda.synchronize()
    spin = min(1.5 * host_timer(call)(), longest_spin)

    def seconds() -> float:
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        torch.cuda._sleep(round(spin * fastest_clock))  # type: ignore[no-untyped-call]
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return seconds


def median_seconds(calls: dict[str, Callable[[], object]], device: str) -> dict[str, float]:
    """The runners take turns."""
    for call in calls.values():
        call()
    timer = host_timer if device == "cpu" else gpu_timer
    timers = [timer(call) for call in calls.values()]
    rounds: list[list[float]] = []
    end = time.monotonic() + SAMPLING_SECONDS
    while len(rounds) < (MOST_SAMPLES if time.monotonic() < end else LEAST_SAMPLES):
        rounds.append([each() for each in timers])
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def require_all_compiled() -> None:
    reports = snell.reports()
    if fallbacks := sorted({op for report in reports for op in report.fallbacks}):
        raise Refusal(f"fallback: {', '.join(fallbacks)}")
    if not reports:
        raise Refusal("fallback: PyTorch compiled no graph")


def compare_runners(case: Case, settings: Settings, parent: Connection) -> None:
    parent.send(("stage", "eager"))
    if case.mode == "tf32":
        torch.set_float32_matmul_precision("high")
    program = Program(case, settings)
    if settings.device == "cuda":
        parent.send(("needs", program.bytes_needed()))
        parent.recv()  # It answers once the other cases leave that much memory.
    model, inputs = program.make()
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        raise Refusal("PyTorch gives its RNN modules to no compiler")
    expected = results_of(model, inputs)
    torch.cuda.empty_cache()
    runners: dict[str, Callable[..., Any]] = {"eager": model}
    backends: dict[str, Any] = {
        "snell": {"libraries": False, "search_seconds": settings.search_seconds}
    }
    if settings.inductor:
        backends["inductor"] = None
    for backend, options in backends.items():
        inputs.clear()
        model, inputs = program.make()
        runners[backend] = torch.compile(model, backend=backend, dynamic=False, options=options)
        parent.send(("stage", backend))
        actual = results_of(runners[backend], inputs)
        parent.send(("compiled", backend))
        if backend == "snell":
            require_all_compiled()
        program.check(actual, expected, program.may_round(model))
        del actual
        torch.cuda.empty_cache()
    del expected
    parent.send(("stage", "timing"))
    parent.recv()  # It answers once the other cases are paused.
    calls = {name: partial(function, *inputs) for name, function in runners.items()}
    parent.send(("seconds", median_seconds({**calls}, settings.device)))


def run_case(case: Case, settings: Settings, parent: Connection) -> None:
    os.setsid()  # The parent pauses and ends the compilers' processes along with this one.
    with open(settings.folder / "output", "w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    for name in ("SNELL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[name] = str(settings.folder / name)
    warnings.simplefilter("ignore")
    try:
        with torch.no_grad():
            compare_runners(case, settings, parent)
    except Refusal as refusal:
        parent.send(("error", str(refusal)))
    except Exception as error:
        parent.send(("error", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))
