"""`--programs` as a user calls it, on tiny programs that each go their own way."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

PROGRAM = """
import os, torch

class Model(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        {}

def get_init_inputs():
    return [3]

def get_inputs():
    return [torch.rand(4, 8)]
"""
#: The bodies of `forward`.
PROGRAMS = {
    "right": "return x.add_(1).sum(1) * self.scale",
    "wrong": "return x + 0.1 * torch.compiler.is_compiling()",
    "fallback": "return torch.special.i0(x)",
    "crash": "return os._exit(7) if torch.compiler.is_compiling() else x",
    "broken": "return x @ x",
}


def bench(*arguments):
    command = [sys.executable, ROOT / "bench/suite.py", "--programs", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_failures_are_counted_and_an_earlier_run_is_resumed(tmp_path):
    for name, body in PROGRAMS.items():
        (tmp_path / f"{name}.py").write_text(PROGRAM.format(body))
    out = tmp_path / "out.jsonl"
    earlier = [
        {"file": str(tmp_path / f"{name}.py"), "mode": "f32", "device": "an earlier machine"}
        | {"seconds": {"eager": 8, "inductor": 4, "snell": seconds}}
        | {"first_call_seconds": {"snell": seconds, "inductor": 2 * seconds}}
        for name, seconds in zip(PROGRAMS, [16, 4, 2, 1, 0.0625], strict=True)
    ]
    out.write_text("".join(json.dumps(each) + "\n" for each in earlier))
    flags = "--modes", "f32", "bf16", "--device", "cpu", "--no-inductor", "--jobs", 2, "--resume"
    done = bench(tmp_path, *flags, "--out", out)
    assert done.returncode == 1, done.stderr
    for text in (
        "f32 on an earlier machine: 5 timed, 0 failed",
        "geometric mean 2.64×, median 2.00×\nfailed or under 0.8×: 1 of 5 (20%)",
        "longest 16.0 s, geometric mean 0.50× Inductor's\n  0.25×",
        "1 timed, 3 failed, 1 skipped",
        "wrong.py: wrong: its error is",
        "fallback.py: fallback: aten.i0.default",
        "crash.py: crashed with status 7",
        "broken.py: RuntimeError",
    ):
        assert text in done.stdout
    assert len(out.read_text().splitlines()) == 10
