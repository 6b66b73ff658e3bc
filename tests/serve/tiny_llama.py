"""What the tests of `snell serve` know of their tiny random Llama, and how they start a server."""

import contextlib
import math
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "bench"), str(ROOT / "tests/reference")]

from checkpoints import random_model, random_prompts, write_gguf  # noqa: E402, F401
from harness import BUILD, DEVICE, attempt, snell_json, whole  # noqa: E402, F401
from serve_client import Refused, Server  # noqa: E402, F401

CONTEXT = 200
PAGE = 16 if DEVICE == "cpu" else 64
LIMITS = ["--max-batch", 4, "--cache-tokens", 2 * PAGE * math.ceil(CONTEXT / PAGE)]
NEAR_TIE = 1e-3
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
EOS, CALLING = 256, 257
TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}\
{{ m.role[0] }}:{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>
{{ c.function | tojson }}{% endfor %}<end>{% endfor %}{{ mark | default('>') }}"""
TOOLS = [{"type": "function", "function": {"name": "add"}}]
HELLO = [{"role": "user", "content": "Hello"}]


@contextlib.contextmanager
def serving(arguments, limits=LIMITS):
    server = Server([*arguments, *limits], BUILD / "snell")
    try:
        yield server
    finally:
        assert server.stop() == 0


@torch.no_grad()
def logits_along(model, prompt, ids):
    """What transformers gives before each of `ids`."""
    return model(torch.tensor([prompt + ids[:-1]])).logits[0, len(prompt) - 1 :]


def assert_greedy(logits, ids):
    assert (logits.amax(1) - logits[range(len(ids)), ids]).max() < NEAR_TIE
