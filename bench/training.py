"""Times training beside PyTorch: a step of GPT-2, attention with its gradients, and PPO's rollouts.

On the CPU the sizes are tiny and the peer is eager PyTorch, which only shows that the script works.
"""

import argparse
import copy
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import snell
import torch
from cartpole import HORIZON, Rollout
from gpt2 import Config, Gpt2, graph_loss
from kernels import LONGEST_REST, REST, in_turns
from results import Measurement, save_measurements
from torch import Tensor
from torch.utils.dlpack import from_dlpack

RATE = 3e-4
Step = Callable[[], Any]


def timer(step: Step, on_gpu: bool, rounds: int) -> Callable[[], float]:
    """Of one call among several in a row, by the wall clock. It rests afterwards."""

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds() -> float:
        start = now()
        for _ in range(rounds):
            step()
        elapsed = now() - start
        time.sleep(min(REST * elapsed, LONGEST_REST / 4))
        return elapsed / rounds

    return seconds


def traced(step: Step) -> list[tuple[str, float]]:
    """Each launch's name and µs. Where two overlap, the time counts for the earlier one."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_bytes())["traceEvents"]
    launches, busy_until = [], 0.0
    for event in sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"]):
        end = max(busy_until, event["ts"] + event["dur"])
        launches.append((event["name"], end - max(busy_until, event["ts"])))
        busy_until = end
    return launches


def print_kernels(runner: str, step: Step, reports: list[snell.ProgramReport]) -> None:
    """Where a step's time goes. `reports` are of the programs that it runs, in order."""
    kernels = {kernel.name: kernel for report in reports for kernel in report.kernels}
    ours = iter([report.kernels[place].name for report in reports for place in report.launches])
    totals: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for launch, microseconds in traced(step):
        name = next(ours, launch) if launch == "snell_kernel" else launch[:100]
        totals[name] = totals.get(name, 0) + microseconds
        counts[name] += 1
    total = sum(totals.values())
    print(f"\n{runner}: {counts.total()} launches, {total:.0f} µs\n")
    print("| µs in all | times | each | estimate | kernel |\n|---|---|---|---|---|")
    for name in sorted(totals, key=totals.__getitem__, reverse=True):
        if totals[name] < total / 300:
            break
        count, estimate, about = counts[name], "", name
        if kernel := kernels.get(name):
            count, estimate = kernel.count, f"{1e6 * kernel.estimated_seconds:.1f}"
            result = "; ".join(re.findall(r"with p = (\w+\[.*?\])", kernel.terms))
            about = f"{name[:8]} {result} by {kernel.schedule.replace('|', '/')[:70]}"
        print(f"| {totals[name]:.0f} | {count} | {totals[name] / count:.1f} | {estimate} | {about}")


class OneProgram:
    """Forward, backward and AdamW in one graph."""

    def __init__(self, config: Config, model: Gpt2, batch: list[Tensor], **options: Any) -> None:
        graph, self.state = snell.Graph(), snell.TrainingState(options["device"])
        trainer = snell.Trainer(graph, self.state)
        weights = {name: trainer.parameter(name, x) for name, x in model.state_dict().items()}
        self.inputs = dict(zip(["ids", "targets"], batch, strict=True))
        ports = [
            graph.input(name, list(x.shape), snell.DType.I64) for name, x in self.inputs.items()
        ]
        loss = graph_loss(config, weights, *ports)
        trainer.adamw(snell.grad(loss, weights), RATE)
        graph.output("loss", loss)
        start = time.perf_counter()
        self.program = snell.compile(graph, libraries=False, examples=self.inputs, **options)
        self.compile_seconds = time.perf_counter() - start

    def __call__(self) -> Tensor:
        return from_dlpack(self.program.run(self.inputs)["loss"])

    def peak_bytes(self) -> int:
        held = sum(from_dlpack(buffer).nbytes for buffer in self.state.buffers().values())
        return held + self.program.report().scratch_bytes


