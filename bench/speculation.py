"""Times answers with and without speculation: tasks that repeat their prompt, and free chat.

python3 bench/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct --device cpu

Two servers take turns. Options that this script does not know go to both.
"""

import argparse
import contextlib
import os
import statistics
from pathlib import Path

from serve_client import SNELL, Answer, Server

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


def speed(answer: Answer) -> float:
    return (len(answer.ids) - 1) / (answer.last_token - answer.first_token)


def compare(plain: Server, fast: Server, text: str, rounds: int) -> str:
    chat = {"messages": [{"role": "user", "content": text}]}
    prompt = plain.json("/tokenize", chat)["tokens"]
    whole = plain.json("/v1/completions", {"prompt": prompt, "max_tokens": 200, "temperature": 0})
    length = whole["usage"]["completion_tokens"]
    before = fast.metrics()
    pairs = [
        [server.complete(prompt, length, temperature=0) for server in (plain, fast)]
        for _ in range(rounds)
    ]
    drafted, accepted = (
        round((fast.metrics()[name] - before[name]) / rounds)
        for name in ("snell_drafted_tokens_total", "snell_accepted_tokens_total")
    )
    usual = statistics.median(speed(pair[0]) for pair in pairs)
    gain = statistics.median(speed(second) / speed(first) for first, second in pairs)
    same = len(os.path.commonprefix([answer.ids for answer in pairs[0]]))
    return (
        f"{usual:7.1f} tokens/s without, {gain:.2f}× with; {accepted} of {drafted} drafts accepted;"
        f" the first {same} of {length} tokens agree"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="to take the median of")
    parser.add_argument("--draft", help="a draft model for the server that speculates")
    parser.add_argument("--snell", type=Path, default=SNELL)
    options, common = parser.parse_known_args()
    with contextlib.ExitStack() as stack:
        servers = []
        for own in (["--no-speculation"], ["--draft", options.draft] if options.draft else []):
            servers.append(Server([*common, "--max-batch", "1", *own], options.snell))
            stack.callback(servers[-1].stop)
        for name, text in TASKS.items():
            print(f"{name:10} {compare(servers[0], servers[1], text, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
