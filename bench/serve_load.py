"""The speed of `snell serve` with one stream and with many, and what a repeated prefix saves.

    python3 bench/serve_load.py bench/llama-3-8b --random-weights --device cuda

Whatever it does not know goes to the server, which it starts. The prompts are random token ids.
`--constraints` also times the many streams under a JSON schema, which needs the model's tokenizer.
"""

import argparse
import json
import math
import multiprocessing
import random
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from serve_client import SNELL, Client, Server

RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["reader", "writer", "owner"]},
    "joined": {"type": "string", "format": "date"},
    "scores": {"type": "array", "items": {"type": "number"}, "maxItems": 4},
}
# So many records that every answer runs to its last token.
RECORDS = {
    "type": "array",
    "items": {"type": "object", "properties": RECORD, "required": list(RECORD)},
    "minItems": 200,
}
UNDER_SCHEMA = {
    "ignore_eos": False,
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": RECORDS}},
}


def random_ids(count: int) -> list[int]:
    return [random.randrange(256) for _ in range(count)]


def throughput(
    server: Server, streams: int, prompt: int, tokens: int, **fields: Any
) -> dict[str, float]:
    prompts = [random_ids(prompt) for _ in range(streams)]
    # One interpreter could not read as fast as a GPU writes.
    with multiprocessing.get_context("fork").Pool(streams) as pool:
        answers = pool.map(
            partial(Client(server.url).complete, tokens=tokens, **fields), prompts, 1
        )
    seconds = max(a.last_token for a in answers) - min(a.sent for a in answers)
    decoding = statistics.median(a.last_token - a.first_token for a in answers)
    return {
        "output_tokens_per_second": streams * tokens / seconds,
        "decode_tokens_per_second_each": (tokens - 1) / decoding if decoding else math.inf,
        "first_token_seconds": statistics.median(a.first_token - a.sent for a in answers),
    }


def prefix_reuse(server: Server, length: int) -> dict[str, float]:
    prefix = random_ids(length)
    fresh, again = (server.complete(prefix + random_ids(16), 1) for _ in range(2))
    return {
        "fresh_first_token_seconds": fresh.first_token - fresh.sent,
        "repeated_first_token_seconds": again.first_token - again.sent,
        "reused_tokens": again.reused_tokens,
    }


def cost_of_constraints(server: Server, streams: int, prompt: int, tokens: int) -> dict[str, float]:
    free, held = (
        throughput(server, streams, prompt, tokens, **fields)["output_tokens_per_second"]
        for fields in ({}, UNDER_SCHEMA)
    )
    return {"free": free, "under_schema": held, "share_lost": 1 - held / free}


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--snell", type=Path, default=SNELL)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--prefix-tokens", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3, help="each figure is their median")
    parser.add_argument("--constraints", action="store_true")
    options, rest = parser.parse_known_args()
    sizes = options.prompt_tokens, options.max_tokens
    repeats = range(options.repeats)

    random.seed(0)
    result: dict[str, Any] = {}
    server = Server(rest, options.snell)
    try:
        throughput(server, min(options.streams, 8), options.prompt_tokens // 4 + 1, 16)
        one = medians([throughput(server, 1, *sizes) for _ in repeats])
        many = medians([throughput(server, options.streams, *sizes) for _ in repeats])
        prefix = medians([prefix_reuse(server, options.prefix_tokens) for _ in repeats])
        if options.constraints:
            runs = [cost_of_constraints(server, options.streams, *sizes) for _ in repeats]
            result["constraints"] = medians(runs)
    finally:
        server.stop()
    result |= {
        "one_stream": one,
        "streams": options.streams,
        "many_streams": many,
        "scaling": many["output_tokens_per_second"] / one["output_tokens_per_second"],
        "prefix": prefix,
        "prefix_gain": prefix["fresh_first_token_seconds"] / prefix["repeated_first_token_seconds"],
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
