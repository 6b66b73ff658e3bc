"""Times each workload in Snell and in its peer, in turns, on one GPU."""

import argparse
import math
import re
import time
from collections.abc import Callable
from pathlib import Path

import snell
import torch
from results import Measurement, save_measurements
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


def in_turns(row: str, timers: dict[str, Callable[[], float]], unit: str) -> list[Measurement]:
    samples: dict[str, list[float]] = {runner: [] for runner in timers}
    for _ in range(SAMPLES):
        for runner, timer in timers.items():
            samples[runner].append({"µs": 1e6, "ms": 1e3}[unit] * timer())
    return [Measurement(row, runner, unit, times) for runner, times in samples.items()]


def measure(workload: Workload, search_seconds: float, explain: bool) -> list[Measurement]:
    """Prints the table's row too."""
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
    timers = {}
    runners = ["Snell, first plan", "Snell, searched", workload.peer]
    for runner, each in zip(runners, functions, strict=True):
        once = replayed(each, sets[:1], 1)()
        used = sets[: math.ceil(LONGEST_SAMPLE_SECONDS / once)]
        timers[runner] = replayed(each, used, math.ceil(SAMPLE_SECONDS / (once * len(used))))
    measurements = in_turns(workload.name, timers, "µs")
    first, searched, peer = (each.median for each in measurements)
    report = snell.reports()[-1]
    print(
        f"| {workload.name} | {first:.1f} | {searched:.1f} | {workload.peer} {peer:.1f} "
        f"| {peer / searched:.2f}× | {max(errors[:2]):.1e} / {errors[2]:.1e} "
        f"| {report.scratch_bytes / 1e6:.1f} |" + (f"\n{report}" if explain else ""),
        flush=True,
    )
    return measurements if search_seconds > 0 else [measurements[0], measurements[2]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only workloads that match it")
    parser.add_argument("--search", type=float, default=15, help="seconds for each workload")
    parser.add_argument("--explain", action="store_true", help="print each program's report")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every sample there")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| workload | first plan, µs | searched | peer | speed | error, ours / peer's | MB |")
    print("|---|---|---|---|---|---|---|")
    measurements = []
    for workload in WORKLOADS:
        if re.search(arguments.pattern, workload.name):
            measurements += measure(workload, arguments.search, arguments.explain)
            torch.cuda.empty_cache()
    if arguments.json:
        save_measurements(arguments.json, measurements)


if __name__ == "__main__":
    main()
