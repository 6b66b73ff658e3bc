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


def bench(command: list[str]) -> dict[str, float]:
    peak = 0
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            peak = max(peak, private_bytes(process.pid))
            time.sleep(0.1)
        output = process.communicate()[0]
    if process.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed")
    result = json.loads(output)
    speeds = {name: result[f"{name}_tokens_per_second"] for name in ("prefill", "decode")}
    return speeds | {"private_bytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    arguments = parser.parse_args()
    snell = [str(arguments.build / "snell"), "bench", arguments.model, "--json", "--device", "cpu"]
    snell += ["--dtype", "f32", "--prompt-tokens", "512", "--max-tokens", "32", "--threads"]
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

    ratios = {
        "prefill_over_one_thread": ratio("prefill", "one_thread"),
        "decode_over_two_threads": ratio("decode", "two_threads"),
        "memory_over_one_thread": ratio("private_bytes", "one_thread"),
    }
    print(json.dumps({"rounds": rounds} | ratios, indent=2))


if __name__ == "__main__":
    main()
