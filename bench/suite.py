"""Runs the benchmarks that this machine can run, beside the peers that it has, and writes the
results as JSON and as a page. Or compares two such runs."""

import argparse
import ctypes
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from charts import page
from results import BenchError, Measurement, Run, compare, exit_code, load, save, write_atomically

ROOT = Path(__file__).resolve().parent.parent
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, DECODE_TOKENS = 256, 128
INSTRUCTION_SETS = "amx_int8 avx512_vnni avx512 avx_vnni avx2 avx ssse3 sse3 sve dotprod neon"
"""As ggml names them, the strongest of each architecture first."""


@dataclass
class Job:
    name: str
    measure: Callable[[], Iterator[Measurement]]
    obstacle: str = ""
    """Why it cannot run here."""


def execute(command: list[str]) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode != 0:
        cause = " ".join(done.stderr.strip().splitlines()[-2:])
        raise BenchError(f"{Path(command[0]).name} ended with status {done.returncode}: {cause}")
    return done


def shown(command: list[str]) -> str:
    """The command as it would be typed in any checkout."""
    return shlex.join(word.removeprefix(f"{ROOT}/") for word in command)


def snell_bench(
    name: str, flags: list[str], options: argparse.Namespace, prompt: int = PROMPT_TOKENS
) -> Iterator[Measurement]:
    command = [options.snell, "bench", *flags, "--no-libraries", "--json"]
    command += ["--prompt-tokens", str(prompt), "--max-tokens", str(DECODE_TOKENS)]
    command += ["--repeats", str(options.repeats)]
    runners = {"Snell, first plan": command}
    if options.search > 0:
        runners["Snell, searched"] = [*command, "--search", f"{options.search:g}"]
    for runner, words in runners.items():
        result = json.loads(execute(words).stdout)
        for phase in ("decode", "prefill"):
            samples = result[f"{phase}_samples"]
            yield Measurement(f"{name}: {phase}", runner, "tokens/s", samples, shown(words))


def instruction_set(llama_bench: str) -> str:
    """What its CPU library was built for. llama-bench does not say, so the library is asked."""
    try:
        loaded = execute([llama_bench, "--list-devices"]).stderr
        pattern = r"/\S*libggml-cpu\S*"
        found = re.search(pattern, loaded) or re.search(
            pattern, execute(["ldd", llama_bench]).stdout
        )
        library = ctypes.CDLL(found[0]) if found else None
    except (BenchError, OSError):
        library = None
    for name in INSTRUCTION_SETS.split():
        if getattr(library, f"ggml_cpu_has_{name}", lambda: False)():
            return f"{name.upper()} build"
    return "unknown instruction set"


def llama_bench(name: str, program: str, options: argparse.Namespace) -> Iterator[Measurement]:
    runner = f"llama.cpp, {instruction_set(program)}"
    command = [program, "-m", str(options.gguf), "-t", str(options.threads), "-ngl", "0"]
    command += ["-dev", "none", "-r", str(options.repeats), "-o", "json"]
    # Snell decodes after its prompt, so the peer starts at the same depth.
    for phase, sizes in (
        ("decode", f"-p 0 -n {DECODE_TOKENS} -d {PROMPT_TOKENS}"),
        ("prefill", f"-p {PROMPT_TOKENS} -n 0"),
    ):
        words = command + sizes.split()
        (result,) = json.loads(execute(words).stdout)
        line = f"{shown(words)}  # {result['build_commit']}, backends {result['backends']}"
        yield Measurement(f"{name}: {phase}", runner, "tokens/s", result["samples_ts"], line)


def torch_script(script: str, pattern: str, options: argparse.Namespace) -> Iterator[Measurement]:
    words = [str(ROOT / "bench" / script), pattern, "--search", f"{options.search:g}"]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "measurements.json")
        execute([sys.executable, *words, "--json", str(file)])
        for fields in json.loads(file.read_bytes()):
            yield Measurement(**fields | {"command": shown(["python", *words])})


def cpu_jobs(options: argparse.Namespace) -> Iterator[Job]:
    device = ["--device", "cpu", "--threads", str(options.threads)]
    for weights in ("bf16", "q8_0", "q4_k_m"):
        name = f"cpu smollm2 {weights}"
        flags = [SMALL_MODEL, *device, "--dtype" if weights == "bf16" else "--quantize", weights]
        yield Job(name, partial(snell_bench, name, flags, options))
    name = f"cpu gguf {options.gguf.stem}" if options.gguf else "cpu gguf"
    obstacle = "" if options.gguf else "it needs --gguf FILE"
    flags = [str(options.gguf), *device, "--activations", "int8"]
    yield Job(name, partial(snell_bench, name, flags, options), obstacle)
    program = shutil.which("llama-bench") or ""
    obstacle = obstacle or ("" if program else "llama-bench is not on PATH")
    yield Job(f"{name} in llama.cpp", partial(llama_bench, name, program, options), obstacle)


