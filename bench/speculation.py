"""Times `snell run` with and without speculation, on tasks that repeat their prompt and on free chat.

python3 bench/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct --device cpu
"""

import argparse
import json
import os
import subprocess
from pathlib import Path
from typing import Any

PROGRAM = '''def summarise(rows, column, limit=10):
    """Prints the most common values of a column."""
    counts = {}
    for row in rows:
        value = row.get(column)
        if value is None:
            continue
        counts[value] = counts.get(value, 0) + 1
    ranked = sorted(counts.items(), key=lambda item: item[1], reverse=True)
    for value, count in ranked[:limit]:
        share = 100 * count / len(rows)
        print(f"{value}: {count} rows, {share:.1f}%")
    return ranked
'''
NOTICE = (
    "The library will be closed on Monday while the heating is repaired. Books that are due on that"
    " day can be returned on Tuesday without a fine. The reading room on the second floor stays"
    " closed until Friday, and its newspapers have been moved to the entrance hall. Members who"
    " have reserved a desk will be offered another one. We are sorry for the trouble, and we hope"
    " to see you again soon."
)
TASKS = {
    "edit code": f"Rename the function to report, and give the whole code.\n\n{PROGRAM}",
    "edit prose": f"Repeat this text, but replace Monday with Sunday.\n\n{NOTICE}",
    "explain": "Why is the sky blue? Explain it to a child.",
    "story": "Write a short story about a lighthouse keeper.",
    "advice": "How should I prepare for a long bicycle trip?",
}


def answer(arguments: list[str], prompt: str) -> Any:
    snell = Path(os.environ.get("SNELL_BUILD_DIR", Path(__file__).parents[1] / "build")) / "snell"
    command = [str(snell), "run", *arguments, "--json"]
    done = subprocess.run(command, input=prompt, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


def speed(result: Any) -> float:
    return len(result["output_ids"]) / float(result["decode_seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each side keeps its best")
    parser.add_argument("--draft", help="a draft model for the side with speculation")
    options, common = parser.parse_known_args()
    common = ["--max-tokens", "200", "--seed", "0", *common]
    sides = [["--no-speculation"], ["--draft", options.draft] if options.draft else []]
    for name, prompt in TASKS.items():
        rounds = [[answer(common + own, prompt) for own in sides] for _ in range(options.rounds)]
        plain, fast = (max(results, key=speed) for results in zip(*rounds, strict=True))
        ids = plain["output_ids"]
        same = len(os.path.commonprefix([ids, fast["output_ids"]]))
        print(
            f"{name:10} {speed(plain):7.1f} → {speed(fast):7.1f} tokens/s,"
            f" {speed(fast) / speed(plain):.2f}×; {fast['accepted_tokens']} of"
            f" {fast['drafted_tokens']} drafts accepted; the first {same} of {len(ids)} tokens agree",
            flush=True,
        )


if __name__ == "__main__":
    main()