def module_step(model: Gpt2, batch: list[Tensor], **options: Any) -> Step:
    model = copy.deepcopy(model).to(batch[0].device)
    compiled = torch.compile(model, dynamic=False, **options)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def step() -> Tensor:
        loss: Any = compiled(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()  # type: ignore[no-any-return]

    return step


def gpt2(arguments: argparse.Namespace) -> list[Measurement]:
    on_gpu = arguments.device != "cpu"
    config = Config() if on_gpu else Config(1, 32, 2, 16, 2, 96)
    model = Gpt2(config)
    # As in a text, a word's frequency falls with its rank.
    chances = 1 / torch.arange(1.0, config.words + 1)
    text = chances.multinomial(config.batch * (config.length + 1), True).view(config.batch, -1)
    batch = [x.contiguous().to(arguments.device) for x in (text[:, :-1], text[:, 1:])]
    options = {"search_seconds": arguments.search, "libraries": False, "fallback": False}
    backends: dict[str, dict[str, Any]] = {}
    if "compile" in arguments.runners:
        backends["Snell, torch.compile"] = {"backend": "snell", "options": options}
    if "peer" in arguments.runners:
        backends["Inductor" if on_gpu else "eager"] = {"disable": not on_gpu}

    steps: dict[str, Step] = {}
    peaks, losses, firsts, reports = {}, {}, {}, {}
    device = snell.Device(arguments.device)
    limit = arguments.memory_limit and int(arguments.memory_limit)
    settings = {"device": device, "search_seconds": arguments.search, "memory_limit": limit}
    make = partial(OneProgram, config, model, batch, **settings)
    with ThreadPoolExecutor(1) as pool:
        # Compiling overlaps the others', unless it has to measure.
        pending = pool.submit(make)
        if arguments.search > 0:
            pending.result()
        for runner, backend in backends.items():
            before, start = torch.cuda.memory_allocated() if on_gpu else 0, time.perf_counter()
            known = len(snell.reports())
            step = steps[runner] = module_step(model, batch, **backend)
            losses[runner] = [step().item() for _ in range(4)]
            firsts[runner] = time.perf_counter() - start
            reports[runner] = [each.report for r in snell.reports()[known:] for each in r._parts]
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
                step()
                peaks[runner] = torch.cuda.max_memory_allocated() - before
        whole, runner = pending.result(), "Snell, one program"
    steps = {runner: whole} | steps
    losses[runner] = [whole().item() for _ in range(4)]
    peaks[runner], firsts[runner] = whole.peak_bytes(), whole.compile_seconds
    reports[runner] = [whole.program.report()]

    timers = {runner: timer(step, on_gpu, 4) for runner, step in steps.items()}
    times = in_turns("gpt-2 training step", timers, "ms")
    print(
        "| GPT-2 | ms | speed | peak MB | compiling, s | first losses |\n|---|---|---|---|---|---|"
    )
    for each in times:
        runner = each.runner
        print(
            f"| {runner} | {each.median:.2f} | {times[-1].median / each.median:.2f}× "
            f"| {peaks.get(runner, 0) / 1e6:.0f} | {firsts[runner]:.0f} "
            f"| {' '.join(f'{loss:.3f}' for loss in losses[runner])} |",
            flush=True,
        )
    for runner, step in steps.items() if arguments.kernels and on_gpu else []:
        print_kernels(runner, step, reports[runner])
    if arguments.explain:
        print(*(report for each in reports.values() for report in each), sep="\n")
    return times


def attention_with_gradients(tensors: dict[str, Tensor], device: str) -> snell.Program:
    """Causal, and written naively."""
    graph = snell.Graph()
    shape = list(tensors["q"].shape)
    q, k, v, weights = (graph.input(name, shape, snell.DType.BF16) for name in tensors)
    places = snell.arange(graph, 0, shape[-2])
    scores = q @ snell.transpose(k, -1, -2) * shape[-1] ** -0.5
    y = snell.softmax(snell.where(places <= snell.unsqueeze(places, 1), scores, -torch.inf), -1) @ v
    for name, result in zip("qkvy", [*snell.grad(y, [q, k, v], weights), y], strict=True):
        graph.output(f"result {name}", result)
    return snell.compile(graph, device=snell.Device(device), libraries=False)


def fused_attention(q: Tensor, k: Tensor, v: Tensor, weights: Tensor) -> list[Tensor]:
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return [*torch.autograd.grad(y, [q, k, v], weights), y.detach()]


def attention(arguments: argparse.Namespace) -> list[Measurement]:
    on_gpu = arguments.device != "cpu"
    measurements = []
    print("| attention and its gradients | intermediates, MB | Snell, ms | fused | difference |")
    print("|---|---|---|---|---|")
    for length in (4096, 32768) if on_gpu else (64,):
        make = partial(torch.randn, 1, 8, length, 64, device=arguments.device, dtype=torch.bfloat16)
        tensors = {name: make() for name in ("q", "k", "v", "weights")}
        results = {f"result {name}": make() for name in "qkvy"}
        program = attention_with_gradients(tensors, arguments.device)
        ours, peer = partial(program.run, tensors, results), partial(fused_attention, **tensors)
        row = f"1×8×{length}×64"
        timers = {"Snell, first plan": timer(ours, on_gpu, 2), "fused": timer(peer, on_gpu, 2)}
        measurements += in_turns(f"attention with gradients {row}", timers, "ms")
        pairs = zip(results.values(), peer(), strict=True)
        difference = max(float((a - b).float().norm() / b.float().norm()) for a, b in pairs)
        print(
            f"| {row} | {program.report().scratch_bytes / 1e6:.1f} | {measurements[-2].median:.2f} "
            f"| {measurements[-1].median:.2f} | {difference:.1e} |",
            flush=True,
        )
    return measurements


def ppo(arguments: argparse.Namespace) -> list[Measurement]:
    """The example trains to its goal, and prints the speed of every tenth rollout."""
    count = 256 if arguments.device == "cpu" else 4096
    printed = subprocess.check_output([arguments.ppo, "0", str(count)], text=True)
    ours = [1e3 * HORIZON * count / float(x) for x in re.findall(r"at (\S+) steps/s", printed)]
    row = f"ppo rollout {HORIZON}×{count}"
    rollout = Rollout(count, arguments.device)
    rollout()
    (peer,) = in_turns(row, {"eager": timer(rollout, arguments.device != "cpu", 2)}, "ms")
    median = statistics.median(ours)
    print(f"{row}: {median:.3f} ms, and eager {peer.median:.3f}: {peer.median / median:.1f}×")
    print(printed.splitlines()[-1])
    return [Measurement(row, "Snell, first plan", "ms", ours), peer]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of 'gpt2', 'attention' and 'ppo'")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--search", type=float, default=0, help="seconds for each of GPT-2's graphs"
    )
    parser.add_argument(
        "--memory-limit", type=float, metavar="BYTES", help="for the one program's intermediates"
    )
    parser.add_argument(
        "--runners",
        nargs="*",
        choices=["compile", "peer"],
        default=["compile", "peer"],
        help="what GPT-2's one program is timed beside: Snell through torch.compile, and the peer",
    )
    parser.add_argument("--kernels", action="store_true", help="show where a step's time goes")
    parser.add_argument("--explain", action="store_true", help="print GPT-2's reports")
    parser.add_argument("--ppo", type=Path, default=Path(__file__).parent / "../build/example_ppo")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every sample there")
    arguments = parser.parse_args()
    print(f"{snell.Device(arguments.device).description}, PyTorch {torch.__version__}")
    measurements = []
    for study in (gpt2, attention, ppo):
        if re.search(arguments.pattern, study.__name__):
            print(flush=True)
            torch.manual_seed(0)
            measurements += study(arguments)
    if arguments.json:
        save_measurements(arguments.json, measurements)


if __name__ == "__main__":
    main()
