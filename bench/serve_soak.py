"""Mixed load on a server of its own, which must not crash, grow, or mix up its answers.

    python3 bench/serve_soak.py HuggingFaceTB/SmolLM2-135M-Instruct [--seconds 600]

Whatever it does not know goes to the server. The model runs in f32, with a KV cache that is far too
small for the clients, and every answer is compared with the one that its prompt got alone. Graphs
are uploaded and called meanwhile. At the end the server is killed in the middle of uploads, and
must still have each one that it acknowledged.

A kind of load is a function of a `Soak` and a source of random numbers, listed in `ACTIONS`. It
raises if the server does wrong.
"""

import argparse
import contextlib
import http.client
import json
import random
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serve_client import SNELL, Refused, Server

LIMITS = ["--dtype", "f32", "--context", "256", "--cache-tokens", "256", "--max-requests", "10"]
CLIENTS = 12
TOKENS = 40
NEAR_TIE = 1e-3  # Between the log-probabilities of two tokens.
GROWTH = 0.05  # Of the server's own memory, from the second quarter of the run to the last.
# It gives the rows `ids` of the 4 × 3 table of the numbers from 0 to 11.
SAMPLES = Path(__file__).resolve().parents[1] / "tests/python/data/store-version-1/graphs"
GRAPH = next(SAMPLES.glob("*/graph")).read_bytes()
UPLOAD = (
    b"PUT /v2/repository/models/cut HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(GRAPH) + GRAPH
)


@dataclass
class Case:
    prompt: list[int]
    ids: list[int]  # The greedy answer, up to its first near tie.


class Soak:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.embeds = any(each["task"] == "embed" for each in server.json("/v1/models")["data"])
        self.vector = self.embed([])
        dice = random.Random(0)
        starts = [[dice.randrange(256) for _ in range(length)] for length in (0, 20, 40)]
        self.cases = [
            self.alone(starts[i % 3] + [dice.randrange(256) for _ in range(3 + i)])
            for i in range(12)
        ]
        self.acknowledged: list[tuple[str, int]] = []  # Names and versions.
        self.upload("first")

    def embed(self, others: list[str]) -> list[float]:
        """The vector of one text, in a batch with the others. Empty if there is no embedder."""
        body = {"input": ["A dog barks.", *others]}
        return (
            self.server.json("/v1/embeddings", body)["data"][0]["embedding"] if self.embeds else []
        )

    def upload(self, name: str) -> None:
        reply = self.server.json(f"/v2/repository/models/{name}?batch=batch", GRAPH, "PUT")
        self.acknowledged.append((name, int(reply["versions"][0])))

    def look_up(self, name: str, ids: list[int]) -> None:
        tensor = {"name": "ids", "datatype": "INT32", "shape": [len(ids)], "data": ids}
        body = {"inputs": [tensor], "outputs": [{"name": "rows"}]}
        rows = self.server.json(f"/v2/models/{name}/infer", body)["outputs"][0]["data"]
        if rows != [3 * i + column for i in ids for column in range(3)]:
            raise RuntimeError(f"{name} gave {rows} for {ids}")

    def alone(self, prompt: list[int]) -> Case:
        body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "logprobs": 2}
        extensions = {"ignore_eos": True, "return_token_ids": True}
        (choice,) = self.server.json("/v1/completions", body | extensions)["choices"]
        case = Case(prompt, [])
        for token, top in zip(choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True):
            best, second = sorted(top.values(), reverse=True)[:2]
            if best - second < NEAR_TIE:
                break
            case.ids.append(token)
        return case

    def check(self, dice: random.Random, leave_after: int | None = None) -> None:
        case = dice.choice(self.cases)
        ids = self.server.complete(case.prompt, TOKENS, leave_after, temperature=0).ids
        if ids[: len(case.ids)] != case.ids[: len(ids)]:
            raise RuntimeError(f"{case.prompt} got {ids}, but alone {case.ids}")

    def expect_refusal(self, status: int, path: str, body: Any, method: str = "POST") -> None:
        try:
            self.server.json(path, body, method)
        except Refused as refusal:
            if refusal.status != status:
                raise
        else:
            raise RuntimeError(f"{path} took {body!r:.200}")

    def send_and_leave(self, data: bytes, seconds: float) -> None:
        with contextlib.closing(self.server.connect()) as connection:
            connection.connect()
            connection.sock.sendall(data)
            time.sleep(seconds)
            with contextlib.suppress(OSError):
                connection.sock.shutdown(socket.SHUT_RDWR)


