"""Replicas of `snell serve` on Ray Serve, which routes requests to them and scales them from zero.

serve run snell.ray_serve:build serve="HuggingFaceTB/SmolLM2-135M-Instruct --name smol"
"""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import aiohttp
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from yarl import URL

DEFAULTS = {"serve": "", "deploy": [], "gpus": 0, "max_replicas": 8, "idle_seconds": 300}
FOR_ONE_HOP = {"connection", "expect", "host", "keep-alive", "transfer-encoding"}


def passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in FOR_ONE_HOP}


class Replica:
    """A server on its node's loopback, to which it passes requests as they are."""

    def __init__(self, arguments: list[str], graphs: list[list[str]]) -> None:
        if not os.environ.get("SNELL_API_KEY"):
            raise ValueError("set SNELL_API_KEY on the nodes: Ray's proxy may be open to others")
        snell = shutil.which("snell", path=Path(__file__).parent) or "snell"
        self.store = tempfile.TemporaryDirectory()
        store = ["--store", self.store.name] if graphs else []
        command = [snell, "serve", *arguments, *store, "--port", "0", "--json"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        if not (self.process.stdout and (line := self.process.stdout.readline())):
            raise RuntimeError(f"{shlex.join(command)} failed: the replica's log has the reason")
        self.url = URL(json.loads(line)["url"])
        for graph in graphs:
            subprocess.run([snell, "deploy", *graph, "--url", str(self.url)], check=True)

    async def __call__(self, request: Request) -> Response:
        if request.method in ("PUT", "DELETE"):
            return JSONResponse({"error": "that would change one replica alone: use `deploy`"}, 405)
        pieces = self.forward(request)
        reply = await anext(pieces)
        return StreamingResponse(pieces, reply.status, passed_on(reply.headers))

    async def forward(self, request: Request) -> AsyncIterator[Any]:
        """The reply, and then its body. Leaving early hangs up, which cancels the work."""
        path = request.scope["path"].removeprefix(request.scope["root_path"])
        async with aiohttp.request(
            request.method,
            self.url.with_path(path),
            headers=passed_on(request.headers),
            data=request.stream() if request.method == "POST" else None,
            timeout=aiohttp.ClientTimeout(),
        ) as reply:
            yield reply
            async for piece in reply.content.iter_any():
                yield piece

    async def check_health(self) -> None:
        async with aiohttp.request("GET", self.url / "health", raise_for_status=True):
            pass

    def __del__(self) -> None:
        if hasattr(self, "process"):
            self.process.terminate()
            self.process.wait()
            self.store.cleanup()


def build(arguments: Mapping[str, Any]) -> serve.Application:
    """docs/deploying.md has the arguments. Ray's command line gives each as a string."""
    if unknown := arguments.keys() - DEFAULTS.keys():
        raise ValueError(f"{', '.join(sorted(unknown))}: the arguments are {', '.join(DEFAULTS)}")
    given: dict[str, Any] = {**DEFAULTS, **arguments}
    graphs = [given["deploy"]] if isinstance(given["deploy"], str) else given["deploy"]
    deployment = serve.deployment(
        max_ongoing_requests=256,
        max_queued_requests=1024,
        ray_actor_options={"num_gpus": float(given["gpus"])},
        autoscaling_config={
            "min_replicas": 0,
            "max_replicas": int(given["max_replicas"]),
            "target_ongoing_requests": 32,
            "downscale_delay_s": float(given["idle_seconds"]),
        },
    )(Replica)
    return deployment.bind(shlex.split(given["serve"]), [shlex.split(each) for each in graphs])
