"""Times each workload in Snell and in its peer, in turns, on one GPU."""

import argparse
import ctypes
import functools
import math
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from workloads import PROGRAMS, WORKLOADS, Function, Workload

ROTATED_BYTES = 150e6
SAMPLE_SECONDS = 2e-3
SAMPLES = 11
REST = 6
"""After each sample, this many times its length: a card that never rests lowers its clock."""


class Snell:
    def __init__(self, build: Path) -> None:
        os.environ.setdefault("SNELL_WORKER", str(build / "snell-worker"))
        self.library = ctypes.CDLL(str(build / "bench_bridge.so"))

    def call(self, name: str, *arguments: object) -> None:
        function = self.library[name]
        function.restype = ctypes.c_char_p
        if error := function(*arguments):
            raise RuntimeError(error.decode())

    def load(self, sets: list[list[Tensor]]) -> None:
        self.call("reset")
        for number, inputs in enumerate(sets):
            for x in (x.cpu() for x in inputs):
                shape = (ctypes.c_int64 * x.dim())(*x.shape)
                self.call("add_input", number, ctypes.c_void_p(x.data_ptr()), shape, x.dim())

    def result(self, like: Tensor) -> Tensor:
        result = torch.empty(like.shape, dtype=like.dtype)
        self.call("run", ctypes.c_void_p(result.data_ptr()), ctypes.c_size_t(result.nbytes))
        return result.cuda()

    def seconds(self, rounds: int) -> float:
        seconds = ctypes.c_double()
        self.call("seconds_per_run", rounds, ctypes.byref(seconds))
        return seconds.value

    def describe(self) -> tuple[str, int]:
        text, scratch = ctypes.c_char_p(), ctypes.c_size_t()
        self.call("describe", ctypes.byref(text), ctypes.byref(scratch))
        return (text.value or b"").decode(), scratch.value


def replayed(function: Function, sets: list[list[Tensor]], rounds: int) -> Callable[[], float]:
    """A timer of one call, from a CUDA graph of many."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for inputs in sets * rounds:
            function(*inputs)

    def seconds() -> float:
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / (len(sets) * rounds)

    return seconds


def medians(timers: list[Callable[[], float]], calls: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in timers]
    for _ in range(SAMPLES):
        for timer, times in zip(timers, samples, strict=True):
            times.append(timer())
            time.sleep(REST * times[-1] * calls)
    return [statistics.median(times) for times in samples]


def measure(snell: Snell, workload: Workload, search_seconds: float, explain: bool) -> str:
    sets = [workload.make_inputs()]
    count = math.ceil(ROTATED_BYTES / sum(x.nbytes for x in sets[0]))
    sets += [workload.make_inputs() for _ in range(count - 1)]
    peer = workload.make_peer()
    theirs = peer(*sets[0])
    exact = PROGRAMS[workload.program](*(x.float() for x in sets[0]))

    def error(result: Tensor) -> float:
        return float((result.float() - exact).norm() / exact.norm())

    snell.load(sets)
    cells = [workload.name]
    for budget in (0.0, search_seconds):
        snell.call("build", workload.program.encode(), ctypes.c_double(budget))
        rounds = math.ceil(SAMPLE_SECONDS / (snell.seconds(1) * len(sets)))
        timers: list[Callable[[], float]] = [
            functools.partial(snell.seconds, rounds),
            replayed(peer, sets, rounds),
        ]
        ours, others = medians(timers, rounds * len(sets))
        cells.append(f"{1e6 * ours:.1f}")
    report, scratch = snell.describe()
    errors = f"{error(snell.result(theirs)):.1e} / {error(theirs):.1e}"
    cells += [f"{workload.peer} {1e6 * others:.1f}", f"{others / ours:.2f}", errors]
    return f"| {' | '.join(cells)} | {scratch / 1e6:.1f} |" + (f"\n{report}" if explain else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only workloads that match it")
    parser.add_argument("--search", type=float, default=25, help="seconds for each workload")
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    parser.add_argument("--explain", action="store_true", help="print each program's report")
    arguments = parser.parse_args()
    snell = Snell(arguments.build.resolve())
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| workload | first plan, µs | searched | peer | speed | error, ours / peer's | MB |")
    print("|---|---|---|---|---|---|---|")
    for workload in WORKLOADS:
        if re.search(arguments.pattern, workload.name):
            print(measure(snell, workload, arguments.search, arguments.explain), flush=True)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