def answer(soak: Soak, dice: random.Random) -> None:
    soak.check(dice)


def sample(soak: Soak, dice: random.Random) -> None:
    prompt = [dice.randrange(256) for _ in range(dice.randrange(1, 80))]
    options = {"temperature": 1, "top_p": 0.9, "frequency_penalty": 1, "logprobs": 5}
    soak.server.complete(prompt, dice.randrange(1, TOKENS), None, **options)


def constrained(soak: Soak, dice: random.Random) -> None:
    """Each schema is new, so whatever the server kept of them would show as growth."""
    least = dice.randrange(10**6)
    schema = {"type": "integer", "minimum": least, "maximum": least + 50}
    form = {"type": "json_schema", "schema": schema}
    body = {"input": "Name a number.", "text": {"format": form}}
    text = soak.server.json("/v1/responses", body)["output"][0]["content"][0]["text"]
    if not 0 <= int(text) - least <= 50:
        raise RuntimeError(f"{text} does not follow {schema}")


def call_a_tool(soak: Soak, dice: random.Random) -> None:
    body = {
        "messages": [{"role": "user", "content": "Go."}],
        "tools": [{"name": "go", "input_schema": {"properties": {}}}],
        "tool_choice": {"type": "tool", "name": "go"},
    }
    if dice.random() < 0.5:
        with soak.server.ask("/v1/messages", body | {"stream": True}) as events:
            events.read(dice.randrange(1000))
    elif (message := soak.server.json("/v1/messages", body))["stop_reason"] != "tool_use":
        raise RuntimeError(f"{message} has no call")


def score(soak: Soak, dice: random.Random) -> None:
    case = dice.choice(soak.cases)
    body = {"prompt": case.prompt + case.ids, "max_tokens": 0, "prompt_logprobs": 0}
    places = soak.server.json("/v1/completions", body)["choices"][0]["prompt_logprobs"]
    if any(
        place[str(i)]["rank"] != 1
        for i, place in zip(case.ids, places[len(case.prompt) :], strict=True)
    ):
        raise RuntimeError(f"the greedy answer to {case.prompt} is not scored as the likeliest")


def tokenize(soak: Soak, dice: random.Random) -> None:
    text = f"{dice.random()} é"
    ids = soak.server.json("/tokenize", {"content": text})["tokens"]
    if soak.server.json("/detokenize", {"tokens": ids})["content"].strip() != text:
        raise RuntimeError(f"{ids} do not spell {text}")


def embed(soak: Soak, dice: random.Random) -> None:
    vector = soak.embed(["word " * dice.randrange(1, 60) for _ in range(dice.randrange(4))])
    if any(abs(a - b) > 1e-4 for a, b in zip(vector, soak.vector, strict=True)):
        raise RuntimeError("a text's vector depends on its batch")


def leave_a_stream(soak: Soak, dice: random.Random) -> None:
    soak.check(dice, leave_after=dice.randrange(1, 10))


def leave_a_request(soak: Soak, dice: random.Random) -> None:
    body = json.dumps({"prompt": dice.choice(soak.cases).prompt, "n": 3, "max_tokens": 80})
    whole = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    soak.send_and_leave(dice.choice([whole, whole[: dice.randrange(len(whole))]]), dice.random())


def malformed(soak: Soak, dice: random.Random) -> None:
    soak.send_and_leave(dice.randbytes(dice.randrange(1, 300)) + b"\r\n\r\n", 0)
    bodies = [b"{", b"\xff", b"[" * 10**5, [], {"prompt": [-1]}, {"prompt": [1], "top_p": "a"}]
    soak.expect_refusal(400, "/v1/completions", dice.choice(bodies))


def oversized(soak: Soak, dice: random.Random) -> None:
    soak.expect_refusal(400, "/v1/completions", {"prompt": [1] * dice.randrange(257, 10**5)})
    soak.expect_refusal(413, "/v1/completions", bytes(dice.randrange(2 << 20, 8 << 20)))