def gpu_jobs(options: argparse.Namespace, obstacle: str) -> Iterator[Job]:
    model = [str(ROOT / "bench/llama-3-8b"), "--random-weights", "--device", "cuda"]
    for weights in ("bf16", "q8_0", "q4_k_m", "mxfp4", "nvfp4", "fp8"):
        name = f"gpu llama-3-8b {weights}"
        flags = [*model, "--dtype" if weights == "bf16" else "--quantize", weights]
        yield Job(name, partial(snell_bench, name, flags, options), obstacle)
    name = "gpu llama-3-8b bf16 long prompt"
    yield Job(name, partial(snell_bench, name, model, options, 8064), obstacle)
    for name, pattern, packages in (
        ("kernels", "", ["torch", "snell"]),
        ("training", "gpt2|attention", ["torch", "snell"]),
        ("models", "vit|resnet|bert", ["torch", "snell", "timm", "transformers"]),
    ):
        missing = ", ".join(package for package in packages if not find_spec(package))
        lack = obstacle or (f"Python lacks {missing}" if missing else "")
        yield Job(f"gpu {name}", partial(torch_script, f"{name}.py", pattern, options), lack)


def commit() -> str:
    try:
        describe = ["describe", "--always", "--dirty", "--abbrev=12"]
        return execute(["git", "-C", str(ROOT), *describe]).stdout.strip()
    except (BenchError, OSError):
        return "unknown"


def attempt(job: Job, run: Run) -> None:
    print(f"bench: {job.name}", file=sys.stderr, flush=True)
    try:
        # Winners of earlier searches would make a run depend on its machine's past.
        with tempfile.TemporaryDirectory() as cache:
            os.environ["SNELL_CACHE_DIR"] = cache
            for each in job.measure():
                run.measurements.append(each)
                print(f"{each.row} ({each.runner}): {each}", flush=True)
    except (BenchError, KeyError, OSError, TypeError, ValueError) as error:
        known = isinstance(error, BenchError | OSError)
        run.failed[job.name] = str(error) if known else f"unexpected output ({error!r})"
        print(f"bench: {job.name} failed: {run.failed[job.name]}", file=sys.stderr)


def run_suite(options: argparse.Namespace) -> int:
    if options.gguf and not options.gguf.is_file():
        raise BenchError(f"{options.gguf}: is not a file")
    if options.out.suffix != ".json":
        raise BenchError(f"{options.out}: the name must end in .json")
    devices = json.loads(execute([options.snell, "devices", "--json"]).stdout)
    hardware = {each["name"]: each["description"] for each in devices if each["usable"]}
    if options.threads is None:
        # Snell's own default, which the peer has to be told.
        stated = re.search(r"(\d+) threads", hardware.get("cpu", ""))
        options.threads = int(stated[1]) if stated else 1
    hardware["threads used"] = str(options.threads)
    has_gpu = any(name.startswith("cuda") for name in hardware)
    jobs = [*cpu_jobs(options), *gpu_jobs(options, "" if has_gpu else "there is no usable GPU")]
    chosen = [job for job in jobs if options.pattern.search(job.name)]
    if all(job.obstacle for job in chosen):
        names = "".join(f"\n  {job.name:34}{job.obstacle}".rstrip() for job in jobs)
        raise BenchError(f"no row that can run here matches '{options.pattern.pattern}':{names}")

    run = Run(datetime.now(timezone.utc).isoformat(timespec="seconds"), commit(), hardware)
    run.skipped = {job.name: job.obstacle for job in chosen if job.obstacle}
    html = options.out.with_suffix(".html")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for job in chosen:
        if not job.obstacle:
            attempt(job, run)
            # After each job, so that a run that is cut short leaves what it has.
            save(options.out, run)
            write_atomically(html, page(run))
    print(f"bench: wrote {options.out} and {html}", file=sys.stderr)
    return 1 if run.failed else 0


def run_programs(arguments: list[str]) -> int:
    """They have a script of their own, since the rest of the suite runs without PyTorch."""
    if missing := [package for package in ("torch", "snell") if not find_spec(package)]:
        print(f"bench: Python lacks {' and '.join(missing)}; run ./dev test first", file=sys.stderr)
        return 2
    os.execv(sys.executable, [sys.executable, str(ROOT / "bench/programs.py"), *arguments])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="a regular expression for the rows' names")
    add("--gguf", type=Path, metavar="FILE", help="also time this file, beside llama-bench")
    add("--threads", type=int, help="on the CPU (default: one for each core)")
    add("--search", type=float, default=30, help="seconds for each row (default: 30)")
    add("--repeats", type=int, default=5, help="samples of a language model (default: 5)")
    add("--out", type=Path, default=ROOT / "build/bench/results.json", metavar="FILE.json")
    add("--snell", default=str(ROOT / "build/snell"), metavar="PROGRAM")
    add("--compare", type=Path, nargs=2, metavar=("OLD.json", "NEW.json"))
    add("--programs", metavar="PATH", help="instead, run programs in KernelBench's format")
    options = parser.parse_args()
    if options.programs:
        parser.error("write it as --programs PATH")
    if options.compare and len(sys.argv) > 4:
        parser.error("--compare takes no other argument")
    if options.repeats < 2:
        parser.error("--repeats must be at least 2, or there is no spread")
    if options.threads is not None and options.threads < 1:
        parser.error("--threads must be at least 1")
    if not 0 <= options.search < math.inf:
        parser.error("--search must be a number from 0 up")
    try:
        options.pattern = re.compile(options.pattern)
    except re.error as error:
        parser.error(f"the pattern is no regular expression: {error}")
    return options


def main() -> int:
    if "--programs" in sys.argv:
        return run_programs([word for word in sys.argv[1:] if word != "--programs"])
    options = parse_arguments()
    if not options.compare:
        return run_suite(options)
    lines, regressions = compare(*map(load, options.compare))
    print(*lines, f"regressions: {regressions}", sep="\n")
    return 1 if regressions else 0


if __name__ == "__main__":
    sys.exit(exit_code(main))
