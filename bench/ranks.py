"""Times a model on two single-threaded ranks, beside one process with one thread and with two."""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import time
from pathlib import Path

MPIRUN = ["mpirun", "--allow-run-as-root", "-n", "2"]


def private_bytes(process: int) -> int:
    """The most that it or a child holds, leaving out the page cache's share of mapped files."""
    most = 0
    with contextlib.suppress(OSError):
        folder = Path(f"/proc/{process}")
        status = (folder / "status").read_text()
        held = re.search(r"Name:\tsnell\n.*RssAnon:\s*(\d+)", status, re.DOTALL)
        most = 1024 * int(held[1]) if held else 0
        for child in (folder / f"task/{process}/children").read_text().split():
            most = max(most, private_bytes(int(child)))
    return most


def peak_bytes(command: list[str]) -> int:
    peak = 0
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, private_bytes(process.pid))
            time.sleep(0.1)
    if process.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed")
    return peak


def bench(command: list[str]) -> dict[str, float]:
    result = json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))
    return {name: result[f"{name}_tokens_per_second"] for name in ("prefill", "decode")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    arguments = parser.parse_args()
    program = str(arguments.build / "snell")
    model = [arguments.model, "--json", "--device", "cpu", "--dtype", "f32", "--max-tokens", "32"]
    snell = [program, "bench", *model, "--prompt-tokens", "512", "--threads"]
    # `bench` itself takes much memory, to measure the bandwidth.
    answer = [program, "run", *model, "--prompt", "Why is the sky blue?", "--threads", "1"]
    commands = {
        "one_thread": [*snell, "1"],
        "two_threads": [*snell, "2"],
        "two_ranks": [*MPIRUN, *snell, "1"],
    }
    rounds = [
        {name: bench(command) for name, command in commands.items()}
        for _ in range(arguments.rounds)
    ]

    def ratio(figure: str, other: str) -> float:
        return statistics.median(one["two_ranks"][figure] / one[other][figure] for one in rounds)

    figures = {
        "prefill_over_one_thread": ratio("prefill", "one_thread"),
        "decode_over_two_threads": ratio("decode", "two_threads"),
        "private_bytes_alone": peak_bytes(answer),
        "private_bytes_of_a_rank": peak_bytes([*MPIRUN, *answer]),
    }
    print(json.dumps({"rounds": rounds} | figures, indent=2))


if __name__ == "__main__":
    main()
