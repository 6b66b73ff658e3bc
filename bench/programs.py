"""Runs programs in KernelBench's format through Snell, beside eager PyTorch and Inductor, and
prints the distribution of Snell's speed. A program is a Python file that defines Model,
get_init_inputs and get_inputs."""

import argparse
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from program_case import Settings, run_case
from program_results import MODES, Case, Outcome, append, distribution, load
from results import BenchError, exit_code

ROOT = Path(__file__).resolve().parent.parent
PROCESSES = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class Attempt:
    case: Case
    #: After the case has run out of memory beside others.
    alone: bool = False
    #: If Inductor has failed on it, it is run again without.
    inductor_failure: str = ""


class Worker:
    """The process of one attempt. Its times are by a clock that stops while it is paused."""

    def __init__(self, attempt: Attempt, options: argparse.Namespace, hardware: str) -> None:
        self.attempt = attempt
        self.outcome = Outcome(attempt.case.file, attempt.case.mode, hardware)
        self.outcome.inductor_failure = attempt.inductor_failure
        self.stage, self.error = "start", ""
        self.bytes_needed = 0
        self._timeout = options.timeout
        self._stage_began, self._paused_at = time.monotonic(), 0.0
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        with_inductor = options.inductor and not attempt.inductor_failure
        settings = Settings(options.device, options.search, with_inductor, Path(self._folder.name))
        self.pipe, theirs = PROCESSES.Pipe()
        self._process = PROCESSES.Process(target=run_case, args=(attempt.case, settings, theirs))
        self._process.start()
        theirs.close()

    @property
    def is_done(self) -> bool:
        return bool(self.error or self.outcome.seconds)

    def listen(self) -> None:
        """Takes in what the process has said, and notices if it has died or is overdue."""
        is_alive = self._process.is_alive()
        with suppress(EOFError, ConnectionError):
            while not self.is_done and self.pipe.poll():
                self._note(*self.pipe.recv())
        if self.is_done:
            return
        if not is_alive:
            self.error = f"crashed with status {self._process.exitcode}{self._last_words()}"
        elif self.stage != "waiting" and time.monotonic() - self._stage_began > self._timeout:
            self.error = f"timeout: {self.stage} took over {self._timeout:g} s"

    def go_on(self, stage: str) -> None:
        """Answers a process that waits."""
        self._note("stage", stage)
        with suppress(ConnectionError):
            self.pipe.send("go")

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)
        self._paused_at = time.monotonic()

    def resume(self) -> None:
        self._stage_began += time.monotonic() - self._paused_at
        self._signal(signal.SIGCONT)

    @property
    def is_exiting(self) -> bool:
        """One that has been timed gets a moment to release its semaphores."""
        is_recent = time.monotonic() - self._stage_began < 2
        return bool(self.outcome.seconds) and is_recent and self._process.is_alive()

    def end(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.join()
        self.pipe.close()
        self._folder.cleanup()

    def _note(self, kind: str, value: Any) -> None:
        if kind == "stage":
            self.stage, self._stage_began = value, time.monotonic()
        elif kind == "needs":
            self.stage, self.bytes_needed = "waiting", value
        elif kind == "compiled":
            self.outcome.first_call_seconds[value] = time.monotonic() - self._stage_began
        elif kind == "seconds":
            self.outcome.seconds, self._stage_began = value, time.monotonic()
        else:
            self.error = value

    def _signal(self, number: int) -> None:
        assert self._process.pid
        with suppress(ProcessLookupError):
            # Until its first message, it may not have a process group of its own.
            (os.kill if self.stage == "start" else os.killpg)(self._process.pid, number)

    def _last_words(self) -> str:
        output = Path(self._folder.name, "output")
        lines = output.read_text(errors="replace").split("\n") if output.exists() else []
        return next((f": {line[:300]}" for line in reversed(lines) if line.strip()), "")


def time_alone(worker: Worker, others: list[Worker]) -> None:
    for other in others:
        other.pause()
    worker.go_on("timing")
    while not worker.is_done:
        wait([worker.pipe], 0.1)
        worker.listen()
    for other in others:
        other.resume()


def share_memory(workers: list[Worker], capacity: float) -> None:
    """Lets the cases that wait go on, as far as they fit beside those that run."""
    for worker in workers:
        taken = sum(each.bytes_needed for each in workers if each.stage != "waiting")
        if worker.stage == "waiting" and (taken == 0 or taken + worker.bytes_needed <= capacity):
            worker.go_on("eager")


def second_attempt(worker: Worker, jobs: int) -> Attempt | None:
    if "out of memory" in worker.error.lower() and jobs > 1 and not worker.attempt.alone:
        return replace(worker.attempt, alone=True)
    if worker.error and worker.stage == "inductor":
        return replace(worker.attempt, inductor_failure=worker.error)
    return None


def run_all(
    cases: list[Case], options: argparse.Namespace, hardware: str
) -> Generator[Outcome, None, None]:
    waiting = deque(map(Attempt, cases))
    workers: list[Worker] = []
    # The rest is for intermediates, and for each process's own share.
    capacity = 0.65 * torch.cuda.mem_get_info()[1] if options.device == "cuda" else math.inf

    def has_room() -> bool:
        attempts = [waiting[0], *(worker.attempt for worker in workers)]
        if any(each.alone for each in attempts):
            return not workers
        working = sum(worker.stage != "waiting" for worker in workers)
        return bool(working < options.jobs and len(workers) < 2 * options.jobs)

    try:
        while waiting or workers:
            while waiting and has_room():
                workers.append(Worker(waiting.popleft(), options, hardware))
            share_memory(workers, capacity)
            wait([worker.pipe for worker in workers if not worker.is_done], 0.1)
            for worker in list(workers):
                worker.listen()
                if worker.stage == "timing" and not worker.is_done:
                    time_alone(worker, [other for other in workers if other is not worker])
                if not worker.is_done or worker.is_exiting:
                    continue
                worker.end()
                workers.remove(worker)
                if again := second_attempt(worker, options.jobs):
                    waiting.append(again)
                elif worker.stage == "eager":
                    yield replace(worker.outcome, skipped=worker.error)
                else:
                    yield replace(worker.outcome, failure=worker.error)
    finally:
        for worker in workers:
            worker.end()


def files_in(paths: list[Path]) -> list[str]:
    files: list[Path] = []
    for path in paths:
        found = sorted(path.rglob("*.py")) if path.is_dir() else [path]
        if not found or not found[0].is_file():
            raise BenchError(f"{path}: there is no Python file there")
        files += found
    return list(dict.fromkeys(str(file.resolve()) for file in files))


def run_programs(options: argparse.Namespace) -> int:
    files = files_in(options.paths)
    if options.device == "cuda" and not torch.cuda.is_available():
        raise BenchError("PyTorch finds no GPU")
    is_cpu = options.device == "cpu"
    hardware = f"{torch.get_num_threads()} CPU threads" if is_cpu else torch.cuda.get_device_name()
    # Otherwise importing Dynamo starts CUDA, which the cases' forked processes then cannot use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    PROCESSES.set_forkserver_preload(["torch._dynamo"])
    outcomes = load(options.out) if options.resume and options.out.exists() else []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    if not outcomes:
        options.out.write_text("")
    done = {Case(each.file, each.mode) for each in outcomes}
    cases = [Case(file, mode) for mode in dict.fromkeys(options.modes) for file in files]
    cases = [case for case in cases if case not in done]
    if options.jobs > 1:
        # Neighbours in a folder tend to be alike, so the large ones would all wait for memory.
        random.Random(0).shuffle(cases)
        # Or else each case would start a process of Inductor's for every core.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with closing(run_all(cases, options, hardware)) as results:
        for number, outcome in enumerate(results, 1):
            append(options.out, outcome)
            outcomes.append(outcome)
            print(f"{number}/{len(cases)} {outcome.mode:4} {outcome}", file=sys.stderr, flush=True)
    print(*distribution(outcomes), sep="\n")
    return 1 if any(each.failure for each in outcomes) else 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench --programs", description=__doc__)
    add = parser.add_argument
    add("paths", type=Path, nargs="+", metavar="PATH", help="a program, or a folder of them")
    add("--modes", nargs="+", choices=MODES, default=MODES, help="(default: all)")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--search", type=float, default=0, help="seconds for each graph (default: 0)")
    add("--jobs", type=int, help="cases that compile at once (default: one for each core)")
    add("--timeout", type=float, default=300, help="seconds for each stage (default: 300)")
    add("--no-inductor", dest="inductor", action="store_false", help="compare with eager alone")
    add("--out", type=Path, default=ROOT / "build/bench/programs.jsonl", metavar="FILE.jsonl")
    add("--resume", action="store_true", help="keep the file's results, and run the other cases")
    options = parser.parse_args()
    if not 0 <= options.search < math.inf:
        parser.error("--search must be a number from 0 up")
    if not options.timeout > options.search:
        parser.error("--timeout must be longer than --search")
    if options.out.suffix != ".jsonl":
        parser.error("the name for --out must end in .jsonl")
    if options.jobs is None:
        options.jobs = 1 if options.search else len(os.sched_getaffinity(0))
    if options.jobs < 1 or (options.search and options.jobs > 1):
        parser.error("--jobs must be at least 1, and a search needs the device to itself")
    return options


def main() -> int:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # No case may be left paused.
    return run_programs(options)


if __name__ == "__main__":
    sys.exit(exit_code(main))
