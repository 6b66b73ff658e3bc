"""`mpirun -n 2 snell serve`."""

import http.client
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tiny_llama import (
    BUILD,
    CONTEXT,
    LIMITS,
    Server,
    assert_greedy,
    logits_along,
    random_prompts,
    whole,
)

pytestmark = whole
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]


@pytest.fixture
def server(arguments):
    running = Server([*arguments, *LIMITS], BUILD / "snell", MPIRUN)
    yield running
    running.stop()


def test_two_ranks_give_the_models_greedy_tokens_and_keep_a_constraint(server, model):
    prompts = random_prompts(256, 1, 7, 40, 150)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda prompt: server.complete(prompt, 40, temperature=0), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(logits_along(model, prompt, answer.ids), answer.ids)
    body = {"prompt": "a", "json_schema": {"const": 77}}
    assert server.json("/v1/completions", body)["choices"][0]["text"] == "77"


def test_a_rank_that_dies_ends_the_requests_with_an_error(server):
    pid = server.process.pid
    ranks = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    (second,) = (
        r for r in ranks if b"OMPI_COMM_WORLD_RANK=1" in Path(f"/proc/{r}/environ").read_bytes()
    )
    body = {"prompt": [1], "n": 64, "max_tokens": CONTEXT, "ignore_eos": True, "stream": True}
    with server.ask("/v1/completions", body) as events:
        events.readline()
        os.kill(int(second), signal.SIGKILL)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            events.read()
    assert server.process.wait(60) != 0