def upload(soak: Soak, dice: random.Random) -> None:
    soak.send_and_leave(UPLOAD[: dice.randrange(len(UPLOAD))], 0)
    soak.expect_refusal(422, "/v2/repository/models/first", dice.randbytes(100), "PUT")
    soak.upload(f"model-{dice.randrange(12)}")


def look_up(soak: Soak, dice: random.Random) -> None:
    soak.look_up(dice.choice(soak.acknowledged)[0], dice.choices(range(4), k=dice.randrange(1, 9)))


# With their weights.
ACTIONS: dict[Callable[[Soak, random.Random], None], int] = {
    answer: 4,
    sample: 2,
    constrained: 2,
    call_a_tool: 1,
    score: 1,
    tokenize: 1,
    embed: 1,
    leave_a_stream: 2,
    leave_a_request: 2,
    malformed: 2,
    oversized: 1,
    upload: 1,
    look_up: 3,
}


def client(soak: Soak, seed: int, end: float) -> Counter[str]:
    dice = random.Random(seed)
    done: Counter[str] = Counter()
    while time.monotonic() < end:
        (action,) = dice.choices(list(ACTIONS), list(ACTIONS.values()))
        try:
            action(soak, dice)
            done[action.__name__] += 1
        except Refused as refusal:
            if refusal.status != 429:
                raise
            done["busy"] += 1
            time.sleep(0.2)
    return done


def own_megabytes(server: Server) -> float:
    """Without the weights, which are mapped from their file."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1024


def lost_by_a_kill(soak: Soak) -> list[str]:
    """One upload is half sent, and whole ones follow each other."""

    def keep_uploading() -> None:
        with contextlib.suppress(OSError, http.client.HTTPException):
            while True:
                soak.upload("last")

    with ThreadPoolExecutor(2) as pool:
        uploads = [pool.submit(keep_uploading), pool.submit(soak.send_and_leave, UPLOAD[:-9], 2)]
        time.sleep(1)
        soak.server.process.kill()
        soak.server.process.wait()
        for each in uploads:
            each.result()
    soak.server.start()
    kept = {m["name"]: int(m["version"]) for m in soak.server.json("/v2/repository/index", {})}
    for name in kept:
        soak.look_up(name, [3, 1])
    return [f"{name} {v} was lost" for name, v in soak.acknowledged if kept.get(name, 0) < v]


def run(server: Server, seconds: float) -> dict[str, Any]:
    soak = Soak(server)
    end = time.monotonic() + seconds
    memory = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, soak, seed, end) for seed in range(CLIENTS)]
        while time.monotonic() < end and server.process.poll() is None:
            memory.append(own_megabytes(server))
            time.sleep(seconds / 200)
        done = sum((each.result() for each in clients), Counter[str]())
    time.sleep(2)
    metrics = server.metrics()
    quarter = len(memory) // 4
    early, late = (
        statistics.median(memory[quarter : 2 * quarter]),
        statistics.median(memory[-quarter:]),
    )
    gauges = ["http_requests", "sequences_running", "sequences_waiting", "kv_cache_used_tokens"]
    faults = [f"{name} is not back at 0" for name in gauges if metrics[f"snell_{name}"]]
    if late > early * (1 + GROWTH):
        faults.append("the memory grew")
    if not metrics["snell_preemptions_total"]:
        faults.append("the KV cache was never full")
    faults += lost_by_a_kill(soak)
    return {
        "done": done,
        "acknowledged_uploads": len(soak.acknowledged),
        "compared_tokens_of_each_prompt": [len(case.ids) for case in soak.cases],
        "preemptions": metrics["snell_preemptions_total"],
        "megabytes": [early, late],
        "megabytes_over_time": [round(each, 1) for each in memory[:: len(memory) // 10 + 1]],
        "faults": faults,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--snell", type=Path, default=SNELL)
    parser.add_argument("--seconds", type=float, default=600)
    options, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as store:
        server = Server([*rest, *LIMITS, "--store", store], options.snell)
        try:
            report = run(server, options.seconds)
        finally:
            status = server.stop()
    if status != 0:
        report["faults"].append(f"the server's exit status is {status}")
    print(json.dumps(report, indent=2))
    sys.exit(1 if report["faults"] else 0)


if __name__ == "__main__":
    main()
