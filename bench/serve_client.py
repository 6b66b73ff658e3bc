"""Starts `snell serve` on loopback and speaks to it, with the standard library alone."""

import contextlib
import http.client
import json
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

SNELL = Path(__file__).resolve().parents[1] / "build" / "snell"


class Refused(Exception):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(status, body)  # So that it can pass between processes.
        self.status, self.body = status, body

    def __str__(self) -> str:
        return f"{self.status}: {self.body.decode(errors='replace')}"


@dataclass
class Answer:
    """A streamed completion. The times are `time.perf_counter`'s."""

    sent: float
    first_token: float = 0
    last_token: float = 0
    ids: list[int] = field(default_factory=list)
    reused_tokens: int = 0


class Client:
    def __init__(self, url: str) -> None:
        self.url = url
        self.headers: dict[str, str] = {}

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=600)

    @contextlib.contextmanager
    def ask(
        self, path: str, body: Any = None, method: str = "POST"
    ) -> Iterator[http.client.HTTPResponse]:
        """A GET, unless there are bytes or JSON to send. Leaving the block hangs up."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET" if data is None else method, path, data, self.headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise Refused(response.status, response.read())
                yield response

    def json(self, path: str, body: Any = None, method: str = "POST") -> Any:
        with self.ask(path, body, method) as response:
            return json.load(response)

    def metrics(self) -> dict[str, float]:
        with self.ask("/metrics") as response:
            lines = response.read().decode().splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    def complete(
        self, prompt: list[int], tokens: int, leave_after: int | None = None, **options: Any
    ) -> Answer:
        """Streams exactly `tokens` tokens, unless it hangs up after some."""
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        answer = Answer(time.perf_counter())
        with self.ask("/v1/completions", body | options) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line[6:])
                if "error" in event:
                    raise Refused(500, line)
                for choice in event["choices"]:
                    answer.last_token = time.perf_counter()
                    answer.first_token = answer.first_token or answer.last_token
                    answer.ids += choice["token_ids"]
                if event["usage"]:
                    answer.reused_tokens = event["usage"]["prompt_tokens_details"]["cached_tokens"]
                if leave_after is not None and len(answer.ids) >= leave_after:
                    return answer
        if len(answer.ids) != tokens:
            raise RuntimeError(f"{tokens} tokens were asked for, and {len(answer.ids)} came")
        return answer


class Server(Client):
    """A process of our own. It may be killed and started again, on another port."""

    def __init__(
        self, arguments: Sequence[str | Path], snell: Path = SNELL, launcher: Sequence[str] = ()
    ) -> None:
        words = (*launcher, snell, "serve", *arguments, "--port", "0", "--json")
        self.command = [str(word) for word in words]
        super().__init__("")
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self.command, stdout=subprocess.PIPE)
        assert self.process.stdout
        with self.process.stdout as output:
            line = output.readline()
        if not line:
            raise RuntimeError(f"the server did not start: its status is {self.process.wait()}")
        self.url = json.loads(line)["url"]

    def stop(self) -> int:
        """Returns the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()
