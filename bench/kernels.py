"""Times each workload in Snell and in its peer, in turns, on one GPU."""

import argparse
import math
import re
import statistics
import time
from collections.abc import Callable

import snell
import torch
from torch import Tensor
from workloads import PROGRAMS, WORKLOADS, Function, Workload

ROTATED_BYTES = 150e6
SAMPLE_SECONDS = 2e-3
LONGEST_SAMPLE_SECONDS = 0.1
"""A function that is slower than this over all of its inputs gets only some of them."""
SAMPLES = 11
REST = 6
"""After each sample, this many times its length: a card that never rests lowers its clock."""
LONGEST_REST = 0.5


def replayed(function: Function, sets: list[list[Tensor]], rounds: int) -> Callable[[], float]:
    """A timer of one call, from a CUDA graph of many. It rests afterwards."""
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
        elapsed = float(start.elapsed_time(end)) / 1e3
        time.sleep(min(REST * elapsed, LONGEST_REST))
        return elapsed / (len(sets) * rounds)

    return seconds


def medians(timers: list[Callable[[], float]]) -> list[float]:
    samples: list[list[float]] = [[] for _ in timers]
    for _ in range(SAMPLES):
        for timer, times in zip(timers, samples, strict=True):
            times.append(timer())
    return [statistics.median(times) for times in samples]


def measure(workload: Workload, search_seconds: float, explain: bool) -> str:
    torch.compiler.reset()
    program = PROGRAMS[workload.program]
    sets = [workload.make_inputs()]
    count = math.ceil(ROTATED_BYTES / sum(x.nbytes for x in sets[0]))
    sets += [workload.make_inputs() for _ in range(count - 1)]
    exact = program(*(x.float() for x in sets[0])).float()

    def with_snell(seconds: float) -> Function:
        options = {"fallback": False, "libraries": False, "search_seconds": seconds}
        return torch.compile(program, backend="snell", dynamic=False, options=options)  # type: ignore[arg-type]

    functions = [with_snell(0), with_snell(search_seconds), workload.make_peer()]
    errors = [float((each(*sets[0]).float() - exact).norm() / exact.norm()) for each in functions]
    timers = []
    for each in functions:
        once = replayed(each, sets[:1], 1)()
        used = sets[: math.ceil(LONGEST_SAMPLE_SECONDS / once)]
        timers.append(replayed(each, used, math.ceil(SAMPLE_SECONDS / (once * len(used)))))
    first, searched, peer = (1e6 * each for each in medians(timers))
    report = snell.reports()[-1]
    return (
        f"| {workload.name} | {first:.1f} | {searched:.1f} | {workload.peer} {peer:.1f} "
        f"| {peer / searched:.2f}× | {max(errors[:2]):.1e} / {errors[2]:.1e} "
        f"| {report.scratch_bytes / 1e6:.1f} |" + (f"\n{report}" if explain else "")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only workloads that match it")
    parser.add_argument("--search", type=float, default=15, help="seconds for each workload")
    parser.add_argument("--explain", action="store_true", help="print each program's report")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| workload | first plan, µs | searched | peer | speed | error, ours / peer's | MB |")
    print("|---|---|---|---|---|---|---|")
    for workload in WORKLOADS:
        if re.search(arguments.pattern, workload.name):
            print(measure(workload, arguments.search, arguments.explain), flush=True)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
